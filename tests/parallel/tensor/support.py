"""Small models, their plans, and the comparison with one device."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from shardmesh.dtensor import DTensor, Replicate, Shard
from shardmesh.dtensor.debug import CommDebugMode
from shardmesh.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from tests.dtensor.oracle import assert_own_parts_close
from tests.harness import seeded

CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def mlp(width=6, hidden=8, out=6):
    return nn.Sequential(nn.Linear(width, hidden), nn.Tanh(), nn.Linear(hidden, out))


def mlp_plan(prefix=""):
    return {f"{prefix}0": ColwiseParallel(), f"{prefix}2": RowwiseParallel()}


def parallel_copy(reference, mesh, plan):
    return parallelize_module(copy.deepcopy(reference), mesh, plan)


class OwnNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(width) + 0.5)

    def forward(self, x):
        return self.gain * x * x.float().pow(2).mean(-1, keepdim=True).add(1e-6).rsqrt().to(x.dtype)


class Transposed(nn.Module):
    """A linear layer that stores its weight as (in, out), as transformers' Conv1D does."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.matrix, self.offset = nn.Parameter(torch.randn(inputs, outputs)), nn.Parameter(torch.randn(outputs))

    def forward(self, x):
        return torch.addmm(self.offset, x.view(-1, x.shape[-1]), self.matrix).view(*x.shape[:-1], -1)


class Attention(nn.Module):
    def __init__(self, width, head):
        super().__init__()
        self.head = head
        self.q, self.k, self.v, self.o = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x):
        q, k, v = (torch.unflatten(p(x), -1, (-1, self.head)).transpose(1, 2) for p in (self.q, self.k, self.v))
        return self.o(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class Gated(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.gate, self.up = nn.Linear(width, hidden, False), nn.Linear(width, hidden, False)
        self.down = nn.Linear(hidden, width, False)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self, width=16, head=4, hidden=24):
        super().__init__()
        self.n1, self.n2 = nn.LayerNorm(width), OwnNorm(width)
        self.attn, self.mlp = Attention(width, head), Gated(width, hidden)

    def forward(self, x):
        x = x + self.attn(self.n1(x))
        return x + self.mlp(self.n2(x))


def block_plan(plain, prefix="", head=1):
    gather = {"input_layouts": Shard(1), "desired_input_layouts": Replicate(), "use_local_output": plain}
    plan = {
        "n[12]": SequenceParallel(use_local_output=plain),
        "attn": PrepareModuleInput(**gather),
        "attn.[qkv]": ColwiseParallel(output_layouts=Shard(-1, block=head)),
        "attn.o": RowwiseParallel(input_layouts=Shard(-1, block=head), output_layouts=Shard(1)),
        "mlp": PrepareModuleInput(**gather),
        "mlp.gate": ColwiseParallel(),
        "mlp.up": ColwiseParallel(),
        "mlp.down": RowwiseParallel(output_layouts=Shard(1)),
    }
    return {prefix + name: style for name, style in plan.items()}


def assert_same_gradients(model, reference, **tolerances):
    got, want = ({name: p.grad for name, p in module.named_parameters()} for module in (model, reference))
    assert_own_parts_close(got, want, **(tolerances or CLOSE))


def assert_same_weights(model, reference, **tolerances):
    got, want = (module.named_parameters(remove_duplicate=False) for module in (model, reference))
    assert_own_parts_close(got, want, **tolerances)


def assert_matches(model, reference, x):
    """Given the same whole input, both give the same output and gradients, from the same random state."""
    results = []
    for module in (model, reference):
        torch.manual_seed(1)
        given = x.clone().requires_grad_(x.is_floating_point())
        y = whole(module(given))
        y.backward(seeded(*y.shape, seed=7).to(y.dtype))
        results.append((y, given.grad))
    assert_close(*results, **CLOSE)
    assert_same_gradients(model, reference)


def assert_matches_on_shards(model, reference, x, mesh, forward=lambda module, x: module(x)):
    """As `assert_matches`, for a model that takes and returns plain shards of the sequence. Returns its collectives."""

    def mine(t):
        return t.chunk(mesh.size(), 1)[mesh.get_local_rank()]

    x, shard, direction = x.clone().requires_grad_(), mine(x).clone().requires_grad_(), seeded(*x.shape, seed=7)
    want = reference(x)
    want.backward(direction)
    with CommDebugMode() as sent_forward:
        got = forward(model, shard)
    with CommDebugMode() as sent_backward:
        got.backward(mine(direction))
    assert_close((got, shard.grad), (mine(want), mine(x.grad)), **CLOSE)
    assert_same_gradients(model, reference)
    return dict(sent_forward.get_comm_counts()), dict(sent_backward.get_comm_counts())
