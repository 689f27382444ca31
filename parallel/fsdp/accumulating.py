"""The scope of one step's micro-batches, in which units may stay gathered and hold their gradients back."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from shardmesh.parallel.fsdp.schedule import schedule
from shardmesh.parallel.fsdp.unit import Unit

_CHANGED = ("reshard_after_forward", "reshard_after_backward", "reduce_scatter", "all_reduce")


class AccumulationScope:
    """A kept unit is gathered once from `hold` on, and is reduced once.

    The others work as outside the scope, but for hybrid sharding's all-reduce, which waits for the last backward.
    Afterwards every gradient is complete, and the units have their settings back.
    """

    def __init__(self, units: Sequence[Unit]) -> None:
        self.units = units
        names = (*_CHANGED, "unshard_in_backward")
        self._before = {unit: {name: getattr(unit.settings, name) for name in names} for unit in units}

    def __enter__(self) -> AccumulationScope:
        self._settle()
        for unit in self.units:  # Also those that the first micro-batch will not use.
            unit.expire_casts()
        return self

    def hold(self, kept: Iterable[Unit]) -> None:
        """Before a backward pass that is not the last, or before the first forward."""
        for unit in self.units:
            unit.settings.all_reduce, unit.settings.keeps_casts = False, True
        for unit in kept:
            vars(unit.settings).update(dict.fromkeys(_CHANGED, False), stays_gathered=True)

    @contextmanager
    def without_gathering(self) -> Iterator[None]:
        """For a backward pass that reads no weights."""
        units = [unit for unit in self.units if unit.settings.unshard_in_backward]
        try:
            for unit in units:
                unit.settings.unshard_in_backward = False
            yield
        finally:
            for unit in units:
                unit.settings.unshard_in_backward = True

    def release(self, units: Iterable[Unit]) -> None:
        """Before the last backward pass through these."""
        for unit in units:
            vars(unit.settings).update(self._before[unit], reduce_scatter=True, all_reduce=True, stays_gathered=False)

    def retire(self, units: Iterable[Unit]) -> None:
        """After it, so that a later pass does not gather them on a guess."""
        for unit in units:
            unit.settings.unshard_in_backward = False

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error is not None:
            schedule.reset(*self.units)
        else:
            self._settle()
        for unit, before in self._before.items():
            vars(unit.settings).update(before, keeps_casts=False, stays_gathered=False)
            if unit.is_pinned and before["reshard_after_backward"]:  # The last micro-batch did not use it.
                unit.release()

    def _settle(self) -> None:
        for unit in self.units:
            unit.settle()
