"""Small models with what pipelines find hard, and the comparison of a step with one device's."""

import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from shardmesh.parallel import forward_backward
from tests.parallel.tensor.support import CLOSE
from tests.parallel.training.support import WIDTH, WORDS, accumulate, assert_same_gradients, pair, regrouped, text

SCHEDULES = ["1f1b", "interleaved", "zero_bubble"]


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 24), nn.Linear(24, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Stack(nn.Module):
    """A subclass changes `through`, which gives the last block's output and any other loss."""

    layer = Layer

    def __init__(self, layers=4):
        super().__init__()
        self.words = nn.Embedding(WORDS, WIDTH)
        self.blocks, self.head = nn.ModuleList(self.layer() for _ in range(layers)), nn.Linear(WIDTH, WORDS)

    def through(self, x):
        for block in self.blocks:
            x = block(x)
        return x, 0

    def forward(self, input_ids, labels):
        x, other = self.through(self.words(input_ids))
        return F.cross_entropy(self.head(x)[:, :-1].flatten(0, 1), labels[:, 1:].flatten()) + other


def batches(count=3, **sizes):
    """Each of another length."""
    return [text(**{"length": 8 + at % 3, "seed": at} | sizes) for at in range(count)]


def assert_same_step(model, reference, parts, loss_fn=lambda model, batch: model(**batch), **options):
    model.zero_grad(), reference.zero_grad()
    got = forward_backward(model, *parts, loss_fn=loss_fn)
    assert_close(got, accumulate(reference, parts, loss_fn, **options), **CLOSE)
    assert_same_gradients(model, reference)


def pipelined(mesh, axes, reference, **options):
    return pair(regrouped(mesh, **axes), reference, **options)
