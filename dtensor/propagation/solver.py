"""Turns a rule into placements for any mesh, at the least bytes moved. Pure, and the same on every rank.

Each mesh axis does one of three things for an op: it splits one factor wherever that appears, it lets a pending
reduction pass, or it has every rank do the same work. The solver tries the combinations that the inputs suggest.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from shardmesh.dtensor.layout import Cuts, Layout, checked_placements, piece_sizes
from shardmesh.dtensor.movement.route import Step, route
from shardmesh.dtensor.placements import LayoutError, Partial, Placement, Replicate, Shard
from shardmesh.dtensor.propagation.notation import Bound, Dim, Rule, Term, bind, factors_of, stem
from shardmesh.dtensor.torch_private import size_hint


class Operand(NamedTuple):
    """One tensor argument. `layout` is None if the call gave None there or, with `is_number`, a Python number."""

    layout: Layout | None
    is_written: bool = False
    is_plain: bool = False
    is_number: bool = False


class Cut(NamedTuple):
    """An axis splits `factor` as `shard` would split a dim 0 of its size."""

    factor: str
    shard: Shard


class Pass(NamedTuple):
    """An axis lets a pending reduction through these inputs."""

    inputs: tuple[int, ...]
    pending: Partial


Choice = Cut | Pass | None


@dataclass(frozen=True)
class Solution:
    """What each axis does, the layout that each input needs for it, and the placements of the outputs."""

    bound: Bound
    choices: tuple[Choice, ...]
    inputs: list[Layout | None]
    outputs: list[tuple[Placement, ...]]

    def cuts(self, factor: str) -> Cuts:
        return tuple((axis, cut.shard) for axis, cut in _ordered_cuts(self.choices) if cut.factor == factor)

    def local_size(self, factor: str) -> int:
        """How much of a factor this rank holds."""
        size, mesh = self.bound.sizes[factor], self.first.mesh
        for axis, shard in self.cuts(factor):
            size = shard.local_size(size, mesh.shape[axis], mesh._here()[axis])
        return size

    @property
    def first(self) -> Layout:
        """The layout that the first tensor is brought to."""
        return next(layout for layout in self.inputs if layout is not None)


def _ordered_cuts(choices: Sequence[Choice]) -> list[tuple[int, Cut]]:
    cuts = [(axis, choice) for axis, choice in enumerate(choices) if isinstance(choice, Cut)]
    return sorted(cuts, key=lambda pair: pair[1].shard.order)


class Problem:
    """One call of an op under a rule. `results` are its outputs as meta tensors, where torch can tell them."""

    def __init__(self, rule: Rule, operands: Sequence[Operand], results: Sequence[Tensor | None] | None) -> None:
        self.rule, self.operands, self.results = rule, operands, results
        self.bound = bind(rule, [None if operand.layout is None else operand.layout.shape for operand in operands])
        self.layouts = {index: operand.layout for index, operand in enumerate(operands) if operand.layout}
        self.mesh = next(iter(self.layouts.values())).mesh
        # An output that the call does not ask for puts no limit on the split.
        absent = {index for index, result in enumerate(results or ()) if result is None}
        outputs = self.bound.outputs[: len(results)] if results else self.bound.outputs
        self.outputs = [None if index in absent else term for index, term in enumerate(outputs)]

    def solve(self) -> Solution:
        found = [self._cuts_in(index) for index in self.layouts]
        options = [self._options(axis, found) for axis in range(self.mesh.ndim)]
        return min(self._solutions(options), key=self._cost)

    def every_solution(self) -> Iterator[Solution]:
        """Each way to run the op that the rule allows, whatever the inputs' layouts: for checking a rule."""
        names = sorted(set().union(*map(factors_of, self.bound.inputs)))
        options: list[Choice] = [None, *(Cut(name, Shard(0)) for name in names if self._may_split(name))]
        ordered = not any(layout.dtype.is_complex for layout in self.layouts.values())
        for op in ("sum", "max") if self.rule.copies and ordered else ("sum",):
            options += [Pass(inputs, Partial(op)) for inputs in self._linear()]
        return self._solutions([options] * self.mesh.ndim)

    def _solutions(self, options: Sequence[Sequence[Choice]]) -> Iterator[Solution]:
        for choices in itertools.product(*options):
            try:
                yield self._solution(choices)
            except LayoutError:
                continue

    def _may_split(self, factor: str) -> bool:
        if stem(factor) in self.rule.whole:
            return False
        kept = all(factor in factors_of(term) for term in self.outputs if term is not None)
        return kept or stem(factor) in self.rule.reduced

    def _may_skip(self, factor: str) -> bool:
        """Whether a rank with none of `factor` can tell its outputs, empty or zero, without running the kernel."""
        if self.results is None or None in self.bound.outputs or self.bound.sizes[factor] == 0:
            return False
        has_addend = self.rule.addends and stem(factor) in self.rule.reduced
        is_sum = self.rule.reduced.get(stem(factor), "sum") == "sum"
        return is_sum and not has_addend and not any(operand.is_written for operand in self.operands)

    def _options(self, axis: int, found: Sequence[dict[int, Cut]]) -> list[Choice]:
        options: list[Choice] = []
        for (index, layout), cuts in zip(self.layouts.items(), found, strict=True):
            if axis in cuts and self._may_split(cuts[axis].factor):
                options.append(cuts[axis])
            elif layout.placements[axis].is_shard() and self.mesh.shape[axis] > 1:
                # Moving the split to another dim sends a fraction of what gathering it would.
                options += [Cut(name, Shard(0, order=self.mesh.ndim)) for name in self._spare_factors(index, axis)]
        for inputs in self._linear():
            held = [self.layouts[index].placements[axis] for index in inputs]
            pending = next((placement for placement in held if isinstance(placement, Partial)), None)
            if pending is None or not (self.rule.copies or pending.reduce_op in Partial.LINEAR_REDUCE_OPS):
                continue
            others = [index for index, placement in zip(inputs, held, strict=True) if placement != pending]
            keeps_layout = any(self.operands[index].is_written for index in inputs if index not in others)
            if keeps_layout or all(index in self.rule.addends for index in others):
                options.append(Pass(inputs, pending))
        return [*dict.fromkeys(options), None]

    def _spare_factors(self, index: int, axis: int) -> list[str]:
        names = [dim[0][0] for dim in self.bound.inputs[index] or () if len(dim) == 1 and dim[0]]
        wide = [name for name in names if size_hint(self.bound.sizes[name]) >= self.mesh.shape[axis]]
        return [name for name in wide if self._may_split(name) and stem(name) not in self.rule.reduced]

    def _linear(self) -> Iterator[tuple[int, ...]]:
        """The sets of inputs that a pending reduction may pass without changing its value or growing."""
        results = [result for result in self.results or () if result is not None]
        for listed in self.rule.linear:
            inputs = tuple(index for index in listed if index in self.layouts)
            if not inputs or any(index >= len(self.operands) or self.operands[index].is_number for index in listed):
                continue  # A number in a tensor's place would be counted once for each rank.
            layouts = [self.layouts[index] for index in inputs]
            grows = sum(size_hint(r.numel()) for r in results) > sum(size_hint(math.prod(x.shape)) for x in layouts)
            if not grows and all(_keeps_sums(layout, result) for layout in layouts for result in results):
                yield inputs

    def _cuts_in(self, index: int) -> dict[int, Cut]:
        """An input's splits as splits of factors. These are only proposals: `_shards` decides what they mean."""
        found, layout, sizes = {}, self.layouts[index], dict(self.bound.sizes)
        for dim, cuts in zip(self.bound.inputs[index] or (), layout.cuts, strict=False):
            for axis, shard in cuts:
                cut = _as_cut(dim, sizes, shard, self.mesh.shape[axis])
                if cut is None:
                    break
                found[axis] = cut
                sizes[cut.factor] = cut.shard.local_size(sizes[cut.factor], self.mesh.shape[axis], 0)
        return found

    def _shards(self, term: Term, choices: Sequence[Choice]) -> dict[int, Shard]:
        """The splits of a tensor's dims that follow from the splits of factors, by axis."""
        shards: dict[int, Shard] = {}
        pieces = {factor: [size] for factor, size in self.bound.sizes.items()}
        for order, (axis, (factor, shard)) in enumerate(_ordered_cuts(choices)):
            if shard.unit != 1 and any(size % shard.unit != 0 for size in pieces[factor]):
                raise LayoutError
            dims = [index for index, dim in enumerate(term or ()) if factor in factors_of((dim,))]
            if len(dims) > 1:
                raise LayoutError
            if dims and term:
                shards[axis] = replace(_as_shard(term[dims[0]], pieces, factor, shard), dim=dims[0], order=order)
            pieces[factor] = piece_sizes(pieces[factor], shard, self.mesh.shape[axis])
            if stem(factor) in self.rule.nonempty and 0 in pieces[factor] and not self._may_skip(factor):
                raise LayoutError
        return shards

    def _solution(self, choices: tuple[Choice, ...]) -> Solution:
        inputs = [self._input(index, choices) if index in self.layouts else None for index in range(len(self.operands))]
        outputs = []
        for term in self.outputs:
            shards = self._shards(term, choices)
            placements = [
                shards.get(axis) or (Replicate() if term is None else self._pending(choice))
                for axis, choice in enumerate(choices)
            ]
            outputs.append(checked_placements(self.mesh, placements, len(term or ())))
        first = inputs[0] if self.operands[0].is_written and outputs else None
        if first is not None and first.placements != first.with_placements(outputs[0]).placements:
            raise LayoutError  # An op in place leaves its result where its first input was.
        return Solution(self.bound, choices, inputs, outputs)

    def _pending(self, choice: Choice) -> Placement:
        if isinstance(choice, Cut):
            return Partial(self.rule.reduced[stem(choice.factor)])
        return choice.pending if choice else Replicate()

    def _input(self, index: int, choices: Sequence[Choice]) -> Layout:
        source, term = self.layouts[index], self.bound.inputs[index]
        if index in self.rule.unread and term is None:
            return source
        shards, placements = self._shards(term, choices), []
        for axis, choice in enumerate(choices):
            placement: Placement = Replicate()
            if axis in shards:
                placement = shards[axis]
            elif isinstance(choice, Pass) and index in choice.inputs:
                placement = choice.pending
            elif isinstance(choice, Cut) and index in self.rule.addends and stem(choice.factor) in self.rule.reduced:
                placement = self._pending(choice)
            elif index in self.rule.unread and source.placements[axis].is_partial():
                placement = placement if self.operands[index].is_written else source.placements[axis]
            placements.append(placement)
        target = source.with_placements(placements)
        if self.operands[index].is_plain and self.operands[index].is_written and not target.is_whole:
            raise LayoutError  # Each rank updates all of its own plain tensor, which need not equal the others'.
        return target

    def _cost(self, solution: Solution) -> tuple[bool, float, int]:
        steps: list[Step] = []
        changes = 0
        for index, source in self.layouts.items():
            target = solution.inputs[index] or source
            is_written = self.operands[index].is_written
            steps += route(source, target) + (route(target, source) if is_written else ())
            changes += (1 + is_written) * sum(a != b for a, b in zip(source.placements, target.placements, strict=True))
        nbytes = sum(step.nbytes for step in steps)
        for placements, result in zip(solution.outputs, self.results or (), strict=False):
            if result is not None and any(placement.is_partial() for placement in placements):
                # A pending output is an all-reduce that someone pays for later.
                later = Layout.of(self.mesh, placements, result.shape, result.dtype)
                nbytes += sum(step.nbytes for step in route(later, later.settled()))
        return any(step.collective for step in steps), nbytes, changes


