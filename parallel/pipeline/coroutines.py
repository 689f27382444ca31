"""Lets a rank with several stages pause one micro-batch's forward, to run another's.

The forwards take turns in one thread. So whatever a forward has set for its thread, or on the model's modules, is put
away while it is paused.
"""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from shardmesh.dtensor.torch_private import untraced
from shardmesh.parallel import torch_private as private
from shardmesh.parallel.analysis.layers import is_setting
from shardmesh.parallel.errors import PlanError
from shardmesh.parallel.fsdp.schedule import schedule
from shardmesh.parallel.pipeline.forward.buffers import TAKING_TURNS
from shardmesh.parallel.rows.generators import generators_of, own_generators
from shardmesh.parallel.rows.scope import OWN, known_alike, running

Snapshot = list[dict[str, Any]]
_ABSENT = object()


class Attributes:
    """What a model's modules hold. One part of a forward may leave something there for a later part, as a loss."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._tables = [table for module in modules for table in (vars(module), module._buffers)]
        self._hooks = [table for module in modules for table in (module._forward_pre_hooks, module._forward_hooks)]
        self._first_set: dict[tuple[int, str], int] = {}  # The earliest part of any forward that has set each.
        self._numbers: dict[tuple[int, str], set[float]] = {}  # Those that such parts have given it.

    def hooks(self) -> set[int]:
        return {key for table in self._hooks if table for key in table}

    def snapshot(self) -> Snapshot:
        return [table.copy() for table in self._tables]

    def note_changes(self, before: Snapshot, now: Snapshot, part: int) -> None:
        for at, (old, new) in enumerate(zip(before, now, strict=True)):
            if list(map(id, old.values())) != list(map(id, new.values())):
                for name in filter(is_setting, old | new):
                    if old.get(name, _ABSENT) is not new.get(name, _ABSENT):
                        self._note((at, name), new.get(name), part)

    def _note(self, place: tuple[int, str], value: Any, part: int) -> None:
        first = self._first_set[place] = min(part, self._first_set.get(place, part))
        numbers = self._numbers.setdefault(place, set())
        if type(value) in (int, float) and part == first:
            numbers.add(value)
        elif type(value) in (int, float) and len(numbers) > 1:  # As with a count, which would lose the others' terms.
            raise PlanError(f"the forward changes the number {place[1]} at two stages. {TAKING_TURNS}")

    def restore(self, paused: Snapshot, part: int) -> None:
        """Before `part` of a forward: undo what the earlier parts of other forwards have set since."""
        for at, name in (place for place, first in self._first_set.items() if first < part):
            if name in paused[at]:
                self._tables[at][name] = paused[at][name]
            else:
                self._tables[at].pop(name, None)


class Coroutine:
    """Runs `function` in parts. It draws from generators of its own, since its draws would mix with the others'."""

    def __init__(self, function: Callable[[], None], name: str, attributes: Attributes, device: torch.device) -> None:
        from greenlet import greenlet

        def run() -> None:
            with own_generators(device, name, is_sure_to_draw=False):
                function()

        self._greenlet = greenlet(run)
        self._greenlet.gr_context = contextvars.copy_context()
        self._attributes, self._generators = attributes, generators_of(device)
        self._outside, self.part, self._start = private.ThreadState(), -1, self._states()
        self._own_hooks: set[int] = set()
        self._paused: tuple[Snapshot, list[torch.Tensor]] | None = None

    def resume(self) -> None:
        """Until its next pause, or its end."""
        self.part += 1
        if self._greenlet.dead:
            return
        outer = self._states()
        if self._paused is not None:
            self._attributes.restore(self._paused[0], self.part)
            self._set_states(self._paused[1])
        before, hooks, self._paused = self._attributes.snapshot(), self._attributes.hooks(), None
        self._greenlet.switch()
        self._paused = self._attributes.snapshot(), self._states()
        self._set_states(outer)
        self._attributes.note_changes(before, self._paused[0], self.part)
        if not self._own_hooks <= (now := self._attributes.hooks()):
            raise PlanError(f"a hook that was meant for one forward has seen others. {TAKING_TURNS}")
        self._own_hooks |= now - hooks
        if self._greenlet.dead and not all(map(torch.equal, self._start, self._paused[1])):
            torch.rand((), device="cpu")

    def pause(self) -> None:
        """From inside `function`."""
        with schedule.suspended(), running(None, OWN), known_alike([]), self._outside.restored():
            self._greenlet.parent.switch()

    def close(self) -> None:
        """Unwind one that will not be resumed."""
        if self._greenlet:
            with suppress(Exception):
                self._greenlet.throw()

    def _states(self) -> list[torch.Tensor]:
        with untraced():
            return [generator.get_state() for generator in self._generators]

    def _set_states(self, states: list[torch.Tensor]) -> None:
        with untraced():
            for generator, state in zip(self._generators, states, strict=True):
                generator.set_state(state)
