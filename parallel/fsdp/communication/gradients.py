"""Collecting the gradients that autograd left on a unit's gathered parameters."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardmesh.dtensor import DeviceMesh, DTensor, Partial, Replicate
from shardmesh.dtensor.layout import Layout
from shardmesh.dtensor.movement.redistribute import move
from shardmesh.parallel.fsdp.communication.entry import Entry


def take_gradients(entries: Sequence[Entry]) -> list[Tensor | None]:
    """Move out each entry's gradient so far, as a plain tensor of its gathered shape.

    Sums that tensor parallelism left pending are made here, in one all-reduce for the unit. That is on the compute
    stream: on a side stream it would hold up the collectives that the next layer gives the same communicator.
    """
    gradients: list[Tensor | None] = []
    pending: dict[tuple[DeviceMesh, tuple[int, ...], torch.dtype], list[int]] = {}
    for index, entry in enumerate(entries):
        gradient, entry.gathered.grad = entry.gathered.grad, None
        if isinstance(gradient, DTensor):
            have, want = gradient._layout, entry.gathered_layout
            if want is None:
                gradient = gradient.full_tensor()
            elif have is want or have.placements == want.placements:
                gradient = gradient._local_tensor
            elif axes := _summed_axes(have, want):
                pending.setdefault((want.mesh, axes, entry.reduce_dtype), []).append(index)
                gradient = gradient._local_tensor
            else:
                gradient = move(gradient._local_tensor, have, have.with_placements(want.placements))
        elif gradient is not None and gradient.is_sparse:
            gradient = gradient.to_dense()
        gradients.append(gradient)
    for key, indices in pending.items():
        _sum_in_one_bucket(gradients, indices, *key)
    for index, entry in enumerate(entries):
        if entry.accumulated is not None:
            gradient = gradients[index]
            gradients[index] = entry.accumulated if gradient is None else entry.accumulated.add_(gradient)
            entry.accumulated = None
    return gradients


@functools.lru_cache(maxsize=256)
def _summed_axes(have: Layout, want: Layout) -> tuple[int, ...]:
    """The axes to sum over, if that is all it takes to get from one layout to the other."""
    pairs = list(zip(have.placements, want.placements, strict=True))
    axes = tuple(axis for axis, (got, wanted) in enumerate(pairs) if got != wanted)
    return axes if all(pairs[axis] == (Partial(), Replicate()) for axis in axes) else ()


def _sum_in_one_bucket(
    gradients: list[Any], indices: list[int], mesh: DeviceMesh, axes: tuple[int, ...], dtype: torch.dtype
) -> None:
    parts = [gradients[index] for index in indices]
    bucket = torch.cat([part.flatten() for part in parts]).to(dtype)
    for axis in axes:
        mesh.group(axis).all_reduce(bucket)
    totals = bucket.split_with_sizes([part.numel() for part in parts])
    for index, part, total in zip(indices, parts, totals, strict=True):
        gradients[index] = total if part.ndim == 1 else total.view_as(part)
