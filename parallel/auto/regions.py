"""Finding regions: column-parallel layers, the ops that keep their features apart, and the row-parallel ends."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from shardmesh.dtensor import Shard
from shardmesh.parallel.analysis.labels import FREE, LabelPropagator, Labels, LabelSets, compressed
from shardmesh.parallel.analysis.model import ModelAnalysis
from shardmesh.parallel.analysis.trace import Call, Op, Value, values_in


@dataclass(eq=False)
class Region:
    """Layers whose output features meet, and the layers that take those features in."""

    columns: dict[str, Labels] = field(default_factory=dict)
    rows: list[tuple[str, Labels]] = field(default_factory=list)
    norms: list[tuple[str, Value]] = field(default_factory=list)  # Norms with weights, as over each head.
    values: list[Value] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # Why it cannot be split.
    needs_dtensors: list[str] = field(default_factory=list)  # Why its code cannot be given plain shards.
    pooled: bool = False
    merged: Region | None = None
    # Filled in once the region is known to split:
    units: int = 0
    cuts: dict[str, Shard] = field(default_factory=dict)
    norm_dims: dict[str, int] = field(default_factory=dict)
    unit_of: dict[Value, Labels] = field(default_factory=dict)

    @property
    def row_names(self) -> list[str]:
        return list(dict.fromkeys(name for name, _ in self.rows))

    def root(self) -> Region:
        region = self
        while region.merged is not None:
            region = region.merged
        return region

    def absorb(self, other: Region) -> None:
        self.columns |= other.columns
        for name in ("rows", "norms", "values", "problems", "needs_dtensors"):
            getattr(self, name).extend(getattr(other, name))
        self.pooled |= other.pooled
        other.merged = self


class _Flow:
    """Follows the features of every linear layer and embedding, but for those `left_out`, through the traces."""

    def __init__(self, analysis: ModelAnalysis, left_out: set[str]) -> None:
        self.analysis = analysis
        self.sources: dict[str, Region] = {}
        count = 0
        for name in analysis.calls:
            if (name in analysis.linears or name in analysis.lookups) and name not in left_out:
                self.sources[name] = Region({name: np.arange(count, count + analysis.width(name))})
                count += analysis.width(name)
        self.classes = LabelSets(count)
        self.labels: dict[Value, Labels] = {}
        self.region: dict[Value, Region] = {}
        self.learned: set[Value] = set()  # Values that a gradient would flow back through.
        self.fed_whole: set[str] = set()
        self.feeders: dict[str, list[Region]] = {}
        self.propagator = LabelPropagator(self.classes, self.labels)
        for trace in analysis.traces:
            # An input may come from other layers, where this model is part of a larger one.
            self.learned.update(x for x in values_in(trace.calls[0].arguments) if _is_inexact(x))
            for op in trace.ops:
                self._step(op)
        for name, feeders in self.feeders.items():
            region = self._merged(feeders)
            if name in self.fed_whole:
                region.problems.append(f"{name} is also given whole inputs")

    def _merged(self, regions: list[Region]) -> Region:
        first, *others = sorted(dict.fromkeys(r.root() for r in regions), key=lambda r: -len(r.values))
        for other in others:
            first.absorb(other)
        return first

    def _label(self, value: Value, labels: Labels, region: Region) -> None:
        self.labels[value], self.region[value] = labels, region
        region.values.append(value)

    def _step(self, op: Op) -> None:
        call, inputs, analysis = op.call, op.inputs, self.analysis
        if any(x in self.learned or x.parameter or x.requires_grad for x in inputs):
            self.learned.update(filter(_is_inexact, op.outputs))
        if call.name in analysis.linears or call.name in analysis.lookups:
            if op is call.ops[-1]:
                self._layer(call)
            return
        labelled = [self.region[x] for x in inputs if x in self.labels]
        if labelled:
            self._inside(op, self._merged(labelled))

    def _layer(self, call: Call) -> None:
        x = next(iter(values_in(call.arguments)), None)
        if call.name in self.analysis.linears and x is not None and x in self.labels:
            labels = np.broadcast_to(self.labels[x], (*self.labels[x].shape[:-1], x.shape[-1]))
            self.region[x].root().rows.append((call.name, labels))
            self.feeders.setdefault(call.name, []).append(self.region[x])
        else:
            self.fed_whole.add(call.name)
        if call.name in self.sources:
            region = self.sources[call.name].root()
            shape = (*[1] * (len(call.result.shape) - 1), -1)
            self._label(call.result, region.columns[call.name].reshape(shape), region)

    def _inside(self, op: Op, region: Region) -> None:
        place = op.call.name or "the model's forward"
        outputs = self.propagator.follow(op)
        if outputs is None and op.outputs and not any(x.shape for x in op.outputs):
            region.needs_dtensors.append(f"{op.name} in {place} reduces over all the features")
            return
        if outputs is None or op.call.name in self.analysis.attentions:
            region.problems.append(f"{op.name} in {place} needs all the features")
            return
        if op.written is not None and op.written not in self.labels:
            buffer = self._own_buffer(op.written)
            if buffer is None or not outputs or outputs[0] is None:
                region.problems.append(f"{place} writes the features into a whole tensor")
                return
            region = self._merged([region, self.region[buffer.maker.inputs[0]]])  # type: ignore[union-attr]
            region.needs_dtensors.append(f"{place} writes the features into a buffer")
            self.learned.add(buffer)
            sliced = [dim for dim, size in enumerate(buffer.shape) if size != op.written.shape[dim]]
            self._label(buffer, self.classes.join_along(outputs[0], sliced), region)
        for value, labels in zip(op.outputs, outputs, strict=False):
            if labels is not None:
                self._label(value, labels, region)
        region.pooled |= self.propagator.pooled
        in_norm = op.call.name in self.analysis.norms
        if in_norm and op is op.call.ops[-1] and op.call.result in self.labels:
            region.norms.append((op.call.name, op.call.result))
        if self.propagator.pooled:
            region.needs_dtensors.append(f"{place} reduces over all the features")
        elif op.is_random:
            region.needs_dtensors.append(f"{place} draws random numbers")
        elif not in_norm and any(self._is_learned_whole(x) for x in op.inputs):
            region.needs_dtensors.append(f"{place} uses a whole tensor whose gradient must be summed")

    def _own_buffer(self, view: Value) -> Value | None:
        """The tensor behind a slice, if `new_empty` or its like made it from features. It is a DTensor if they are."""
        while view.maker is not None and view.maker.name == "slice":
            view = view.maker.inputs[0]
        op = view.maker
        return view if op is not None and op.name.startswith("new_") and op.inputs[0] in self.labels else None

    def _is_learned_whole(self, x: Value) -> bool:
        return x not in self.labels and 0 not in x.shape and bool(x in self.learned or x.parameter or x.requires_grad)

    def regions(self) -> list[Region]:
        found = list(dict.fromkeys(region.root() for region in self.sources.values()))
        for region in found:
            if not region.problems:
                region.problems += self._cut(region)
        return found

    def _cut(self, region: Region) -> list[str]:
        """Work out how each layer's features are cut, or else say why they cannot be."""
        if not region.rows or not any(name in self.analysis.linears for name in region.columns):
            return ["no linear layer after it could sum the ranks' parts"]
        if any(name in region.columns for name in region.row_names):
            return ["its features flow back into the layers that make them"]
        entering = [(name, self.classes.find(x).reshape(-1, x.shape[-1])) for name, x in region.rows]
        if any((labels != labels[0]).any() or FREE in labels for _, labels in entering):
            return ["its features reach the next layer mixed with other dims or with whole tensors"]
        sides = [(name, labels[0]) for name, labels in entering]
        sides += [(name, self.classes.find(labels)) for name, labels in region.columns.items()]
        found = common_cuts(sides)
        if isinstance(found, str):
            return [found]
        region.units, region.cuts = found.units, found.cuts
        self._place_values(region, found.classes, found.unit)
        self._note_escapes(region)
        return []

    def _note_escapes(self, region: Region) -> None:
        """Whoever gets a value from inside, such as attention weights, could not tell that it is one rank's part."""
        around = {outer for name in region.row_names for call in self.analysis.calls[name] for outer in call.lineage()}
        for call in sorted(around, key=lambda call: call.name):
            if any(value in region.unit_of for value in values_in(call.result)):
                region.needs_dtensors.append(f"{call.name or 'the model'} returns a value from inside it")
        for trace in self.analysis.traces:
            for escaped, how in ((trace.kept, "outlives the forward"), (trace.watched, "is read or hooked")):
                for value in filter(escaped.__contains__, region.values):
                    place = value.maker.call.name if value.maker else ""
                    region.needs_dtensors.append(f"a value from {place or 'the model'} {how}")

    def _place_values(self, region: Region, classes: Labels, unit: Labels) -> None:
        for value in region.values:
            roots = self.classes.find(self.labels[value])
            region.unit_of[value] = compressed(np.where(roots == FREE, FREE, unit[np.searchsorted(classes, roots)]))
        dims: dict[str, set[tuple[int, ...]]] = {}
        for name, value in region.norms:
            shape = region.unit_of[value].shape
            dims.setdefault(name, set()).add(tuple(d - len(shape) for d, size in enumerate(shape) if size > 1))
        for name, found in dims.items():
            everywhere = sum(n == name for n, _ in region.norms) == len(self.analysis.calls[name])
            varying = found.pop()
            if everywhere and not found and len(varying) == 1 and varying[0] != -1:
                region.norm_dims[name] = varying[0]
            else:
                region.needs_dtensors.append(f"the gradient of {name}'s weight must be summed")


