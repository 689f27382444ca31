"""Work inside a recomputed call that is not done again, because it looks after its own backward pass."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from torch import Tensor

from shardmesh.dtensor.nested import mapped
from shardmesh.parallel import torch_private as private

T = TypeVar("T")


class _Current(threading.local):
    tape: Tape | None = None
    is_inside = False  # Whether such work is running.


current = _Current()


class Tape:
    """The results of such work in one call, in order.

    Attributes:
        rehearsals: Each saves for a backward pass what a piece of the work would, if the call were not recomputed.
    """

    def __init__(self) -> None:
        self.results: list[Any] = []
        self.rehearsals: list[Callable[[], None]] = []
        self.replayed: Iterator[Any] | None = None

    @contextmanager
    def running(self, is_repeat: bool) -> Iterator[None]:
        before, current.tape, self.replayed = current.tape, self, iter(self.results) if is_repeat else None
        try:
            yield
        finally:
            current.tape = before


def once(work: Callable[[], T]) -> T:
    """`work()`, or in a recomputation a copy of what that gave. A checkpoint does not see what it saves."""
    tape = current.tape
    if tape is not None and tape.replayed is not None:
        return mapped(Tensor.clone, next(tape.replayed))
    current.tape, current.is_inside = None, True
    try:
        with private.outside_checkpoint():
            result = work()
    finally:
        current.tape, current.is_inside = tape, False
    if tape is not None:
        tape.results.append(mapped(lambda x: x.detach().clone().requires_grad_(x.requires_grad), result))
    return result
