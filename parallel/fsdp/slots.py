"""Sharding a module's parameters, and the places in the module that hold them.

Outside a unit's forward and backward, the module's own tables are the truth: whatever `to()`, `to_empty()` or
`load_state_dict()` left in a slot is what the next forward gathers.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from shardmesh.dtensor import DeviceMesh, DTensor, Owner, Replicate, Shard
from shardmesh.dtensor.autograd.averaging import DataParallel
from shardmesh.dtensor.dispatch.data_parallel import gather, mark_weight
from shardmesh.dtensor.layout import Layout
from shardmesh.dtensor.movement.redistribute import move
from shardmesh.dtensor.parameters.inheritance import inherit
from shardmesh.dtensor.placements import Placement
from shardmesh.dtensor.tensor import local_of, wrap
from shardmesh.parallel import torch_private as private
from shardmesh.parallel.fsdp.policies import CPUOffloadPolicy, OffloadPolicy

if TYPE_CHECKING:
    from shardmesh.parallel.fsdp.unit import Unit


class Owners(NamedTuple):
    """The stages of a pipeline that hold a parameter. Stage `s` is on rank `s` of `mesh`, counted round and round."""

    mesh: DeviceMesh
    stages: tuple[int, ...]

    @property
    def places(self) -> list[int]:
        return [stage % self.mesh.size() for stage in self.stages]


@dataclass(eq=False)
class Sharding:
    """How one parameter is split. Tied slots share one, also across units.

    Attributes:
        mesh: The data-parallel mesh.
        dim: The dim that its last axis splits; None for a scalar, which every rank keeps.
        gathered: The parameter's layout before `fully_shard`, if it was a DTensor.
        layout: The layout of the shards: the axes of `mesh`, then those of `gathered`, then that of `owners`.
    """

    mesh: DeviceMesh
    dim: int | None
    gathered: Layout | None
    layout: Layout
    offload: OffloadPolicy
    slots: list[Slot] = field(default_factory=list)
    owners: Owners | None = None

    @staticmethod
    def plan(
        parameter: Tensor, mesh: DeviceMesh, dim: int | None, offload: OffloadPolicy, owners: Owners | None
    ) -> Sharding:
        gathered = parameter._layout if isinstance(parameter, DTensor) else None
        inner = gathered.placements if gathered else ()
        placements: list[Placement] = [Replicate()] * mesh.ndim
        if dim is not None:
            # We cut last: each rank's shard is a run of the rows that tensor parallelism left to it.
            before = [p.order + 1 for p in inner if isinstance(p, Shard) and p.dim == dim]
            placements[-1] = Shard(dim, order=max(before, default=0))
        meshes = [mesh, *(each.mesh for each in (gathered, owners) if each is not None)]
        last = [Owner(owners.places)] if owners else []
        if owners and gathered and gathered.owner:  # A layout has one axis of owners, so the two become one.
            (within,), (across,), (place,) = gathered.mesh._axes, owners.mesh._axes, gathered.owner.ranks
            meshes[1:] = [mesh._derive([tuple(a + b for a in across for b in within)], ["pp_ep"])]
            inner, last = (), [Owner([stage * len(within) + place for stage in owners.places])]
        joint = DeviceMesh._concatenate(meshes) if meshes[1:] else mesh
        layout = Layout.of(joint, (*placements, *inner, *last), parameter.shape, parameter.dtype)
        return Sharding(mesh, dim, gathered, layout, offload, owners=owners)

    @property
    def is_on_stage(self) -> bool:
        """Whether this rank's stages have the parameter. An expert may still be on another of their ranks."""
        return self.owners is None or self.owners.mesh.get_local_rank() in self.owners.places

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
        local = self.own_part(local_of(parameter).detach())
        if not self.layout.is_held:
            local = local.new_zeros(self.layout.local_shape)
        elif not local.is_meta and (self.dim is None or self.mesh.ndim == 2):
            local = local.to(self.mesh.device, memory_format=torch.contiguous_format, copy=True)
            self.mesh.group(None if self.dim is None else 0).broadcast(local)
        sharded = private.as_parameter(self._keep(local, self.layout), parameter.requires_grad)
        inherit(sharded, parameter)
        return sharded

    def own_part(self, gathered: Tensor) -> Tensor:
        """This rank's shard, as a view of the gathered parameter."""
        if self.dim is None:
            return gathered
        rows, group = gathered.shape[self.dim], self.mesh.group(-1)
        chunk = -(-rows // group.size)
        start = min(group.rank * chunk, rows)
        return gathered.narrow(self.dim, start, min(chunk, rows - start))

    def _keep(self, local: Tensor, layout: Layout) -> DTensor:
        device = local.device if local.is_meta else self.device
        kept = torch.empty(
            local.shape, dtype=local.dtype, device=device, pin_memory=self.is_pinned and not local.is_meta
        )
        return wrap(kept.copy_(local), layout)


# By the id of a shard, a slot that has held it.
_holders: weakref.WeakValueDictionary[int, Slot] = weakref.WeakValueDictionary()


class Slot:
    """One name under which one module holds a parameter. A module inside two units has its slots in both.

    Attributes:
        has_wide_gradient: Whether the module gives the gradient in the dtype of the reduction.
        encoding: How the weight is cast for a pass, if the module multiplies in fp8.
    """

    has_wide_gradient = False
    encoding: Any = None

    def __init__(self, module: nn.Module, name: str, sharding: Sharding, sharded: nn.Parameter) -> None:
        self.module, self.name, self.sharding = module, name, sharding
        self.units: list[Unit] = []
        # What `torch.func.functional_call` has put in the shard's place, as of the last look.
        self.substitute: Any = None
        self._sharded: Any = sharded
        self._lent: dict[Unit, Any] = {}
        sharding.slots.append(self)
        vars(module).setdefault("_fsdp_slots", {})[name] = self
        module._parameters[name] = self._sharded

    def sharded(self) -> Any:
        if not self._lent:
            held, self.substitute = self.module._parameters.get(self.name), None
            if held is not self._sharded:
                if isinstance(held, DTensor) and held.device_mesh == self.sharding.layout.mesh and self._is_loan(held):
                    self.substitute = held
                else:
                    self._sharded = held
        return self._sharded

    def _is_loan(self, held: Any) -> bool:
        """Whether it is no parameter, or another model's that is only being read, such as a teacher's."""
        if not isinstance(held, nn.Parameter):
            return True
        holder = holder_of(held)
        is_read_only = not (held.requires_grad and torch.is_grad_enabled())
        return is_read_only and holder is not None and holder.sharding is not self.sharding

    def mark(self) -> DataParallel:
        """How a use of the parameter outside its module is to gather it."""
        sharding, settings = self.sharding, self.units[0].settings
        inner = sharding.gathered.mesh if sharding.gathered else None
        return DataParallel(sharding.mesh, inner, settings.precision.param_dtype, self.units[0].gradient_scale)

    def claim(self) -> None:
        """Make whatever is in the slot now known as a sharded weight."""
        if self.sharding.fits(sharded := self.sharded()):
            _holders[id(sharded)] = self
            mark_weight(sharded, self.mark())

    def lend(self, unit: Unit, gathered: Any) -> None:
        """Register a unit's gathered parameter in place of the shard."""
        table = self.module._parameters
        if self.substitute is not None or table.get(self.name) is not self._sharded:
            self.sharded()
            if self.substitute is not None:
                gathered = gather(self.substitute, self.mark()).to(gathered.dtype)
        self._lent[unit] = table[self.name] = gathered

    def take_back(self, unit: Unit) -> None:
        del self._lent[unit]
        if self._lent:
            self.module._parameters[self.name] = next(reversed(self._lent.values()))
        else:
            self.module._parameters[self.name] = self._sharded if self.substitute is None else self.substitute
            self.substitute = None


def slots_of(module: nn.Module) -> dict[str, Slot]:
    return vars(module).get("_fsdp_slots", {})


def holder_of(tensor: Any) -> Slot | None:
    """A slot whose shard this is."""
    slot = _holders.get(id(tensor))
    return slot if slot is not None and slot._sharded is tensor else None


def claim_slots(module: nn.Module, _: object = None) -> None:
    """After anything that may have put other tensors in the module."""
    for slot in slots_of(module).values():
        slot.claim()


def members_of(modules: Sequence[nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    """The modules of a unit, each with the prefix of its parameters' names. Other units' modules are not entered."""
    waiting = [(f"{index}." if len(modules) > 1 else "", module) for index, module in enumerate(modules)][::-1]
    seen = set()
    while waiting:
        prefix, module = waiting.pop()
        if module not in seen and ("_fsdp_unit" not in vars(module) or module in modules):
            seen.add(module)
            yield prefix, module
            waiting += [(f"{prefix}{name}.", child) for name, child in module.named_children()][::-1]
