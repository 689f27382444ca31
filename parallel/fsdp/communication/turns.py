"""Lets a block's own exchange, for which the device waits, go on the wire ahead of reductions and prefetches."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any


class Turns:
    """Work runs in the order in which it was given, put off or not. So ranks need not agree on what they put off."""

    def __init__(self) -> None:
        self._waiting: collections.deque[Callable[[], None]] = collections.deque()
        self._puts_off = False

    @contextmanager
    def putting_off(self, is_on: bool) -> Iterator[None]:
        self._puts_off = is_on
        try:
            yield
        finally:
            self._puts_off = False

    def start(self, work: Callable[..., None], *args: Any) -> None:
        """Now, or inside `putting_off` at the next `catch_up`."""
        if self._puts_off:
            self._waiting.append(partial(work, *args))
        else:
            work(*args)

    def catch_up(self) -> None:
        while self._waiting:
            self._waiting.popleft()()

    def forget(self) -> None:
        self._waiting.clear()
