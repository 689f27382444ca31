"""Averaging a unit's gradients over the ranks, and handing each rank its shard of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardmesh.dtensor import DeviceMesh, DTensor, Partial, Replicate
from shardmesh.dtensor.layout import Layout
from shardmesh.dtensor.redistribute import move
from shardmesh.dtensor.tensor import wrap
from shardmesh.parallel.fsdp import private, streams
from shardmesh.parallel.fsdp.entry import Entry, aligned_offsets
from shardmesh.parallel.fsdp.gather import call_custom
from shardmesh.parallel.fsdp.policies import Settings

# Gradients that must be cast or padded go through at most this much scratch space a launch, unless one is larger.
STAGING_BYTES = 256 << 20

_UNUSED_IN_GRAPH = (
    "a CUDA graph cannot replay parameters that are used only in some steps: "
    "the last eager step gave gradients to other parameters of {} than this one"
)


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
            elif have.placements == want.placements:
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


def _summed_axes(have: Layout, want: Layout) -> tuple[int, ...]:
    """The axes to sum over, if that is all it takes to get from one layout to the other."""
    pairs = list(zip(have.placements, want.placements, strict=True))
    axes = tuple(axis for axis, (got, wanted) in enumerate(pairs) if got != wanted)
    return axes if all(pairs[axis] == (Partial(), Replicate()) for axis in axes) else ()


def _sum_in_one_bucket(
    gradients: list[Any], indices: list[int], mesh: DeviceMesh, axes: tuple[int, ...], dtype: torch.dtype
) -> None:
    parts = [gradients[index] for index in indices]
    bucket = torch.cat([part.reshape(-1) for part in parts]).to(dtype)
    for axis in axes:
        mesh.group(axis).all_reduce(bucket)
    for index, part, total in zip(indices, parts, bucket.split([part.numel() for part in parts]), strict=True):
        gradients[index] = total.view(part.shape)


class Reducer:
    """Reduces the gradients of entries that share their dtypes and groups, into one flat tensor of shards.

    That tensor has each large entry's piece, then the packed pieces, then a flag for each entry, which is not zero
    if any rank had a gradient for it. Only a rank that had none needs to read it.
    """

    def __init__(self, entries: Sequence[Entry], device: torch.device) -> None:
        large = [entry for entry in entries if entry.travels_alone()]
        self.entries = large + [entry for entry in entries if not entry.travels_alone()]
        self.device, self.large = device, len(large)
        self.group, self.replicas, self.dtype = entries[0].group, entries[0].replicas, entries[0].reduce_dtype
        self.offsets = aligned_offsets((entry.piece for entry in large), self.dtype)
        for entry in self.entries[self.large :]:
            self.offsets.append(self.offsets[-1] + entry.piece)
        self.size = self.offsets[-1] + len(entries)
        self.views = [self._shard_view(*at) for at in zip(self.entries, self.offsets, strict=False)]
        self.launches = self._plan_launches()
        # The reduce-scatters so far, while `set_requires_all_reduce(False)` postpones the sum over replicas.
        self.partial: Tensor | None = None
        self._had: tuple[bool, ...] = ()
        self._flags: Tensor | None = None
        self._last_used: tuple[tuple[bool, ...], list[bool]] | None = None

    @staticmethod
    def _shard_view(entry: Entry, offset: int) -> tuple[tuple[int, ...], tuple[int, ...], int]:
        model = entry.unflatten(torch.empty(entry.piece, device="meta"), entry.local_shape)
        return entry.local_shape, model.stride(), offset

    def _plan_launches(self) -> list[list[int]]:
        """The large entries of each launch. The packed ones go with the last."""
        launches: list[list[int]] = [[]]
        staged = 0
        for index, entry in enumerate(self.entries[: self.large]):
            if entry.dtype != self.dtype or not entry.is_even:
                needs = entry.piece * self.group.size * self.dtype.itemsize
                if staged and staged + needs > STAGING_BYTES:
                    launches.append([])
                    staged = 0
                staged += needs
            launches[-1].append(index)
        return launches

    def start(self, gradients: list[Tensor | None], settings: Settings, label: str) -> Reduction:
        """Queue a reduce-scatter, and for hybrid sharding an all-reduce, on the reduce lane."""
        allocate = torch.empty if settings.all_reduce_hook is None else torch.zeros
        shards = allocate(self.size, dtype=self.dtype, device=self.device)
        had = tuple([gradient is not None for gradient in gradients])
        if had != self._had:
            if self._flags is not None and streams.is_capturing(self.device):
                raise RuntimeError(_UNUSED_IN_GRAPH.format(label))
            self._had, self._flags = had, torch.tensor([had], dtype=self.dtype, device=self.device)
            self._flags = self._flags.expand(self.group.size, -1).contiguous()
        reduction = Reduction(self, shards, had, settings.zeros_for_unused, [gradients, self.partial, self._flags])
        lane = streams.lane("reduce", self.device)
        reduction.event = lane.run(f"FSDP::reduce_scatter ({label})", self._run, reduction, gradients, settings)
        return reduction

    def _run(self, reduction: Reduction, gradients: list[Tensor | None], settings: Settings) -> None:
        shards, factor = reduction.shards, settings.divide_factor
        # Averaging scales before it adds, which keeps float16 in range.
        sums = settings.only_sums or (factor is not None and self.dtype != torch.float16)
        op = "sum" if sums else "avg"
        for launch in self.launches:
            outs = [shards[self.offsets[i] : self.offsets[i] + self.entries[i].piece] for i in launch]
            sends = [self._send_alone(self.entries[i], gradients[i]) for i in launch]
            if launch is self.launches[-1]:
                outs.append(shards[self.offsets[self.large] :])
                sends.append(self._pack(gradients))
            self._reduce_scatter(outs, sends, op, settings)
            del sends
        if self.partial is not None:
            shards += self.partial
            self.partial = None
        if self.replicas is not None and not settings.all_reduce:
            self.partial, reduction.is_final = shards, False
            return
        if self.replicas is not None:
            self.replicas.all_reduce(shards, op)
        ranks = self.group.size * (self.replicas.size if self.replicas else 1)
        if (divisor := (factor or ranks) / (1 if sums else ranks)) != 1:
            shards[: self.offsets[-1]].div_(divisor)
        if settings.all_reduce_hook is not None:
            _run_hook(shards[: self.offsets[-1]], settings)
        first = self.entries[0]
        if first.device.type != self.device.type:
            host = torch.empty(self.size, dtype=self.dtype, device="cpu", pin_memory=first.sharding.is_pinned)
            reduction.held.append(shards)
            reduction.shards = host.copy_(shards, non_blocking=True)

    def _reduce_scatter(self, outs: list[Tensor], sends: list[Tensor], op: str, settings: Settings) -> None:
        group = self.group.channel("reduce_scatter") if settings.separate_group else self.group
        if group.size == 1:
            private.foreach_copy(outs, sends)
        elif settings.custom_reduce_scatter is None:
            group.reduce_scatter_many(outs, sends, op)
        else:
            torch_op = dist.ReduceOp.SUM if op == "sum" else dist.ReduceOp.AVG
            for out, send in zip(outs, sends, strict=True):
                call_custom(settings.custom_reduce_scatter, out, send, group, op=torch_op)

    def _send_alone(self, entry: Entry, gradient: Tensor | None) -> Tensor:
        size = entry.piece * self.group.size
        if gradient is None:
            return torch.zeros(size, dtype=self.dtype, device=self.device)
        if entry.is_even:
            return gradient.to(self.dtype).reshape(-1)
        send = torch.empty(size, dtype=self.dtype, device=self.device)
        entry.unflatten(send, entry.shape).copy_(gradient)
        send[gradient.numel() :].zero_()
        return send

    def _pack(self, gradients: list[Tensor | None]) -> Tensor:
        """A table with a row for each rank: its pieces of the small gradients, and our flags."""
        ranks, columns = self.group.size, []
        for entry, gradient in zip(self.entries[self.large :], gradients[self.large :], strict=True):
            if gradient is None or not entry.piece:
                columns.append(torch.zeros(ranks, entry.piece, dtype=self.dtype, device=self.device))
                continue
            if entry.dim:
                gradient = gradient.movedim(entry.dim, 0)
            if not entry.is_even:
                gradient = torch.cat([gradient, gradient.new_zeros(entry.chunk * ranks - entry.rows, *entry.row_shape)])
            columns.append(gradient.reshape(ranks, entry.piece))
        assert self._flags is not None
        table = torch.empty(ranks, self.size - self.offsets[self.large], dtype=self.dtype, device=self.device)
        return torch.cat([*columns, self._flags], dim=1, out=table).view(-1)

    def used_anywhere(self, shards: Tensor, had: tuple[bool, ...]) -> Sequence[bool]:
        """Which entries got a gradient on any rank. Waits for the device only if one got none here."""
        if all(had):
            return had
        if not streams.is_capturing(self.device):
            self._last_used = had, shards[self.offsets[-1] :].ne(0).tolist()
        elif self._last_used is None or self._last_used[0] != had:
            raise RuntimeError(_UNUSED_IN_GRAPH.format("a sharded module"))
        return self._last_used[1]


def _run_hook(shards: Tensor, settings: Settings) -> None:
    assert settings.all_reduce_hook is not None
    if (stream := settings.all_reduce_hook_stream) is None:
        settings.all_reduce_hook(shards)
        return
    lane = torch.cuda.current_stream()
    stream.wait_stream(lane)
    with torch.cuda.stream(stream):
        settings.all_reduce_hook(shards)
    lane.wait_stream(stream)


@dataclass
class Reduction:
    """A reduction under way. `held` keeps alive what the lane still reads (see `streams`)."""

    reducer: Reducer
    shards: Tensor
    had: tuple[bool, ...]
    zeros_for_unused: bool
    held: list[object]
    is_final: bool = True
    event: torch.cuda.Event | None = None

    def wait(self) -> None:
        if self.event is not None:
            self.event.wait()
            if self.shards.is_cpu:
                self.event.synchronize()
        self.held.clear()

    def deliver(self) -> None:
        """Add the shards to the parameters' gradients. Being on the compute stream, it races with no other writer."""
        self.wait()
        if not self.is_final:
            return
        reducer = self.reducer
        used = [True] * len(self.had) if self.zeros_for_unused else reducer.used_anywhere(self.shards, self.had)
        shards = self.shards.to(reducer.entries[0].layout.dtype)
        sums, addends, delivered = [], [], []
        for entry, view, is_used in zip(reducer.entries, reducer.views, used, strict=True):
            if not is_used:
                continue
            parameter, local = entry.sharded, shards.as_strided(*view)
            if entry.dim or not parameter._local_tensor.is_contiguous():
                local = torch.empty_like(parameter._local_tensor).copy_(local)
            gradient = wrap(local, entry.layout)
            for hook in private.gradient_hooks(parameter):
                changed = hook(gradient)
                gradient = gradient if changed is None else changed  # type: ignore[assignment]
            if (old := parameter.grad) is None:
                parameter.grad = gradient
            elif old._layout is gradient._layout:
                sums.append(old._local_tensor)
                addends.append(gradient._local_tensor)
            else:
                parameter.grad = gradient + old
            delivered.append(parameter)
        if sums:
            private.foreach_add(sums, addends)
        for parameter in delivered:
            for after in private.accumulation_hooks(parameter):
                after(parameter)
