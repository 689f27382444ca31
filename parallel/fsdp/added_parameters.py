"""Parameters that were added to a module after it was sharded, as adapters are. They are kept as replicas."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardmesh.dtensor import DeviceMesh, DTensor
from shardmesh.dtensor.autograd.plain_operands import has_values
from shardmesh.dtensor.tensor import local_of, moved, wrap
from shardmesh.parallel.fsdp.slots import members_of, slots_of
from shardmesh.parallel.replicas import broadcast_into

Place = tuple[nn.Module, str]


class AddedParameters:
    """Those of one unit. `ignored` are the places that the user asked to leave alone."""

    def __init__(self, modules: Sequence[nn.Module], ignored: Sequence[Place], mesh: DeviceMesh) -> None:
        self.modules, self.ignored, self.mesh = modules, ignored, mesh
        self.places: list[Place] = []
        self.split: list[Place] = []  # Those that are DTensors over its ranks, and so need no average.
        self.hook_tables: list[Any] = []  # The members' forward hooks.
        self._aligned: list[Place] = []
        self._tables: list[Any] = []
        self._contents: list[Any] | None = None  # Held, so that their ids stay theirs.
        self._ids: list[int] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return AddedParameters, (self.modules, self.ignored, self.mesh)

    def refresh(self) -> None:
        """New replicas take the first's values."""
        self._look()
        for module, name in self.places:
            parameter = module._parameters[name]
            if (module, name) not in self._aligned and _trains(parameter):
                self._aligned.append((module, name))
                local = local_of(parameter.data)  # type: ignore[union-attr]
                broadcast_into(local, self.mesh.group(), self.mesh.device)

    def current(self) -> list[Place]:
        """Also brings `split` up to date."""
        self._look()
        return self.places

    def forget(self) -> None:
        """For parameters that change their kind in place."""
        self._contents = None

    def is_among(self, ids: set[int]) -> bool:
        return any(id(module._parameters[name]) in ids for module, name in self.current())

    def _look(self) -> None:
        """Search again if any member's children or parameters have changed."""
        if self._contents is None or self._ids != list(map(id, itertools.chain.from_iterable(self._tables))):
            self._search()

    def _search(self) -> None:
        members = [module for _, module in members_of(self.modules)]
        self.hook_tables = [module._forward_hooks for module in members]
        self._tables = [table.values() for module in members for table in (module._modules, module._parameters)]
        self._contents = list(itertools.chain.from_iterable(self._tables))
        self._ids = list(map(id, self._contents))
        added = {
            (module, name): parameter
            for module in members
            for name, parameter in module._parameters.items()
            if parameter is not None and name not in slots_of(module) and (module, name) not in self.ignored
        }
        self.places = [place for place, parameter in added.items() if self._is_own(parameter)]
        self.split = [place for place, parameter in added.items() if not self._is_own(parameter)]

    def _is_own(self, parameter: Tensor) -> bool:
        """Whether each rank of the mesh holds it for itself, and not as a part of one DTensor."""
        if not isinstance(parameter, DTensor):
            return True
        shared = set(parameter.device_mesh.group().ranks).intersection(self.mesh.group().ranks)
        return len(shared) == 1 and parameter._data_parallel is None

    def trainable(self) -> list[Tensor]:
        found = [module._parameters.get(name) for module, name in self.places]
        return [parameter for parameter in found if parameter is not None and _trains(parameter)]


def _trains(parameter: Any) -> bool:
    return parameter.requires_grad and parameter.is_leaf and not (nn.parameter.is_lazy(parameter) or parameter.is_meta)


def averaged(
    parameters: Sequence[Any], gradients: Iterable[Any], mesh: DeviceMesh, scale: float
) -> list[Tensor | None]:
    """The mean of the ranks' gradients, in one all-reduce; None for a parameter that no rank used."""
    parts, had = [], []
    for parameter, gradient in zip(parameters, gradients, strict=True):
        had.append(gradient is not None)
        if gradient is None:
            gradient = torch.zeros_like(local_of(parameter))
        elif isinstance(gradient, DTensor):
            gradient = moved(gradient, parameter._layout)._local_tensor
        parts.append(gradient.to_dense().to(mesh.device).reshape(-1))
    flags = [torch.full((1,), float(flag), device=mesh.device) for flag in had]
    bucket = torch.cat(parts + flags)
    mesh.group().all_reduce(bucket, "avg")
    *means, flagged = bucket.split([*map(len, parts), len(had)])
    used = had if all(had) or not has_values(bucket) else flagged.ne(0).tolist()
    return [
        _like(p, mean * scale) if is_used else None for p, mean, is_used in zip(parameters, means, used, strict=True)
    ]


def _like(parameter: Tensor, flat: Tensor) -> Tensor:
    local = torch.empty_like(local_of(parameter))
    local.copy_((flat if local.is_complex() else flat.real).view(local.shape))
    return wrap(local, parameter._layout) if isinstance(parameter, DTensor) else local
