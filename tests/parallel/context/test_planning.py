"""Masks, their pieces and the ring's steps, without ranks."""

import random
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from shardmesh.parallel.context.masks import spans
from shardmesh.parallel.context.masks.lazy import LazyMask, is_lazy
from shardmesh.parallel.context.masks.mask import Mask
from shardmesh.parallel.context.masks.watching import MakingMasksLazy
from shardmesh.parallel.context.ring.calls import Chooser
from shardmesh.parallel.context.ring.kernels import CPU
from shardmesh.parallel.context.ring.schedule import ring_steps
from tests.parallel.context.support import dense_mask, mask_functions

SEARCHED = ["causal", "window", "both ways", "chunks", "prefix", "packed", "packed alike", "packed window", "padded"]


def mask_of(function, shape):
    with MakingMasksLazy():
        lazy = dense_mask(function, shape)
    return Mask.of(lazy, False, shape)


def covered(pieces, shape):
    """How often each pair is in a piece."""
    counts, apart = torch.zeros(shape[0], *shape[2:]), torch.arange(shape[3]) - torch.arange(shape[2])[:, None]
    for rows, queries, keys, low, high, _ in pieces:
        where = slice(queries.start, queries.stop), slice(keys.start, keys.stop)
        counts[slice(rows and rows.start, rows and rows.stop), *where] += (apart[where] >= low) & (apart[where] <= high)
    return counts


def by_flash(call, shape):
    """The pairs that flash attention's arguments stand for."""
    counts, (rows, queries, keys, *_) = torch.zeros(shape[0], *shape[2:]), call.piece
    starts = [0, len(queries)], [0, len(keys)]
    if call.lengths is not None:
        starts = [
            [at for at in x.tolist() if at <= len(run)] for x, run in zip(call.lengths, (queries, keys), strict=False)
        ]
    for at in range(len(starts[0]) - 1):
        (q0, q1), (k0, k1) = (each[at : at + 2] for each in starts)
        assert q1 - q0 <= k1 - k0 or call.window == (None, None)
        apart = torch.arange(k0 - k1, 0) - torch.arange(q0 - q1, 0)[:, None]
        before, after = (1000 if reach is None else reach for reach in call.window)
        of_rows = counts[slice(rows and rows.start, rows and rows.stop), queries.start :, keys.start :]
        of_rows[:, q0:q1, k0:k1] += (apart >= -before) & (apart <= after)
    return counts


@pytest.mark.parametrize("seed", range(12))
def test_the_ring_covers_each_pair_of_a_searched_mask_once(seed, monkeypatch):
    monkeypatch.setattr(spans, "_read", None)
    rng = random.Random(seed)
    sizes = [[rng.randint(0, 12) for _ in range(seed % 6 + 1)] + [2] for _ in range(2)]
    shape = (rng.randint(1, 3), 1, sum(sizes[0]), sum(sizes[1]))
    functions, chooser = mask_functions(rng, *shape[:1], *shape[2:]), flash(shape[0])
    for name in SEARCHED:
        mask = mask_of(functions[name], shape)
        wanted = dense_mask(functions[name], shape).expand(shape)[:, 0].float()
        tasks = [task for step in ring_steps(mask.pieces, *sizes) for task in step]
        pieces = [piece for task in tasks for piece in task.pieces]
        assert_close(covered(pieces, shape), wanted, msg=name)
        assert sum(piece.area * len(piece.rows or range(shape[0])) for piece in pieces) == wanted.sum()
        calls = [call for task in tasks for call in chooser.calls(task.pieces, mask)]
        assert_close(sum((by_flash(call, shape) for call in calls), 0 * wanted), wanted, msg=name)


def flash(rows):
    return Chooser(CPU, True, False, False, rows, range(1), torch.device("cpu"))


@pytest.mark.parametrize("ranks", [2, 3, 7, 8, 64])
def test_causal_work_is_equal_in_every_step(ranks):
    sizes = [1024] * ranks
    for step in ring_steps(Mask.of(None, True, (1, 1, sum(sizes), sum(sizes))).pieces, sizes, sizes):
        assert sorted(task.worker for task in step) == list(range(ranks))
        assert len({sum(piece.area for piece in task.pieces) for task in step}) == 1


def test_a_million_packed_tokens_cost_their_documents(monkeypatch):
    monkeypatch.setattr(spans, "_read", None)
    documents = torch.arange(1 << 20) // 1000
    mask = mask_of(lambda b, h, q, k: (documents[q] == documents[k]) & (k <= q), (1, 1, 1 << 20, 1 << 20))
    assert sum(piece.area for piece in mask.pieces) == sum(n * (n + 1) // 2 for n in documents.bincount().tolist())
    assert len(flash(1).calls(mask.pieces, mask)) == 1


def test_empty_blocks_of_an_irregular_mask_are_skipped(monkeypatch):
    mask = mask_of(lambda b, h, q, k: (k <= q) & ((k < 4) | (q - k < 8)), (1, 1, 8192, 8192))
    calls = replace(flash(1), heads=range(512)).calls(mask.pieces, mask)
    assert sum(call.piece.area for call in calls) < 8192**2 / 2 / 4


USES = {
    "triangle": lambda at: torch.ones(6, 6, dtype=torch.bool).tril()[None, None].expand(2, 1, -1, -1),
    "filled": lambda at: torch.full((6, 6), -torch.inf).triu(1).view(1, 1, 6, 6).to(torch.float64),
    "inverted": lambda at: (1.0 - (at <= at[:, None]).float()[1:, :5]) * -1e9,
    "distance": lambda at: -(at - at[:, None]).abs().unsqueeze(0) * torch.tensor([0.5, 0.25]).view(2, 1, 1),
    "in place": lambda at: at.new_ones(size=(6, 6)).tril_().mul_(3).T,
    "zeros": lambda at: torch.zeros(6, 6).masked_fill_(at > at[:, None], -torch.inf).repeat(2, 1, 1, 1),
    "by heads": lambda at: (at + at[:, None] + at.view(6, 1, 1)).view(2, 3, 6, 6).repeat(2, 2, 1, 1),
    "transposed": lambda at: (~(at < at[:, None])).transpose(0, 1).contiguous(),
}


@pytest.mark.parametrize("use", USES)
def test_a_lazy_mask_has_the_values_of_a_dense_one(use):
    with MakingMasksLazy():
        lazy = USES[use](places := torch.arange(6))
    places.zero_()
    assert is_lazy(lazy)
    assert_close(lazy.dense(), USES[use](torch.arange(6)))


def test_a_gradient_is_not_lost_behind_what_looked_like_a_mask():
    with MakingMasksLazy():
        square = torch.zeros(3, 3)
    square[0] = torch.ones(3, requires_grad=True)
    with pytest.raises(RuntimeError, match="pass its clone"):
        checkpoint(torch.sin, square, use_reentrant=True)


def test_writes_reach_a_masks_views_and_not_what_was_computed_from_it():
    def run():
        mask = torch.arange(5) <= torch.arange(5)[:, None]
        view, before = mask[None, 1:], ~mask
        view[0, 0].fill_(True)
        mask[:, 0] = False
        learned = torch.ones(5, 5)
        learned[0] = torch.zeros(5, requires_grad=True)
        return [mask, view, before, mask & mask.t(), torch.tensor(learned.requires_grad)]

    with MakingMasksLazy():
        lazy = run()
    assert isinstance(lazy[0], LazyMask)
    assert [x.tolist() for x in lazy] == [x.tolist() for x in run()]
