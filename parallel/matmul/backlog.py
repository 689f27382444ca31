"""Weight gradients that are put off: nothing in a backward pass waits for them, so they can fill its waits."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from shardmesh.parallel import torch_private as private


class Job:
    """Work that is done once, at the latest when its result is asked for. `width` stands for its time."""

    def __init__(self, work: Callable[[], Any], width: float) -> None:
        self._work: Callable[[], Any] | None = work
        self.width, self._result = width, None

    def run(self) -> None:
        if self._work is not None:
            work, self._work = self._work, None
            self._result, self.width = work(), 0

    def take(self) -> Any:
        """The job lets go of it, so that autograd can store a gradient with no copy."""
        self.run()
        result, self._result = self._result, None
        return result


class Backlog:
    """The jobs of the backward pass now running, from the oldest."""

    def __init__(self) -> None:
        self._jobs: list[Job] = []
        self._pass = -1
        self.put_off: list[Any] | None = None  # If it is a list, the layers' calls leave their jobs there instead.

    @contextmanager
    def putting_off(self, is_on: bool) -> Iterator[list[Any]]:
        """Backward passes inside leave the weights' gradients to `finish_weights`, which takes this list."""
        calls: list[Any] = []
        self.put_off = calls if is_on else None
        try:
            yield calls
        finally:
            self.put_off = None

    def _waiting(self) -> list[Job]:
        now = private.backward_pass()
        self._jobs, self._pass = [job for job in self._jobs if job.width and now == self._pass], now
        return self._jobs

    @property
    def width(self) -> float:
        return sum(job.width for job in self._waiting())

    def add(self, jobs: list[Job]) -> None:
        self._waiting().extend(jobs)

    def fill(self, width: float) -> None:
        """Do jobs until they have taken this long."""
        for job in self._waiting():
            if width > 0:
                width -= job.width
                job.run()


backlog = Backlog()
