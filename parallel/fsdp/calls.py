"""Which calls of sharded modules a backward pass goes through, and at which nodes it enters them.

A tensor can leave a module by any way: its result, a hook, an attribute, a shared list. So nothing is put on the way
out. Autograd numbers its nodes as it makes them; a `Timeline` notes which call was running for each range of numbers,
and a walk over the graph, before the engine starts, finds the nodes by which the pass will enter each call.
"""

from __future__ import annotations

import bisect
import itertools
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from shardmesh.dtensor.torch_private import next_node_number
from shardmesh.parallel.fsdp.torch_private import LEAF_NUMBER, node_of
from shardmesh.parallel.torch_private import has_saved_tensor_hooks

if TYPE_CHECKING:
    from shardmesh.parallel.fsdp.unit import Unit

_clock = itertools.count()


class Call:
    """One run of a unit's forward. It holds nothing of the graph.

    It lives while the graph of its result does, and for other ways out, while it is among its unit's latest calls.
    """

    def __init__(self, unit: Unit, parent: Call | None, more_follow: bool) -> None:
        self.unit, self.parent, self.more_follow = unit, parent, more_follow
        self.root: Unit = parent.root if parent else unit
        self.is_elsewhere = unit.is_elsewhere and parent is not None  # Then there is nothing to gather or reduce.
        self.start = next(_clock)
        self.end = -1  # until it has ended
        self.first_node = 0
        self.plan = 0  # which of the unit's sets of gathered parameters it used
        self.has_graph = False  # whether its result needs a gradient
        self.has_exchange = False  # see `Schedule.expect_exchange`
        # Whether a checkpoint may call units during its backward. Hooks and reductions must not run in there, under
        # the forward's generators, autocast and modes.
        self.may_call_again = has_saved_tensor_hooks()
        if parent is not None:
            parent.may_call_again = True

    def note_end(self) -> None:
        self.end = next(_clock)

    def made(self, tensor: Tensor) -> bool:
        return tensor.grad_fn is not None and tensor.grad_fn._sequence_nr() >= self.first_node

    def live_with(self, result: Any) -> None:
        self.has_graph = True
        result.grad_fn.metadata[self] = None

    def lineage(self) -> Iterator[Call]:
        """The calls that this one is within, from the outermost that has ended, and then itself."""
        if self.parent is not None and self.parent.end >= 0:
            yield from self.parent.lineage()
        yield self


class Reachable(NamedTuple):
    """What a backward pass can get to."""

    entries: list[tuple[Any, Call]]  # No node of a call runs before one of its entries has.
    leaves: list[Tensor]


class Timeline:
    """The innermost running call at each of autograd's node numbers."""

    def __init__(self) -> None:
        self._starts = [0]
        self._calls: list[weakref.ref[Call] | None] = [None]
        self._limit = 1024

    def switch_to(self, call: Call | None) -> int:
        """The nodes made from now on are those of `call`. Returns the number of the next."""
        now, starts, calls = next_node_number(), self._starts, self._calls
        if now != starts[-1]:
            starts.append(now)
            calls.append(None)
        calls[-1] = None if call is None else weakref.ref(call)
        if len(starts) > self._limit:
            self._drop_dead_calls()
        return now

    def _drop_dead_calls(self) -> None:
        alive = [ref if ref is not None and ref() is not None else None for ref in self._calls]
        kept = [at for at, ref in enumerate(alive) if at == 0 or ref is not alive[at - 1]]
        self._starts, self._calls = [self._starts[at] for at in kept], [alive[at] for at in kept]
        self._limit = max(1024, 2 * len(kept))

    def reach(self, roots: Iterable[Any]) -> Reachable:
        """Walk the graph under `roots`, one range of numbers at a time.

        A node that is first met from inside its own range waits for the node that it was met from, so only the others
        need to be entries.
        """
        starts, reach = self._starts, Reachable([], [])
        outside = list(dict.fromkeys(node for root in roots if (node := node_of(root)) is not None))
        seen = {None, *outside}
        while outside:
            inside = [outside.pop()]
            at = bisect.bisect_right(starts, inside[0]._sequence_nr())
            low, high = starts[at - 1], starts[at] if at < len(starts) else LEAF_NUMBER
            if (ref := self._calls[at - 1]) and (call := ref()) and call.end >= 0:
                reach.entries.append((inside[0], call))
            for node in inside:
                for earlier, _ in node.next_functions:
                    if earlier not in seen:
                        seen.add(earlier)
                        number = earlier._sequence_nr()
                        if low <= number < high:
                            inside.append(earlier)
                        elif number != LEAF_NUMBER:
                            outside.append(earlier)
                        elif (leaf := getattr(earlier, "variable", None)) is not None:
                            reach.leaves.append(leaf)
        return reach


class Timelines(threading.local):
    """Each thread numbers its nodes for itself."""

    def __init__(self) -> None:
        self.own = Timeline()
