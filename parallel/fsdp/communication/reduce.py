"""Averaging a unit's gradients over the ranks, and handing each rank its shard of them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardmesh.collectives.streams import SideStream, wait_for
from shardmesh.collectives.torch_private import copy_each
from shardmesh.dtensor import DeviceMesh
from shardmesh.dtensor.autograd.plain_operands import has_values
from shardmesh.dtensor.tensor import wrap
from shardmesh.parallel.fsdp.communication import streams
from shardmesh.parallel.fsdp.communication.accumulation import deliver
from shardmesh.parallel.fsdp.communication.entry import Entry, aligned_offsets
from shardmesh.parallel.fsdp.communication.gather import call_custom
from shardmesh.parallel.fsdp.policies import CPUOffloadPolicy, Settings

# Gradients that must be cast or padded go through this much scratch space a launch. A larger one is cast on the compute
# stream: on the side stream, each of its many kernels would wait for a matmul to end, and hold up the wire.
STAGING_BYTES = 256 << 20


class Launch:
    """One reduce-scatter launch for some large entries: what it sends, and the copies that come first."""

    def __init__(self) -> None:
        self.indices: list[int] = []
        self.staged = 0  # elements
        self.sends: dict[int, Tensor] = {}  # by index, for those that are cast or padded: views of the staging buffer
        self.copies: dict[int, Tensor] = {}  # the same, without padding and in the gradient's shape
        self.padding: list[Tensor] = []

    def stage(self, index: int, entry: Entry, send: Tensor) -> None:
        self.sends[index], self.copies[index] = send, entry.view(send)
        if not entry.is_even:
            self.padding.append(send[self.copies[index].numel() :])

    def fill(self, gradients: list[Tensor | None]) -> None:
        targets, sources, zeros = [], [], list(self.padding)
        for index, target in self.copies.items():
            if (gradient := gradients[index]) is None:
                zeros.append(target)
            else:
                targets.append(target)
                sources.append(gradient)
        if targets:
            # For bfloat16 to float32 this runs at memory speed, which `Tensor.copy_` does not.
            copy_each(targets, sources)
        for target in zeros:
            target.zero_()


class Reducer:
    """Reduces the gradients of entries that share their dtypes and groups, into one flat tensor of shards.

    That tensor has each large entry's piece, then the packed pieces, then a flag for each entry, which is not zero
    if any rank had a gradient for it. Only a rank that had none needs to read it.
    """

    def __init__(self, entries: Sequence[Entry], mesh: DeviceMesh) -> None:
        large = [entry for entry in entries if entry.travels_alone()]
        self.entries = large + [entry for entry in entries if not entry.travels_alone()]
        self.device, self.large, self.shares = mesh.device, len(large), mesh.size()
        self.group, self.replicas, self.dtype = entries[0].group, entries[0].replicas, entries[0].reduce_dtype
        self.offsets = aligned_offsets((entry.piece for entry in large), self.dtype)
        for entry in self.entries[self.large :]:
            self.offsets.append(self.offsets[-1] + entry.piece)
        self.size = self.offsets[-1] + len(entries)
        self.views = [self._shard_view(*at) for at in zip(self.entries, self.offsets, strict=False)]
        # Each large piece and the gap after it, then the rest.
        ends = zip(large, self.offsets, self.offsets[1:], strict=False)
        self.cuts = [size for entry, start, end in ends for size in (entry.piece, end - start - entry.piece)]
        self.cuts.append(self.size - self.offsets[self.large])
        self._plan_launches()
        # The reduce-scatters so far, while `set_requires_all_reduce(False)` postpones the sum over replicas.
        self.partial: Tensor | None = None
        # Which entries had a gradient last time, here and on any rank. A CUDA graph repeats that.
        self._had: tuple[bool, ...] = ()
        self._used: list[bool] = []

    @staticmethod
    def _shard_view(entry: Entry, offset: int) -> tuple[tuple[int, ...], tuple[int, ...], int]:
        model = entry.unflatten(torch.empty(entry.piece, device="meta"), entry.local_shape)
        return entry.local_shape, model.stride(), offset

    def _plan_launches(self) -> None:
        """Group the large entries into launches. The packed ones go with the last."""
        self.launches, places = [Launch()], []
        self.cast_early: list[int] = []
        for index, entry in enumerate(self.entries[: self.large]):
            size, launch = entry.piece * self.group.size, self.launches[-1]
            if self.group.size == 1:  # Its one copy casts it too.
                pass
            elif entry.is_even and size * self.dtype.itemsize > STAGING_BYTES:
                self.cast_early.append(index)
            elif entry.gradient_dtype != self.dtype or not entry.is_even:
                if launch.staged and (launch.staged + size) * self.dtype.itemsize > STAGING_BYTES:
                    self.launches.append(launch := Launch())
                places.append((launch, index, slice(launch.staged, launch.staged + size)))
                launch.staged += aligned_offsets([size], self.dtype)[-1]
            launch.indices.append(index)
        # Like a gathered buffer, it has memory only while it is in use.
        self.staging = torch.empty(max(each.staged for each in self.launches), dtype=self.dtype, device=self.device)
        for launch, index, place in places:
            launch.stage(index, self.entries[index], self.staging[place])
        self.staging.untyped_storage().resize_(0)

    def start(self, gradients: list[Tensor | None], settings: Settings, label: str, module: nn.Module) -> Reduction:
        """Queue a reduce-scatter, and for hybrid sharding an all-reduce, each on its side stream."""
        allocate = torch.empty if settings.all_reduce_hook is None else torch.zeros
        shards = allocate(self.size, dtype=self.dtype, device=self.device)
        had = tuple([gradient is not None for gradient in gradients])
        if had != self._had and streams.is_capturing(self.device):
            raise RuntimeError(
                "a CUDA graph cannot replay parameters that are used only in some steps: "
                f"the last eager backward gave gradients to other parameters of {label} than this one"
            )
        self._had = had
        for index in self.cast_early:
            if (gradient := gradients[index]) is not None and gradient.dtype != self.dtype:
                gradients[index] = wide = gradient.new_empty(gradient.shape, dtype=self.dtype)
                copy_each([wide], [gradient])
        reduction = Reduction(self, shards, had, settings.zeros_for_unused, [gradients, self.partial])
        stream, name = streams.side_stream("reduce", self.device), f"FSDP::reduce_scatter ({label})"
        reduction.sent = streams.queue(stream, name, module, self._run, reduction, gradients, settings)
        return reduction

    def _run(self, reduction: Reduction, gradients: list[Tensor | None], settings: Settings) -> None:
        shards, factor = reduction.shards, settings.divide_factor
        # Averaging scales before it adds, which keeps float16 in range.
        sums = settings.only_sums or (factor is not None and self.dtype != torch.float16)
        op = "sum" if sums else "avg"
        self._scatter(shards, gradients, op, settings)
        if self.partial is not None:
            shards += self.partial
            self.partial = None
        if self.replicas is None:
            self._finish(reduction, op, settings)
        elif settings.all_reduce:
            # Between nodes it is slow, and the next unit's reduce-scatter need not wait for it.
            stream = streams.side_stream("all_reduce", self.device)
            reduction.summed = stream.queue(self._finish, reduction, op, settings)
        else:
            self.partial, reduction.is_final = shards, False

    def _finish(self, reduction: Reduction, op: str, settings: Settings) -> None:
        shards = reduction.shards
        if self.replicas is not None:
            self.replicas.all_reduce(shards, op)
        ranks = self.group.size * (self.replicas.size if self.replicas else 1)
        # Experts are reduced over fewer ranks than their unit has, and come scaled for the mean over those.
        wanted = settings.divide_factor * ranks / self.shares if settings.divide_factor else ranks
        if (divisor := wanted / (1 if op == "sum" else ranks)) != 1:
            shards[: self.offsets[-1]].div_(divisor)
        if settings.all_reduce_hook is not None:
            SideStream(settings.all_reduce_hook_stream).run(settings.all_reduce_hook, shards[: self.offsets[-1]])
        first = self.entries[0]
        if isinstance(first.sharding.offload, CPUOffloadPolicy):
            shard, pinned = first.sharded._local_tensor, first.sharding.is_pinned
            host = shard.new_empty(self.size, dtype=self.dtype, pin_memory=pinned)
            reduction.on_device = shards
            reduction.shards = host.copy_(shards, non_blocking=True)

    def _reduce_scatter(self, outs: list[Tensor], sends: list[Tensor], op: str, settings: Settings) -> None:
        group = self.group.channel("reduce_scatter") if settings.separate_group else self.group
        if group.size == 1:
            for out, send in zip(outs, sends, strict=True):  # A list of several dtypes would take the slow path.
                copy_each([out], [send])
        elif settings.custom_reduce_scatter is None:
            group.reduce_scatter_many(outs, sends, op)
        else:
            torch_op = dist.ReduceOp.SUM if op == "sum" else dist.ReduceOp.AVG
            for out, send in zip(outs, sends, strict=True):
                call_custom(settings.custom_reduce_scatter, out, send, group, op=torch_op)

    def _scatter(self, shards: Tensor, gradients: list[Tensor | None], op: str, settings: Settings) -> None:
        if not self.large:
            self._reduce_scatter([shards], [self._pack(gradients)], op, settings)
            return
        pieces = shards.split_with_sizes(self.cuts)[::2]
        self.staging.untyped_storage().resize_(self.staging.nbytes)
        for launch in self.launches:
            launch.fill(gradients)
            outs = [pieces[i] for i in launch.indices]
            sends = [launch.sends[i] if i in launch.sends else self._as_sent(i, gradients[i]) for i in launch.indices]
            if launch is self.launches[-1]:
                outs.append(pieces[-1])
                sends.append(self._pack(gradients))
            self._reduce_scatter(outs, sends, op, settings)
        self.staging.untyped_storage().resize_(0)

    def _as_sent(self, index: int, gradient: Tensor | None) -> Tensor:
        if gradient is None:
            return torch.zeros(self.entries[index].piece * self.group.size, dtype=self.dtype, device=self.device)
        return gradient.reshape(-1)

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
        table = torch.empty(ranks, self.size - self.offsets[self.large], dtype=self.dtype, device=self.device)
        return torch.cat([*columns, self._flags()], dim=1, out=table).view(-1)

    def _flags(self) -> Tensor:
        flags, at = torch.ones(self.group.size, len(self._had), dtype=self.dtype, device=self.device), 0
        for had, run in () if all(self._had) else itertools.groupby(self._had):
            start, at = at, at + len(list(run))
            if not had:
                flags[:, start:at].zero_()
        return flags

    def forget(self, entry: Entry) -> None:
        """Take an entry's gradient, and its flag, out of the reduce-scatters so far."""
        if self.partial is not None and entry in self.entries:
            index = self.entries.index(entry)
            self.partial[self.offsets[index] : self.offsets[index + 1]].zero_()
            self.partial[self.offsets[-1] + index].zero_()

    def used_anywhere(self, shards: Tensor, had: tuple[bool, ...]) -> Sequence[bool]:
        """Which entries got a gradient on any rank. Waits for the device only if one got none here."""
        if all(had):
            return had
        if not streams.is_capturing(self.device):
            self._used = shards[self.offsets[-1] :].ne(0).tolist() if has_values(shards) else list(had)
        return self._used


