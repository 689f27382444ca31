"""The pairs of positions that attention covers, as a few shapes that fused kernels take. Pure arithmetic."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

# The queries of a masked piece share one run of keys.
_MASKED_QUERIES = 1024


class Piece(NamedTuple):
    """Queries and keys, by their global positions, with `low <= key - query <= high`.

    Every query and every key is in some pair, and both bounds are reached.

    Attributes:
        rows: Those of the batch that it is for. None is all.
        is_masked: Whether the mask has more to say within it.
    """

    rows: range | None
    queries: range
    keys: range
    low: int
    high: int
    is_masked: bool = False

    @staticmethod
    def rectangle(rows: range | None, queries: range, keys: range, is_masked: bool = False) -> Piece:
        return Piece(rows, queries, keys, keys[0] - queries[-1], keys[-1] - queries[0], is_masked)

    @property
    def has_window(self) -> bool:
        """Whether some query misses the first key."""
        return self.low > self.keys[0] - self.queries[-1]

    @property
    def has_diagonal(self) -> bool:
        """Whether some query misses the last key."""
        return self.high < self.keys[-1] - self.queries[0]

    @property
    def area(self) -> int:
        """The number of its pairs."""
        below, above = self.low - (self.keys[0] - self.queries[-1]), self.keys[-1] - self.queries[0] - self.high
        return len(self.queries) * len(self.keys) - (below * (below + 1) + above * (above + 1)) // 2

    def within(self, queries: range | None = None, keys: range | None = None) -> Piece | None:
        queries, keys = _common(self.queries, queries), _common(self.keys, keys)
        if not (queries and keys):
            return None
        queries = _common(queries, range(keys.start - self.high, keys.stop - self.low))
        if not queries:
            return None
        keys = _common(keys, range(queries.start + self.low, queries.stop + self.high))
        low, high = max(self.low, keys[0] - queries[-1]), min(self.high, keys[-1] - queries[0])
        return Piece(self.rows, queries, keys, low, high, self.is_masked)

    def cut_at(self, queries: tuple[int, ...] = (), keys: tuple[int, ...] = ()) -> Iterator[Piece]:
        for some in _runs(self.queries, queries):
            if band := self.within(some):
                yield from filter(None, (band.within(keys=run) for run in _runs(band.keys, keys)))

    def in_blocks(self, queries: int, keys: int) -> Iterator[Piece]:
        for band in self.cut_at(tuple(self.queries[::queries])):
            yield from band.cut_at(keys=tuple(band.keys[::keys]))

    def at_corners(self) -> Iterator[Piece]:
        """In pieces that are rectangles, or have no more queries than keys."""
        full = self.keys.stop - self.high
        return self.cut_at((full, max(full, self.keys.start - self.low)))


def _common(a: range, b: range | None) -> range:
    return a if b is None else range(max(a.start, b.start), min(a.stop, b.stop))


def _runs(whole: range, cuts: tuple[int, ...]) -> Iterator[range]:
    edges = sorted({whole.start, whole.stop, *(cut for cut in cuts if cut in whole)})
    return (range(start, stop) for start, stop in pairwise(edges))


def hull(runs: Iterator[range]) -> range:
    starts, stops = zip(*((run.start, run.stop) for run in runs), strict=True)
    return range(min(starts), max(stops))


def pieces_of(start: np.ndarray, stop: np.ndarray, is_plain: np.ndarray) -> list[Piece]:
    """From each query's span of keys, by rows. Neighbouring rows that are alike share their pieces."""
    differs = ((start[1:] != start[:-1]) | (stop[1:] != stop[:-1]) | (is_plain[1:] != is_plain[:-1])).any(1)
    edges = [0, *(np.flatnonzero(differs) + 1).tolist(), len(start)]
    return [
        piece
        for first, last in pairwise(edges)
        for piece in _of_row(range(first, last) if edges[2:] else None, start[first], stop[first], is_plain[first])
    ]


def _of_row(rows: range | None, start: np.ndarray, stop: np.ndarray, is_plain: np.ndarray) -> Iterator[Piece]:
    """Down a piece, the first key stands still and then moves with the query. The last does the reverse."""
    kinds = np.where(start < stop, np.where(is_plain, 1, 2), 0)
    moves, grows = np.diff(start), np.diff(stop)
    jumps = (moves < 0) | (moves > 1) | (grows < 0) | (grows > 1) | (kinds[1:] != kinds[:-1])
    turns = np.zeros_like(jumps)
    turns[1:] = ~jumps[:-1] & ((moves[1:] < moves[:-1]) | (grows[1:] > grows[:-1]))
    breaks = (kinds[1:] != kinds[:-1]) | ((kinds[1:] == 1) & (jumps | turns))
    for first, end in pairwise([0, *(np.flatnonzero(breaks) + 1).tolist(), len(start)]):
        if kinds[first] == 1:
            keys = range(int(start[first]), int(stop[end - 1]))
            yield Piece(rows, range(first, end), keys, int(start[end - 1]) - end + 1, int(stop[first]) - 1 - first)
        for at in range(first, end, _MASKED_QUERIES) if kinds[first] == 2 else ():
            some = slice(at, min(at + _MASKED_QUERIES, end))
            keys = range(int(start[some].min()), int(stop[some].max()))
            yield Piece.rectangle(rows, range(some.start, some.stop), keys, is_masked=True)
