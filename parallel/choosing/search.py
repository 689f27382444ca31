"""Lists the layouts that a task allows, and picks one. Nothing here runs a model or communicates."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cache

from shardmesh.parallel.choosing.layout import Layout, Option, Shape, Task
from shardmesh.parallel.choosing.pieces import load_of, load_of_logits
from shardmesh.parallel.choosing.rank import Rank
from shardmesh.parallel.choosing.steps import StepModel
from shardmesh.parallel.choosing.survey import Survey
from shardmesh.parallel.pipeline.schedules import KINDS
from shardmesh.parallel.pipeline.stages import balanced

# The model cannot tell apart layouts whose times are this close, so the simpler one is taken.
CLOSE = 0.02
_FEWEST_POSITIONS, MOST_RANKS = 256, 1 << 16


def _divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


class Search:
    def __init__(self, survey: Survey, task: Task) -> None:
        self.survey, self.task, self.model = survey, task, StepModel(survey, task)
        self._stages = cache(self._balance)
        pieces = (*set(survey.blocks), survey.first, survey.last)
        self._experts = [layer.count for piece in pieces for layer in piece.experts]
        self._units = max((split.units for piece in pieces if piece.regions for split in piece.parts), default=1)

    def options(self, ranks: int) -> list[Option]:
        """The best for each mesh and `ep`: the fastest that fits, or else the smallest. The best of all is first."""
        found = [self.best(options) for shape in self._shapes(ranks) if (options := self.on(shape))]
        found.sort(key=lambda each: (not self.fits(each), each.cost.step if self.fits(each) else each.cost.peak))
        best = self.best(found) if found else None
        return sorted(found, key=lambda each: each is not best)

    def on(self, shape: Shape) -> list[Option]:
        return [Option(layout, self.model.cost(layout)) for layout in self._layouts(shape)]

    def fits(self, option: Option) -> bool:
        return option.cost.peak <= self.task.room

    def best(self, options: list[Option]) -> Option:
        if not (fitting := list(filter(self.fits, options))):
            return min(options, key=lambda each: each.cost.peak)
        if self.survey.mixes_rows:
            fitting = [each for each in fitting if each.layout.microbatches == 1] or fitting
        if self.survey.mixes_positions:
            fitting = [each for each in fitting if each.layout.shape.cp == 1] or fitting
        least = min(each.cost.step for each in fitting)
        return min((each for each in fitting if each.cost.step <= least * (1 + CLOSE)), key=_intricacy)

    def enough(self, ranks: int) -> Option | None:
        """The best on the fewest ranks that fit it, of twice as many, four times as many and so on."""
        while (ranks := 2 * ranks) <= MOST_RANKS:
            frugal = (layout for shape in self._shapes(ranks) for layout in self._frugal(shape))
            if any(self.model.cost(layout).peak <= self.task.room for layout in frugal):
                return self.options(ranks)[0]
        return None

    def _frugal(self, shape: Shape) -> Iterable[Layout]:
        """Those that may need the least memory."""
        layouts = [] if shape.dp_replicate > 1 else list(self._layouts(shape))
        most = max((layout.microbatches for layout in layouts), default=1)
        schedules = None, self.task.schedule or "1f1b"
        return (each for each in layouts if each.microbatches == most and each.schedule in schedules)

    def _shapes(self, ranks: int) -> Iterator[Shape]:
        survey, task, node = self.survey, self.task, self.task.profile.network.ranks_per_node
        if task.local_batches:  # Each rank has a batch of its own, so none can share one.
            most_pp = most_cp = most_tp = 1
        else:
            most_pp, most_tp = max(len(survey.blocks), 1), min(node, self._units)
            most_cp = max(survey.length // _FEWEST_POSITIONS, 1) if survey.can_cut_positions else 1
        for pp in (size for size in _divisors(ranks) if size <= most_pp):
            for tp in (size for size in _divisors(ranks // pp) if size <= most_tp and node % size == 0):
                for cp in (size for size in _divisors(ranks // pp // tp) if size <= most_cp):
                    for dp in _divisors(shares := ranks // pp // tp // cp):
                        # Replicas without a row would only repeat the others' work.
                        if shares <= task.rows or shares == dp or task.local_batches:
                            yield from (Shape(pp, shares // dp, dp, cp, tp, ep) for ep in self._eps(dp * cp * tp))

    def _eps(self, pool: int) -> list[int]:
        if self.task.ep is not None or not self._experts:
            return [ep for ep in [self.task.ep or 1] if pool % ep == 0]
        return [ep for ep in _divisors(pool) if ep <= max(self._experts)]

    def _layouts(self, shape: Shape) -> Iterator[Layout]:
        task, can_recompute = self.task, self.survey.blocks and self.survey.can_recompute
        for count in self._microbatches(shape):
            for schedule, stages in self._pipelines(shape.pp, count):
                kinds = ["none", "selective", "full", *["auto"] * (shape.pp == 1)] if can_recompute else ["none"]
                # Weights' gradients that are put off hold what a recomputation would free.
                kinds = ["none"] if schedule == "zero_bubble" and task.schedule is None else kinds
                for recompute in [task.recompute] if task.recompute else kinds:
                    yield Layout(shape, recompute, count, schedule, stages, bool(self._experts))

    def _microbatches(self, shape: Shape) -> list[int]:
        """Those that leave each share 1, 2, 3, 4, 6, 8, 12 or so many rows."""
        rows = self.task.rows_of_a_share(shape)
        if self.task.microbatches is not None:
            return [min(self.task.microbatches, self.task.rows)]
        sizes = [base << power for power in range(rows.bit_length()) for base in (1, 3)]
        sizes = [size for size in sizes if self.survey.can_cut_rows and self.survey.rows <= size < rows]
        return sorted({1, *(math.ceil(rows / size) for size in sizes)})

    def _pipelines(self, ranks: int, microbatches: int) -> Iterator[tuple[str | None, tuple[int, ...] | None]]:
        task, blocks = self.task, len(self.survey.blocks)
        if ranks == 1:
            yield None, None
            return
        for kind in [task.schedule] if task.schedule else KINDS:
            is_useless = (kind != "1f1b" and microbatches < ranks) or (kind == "zero_bubble" and task.compile)
            given = len(task.stages) if isinstance(task.stages, Sequence) else task.stages
            count = given or ranks * (2 if kind == "interleaved" else 1)
            is_valid = count % ranks == 0 and (count == ranks or kind != "1f1b") and (given or count <= blocks)
            if is_valid and not (is_useless and task.schedule is None and (not given or given == ranks)):
                yield kind, tuple(task.stages) if isinstance(task.stages, Sequence) else self._stages(count)

    def _balance(self, count: int) -> tuple[int, ...]:
        """By the seconds of their kernels."""
        survey = self.survey
        rank = Rank(survey, self.task, Shape(1, 1, 1, 1, 1), survey.rows)
        loads = {piece: [load_of(rank, piece, False)] for piece in (survey.first, *set(survey.blocks), survey.last)}
        loads[survey.last] += [load_of_logits(rank, head, False) for head in survey.heads]
        pieces = [loads[piece] for piece in (survey.first, *survey.blocks, survey.last)]
        seconds = [sum(load.forward.kernels + load.backward.kernels for load in piece) for piece in pieces]
        return tuple(balanced(seconds, [sum(load.dense.stored for load in piece) for piece in pieces], count, math.inf))


def _intricacy(option: Option) -> tuple[int, float]:
    layout = option.layout
    axes = sum(size > 1 for size in (layout.shape.pp, layout.shape.cp, layout.shape.tp))
    return 2 * axes + (layout.recompute != "none") + (layout.microbatches > 1), option.cost.step
