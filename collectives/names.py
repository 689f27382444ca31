"""How groups and sets of ranks are written."""

import functools
import itertools
from collections.abc import Iterable


def name_of(ranks: tuple[int, ...], label: str) -> str:
    """Such as "[0,2]", "[0,1,...,63]", or with a channel's label "[0,2]/checkpoint"."""
    step = ranks[1] - ranks[0] if len(ranks) > 4 else 0
    if step and ranks == tuple(range(ranks[0], ranks[-1] + step, step)):
        members = f"{ranks[0]},{ranks[1]},...,{ranks[-1]}"
    else:
        members = ",".join(map(str, ranks))
    return f"[{members}]{label}"


@functools.lru_cache(maxsize=1024)
def parse_name(name: str) -> tuple[tuple[int, ...], str]:
    members, _, label = name[1:].partition("]")
    if "..." not in members:
        return tuple(map(int, members.split(","))), label
    first, second, last = map(int, members.replace("...,", "").split(","))
    return tuple(range(first, last + second - first, second - first)), label


def span(ranks: Iterable[int]) -> str:
    """Such as "rank 3" or "ranks 0-2, 5"."""
    ordered = sorted(ranks)
    runs = [[rank for _, rank in run] for _, run in itertools.groupby(enumerate(ordered), lambda p: p[1] - p[0])]
    text = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"rank {text}" if len(ordered) == 1 else f"ranks {text}"
