"""Where a call's tensors may have the batch's rows. Any guess is safe, since each must then be proven."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from shardmesh.dtensor import DTensor, Shard
from shardmesh.parallel.analysis.rows import Rows
from shardmesh.parallel.rows.axes import Axes


@dataclass(frozen=True)
class Guess:
    """With `are_positions`, attention may mix the rows, and the ranks then compute it together."""

    count: int
    rows: tuple[Rows | None, ...]
    are_positions: bool = False


def guesses(tensors: Sequence[Tensor], axes: Axes, is_block: bool) -> Iterator[Guess]:
    """The likeliest first: as the tensors are split now, and then along the first or second dim of the first.

    Plain tensors are split only for a block, since outside those they are mostly small tables.
    """
    cuts = [_cut_of(x, axes) for x in tensors]
    if axes.splits_positions:
        yield from _along_context(tensors, cuts, axes.shares, is_block)
        return
    if any(cuts):
        count = math.gcd(*(x.shape[cut.dim] // cut.unit for x, cut in zip(tensors, cuts, strict=True) if cut))
        yield from _completions(tensors, count, [Rows(cut.dim, cut.groups) if cut else None for cut in cuts])
    if tensors and (is_block or isinstance(tensors[0], DTensor)):
        for dim in range(min(tensors[0].ndim - 1, 2 if is_block and tensors[0].shape[:1] != (1,) else 1)):
            if cuts[0] is None or cuts[0].dim != dim:
                yield from _completions(tensors, tensors[0].shape[dim], [Rows(dim), *[None] * (len(tensors) - 1)])


def _along_context(tensors: Sequence[Tensor], cuts: list[Shard | None], ranks: int, is_block: bool) -> Iterator[Guess]:
    """The first tensor's positions: where it is split now, or its second or first dim. Else rows that divide evenly."""
    if not tensors:
        return
    first, cut = tensors[0], cuts[0]
    dims = range(first.ndim - first.is_floating_point())  # A tensor of floats ends in features.
    is_flat = len(dims) == 1
    now = [cut.dim] if cut and (cut.dim or is_flat) else []
    likely = list(dict.fromkeys(dim for dim in (*now, 1, 0) if dim in dims))
    for dim in likely:
        count, groups = first.shape[dim], cut.groups if cut and cut.dim == dim and is_flat else 1
        is_even, comes_first = count % ranks == 0, is_block and count > first.shape[likely[0]]
        if count >= ranks and (dim == likely[0] or is_even or comes_first):
            yield from _with_positions(tensors, cuts, Rows(dim, groups), count // groups)
        if count >= ranks and dim == 0 and is_even and not is_flat:
            yield from _completions(tensors, count, [Rows(0), *[None] * (len(tensors) - 1)])


def _with_positions(tensors: Sequence[Tensor], cuts: list[Shard | None], first: Rows, count: int) -> Iterator[Guess]:
    """Rotary tables have positions too. A mask has them twice, and stays whole."""

    def find(x: Tensor, cut: Shard | None, dims: Sequence[int], of_masks: Sequence[int]) -> Rows | None:
        if cut and x.shape[cut.dim] == count * cut.groups and (cut.dim > 0) == (first.dim > 0):
            return Rows(cut.dim, cut.groups)
        is_mask = x.ndim in of_masks and x.shape[-1] == count and x.shape[-2] in (1, count)
        fitting = (dim % x.ndim for dim in dims if -x.ndim <= dim < x.ndim and x.shape[dim] == count)
        return None if is_mask else next(map(Rows, fitting), None)

    seen, anywhere = set(), (first.dim, -2, -1, 0)
    # The dims to look at, and how many dims a mask has.
    for way in ((anywhere, (4,)), ((-2, first.dim), (2, 3, 4)), (anywhere[:2], (2, 4)), (anywhere, ()), ((), ())):
        rows = (first, *(find(x, cut, *way) for x, cut in zip(tensors[1:], cuts[1:], strict=True)))
        # Another sequence, such as an encoder's, would have to be gathered.
        gathers = any(cut and not its and x.requires_grad for x, cut, its in zip(tensors, cuts, rows, strict=True))
        if not gathers and rows not in seen:
            seen.add(rows)
            yield Guess(count, rows, are_positions=True)


def flat_rows(x: Tensor, axes: Axes) -> tuple[int, Rows]:
    """For a matrix of tokens that may go to any rank: a number of rows, and their place, that leave it as it is."""
    cut = _cut_of(x, axes)
    return (len(x) // cut.unit, Rows(0, cut.groups)) if cut and cut.dim == 0 else (len(x), Rows(0))


def _cut_of(x: Tensor, axes: Axes) -> Shard | None:
    if not isinstance(x, DTensor):
        return None
    along_data = zip(x.placements, axes.data.shape, strict=False)
    return next((p for p, size in along_data if size > 1 and isinstance(p, Shard) and len(p.blocks) == 1), None)


def _completions(tensors: Sequence[Tensor], count: int, known: list[Rows | None]) -> Iterator[Guess]:
    """A tensor that every rank holds, such as a mask, may have rows too."""

    def likely(x: Tensor) -> Rows | None:
        return Rows(0) if x.ndim > 1 and x.shape[0] == count else None

    def like_first(x: Tensor) -> Rows | None:
        return likely(x) if x.ndim >= tensors[0].ndim else None

    def second(x: Tensor) -> Rows | None:
        return Rows(1) if x.ndim > 2 and x.shape[1] == count else likely(x)

    def multiple(x: Tensor) -> Rows | None:
        return Rows(0) if x.ndim and x.shape[0] and x.shape[0] % count == 0 else None

    seen = set()
    for choose in (likely, like_first, lambda x: None, second, multiple) if count > 1 else ():
        rows = tuple([given or choose(x) for x, given in zip(tensors, known, strict=True)])
        if rows not in seen:
            seen.add(rows)
            yield Guess(count, rows)
