"""The steps from one layout of a tensor to another, and what they cost. Nothing here communicates."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from shardmesh.dtensor.layout import Layout, SymbolicLayout
from shardmesh.dtensor.placements import Owner, Placement, Replicate, Shard
from shardmesh.dtensor.torch_private import size_hint


class Step(NamedTuple):
    """A change on one mesh axis. A dim's splits nest, so a step only ever adds or undoes the innermost one."""

    axis: int
    before: Layout
    after: Layout

    @property
    def collective(self) -> str | None:
        old, new = self.before.placements[self.axis], self.after.placements[self.axis]
        if isinstance(old, Owner):
            return "send" if isinstance(new, Owner) else "broadcast"
        if old.is_partial():
            return "reduce_scatter" if new.is_shard() else "all_reduce"
        if old.is_shard():
            return "all_to_all" if new.is_shard() else "all_gather"
        return None

    @property
    def nbytes(self) -> float:
        """What the busiest rank receives."""
        parts = self.before.mesh.shape[self.axis]
        times = {None: 0, "all_reduce": 2, "all_gather": parts}.get(self.collective, 1)
        return times * largest_shard_bytes(self.before) * (parts - 1) / parts


def largest_shard_bytes(layout: Layout) -> int:
    return math.prod(map(size_hint, layout.unowned().local_shape_at((0,) * layout.mesh.ndim))) * layout.dtype.itemsize


def route(source: Layout, target: Layout) -> tuple[Step, ...]:
    """Steps that shrink the local tensor come before those that grow it."""
    return _search(source, target) if isinstance(source, SymbolicLayout) else _remembered(source, target)


def _search(source: Layout, target: Layout) -> tuple[Step, ...]:
    now, goal = _State(source), _State(target)
    steps, before = [], now.layout()
    while (change := _next_change(now, goal)) is not None:
        now.apply(*change)
        steps.append(Step(change[0], before, now.layout()))
        before = steps[-1].after
    return tuple(steps)


_remembered = lru_cache(maxsize=4096)(_search)


class _State:
    """Placements, with each dim's splits as a stack. Axes of one rank are left out: changing them is free."""

    def __init__(self, layout: Layout) -> None:
        sizes = layout.mesh.shape
        self.like = layout
        self.placements: list[Placement] = [
            Replicate() if size == 1 else replace(p, order=0) if isinstance(p, Shard) else p
            for p, size in zip(layout.placements, sizes, strict=True)
        ]
        self.stacks = [[(axis, self.placements[axis]) for axis, _ in cuts if sizes[axis] > 1] for cuts in layout.cuts]

    def apply(self, axis: int, placement: Placement) -> None:
        old = self.placements[axis]
        if isinstance(old, Shard):
            self.stacks[old.dim].pop()
        if isinstance(placement, Shard):
            self.stacks[placement.dim].append((axis, placement))
        self.placements[axis] = placement

    def layout(self) -> Layout:
        placements = list(self.placements)
        for stack in self.stacks:
            for order, (axis, shard) in enumerate(stack):
                placements[axis] = replace(shard, order=order)  # type: ignore[type-var]
        return self.like.with_placements(placements)


def _next_change(now: _State, goal: _State) -> tuple[int, Placement] | None:
    ready, stale = [], []
    for stack, wanted in zip(now.stacks, goal.stacks, strict=True):
        if stack != wanted[: len(stack)]:
            stale.append(stack[-1][0])
        elif len(stack) < len(wanted):
            ready.append(wanted[len(stack)])
    differing = [axis for axis, placement in enumerate(now.placements) if placement != goal.placements[axis]]
    held = now.placements
    owners = [(axis, goal.placements[axis]) for axis in differing if isinstance(goal.placements[axis], Owner)]
    changes: list[tuple[int, Placement]] = [
        *(change for change in owners if isinstance(held[change[0]], Owner)),
        *((axis, Replicate()) for axis in differing if isinstance(held[axis], Owner)),
        *(change for change in owners if held[change[0]].is_replicate()),
        *(cut for cut in ready if held[cut[0]].is_replicate()),
        *(cut for cut in ready if held[cut[0]].is_partial()),
        *(cut for cut in ready if cut[0] in stale),
        *(
            (axis, Replicate())
            for axis in differing
            if held[axis].is_partial() and not goal.placements[axis].is_shard()
        ),
        *((axis, Replicate()) for axis in stale),
        *((axis, goal.placements[axis]) for axis in differing),
    ]
    return changes[0] if changes else None
