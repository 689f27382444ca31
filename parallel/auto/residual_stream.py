"""Sequence parallelism: how far the values between regions can stay split along the sequence.

They travel as DTensors, so the model's own code sees global shapes. Where an op would need other ranks' positions,
the module that made its input gathers it instead, once, and returns a plain tensor.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from shardmesh.dtensor import Partial, Placement, Replicate, Shard
from shardmesh.parallel.analysis.layers import RESHAPES, is_pointwise, mixed_dims
from shardmesh.parallel.analysis.model import ModelAnalysis
from shardmesh.parallel.analysis.trace import Call, Op, Trace, Value, values_in


@dataclass
class ResidualStream:
    dim: int
    makers: set[str]  # Layers that can return a split sequence: row-parallel layers, embeddings and attention.
    takers: set[str]  # Layers that gather a split input themselves.
    candidate_norms: set[str]
    norms: dict[str, int] = field(default_factory=dict)  # Those that are given a split sequence, and its dim.
    # Makers that return batch and sequence as one dim. How that is cut depends on the batch size, so they leave
    # their sum pending, and the op that adds it to the stream reduces it straight into the stream's layout.
    pending: set[str] = field(default_factory=set)
    gathered: set[str] = field(default_factory=set)  # Modules that return whole tensors.

    def placement(self, name: str) -> Placement:
        """How a maker or a norm should return its output."""
        if name in self.gathered:
            return Replicate()
        return Partial() if name in self.pending else Shard(self.norms.get(name, self.dim))

    def settle(self, analysis: ModelAnalysis) -> None:
        while True:
            self.norms.clear()
            self.pending.clear()
            culprits = {name for trace in analysis.traces for name in _Walk(self, trace).culprits}
            if culprits <= self.gathered:
                return
            self.gathered |= culprits


class _Walk:
    """One pass over a trace, which names the modules that must gather. It goes on as if they had."""

    def __init__(self, stream: ResidualStream, trace: Trace) -> None:
        self.stream = stream
        self.split: set[Value] = set()
        self.returned_by: dict[Value, str] = {}
        self.culprits: set[str] = set()
        self.flattened: dict[tuple[int, ...], tuple[int, ...]] = {}  # The shape that each flattened one came from.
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
        if op.name in RESHAPES:
            local = self._only_flattens(shape, op.outputs[0].shape)
        else:
            local = is_pointwise(op) or (mixed is not None and min(mixed) > self._dim(shape))
            local = local and len(op.outputs[0].shape) == len(shape) and op.written in (None, *inputs)
        if local:
            self.split.update(op.outputs)
        else:
            for value in inputs:
                self._blame(value)

    def _dim(self, shape: tuple[int, ...]) -> int:
        return 0 if len(shape) == 2 else self.stream.dim

    def _only_flattens(self, old: tuple[int, ...], new: tuple[int, ...]) -> bool:
        """Whether a reshape does no more than join batch and sequence, or part them again."""
        if len(old) == 3 and new == (old[0] * old[1], old[2]):
            self.flattened[new] = old
            return True
        return new in (old, self.flattened.get(old))

    def _leave(self, call: Call) -> None:
        stream, results = self.stream, values_in(call.result)
        if call.name in stream.makers:
            if results[0].shape in self.flattened:
                stream.pending.add(call.name)
            if results[0].shape in self.flattened or len(results[0].shape) > 2:
                self.split.add(results[0])
            else:
                self.culprits.add(call.name)
        elif call.name in stream.candidate_norms and values_in(call.arguments)[0] in self.split:
            stream.norms[call.name] = self._dim(results[0].shape)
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
