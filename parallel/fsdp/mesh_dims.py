"""`fully_shard(dp_mesh_dims=)`, for parameters that are already DTensors on the whole mesh."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import nn

from shardmesh.dtensor import DeviceMesh, DTensor


@dataclass
class DataParallelMeshDims:
    """Which of a mesh's axes `fully_shard` takes. Several for one purpose count as one.

    Attributes:
        shard: Those that the parameters are split over.
        replicate: Those along which each rank has the same shards.

    Example:
        >>> grid = init_device_mesh("cpu", (2, 1), mesh_dim_names=("dp", "tp"))
        >>> layer = distribute_module(nn.Linear(4, 6), grid)
        >>> fully_shard(layer, mesh=grid, dp_mesh_dims=DataParallelMeshDims(shard="dp"))
        >>> print(layer.weight.placements)  # Split along dp, and as before along tp.
        (Shard(dim=0), Replicate())
    """

    shard: str | tuple[str, ...] | None = None
    replicate: str | tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        if not (self.shard or self.replicate):
            raise ValueError("DataParallelMeshDims needs an axis to shard over, or to replicate over")

    @property
    def shard_names(self) -> tuple[str, ...]:
        """`shard`, as a tuple."""
        return (self.shard,) if isinstance(self.shard, str) else tuple(self.shard or ())

    @property
    def replicate_names(self) -> tuple[str, ...]:
        """`replicate`, as a tuple."""
        return (self.replicate,) if isinstance(self.replicate, str) else tuple(self.replicate or ())


def data_mesh(mesh: DeviceMesh, dims: DataParallelMeshDims) -> DeviceMesh:
    def joined(names: tuple[str, ...]) -> tuple[int, ...]:
        return mesh[names]._flatten()._axes[0] if names else (0,)

    groups = [dims.replicate_names] * bool(dims.replicate) + [dims.shard_names]
    return mesh._derive(list(map(joined, groups)), ["_".join(names) or "shard" for names in groups])


def leave_data_axes(modules: Iterable[nn.Module], mesh: DeviceMesh, dims: DataParallelMeshDims, kept: set[int]) -> None:
    """Each parameter on the whole mesh becomes one on its other axes, or a plain one. Nothing is sent."""
    taken, names = {*dims.shard_names, *dims.replicate_names}, mesh.mesh_dim_names or ()
    places = [(module, name, x) for module in modules for name, x in module._parameters.items() if id(x) not in kept]
    spanning: dict[Any, str] = {
        x: name for _, name, x in places if isinstance(x, DTensor) and x.device_mesh == mesh and not x._data_parallel
    }
    for x, name in spanning.items():
        if any(axis in taken and not p.is_replicate() for axis, p in zip(names, x.placements, strict=True)):
            raise ValueError(f"the parameter {name!r} must be replicated along {sorted(taken)}; it has {x.placements}")
    others, made = tuple(name for name in names if name not in taken), {}
    for x in spanning:
        value, rest = x.detach().to_local(), [p for axis, p in zip(names, x.placements, strict=True) if axis in others]
        value = DTensor.from_local(value, mesh[others], rest, shape=x.shape, stride=x.stride()) if others else value
        made[id(x)] = nn.Parameter(value, x.requires_grad)
    for module, name, x in places:
        module._parameters[name] = made.get(id(x), x)
