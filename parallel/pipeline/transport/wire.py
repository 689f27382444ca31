"""A tensor as it travels: this rank's part, dense, and a description from which the other stage makes it again."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor

from shardmesh.dtensor import DTensor, Partial, Replicate, Shard
from shardmesh.dtensor.layout import Layout, dense_strides, memory_order
from shardmesh.dtensor.mesh import mesh_with_key
from shardmesh.dtensor.tensor import wrap

_PLACEMENTS: dict[str, Any] = {kind.__name__: kind for kind in (Partial, Replicate, Shard)}
Description = dict[str, Any]


def describe(x: Tensor) -> Description:
    """As JSON."""
    description: Description = {
        "shape": list(x.shape),
        "order": memory_order(x.shape, x.stride()),
        "dtype": str(x.dtype).removeprefix("torch."),
        "on_host": x.is_cpu,
    }
    if isinstance(x, DTensor):
        placements = [[type(each).__name__, dataclasses.asdict(each)] for each in x.placements]  # type: ignore[call-overload]
        description |= {"mesh": x.device_mesh._key, "placements": placements}
    return description


def packed(x: Tensor, description: Description) -> Tensor:
    """A copy, so that the model may go on to write to `x`."""
    local = (x._current() if isinstance(x, DTensor) else x).detach()
    return local.permute(description["order"]).clone(memory_format=torch.contiguous_format)


def _layout(description: Description) -> Layout | None:
    if "mesh" not in description:
        return None
    shape, placements = (
        description["shape"],
        [_PLACEMENTS[kind](**fields) for kind, fields in description["placements"]],
    )
    stride, dtype = dense_strides(shape, description["order"]), getattr(torch, description["dtype"])
    return Layout.of(mesh_with_key(description["mesh"]), placements, shape, dtype, stride)


def room_for(description: Description, device: torch.device) -> tuple[Tensor, Tensor]:
    """The buffer to receive into, and the tensor that it then is."""
    layout, order = _layout(description), description["order"]
    shape, dtype = layout.local_shape if layout else description["shape"], getattr(torch, description["dtype"])
    local = torch.empty_strided(
        shape, dense_strides(shape, order), dtype=dtype, device="cpu" if description["on_host"] else device
    )
    return local.permute(order), local if layout is None else wrap(local, layout)
