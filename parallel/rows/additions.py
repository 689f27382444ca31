"""Parameters that a model gains after `parallelize`, as from peft. They stay whole, and equal on all ranks.

FSDP averages their gradients. No plan knows of them, so a region of tensor parallelism that has some runs on DTensors.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from shardmesh.dtensor import DeviceMesh, DTensor
from shardmesh.parallel.fsdp.module import units_of
from shardmesh.parallel.fsdp.unit import Unit
from shardmesh.parallel.replicas import broadcast_into
from shardmesh.parallel.rows.axes import Axes


class Additions:
    """The parameters that one model has gained.

    Attributes:
        parameters: As of the last `follow`.
    """

    def __init__(self) -> None:
        self.parameters: list[nn.Parameter] = []
        self._units: list[Unit] | None = None
        self._forced: list[Any] = []

    def follow(self, model: nn.Module, axes: Axes) -> None:
        """Before a forward. A new one takes the first rank's values, by a broadcast."""
        if axes.tensor is None and axes.pipeline is None:
            return
        everyone, has_stages = axes.everyone, axes.pipeline is not None
        if self._units is None:
            self._units = units_of(model)
        places = [place for unit in self._units for place in (*unit.additions.current(), *unit.additions.split)]
        parameters: list[Any] = [module._parameters[name] for module, name in places]
        if list(map(id, parameters)) == list(map(id, self.parameters)):
            return
        known, self.parameters = set(self.parameters), parameters
        for unit in self._units if has_stages else ():
            unit.additions.forget()
        for parameter in parameters:
            if isinstance(parameter, DTensor) and has_stages:
                _make_whole(parameter)
            elif parameter not in known and parameter.requires_grad and not isinstance(parameter, DTensor):
                _take_first(parameter, everyone)
        for switch in self._forced:
            switch.forced -= 1
        wrapping = _around(model, places)
        self._forced = list(dict.fromkeys(x for inner in wrapping for x in vars(inner).get("_parallel_switches", ())))
        for switch in self._forced:
            switch.forced += 1


def _around(model: nn.Module, places: list[Any]) -> list[nn.Module]:
    """The modules that are in the innermost of the plan's own around each of these parameters."""
    holders = {module for module, _ in places}
    found: list[nn.Module] = []

    def is_gaining(module: nn.Module) -> bool:
        gains = [is_gaining(child) for child in module.children()]
        if (module in holders or any(gains)) and "_parallel_switches" in vars(module):
            found.extend(module.modules())
            return False
        return module in holders or any(gains)

    is_gaining(model)
    return found


def _make_whole(parameter: DTensor) -> None:
    """One that was computed from a stage's weights, as DoRA's magnitude is. An optimizer may hold it already."""
    whole = nn.Parameter(parameter.full_tensor().detach().clone(), parameter.requires_grad)
    torch.utils.swap_tensors(parameter, whole)


def _take_first(parameter: Tensor, mesh: DeviceMesh) -> None:
    if not (parameter.is_meta or nn.parameter.is_lazy(parameter)):
        broadcast_into(parameter.data, mesh.group(), mesh.device)
