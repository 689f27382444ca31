"""A decoder whose layers are as Llama's, and settings under which a small one takes the ways of a large one."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

from shardmesh.parallel.matmul import cuts, node
from shardmesh.parallel.training import matmuls, parallelizing
from shardmesh.parallel.verification.measure import whole

WORDS, WIDTH = 80, 32


class Attention(nn.Module):
    def __init__(self, bias):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH, bias) for _ in range(4))

    def forward(self, x):
        q, k, v = (layer(x).view(*x.shape[:2], -1, 8).transpose(1, 2) for layer in (self.q, self.k, self.v))
        return self.o(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self, bias):
        super().__init__()
        self.gate, self.up, self.down = (
            nn.Linear(WIDTH, 64, bias),
            nn.Linear(WIDTH, 64, bias),
            nn.Linear(64, WIDTH, bias),
        )

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self, bias, mlp):
        super().__init__()
        self.first, self.second = nn.RMSNorm(WIDTH, 1e-5), nn.RMSNorm(WIDTH, 1e-5)
        self.attention, self.mlp = Attention(bias), mlp(bias)

    def forward(self, x):
        x = x + self.attention(self.first(x))
        return x + self.mlp(self.second(x))


class Decoder(nn.Module):
    def __init__(self, bias=False, mlp=Mlp, layers=2):
        super().__init__()
        self.words, self.blocks = nn.Embedding(WORDS, WIDTH), nn.ModuleList(Block(bias, mlp) for _ in range(layers))
        self.norm, self.head = nn.RMSNorm(WIDTH, 1e-5), nn.Linear(WIDTH, WORDS, bias)

    def forward(self, input_ids, labels, depth=None):
        x = self.words(input_ids)
        for block in list(self.blocks)[:depth]:
            x = block(x)
        return F.cross_entropy(self.head(self.norm(x))[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())


@contextmanager
def as_if_large():
    settings = [(cuts, "TILE", 1), (cuts, "LATENCY_BYTES", 16), (matmuls, "LARGE", 0), (parallelizing, "LARGE_HEAD", 0)]
    settings += [(cuts, "BALANCED_WIDTH", 14), (node, "BALANCED_WIDTH", 14), (node, "_WIDE", 17)]
    with ExitStack() as stack:
        for setting in settings:
            stack.enter_context(mock.patch.object(*setting))
        cuts.slices.cache_clear()
        stack.callback(cuts.slices.cache_clear)
        yield


def trained(model, batches, backward):
    """The loss of each step."""
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), []
    for given in batches:
        losses.append(backward(given).detach())
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(losses)


def relative_errors(model, reference):
    """Of each gradient, in norm. That of a key's bias is zero but for rounding."""
    got, want = ({name: whole(x.grad) for name, x in each.named_parameters()} for each in (model, reference))
    return {name: float(torch.dist(got[name], x) / x.norm()) for name, x in want.items() if "k.bias" not in name}