def _keeps_sums(layout: Layout, result: Tensor) -> bool:
    """Rounding or wrapping each term is not the same as rounding or wrapping their sum."""
    a, b = layout.dtype, result.dtype
    inexact = all(dtype.is_floating_point or dtype.is_complex for dtype in (a, b))
    return a == b or (inexact and (b.to_real().itemsize > a.to_real().itemsize or a.to_real() == b.to_real()))


def _as_cut(dim: Dim, sizes: dict[str, int], shard: Shard, parts: int) -> Cut | None:
    if not dim or not dim[0]:
        return None
    if len(dim) == 1 and len(dim[0]) == 1:
        return Cut(dim[0][0], replace(shard, dim=0))
    size = sum(math.prod(sizes[factor] for factor in section) for section in dim)
    if size == 0 or size % shard.unit != 0:
        return None
    units = size // shard.unit
    if len(dim) > 1:
        factor = dim[0][0]
        block = sizes[factor] // units if sizes[factor] % units == 0 else 1
        return Cut(factor, Shard(0, block=block, order=shard.order).simplest([sizes[factor]], parts))
    # The coarsest units that give the same shares are the likeliest to line up with a factor.
    scale = units // parts if units % parts == 0 else math.gcd(int(-(-units // parts)), int(units))
    blocks, outer = [block * scale for block in shard.blocks], 1
    for place, factor in enumerate(dim[0]):
        inner = math.prod(sizes[later] for later in dim[0][place + 1 :])
        if shard.groups % outer == 0 and all(block % inner == 0 for block in blocks):
            finer = tuple(block // inner for block in blocks)
            cut = Shard(0, block=finer, groups=int(shard.groups // outer), order=shard.order)
            if sizes[factor] % cut.unit == 0:
                return Cut(factor, cut.simplest([sizes[factor]], parts))
        outer *= sizes[factor]
    return None


def _as_shard(dim: Dim, pieces: dict[str, list[int]], factor: str, shard: Shard) -> Shard:
    def size(names: Sequence[str]) -> int:
        if any(len(pieces[name]) > 1 for name in names):
            raise LayoutError  # Another axis has split this dim unevenly, so no one `Shard` suits all ranks.
        return math.prod(pieces[name][0] for name in names)

    if len(dim) > 1:
        if not shard.is_contiguous or any(section[0] != factor for section in dim):
            raise LayoutError
        return Shard(0, block=tuple(shard.unit * size(section[1:]) for section in dim))
    place = dim[0].index(factor)
    blocks = tuple(block * size(dim[0][place + 1 :]) for block in shard.blocks)
    return Shard(0, block=blocks if len(blocks) > 1 else blocks[0], groups=int(shard.groups * size(dim[0][:place])))
