"""Which samples make each batch. It does not depend on the mesh."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import torch

from shardmesh.parallel.analysis.host_generators import host_generators_kept, host_states, seed_host, set_host_states
from shardmesh.parallel.rows.generators import seed_from


def runs_of_indices(length: int, shuffle: bool, seed: int, start: int, size: int) -> Iterator[list[Any]]:
    """For a map-style data set, from position `start` on."""
    generator = torch.Generator().manual_seed(seed)
    order = torch.randperm(length, generator=generator, device="cpu") if shuffle else None
    for at in range(start, length, size):
        yield list(range(at, min(at + size, length))) if order is None else order[at : at + size].tolist()


def runs_of_samples(stream: Iterable[Any], seed: int, start: int, size: int) -> Iterator[list[Any]]:
    """A stream cannot be read in parts, so every rank reads all of it, with generators of its own."""
    with host_generators_kept():
        seed_host(seed_from(seed))
        samples = iter(stream)
        deque(islice(samples, start), maxlen=0)
        states = host_states()
    while True:
        with host_generators_kept():
            set_host_states(states)
            run, states = list(islice(samples, size)), host_states()
        if not run:
            return
        yield run


def with_tail_joined(runs: Iterator[list[Any]], least: int) -> Iterator[list[Any]]:
    """A last run of fewer than `least` is added to the one before it."""
    held = next(runs, None)
    for run in runs:
        if len(run) >= least:
            yield held  # type: ignore[misc]
        held = run if len(run) >= least else held + run  # type: ignore[operator]
    if held is not None:
        yield held