def _is_inexact(x: Value) -> bool:
    return x.dtype.is_floating_point or x.dtype.is_complex


class Cuts(NamedTuple):
    cuts: dict[Any, Shard]
    units: int
    classes: Labels
    unit: Labels  # Of each class.


def common_cuts(sides: list[tuple[Any, Labels]]) -> Cuts | str:
    """The finest cuts that keep each class of features on one rank, in the first side's order, or why none do."""
    classes, first = np.unique(sides[0][1], return_index=True)
    if len(classes) < 2:
        return "each of its features is combined with all the others"
    position = np.argsort(np.argsort(first))
    if any(not np.isin(labels, classes).all() for _, labels in sides):
        return "not all of its features reach the same layers"
    for units in (n for n in range(len(classes), 1, -1) if len(classes) % n == 0):
        unit = position // (len(classes) // units)
        cuts = [(name, _as_shard(unit[np.searchsorted(classes, labels)], units)) for name, labels in sides]
        if all(cut is not None for _, cut in cuts) and len(set(cuts)) == len(dict(cuts)):
            return Cuts(dict(cuts), units, classes, unit)  # type: ignore[arg-type]
    return "its features are interleaved in a way that no Shard describes"


def _as_shard(unit_of_feature: Labels, units: int) -> Shard | None:
    """The placement that gives each feature to its unit, if the features come in sections of all units in order."""
    starts = np.flatnonzero(np.diff(unit_of_feature, prepend=-1))
    if len(starts) % units:
        return None
    lengths = np.diff(starts, append=len(unit_of_feature)).reshape(-1, units)
    if (unit_of_feature[starts].reshape(-1, units) != np.arange(units)).any() or (lengths != lengths[:, :1]).any():
        return None
    blocks = lengths[:, 0].tolist()
    return Shard(-1, block=blocks[0], groups=len(blocks)) if len(set(blocks)) == 1 else Shard(-1, block=tuple(blocks))


