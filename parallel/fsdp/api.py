"""`fully_shard`: checks what it is given, then shards the parameters and makes a unit of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from shardmesh import collectives
from shardmesh.dtensor import DeviceMesh, DTensor, Shard, init_device_mesh
from shardmesh.dtensor.mesh import resolve_mesh
from shardmesh.dtensor.parameters.inheritance import keep_through_conversions
from shardmesh.dtensor.placements import LayoutError
from shardmesh.parallel import torch_private as private
from shardmesh.parallel.fsdp import state_dict
from shardmesh.parallel.fsdp.mesh_dims import DataParallelMeshDims, data_mesh, leave_data_axes
from shardmesh.parallel.fsdp.module import FSDPModule, sharded_class
from shardmesh.parallel.fsdp.policies import MixedPrecisionPolicy, OffloadPolicy, Settings
from shardmesh.parallel.fsdp.schedule import schedule
from shardmesh.parallel.fsdp.slots import Owners, Sharding, Slot, claim_slots, members_of, slots_of
from shardmesh.parallel.fsdp.unit import Unit

PlacementFn = Callable[[nn.Parameter], Shard | None]


def fully_shard(
    module: nn.Module | list[nn.Module],
    *,
    mesh: DeviceMesh | None = None,
    reshard_after_forward: bool | int | None = None,
    shard_placement_fn: PlacementFn | None = None,
    mp_policy: MixedPrecisionPolicy = MixedPrecisionPolicy(),  # noqa: B008
    offload_policy: OffloadPolicy = OffloadPolicy(),  # noqa: B008
    ignored_params: set[nn.Parameter] | None = None,
    dp_mesh_dims: DataParallelMeshDims | None = None,
) -> Any:
    """Split a module's parameters over data-parallel ranks, in place, and return the module.

    Its parameters, but for those of sharded modules inside it, become DTensors and form one unit. The unit is
    all-gathered before forward and before backward, and its gradients are averaged by a reduce-scatter. Shard the
    blocks first and the whole model last, after tensor parallelism and before making the optimizer.

    Args:
        module: The module, or a list of modules that are to be one unit.
        mesh: One axis to shard over, or two: replicate over the first and shard over the second. The default is all
            ranks, on CUDA if there is a GPU.
        reshard_after_forward: True frees the gathered parameters until backward, and False keeps them. None keeps
            only the outermost module's. A number keeps them split over that many neighbouring ranks.
        shard_placement_fn: Gives a parameter's `Shard(dim)`, or None for dim 0.
        mp_policy: The dtypes to compute and reduce in.
        offload_policy: Whether the shards live in host memory.
        ignored_params: Parameters to leave as they are: not moved, not split, and with gradients not reduced.
        dp_mesh_dims: The axes to take, if `mesh` has others too and the parameters are DTensors on all of it. While
            the module runs they are DTensors on those others only, or plain.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 4))
        >>> for module in (*model, model):
        ...     fully_shard(module, mesh=mesh)
        >>> optimizer = torch.optim.AdamW(model.parameters())
        >>> model(torch.full((2, 4), float(rank))).sum().backward()  # Each rank has its own batch.
        >>> optimizer.step()
        >>> print(model[0].weight.shape, model[0].weight.to_local().shape)
        torch.Size([6, 4]) torch.Size([3, 4])
    """
    if dp_mesh_dims is not None and not (isinstance(dp_mesh_dims, DataParallelMeshDims) and mesh is not None):
        raise TypeError(f"dp_mesh_dims is a DataParallelMeshDims, and needs mesh=; got {dp_mesh_dims!r}")
    whole: Any = mesh
    modules, mesh = _checked_modules(module), _checked_mesh(data_mesh(whole, dp_mesh_dims) if dp_mesh_dims else mesh)
    for name, policy, kind in (("mp", mp_policy, MixedPrecisionPolicy), ("offload", offload_policy, OffloadPolicy)):
        if not isinstance(policy, kind):
            raise TypeError(f"{name}_policy is a {kind.__name__} of shardmesh.parallel; got {policy!r}")
    settings = Settings(mp_policy, offload_policy, _checked_reshard(reshard_after_forward, mesh))
    if dp_mesh_dims is not None:
        members = (member for _, member in members_of(modules))
        leave_data_axes(members, whole, dp_mesh_dims, set(map(id, ignored_params or ())))
    make_unit(modules, mesh, settings, shard_placement_fn, ignored_params or ())
    return module


def make_unit(
    modules: list[nn.Module],
    mesh: DeviceMesh,
    settings: Settings,
    placement_fn: PlacementFn | None = None,
    ignored: Iterable[Tensor] = (),
    owners: Mapping[tuple[nn.Module, str], Owners] | None = None,
    others: Mapping[DeviceMesh, DeviceMesh] | None = None,
) -> None:
    """`fully_shard` after its checks. In a pipeline, `owners` has the stages for each module's each parameter.

    A DTensor whose mesh is a key of `others` is sharded over that key's value, as experts are over the ranks left.
    """
    members = dict(members_of(modules))
    found = _find_parameters(members, ignored)
    # Everything that can fail comes before the first change to the module.
    plans: dict[int, Sharding] = {}
    for path, (owner, name, parameter) in found.items():
        if id(parameter) not in plans:
            tied = vars(parameter).get("_fsdp_sharding")  # An earlier unit may have split it for another module.
            known = slot.sharding if (slot := slots_of(owner).get(name)) else tied
            over = (others or {}).get(getattr(parameter, "device_mesh", mesh), mesh)
            stages = owners[owner, name] if owners else None
            plans[id(parameter)] = _plan(path, parameter, known, over, placement_fn, settings.offload, stages)
    slots = {path: _slot(*place, plans[id(place[2])]) for path, place in found.items()}
    _move_buffers(members.values(), mesh.device)

    unit = Unit(modules, slots, _ignored_places(members.values()), mesh, settings)
    schedule.watch_backward()
    for member in members.values():
        vars(member)["_fsdp_inside"] = True
        if hasattr(type(member), "save_pretrained"):
            vars(member).setdefault("save_pretrained", partial(state_dict.save_unless_sharded, member))
    for each in modules:
        for path, inner in each.named_modules():
            if isinstance(inner, FSDPModule):
                inner._fsdp_unit.name = path
        vars(each).update(_fsdp_unit=unit, _fsdp_more_follow=each is not modules[-1])
        each.__class__ = sharded_class(type(each))  # type: ignore[arg-type]
        if hasattr(each, "generate"):
            private.announce_sharding(each)


def _checked_modules(given: Any) -> list[nn.Module]:
    modules = list(given) if isinstance(given, list | tuple) else [given]
    if not modules or not all(isinstance(module, nn.Module) for module in modules):
        raise TypeError(f"fully_shard takes a module or a list of modules; got {given!r}")
    inside = {inner for module in modules for child in module.children() for inner in child.modules()}
    modules = [module for module in dict.fromkeys(modules) if module not in inside]
    for module in modules:
        kind = type(module).__name__
        if isinstance(module, FSDPModule):
            raise ValueError(f"fully_shard was already applied to this {kind}")
        if isinstance(module, nn.ModuleList | nn.ModuleDict) and type(module).forward is nn.Module.forward:
            raise ValueError(f"a {kind} has no forward to gather its parameters for: shard the modules in it")
        if "_fsdp_inside" in vars(module):
            raise ValueError(f"this {kind} is inside a module that is already sharded: shard from the inside out")
    return modules


def _checked_mesh(mesh: DeviceMesh | None) -> DeviceMesh:
    if mesh is None:
        return init_device_mesh("cuda" if torch.cuda.is_available() else "cpu", (collectives.world().size,))
    if resolve_mesh(mesh).ndim > 2:
        raise ValueError(f"fully_shard takes a mesh of one axis, or two (replicate, shard); got {mesh}. Slice it")
    return mesh


def _checked_reshard(value: Any, mesh: DeviceMesh) -> bool | int | None:
    if value is None or isinstance(value, bool):
        return value
    ranks = mesh.size(-1)
    if not isinstance(value, int) or value < 1 or ranks % value:
        raise ValueError(f"reshard_after_forward is None, a bool or a divisor of the {ranks} shards; got {value!r}")
    return True if value == ranks else False if value == 1 else value


def _find_parameters(
    members: dict[str, nn.Module], ignored: Iterable[Tensor]
) -> dict[str, tuple[nn.Module, str, nn.Parameter]]:
    left_out = {id(parameter) for parameter in ignored}
    return {
        prefix + name: (module, name, parameter)
        for prefix, module in members.items()
        for name, parameter in module._parameters.items()
        if parameter is not None and id(parameter) not in left_out
    }


def _ignored_places(members: Iterable[nn.Module]) -> list[tuple[nn.Module, str]]:
    return [
        (module, name)
        for module in members
        for name, parameter in module._parameters.items()
        if parameter is not None and name not in slots_of(module)
    ]


def _plan(
    path: str,
    parameter: nn.Parameter,
    known: Sharding | None,
    mesh: DeviceMesh,
    placement_fn: PlacementFn | None,
    offload: OffloadPolicy,
    owners: Owners | None,
) -> Sharding:
    if known is not None:
        if known.mesh != mesh or known.offload != offload:
            raise ValueError(
                f"parameter {path!r} is shared with a module sharded over {known.mesh} with {known.offload}; "
                f"it needs the same here, and got {mesh} with {offload}"
            )
        return known
    if nn.parameter.is_lazy(parameter):
        raise ValueError(f"parameter {path!r} has no shape yet: run one forward before fully_shard")
    if parameter.layout is not torch.strided:
        raise ValueError(f"parameter {path!r} is {parameter.layout}; put it in ignored_params or make it dense")
    if hasattr(parameter, "__tensor_flatten__") and not isinstance(parameter, DTensor):
        kind = f"{type(parameter).__module__}.{type(parameter).__name__}"
        raise TypeError(f"parameter {path!r} is a {kind}, which cannot be sharded; put it in ignored_params")
    placement, ndim = placement_fn(parameter) if placement_fn else None, parameter.ndim
    if placement is not None:
        if not isinstance(placement, Shard) or placement != Shard(placement.dim):
            raise ValueError(f"shard_placement_fn returns Shard(dim) or None; got {placement!r} for {path!r}")
        if not -max(ndim, 1) <= placement.dim < max(ndim, 1):
            raise ValueError(f"shard_placement_fn gave {placement!r} for {path!r}, which has {ndim} dims")
    try:
        return Sharding.plan(
            parameter, mesh, (placement.dim if placement else 0) % ndim if ndim else None, offload, owners
        )
    except LayoutError as error:
        if not isinstance(parameter, DTensor):
            raise
        raise LayoutError(
            f"parameter {path!r} is already split over {parameter.device_mesh}, so fully_shard needs other axes of "
            f'the same mesh, as mesh["dp"] is to mesh["tp"]; got {mesh}'
        ) from error


def _slot(module: nn.Module, name: str, parameter: nn.Parameter, sharding: Sharding) -> Slot:
    if name in slots_of(module):
        return slots_of(module)[name]
    if not slots_of(module):
        state_dict.register_hooks(module)
        keep_through_conversions(module, claim_slots)
    sharded = sharding.slots[0].sharded() if sharding.slots else sharding.first_shard(parameter)
    vars(parameter)["_fsdp_sharding"] = sharding
    return Slot(module, name, sharding, sharded)


def _move_buffers(modules: Iterable[nn.Module], device: torch.device) -> None:
    moved = cache(lambda buffer: buffer.to(device))  # A shared buffer stays shared.
    for module in modules:
        for name, buffer in module._buffers.items():
            if buffer is not None and not buffer.is_meta and buffer.device != device:
                module._buffers[name] = moved(buffer)
