"""Which samples make each batch, and the random numbers that reading them draws. Neither depends on the mesh."""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
import torch

from shardmesh.parallel.rows.generators import seed_from

States = tuple[Any, Any, torch.Tensor]


def _states() -> States:
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


def _set_states(states: States) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])


def seed_host(*facts: object) -> None:
    """Python's, NumPy's and torch's generators of the CPU."""
    seed = seed_from(*facts)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


@contextmanager
def generators_kept() -> Iterator[None]:
    before = _states()
    try:
        yield
    finally:
        _set_states(before)


def runs_of_indices(length: int, shuffle: bool, seed: int, start: int, size: int) -> Iterator[list[Any]]:
    """For a map-style data set, from position `start` on."""
    generator = torch.Generator().manual_seed(seed)
    order = torch.randperm(length, generator=generator, device="cpu") if shuffle else None
    for at in range(start, length, size):
        yield list(range(at, min(at + size, length))) if order is None else order[at : at + size].tolist()


def runs_of_samples(stream: Iterable[Any], seed: int, start: int, size: int) -> Iterator[list[Any]]:
    """A stream cannot be read in parts, so every rank reads all of it, with generators of its own."""
    with generators_kept():
        seed_host(seed)
        samples = iter(stream)
        deque(islice(samples, start), maxlen=0)
        states = _states()
    while True:
        with generators_kept():
            _set_states(states)
            run, states = list(islice(samples, size)), _states()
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
