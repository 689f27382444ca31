"""A model of the compiler: in compiled code, what pointwise ops make is *virtual* until a kernel needs it in memory.

A virtual tensor takes no memory and no time, but keeps alive its *sources*: the real tensors that it is made from. So
a chain of such ops costs one pass over its sources, and the backward pass keeps those and not the chain's results.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, UntypedStorage

from shardmesh.dtensor.nested import found
from shardmesh.dtensor.tensor import local_of
from shardmesh.parallel.hardware.profile import Kernel
from shardmesh.parallel.simulation.costs import span
from shardmesh.parallel.simulation.origins import Origins
from shardmesh.parallel.simulation.timeline import Block, MemoryTimeline

Sources = dict[Block, tuple[UntypedStorage, int]]  # With the bytes that are read of each.


@dataclass
class Virtual:
    owner: Hashable
    nbytes: int
    sources: Sources
    can_repeat: bool  # The compiler does not concatenate twice.


@dataclass
class _Call:
    owner: Hashable
    repeats: bool
    # Those that are in memory for now, and that the backward pass will make again.
    lent: list[Block] = field(default_factory=list)


class Fusion:
    """`launch` is told of each kernel that it runs."""

    def __init__(
        self, timeline: MemoryTimeline, block_of: Callable[[Tensor], Block], launch: Callable[[Kernel], None]
    ) -> None:
        self.timeline, self.block_of, self.launch = timeline, block_of, launch
        self._calls: list[_Call | None] = []
        self._origins = Origins[Hashable](None)

    @property
    def owner(self) -> Hashable:
        """Of the compiled code that is running, forward or backward; None in eager code."""
        if self._calls:
            return self._calls[-1] and self._calls[-1].owner
        return self._origins.of_running_node()

    def is_on(self, is_computing: bool) -> bool:
        """Hooks in a backward pass queue work on side streams, which is no part of the node that they run for."""
        return self.owner is not None and (is_computing or bool(self._calls))

    @contextmanager
    def _inside(self, call: _Call | None) -> Iterator[None]:
        self._calls.append(call)
        self._note_start()
        try:
            yield
        finally:
            self._calls.pop()
            self._note_start()

    def _note_start(self) -> None:
        self._origins.begin(self._calls[-1].owner if self._calls and self._calls[-1] else None)

    def eagerly(self) -> Any:
        return self._inside(None)

    def compiled(self, owner: Hashable, repeats: bool, function: Callable[[], Any]) -> Any:
        """Call it. With `repeats`, the backward pass makes the inputs of matmuls again, as it does other results."""
        call = _Call(owner, repeats)
        try:
            with self._inside(call):
                result = function()
            self.need(map(local_of, found(result)), for_good=True)
            return result
        finally:
            for block in call.lent:
                if block.virtual is not None:
                    self.timeline.resize(block, 0)

    def sources(self, tensors: Iterable[Tensor]) -> Sources:
        """What a fused op reads."""
        sources: Sources = {}
        for x in tensors:
            block = self.block_of(x)
            if block.virtual is not None and block.virtual.owner is not self.owner:
                self.need([x], for_good=True)
            sources |= {block: (x.untyped_storage(), span(x))} if block.virtual is None else block.virtual.sources
        return sources

    def need(self, tensors: Iterable[Tensor], for_good: bool = False) -> None:
        """Put those that are virtual in memory, by one kernel."""
        read: Sources = {}
        written, call = 0, self._calls[-1] if self._calls else None
        for block in map(self.block_of, tensors):
            if (virtual := block.virtual) is None or (block.nbytes and not for_good):
                continue
            if not block.nbytes:
                read, written = read | virtual.sources, written + virtual.nbytes
                self.timeline.resize(block, virtual.nbytes)
            if call and call.repeats and call.owner is virtual.owner and virtual.can_repeat and not for_good:
                call.lent.append(block)
            else:
                block.virtual = None
        if written:
            self.launch(Kernel("strided", 0, written + bytes_in(read)))


def bytes_in(sources: Sources) -> int:
    return sum(nbytes for _, nbytes in sources.values())
