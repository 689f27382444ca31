"""Gathering weights at one byte an entry, with scales."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardmesh.dtensor.tensor import wrap
from shardmesh.parallel import torch_private as private
from shardmesh.parallel.fsdp.communication.entry import Entry
from shardmesh.parallel.fsdp.communication.gather import Gatherer


class EncodedGatherer(Gatherer):
    """Keeps each shard's bytes and all the scales, so that a step's later gathers send only those bytes."""

    def __init__(self, entries: Sequence[Entry], device: torch.device) -> None:
        encoding: Any = entries[0].encoding
        self.encoding = encoding
        self.scales = [encoding.new_scale(entry.chunk * entry.group.size, device) for entry in entries]
        for entry in entries:
            entry.encoded = torch.empty(entry.local_shape, dtype=torch.uint8, device=device)
        super().__init__(entries, device)

    def _make_parameter(self, entry: Entry) -> Tensor:
        scale = self.scales[self.entries.index(entry)].data  # Writing it again is no change that autograd should see.
        local = self.encoding.parameter(entry.view(entry.memory).data, scale, entry.dtype)
        whole = local if entry.gathered_layout is None else wrap(local, entry.gathered_layout)
        return private.as_parameter(whole, entry.sharded.requires_grad)

    def fill(self, custom: Any) -> None:
        self.riders = []
        if self.is_stale:
            shards = [e.sharded._local_tensor.detach().to(self.buffer.device, non_blocking=True) for e in self.entries]
            scales = self.encoding.encode(shards, [entry.encoded for entry in self.entries], self.scales, self.group)
            self.riders = [scale.view(-1).view(torch.uint8) for scale in scales]
            self.is_stale = False
        super().fill(custom)

    def write_back(self) -> None:
        """These weights refuse writes."""
        for entry in self.entries:
            entry.pass_attributes(entry.gathered, entry.sharded)
