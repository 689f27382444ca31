"""The strided copies that join ranks' shards into whole matrices, and cut them apart again. Pure."""

from __future__ import annotations

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardmesh.dtensor.layout import contiguous_strides

# For each dim of a matrix, the runs of indices that a rank holds.
Runs = Sequence[Sequence[range]]


class Box(NamedTuple):
    """The same elements, as `as_strided` finds them among the packed shards and among the whole matrices."""

    size: tuple[int, ...]
    packed_stride: tuple[int, ...]
    whole_stride: tuple[int, ...]
    packed_offset: int
    whole_offset: int


def shape_of(shard: Runs) -> tuple[int, ...]:
    return tuple(sum(map(len, runs)) for runs in shard)


def boxes_of(shape: Sequence[int], matrices: int, shards: Sequence[Runs], offsets: Sequence[int]) -> list[Box]:
    """The boxes of `matrices` matrices of `shape`. Each rank's shards of them lie one after another, from its offset.

    Boxes that are evenly spaced become one, so their number does not grow with the number of ranks.
    """
    boxes = [box for shard, at in zip(shards, offsets, strict=True) for box in _from_one(shape, matrices, shard, at)]
    while len(fewer := _folded(boxes)) < len(boxes):
        boxes = fewer
    return boxes


def _from_one(shape: Sequence[int], matrices: int, shard: Runs, offset: int) -> Iterator[Box]:
    local_shape = shape_of(shard)
    packed_stride, whole_stride = contiguous_strides(local_shape), contiguous_strides(shape)
    placed = [zip(runs, itertools.accumulate(map(len, runs), initial=0), strict=False) for runs in shard]
    for corner in itertools.product(*placed):
        runs, local_starts = zip(*corner, strict=True)
        yield Box(
            (matrices, *map(len, runs)),
            (math.prod(local_shape), *packed_stride),
            (math.prod(shape), *whole_stride),
            offset + sum(map(operator.mul, local_starts, packed_stride)),
            sum(run.start * step for run, step in zip(runs, whole_stride, strict=True)),
        )


def _folded(boxes: Sequence[Box]) -> list[Box]:
    """Each series of like boxes as one box with another dim."""
    alike: dict[object, list[list[Box]]] = defaultdict(list)
    for box in boxes:
        found = alike[box.size, box.packed_stride, box.whole_stride]
        if found and _continues(found[-1], box):
            found[-1].append(box)
        else:
            found.append([box])
    return [_joined(series) for found in alike.values() for series in found]


def _step(first: Box, second: Box) -> tuple[int, int]:
    return second.packed_offset - first.packed_offset, second.whole_offset - first.whole_offset


def _continues(series: Sequence[Box], box: Box) -> bool:
    step = _step(series[-1], box)
    # Torch has no negative strides.
    return min(step) > 0 if len(series) == 1 else step == _step(series[0], series[1])


def _joined(series: Sequence[Box]) -> Box:
    first = series[0]
    if len(series) == 1:
        return first
    packed_step, whole_step = _step(first, series[1])
    return first._replace(
        size=(len(series), *first.size),
        packed_stride=(packed_step, *first.packed_stride),
        whole_stride=(whole_step, *first.whole_stride),
    )
