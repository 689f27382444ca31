"""What a parallelized model's calls share: its settings, and what the tensors of the running code stand for."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from shardmesh.parallel.context.catching import Handler, catching, is_catching
from shardmesh.parallel.rows.additions import Additions
from shardmesh.parallel.rows.axes import Axes


@dataclass(eq=False)
class Program:
    """One parallelized model.

    Attributes:
        local_batches: Whether a plain argument is each rank's own batch, and not the whole one.
        saves_memory: Whether the user has asked for recomputation, and so would rather spend time than memory.
        attention: How attention crosses the axis `cp`: "auto", "all_to_all" or "ring".
        pipeline: What runs its modules' calls on their stages, if the mesh has the axis `pp`.
        is_gathered: Whether `gathered` holds the weights whole.
        is_generating: Whether `generate` is running, which gets whole outputs.
        rows_seen: For `Meter`: how many rows the model has taken, by their length and the grad mode.
    """

    model: nn.Module
    axes: Axes
    local_batches: bool
    is_compiled: bool = False
    saves_memory: bool = False
    attention: str = "auto"
    pipeline: Any = None
    is_gathered: bool = False
    is_generating: bool = False
    rows_seen: dict[tuple[int, bool], int] = field(default_factory=dict)
    additions: Additions = field(default_factory=Additions)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"additions": Additions()} | state)


class Level(NamedTuple):
    """What the tensors of the running code stand for.

    Attributes:
        axes: Along these they are global: DTensors, or equal on all ranks. With None they are this rank's own.
        handler: With the axis `cp`, what computes attention on such tensors.
        is_idle: Whether this rank has no row, and computes on a made-up one.
    """

    axes: Axes | None = None
    handler: Handler | None = None
    is_idle: bool = False


OWN = Level()


class _Scope(threading.local):
    program: Program | None = None  # Whose code is running.
    level = OWN
    is_local = False  # Whether a program is running, on this rank's own tensors.
    is_filler = False  # Whether the batch is a repeat that counts for nothing, because other ranks have more.
    checked: dict[int, Any] = {}  # noqa: RUF012 - By id, the tensors that are known to be equal on all ranks.


scope = _Scope()


@contextmanager
def known_alike(tensors: list[Any], is_filler: bool = False) -> Iterator[None]:
    """For one micro-batch. The model need not compare these between the ranks."""
    before = scope.checked, scope.is_filler
    scope.checked, scope.is_filler = {id(x): x for x in tensors}, is_filler
    try:
        yield
    finally:
        scope.checked, scope.is_filler = before


@contextmanager
def running(program: Program | None, level: Level) -> Iterator[None]:
    before = scope.program, scope.level, scope.is_local
    scope.program, scope.level, scope.is_local = program, level, program is not None and level.axes is None
    watches = level.handler is not None and level.axes is not None
    try:
        with (
            catching(level.handler, watches, partial(running, program, level))
            if level.handler or is_catching()
            else nullcontext()
        ):
            yield
    finally:
        scope.program, scope.level, scope.is_local = before
