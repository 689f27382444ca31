"""Keeps a view that needed communication in step with its base.

Such a view looks into a mirror: a copy of the base in another layout. A write through the view is copied back at once.
A write to the base only advances a clock, and the mirror catches up when it is next read. Reads happen at the same
point on every rank, whereas the moment at which a dead view is freed may differ.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

from shardmesh.dtensor.layout import Layout
from shardmesh.dtensor.redistribute import move

if TYPE_CHECKING:
    from shardmesh.dtensor.tensor import DTensor


class Clock:
    """Counts the writes to one tensor and to all its views."""

    writes = 0


def clock_of(tensor: DTensor) -> Clock:
    if tensor._clock is None:
        tensor._clock = Clock()
    return tensor._clock


class Mirror:
    """`local`, a copy of `base` under `layout`. The base may itself look into a mirror, the `parent`."""

    def __init__(self, base: DTensor, local: Tensor, layout: Layout) -> None:
        self.local, self.layout = local, layout
        self.base_local, self.base_layout, self.parent = base._local_tensor, base._layout, base._mirror
        self.clock = clock_of(base)
        self.seen = self.clock.writes

    def refresh(self) -> None:
        if self.seen != self.clock.writes:
            if self.parent is not None:
                self.parent.refresh()
            self.local.copy_(move(self.base_local, self.base_layout, self.layout, borrow=True))
            self.seen = self.clock.writes

    def write_back(self) -> None:
        self.base_local.copy_(move(self.local, self.layout, self.base_layout, borrow=True))
        self.seen = self.clock.writes
        if self.parent is not None:
            self.parent.write_back()


def written(tensor: DTensor) -> None:
    """Call after each write to a tensor's local part."""
    if tensor._clock is not None:
        tensor._clock.writes += 1
        if tensor._mirror is not None:
            tensor._mirror.write_back()
