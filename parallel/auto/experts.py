"""Finding the hidden features of an MLP whose matrices are parameters of one module, as stacked experts' are."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shardmesh.dtensor import Shard
from shardmesh.parallel.analysis.labels import LabelPropagator, Labels, LabelSets
from shardmesh.parallel.analysis.model import ModelAnalysis
from shardmesh.parallel.analysis.trace import Call, Op, Value
from shardmesh.parallel.auto.regions import common_cuts

_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "_grouped_mm"}


class _Matrices(NamedTuple):
    """Some of a parameter's matrices, and the dims of the parameter that are their rows and their columns."""

    parameter: str
    dims: tuple[int, int]


def find_experts(analysis: ModelAnalysis) -> dict[str, dict[str, Shard]]:
    """For each such module, how to cut its parameters."""
    found = {}
    for name, calls in analysis.calls.items():
        module = analysis.modules[name]
        matrices = [parameter for parameter in module.parameters(recurse=False) if parameter.ndim > 1]
        has_layers = any(True for child in module.children() for _ in child.parameters())
        if len(matrices) < 2 or has_layers or name in analysis.linears or name in analysis.whole:
            continue
        if all(isinstance(call.result, Value) for call in calls) and (cuts := _Hidden(analysis, calls).cuts()):
            found[name] = cuts
    return found


class _Hidden:
    """Labels the features that a matrix makes from a whole input, and follows them to the matrices that take them."""

    def __init__(self, analysis: ModelAnalysis, calls: list[Call]) -> None:
        self.views: dict[Value, _Matrices] = {}
        self.fresh: dict[tuple[str, int], Labels] = {}  # By parameter and dim.
        self.made: dict[tuple[str, int], Labels] = {}
        self.taken: list[tuple[tuple[str, int], Labels]] = []
        own = dict(calls[0].module.named_parameters(calls[0].name))
        ops, count = [op for call in calls for op in call.ops], 0
        for value in (x for op in ops for x in op.inputs if x.parameter in own and len(x.shape) > 1):
            ndim = len(value.shape)
            view = self.views[value] = _Matrices(str(value.parameter).rpartition(".")[2], (ndim - 2, ndim - 1))
            for dim in (dim for dim in view.dims if (view.parameter, dim) not in self.fresh):
                self.fresh[view.parameter, dim] = np.arange(count, count := count + value.shape[dim])
        self.propagator = LabelPropagator(LabelSets(count), {})
        inside = set(ops)
        # Other code would get a DTensor that it does not expect.
        outside = (op for trace in analysis.traces for op in trace.ops if op not in inside)
        self.failed = any(x in self.views for op in outside for x in op.inputs)
        for op in ops:
            self._step(op)

    def _step(self, op: Op) -> None:
        labels = self.propagator.labels
        if op.name in _PRODUCTS and any(x in self.views for x in _factors(op)):
            self._product(op)
        elif op.inputs and op.inputs[0] in self.views:
            self._view(op, self.views[op.inputs[0]])
        elif any(x in labels for x in op.inputs):
            outputs = self.propagator.follow(op)
            self.failed |= outputs is None
            labels.update((x, found) for x, found in zip(op.outputs, outputs or (), strict=False) if found is not None)

    def _view(self, op: Op, view: _Matrices) -> None:
        ndim = len(op.inputs[0].shape)
        swapped = {op.arguments[dim] % ndim for dim in ("dim0", "dim1")} if op.name == "transpose" else None
        if op.name == "t" or swapped == {ndim - 2, ndim - 1}:
            self.views[op.outputs[0]] = view._replace(dims=view.dims[::-1])
        else:  # It may pick experts or cast them.
            self.views.update((x, view) for x in op.outputs if x.shape[-2:] == op.inputs[0].shape[-2:])

    def _product(self, op: Op) -> None:
        a, b = _factors(op)
        # The matrices' dim that makes features, which is also the input's dim that is summed over.
        view, x, dim = (self.views[b], a, -1) if b in self.views else (self.views[a], b, -2)
        labels = self.propagator.labels
        if x in labels:
            entering = np.moveaxis(labels[x], dim, -1)
            self.failed |= entering.size != x.shape[dim]
            self.taken.append(((view.parameter, view.dims[-3 - dim]), entering.ravel()))
        else:
            key, shape = (view.parameter, view.dims[dim]), [1] * len(op.outputs[0].shape)
            shape[dim] = -1
            self.made[key] = self.fresh[key]
            labels[op.outputs[0]] = self.made[key].reshape(shape)

    def cuts(self) -> dict[str, Shard]:
        if self.failed or not self.taken:
            return {}
        sides = [(key, self.propagator.classes.find(labels)) for key, labels in (*self.taken, *self.made.items())]
        found = common_cuts(sides)
        if isinstance(found, str):
            return {}
        return {parameter: replace(cut, dim=dim) for (parameter, dim), cut in sorted(found.cuts.items())}


def _factors(op: Op) -> list[Value]:
    return op.inputs[1:3] if op.name in ("addmm", "baddbmm") else op.inputs[:2]
