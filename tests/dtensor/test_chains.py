"""Seeded random programs of ops, views, writes and redistributions, on random meshes, against one device."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from shardmesh.dtensor import DeviceMesh, DTensor, strict
from tests.dtensor.oracle import assert_matches_one_device, place, random_placements, whole
from tests.harness import long, on_ranks, seeded
from tests.harness.decorators import DEFAULT_BACKENDS

SHAPES = [(4, 6), (12, 2), (2, 3, 4), (5, 4), (6, 1, 4), (24,), (3, 8)]


def random_mesh(rng, size, device_type):
    shape = rng.choice([(size,), (size, 1), (1, size), *[(2, 2), (2, 2), (2, 1, 2)] * (size == 4)])
    return DeviceMesh(device_type, torch.tensor(rng.sample(range(size), size)).view(shape))


def reshaped(x, rng):
    first = rng.choice([n for n in range(1, x.numel() + 1) if x.numel() % n == 0])
    second = rng.choice([n for n in range(1, x.numel() // first + 1) if x.numel() // first % n == 0])
    return x.reshape(rng.choice([(first, -1), (first, second, -1), (-1,)]))


def sliced(x, rng, dim):
    start = rng.randrange(x.shape[dim])
    return x[(slice(None),) * dim + (slice(start, rng.randint(start + 1, x.shape[dim]), rng.choice([1, 1, 2])),)]


def picks(x, rng, dim):
    return torch.tensor([rng.randrange(x.shape[dim]) for _ in range(rng.randint(1, 5))])


VIEWS = [
    lambda x, rng, dim: x.transpose(dim, -1),
    lambda x, rng, dim: x.unsqueeze(dim) if x.ndim < 4 else x.squeeze(dim),
    lambda x, rng, dim: rng.choice(x.chunk(rng.randint(1, 3), dim)),
    lambda x, rng, dim: x.select(dim, rng.randrange(x.shape[dim])) if x.ndim > 1 else x,
    lambda x, rng, dim: reshaped(x, rng),
    lambda x, rng, dim: reshaped(x, rng),
    sliced,
]
OPS = [
    lambda x, rng, dim: x.tanh() + 0.5,
    lambda x, rng, dim: x * 0.5 - x.flip(dim),
    lambda x, rng, dim: x * x.mean(dim, True),
    lambda x, rng, dim: x - x.sum(dim, True) / 8,
    lambda x, rng, dim: x.sum(dim, True) / 3,
    lambda x, rng, dim: x.var(dim, keepdim=True, correction=0) + x,
    lambda x, rng, dim: x.softmax(dim),
    lambda x, rng, dim: x.logsumexp(dim, True),
    lambda x, rng, dim: x.cumsum(dim) / 4,
    lambda x, rng, dim: x.tanh() @ x.tanh().mT / 4 if x.ndim > 1 and x.numel() < 40 else x,
    lambda x, rng, dim: torch.cat([x, -x], dim) if x.numel() < 60 else x,
    lambda x, rng, dim: torch.stack([x, x.cos()], dim) if x.numel() < 60 and x.ndim < 4 else x,
    lambda x, rng, dim: x.repeat([2 if d == dim else 1 for d in range(x.ndim)]) if x.numel() < 60 else x,
    lambda x, rng, dim: x.index_select(dim, picks(x, rng, dim)),
    lambda x, rng, dim: x.index_fill(dim, picks(x, rng, dim), 2.0),
    lambda x, rng, dim: x.index_add(dim, (at := picks(x, rng, dim)), x.index_select(dim, at).sin()),
    lambda x, rng, dim: F.layer_norm(x, x.shape[dim:], eps=0.5),
    lambda x, rng, dim: F.pad(x, (1, 2), value=rng.choice([0, 1])),
    lambda x, rng, dim: x + seeded(x.shape[dim:], dtype=x.dtype),
    lambda x, rng, dim: F.dropout(x.contiguous(), 0.3),
]
WRITES = [
    lambda x, rng, dim: x.add_(rng.random()),
    lambda x, rng, dim: x.mul_(-0.5),
    lambda x, rng, dim: x.sub_(x.mean(dim, True)),
    lambda x, rng, dim: x.copy_(x.flip(dim)),
    lambda x, rng, dim: x.index_fill_(dim, picks(x, rng, dim), 3.0),
    lambda x, rng, dim: x.clamp_(-0.5, 0.7),
    lambda x, rng, dim: x.cumsum_(dim),
]


def step(choices, x, rng):
    return rng.choice(choices)(x, rng, rng.randrange(x.ndim))


def programs(group, backend, seed, count):
    for index in range(count // 5 if backend == "nccl" else count):
        rng = random.Random(f"{seed} {index}")
        mesh, x = (
            random_mesh(rng, group.size, "cuda" if backend == "nccl" else "cpu"),
            seeded(rng.choice(SHAPES), dtype=torch.float64),
        )
        yield f"{seed} {index}", mesh, place(x, mesh, *random_placements(mesh, x.shape, rng))


def check_chains(group, backend, seed):
    for name, mesh, start in programs(group, backend, seed, 30):

        def chain(x, name=name, mesh=mesh):
            rng = random.Random(name)
            for _ in range(7):
                x, placements = step(rng.choice([OPS, VIEWS]), x, rng), None
                if rng.random() < 0.3:
                    placements = random_placements(mesh, x.shape, rng)
                    x = (x.redistribute(mesh, placements) if isinstance(x, DTensor) else x).clone(
                        memory_format=torch.contiguous_format
                    )
                elif rng.random() < 0.2:
                    x = x.clone()
                    step(WRITES, step([VIEWS[0], *VIEWS[3:]], x, rng), rng)
                    x = x.clone()
            return x

        with strict():
            assert_matches_one_device(chain, start, second_order=True, msg=lambda text, name=name: f"{name}: {text}")


@pytest.mark.parametrize("seed", [0, long(1)])
@on_ranks(4)
def test_chains_of_ops_on_four_ranks(group, backend, seed):
    check_chains(group, backend, seed)


@on_ranks(3, backends=DEFAULT_BACKENDS[:1])
def test_chains_of_ops_on_three_ranks(group, backend):
    check_chains(group, backend, 2)


@on_ranks(4)
def test_a_write_through_any_view_shows_in_all_the_others(group, backend):
    for name, _, start in programs(group, backend, 3, 40):
        sides = []
        for family in ([start], [start.full_tensor().clone()]):
            rng = random.Random(name)
            for _ in range(12):
                family.append(step(rng.choice([VIEWS, WRITES]), rng.choice(family), rng))
            sides.append(whole(family))
        assert_close(*sides, msg=lambda text, name=name: f"{name}: {text}")
        assert math.isfinite(sides[0][0].sum())
