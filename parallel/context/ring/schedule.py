"""Which rank computes which pairs of positions in each step of the ring. Pure, and the same on all ranks.

Each rank holds one run of the queries and one of the keys. A **tile** is what one rank's queries have to do with one
rank's keys. In step t a rank works with the rank t places before it. Under a causal mask the first ranks would then
have nothing to do, so they take over tiles of the last ones: they get queries for their own keys, and send results
back. Every rank then has one tile in each of half as many steps.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from shardmesh.parallel.context.masks.pieces import Piece, hull


class Task(NamedTuple):
    """Part of a tile. Only the runs `queries` and `keys` travel, from their owners to the `worker`."""

    worker: int
    query_owner: int
    key_owner: int
    queries: range
    keys: range
    pieces: list[Piece]


def runs_of(sizes: Sequence[int]) -> list[range]:
    return [range(stop - size, stop) for size, stop in zip(sizes, accumulate(sizes), strict=True)]


def ring_steps(pieces: Sequence[Piece], queries: Sequence[int], keys: Sequence[int]) -> list[list[Task]]:
    """The tasks of each step, given how many queries and keys each rank has.

    A rank's own tile comes half first and half last, to hide the first arrival and the last return.
    """
    ranks, tiles = len(queries), _tiles(pieces, queries, keys)
    is_causal, travels = all(i >= j for i, j in tiles), any(i != j for i, j in tiles)
    steps: list[list[Task]] = [[] for _ in range(ranks + 1)]
    for (i, j), tile in sorted(tiles.items()):
        distance = (i - j) % ranks
        if i == j:
            shares = [(0, i), (ranks, i)] if travels else [(0, i)]
        elif not is_causal or 2 * distance < ranks or not _is_large(tile, queries[i] * keys[j]):
            shares = [(distance, i)]
        else:
            shares = [(distance, j), (distance, i)] if 2 * distance == ranks else [(ranks - distance, j)]
        whole = hull(piece.queries for piece in tile)
        for at, (step, worker) in enumerate(shares):
            run = whole[len(whole) * at // len(shares) : len(whole) * (at + 1) // len(shares)]
            if some := list(filter(None, (piece.within(run) for piece in tile))):
                runs = hull(piece.queries for piece in some), hull(piece.keys for piece in some)
                steps[step].append(Task(worker, i, j, *runs, some))
    return [step for step in steps if step]


def _is_large(tile: list[Piece], most: int) -> bool:
    """Queries are more to send than keys, which a corner of a window does not repay."""
    return 2 * sum(piece.area for piece in tile) > most


def _tiles(pieces: Sequence[Piece], queries: Sequence[int], keys: Sequence[int]) -> dict[tuple[int, int], list[Piece]]:
    ends = tuple(accumulate(queries)), tuple(accumulate(keys))
    tiles = defaultdict(list)
    for piece in pieces:
        for part in piece.cut_at(*ends):
            tiles[bisect_right(ends[0], part.queries.start), bisect_right(ends[1], part.keys.start)].append(part)
    return tiles
