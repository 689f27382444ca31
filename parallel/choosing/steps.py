"""A model of a whole step on a layout: its pieces with FSDP's collectives around them, on a pipeline's stages."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from shardmesh.parallel.choosing.layout import Cost, Layout, Shape, Task
from shardmesh.parallel.choosing.pieces import Load, Rank, Times
from shardmesh.parallel.choosing.survey import Piece, Survey, Weights
from shardmesh.parallel.pipeline.schedules import PipelineSchedule

# The host's work for a micro-batch, in a profile's `op_time`: around the blocks, and for a block of another stage.
_HOST_AROUND, _HOST_ELSEWHERE, _HOST_STAGE = 580, 45, 250
# A fused AdamW goes over a weight so many times, and one with `foreach` holds one more copy of all.
_OPTIMIZER_PASSES = 9
# The share of FSDP's traffic that a block's own waits behind, and see `_slower`.
_QUEUED, _SHARPNESS = 0.57, 4


@dataclass
class Unit:
    """A load with what FSDP does for it.

    Attributes:
        sharded: A rank's shards.
        whole: Its weights as they are gathered.
        gather: The kernels and the wire of one gather; `reduce` of one reduce-scatter; `sum` of the replicas' sum.
    """

    load: Load
    sharded: Weights
    whole: Weights
    gather: Times
    reduce: Times
    sum: Times

    @property
    def held(self) -> float:
        """If it stays gathered from one micro-batch to the next."""
        return self.whole.used + self.whole.reduced


def _unit(rank: Rank, load: Load, in_fp8: bool = False) -> Unit:
    shape, unit = rank.shape, Unit(load, Weights(), Weights(), Times(), Times(), Times())
    pool = shape.dp * shape.cp * shape.tp
    for weights, size, stride in (
        (load.dense, shape.dp * shape.cp, shape.tp),
        (load.experts, pool // shape.ep, shape.ep),
    ):
        unit.sharded.add(weights, 1 / size)
        unit.whole.add(weights)
        used = weights.used / (2 if in_fp8 and weights is load.dense else 1)
        for times, nbytes, ranks, apart in (
            (unit.gather, used, size, stride),
            (unit.reduce, weights.reduced, size, stride),
            (unit.sum, 2 * weights.reduced / size, shape.dp_replicate, pool),
        ):
            link, seconds = rank.ring(nbytes, ranks, apart)
            times.wire[link] += seconds
        unit.gather.kernels += rank.moving((weights.stored + used) / size + 1.6 * used * (size > 1))
        unit.reduce.kernels += rank.moving(2 * weights.reduced / size)
    for times in (unit.gather, unit.reduce):
        times.host = rank.host("unit") * bool(unit.whole.stored)
    if rank.task.offloads:
        unit.gather.waits = unit.reduce.waits = unit.sharded.stored / rank.profile.host_bandwidth / 2
    return unit


class Seconds(NamedTuple):
    """All in all, if the network took no time, and the host's alone."""

    total: float = 0
    without_network: float = 0
    host: float = 0

    def plus(self, other: Seconds, count: float = 1) -> Seconds:
        return Seconds(self[0] + count * other[0], self[1] + count * other[1], self[2] + count * other[2])


def _together(*parts: Times, hides: bool = True) -> Seconds:
    """A pass, and FSDP's work beside it. Kernels hide the wire, each link by itself, unless none run meanwhile."""
    total = Times()
    for part in parts:
        total.add(part)
    # What the kernels wait for queues behind FSDP's traffic on the same link.
    queued = sum(total.wire[link] - own for link, own in parts[0].wire.items() if own) * _QUEUED
    busy, wire = total.kernels + total.waits + queued, max(total.wire.values())
    device = _slower(busy, wire) if hides else busy + sum(total.wire.values())
    return Seconds(_slower(device, total.host), _slower(total.kernels, total.host), total.host)


def _slower(a: float, b: float) -> float:
    """Of two things that run side by side, the slower sets the pace, but not at every moment."""
    return float((a**_SHARPNESS + b**_SHARPNESS) ** (1 / _SHARPNESS))


class _Stages(NamedTuple):
    """One rank's: how many of each block, and whether they include the first stage and the last."""

    blocks: tuple[tuple[Piece, int], ...]
    is_first: bool
    is_last: bool


class _Tally(NamedTuple):
    """One rank's step by itself, the seconds of a micro-batch on its stages and of their weights' gradients."""

    alone: Seconds
    microbatch: float
    of_weights: float
    peak: float


