"""Where to cut a tensor-parallel layer's positions, so that each slice's collective runs under another's matmul.

Times are in units of one unsliced collective. They only steer the order of work, and no result depends on them.
"""

from __future__ import annotations

from functools import lru_cache
from itertools import accumulate, combinations, pairwise

# A layer with this many features on a rank takes as long as its collective, on an H100 with NVLink.
BALANCED_WIDTH = 1600
# A collective's latency, as the time to send this many bytes.
LATENCY_BYTES = 8 << 20
# Slices are whole eighths of the positions, and whole tiles of a matmul.
_PARTS, _MOST_SLICES, TILE = 8, 4, 128


@lru_cache(maxsize=256)
def slices(rows: int, nbytes: int, width: int, gathers: bool) -> tuple[slice, ...]:
    """Of a rank's `rows`, for a collective of `nbytes` in all, before a matmul of `width` or else after it."""
    ends = sorted({rows * part // _PARTS // TILE * TILE for part in range(_PARTS)} - {0})
    choices = [(0, *inner, rows) for count in range(_MOST_SLICES) for inner in combinations(ends, count)]

    def time(cuts: tuple[int, ...]) -> float:
        shares = [(stop - start) / rows for start, stop in pairwise(cuts)]
        wire = [share + LATENCY_BYTES / nbytes for share in shares]
        work = [share * width / BALANCED_WIDTH for share in shares]
        first, second = (wire, work) if gathers else (work, wire)
        end = 0.0
        for ready, duration in zip(accumulate(first), second, strict=True):
            end = max(end, ready) + duration
        return end

    return tuple(slice(*pair) for pair in pairwise(min(choices, key=time) if ends else choices[0]))
