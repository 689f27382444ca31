"""The tokens that have come to one rank's experts, in the order of those."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn


@dataclass
class Batch:
    """A token that chose several of the experts has a row for each.

    Attributes:
        experts: This rank's.
        counts: How many rows each has.
        ends: Their running sum, in int32 on the device.
        weights: The router's for each row, if it gave some.
        needs_values: False in a recomputation, which wants only the graph.
        put_off: Where a backward pass leaves a weight with the work that gives its gradient.
        casts: What the slices of one call share, such as weights in fp8.
    """

    x: Tensor
    weights: Tensor | None
    experts: range
    counts: list[int]
    ends: Tensor
    needs_values: bool = True
    put_off: list[tuple[Tensor, Callable[[], Tensor]]] = field(default_factory=list)
    casts: dict[Any, Any] = field(default_factory=dict)

    def places(self) -> Tensor:
        """Of each row's expert, among this rank's."""
        rows = torch.arange(len(self.x), dtype=torch.int32, device=self.x.device)
        return torch.searchsorted(self.ends, rows, right=True)

    def weighted(self, y: Tensor) -> Tensor:
        return y if self.weights is None else y * self.weights[:, None]


# Gives a row for each of the batch's, with its weight applied. The module then holds only this rank's experts.
Kernel = Callable[[nn.Module, Batch], Tensor]
