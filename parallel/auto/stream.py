"""Sequence parallelism: how far the values between regions can stay split along the sequence.

They travel as DTensors, so the model's own code sees global shapes. Where an op would need other ranks' positions,
the module that made its input gathers it instead, once, and returns a plain tensor.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from shardmesh.parallel.auto.survey import Survey
from shardmesh.parallel.tensor.layers import RESHAPES, is_pointwise, mixed_dims
from shardmesh.parallel.tensor.trace import Call, Op, Trace, Value, values_in


@dataclass
class Stream:
    dim: int
    makers: set[str]  # Layers that can return a split sequence: row-parallel layers, embeddings and attention.
    takers: set[str]  # Layers that gather a split input themselves.
    candidate_norms: set[str]
    norms: set[str] = field(default_factory=set)  # Those that are given a split sequence.
    gathered: set[str] = field(default_factory=set)  # Modules that return whole tensors.

    def settle(self, survey: Survey) -> None:
        while True:
            self.norms.clear()
            culprits = {name for trace in survey.traces for name in _Walk(self, trace).culprits}
            if culprits <= self.gathered:
                return
            self.gathered |= culprits


class _Walk:
    """One pass over a trace, which names the modules that must gather. It goes on as if they had."""

    def __init__(self, stream: Stream, trace: Trace) -> None:
        self.stream = stream
        self.split: set[Value] = set()
        self.returned_by: dict[Value, str] = {}
        self.culprits: set[str] = set()
        ending: dict[Op, list[Call]] = defaultdict(list)
        for call in reversed(trace.calls):
            if call.ops:
                ending[call.ops[-1]].append(call)
        self.styled = stream.makers | stream.takers | stream.candidate_norms
        for op in trace.ops:
            if op.call.name not in self.styled:
                self._step(op)
            for call in ending[op]:
                self._leave(call)
        for value in values_in(trace.calls[0].result):
            self._blame(value)

    def _step(self, op: Op) -> None:
        inputs = [value for value in op.inputs if value in self.split]
        if not inputs:
            return
        shape, mixed = inputs[0].shape, mixed_dims(op)
        local = is_pointwise(op) or (mixed is not None and min(mixed) > self.stream.dim)
        local |= op.name in RESHAPES and op.outputs[0].shape == shape
        if local and len(op.outputs[0].shape) == len(shape) and op.written in (None, *inputs):
            self.split.update(op.outputs)
        else:
            for value in inputs:
                self._blame(value)

    def _leave(self, call: Call) -> None:
        stream, results = self.stream, values_in(call.result)
        if call.name in stream.makers:
            if len(results[0].shape) < 3:
                self.culprits.add(call.name)
            else:
                self.split.add(results[0])
        elif call.name in stream.candidate_norms and values_in(call.arguments)[0] in self.split:
            stream.norms.add(call.name)
            self.split.add(results[0])
        if call.name in stream.gathered:
            self.split.difference_update(results)
        elif call.name in self.styled or next(call.module.children(), None) is not None:
            for value in self.split.intersection(results):
                self.returned_by.setdefault(value, call.name)

    def _blame(self, value: Value) -> None:
        unvisited, seen = [value], set()
        while unvisited:
            value = unvisited.pop()
            if value in self.split and value not in seen:
                seen.add(value)
                if value in self.returned_by:
                    self.culprits.add(self.returned_by[value])
                elif value.maker is not None:
                    unvisited += value.maker.inputs
        self.split -= seen
