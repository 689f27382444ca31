"""The order in which each rank runs its micro-batches. Nothing here communicates.

Every schedule keeps one invariant, on which the executor relies: all ranks run their forwards in one order, and could
all wait in the same one together. So a forward may wait for a later stage, as one that reads a value on the host does.
"""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple

from shardmesh.parallel.errors import PlanError, is_count
from shardmesh.parallel.pipeline import drawing

KINDS = ("1f1b", "interleaved", "zero_bubble")
_MOST_ACTIONS = 1 << 22


class Action(NamedTuple):
    """A stage's forward, backward, or weights' gradients if the backward leaves those out."""

    kind: Literal["F", "B", "W"]
    stage: int
    microbatch: int


class Costs(NamedTuple):
    """The time that one stage takes for a micro-batch. `backward` is without the weights' gradients."""

    forward: float = 1
    backward: float = 1
    weights: float = 1


@dataclass(frozen=True)
class PipelineSchedule:
    """What each rank of a pipeline does in one step. `print` it, or `draw` it.

    Args:
        kind: "1f1b", "interleaved" or "zero_bubble".
        ranks: The size of the axis `pp`.
        microbatches: Any number.
        stages: A multiple of `ranks`; stage `s` is on rank `s % ranks`. By default one for each rank, and with
            "interleaved" two.

    Example:
        >>> schedule = PipelineSchedule("1f1b", ranks=2, microbatches=3)
        >>> print(schedule)
        rank 0  F0 F1 .  .  B0 -  F2 B1 -  .  B2 -
        rank 1  .  F0 B0 -  F1 B1 -  F2 B2 -  .  .
        >>> print(schedule.in_flight(0), f"{schedule.idle_share():.0%}")
        2 25%
        >>> tighter = PipelineSchedule("zero_bubble", ranks=2, microbatches=3)
        >>> print(f"{tighter.idle_share():.0%}")
        10%
    """

    kind: str
    ranks: int
    microbatches: int
    stages: int | None = None

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise PlanError(f"schedule is one of {KINDS}; got {self.kind!r}")
        if not (is_count(self.ranks) and is_count(self.microbatches)):
            raise PlanError(
                f"ranks and microbatches are whole numbers above 0; got {self.ranks!r}, {self.microbatches!r}"
            )
        if self.stages is None:
            object.__setattr__(self, "stages", self.ranks * (2 if self.kind == "interleaved" else 1))
        if not is_count(self.stages) or self.stages % self.ranks:  # type: ignore[operator]
            raise PlanError(f"the number of stages must be a multiple of pp={self.ranks}; got {self.stages!r}")
        if self.kind == "1f1b" and self._chunks > 1:
            raise PlanError(f'"1f1b" has one stage on each rank; for {self.stages} give schedule="interleaved"')
        if 3 * self._chunks * self.ranks * self.microbatches > _MOST_ACTIONS:
            raise PlanError(f"a schedule has at most {_MOST_ACTIONS:,} actions; use fewer stages or micro-batches")

    @property
    def _chunks(self) -> int:
        return (self.stages or 0) // self.ranks

    @cached_property
    def _rounds(self) -> list[range]:
        """Micro-batches go through a rank's stages in rounds, each long enough to reach all ranks if it can be."""
        count = max(self.microbatches // self.ranks, 1)
        sizes = [(self.microbatches + count - 1 - at) // count for at in range(count)]
        return [range(*ends) for ends in pairwise(accumulate(sizes, initial=0))]

    def _warmup(self, rank: int) -> int:
        return (self._chunks - 1) * len(self._rounds[0]) + self.ranks - 1 - rank

    def in_flight(self, rank: int) -> int:
        """The most forwards whose activations a rank holds at one time, each of one stage and one micro-batch."""
        waiting = rank if self.kind == "zero_bubble" else 0
        return min(self._warmup(rank) + 1 + waiting, self._chunks * self.microbatches)

    def actions(self, rank: int) -> list[Action]:
        """In order. Each has a `kind` of "F", "B" or "W", a `stage` and a `microbatch`."""
        actions = self._one_forward_one_backward(rank)
        return list(_with_weights_put_off(actions, rank) if self.kind == "zero_bubble" else actions)

    def _one_forward_one_backward(self, rank: int) -> Iterator[Action]:
        stages, warmup = range(rank, self._chunks * self.ranks, self.ranks), self._warmup(rank)
        forwards = [Action("F", stage, at) for batches in self._rounds for stage in stages for at in batches]
        backwards = [Action("B", stage, at) for batches in self._rounds for stage in stages[::-1] for at in batches]
        yield from forwards[:warmup]
        for at, backward in enumerate(backwards):
            yield from forwards[warmup + at : warmup + at + 1]
            yield backward

    def _times(self, costs: Costs) -> dict[Action, tuple[float, float]]:
        """When each action starts and ends, if sends take no time."""
        backward = costs.backward + (0 if self.kind == "zero_bubble" else costs.weights)
        takes, last = {"F": costs.forward, "B": backward, "W": costs.weights}, self._chunks * self.ranks - 1
        queues, free = [deque(self.actions(rank)) for rank in range(self.ranks)], [0.0] * self.ranks
        times: dict[Action, tuple[float, float]] = {}
        woken = list(range(self.ranks))
        while woken:
            queue = queues[rank := woken.pop()]
            while queue and ((before := _awaited(queue[0], last)) is None or before in times):
                action = queue.popleft()
                start = max(free[rank], times[before][1] if before else 0)
                times[action] = start, (end := start + takes[action.kind])
                free[rank] = end
                woken += [(rank - 1) % self.ranks, (rank + 1) % self.ranks]
        return times

    def idle_share(self, forward: float = 1, backward: float = 1, weights: float = 1) -> float:
        """The modelled share of a step for which a rank waits, given each stage's times. `backward` is for inputs."""
        end = max(end for _, end in self._times(Costs(forward, backward, weights)).values())
        return 1 - self._chunks * self.microbatches * (forward + backward + weights) / end

    def __str__(self) -> str:
        return drawing.as_text(self._times(Costs()), self.ranks)

    def draw(self, path: str | os.PathLike[str]) -> None:
        """Save it as a picture, in a format that matplotlib knows by the file's suffix."""
        drawing.save_picture(self._times(Costs()), self.ranks, f"{self.kind}: idle for {self.idle_share():.0%}", path)


def _with_weights_put_off(actions: Iterator[Action], delay: int) -> Iterator[Action]:
    """Later ranks hold fewer activations, so they can put off more, and fill their waits at the step's end."""
    waiting: deque[Action] = deque()
    for action in actions:
        yield action
        if action.kind == "B":
            waiting.append(action._replace(kind="W"))
            if len(waiting) > delay:
                yield waiting.popleft()
    yield from waiting


def _awaited(action: Action, last: int) -> Action | None:
    kind, stage, microbatch = action
    if kind == "F":
        return Action("F", stage - 1, microbatch) if stage else None
    if kind == "B":
        return Action("B", stage + 1, microbatch) if stage < last else Action("F", stage, microbatch)
    return Action("B", stage, microbatch)
