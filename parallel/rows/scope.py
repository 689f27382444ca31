"""What a parallelized model's calls share: its settings, and what the tensors of the running code stand for."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

from shardmesh.parallel.rows.axes import Axes


@dataclass(eq=False)
class Program:
    """One parallelized model.

    Attributes:
        local_batches: Whether a plain argument is each rank's own batch, and not the whole one.
        pipeline: What runs its modules' calls on their stages, if the mesh has the axis `pp`.
        is_gathered: Whether `gathered` holds the weights whole.
        is_generating: Whether `generate` is running, which gets whole outputs.
        rows_seen: For `Meter`: how many rows the model has taken, by their length and the grad mode.
    """

    model: nn.Module
    axes: Axes
    local_batches: bool
    is_compiled: bool = False
    pipeline: Any = None
    is_gathered: bool = False
    is_generating: bool = False
    rows_seen: dict[tuple[int, bool], int] = field(default_factory=dict)


class OuterMode(TorchFunctionMode):
    """A mode that watches only the code around the blocks."""


class _Scope(threading.local):
    program: Program | None = None  # Whose code is running.
    is_local = False  # Whether its tensors are this rank's own. If not they are global: DTensors, or equal everywhere.
    checked: dict[int, Any] = {}  # noqa: RUF012 - By id, the tensors that are known to be equal on all ranks.


scope = _Scope()


@contextmanager
def known_alike(tensors: list[Any]) -> Iterator[None]:
    """The model need not compare these between the ranks."""
    before, scope.checked = scope.checked, {id(x): x for x in tensors}
    try:
        yield
    finally:
        scope.checked = before


@contextmanager
def running(program: Program | None, is_local: bool) -> Iterator[None]:
    before = scope.program, scope.is_local
    scope.program, scope.is_local = program, is_local
    try:
        yield
    finally:
        scope.program, scope.is_local = before
