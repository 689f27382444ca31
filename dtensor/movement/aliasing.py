"""Keeps a view that needed communication in step with its base.

Such a view looks into a mirror: a copy of the base in another layout. A write through the view is copied back at once.
A write to the base only advances a counter, and the mirror catches up when it is next read. Reads happen at the same
point on every rank, whereas the moment at which a dead view is freed may differ.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

from shardmesh.dtensor.layout import Layout
from shardmesh.dtensor.movement.redistribute import move
from shardmesh.dtensor.torch_private import version_of

if TYPE_CHECKING:
    from shardmesh.dtensor.tensor import DTensor


class WriteCounter:
    """Counts the writes to one tensor and to all its views."""

    # It runs from when the first mirror is made.
    is_running = False
    writes = 0
    # Autograd's count of the same writes, as far as dispatch has seen them. Compiled code adds to that one alone.
    version = 0

    def start(self, tensor: DTensor) -> None:
        if not self.is_running:
            self.is_running, self.version = True, version_of(tensor)

    def notice(self, tensor: DTensor) -> None:
        """Count what compiled code wrote."""
        if (version := version_of(tensor)) > self.version:
            self.writes, self.version = self.writes + 1, version


def write_counter_of(tensor: DTensor) -> WriteCounter:
    if tensor._write_counter is None:
        tensor._write_counter = WriteCounter()
    return tensor._write_counter


def write_count(tensor: DTensor) -> tuple[WriteCounter, int, int]:
    """Equal from one call to the next unless the tensor was written to between them, through `.data` too."""
    counter = write_counter_of(tensor)
    counter.start(tensor)
    return counter, counter.writes, version_of(tensor)


class Mirror:
    """`local`, a copy of `base` under `layout`. The base may itself look into a mirror, the `parent`."""

    def __init__(self, base: DTensor, local: Tensor, layout: Layout) -> None:
        self.local, self.layout = local, layout
        self.base_local, self.base_layout, self.parent = base._local_tensor, base._layout, base._mirror
        self.counter = write_counter_of(base)
        self.counter.start(base)
        self.seen = self.counter.writes

    def refresh(self) -> None:
        if self.seen != self.counter.writes:
            if self.parent is not None:
                self.parent.refresh()
            self.local.copy_(move(self.base_local, self.base_layout, self.layout, borrow=True))
            self.seen = self.counter.writes

    def write_back(self) -> None:
        self.base_local.copy_(move(self.local, self.layout, self.base_layout, borrow=True))
        self.seen = self.counter.writes
        if self.parent is not None:
            self.parent.write_back()


class DetachedMirror(Mirror):
    """In place of the mirror of a view that has crossed the edge of compiled code, where its base is out of reach."""

    def __init__(self) -> None:
        pass

    def refresh(self) -> None:
        pass

    def write_back(self) -> None:
        raise RuntimeError(
            "this view of a DTensor needed communication, and was made on the other side of torch.compile, so a "
            "write to it cannot reach its base; make the view where you write it, or write to a clone"
        )


def sever(tensor: DTensor) -> None:
    tensor._mirror = DetachedMirror()
    write_counter_of(tensor).start(tensor)


def written(tensor: DTensor) -> None:
    """Call after each write to a tensor's local part."""
    if tensor._write_counter is not None and tensor._write_counter.is_running:
        tensor._write_counter.writes += 1
        tensor._write_counter.version = version_of(tensor) + 1  # Autograd counts a write when dispatch has returned.
        if tensor._mirror is not None:
            tensor._mirror.write_back()