@dataclass
class Reduction:
    """A reduction under way. `held` keeps alive what the side stream still reads (see `streams`)."""

    reducer: Reducer
    shards: Tensor
    had: tuple[bool, ...]
    zeros_for_unused: bool
    held: list[object]
    is_final: bool = True
    sent: torch.cuda.Event | None = None  # The end of the reduce-scatter.
    summed: torch.cuda.Event | None = None  # The end of the all-reduce between replicas, if there is one.
    on_device: Tensor | None = None  # Held while `shards` are copied to the host.

    def release(self) -> None:
        """Free the whole gradients."""
        if self.sent is not None:
            wait_for(self.sent)
        self.held.clear()

    def wait(self) -> None:
        self.release()
        if (last := self.summed or self.sent) is not None:
            wait_for(last)
            if self.on_device is not None:
                last.synchronize()
        self.on_device = None

    def deliver(self, is_late: bool = False) -> None:
        """Add the shards to the parameters' gradients. Being on the compute stream, it races with no other writer."""
        self.wait()
        if not self.is_final:
            return
        reducer = self.reducer
        used = [True] * len(self.had) if self.zeros_for_unused else reducer.used_anywhere(self.shards, self.had)
        shards = self.shards.to(dtype=reducer.entries[0].layout.dtype)
        gradients = []
        for entry, view, is_used in zip(reducer.entries, reducer.views, used, strict=True):
            if is_used:
                parameter, local = entry.sharded, shards.as_strided(*view)
                if entry.dim or not parameter._local_tensor.is_contiguous():
                    local = torch.empty_like(parameter._local_tensor).copy_(local)
                gradients.append((parameter, wrap(local, entry.layout)))
        deliver(gradients, is_late)
