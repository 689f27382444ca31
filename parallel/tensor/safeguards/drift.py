"""Noticing that the ranks of a tensor-parallel mesh no longer hold the same replicated activations.

Comparing values makes the host wait for the device, so it is done only at a layer's first call, and when the ranks'
random generators have parted. Those are compared on a schedule. They may differ in a right program, one that draws
nothing for replicated tensors, so only different values are an error.

Whatever decides on an exchange is the same on all the mesh's ranks: counts of calls, and earlier exchanges' results.
"""

from __future__ import annotations

import sys
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from shardmesh.dtensor import DeviceMesh, DTensor
from shardmesh.dtensor.autograd.plain_operands import differs, has_values, is_trial
from shardmesh.dtensor.random.generators import default_generator, fingerprint_of
from shardmesh.dtensor.torch_private import in_backward
from shardmesh.parallel.errors import PlanError, warn

# A program that draws is compared in each of its first rounds. After those, and if it draws nothing, at intervals.
_FIRST_ROUNDS, _INTERVAL = 64, 16
_LONGEST_REST = 1024
_NEVER = sys.maxsize
# Kernels that round differently on each run stay well below this, and another dropout mask is far above it.
TOLERANCE = 0.02
_NOTHING = torch.empty(0, device="cpu")


def can_compare(x: Tensor = _NOTHING) -> bool:
    """Whether a check may run now: not on an example, in a recomputation, in a CUDA graph or without values."""
    is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    return not (is_trial() or in_backward() or is_capturing) and has_values(x)


class Drift:
    """The state of one mesh. A *round* lasts until some styled layer is called again, so usually for one step."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self.mesh, self.round = mesh, 0
        self.restart()

    def restart(self) -> None:
        """For a new model."""
        self.is_alert = False  # Values are compared in this round.
        self.is_eager = True  # The generators are compared in every round.
        self.has_warned = False
        self._first = self._next_look = self.round + 1
        self._next_alert, self._rest = 0, 1
        self._training: bool | None = None
        self._state: list[int] | None = None
        self._has_drawn = False

    def __reduce__(self) -> tuple[Any, ...]:
        return drift_on, (self.mesh,)

    @property
    def has_begun(self) -> bool:
        return self.round >= self._first

    def sample(self) -> bool:
        """Whether this rank has drawn since the last sample."""
        on_gpu = self.mesh.device_type == "cuda" and torch.cuda.is_initialized()
        devices = [_NOTHING.device, self.mesh.device] if on_gpu else [_NOTHING.device]
        before, self._state = self._state, [fingerprint_of(default_generator(device)) for device in devices]
        has_drawn = before is not None and before != self._state
        self._has_drawn |= has_drawn
        return has_drawn

    def starts_idle_round(self, layer: Layer, training: bool) -> bool:
        """Start a round in which nothing is due, if this is one."""
        is_idle = self.round + 1 < self._next_look and training == self._training and not self.is_alert
        if is_idle and layer.round == self.round and not (in_backward() or is_trial()):
            layer.round = self.round = self.round + 1
            return True
        return False

    def _start_round(self, training: bool) -> None:
        self.round, self.is_alert = self.round + 1, False
        if training != self._training:
            self._training, self._next_look, self._next_alert, self._rest = training, 0, 0, 1
            self._first = self.round  # Another mode may draw, so it starts as a new model does.
        if self.round < self._next_look:
            return
        states, drawn = zip(*self.mesh.group().exchange([self._state, self._has_drawn]), strict=True)
        is_lively, self._has_drawn = any(drawn) or self.round == self._first, False
        self.is_eager = is_lively and self.round < self._first + _FIRST_ROUNDS
        self._next_look = self.round + (1 if self.is_eager else _INTERVAL)
        if all(state == states[0] for state in states):
            self._next_alert, self._rest = 0, 1
        elif is_lively and self.round >= self._next_alert:
            self.is_alert = True
            self._next_alert, self._rest = self.round + self._rest, min(2 * self._rest, _LONGEST_REST)

    def before(self, layer: Layer, module: nn.Module, x: Any) -> None:
        """Needed for a layer that is new or comes again, and in an alert round for every one."""
        if self.starts_idle_round(layer, module.training):
            return
        if not isinstance(x, Tensor) or self.mesh.size() == 1 or not can_compare(x):
            return
        is_new, has_drawn = layer.round == _NEVER, self.sample()
        if self.round <= layer.round < _NEVER or not self.has_begun:
            self._start_round(module.training)
        layer.round = self.round
        if not layer.takes_replica or isinstance(x, DTensor):
            return
        what = f"a {type(module).__name__} under {module._parallel_style}"
        # At a first call, what differs though nothing was drawn for it is the batch.
        is_suspect = self.is_alert and (not is_new or any(self.mesh.group().exchange(has_drawn)))
        if is_suspect and (is_new or not self.has_warned):
            self.require_alike(x, f"the input of {what}")
        if is_new and differs([x], self.mesh):
            self.has_warned, self.is_alert = True, False
            warn(
                f"{what} takes its input as replicated, but the ranks of {self.mesh} gave it different values, so its "
                "results are not one device's. Give those ranks the same batch and the same seed, or say with "
                "input_layouts how the input is split."
            )

    def after(self, layer: Layer, module: nn.Module, y: Any) -> None:
        """In an alert round. A dropout after the last styled layer shows only in the gradient."""
        y = y[0] if isinstance(y, tuple) and y else y
        if layer.gives_replica and type(y) is Tensor and y.requires_grad and can_compare(y):
            what = f"the gradient of the output of a {type(module).__name__} under {module._parallel_style}"
            y.register_hook(lambda grad: self.require_alike(grad, what))

    def require_alike(self, x: Tensor | None, what: str) -> None:
        if x is not None and not isinstance(x, DTensor) and differs([x], self.mesh, TOLERANCE):
            self._next_look = self._next_alert = 0
            raise PlanError(
                f"{what} should be the same on all the ranks of {self.mesh}, but it differs, as do their random "
                "generators: their dropout masks or their batches are not the same. Seed those ranks alike, and give a "
                "draw that only some of them make its own torch.Generator, or put it inside torch.random.fork_rng()."
            )


class Layer:
    """What is known of one styled layer."""

    def __init__(self, mesh: DeviceMesh, takes_replica: bool, gives_replica: bool, gives_shards: bool) -> None:
        self.drift = drift_on(mesh)
        self.takes_replica, self.gives_replica, self.gives_shards = takes_replica, gives_replica, gives_shards
        self.round = _NEVER  # That of its last call.


@cache
def drift_on(mesh: DeviceMesh) -> Drift:
    return Drift(mesh)
