"""Which code is proven to treat each row by itself. What is proven must also hold in numbers."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from shardmesh.parallel.analysis.row_proof import Proof, prove
from shardmesh.parallel.analysis.row_runs import Question
from shardmesh.parallel.analysis.rows import Rows
from tests.harness import seeded


class Layer(nn.Module):
    def __init__(self, code):
        super().__init__()
        self.code, self.weight, self.experts = code, nn.Parameter(seeded(4, 4)), nn.Parameter(seeded(4, 4, 4))
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        return self.code(self, x)


def looped_experts(layer, x, capacity=None):
    tokens = x.flatten(0, 1)
    weights, chosen = (tokens @ layer.weight).softmax(-1).topk(2)
    result, mask = torch.zeros_like(tokens), F.one_hot(chosen, 4).permute(2, 1, 0)
    for (expert,) in (mask.sum((1, 2)) > 0).nonzero():
        slot, token = (each[: capacity and len(tokens) // capacity] for each in torch.where(mask[expert]))
        result.index_add_(0, token, tokens[token] @ layer.experts[expert] * weights[token, slot, None])
    return result.view_as(x)


def masked_experts(layer, x):
    chosen, result = (x @ layer.weight).argmax(-1), torch.zeros_like(x)
    for expert in range(4):
        if (mask := chosen == expert).any():
            result[mask] += x[mask] @ layer.experts[expert]
    return result


def sorted_experts(layer, x, is_undone=True):
    chosen, order = (x @ layer.weight).topk(2).indices.flatten().sort()
    result = (x.flatten(0, 1)[order // 2, None] @ layer.experts[chosen])[:, 0]
    return (result[order.argsort()] if is_undone else result).view(*x.shape[:2], 2, 4).sum(2)


def keeps(layer, x):
    layer.last = x @ layer.weight
    return layer.last


def branching(layer, x, ask=torch.any):
    (y := x.clone())[mask := x[..., 0] > 0] = 0
    return y * 2 if ask(mask) else y


def centred_when_picked(layer, x):
    result = x.clone()
    if (mask := x[..., 0] > 0).any():
        result[mask] = x[mask] - x[mask].mean(0)
    return result


def counting(layer, x):
    layer.seen = [len(x)]
    return x


def capped(layer, x):
    tokens = x.flatten(0, 1)
    picked = (tokens[:, 0] > 0).nonzero()[:100, 0]
    return tokens.index_add(0, picked, tokens[picked]).view_as(x)


def by_heads(x, expand):
    scale = expand(x.sum((1, 2), keepdim=True))
    return (x.transpose(1, 2).reshape(-1, 3, 1) * scale).view(-1, 4, 3)


ROW_WISE = {
    "attention": lambda m, x: F.scaled_dot_product_attention(x[:, None], x[:, None], x[:, None] @ m.weight)[:, 0],
    "positions first": lambda m, x: (x.transpose(0, 1).reshape(-1, 4) @ m.weight).view(3, -1, 4).transpose(0, 1),
    "rows by heads": lambda m, x: by_heads(x, lambda scale: scale.repeat_interleave(4, 0)),
    "convolution": lambda m, x: F.max_pool1d(F.conv1d(F.pad(x.mT, (3, 0)), m.experts), 2),
    "scan": lambda m, x: x.cumsum(1).flip(1).softmax(1) + m.weight[0].expand(len(x), 1, 4),
    "last token": lambda m, x: x[torch.arange(len(x)), x[..., 0].argmax(1)],
    "two copies": lambda m, x: torch.cat([x, 2 * x]).tanh().view(2, -1, 3, 4).sum(0),
    "looped experts": looped_experts,
    "masked experts": masked_experts,
    "sorted experts": sorted_experts,
}
NOT_ROW_WISE = {
    "mean": (lambda m, x: x - x.mean(0), "works along the rows"),
    "batch norm": (lambda m, x: F.batch_norm(x.mT, None, None, training=True), "statistics over the rows"),
    "softmax": (lambda m, x: x.softmax(0), "works along the rows"),
    "roll": (lambda m, x: x + x.roll(1, 0), "works along the rows"),
    "pairs": (lambda m, x: x[:, 0] @ x[:, 0].T, "pairs different rows"),
    "scramble": (lambda m, x: x.view(3, -1, 4), "reshapes across rows"),
    "heads by rows": (lambda m, x: by_heads(x, lambda scale: scale.repeat(4, 1, 1)), "pairs different rows"),
    "count": (lambda m, x: x / len(x), "number of rows"),
    "count as a tensor": (lambda m, x: x / torch.tensor(len(x)), "number of rows"),
    "row numbers": (lambda m, x: x + torch.arange(len(x))[:, None, None], "rows' numbers"),
    "first row": (lambda m, x: x - x[0], "works along the rows"),
    "loop": (lambda m, x: torch.stack([row.tanh() for row in x]), "other ops"),
    "shuffle": (lambda m, x: x[torch.randperm(len(x))], "number of rows"),
    "ranking": (lambda m, x: x[x.sum((1, 2)).argsort()], "works along the rows"),
    "unknown": (lambda m, x: x.renorm(2, 1, 1.0), "may combine rows"),
    "any": (lambda m, x: x.clamp(max=1) if (x > 1).any() else x, "depends on all the rows"),
    "several rows": (lambda m, x: x + 1 if len(x) > 1 else x, "one row"),
    "shared noise": (lambda m, x: x * torch.rand(4), "all the rows share"),
    "statistic": (lambda m, x: (m.total.add_((x > 0).sum((0, 1))), x)[1], "keeps a value"),
    "kept": (keeps, "keeps a value"),
    "gradient hook": (lambda m, x: ((y := x @ m.weight).register_hook(print), y)[1], "hooks its gradient"),
    "capacity": (lambda m, x: looped_experts(m, x, capacity=3), "works along the rows"),
    "fixed capacity": (capped, "another number of rows"),
    "many rows": (lambda m, x: x.flip(0) if len(x) > 64 else x, "other ops"),
    "table": (lambda m, x: x + torch.linspace(0, 1, 1 << 13)[: len(x), None, None], "number of rows"),
    "stretched": (lambda m, x: x + F.interpolate(m.weight[None], len(x))[0].T[:, None], "number of rows"),
    "branch beside a mask": (branching, "branches on a value"),
    "count beside a mask": (lambda m, x: branching(m, x, lambda mask: mask.sum() > 4), "depends on all the rows"),
    "mean of the picked": (centred_when_picked, "works along the rows"),
    "kept count": (counting, "keeps or returns a number"),
    "own generator": (lambda m, x: x + torch.rand(x.shape, generator=torch.Generator()), "generator of its own"),
    "left sorted": (lambda m, x: sorted_experts(m, x, is_undone=False), "reshapes across rows"),
}


def ask(code):
    return prove(Question(Layer(code), [], ((seeded(6, 3, 4),), {}), [Rows(0)], 6, may_get_one_row=True))


@pytest.mark.parametrize("code", ROW_WISE.values(), ids=ROW_WISE)
def test_proven(code):
    proof, layer, x = ask(code), Layer(code), seeded(6, 3, 4, seed=1)
    assert isinstance(proof, Proof), proof
    assert proof.outputs[-1].rows == Rows(0)
    assert_close(torch.cat([layer(part) for part in x.split([3, 2, 1])]), layer(x))


@pytest.mark.parametrize(("code", "reason"), NOT_ROW_WISE.values(), ids=NOT_ROW_WISE)
def test_refused(code, reason):
    before = torch.get_rng_state()
    assert reason in str(ask(code))
    assert torch.get_rng_state().equal(before)


def test_a_proof_leaves_no_mark():
    log, before = [1], random.getstate()
    assert "keeps a value" in ask(lambda m, x: (log.extend([x + 1, ("loss", x * (random.random() < 2))]), x)[1])
    assert log == [1] and random.getstate() == before
