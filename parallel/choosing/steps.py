"""A model of a whole step on a layout: each rank's units for each micro-batch, and the waits of a pipeline."""

from __future__ import annotations

import math
from collections import Counter
from functools import cache, lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from shardmesh.parallel.choosing.layout import Cost, Layout, Shape, Task
from shardmesh.parallel.choosing.memory import Memory
from shardmesh.parallel.choosing.pieces import load_of, load_of_logits
from shardmesh.parallel.choosing.rank import Rank
from shardmesh.parallel.choosing.survey import Piece, Survey, Weights
from shardmesh.parallel.choosing.units import Seconds, Unit
from shardmesh.parallel.pipeline.schedules import PipelineSchedule

# How often a fused AdamW goes over a weight, and what weighting several micro-batches adds to that.
_OPTIMIZER_PASSES, _WEIGHTING_PASSES = 9, 2


class _Units:
    """Of the whole model, for one kind of rank."""

    def __init__(self, rank: Rank, saves_memory: bool) -> None:
        survey, self.rank = rank.survey, rank
        self.blocks = {piece: Unit(rank, load_of(rank, piece, True), is_block=True) for piece in set(survey.blocks)}
        self.first = [Unit(rank, load_of(rank, survey.first, False), is_first=True)]
        self.last = [Unit(rank, load_of(rank, survey.last, False))]
        for head in survey.heads:
            load = load_of_logits(rank, head, saves_memory)
            load.dense = Weights() if head.is_tied and rank.shape.pp == 1 else load.dense
            self.last.append(Unit(rank, load))


class _Stages(NamedTuple):
    """One rank's along `pp`: how many of each block, and whether they include the first stage and the last."""

    blocks: tuple[tuple[Piece, int], ...]
    is_first: bool
    is_last: bool


class _Alone(NamedTuple):
    """One rank's step by itself, the seconds of one micro-batch and of its weights' gradients, and its peak."""

    alone: Seconds
    microbatch: float
    of_weights: float
    peak: float


class StepModel:
    def __init__(self, survey: Survey, task: Task) -> None:
        self.survey, self.task = survey, task
        self._units = lru_cache(maxsize=64)(self._make_units)
        self._ranks = cache(self._deal)

    def cost(self, layout: Layout) -> Cost:
        shape, task = layout.shape, self.task
        rows = math.ceil(task.rows_of_a_share(shape) / layout.microbatches)
        units = self._units(shape, rows, layout.recompute != "none")
        ranks = [self._alone(layout, units, *each) for each in self._ranks(layout.stages, shape.pp)]
        alone = max(each.alone for each in ranks)
        step = alone.total + self._bubble(layout, units.rank, ranks)
        flops = self.survey.flops / self.survey.rows * task.rows * (shape.shares if task.local_batches else 1)
        return Cost(
            step=step,
            peak=max(each.peak for each in ranks),
            exposed=alone.total - alone.without_network,
            idle=1 - alone.total / step,
            utilization=flops / (shape.ranks * task.profile.peak_flops * step),
            is_host_bound=alone.host > 0.8 * alone.total,
        )

    def _make_units(self, shape: Shape, rows: int, saves_memory: bool) -> _Units:
        return _Units(Rank(self.survey, self.task, shape, rows), saves_memory)

    def _deal(self, stages: tuple[int, ...] | None, ranks: int) -> list[tuple[int, _Stages]]:
        """Of ranks with like stages only the first, which holds the most micro-batches."""
        spans = list(pairwise(accumulate(stages or (len(self.survey.blocks),), initial=0)))
        found: dict[_Stages, int] = {}
        for place in range(ranks):
            blocks = Counter(piece for start, stop in spans[place::ranks] for piece in self.survey.blocks[start:stop])
            found.setdefault(_Stages(tuple(blocks.items()), place == 0, place == ranks - 1), place)
        return [(place, own) for own, place in found.items()]

    def _alone(self, layout: Layout, units: _Units, place: int, own: _Stages) -> _Alone:
        rank, pp, microbatches = units.rank, layout.shape.pp, layout.microbatches
        members = dict.fromkeys(units.first * own.is_first + units.last * own.is_last, 1)
        members |= {units.blocks[piece]: count for piece, count in own.blocks}
        flights = _in_flight(layout.schedule, pp, microbatches, layout.chunks, place) if layout.schedule else 1
        memory = Memory(self.task, layout, members, flights / layout.chunks)
        host = rank.host("micro-batch")
        if pp > 1:
            elsewhere = len(self.survey.blocks) - sum(count for _, count in own.blocks)
            host += rank.host("stage", layout.chunks) + rank.host("block elsewhere", elsewhere)
        each, alone = (_microbatch(memory, is_alone).plus(Seconds(host, host, host)) for is_alone in (False, True))
        speed = rank.profile.host_bandwidth if self.task.offloads else rank.profile.bandwidth
        optimizer = memory.sharded.trained * (_OPTIMIZER_PASSES + _WEIGHTING_PASSES * (microbatches > 1)) / speed
        of_weights = sum(count * unit.load.of_weights for unit, count in memory.blocks.items())
        total = alone.plus(each, microbatches - 1).plus(Seconds(optimizer, optimizer))
        # A stage holds what it received and what it sent, and a gradient each way.
        return _Alone(total, each.total, of_weights, memory.peak + 2 * (flights + 1) * _sent(rank) * (pp > 1))

    def _bubble(self, layout: Layout, rank: Rank, ranks: list[_Alone]) -> float:
        """The slowest rank waits for the first micro-batch to come, and for the last one's gradient to get back."""
        usual = sorted(ranks, key=lambda each: each.microbatch)[(len(ranks) - 1) // 2]
        filled = 2 * usual.of_weights if layout.schedule == "zero_bubble" and not self.task.compile else 0
        _, send = rank.ring(2 * _sent(rank), 2, max(layout.shape.ranks // 2, 1))
        return (layout.shape.pp - 1) * ((usual.microbatch - filled) / layout.chunks + 2 * send)


def _sent(rank: Rank) -> float:
    """The bytes of a micro-batch between two stages."""
    return rank.survey.first.stream * rank.scale * rank.stream_share


def _microbatch(memory: Memory, is_alone: bool) -> Seconds:
    total = Seconds()
    for unit, count in memory.units.items():
        recomputed, kept = memory.recomputed * unit.is_block, memory.kept[unit]
        for recompute, share in ((memory.layout.recompute, recomputed), ("none", 1 - recomputed)):
            for is_kept, some in ((True, kept), (False, count - kept)):
                if share and some:
                    total = total.plus(unit.seconds(recompute, is_kept, is_alone), share * some)
    return total


@lru_cache(maxsize=4096)
def _in_flight(kind: str, ranks: int, microbatches: int, chunks: int, place: int) -> int:
    return PipelineSchedule(kind, ranks, microbatches, ranks * chunks).in_flight(place)
