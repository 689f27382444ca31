"""The same program on one device is the oracle of every test here."""

import itertools
from contextlib import contextmanager

import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_flatten, tree_map_only

from shardmesh.dtensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from shardmesh.dtensor.debug import CommDebugMode
from tests.harness import seeded


def whole(value):
    return tree_map_only(DTensor, lambda x: x.full_tensor(), value)


def place(x, mesh, *placements):
    """`x` as a new leaf. The terms of a pending sum all differ, so that a term taken for the sum shows."""
    sharded = distribute_tensor(x.detach(), mesh, placements, src_data_rank=None)
    local = sharded.to_local()
    for axis, placement in enumerate(placements):
        if placement == Partial() and x.dtype != torch.bool and x.dtype.itemsize > 2 and mesh.size(axis) > 1:
            others = [p if p.is_shard() else Replicate() for p in sharded.placements]
            noise = distribute_tensor(
                seeded(x.shape, dtype=torch.int64).to(x.dtype) / 8
                if x.is_floating_point()
                else seeded(x.shape, dtype=torch.int64).to(x.dtype),
                mesh,
                others,
                src_data_rank=None,
            )
            local += noise.to_local() * (1 - mesh.size(axis) if mesh.get_local_rank(axis) == 0 else 1)
    return sharded.requires_grad_(x.requires_grad)


def layouts(mesh, ndim, pending=True):
    """Every plain placement of a tensor on a mesh."""
    each = [Replicate(), *map(Shard, range(ndim)), *[Partial()] * pending]
    return list(itertools.product(each, repeat=mesh.ndim))


@contextmanager
def collectives(**expected):
    with CommDebugMode() as sent:
        yield
    assert dict(sent.get_comm_counts()) == expected


def assert_matches_one_device(function, *args, gradients=True, second_order=False, **tolerances):
    """Compare values, and gradients with respect to every floating-point tensor. Returns the sharded result."""

    def leaf(x):
        return x.detach().clone().requires_grad_(gradients and (x.is_floating_point() or x.is_complex()))

    sides = []
    for given in (args, whole(args)):
        inputs = tree_map_only(torch.Tensor, leaf, given)
        torch.manual_seed(7)
        result = function(*inputs)
        leaves = [x for x in tree_flatten(inputs)[0] if isinstance(x, torch.Tensor) and x.requires_grad]
        first = _gradients(result, leaves, second_order)
        second = _gradients(first, leaves, False) if second_order else []
        for x, *grads in zip(leaves, first, second or first, strict=False):
            assert all(grad is None or isinstance(grad, DTensor) == isinstance(x, DTensor) for grad in grads)
        sides.append((result, first, second))
    assert_close(whole(sides[0]), sides[1], equal_nan=True, **tolerances)
    return sides[0][0]


def _gradients(result, leaves, create_graph):
    outputs = [x for x in tree_flatten(result)[0] if isinstance(x, torch.Tensor) and x.requires_grad]
    if not outputs:
        return []
    loss = sum((whole(x) * seeded(x.shape, seed=i + 1, dtype=x.dtype)).sum().real for i, x in enumerate(outputs))
    return torch.autograd.grad(loss, leaves, allow_unused=True, create_graph=create_graph)
