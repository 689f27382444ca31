"""What the schedule remembers of one forward or backward pass."""

from __future__ import annotations

from shardmesh.parallel import engine
from shardmesh.parallel.fsdp.calls import Call
from shardmesh.parallel.fsdp.communication.accumulation import Collector
from shardmesh.parallel.fsdp.unit import Unit


class Order:
    """The units that a pass needs, in order, and from the same root's last pass a guess at the next one."""

    def __init__(self, root: Unit, phase: str) -> None:
        self.phase, self.expected = phase, root.orders.get(phase, [])
        self.seen: list[Unit] = []
        root.orders[phase] = self.seen

    def note(self, unit: Unit) -> tuple[Unit | None, bool]:
        """Record `unit`. Returns the next other unit, if this pass is going as the last did, and if `unit` is first."""
        at = len(self.seen)
        self.seen.append(unit)
        if at >= len(self.expected) or self.expected[at] is not unit:
            return None, False
        for index in range(at + 1, len(self.expected)):
            if self.expected[index] is not unit:
                return self.expected[index], index > at + 1
        return None, len(self.expected) > at + 1


class Backward:
    """One run of the autograd engine. Reentrant checkpointing nests runs; the outermost finishes the job."""

    def __init__(self, request: engine.Request) -> None:
        self.makes_graph, self.accumulates = request.create_graph, request.accumulate_grad
        self.awaited: dict[Unit, set[Call]] = {}  # the calls that it reaches and has not opened yet
        self.running: list[Call] = []
        self.has_opened = self.is_finished = False
        # The rest is kept by the outermost run, for all.
        self.order: Order | None = None
        self.roots: dict[Unit, None] = {}
        self.units: dict[Unit, None] = {}
        self.collector = Collector()

    def family(self) -> dict[Unit, None]:
        """All units that it may have touched."""
        return {unit: None for root in self.roots for unit in root.family} | self.units
