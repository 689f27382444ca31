"""Waiting for one transfer while others are seen to, and telling the watchdog what it is all for."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from shardmesh.collectives.backends.base import Work
from shardmesh.collectives.group import Group

_SPIN_SECONDS, _LONGEST_NAP = 2e-4, 5e-4


@contextmanager
def doing(group: Group, what: str) -> Iterator[None]:
    """A report on a stuck job gives this text for the rank, after those of the blocks around it."""
    job = group._job
    before, job.doing = job.doing, ", ".join(filter(None, [job.doing, what]))
    try:
        yield
    finally:
        job.doing = before


def poll_until(is_done: Callable[[], bool], awaited: Callable[[], Work | None]) -> None:
    """Call `is_done` until it says so. To the watchdog, this rank is blocked in the send or receive `awaited()`."""
    started, journal = time.monotonic(), None
    try:
        while not is_done():
            if (work := awaited()) is not None and work._call is not None:
                journal = work._call[0]
                journal.waiting = work._call[1]
            if (waited := time.monotonic() - started) < _SPIN_SECONDS:
                os.sched_yield()
            else:
                time.sleep(min(waited / 20, _LONGEST_NAP))
    finally:
        if journal is not None:
            journal.waiting = None
