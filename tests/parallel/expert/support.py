"""Mixtures of experts as users write them, and the messages that a step sends."""

from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import nn

from shardmesh import collectives
from tests.parallel.context.support import causal
from tests.parallel.training.support import WIDTH, Block, Gpt

HIDDEN = 12


def mixtral(**sizes):
    return causal("mixtral", **{"num_local_experts": 8, "router_aux_loss_coef": 0.5} | sizes)


def mlp(dropout=0.0):
    return nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.GELU(), nn.Dropout(dropout), nn.Linear(HIDDEN, WIDTH))


class Stacked(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.num_experts, self.top_k = count, 2
        self.up, self.down = (
            nn.Parameter(torch.randn(count, *shape) / 4) for shape in ((WIDTH, HIDDEN), (HIDDEN, WIDTH))
        )
        self.bias, self.gain = nn.Parameter(torch.randn(count, HIDDEN)), nn.Parameter(torch.rand(WIDTH))

    def one(self, at, x):
        return F.gelu(x @ self.up[at] + self.bias[at]) @ self.down[at] * self.gain


class ByChoices(Stacked):
    def forward(self, x, weights, choices):
        y = torch.zeros_like(x)
        for at in range(self.num_experts):
            rows, place = torch.where(choices.view(-1, self.top_k) == at)
            y = y.index_add(0, rows, (self.one(at, x[rows]) * weights[rows, place, None]).to(y.dtype))
        return y


class ByCounts(Stacked):
    def forward(self, x, counts):
        return torch.cat([self.one(at, rows) for at, rows in enumerate(x.split(counts.tolist()))])


class ByBatches(Stacked):
    def forward(self, x):
        return F.gelu(x @ self.up + self.bias[:, None]) @ self.down * self.gain


class Listed(nn.ModuleList):
    """With `skips`, an expert that no token chose is not called, and gets no gradient."""

    def __init__(self, count, skips=False, dropout=0.0):
        super().__init__(mlp(dropout) for _ in range(count))
        self.skips = skips

    def forward(self, x, weights, choices):
        return one_by_one(self, x, weights, choices, self.skips)


def one_by_one(experts, x, weights, choices, skips):
    y = torch.zeros_like(x)
    for at, expert in enumerate(experts):
        if not skips or (choices == at).any():
            rows, place = torch.where(choices == at)
            y.index_add_(0, rows, (expert(x[rows]) * weights[rows, place, None]).to(y.dtype))
    return y


class Mixture(nn.Module):
    """A router, a shared expert, and experts of any of the kinds above. It never chooses the last expert."""

    def __init__(self, experts, count):
        super().__init__()
        self.router, self.experts, self.shared_expert = nn.Linear(WIDTH, count), experts, mlp()
        self.register_buffer("expert_bias", torch.tensor([0.0] * (count - 1) + [-100.0]))

    def route(self, x):
        scores = self.router(x).softmax(-1)
        choices = (scores + self.expert_bias).topk(2).indices
        return scores.gather(1, choices), choices

    def forward(self, x):
        flat, count = x.flatten(0, 1), len(self.expert_bias)
        weights, choices = self.route(flat)
        if isinstance(self.experts, ByCounts):
            order = choices.flatten().argsort()
            y = self.experts(flat[order // 2], F.one_hot(choices, count).sum((0, 1)))
            y = torch.zeros_like(flat).index_add(0, order // 2, y * weights.flatten()[order, None])
        elif isinstance(self.experts, ByBatches):
            dense = weights.new_zeros(len(flat), count).scatter(1, choices, weights)
            y = (self.experts(flat.expand(count, -1, -1)) * dense.t()[..., None]).sum(0)
        elif type(self.experts) is nn.ModuleList:
            y = one_by_one(self.experts, flat, weights, choices, skips=True)
        else:
            y = self.experts(flat, weights, choices)
        return y.view_as(x) + self.shared_expert(x)


KINDS = {
    "choices": ByChoices,
    "counts": ByCounts,
    "batches": ByBatches,
    "list": Listed,
    "list that skips": lambda count: Listed(count, skips=True),
    "bare list": lambda count: nn.ModuleList(mlp() for _ in range(count)),
}


def gpt(experts, count=6, mixture=Mixture, layers=2):
    def block():
        made = Block()
        made.mlp = nn.Sequential(nn.LayerNorm(WIDTH), mixture(KINDS.get(experts, experts)(count), count))
        return made

    torch.manual_seed(0)
    return Gpt(block, layers)


@contextmanager
def sent_to_experts():
    """The records of the all-to-alls between the ranks that share experts."""
    records = []
    with collectives.observe(lambda record: "experts" in record.group.name and records.append(record)):
        yield records
