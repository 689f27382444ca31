"""Softmax. Over a split dim, such as a vocabulary, only each row's maximum and sum travel."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from shardmesh.dtensor.propagation.notation import Meta
from shardmesh.dtensor.propagation.registry import Answer, rule
from shardmesh.dtensor.rules.blocks import aten, settled, wide, widened
from shardmesh.dtensor.rules.scans import along


@rule(aten._softmax, aten._log_softmax, aten._safe_softmax)
def softmax(x: Meta, dim: int, *, op: Any, results: list[Tensor]) -> Answer:
    if not x.is_split(dim) or x.numel() == 0:
        return along(x, dim)
    out = results[0].dtype

    def rewrite(x: Any) -> Any:
        x = settled(x).to(wide(out))
        peak = settled(x.amax(dim, True))
        shifted = x - peak
        if op.overloadpacket is aten._log_softmax:
            return shifted.sub_(shifted.exp().sum(dim, True).log()).to(out)
        weights = shifted.exp_().div_(settled(shifted.sum(dim, True)))
        return (weights.masked_fill_(peak == -math.inf, 0) if op.overloadpacket is aten._safe_softmax else weights).to(
            out
        )

    return rewrite


@rule(aten._softmax_backward_data, aten._log_softmax_backward_data)
def softmax_backward(grad: Meta, output: Meta, dim: int, *, op: Any, results: list[Tensor]) -> Answer:
    if not (output.is_split(dim) or grad.is_split(dim)):
        return along(output, dim, inputs=2, linear=[0])
    out = results[0].dtype

    def rewrite(grad: Any, output: Any) -> Any:
        grad, output = widened(grad), widened(output)
        if op.overloadpacket is aten._log_softmax_backward_data:
            return (grad - output.exp() * settled(grad.sum(dim, True))).to(out)
        return (output * (grad - settled((grad * output).sum(dim, True)))).to(out)

    return rewrite
