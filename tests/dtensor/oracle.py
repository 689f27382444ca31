"""The same program on one device is the oracle of every test here."""

import itertools
from contextlib import contextmanager, suppress

import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_flatten, tree_map_only

from shardmesh.dtensor import DTensor, LayoutError, Partial, Replicate, Shard, distribute_tensor
from shardmesh.dtensor.debug import CommDebugMode
from shardmesh.dtensor.layout import Layout
from shardmesh.dtensor.parameters.replacement import own_share
from tests.harness import seeded


def whole(value):
    return tree_map_only(DTensor, lambda x: x.full_tensor(), value)


def assert_own_parts_close(got, want, **options):
    """For dicts of tensors. Each rank compares its own part of a DTensor, which takes no communication."""
    got, want = dict(got), dict(want)
    for name, x in got.items():
        if isinstance(x, DTensor):
            other = want.get(name)
            if type(other) in (torch.Tensor, torch.nn.Parameter) and not any(p.is_partial() for p in x.placements):
                assert x.shape == other.shape, name
                got[name], want[name] = x.to_local(), own_share(other.detach(), x._layout).to_local()
            else:
                got[name] = x.full_tensor()
    assert_close(got, want, **options)


def term(x, index):
    """Rank `index`'s term of a sum that is exactly `x`: 2x, -x, then zeros. No term alone passes for the sum."""
    if x.dtype == torch.bool or x.dtype.itemsize == 1:
        return x if index == 1 else torch.zeros_like(x)
    safe = (x * 8).isfinite()
    return torch.where(safe, x * (2, -1, 0)[min(index, 2)], x if index == 0 else torch.zeros_like(x))


def place(x, mesh, *placements):
    """`x` as a new leaf with these placements, without communication."""
    sharded = distribute_tensor(
        x.detach(), mesh, [Replicate() if p == Partial() else p for p in placements], src_data_rank=None
    )
    local = sharded.to_local()
    for axis, placement in enumerate(placements):
        if placement == Partial() and mesh.size(axis) > 1:
            local = term(local, mesh.get_local_rank(axis))
    result = DTensor.from_local(local, mesh, placements, shape=x.shape, stride=sharded.stride())
    return result.requires_grad_(x.requires_grad)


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


def random_placements(mesh, shape, rng, pending=True):
    """Any placements that fit the shape, with blocks, groups, sections and orders."""
    while True:
        options = {"block": rng.choice([1, 1, 1, 2, 3, (2, 1, 1)]), "groups": rng.choice([1, 1, 1, 2, 3])}
        shards = [
            [Shard(dim, order=rng.randrange(2), **options if rng.random() < 0.4 else {}) for dim in range(len(shape))]
            for _ in range(mesh.ndim)
        ]
        placements = [rng.choice([Replicate(), *[Partial()] * pending, *each, *each]) for each in shards]
        with suppress(LayoutError):
            Layout.of(mesh, placements, shape, torch.float32)
            return placements
