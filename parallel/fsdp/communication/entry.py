"""One parameter as a unit sends it."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from shardmesh.collectives import Group
from shardmesh.dtensor.parameters.inheritance import attributes_of
from shardmesh.dtensor.tensor import FIELDS, wrap
from shardmesh.parallel import torch_private as private
from shardmesh.parallel.fsdp.communication.accumulation import Unsynced
from shardmesh.parallel.fsdp.policies import MixedPrecisionPolicy
from shardmesh.parallel.fsdp.slots import Slot

# From this size a parameter gets an operation of its own within its unit's launch, instead of being packed.
LARGE_BYTES = 1 << 20
# Compiled kernels assume aligned inputs, and libraries are faster on them.
ALIGNMENT_BYTES = 256
_NO_ATTRIBUTES = FIELDS | {"_is_param"}


class Entry:
    """A parameter's geometry and dtypes, fixed until its slots hold something else.

    On the wire the split dim comes first and is padded to a multiple of the group's size, so that every rank sends
    `piece` elements. For the usual split of dim 0, the gathered pieces are then the parameter itself.
    """

    def __init__(self, name: str, slots: list[Slot], precision: MixedPrecisionPolicy, is_exact: bool) -> None:
        self.name, self.slots = name, slots
        self.sharded, self.sharding = slots[0].sharded(), slots[0].sharding
        self.layout = self.sharded._layout
        self.device = self.sharded._local_tensor.device
        # The `Gatherer` sets these: the parameter that the module computes with, and its padded, flat memory.
        self.gathered: Any = None
        self.memory: Any = None
        self.aliases: list[Tensor] = []  # see `data_writes`
        # Gradients of backward passes without sync, where they are kept in a wider dtype than `gathered.grad`.
        self.accumulated: Tensor | None = None
        # While the unit holds gradients back, the mark on the `grad` that they belong to.
        self.unsynced: Unsynced | None = None
        self._shared_attributes: dict[str, Any] = {}

        floating = self.layout.dtype.is_floating_point
        self.dtype: torch.dtype = (floating and precision.param_dtype) or self.layout.dtype
        self.reduce_dtype: torch.dtype = (floating and precision.reduce_dtype) or self.dtype
        self.gradient_dtype = self.reduce_dtype if all(slot.has_wide_gradient for slot in slots) else self.dtype
        self.encoding = None if is_exact or len(slots) > 1 else slots[0].encoding
        self.wire_dtype = self.dtype if self.encoding is None else torch.uint8
        self.encoded: Any = None  # The `EncodedGatherer` sets it: the shard's bytes.

        mesh, inner = self.sharding.mesh, self.sharding.gathered
        self.gathered_layout = inner and inner.of(inner.mesh, inner.placements, inner.shape, self.dtype)
        self.shape = tuple(inner.local_shape if inner else self.layout.shape)
        self.dim = self.sharding.dim or 0
        self.group: Group = mesh.group(-1)
        self.replicas: Group | None = mesh.group(0) if mesh.ndim == 2 else None
        if self.sharding.dim is None:
            # An all-reduce, unlike a reduce-scatter of copies, leaves every rank the same bits.
            self.group, self.replicas = self.group.subgroup((mesh.get_rank(),)), mesh.group()
        self.rows = self.shape[self.dim] if self.shape else 1
        self.row_shape = self.shape[: self.dim] + self.shape[self.dim + 1 :]
        self.chunk = -(-self.rows // self.group.size)
        self.piece = self.chunk * math.prod(self.row_shape)
        self.is_even = self.chunk * self.group.size == self.rows
        self.local_shape = tuple(self.layout.local_shape)

    def is_current(self) -> bool:
        """Whether the slots still hold the parameter that this describes."""
        sharded = self.sharded
        for slot in self.slots:
            if slot.sharded() is not sharded:
                return False
        return sharded._layout is self.layout and sharded._local_tensor.device == self.device

    def travels_alone(self) -> bool:
        """Whether it is sent unpacked. Only NCCL joins several operations in one launch; `dry` stands for it."""
        if self.dim != 0 or self.piece * self.group.size * self.wire_dtype.itemsize < LARGE_BYTES:
            return False
        return self.group.backend_name(self.sharding.mesh.device_type) in ("nccl", "dry")

    def local(self) -> Tensor:
        """The gathered parameter as a plain tensor."""
        local = self.gathered if self.gathered_layout is None else self.gathered._local_tensor
        return local if self.encoding is None else local.cast

    def source(self) -> Tensor:
        """What this rank sends, before any cast."""
        return self.sharded._local_tensor if self.encoding is None else self.encoded

    def pass_attributes(self, source: Tensor, target: Tensor) -> None:
        """Give the gathered parameter the attributes that were set on the shard, or the reverse."""
        if self._shared_attributes or not _NO_ATTRIBUTES.issuperset(source.__dict__):
            before, self._shared_attributes = self._shared_attributes, attributes_of(source)
            for name in before.keys() - self._shared_attributes.keys():
                vars(target).pop(name, None)
            vars(target).update(self._shared_attributes)

    def own_part(self) -> Tensor:
        return self.sharding.own_part(self.local().detach())

    @torch.no_grad()
    def keep_edits(self, before: Tensor) -> None:
        """Give the shard each element of `own_part` that is no longer as `before`. All ranks made the same edits."""
        shard, now = self.sharded._local_tensor, self.own_part()
        self.aliases.clear()
        shard.copy_(torch.where((now == before).to(shard.device), shard, now.to(shard.device, shard.dtype)))

    @torch.no_grad()
    def write_back(self) -> None:
        """Give the shards each element that any rank changed in the gathered parameter. It takes an all-to-all."""
        mine = self.view(self.memory)
        if not private.shares_storage(self.local(), self.memory):
            # The module gave it other memory, by `.data = ...` or as cuDNN's recurrent layers do.
            mine.copy_(self.local())
            self.gathered.data = mine if self.gathered_layout is None else wrap(mine, self.gathered_layout)
        sent = self.memory.new_zeros(self.group.size, self.piece)
        self.unflatten(sent.view(-1), self.shape).copy_(mine)
        self.group.all_to_all(pieces := torch.empty_like(sent), sent)
        if self.replicas is not None:
            sent, pieces = pieces, pieces.new_empty(self.replicas.size * len(pieces), self.piece)
            self.replicas.all_gather(pieces, sent)
        shard = self.sharded._local_tensor
        unchanged = shard.to(self.dtype, copy=True)
        for piece in pieces.to(shard.device):
            theirs = self.unflatten(piece, self.local_shape)
            shard.copy_(torch.where(theirs == unchanged, shard, theirs))

    def view(self, memory: Tensor) -> Tensor:
        """The start of a flat tensor, as the contiguous gathered parameter."""
        return memory[: math.prod(self.shape)].view(self.shape)

    def unflatten(self, wire: Tensor, shape: tuple[int, ...]) -> Tensor:
        """The start of a flat tensor in wire order, viewed as this parameter or a shard of it."""
        used = wire[: math.prod(shape)]
        if self.dim == 0:
            return used.view(shape)
        return used.view(shape[self.dim], *self.row_shape).movedim(0, self.dim)


def aligned_offsets(sizes: Iterable[int], dtype: torch.dtype) -> list[int]:
    """Where consecutive aligned runs of these sizes start, and last where another would."""
    step, offsets = ALIGNMENT_BYTES // dtype.itemsize, [0]
    for size in sizes:
        offsets.append(offsets[-1] + -(-size // step) * step)
    return offsets
