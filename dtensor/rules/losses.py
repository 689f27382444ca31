"""Losses. A mean divides by the size, or the weight, of the whole batch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from shardmesh.dtensor.propagation.notation import Meta, Rule, factors, terms
from shardmesh.dtensor.propagation.piece import Piece
from shardmesh.dtensor.propagation.registry import Answer, aten_ops, rule
from shardmesh.dtensor.rules.blocks import aten, settled, wide, widened

NONE, MEAN, SUM = range(3)
_ELEMENTWISE = ["mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss", "binary_cross_entropy"]


@rule(*aten_ops(" ".join(_ELEMENTWISE)), aten.binary_cross_entropy_with_logits)
def elementwise_loss(x: Meta, target: Meta, *, reduction: int, inputs: int, results: list[Tensor]) -> Rule:
    if reduction == NONE:
        return factors(terms(["*d"] * inputs, ["*d"]))
    out = results[0].dtype
    count = torch.broadcast_shapes(x.shape, target.shape).numel() if reduction == MEAN else 1
    return factors(
        terms(["*d"] * inputs, [""]),
        summed="d",
        local=lambda piece: piece.call(reduction=NONE).sum(dtype=wide(out)),
        then=lambda total: (total / count).to(out),
    )


@rule(*aten_ops(" ".join(f"{name}_backward" for name in _ELEMENTWISE)))
def elementwise_loss_backward(grad: Meta, x: Meta, *, reduction: int, inputs: int) -> Rule:
    def local(piece: Piece, grad: Tensor, mine: Tensor) -> Tensor:
        # The kernel divides by the local size. Correcting it afterwards keeps a small float16 gradient from underflow.
        return piece.call().mul_(mine.numel() / max(x.numel(), 1))

    return factors(terms(["*d"] * inputs, ["*d"]), local=local if reduction == MEAN else None)


def _picked(x: Any, target: Any, weight: Any, ignore_index: int) -> tuple[int, Any, Any, Any]:
    """The dim of the classes, and for each sample: whether it counts, its class, and its weight."""
    dim = min(x.ndim - 1, 1)
    target = settled(target).long().view(()) if x.ndim == 1 else settled(target).long()
    counts = target != ignore_index
    classes = torch.where(counts, target, 0)
    weights = counts.to(wide(x.dtype)) if weight is None else torch.where(counts, widened(weight[classes]), 0)
    return dim, counts, classes.unsqueeze(dim), weights


@rule(aten.nll_loss_forward, aten.nll_loss2d_forward)
def nll_loss() -> Answer:
    def rewrite(x: Any, target: Any, weight: Any, reduction: int, ignore_index: int) -> tuple[Tensor, Tensor]:
        dim, counts, classes, weights = _picked(x, target, weight, ignore_index)
        losses = torch.where(counts, -widened(x.gather(dim, classes).squeeze(dim)) * weights, 0)
        if reduction == NONE and x.ndim > 1:
            return losses.to(x.dtype), x.new_zeros(())
        total = settled(weights.sum())
        loss = losses.sum() / total if reduction == MEAN else losses.sum()
        return loss.to(x.dtype), total.to(x.dtype)

    return rewrite


@rule(aten.nll_loss_backward, aten.nll_loss2d_backward)
def nll_loss_backward() -> Answer:
    def rewrite(grad: Any, x: Any, target: Any, weight: Any, reduction: int, ignore_index: int, total: Any) -> Tensor:
        dim, counts, classes, weights = _picked(x, target, weight, ignore_index)
        grad = widened(grad) / widened(total) if reduction == MEAN else widened(grad)
        each = torch.where(counts, -grad * weights, 0).to(x.dtype)
        return torch.zeros_like(x).scatter(dim, classes, each.reshape(classes.shape))

    return rewrite
