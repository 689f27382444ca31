"""The elementwise half of Muon, which each rank does on its own shards."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from shardmesh.parallel.optim.planning import Piece
from shardmesh.parallel.optim.teams import Kind


@dataclass
class Shards:
    """The local tensors of the parameters of one kind that have gradients.

    Attributes:
        settings: Their parameter group.
        positions: Each one's index in that group.
    """

    kind: Kind
    settings: dict[str, Any]
    positions: list[int] = field(default_factory=list)
    weights: list[Tensor] = field(default_factory=list)
    gradients: list[Tensor] = field(default_factory=list)
    momenta: list[Tensor] = field(default_factory=list)

    def advance_momenta(self) -> None:
        if self.weights[0].numel():
            torch._foreach_lerp_(self.momenta, self.gradients, 1 - self.settings["momentum"])

    def pack(self, pieces: Sequence[Piece], buffer: Tensor) -> None:
        """Write what is to be orthogonalised into the buffer."""
        directions: Sequence[Tensor] = _cut(self.momenta, pieces)
        if self.settings["nesterov"]:
            directions = torch._foreach_lerp(_cut(self.gradients, pieces), [*directions], self.settings["momentum"])
        torch._foreach_copy_(_places(buffer, pieces), [*directions])

    def apply(self, pieces: Sequence[Piece], buffer: Tensor) -> None:
        """Decay the weights, and step against the orthogonalised directions in the buffer."""
        weights, updates, device = _cut(self.weights, pieces), _places(buffer, pieces), self.kind.device
        if buffer.device != device:
            updates = [update.to(device) for update in updates]
        lr, decay = self.settings["lr"], self.settings["weight_decay"]
        # Reading a rate that is on the GPU would make the host wait.
        lr = lr.reshape(()) if isinstance(lr, Tensor) and lr.device == device else float(lr)
        factor = _lr_factor(self.settings["adjust_lr_fn"], *self.kind.sides)
        if decay:
            kept = 1 - lr * decay
            # The foreach op would round this factor to the weights' dtype, on the CPU.
            for weight in weights:
                weight.mul_(kept)
        if isinstance(lr, Tensor):
            for weight, update in zip(weights, updates, strict=True):
                weight.addcmul_(update, lr, value=-factor)
        else:
            torch._foreach_add_(weights, updates, alpha=-lr * factor)


def _lr_factor(rule: str | None, rows: int, columns: int) -> float:
    if rule == "match_rms_adamw":
        return 0.2 * math.sqrt(max(rows, columns))
    return math.sqrt(max(rows / columns, 1))


def _cut(tensors: Sequence[Tensor], pieces: Sequence[Piece]) -> list[Tensor]:
    return [tensors[at] if matrices is None else tensors[at][matrices] for at, matrices, _, _ in pieces]


def _places(buffer: Tensor, pieces: Sequence[Piece]) -> list[Tensor]:
    return [buffer[piece.span].view(piece.shape) for piece in pieces]
