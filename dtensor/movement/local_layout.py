"""Finds the global tensor that the ranks' local tensors are parts of."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from shardmesh.collectives import functional
from shardmesh.dtensor.layout import Layout, dense_strides, memory_order
from shardmesh.dtensor.mesh import DeviceMesh
from shardmesh.dtensor.movement.redistribute import arrange
from shardmesh.dtensor.placements import LayoutError, Owner, Placement, Shard
from shardmesh.dtensor.torch_private import is_fake

_UNEVEN = "DTensor.from_local takes shards as even; for uneven ones, give it the global shape= or run_check=True"


def even_shape(local: Tensor, mesh: DeviceMesh, placements: Sequence[Placement]) -> list[int]:
    """The global shape if every rank's part has this one's shape, which the watchdog is asked to confirm."""
    shape = list(local.shape)
    for placement, size in zip(placements, mesh.shape, strict=True):
        if isinstance(placement, Owner):
            raise LayoutError(f"under {placement!r}, DTensor.from_local needs the global shape=")
        if isinstance(placement, Shard):
            shape[placement.dim] *= size
    if type(local) is Tensor or not is_fake(local):
        mesh.group().agree("the shape of a local tensor", hash(tuple(shape)), _UNEVEN)
    return shape


def gathered_shape(
    local: Tensor, mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int] | None
) -> list[int]:
    """The global shape, found from all the parts and checked against them on every rank."""
    parts = mesh.group().exchange([str(local.dtype), list(local.shape)])
    coordinates = torch.ones(mesh.shape, device="cpu").nonzero().tolist()
    shapes = [tuple(part) for _, part in parts]
    if len({dtype for dtype, _ in parts}) > 1 or len(set(map(len, shapes))) > 1:
        raise LayoutError(f"the ranks' local tensors differ in dtype or number of dims: {parts}")
    if shape is None:
        shape = [0] * local.ndim
        for dim in range(local.ndim):
            others = [axis for axis, placement in enumerate(placements) if not placement.is_shard(dim)]
            along = zip(shapes, coordinates, strict=True)
            shape[dim] = sum(part[dim] for part, at in along if not any(at[axis] for axis in others))
    layout = Layout.of(mesh, placements, shape, local.dtype)
    wanted = [tuple(layout.local_shape_at(at)) for at in coordinates]
    if shapes != wanted:
        raise LayoutError(f"{tuple(placements)} splits {tuple(shape)} into {wanted}, but the ranks hold {shapes}")
    return list(shape)


def same_replicas(local: Tensor, mesh: DeviceMesh, placements: Sequence[Placement]) -> Tensor:
    """The first replica's values, on every replica. Each keeps its own gradient."""
    first = local.detach()
    for axis, placement in enumerate(placements):
        if placement.is_replicate():
            first = functional.broadcast(first, mesh.group(axis))
    local = local.clone()
    local.detach().copy_(first)
    return local


def fit(
    local: Tensor, mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int], stride: Sequence[int] | None
) -> tuple[Tensor, Layout]:
    """A layout for `local`, and `local`, copied only if its strides cannot be those of a part of the global tensor."""
    layout = Layout.of(mesh, placements, shape, local.dtype, stride)
    if layout.local_shape != local.shape:
        raise LayoutError(
            f"under {layout.placements}, rank {mesh.get_rank()} holds {tuple(layout.local_shape)} of a tensor of "
            f"shape {tuple(shape)}, but its local tensor has shape {tuple(local.shape)}"
        )
    if stride is not None or local.is_contiguous() or not layout.is_even:
        # Ranks whose parts differ in shape might not read the same strides from them.
        return arrange(local, layout), layout
    split = [dim for dim in range(local.ndim) if layout.parts(dim) > 1]
    if any(local.shape[dim] <= 1 for dim in split):
        strides = dense_strides(shape, memory_order(local.shape, local.stride()))
        layout = Layout.of(mesh, placements, shape, local.dtype, strides)
        return arrange(local, layout), layout
    scaled = list(local.stride())
    for dim in split:
        inner = local.stride(dim)
        scaled = [s * layout.parts(dim) if 0 < inner < local.stride(d) else s for d, s in enumerate(scaled)]
    return local, Layout.of(mesh, placements, shape, local.dtype, scaled)
