"""Finds the denominator of the cross-entropy in a loss, by which its micro-batch is weighted."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardmesh.dtensor import DTensor
from shardmesh.parallel.modes import OuterMode


class TargetCounter(OuterMode):
    """Notes each cross-entropy that gets a gradient. One that is only logged does not count."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[tuple[Any, ...]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if (func is F.cross_entropy or func is F.nll_loss) and result.requires_grad:
            given = dict(zip(("input", "target", "weight"), args, strict=False)) | (kwargs or {})
            self._calls.append((result, given["target"], given.get("weight"), given.get("ignore_index", -100)))
        return result

    def has_given(self, loss: Tensor) -> bool:
        """Whether the loss is a cross-entropy and nothing more."""
        return any(call[0] is loss for call in self._calls)

    def denominator(self, nodes: set[Any]) -> Tensor | None:
        """If there was exactly one among the loss's `nodes`: its targets, or their summed class weights."""
        calls = [call for call in self._calls if call[0].grad_fn in nodes]
        self._calls.clear()
        if len(calls) != 1:
            return None
        result, target, weight, ignored = calls[0]
        if (known := getattr(result, "_denominator", None)) is not None:
            return known
        if target.is_floating_point():
            return torch.full((), target.numel() // target.shape[min(target.ndim - 1, 1)], device=target.device)
        counts = target != ignored
        total = counts.sum() if weight is None else (weight[torch.where(counts, target, 0)] * counts).sum()
        return total.full_tensor() if isinstance(total, DTensor) else total
