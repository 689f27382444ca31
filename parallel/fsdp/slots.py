"""Sharding a module's parameters, and the places in the module that hold them.

Outside a unit's forward and backward, the module's own tables are the truth: whatever `to()`, `to_empty()` or
`load_state_dict()` left in a slot is what the next forward gathers.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from shardmesh.dtensor import DeviceMesh, DTensor, Replicate, Shard
from shardmesh.dtensor.layout import Layout
from shardmesh.dtensor.placements import Placement
from shardmesh.dtensor.redistribute import move
from shardmesh.dtensor.tensor import wrap
from shardmesh.parallel import torch_private as private
from shardmesh.parallel.fsdp.policies import CPUOffloadPolicy, OffloadPolicy

if TYPE_CHECKING:
    from shardmesh.parallel.fsdp.unit import Unit


@dataclass(eq=False)
class Sharding:
    """How one parameter is split. Tied slots share one, also across units.

    Attributes:
        mesh: The data-parallel mesh.
        dim: The dim that its last axis splits; None for a scalar, which every rank keeps.
        gathered: The parameter's layout before `fully_shard`, if it was a DTensor.
        layout: The layout of the shards: the axes of `mesh`, then those of `gathered`.
    """

    mesh: DeviceMesh
    dim: int | None
    gathered: Layout | None
    layout: Layout
    offload: OffloadPolicy
    slots: list[Slot] = field(default_factory=list)

    @staticmethod
    def plan(parameter: Tensor, mesh: DeviceMesh, dim: int | None, offload: OffloadPolicy) -> Sharding:
        gathered = parameter._layout if isinstance(parameter, DTensor) else None
        inner = gathered.placements if gathered else ()
        placements: list[Placement] = [Replicate()] * mesh.ndim
        if dim is not None:
            # We cut last: each rank's shard is a run of the rows that tensor parallelism left to it.
            before = [p.order + 1 for p in inner if isinstance(p, Shard) and p.dim == dim]
            placements[-1] = Shard(dim, order=max(before, default=0))
        joint = DeviceMesh._concatenate([mesh, gathered.mesh]) if gathered else mesh
        layout = Layout.of(joint, (*placements, *inner), parameter.shape, parameter.dtype)
        return Sharding(mesh, dim, gathered, layout, offload)

    @property
    def device(self) -> torch.device:
        """Where the shards live."""
        return torch.device("cpu") if isinstance(self.offload, CPUOffloadPolicy) else self.mesh.device

    @property
    def is_pinned(self) -> bool:
        offloads = isinstance(self.offload, CPUOffloadPolicy) and self.offload.pin_memory
        return offloads and self.mesh.device_type == "cuda"

    def fits(self, value: Tensor) -> bool:
        """Whether `value` is split as this parameter is, in any dtype."""
        if not isinstance(value, DTensor):
            return False
        got, want = value._layout, self.layout
        return (got.mesh, got.placements, got.shape) == (want.mesh, want.placements, want.shape)

    def shard(self, value: Tensor) -> DTensor:
        """A copy of this rank's part of a whole tensor, or of a DTensor in another layout. It may gather."""
        layout, value = self.layout.with_dtype(value.dtype), value.detach()
        if self.fits(value):
            return self._keep(value._local_tensor, layout)  # type: ignore[attr-defined]
        whole = value.full_tensor() if isinstance(value, DTensor) else value
        return self._keep(move(whole.contiguous(), layout.replicated(), layout), layout)

    def first_shard(self, parameter: Tensor) -> nn.Parameter:
        """The parameter that replaces the one this was planned for. Replicas take their first rank's values."""
        local = (parameter._local_tensor if isinstance(parameter, DTensor) else parameter).detach()
        if self.dim is not None:
            rows, group = local.shape[self.dim], self.mesh.group(-1)
            chunk = -(-rows // group.size)
            start = min(group.rank * chunk, rows)
            local = local.narrow(self.dim, start, min(chunk, rows - start))
        if not local.is_meta and (self.dim is None or self.mesh.ndim == 2):
            local = local.to(self.mesh.device, memory_format=torch.contiguous_format, copy=True)
            self.mesh.group(None if self.dim is None else 0).broadcast(local)
        sharded = private.as_parameter(self._keep(local, self.layout), parameter.requires_grad)
        vars(sharded).update({name: value for name, value in vars(parameter).items() if not hasattr(sharded, name)})
        return sharded

    def _keep(self, local: Tensor, layout: Layout) -> DTensor:
        device = local.device if local.is_meta else self.device
        kept = torch.empty(
            local.shape, dtype=local.dtype, device=device, pin_memory=self.is_pinned and not local.is_meta
        )
        return wrap(kept.copy_(local), layout)


class Slot:
    """One name under which one module holds a parameter. A module inside two units has its slots in both."""

    def __init__(self, module: nn.Module, name: str, sharding: Sharding, sharded: nn.Parameter) -> None:
        self.module, self.name, self.sharding = module, name, sharding
        self.units: list[Unit] = []
        self._sharded: Any = sharded
        self._lent: dict[Unit, Any] = {}
        sharding.slots.append(self)
        vars(module).setdefault("_fsdp_slots", {})[name] = self
        module._parameters[name] = self._sharded

    def sharded(self) -> Any:
        if not self._lent:
            self._sharded = self.module._parameters.get(self.name)
        return self._sharded

    def lend(self, unit: Unit, gathered: Any) -> None:
        """Register a unit's gathered parameter in place of the shard."""
        if len(self.units) > 1:
            vars(self.module).pop(self.name, None)  # another unit's, which would be found first
        self.sharded()
        self._lent[unit] = self.module._parameters[self.name] = gathered

    def take_back(self, unit: Unit) -> None:
        del self._lent[unit]
        self.module._parameters[self.name] = next(reversed(self._lent.values())) if self._lent else self._sharded


def slots_of(module: nn.Module) -> dict[str, Slot]:
    return vars(module).get("_fsdp_slots", {})
