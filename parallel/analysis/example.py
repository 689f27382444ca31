"""Running a model on an example without leaving a mark on it, on the example or on the generators."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, is_dataclass
from typing import Any

import torch
import xxhash
from torch import nn

from shardmesh.dtensor.nested import entries
from shardmesh.dtensor.torch_private import pytree
from shardmesh.parallel.analysis.host_generators import host_generators_kept, seed_host


@dataclass(frozen=True)
class Example:
    """The arguments of one call of a model."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @staticmethod
    def of(args: Any, kwargs: dict[str, Any] | None) -> Example:
        return Example((args,) if isinstance(args, torch.Tensor) else tuple(args), dict(kwargs or {}))

    @staticmethod
    def of_batch(batch: Any) -> Example:
        """The call that `forward_backward` makes of a batch."""
        if isinstance(batch, Mapping) or is_dataclass(batch):
            return Example((), entries(batch) or {})
        return Example(tuple(batch) if isinstance(batch, tuple | list) else (batch,), {})

    def fresh(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments, with copies of whatever a run could change, such as a key-value cache."""

        def copied(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor):
                return leaf.detach().clone().requires_grad_(leaf.requires_grad)
            return copy.deepcopy(leaf)

        return pytree.tree_map(copied, (self.args, self.kwargs))


@contextmanager
def seeded_generators(*models: nn.Module) -> Iterator[None]:
    """Draw the same numbers on every rank, and put the generators of the host and the models' devices back."""
    devices = {x.device.index for model in models for x in model.parameters() if x.is_cuda}
    if torch.cuda.is_initialized():  # Weights may be offloaded to the CPU.
        devices.add(torch.cuda.current_device())
    with torch.random.fork_rng(devices=sorted(devices)), host_generators_kept():
        seed_host(0)
        for index in devices:
            torch.cuda.default_generators[index].manual_seed(0)
        yield


def checksum(tensor: torch.Tensor) -> str:
    """Equal for plain tensors of equal bytes."""
    data = tensor.detach().cpu().contiguous().reshape(-1)
    return xxhash.xxh3_64_hexdigest(data.view(torch.uint8).numpy().data if data.numel() else b"")
