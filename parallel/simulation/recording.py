"""A record of what one rank's host gives its device to do in a step, and of how much Python it runs meanwhile."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

from shardmesh.parallel.hardware.profile import HostWork

COMPUTE = "compute"
# What an event's `detail` is:
#   kernel, on_host  the `Kernel` that the stream runs, or that the host runs itself
#   transfer         the seconds for which the stream, which is a link, is busy
#   mark             a number for the stream's place; `wait` holds a stream back until then, and `sync` the host
#   post, expect     the sender, the receiver and the key of a pipeline's letter
#   meet             the name of a collective, and the ranks in it
Kind = Literal["kernel", "on_host", "transfer", "mark", "wait", "sync", "post", "expect", "meet"]


class Event(NamedTuple):
    kind: Kind
    stream: Hashable
    detail: Any
    before: HostWork  # Since the event before.


class Recording:
    def __init__(self) -> None:
        self.events: list[Event] = []
        self.stream: Hashable = COMPUTE
        self.ops = self.views = self.calls = 0.0
        self.counts_calls = True
        self.is_replayed = False  # As a CUDA graph is, with no work for the host.
        self._marks = itertools.count()

    def add(self, kind: Kind, detail: Any) -> None:
        before = HostWork() if self.is_replayed else HostWork(self.ops, self.views, self.calls)
        self.events.append(Event(kind, self.stream, detail, before))
        self.ops = self.views = self.calls = 0

    def mark(self) -> int:
        self.add("mark", number := next(self._marks))
        return number

    def sync(self) -> None:
        self.add("sync", self.mark())

    @contextmanager
    def on(self, stream: Hashable, follows: bool = True) -> Iterator[None]:
        """If it `follows`, its work comes after all that the current stream has so far."""
        outer, place = self.stream, self.mark()
        self.stream = stream
        try:
            if follows:
                self.add("wait", place)
            yield
        finally:
            self.stream = outer

    @contextmanager
    def anew(self) -> Iterator[None]:
        """Forget all so far, and count this thread's calls. Unlike a clock, that ignores this machine's speed."""

        def count(frame: Any, event: str, argument: Any) -> None:
            self.calls += self.counts_calls

        self.events, self.ops, self.views, self.calls = [], 0, 0, 0
        outer = sys.gettrace()
        sys.settrace(count)
        try:
            yield
        finally:
            sys.settrace(outer)
        self.sync()
