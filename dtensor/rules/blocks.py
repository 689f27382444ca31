"""What rewrites are built from, besides ordinary ops on DTensors."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from shardmesh.dtensor.layout import Layout
from shardmesh.dtensor.placements import Replicate, Shard
from shardmesh.dtensor.tensor import DTensor, moved, wrap

aten = torch.ops.aten


def settled(x: Any) -> Any:
    """`x` with its pending reduction made, once, before several ops would each make it."""
    return moved(x, x._layout.settled()) if isinstance(x, DTensor) else x


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype that torch's kernels accumulate this one in."""
    if dtype.is_floating_point and dtype.itemsize < 4:
        return torch.float32
    return torch.complex64 if dtype == torch.complex32 else dtype


def widened(x: Any) -> Any:
    return settled(x).to(wide(x.dtype))


def replica(local: Tensor, beside: Any) -> Any:
    """A tensor that every rank made alike, on the mesh of another."""
    return wrap(local, Layout.whole(beside.device_mesh, local))


def positions(x: Any, dim: int) -> Any:
    """0, 1, 2 and so on along `dim`, shaped to broadcast against `x`."""
    shape = [-1 if other == dim else 1 for other in range(x.ndim)]
    return replica(torch.arange(x.shape[dim], device=x.device).view(shape), x)


def by_shard(local: Tensor, x: Any, dim: int) -> Any:
    """A tensor like `x` that has, along `dim`, each rank's `local` in the order of the ranks' shards."""
    layout = x._layout
    placements = [replace(p, block=1) if isinstance(p, Shard) and p.dim == dim else p for p in layout.placements]
    shape = [*layout.shape[:dim], local.shape[dim] * layout.parts(dim), *layout.shape[dim + 1 :]]
    return wrap(local.contiguous(), Layout.of(layout.mesh, placements, shape, local.dtype))


def unsplit(x: Any, dim: int) -> Any:
    """`x` gathered along `dim`."""
    placements = [Replicate() if p.is_shard(dim) else p for p in x.placements]
    return moved(x, x._layout.with_placements(placements))
