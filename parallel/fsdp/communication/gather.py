"""Gathering a unit's parameters into the memory that the module computes with."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardmesh.collectives import Group
from shardmesh.collectives.torch_private import copy_each
from shardmesh.dtensor.tensor import wrap
from shardmesh.parallel import torch_private as private
from shardmesh.parallel.fsdp.communication.data_writes import watch, were_written
from shardmesh.parallel.fsdp.communication.entry import Entry, aligned_offsets

# Added to a freed parameter's version, so that autograd raises if it is about to read a saved view of it.
_FREED = 1 << 24


class Gatherer:
    """The gathered form of entries that share a dtype and a group: one buffer, filled by one all-gather launch.

    The gathered parameters are views of the buffer, made once. Autograd saves views of them, so freeing them means
    shrinking the buffer's storage to nothing, and they come back when it is grown and filled again. It starts freed.
    """

    is_stale = True  # Whether the shards may have changed since they were last read.
    riders: Sequence[Tensor] = ()  # Other buffers, which the next launch gathers in place.

    def __init__(self, entries: Sequence[Entry], device: torch.device) -> None:
        self.group, dtype = entries[0].group, entries[0].wire_dtype
        offsets = aligned_offsets((entry.piece * self.group.size for entry in entries), dtype)
        self.buffer = torch.empty(-(-offsets[-1] // self.group.size) * self.group.size, dtype=dtype, device=device)
        self.storage, self.nbytes = self.buffer.untyped_storage(), self.buffer.nbytes
        self.entries = entries
        self.part: tuple[Tensor, Group] | None = None

        self.unchanged: list[Entry] = []  # sent straight from the shard, to the first of `outs`
        self.copied: list[Entry] = []  # cast, padded, packed or offloaded: first copied to `copies`
        self.copies: list[Tensor] = []
        self.outs: list[Tensor] = []
        self.sends: list[Tensor] = []  # in place, for the rest of `outs`
        self.unpacked: list[tuple[list[Tensor], list[Tensor]]] = []  # rounds of copies: targets and sources
        self.scratch: Tensor | None = None

        packed = []
        for entry, offset in zip(entries, offsets, strict=False):
            end = offset + entry.piece * self.group.size
            entry.memory = self.buffer[offset:end]
            entry.gathered = self._make_parameter(entry)
            entry.gathered.grad_dtype = entry.gradient_dtype
            if entry.travels_alone():
                self._plan_alone(entry, entry.memory)
            elif entry.piece:
                packed.append((entry, entry.memory))
        if packed:
            self._plan_packed(packed)
        self.parameters = [entry.gathered for entry in entries]
        self.locals = [entry.local() for entry in entries]
        self.versions = private.versions(self.parameters)
        self.is_plain = all(entry.gathered_layout is None for entry in entries)
        # One that was made in inference mode has no version.
        self.shards = [self.buffer.new_empty(0) if e.sharded.is_inference() else e.sharded for e in entries]
        self.shard_versions = private.versions(self.shards)
        self.free()

    def _make_parameter(self, entry: Entry) -> Tensor:
        # `.data` has a version counter of its own, so that filling the buffer does not count as changing it.
        local, trains = entry.view(entry.memory).data, entry.sharded.requires_grad
        if entry.gathered_layout is None:
            parameter = nn.Parameter(local, trains)
        else:
            parameter = private.as_parameter(wrap(local, entry.gathered_layout), trains)
        entry.aliases = watch(parameter, entry)
        return parameter

    def _plan_alone(self, entry: Entry, out: Tensor) -> None:
        if entry.is_even and (entry.source().dtype, entry.source().device.type) == (out.dtype, out.device.type):
            self.outs.insert(len(self.unchanged), out)
            self.unchanged.append(entry)
        else:
            self.outs.append(out)
            self.sends.append(out.view(self.group.size, -1)[self.group.rank])
            self._plan_copy(entry, self.sends[-1])

    def _plan_copy(self, entry: Entry, send: Tensor) -> None:
        if 0 not in entry.local_shape:
            self.copied.append(entry)
            self.copies.append(entry.unflatten(send, entry.local_shape))

    def _plan_packed(self, packed: list[tuple[Entry, Tensor]]) -> None:
        """Each rank sends one row of a table, in which each entry has some columns."""
        ranks, pieces = self.group.size, [entry.piece for entry, _ in packed]
        turned = [entry.piece * ranks * (entry.dim != 0) for entry, _ in packed]
        self.scratch = self.buffer.new_empty(ranks * sum(pieces) + sum(turned))
        flat, *stops = self.scratch.split([ranks * sum(pieces), *turned])
        table = flat.view(ranks, -1)
        self.outs.append(flat)
        self.sends.append(table[self.group.rank])
        first, second = [], []
        for (entry, out), columns, stop in zip(packed, table.split(pieces, dim=1), stops, strict=True):
            self._plan_copy(entry, columns[self.group.rank])
            first.append(((stop if entry.dim else out).view(ranks, -1), columns))
            if entry.dim:
                second.append((entry.view(out), entry.unflatten(stop, entry.shape)))
        self.unpacked = [
            ([to for to, _ in pairs], [source for _, source in pairs]) for pairs in (first, second) if pairs
        ]
        self.scratch.untyped_storage().resize_(0)

    def allocate(self) -> None:
        """A gathered parameter counts as changed if its shard has, so autograd refuses a graph from before."""
        self.storage.resize_(self.nbytes)
        before, self.shard_versions = self.shard_versions, private.versions(self.shards)
        if before != self.shard_versions:
            for entry, old, new in zip(self.entries, before, self.shard_versions, strict=True):
                if old != new:
                    torch.autograd.graph.increment_version((entry.gathered, entry.local()))
        self._shift_versions(-_FREED)

    def free(self) -> None:
        self.storage.resize_(0)
        self._shift_versions(_FREED)

    def _shift_versions(self, by: int) -> None:
        private.set_versions(self.locals, shifted := private.versions(self.locals, by))
        self.versions = shifted if self.is_plain else private.versions(self.parameters)

    def write_back(self) -> None:
        """Carry what a forward did to its own weights, such as clipping them, over to the shards."""
        before, self.versions = self.versions, private.versions(self.parameters)
        for entry, old, new in zip(self.entries, before, self.versions, strict=True):
            through_data = entry.aliases and were_written(entry.aliases)
            if through_data or old != new or not private.shares_storage(entry.local(), self.buffer):
                entry.write_back()
            entry.pass_attributes(entry.gathered, entry.sharded)

    def keep_part(self, group: Group) -> None:
        """Before freeing, keep a share of the buffer, from which the smaller `group` can fill it again."""
        if self.group.size > 1:
            self.part = self.buffer.chunk(group.size)[group.rank].clone(), group

    def fill(self, custom: Any) -> None:
        """All-gather into the allocated buffer. Runs on the gather side stream."""
        if self.part is not None:
            part, group = self.part
            group.all_gather(self.buffer, part)
            return
        if self.scratch is not None:
            self.scratch.untyped_storage().resize_(self.scratch.nbytes)
        if self.copied:
            copy_each(self.copies, [entry.source() for entry in self.copied], True)
        sends = [entry.source().reshape(-1) for entry in self.unchanged] + self.sends
        sends += [rider.view(self.group.size, -1)[self.group.rank] for rider in self.riders]
        outs = [*self.outs, *self.riders]
        if self.group.size == 1:
            for out, send in zip(self.outs, sends[: len(self.unchanged)], strict=False):
                out.copy_(send)
        elif custom is not None:
            for out, send in zip(outs, sends, strict=True):
                call_custom(custom, out, send, self.group)
        elif sends:
            self.group.all_gather_many(outs, sends)
        for targets, sources in self.unpacked:
            copy_each(targets, sources)
        if self.scratch is not None:
            self.scratch.untyped_storage().resize_(0)


def call_custom(collective: Any, out: Tensor, send: Tensor, group: Group, **options: Any) -> None:
    """Run a user's collective, in the memory that it allocates."""
    theirs, sent = (collective.allocate(t.shape, dtype=t.dtype, device=t.device) for t in (out, send))
    work = collective(
        output_tensor=theirs, input_tensor=sent.copy_(send), group=group.process_group, async_op=False, **options
    )
    if work is not None:
        work.wait()
    out.copy_(theirs)
