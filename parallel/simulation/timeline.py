"""The books on one rank's memory: when each block was held, and what for."""

from __future__ import annotations

import collections
import itertools
import weakref
from dataclasses import dataclass
from typing import Any

from torch import UntypedStorage

from shardmesh.parallel.simulation import torch_private as private

KINDS = ("parameters", "gradients", "optimizer", "activations", "fsdp buffers", "temporary", "workspace", "other")
# CUDA's caching allocator hands out multiples of this.
_GRAIN = 512


@dataclass(eq=False, slots=True)
class Block:
    """One storage. Its `kind` and `on_host` may be learnt late, and then hold for its whole life."""

    kind: str
    on_host: bool = False
    has_values: bool = False
    nbytes: int = 0
    virtual: Any = None  # See `fusion`.


@dataclass(slots=True)
class Peak:
    nbytes: int
    moment: int


class MemoryTimeline:
    """Records each change of a block's size. A *moment* is the number of changes so far."""

    def __init__(self) -> None:
        self.phase = "setup"
        self.allocated = 0  # Now, on the device and on the host.
        self._blocks: dict[int, tuple[Block, weakref.ref[UntypedStorage]]] = {}
        # The block, its growth, and the phase towards whose peak the new total counts.
        self._changes: list[tuple[Block, int, str | None]] = []

    @property
    def now(self) -> int:
        return len(self._changes)

    def find(self, storage: UntypedStorage) -> Block | None:
        entry = self._blocks.get(private.storage_id(storage))
        return entry and entry[0]

    def follow(self, storage: UntypedStorage, block: Block, nbytes: int, may_peak: bool = True) -> Block:
        """Hold `block` for as long as `storage` lives."""
        key = private.storage_id(storage)
        self._blocks[key] = block, weakref.ref(storage, lambda _: self._forget(key))
        self.resize(block, nbytes, may_peak)
        return block

    def _forget(self, key: int) -> None:
        self.resize(block := self._blocks.pop(key)[0], 0)
        block.virtual = None

    def resize(self, block: Block, nbytes: int, may_peak: bool = True) -> None:
        nbytes = -(-nbytes // _GRAIN) * _GRAIN
        growth, block.nbytes = nbytes - block.nbytes, nbytes
        if growth:
            self.allocated += growth
            self._changes.append((block, growth, self.phase if may_peak and growth > 0 else None))

    def borrow(self, nbytes: int) -> None:
        """Memory that a kernel takes and gives back."""
        self.resize(block := Block("temporary"), nbytes)
        self.resize(block, 0)

    def close(self) -> None:
        """Stop following the storages that are still alive."""
        blocks, self._blocks = [block for block, _ in self._blocks.values()], {}
        for block in blocks:
            block.virtual = None

    def held(self, moment: int) -> dict[str, int]:
        """The device's bytes at a moment, by kind."""
        totals = dict.fromkeys(KINDS, 0)
        for block, growth, _ in itertools.islice(self._changes, moment):
            if not block.on_host:
                totals[block.kind] += growth
        return totals

    def peaks(self, on_host: bool = False) -> dict[str, Peak]:
        """The most that was held in each phase of a step."""
        total, peaks = 0, collections.defaultdict[str, Peak](lambda: Peak(0, 0))
        for moment, (block, growth, phase) in enumerate(self._changes, 1):
            total += growth if block.on_host == on_host else 0
            if phase not in (None, "setup") and total >= peaks[phase].nbytes:
                peaks[phase] = Peak(total, moment)
        return dict(peaks)

    def enter(self, phase: str) -> None:
        """Begin a phase. What is held now counts towards its peak, even if it allocates nothing."""
        self.phase = phase
        self._changes.append((Block("other"), 0, phase))
