"""Turning parameters into DTensors, and keeping tied ones tied."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from shardmesh.dtensor import DeviceMesh, DTensor, Placement, distribute_tensor
from shardmesh.parallel.tensor.errors import PlanError

# What each original parameter became. An entry lasts while some module still holds the original, which is how
# a tied weight stays tied even if its modules are parallelized by separate calls.
_successors = WeakIdKeyDictionary()


def distribute(module: nn.Module, name: str, mesh: DeviceMesh, placement: Placement, source: int | None) -> None:
    """Replace one parameter by a DTensor. A tied parameter keeps the placement that it was given first."""
    original = getattr(module, name)
    if isinstance(original, DTensor):
        if original.device_mesh != mesh:
            raise PlanError(
                f"{type(module).__name__}.{name} is already sharded on {original.device_mesh}; "
                "call parallelize_module before fully_shard, and with one mesh"
            )
        return
    successor = _successors.get(original)
    if successor is None or successor.device_mesh != mesh:
        data = distribute_tensor(original.detach(), mesh, [placement], src_data_rank=source)
        successor = _successors[original] = nn.Parameter(data, requires_grad=original.requires_grad)
    setattr(module, name, successor)
    module.register_load_state_dict_pre_hook(partial(_split_loaded, name))


def _split_loaded(name: str, module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A whole tensor in a state dict is cut to this rank's share, so that `assign=True` keeps the module split."""
    value, parameter = state.get(prefix + name), getattr(module, name)
    if not isinstance(value, torch.Tensor) or isinstance(value, DTensor):
        return
    if isinstance(parameter, DTensor) and value.shape == parameter.shape:
        mesh, placements = parameter.device_mesh, parameter.placements
        state[prefix + name] = distribute_tensor(value.detach(), mesh, placements, src_data_rank=None)


def ties(root: nn.Module) -> list[list[tuple[nn.Module, str]]]:
    """The places of each parameter that has more than one."""
    places: dict[int, list[tuple[nn.Module, str]]] = {}
    for module in root.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            places.setdefault(id(parameter), []).append((module, name))
    return [found for found in places.values() if len(found) > 1]


def retie(tied: list[list[tuple[nn.Module, str]]]) -> None:
    """Give every place of a tied parameter the DTensor that a style put in one of them."""
    for places in tied:
        parameters = [getattr(module, name) for module, name in places]
        shared = next((parameter for parameter in parameters if isinstance(parameter, DTensor)), parameters[0])
        for module, name in places:
            setattr(module, name, shared)