class StepModel:
    def __init__(self, survey: Survey, task: Task) -> None:
        self.survey, self.task = survey, task
        self._units = lru_cache(maxsize=256)(self._make_units)
        self._passes = lru_cache(maxsize=1024)(self._time_passes)
        self._ranks = lru_cache(maxsize=None)(self._deal)

    def _make_units(self, shape: Shape, rows: int, saves_memory: bool) -> dict[object, Unit]:
        survey, rank = self.survey, Rank(self.survey, self.task, shape, rows)
        units: dict[object, Unit] = {
            x: _unit(rank, rank.load(x, True), bool(self.task.fp8)) for x in set(survey.blocks)
        }
        units |= {piece: _unit(rank, rank.load(piece, False)) for piece in (survey.first, survey.last)}
        for at, head in enumerate(survey.heads):
            load = rank.logits(head, saves_memory)
            load.dense = Weights() if head.is_tied and shape.pp == 1 else load.dense
            units[at] = _unit(rank, load)
        return units

    def _time_passes(self, key: tuple[Shape, int, bool], which: object, recompute: str) -> dict[str, Seconds]:
        """Of one micro-batch: by itself, with all of FSDP's collectives, as the first and as the last of a step."""
        unit, hides = self._units(*key)[which], which is not self.survey.first
        load, gather = unit.load, unit.gather
        backward = Times()
        for times in (load.backward, {"none": Times(), "selective": load.selective}.get(recompute, load.again)):
            backward.add(times)
        again = (gather,) if isinstance(which, Piece) and which in self.survey.blocks else ()
        # A large layer's matmul adds to its gradient. Any other gradient is first made, and then cast.
        adding = Times(unit.whole.reduced * (1 if again else 4.5) / self.task.profile.bandwidth)
        forwards = _together(load.forward), _together(load.forward, gather, hides=hides)
        return {
            "kept": forwards[0].plus(_together(backward, adding)),
            "kept, once": forwards[1].plus(_together(backward, unit.reduce, unit.sum, hides=hides)),
            "freed": forwards[1].plus(_together(backward, *again, unit.reduce, hides=hides)),
            "freed, once": forwards[1].plus(_together(backward, *again, unit.reduce, unit.sum, hides=hides)),
        }

    def _deal(self, stages: tuple[int, ...] | None, ranks: int) -> list[tuple[int, _Stages]]:
        """Of ranks with like stages only the first, which holds the most micro-batches."""
        spans = list(pairwise(accumulate(stages or (len(self.survey.blocks),), initial=0)))
        found: dict[_Stages, int] = {}
        for rank in range(ranks):
            blocks = Counter(piece for start, stop in spans[rank::ranks] for piece in self.survey.blocks[start:stop])
            found.setdefault(_Stages(tuple(blocks.items()), rank == 0, rank == ranks - 1), rank)
        return [(rank, own) for own, rank in found.items()]

    def cost(self, layout: Layout) -> Cost:
        shape, count, profile = layout.shape, layout.microbatches, self.task.profile
        rows = self.task.rows if self.task.local_batches else math.ceil(self.task.rows / shape.shares)
        key = shape, math.ceil(rows / count), layout.recompute != "none"
        tallies = [self._tally(layout, key, *each) for each in self._ranks(layout.stages, shape.pp)]
        slowest = max(tallies, key=lambda each: each.alone.total)
        alone = step = slowest.alone.total
        if shape.pp > 1:
            step += self._bubble(layout, key, tallies)
        every = self.task.rows * (shape.shares if self.task.local_batches else 1)
        utilization = self.survey.flops * every / self.survey.rows / (shape.ranks * profile.peak_flops * step)
        exposed = alone - slowest.alone.without_network
        is_host_bound = slowest.alone.host > 0.8 * alone
        return Cost(step, max(each.peak for each in tallies), exposed, 1 - alone / step, utilization, is_host_bound)

    def _bubble(self, layout: Layout, key: tuple[Shape, int, bool], tallies: list[_Tally]) -> float:
        """The slowest rank waits for the first micro-batch to come, and for the last one's gradient to get back."""
        shape, chunks = layout.shape, len(layout.stages or ()) // layout.shape.pp
        usual = sorted(tallies, key=lambda each: each.microbatch)[(len(tallies) - 1) // 2]
        each = usual.microbatch - 2 * usual.of_weights * (layout.schedule == "zero_bubble" and not self.task.compile)
        return (shape.pp - 1) * (each / chunks + 2 * self._send(key))

    def _send(self, key: tuple[Shape, int, bool]) -> float:
        rank = Rank(self.survey, self.task, *key[:2])
        nbytes = self.survey.first.stream * rank.scale * rank.stream_share
        return rank.ring(2 * nbytes, 2, math.prod(key[0][1:5]) * key[0].pp // 2)[1]

    def _tally(self, layout: Layout, key: tuple[Shape, int, bool], rank: int, own: _Stages) -> _Tally:
        survey, profile, units, count = self.survey, self.task.profile, self._units(*key), layout.microbatches
        around = [survey.first] * own.is_first + [survey.last, *range(len(survey.heads))] * own.is_last
        members = [*((which, 1) for which in around), *own.blocks]
        chunks, flights = len(layout.stages or (1,)) // layout.shape.pp, 1.0
        if layout.schedule is not None:
            flights = _in_flight(layout.schedule, layout.shape.pp, count, chunks, rank) / chunks
        memory = _Memory(self, layout, [(units[which], n) for which, n in members], len(around), flights, own.is_last)
        total, each, of_weights = Seconds(), Seconds(), 0.0
        for at, (which, n) in enumerate(members):
            is_block, kept = at >= len(around), memory.kept[at] / n
            share = memory.recomputed if is_block else 0
            for recompute, part in ((layout.recompute, share), ("none", 1 - share)):
                passes = self._passes(key, which, recompute) if part else {}
                for name, fraction in (("kept", kept), ("freed", 1 - kept)) if part else ():
                    total = total.plus(passes[name], n * part * fraction * (count - 1))
                    total = total.plus(passes[f"{name}, once"], n * part * fraction)
                    each = each.plus(passes[name], n * part * fraction)
            of_weights += n * units[which].load.of_weights * is_block
        elsewhere = len(survey.blocks) - sum(n for _, n in own.blocks)
        host = (
            _HOST_AROUND + (_HOST_ELSEWHERE * elsewhere + _HOST_STAGE * chunks) * (layout.shape.pp > 1)
        ) * profile.op_time
        speed = profile.host_bandwidth if self.task.offloads else profile.bandwidth
        optimizer = memory.sharded.trained * (_OPTIMIZER_PASSES + 2 * (count > 1)) / speed
        total = total.plus(Seconds(host, host, host), count).plus(Seconds(optimizer, optimizer, 0))
        return _Tally(total, each.total + host, of_weights, memory.peak)


@lru_cache(maxsize=4096)
def _in_flight(kind: str, ranks: int, microbatches: int, chunks: int, rank: int) -> int:
    return PipelineSchedule(kind, ranks, microbatches, ranks * chunks).in_flight(rank)


class _Memory:
    """One rank's. Its first `outer` units are the code around the blocks, and it holds `flights` micro-batches.

    Attributes:
        recomputed: The share of its blocks that are.
        kept: How many of each unit stay gathered between micro-batches.
    """

    def __init__(
        self, model: StepModel, layout: Layout, units: list[tuple[Unit, int]], outer: int, flights: float, is_last: bool
    ) -> None:
        around, blocks, self.sharded = [unit for unit, _ in units[:outer]], units[outer:], Weights()
        for unit, n in units:
            self.sharded.add(unit.sharded, n)
        state = (self.sharded.stored + 2 * self.sharded.trained) * (not model.task.offloads)
        gradients = self.sharded.trained * (not model.task.offloads)
        largest = max((unit for unit, _ in blocks), key=lambda unit: unit.held, default=None)
        root = around[0].held if around else 0
        needed = state + gradients + 2 * root + 2 * (largest.held if largest else 0)  # As `free_bytes` has it.
        self.recomputed = _recomputed(layout.recompute, blocks, model.task.room - needed)
        saved = sum(n * _saved(unit.load, layout.recompute, self.recomputed) for unit, n in blocks) * flights
        outside = sum(unit.load.saved + unit.whole.used for unit in around)
        is_piped, is_repeated = layout.shape.pp > 1, layout.microbatches > 1
        room = (model.task.room - max(needed, (state + saved + outside) * (not is_piped))) / 2
        self.kept = _kept(units, room) if is_repeated or is_piped else [0] * len(units)
        held = sum(count * unit.held for count, (unit, _) in zip(self.kept, units, strict=True))
        # The shards of a kept unit's gradients come as its whole gradients go.
        early = sum((n - kept) * unit.sharded.trained for kept, (unit, n) in zip(self.kept, units, strict=True))
        base = state + held + early * is_repeated * (not model.task.offloads)
        free = [unit for kept, (unit, n) in zip(self.kept, units, strict=True) if kept < n]
        moving = max((2 * unit.whole.used + 2 * unit.whole.reduced for unit, _ in blocks if unit in free), default=0)
        working = max((unit.load.working + unit.load.sliced * bool(self.recomputed) for unit, _ in blocks), default=0)
        head = max((unit.load.working for unit in around), default=0)
        casts = max((unit.whole.reduced + unit.whole.used for unit in around), default=0)
        gathered = sum(unit.whole.used for unit in around if unit in free)
        outside = sum(unit.load.saved for unit in around)
        self.peak = max(
            base + saved + outside + gathered + max(head + (largest.whole.used if largest else 0), 0) * is_last,
            base + saved + gathered + max(moving + working, casts * is_last + moving / 2),
            state + gradients + casts + gathered + moving / 2,
            state + 2 * gradients,
        )


def _saved(load: Load, recompute: str, share: float) -> float:
    return share * (load.kept if recompute == "selective" else load.inputs) + (1 - share) * load.saved


def _recomputed(recompute: str, blocks: list[tuple[Unit, int]], free: float) -> float:
    """With "auto", as a `Fitter` decides."""
    if recompute != "auto" or not blocks:
        return float(recompute != "none")
    count, saved = sum(n for _, n in blocks), sum(n * unit.load.saved for unit, n in blocks)
    room = free - 2 * max(unit.load.saved for unit, _ in blocks) - sum(n * unit.load.inputs for unit, n in blocks)
    return 1 - min(max(room * count // max(saved, 1), 0), count) / count


def _kept(units: list[tuple[Unit, int]], room: float) -> list[int]:
    counts = []
    for unit, n in units:
        counts.append(count := int(min(max(room, 0) // max(unit.held, 1), n)))
        room -= count * unit.held
    return counts
