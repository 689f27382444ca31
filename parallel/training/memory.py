"""A model of how much memory is free for activations and for weights that stay gathered."""

from __future__ import annotations

import torch
from torch import nn

from shardmesh.dtensor.tensor import local_of
from shardmesh.parallel.fsdp import CPUOffloadPolicy
from shardmesh.parallel.fsdp.module import units_of
from shardmesh.parallel.fsdp.unit import Unit
from shardmesh.parallel.hardware.shipped import USABLE, capacity
from shardmesh.parallel.rows.axes import Axes

# A gradient, and the two moments of an optimizer such as AdamW.
_COPIES_IN_TRAINING = 3


def gathered_bytes(unit: Unit) -> int:
    """Of a unit's gathered weights and their gradients. It is the same on all ranks of a stage."""
    precision, total = unit.settings.precision, 0
    for sharding in dict.fromkeys(slot.sharding for slot in unit.slots.values()):
        layout, inner = sharding.layout, sharding.gathered
        if not sharding.is_on_stage:
            continue
        entries = (inner.local_shape_at((0,)) if inner else layout.shape).numel()  # The first rank has the most.
        used = precision.param_dtype or layout.dtype
        trains = sharding.slots[0].sharded().requires_grad
        total += entries * (used.itemsize + trains * (precision.reduce_dtype or used).itemsize)
    return total


def free_bytes(model: nn.Module, axes: Axes, limit: int | None) -> int:
    """What is left of `limit` after the shards, their training state, and the units that are gathered at one time."""
    device, units = axes.data.device, units_of(model)
    root, *blocks = map(gathered_bytes, units)
    shards = {id(x): x for unit in units for slot in unit.slots.values() if (x := slot.sharded()) is not None}.values()
    held = sum(local_of(x).nbytes for x in shards)
    training = sum(local_of(x).nbytes for x in shards if x.requires_grad) * _COPIES_IN_TRAINING
    if isinstance(units[0].settings.offload, CPUOffloadPolicy) and device.type == "cuda":
        held = training = 0
    # Lazy logits hold one more copy of the output layer.
    needed = held + training + 2 * root + 2 * max(blocks, default=0)
    return usable_bytes(device, limit) - max(needed, _allocated(device))


def _allocated(device: torch.device) -> int:
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else 0


def usable_bytes(device: torch.device, limit: int | None) -> int:
    return limit or int(USABLE * capacity(device))
