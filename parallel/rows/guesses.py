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
    count: int
    rows: tuple[Rows | None, ...]


def guesses(tensors: Sequence[Tensor], axes: Axes, is_block: bool) -> Iterator[Guess]:
    """The likeliest first: as the tensors are split now, and then along the first or second dim of the first.

    Plain tensors are split only for a block, since outside those they are mostly small tables.
    """
    cuts = [_cut_of(x, axes) for x in tensors]
    if any(cuts):
        count = math.gcd(*(x.shape[cut.dim] // cut.unit for x, cut in zip(tensors, cuts, strict=True) if cut))
        yield from _completions(tensors, count, [Rows(cut.dim, cut.groups) if cut else None for cut in cuts])
    if tensors and (is_block or isinstance(tensors[0], DTensor)):
        for dim in range(min(tensors[0].ndim - 1, 2 if is_block and tensors[0].shape[:1] != (1,) else 1)):
            if cuts[0] is None or cuts[0].dim != dim:
                yield from _completions(tensors, tensors[0].shape[dim], [Rows(dim), *[None] * (len(tensors) - 1)])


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
