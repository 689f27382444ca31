"""Where a model keeps its tensors: their places, the ties between places, and their names without wrappers."""

from __future__ import annotations

from torch import Tensor, nn

from shardmesh.dtensor.tensor import DTensor
from shardmesh.dtensor.torch_private import WRAPPED_NAMES

#: A module, and the name of one of its own parameters or buffers.
Place = tuple[nn.Module, str]


def own_tensors(module: nn.Module, buffers: bool = True) -> dict[str, Tensor]:
    found: dict[str, Tensor] = dict(module.named_parameters(recurse=False, remove_duplicate=False))
    return found | dict(module.named_buffers(recurse=False, remove_duplicate=False)) if buffers else found


def find_ties(root: nn.Module, buffers: bool = True) -> list[list[Place]]:
    """The places of each tensor that has more than one."""
    places: dict[int, list[Place]] = {}
    for module in root.modules():
        for name, tensor in own_tensors(module, buffers).items():
            places.setdefault(id(tensor), []).append((module, name))
    return [tied for tied in places.values() if len(tied) > 1]


def retie(ties: list[list[Place]]) -> None:
    """Give all places of a tie one tensor again: the first DTensor that any of them got, or else the first's."""
    for places in ties:
        held = [getattr(*place) for place in places]
        shared = next((tensor for tensor in held if isinstance(tensor, DTensor)), held[0])
        for place, tensor in zip(places, held, strict=True):
            if tensor is not shared:
                setattr(*place, shared)


def without_wrappers(name: str) -> str:
    """A dotted name without the levels that `torch.compile` and activation checkpointing add."""
    return ".".join(part for part in name.split(".") if part not in WRAPPED_NAMES)
