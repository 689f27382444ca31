"""Traced tensors against the same ops on real ones."""

import math
import random

import pytest
import torch

from shardmesh.checkpoint.format.boxes import shape_of, slices
from shardmesh.checkpoint.huggingface.arrangement import Arrangement
from shardmesh.checkpoint.huggingface.gathering import Gathering
from shardmesh.checkpoint.huggingface.tracing import Traced
from shardmesh.checkpoint.ranks import CheckpointRanks
from shardmesh.checkpoint.state.shards import Local


def traced(name, *shape):
    return Traced(Arrangement.of(name, shape), torch.float32)


def random_shape(rng, count):
    shape = []
    for _ in range(rng.randrange(4)):
        shape.append(rng.choice([size for size in range(1, count + 1) if count % size == 0]))
        count //= shape[-1]
    return [*shape, -1]


def random_move(rng, shape):
    dim = rng.randrange(-len(shape), len(shape))
    dims, size, new = rng.sample(range(len(shape)), len(shape)), shape[dim], random_shape(rng, math.prod(shape))
    at, step, indices = rng.randrange(size), rng.randint(1, 3), rng.choices(range(-size, size), k=3)
    before = (slice(None),) * (dim % len(shape))
    moves = [
        *[lambda x: x.reshape(new), lambda x: x.permute([each - len(dims) for each in dims])] * 4,
        lambda x: x.transpose(0, dim).contiguous(),
        lambda x: x[(*before, slice(at // 2, at + 2, step))],
        lambda x: x[(*before, indices)],
        lambda x: torch.cat(x.chunk(step, dim)[::-1], dim),
        lambda x: torch.cat([x.new_zeros(shape), x.split([at, size - at], dim)[1]], dim),
        lambda x: torch.stack(x.unbind(dim)[::-1], -1),
        lambda x: x.select(dim, at).squeeze().unsqueeze(-1),
    ]
    return rng.choice(moves)


def as_read(arrangement, source):
    """By the boxes that a load reads."""
    made = torch.zeros(arrangement.shape)
    for part in arrangement.parts:
        for piece, dense in part.dense(tuple(source.shape)):
            target = made[slices(piece.box)].view([factor.size for factor in piece.walk])
            target.permute(dense.order).view(shape_of(dense.box)).copy_(source.view(dense.shape)[slices(dense.box)])
    return made


def as_written(arrangement, source):
    slabs = Gathering({"x": Local(source)}, CheckpointRanks()).stream([(arrangement, source.dtype)])
    return torch.cat([slab.flatten() for slab in slabs]).view(arrangement.shape).to(source.device)


@pytest.mark.parametrize("count", [150, pytest.param(5000, marks=pytest.mark.long)])
def test_any_chain_of_moves_is_followed(count):
    for seed in range(count):
        rng = random.Random(seed)
        shape = rng.choice([(4, 6, 2), (12, 5), (3, 1, 8), (36,)])
        want = source = torch.arange(1.0, 1 + math.prod(shape)).view(shape)
        with torch.inference_mode(seed % 2 == 0):
            got = traced("x", *shape)
            for _ in range(6):
                move = random_move(rng, want.shape)
                got, want = move(got), move(want)
        assert torch.equal(as_read(got.arrangement, source), want), seed
        assert torch.equal(as_written(got.arrangement, source), want), seed


def test_interleaved_rows_are_one_part_and_one_read_and_can_be_undone():
    shape = (256, 4096, 7168)
    apart = traced("x", *shape).unflatten(1, (-1, 2)).transpose(1, 2).reshape(shape)
    (part,) = apart.arrangement.parts
    assert len(list(part.dense(shape))) == 1
    assert not apart.arrangement.is_source("x", shape)
    assert apart.unflatten(1, (2, -1)).transpose(1, 2).reshape(shape).arrangement.is_source("x", shape)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x * 2,
        lambda x: x[0].zero_(),
        lambda x: x.view(torch.int32),
        lambda x: x.to(torch.uint8),
        lambda x: x[0, 0].item(),
        lambda x: x[[0, 1], [1, 0]],
        lambda x: torch.cat([x, torch.ones(2, 2)]),
        lambda x: torch.empty(2, 2).copy_(x),
    ],
)
def test_an_op_that_makes_or_reads_values_is_refused(change):
    with pytest.raises(NotImplementedError):
        change(traced("x", 2, 2))
