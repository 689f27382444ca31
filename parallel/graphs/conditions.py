"""What must stay the same for a replay to do what running the step again would do.

A graph holds kernels and addresses. Whatever the step's Python code read on the host is frozen into it, so each
such thing that we can find is written down here, in words, and compared before every replay.
"""

from __future__ import annotations

import enum
import gc
from collections.abc import Iterable
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardmesh.dtensor import DTensor
from shardmesh.dtensor.tensor import local_of

_CONSTANTS = (type(None), bool, int, float, str, enum.Enum, torch.dtype, torch.device, nn.Module, Optimizer)


class CaptureError(RuntimeError):
    """A step that a CUDA graph cannot replay."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"capture: {reason}")


def describe_argument(name: str, value: Any) -> Any:
    """What a later value of this argument must share with it."""
    if isinstance(value, _CONSTANTS):
        return value
    if not isinstance(value, Tensor):
        raise CaptureError(
            f"{name} is a {type(value).__name__}, whose changes a graph would miss; "
            "pass tensors and constants, in tuples, lists and dicts"
        )
    if not local_of(value).is_cuda or value.requires_grad:
        fault = "requires grad; detach it" if value.requires_grad else f"is on {value.device}; move it to the GPU"
        raise CaptureError(f"{name} {fault} before the call")
    return value._layout if isinstance(value, DTensor) else (tuple(value.shape), value.dtype, value.device)


def parameters_of(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    return [p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]]


def check_optimizer(optimizer: Optimizer) -> None:
    name = type(optimizer).__name__
    if not all(local_of(parameter).is_cuda for parameter in parameters_of([optimizer])):
        raise CaptureError(f"{name} has parameters that are not on the GPU, and a graph cannot replay their updates")
    if any(group.get("capturable") is False for group in optimizer.param_groups):
        raise CaptureError(f"{name} counts its steps on the host; make it with capturable=True")


def _frozen(value: Any) -> Any:
    """What a graph keeps of a value: the address of a tensor on the GPU, and otherwise the value itself."""
    if isinstance(value, Tensor):
        return f"the tensor at {local_of(value).data_ptr():#x}" if local_of(value).is_cuda else local_of(value).tolist()
    return tuple(map(_frozen, value)) if isinstance(value, tuple | list) else value


def _settings(optimizer: Optimizer) -> Iterable[tuple[str, Any]]:
    for index, group in enumerate(optimizer.param_groups):
        for key, value in sorted(group.items()):  # Loading a state changes their order.
            yield f"{key} of {type(optimizer).__name__}'s group {index}", len(value) if key == "params" else value


def settings_of(optimizers: Iterable[Optimizer]) -> list[tuple[str, Any]]:
    """The optimizers' hyperparameters."""
    return [(name, _frozen(value)) for optimizer in optimizers for name, value in _settings(optimizer)]


def host_state_of(optimizers: Iterable[Optimizer]) -> list[tuple[str, Any]]:
    """What a step must not change, because a replay would not: hyperparameters, and state kept on the host."""
    found = []
    for optimizer in optimizers:
        for name, value in _settings(optimizer):
            # A scheduler writes a number that it worked out on the host.
            found.append((name, f"version {value._version}" if isinstance(value, Tensor) else _frozen(value)))
        for state in optimizer.state.values():
            for key, value in state.items():
                if not (isinstance(value, Tensor) and local_of(value).is_cuda):
                    found.append((f"{type(optimizer).__name__}'s state {key!r}", _frozen(value)))
    return found


def first_change(before: list[tuple[str, Any]], after: list[tuple[str, Any]]) -> str | None:
    for (name, old), (other, new) in zip_longest(before, after, fillvalue=(None, None)):
        if name != other:
            return "the optimizer's groups or state gained or lost an entry"
        if old is not new and (type(old) is not type(new) or old != new):
            return f"{name} changed from {old} to {new}"
    return None


class CapturedState:
    """The optimizers that a captured step runs, their parameters and the modules that hold those, as captured."""

    def __init__(self, optimizers: list[Optimizer]) -> None:
        self.optimizers, self.parameters = optimizers, parameters_of(optimizers)
        self.gradients = [parameter.grad for parameter in self.parameters]
        self.states = [optimizer.state for optimizer in optimizers]
        self.settings, self.addresses = settings_of(optimizers), self._addresses()
        self.state_memory = self._state_memory()
        # A step is any function, so the only way to its modules is to look through all that there are.
        trained = set(map(id, self.parameters))
        modules = (each for each in gc.get_objects() if issubclass(type(each), nn.Module))
        self.places = [
            (module, name, parameter, module.training)
            for module in modules
            for name, parameter in vars(module).get("_parameters", {}).items()
            if id(parameter) in trained
        ]
        self.reads_gradient: list[tuple[Tensor, Tensor | None]] = []

    def _addresses(self) -> list[tuple[int, bool]]:
        return [(local_of(parameter).data_ptr(), parameter.requires_grad) for parameter in self.parameters]

    def _state_memory(self) -> dict[tuple[int, int, str], Any]:
        return {
            (id(optimizer), id(parameter), key): (
                isinstance(value, Tensor) and local_of(value).data_ptr(),
                _frozen(value),
            )
            for optimizer in self.optimizers
            for parameter, state in optimizer.state.items()
            for key, value in state.items()
        }

    def note_captured(self) -> None:
        """The graph starts a gradient that was None afresh, and adds to one that it left in place."""
        pairs = zip(self.parameters, self.gradients, strict=True)
        self.reads_gradient = [(p, old) for p, old in pairs if old is None or p.grad is old]

    def restore_gradients(self) -> None:
        for parameter, gradient in zip(self.parameters, self.gradients, strict=True):
            parameter.grad = gradient

    def change(self) -> str | None:
        """What is no longer as it was captured."""
        if changed := first_change(self.settings, settings_of(self.optimizers)):
            return f"{changed} (a learning rate that is a tensor on the GPU may be changed in place)"
        if any(optimizer.state is not state for optimizer, state in zip(self.optimizers, self.states, strict=True)):
            # Loading a checkpoint makes a new table, but fills the old tensors in place.
            if self._state_memory() != self.state_memory:
                return "the optimizer's state was replaced"
            self.states = [optimizer.state for optimizer in self.optimizers]
        if self._addresses() != self.addresses:
            return "a parameter was moved, converted, frozen or thawed"
        for module, name, parameter, training in self.places:
            if module._parameters.get(name) is not parameter:
                return f"{type(module).__name__}.{name} was replaced"
            if module.training != training:
                return f"{type(module).__name__} was switched to {'train' if module.training else 'eval'} mode"
        if any(parameter.grad is not gradient for parameter, gradient in self.reads_gradient):
            return "the gradients were not cleared as before the captured step (call zero_grad inside the step)"
        return None
