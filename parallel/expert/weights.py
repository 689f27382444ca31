"""The tensors that a layer's experts compute with: this rank's, or inside `gathered` all of them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from shardmesh.dtensor import DeviceMesh, DTensor, Owner, Replicate
from shardmesh.dtensor.dispatch.data_parallel import as_in_its_module
from shardmesh.dtensor.movement.aliasing import write_count
from shardmesh.dtensor.movement.redistribute import move
from shardmesh.dtensor.parameters.places import Place
from shardmesh.parallel.errors import PlanError
from shardmesh.parallel.expert.holding import Holding
from shardmesh.parallel.fsdp.slots import Slot, slots_of


class Weights:
    def __init__(self, module: nn.Module, holding: Holding, mesh: DeviceMesh) -> None:
        self.module, self.holding, self.mesh = module, holding, mesh
        self._whole: list[Tensor] | None = None
        self._writes: list[Any] = []  # How often the shards had been written to when those were gathered.

    def any_trained(self) -> bool:
        return any(x.requires_grad for x in self.module.parameters())

    def is_whole(self) -> bool:
        """Training needs all ranks anyway, and so sends its tokens as ever."""
        return self._whole is not None and not (self.module.training and torch.is_grad_enabled())

    def local(self, experts: range, name: str) -> tuple[list[Place], list[Tensor]]:
        places = self.holding.places(self.module, experts)
        if self.is_whole():
            if self._writes != [write_count(slot.sharded()) for slot in self._slots()]:
                self._gather()
            return places, self._whole  # type: ignore[return-value]
        parameters = [as_in_its_module(module._parameters[key]) for module, key in places]
        for (module, key), x in zip(places, parameters, strict=True):
            if not (isinstance(x, DTensor) and x.device_mesh == self.mesh):
                raise PlanError(
                    f"{type(module).__name__}.{key} in {name} was added after its experts were split, or is used "
                    "outside its block; add adapters before, and call the experts through the model"
                )
        return places, parameters

    def shards(self) -> list[Any]:
        """Those whose `grad` the user sees. A pipeline looks after its own."""
        pairs = (
            (slots_of(module).get(name), module._parameters[name]) for module, name in self.holding.places(self.module)
        )
        return [x if slot is None else slot.sharded() for slot, x in pairs if slot is None or not slot.sharding.owners]

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """For one that FSDP has sharded. All ranks of its stage enter."""
        try:
            if self._slots()[0].sharding.is_on_stage:
                self._gather()
            yield
        finally:
            self._whole = None

    def _slots(self) -> list[Slot]:
        return [slots_of(module)[name] for module, name in self.holding.places(self.module)]

    @torch.no_grad()
    def _gather(self) -> None:
        self._whole = None
        self._whole = [self._whole_of(slot) for slot in self._slots()]
        self._writes = [write_count(slot.sharded()) for slot in self._slots()]

    def _whole_of(self, slot: Slot) -> Tensor:
        shard, inner = slot.sharded(), slot.sharding.gathered
        layout = shard._layout.with_dtype((shard.is_floating_point() and slot.mark().dtype) or shard.dtype)
        if layout.is_held:
            target = layout.with_placements([p if isinstance(p, Owner) else Replicate() for p in layout.placements])
            whole = move(shard._local_tensor.detach().to(self.mesh.device, layout.dtype), layout, target).contiguous()
        else:
            whole = torch.empty(layout.shape, dtype=layout.dtype, device=self.mesh.device)
        if inner is not None and inner.owner is not None:
            self.mesh.group().broadcast(whole, inner.owner.ranks[0])
        return whole
