"""Python's, NumPy's and torch's generators of the CPU, as one."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

States = tuple[Any, Any, torch.Tensor]


def host_states() -> States:
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


def set_host_states(states: States) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])


def seed_host(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


@contextmanager
def host_generators_kept() -> Iterator[None]:
    before = host_states()
    try:
        yield
    finally:
        set_host_states(before)
