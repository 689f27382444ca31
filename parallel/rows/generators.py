"""Random numbers that differ between shares of a batch, from generators that stay equal on all ranks."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace

import torch
import xxhash

from shardmesh.dtensor.random.generators import default_generator, fingerprint_of
from shardmesh.dtensor.torch_private import untraced
from shardmesh.parallel.fsdp.communication.streams import is_capturing

_last_call = SimpleNamespace(has_drawn=False)


def generators_of(device: torch.device) -> list[torch.Generator]:
    return [torch.default_generator, *([default_generator(device)] if device.type == "cuda" else [])]


def fingerprints(device: torch.device) -> list[int]:
    return list(map(fingerprint_of, generators_of(device)))


def seed_from(*facts: object) -> int:
    return xxhash.xxh3_64_intdigest(repr(facts).encode()) >> 1


@contextmanager
def own_generators(device: torch.device, whose: int | str, is_sure_to_draw: bool) -> Iterator[None]:
    """Inside, a share or a stage draws its own numbers. They follow from the generators' state, so can be replayed.

    Afterwards all ranks' generators have moved on alike, however much each drew. If nothing was drawn, they have not.
    """
    if is_capturing(device):
        if is_sure_to_draw or _last_call.has_drawn:
            raise RuntimeError(
                "a CUDA graph cannot give each share of the batch random numbers of its own; "
                "turn dropout off, or call the step without capture"
            )
        yield
        return
    generators = generators_of(device)
    with untraced():
        states = [generator.get_state() for generator in generators]
    start = fingerprints(device)
    for generator in generators:
        generator.manual_seed(seed_from(start, whose))
    seeded = None if is_sure_to_draw else fingerprints(device)
    try:
        yield
    finally:
        has_drawn = _last_call.has_drawn = is_sure_to_draw or seeded != fingerprints(device)
        with untraced():
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)
            if has_drawn:
                torch.rand((), device="cpu")
