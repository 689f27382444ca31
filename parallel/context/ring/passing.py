"""Runs the ring's steps. The next step's inputs, and the results of the step before, travel under each one's work."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from shardmesh.collectives import Group, Work
from shardmesh.parallel.context.ring.schedule import Task


class Stretch(NamedTuple):
    """Tensors of rows by positions by anything, for the positions of `run`."""

    run: range
    tensors: Sequence[Tensor]

    def at(self, run: range, rows: range | None = None) -> list[Tensor]:
        which = slice(None) if rows is None else slice(rows.start, rows.stop)
        return [x[which, run.start - self.run.start : run.stop - self.run.start] for x in self.tensors]


class Totals(Protocol):
    """The results so far for one run of queries or keys."""

    def add(self, run: range, rows: range | None, parts: Sequence[Tensor]) -> None: ...

    def result(self) -> Sequence[Tensor]: ...

    def blanks(self, run: range) -> Sequence[Tensor]:
        """Room for the result of such totals for another run."""


@dataclass
class Side:
    """The queries' or the keys': this rank's inputs, and what makes totals for a run, if the side has results."""

    own: Stretch
    totals_for: Callable[[range], Totals] | None


Compute = Callable[[Task, list[Stretch], list[Totals | None]], None]


class _Transfer(NamedTuple):
    work: Work | None
    arrivals: dict[tuple[int, int], Stretch]  # By the task's place in its step, and the side.
    sent: list[tuple[Tensor, int]]  # They must live until they have left.

    def wait(self) -> dict[tuple[int, int], Stretch]:
        if self.work is not None:
            self.work.wait()
        return self.arrivals


class Ring:
    """One pass, forward or backward. All ranks post their sends and receives in one order."""

    def __init__(self, group: Group | None, sides: tuple[Side, Side], compute: Compute) -> None:
        self.group, self.sides, self.compute = group, sides, compute
        self.rank = 0 if group is None else group.rank
        self.totals = [side.totals_for and side.totals_for(side.own.run) for side in sides]

    def run(self, steps: Sequence[list[Task]]) -> list[Tensor]:
        """This rank's results, first those of its queries."""
        coming, returning = self._fetch(steps[0] if steps else []), self._start([], {}, [])
        for at, step in enumerate(steps):
            inputs = coming.wait()
            coming = self._fetch(steps[at + 1] if steps[at + 1 :] else [])
            before, returning = returning, self._give_back(step, self._work(step, inputs))
            self._collect(before)
            del inputs, before
        self._collect(returning)
        return [x for totals in self.totals if totals for x in totals.result()]

    def _start(
        self, sends: list[tuple[Tensor, int]], arrivals: dict[tuple[int, int], Stretch], peers: list[int]
    ) -> _Transfer:
        receives = [(x, peer) for stretch, peer in zip(arrivals.values(), peers, strict=True) for x in stretch.tensors]
        is_needed = self.group is not None and (sends or receives)
        return _Transfer(self.group.send_recv(sends, receives, async_op=True) if is_needed else None, arrivals, sends)  # type: ignore[union-attr]

    def _fetch(self, step: list[Task]) -> _Transfer:
        sends, arrivals, peers = [], {}, []
        for key, task, owner, run in _travellers(step):
            own = self.sides[key[1]].own
            if owner == self.rank:
                sends += [(x.contiguous(), task.worker) for x in own.at(run)]
            elif task.worker == self.rank:
                arrivals[key] = Stretch(run, [x.new_empty(len(x), len(run), *x.shape[2:]) for x in own.tensors])
                peers.append(owner)
        return self._start(sends, arrivals, peers)

    def _work(self, step: list[Task], inputs: dict[tuple[int, int], Stretch]) -> dict[tuple[int, int], Totals]:
        """Returns the results that belong to other ranks."""
        made = {key: make(given.run) for key, given in inputs.items() if (make := self.sides[key[1]].totals_for)}
        for at, task in enumerate(step):
            if task.worker == self.rank:
                given = [inputs.get((at, side), self.sides[side].own) for side in (0, 1)]
                self.compute(task, given, [made.get((at, side), self.totals[side]) for side in (0, 1)])
        return made

    def _give_back(self, step: list[Task], results: dict[tuple[int, int], Totals]) -> _Transfer:
        sends, arrivals, peers = [], {}, []
        for key, task, owner, run in _travellers(step):
            if key in results:
                sends += [(x.contiguous(), owner) for x in results[key].result()]
            elif owner == self.rank and (totals := self.totals[key[1]]):
                arrivals[key] = Stretch(run, totals.blanks(run))
                peers.append(task.worker)
        return self._start(sends, arrivals, peers)

    def _collect(self, transfer: _Transfer) -> None:
        for (_, side), stretch in transfer.wait().items():
            self.totals[side].add(stretch.run, None, stretch.tensors)  # type: ignore[union-attr]


def _travellers(step: list[Task]) -> list[tuple[tuple[int, int], Task, int, range]]:
    """Each side of a task that its worker does not own, with its owner and its run."""
    return [
        ((at, side), task, owner, run)
        for at, task in enumerate(step)
        for side, (owner, run) in enumerate([(task.query_owner, task.queries), (task.key_owner, task.keys)])
        if owner != task.worker
    ]
