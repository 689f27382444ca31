"""Deals matrices to workers, in rounds of bounded size, so that all get the same arithmetic. Pure."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple


class Pile(NamedTuple):
    """`matrices` like matrices, with the cost and the bytes of each."""

    matrices: int
    flops: int
    nbytes: int


# For each worker that has any, how many matrices it takes of each pile.
Hands = dict[int, Counter[int]]


def deal(piles: Sequence[Pile], workers: int, limit: int) -> list[Hands]:
    """The rounds. In each, a worker gets at most `limit` bytes, or one matrix.

    The costliest matrix that is left goes to the worker that has had the least. So after every round, and not only
    after the last, the workers are within one matrix of each other: a round's exchange makes them wait for the slowest.
    """
    loads = [(0, worker) for worker in range(workers)]
    rounds: list[Hands] = []
    held: Counter[int] = Counter()
    for index in sorted(range(len(piles)), key=lambda index: -piles[index].flops):
        pile = piles[index]
        for _ in range(pile.matrices):
            load, worker = loads[0]
            heapq.heapreplace(loads, (load + pile.flops, worker))
            if not rounds or (held[worker] and held[worker] + pile.nbytes > limit):
                rounds.append(defaultdict(Counter))
                held.clear()
            rounds[-1][worker][index] += 1
            held[worker] += pile.nbytes
    return [dict(hands) for hands in rounds]