def find_regions(analysis: ModelAnalysis) -> tuple[list[Region], dict[str, str]]:
    """The regions to split, which share no layer, and why each other linear layer is in none."""
    left_out: set[str] = set()
    reasons: dict[str, str] = {}
    while True:
        regions = _Flow(analysis, left_out).regions()
        # One key-value head, or a table that all heads share, ties the heads together. It can stay whole instead.
        narrow = {
            name for region in regions if region.problems and region.rows for name in _narrowest(analysis, region)
        }
        for region in regions:
            for name in region.columns if region.problems else ():
                reasons.setdefault(name, region.problems[0])
        if not narrow:
            break
        left_out |= narrow
    chosen: list[Region] = []
    taken: set[str] = set()
    # Of two overlapping pairs in a chain of layers, the one with the wider middle sends less. Attention comes
    # first, though: the last layer of a small network that computes its position bias is in both.
    candidates = [region for region in regions if not region.problems]
    for region in sorted(candidates, key=lambda r: (r.pooled, len(r.columns) < 3, -len(r.rows[0][1].T))):
        names = {*region.columns, *region.row_names}
        if not names.isdisjoint(taken):
            reasons |= dict.fromkeys(region.columns, "the layers next to it are already split with others")
        elif region.pooled and not _is_worth_pooling(analysis, region):
            reasons |= dict.fromkeys(region.columns, "a norm after it needs all the features")
        else:
            chosen.append(region)
            taken |= names
    return chosen, {name: reason for name, reason in reasons.items() if name not in taken}


def _is_worth_pooling(analysis: ModelAnalysis, region: Region) -> bool:
    """A norm inside attention or an MLP is worth its small collective. The residual stream and a head are not."""
    tables = {id(analysis.weight(name)) for name in analysis.lookups}
    narrows = analysis.width(region.row_names[0]) <= sum(map(analysis.width, region.columns))
    return narrows and not any(id(analysis.weight(name)) in tables for name in region.cuts)


def _narrowest(analysis: ModelAnalysis, region: Region) -> list[str]:
    widths = {name: analysis.width(name) for name in region.columns}
    least = min(widths.values())
    return [name for name, width in widths.items() if width == least] if least < max(widths.values()) else []
