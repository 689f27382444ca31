"""Counts collectives."""

from __future__ import annotations

import contextlib
from collections import Counter

from shardmesh.collectives import observe


class CommDebugMode:
    """Counts the collectives that run inside `with CommDebugMode() as sent:`, compiled ones too."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._exits = contextlib.ExitStack()

    def __enter__(self) -> CommDebugMode:
        self._counts.clear()
        self._exits.enter_context(observe(lambda record: self._counts.update([record.kind])))
        return self

    def __exit__(self, *exception: object) -> None:
        self._exits.close()

    def get_total_counts(self) -> int:
        return self._counts.total()

    def get_comm_counts(self) -> dict[str, int]:
        return Counter(self._counts)
