"""Plays ranks' recordings against a clock. Nothing here runs a model.

A host goes through its events in order. Each stream starts its work when the host has given it and the work before has
ended. Kernels on side streams take the device away from the compute stream for as long as they run.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

from shardmesh.parallel.hardware.profile import DeviceProfile, host_seconds, kernel_seconds
from shardmesh.parallel.simulation.recording import COMPUTE, Event


class _Rank:
    def __init__(self, number: int, profile: DeviceProfile, has_network: bool) -> None:
        self.number, self.profile, self.has_network = number, profile, has_network
        self.seconds = cache(partial(kernel_seconds, profile))
        self.host = 0.0
        self.streams: dict[Hashable, float] = defaultdict(float)  # When each has done all that it was given.
        self.marks: dict[int, float] = defaultdict(float)

    def take(self, event: Event) -> None:
        kind, stream, detail, before = event
        self.host += host_seconds(self.profile, before)
        if kind == "kernel":
            start, seconds = max(self.streams[stream], self.host), self.seconds(detail)
            self.streams[stream] = start + seconds
            if stream != COMPUTE and detail.rate != "host_bandwidth":
                self.streams[COMPUTE] += seconds
        elif kind == "transfer":
            self.streams[stream] = max(self.streams[stream], self.host) + detail * self.has_network
        elif kind == "mark":
            self.marks[detail] = self.streams[stream]
        elif kind == "wait":
            self.streams[stream] = max(self.streams[stream], self.marks[detail])
        elif kind == "sync":
            self.host = max(self.host, self.marks[detail])
        elif kind == "on_host":
            self.host += self.seconds(detail)

    def play(self, events: Sequence[Event], ranks: set[int], told: dict[Any, Any]) -> Iterator[list[Any]]:
        """Yields the keys of `told` that it waits for. If it is resumed without them, it goes on all the same."""
        for event in events:
            self.take(event)
            kind, stream, detail, _ = event
            if kind == "post":
                told[detail] = self.host, self.streams[stream]
                continue
            if kind == "meet":
                told[detail[0], self.number] = 0.0, max(self.streams[stream], self.host)
                keys = [(detail[0], rank) for rank in ranks.intersection(detail[1])]
            elif kind == "expect" and detail[0] in ranks:
                keys = [detail]
            else:
                continue
            yield keys
            for host, device in (told[key] for key in keys if key in told):
                self.host, self.streams[stream] = max(self.host, host), max(self.streams[stream], device)

    @property
    def end(self) -> float:
        return max([self.host, *self.streams.values()])


def step_seconds(recordings: Mapping[int, Sequence[Event]], profile: DeviceProfile, has_network: bool = True) -> float:
    """Until the last of these ranks has ended. They wait for each other, and all other ranks keep in step with them."""
    ranks, told = [_Rank(number, profile, has_network) for number in recordings], dict[Any, Any]()
    waiting = {rank.play(recordings[rank.number], set(recordings), told): list[Any]() for rank in ranks}
    while waiting:
        ready = [player for player, keys in waiting.items() if all(key in told for key in keys)]
        # A host does not wait in a collective as it does here, so ranks may start theirs in different orders.
        for player in ready or [next(iter(waiting))]:
            if (keys := next(player, None)) is None:
                del waiting[player]
            else:
                waiting[player] = keys
    return max(rank.end for rank in ranks)
