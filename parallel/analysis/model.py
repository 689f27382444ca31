"""Running the example, and sorting the modules that ran by what they did."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from typing import NamedTuple

import torch
from torch import nn

from shardmesh.parallel.analysis.example import Example, seeded_generators
from shardmesh.parallel.analysis.layers import (
    RESHAPES,
    Projection,
    is_pointwise,
    is_positionwise,
    projection,
    why_not_by_heads,
)
from shardmesh.parallel.analysis.trace import Call, Trace, Value, stand_in, values_in
from shardmesh.parallel.errors import PlanError

_OF_A_MATMUL = RESHAPES | {"t", "transpose", "permute", "mm", "addmm"}


class ExampleError(PlanError):
    """The model does not run on its example. The text lacks its subject, the function that was called."""


class Mode(NamedTuple):
    training: bool
    with_gradients: bool


class ModelAnalysis:
    """The traces of a model in train and eval mode, with and without gradients, and its layers by kind."""

    def __init__(self, model: nn.Module, example: Example, in_all_modes: bool = True) -> None:
        self.model, self.example = model, example
        self.modules = dict(model.named_modules())
        self.has_weights = not any(x.is_meta for x in model.parameters())  # Ones against which a plan can be checked.
        self.modes: list[Mode] = []
        self.traces: list[Trace] = []
        for training in (model.training, not model.training) if in_all_modes else (model.training,):
            error = self._add(Mode(training, True))
            if error is not None or (in_all_modes and not training):
                without = self._add(Mode(training, False))
                error = error and without
            if error is not None and training == model.training:
                failure = f"could not run {type(model).__name__} on the example: {type(error).__name__}: {error}"
                if not self.has_weights:
                    failure += ". If its code reads values, give it a short example with values, or real weights"
                raise ExampleError(failure) from error
        self.calls: dict[str, list[Call]] = defaultdict(list)
        for trace in self.traces:
            for call in trace.calls:
                self.calls[call.name].append(call)
        self.whole: dict[str, str] = {}  # Why a layer cannot be split.
        self.linears: dict[str, Projection] = {}
        self.lookups: set[str] = set()
        self.attentions: set[str] = set()
        self.norms: set[str] = set()
        self._sort()

    def _add(self, mode: Mode) -> Exception | None:
        try:
            self.traces.append(self.run(mode))
        except Exception as error:  # The model is the user's, and may refuse a mode in any way.
            return error
        self.modes.append(mode)
        return None

    def run(self, mode: Mode, prepare: Callable[[nn.Module], None] | None = None, may_fail: bool = False) -> Trace:
        """Trace a copy of the model that shares its weights, so that its buffers and attributes stay as they are."""
        twin = stand_in(self.model, lambda _, parameter: parameter.detach()).train(mode.training)
        if prepare is not None:
            prepare(twin)
        trace = Trace(twin)
        with seeded_generators(self.model), suppress(Exception) if may_fail else nullcontext():
            trace.run(*self.example.fresh(), mode.with_gradients)
        return trace

    def weight(self, name: str) -> torch.Tensor:
        return getattr(self.modules[name], self.linears[name].weight if name in self.linears else "weight")

    def width(self, name: str) -> int:
        """A linear layer's or an embedding's number of output features."""
        return self.weight(name).shape[self.linears[name].out_dim if name in self.linears else 1]

    def leave_whole(self, names: Iterable[str], reason: str) -> None:
        """These modules are no layers for a plan to change."""
        for name in names:
            self.whole[name] = reason
            self.linears.pop(name, None)
            for kind in (self.lookups, self.attentions, self.norms):
                kind.discard(name)

    def _sort(self) -> None:
        for name, calls in self.calls.items():
            module = self.modules[name]
            if next(module.parameters(recurse=False), None) is None:
                continue
            if isinstance(module, nn.MultiheadAttention):
                self._note(name, why_not_by_heads(module), self.attentions.add)
            elif _has_layers(module) or not all(isinstance(c.result, Value) for c in calls):
                continue
            elif isinstance(module, nn.Embedding):
                self._note(name, _why_no_lookup(module, calls), self.lookups.add)
            elif all(_is_norm(call) for call in calls):
                self.norms.add(name)
            elif (found := projection(module)) is not None:
                self.linears[name] = found
            elif isinstance(module, nn.Linear) and all(map(_is_adapted_linear, calls)):
                self.linears[name] = Projection("weight", None if module.bias is None else "bias", 0)
        self._exclude_read_elsewhere()

    def _note(self, name: str, refusal: str | None, accept: Callable[[str], None]) -> None:
        if refusal:
            self.whole[name] = refusal
        else:
            accept(name)

    def _exclude_read_elsewhere(self) -> None:
        """Code that reads another module's weight would get a DTensor, or a shard, that it does not expect."""
        layers = {*self.linears, *self.lookups, *self.attentions, *self.norms}
        readers: dict[int, str] = {}
        parameters = dict(self.model.named_parameters())
        for op in (op for trace in self.traces for op in trace.ops if op.call.name not in layers):
            for value in op.inputs:
                if value.parameter is not None:
                    readers[id(parameters[value.parameter])] = op.call.name or "the model's forward"
        for name in layers:
            reader = next((readers[id(p)] for p in self.modules[name].parameters() if id(p) in readers), None)
            if reader is not None:
                self.leave_whole([name], f"its weight is also read by {reader}")


def _has_layers(module: nn.Module) -> bool:
    """A dropout inside a linear layer, as an adapter has, is a part of it."""
    children = list(module.children())
    return any(list(child.parameters()) for child in children) if isinstance(module, nn.Linear) else bool(children)


def _is_adapted_linear(call: Call) -> bool:
    """Whether a subclass of `nn.Linear` adds only matmuls and pointwise ops. Its own forward runs on DTensors."""
    inputs, weight = values_in(call.arguments), dict(call.module.named_parameters()).get("weight")
    if weight is None or len(inputs) != 1 or not call.ops or call.ops[-1].call is not call:
        return False
    given, made = inputs[0].shape, call.result.shape
    fits = made[-1:] + given[-1:] == weight.shape and made[:-1] == given[:-1]
    return fits and all(is_pointwise(op) or op.name in _OF_A_MATMUL for op in call.ops)


def _is_norm(call: Call) -> bool:
    inputs = values_in(call.arguments)
    return len(inputs) == 1 and inputs[0].shape == call.result.shape and is_positionwise(call.ops, inputs[0])


def _why_no_lookup(module: nn.Embedding, calls: list[Call]) -> str | None:
    if module.max_norm is not None or module.sparse or module.scale_grad_by_freq:
        return "it uses max_norm, sparse or scale_grad_by_freq"
    readers = {
        op.name for call in calls for op in call.ops if any(x.parameter and len(x.shape) == 2 for x in op.inputs)
    }
    return None if readers == {"embedding"} else "it does more with its weight than look rows up"
