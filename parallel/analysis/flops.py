"""The floating-point operations of a model's matmuls and convolutions, from a traced example."""

from __future__ import annotations

import math
from dataclasses import dataclass

from shardmesh.parallel.analysis.trace import Op, Trace, weight_behind


@dataclass(frozen=True)
class Flops:
    """For one token of a forward pass.

    Attributes:
        trained: In products with weights that are trained, which the backward pass does twice more.
        frozen: In products with other weights, which it does once more.
        attention: In products of activations, for each token of the row. Causal attention counts half.
    """

    trained: float
    frozen: float
    attention: float

    def of_row(self, length: int, with_backward: bool) -> float:
        pairs = self.attention * length
        return length * (
            3 * (self.trained + pairs) + 2 * self.frozen if with_backward else self.trained + self.frozen + pairs
        )


def count_flops(trace: Trace, rows: int, length: int) -> Flops:
    trained = frozen = attention = 0.0
    causal = {op.call for op in trace.ops if op.name == "tril" or getattr(op.call.module, "is_causal", None) is True}
    for op in trace.ops:
        if flops := flops_of(op):
            weights = [weight for x in op.inputs if len(x.shape) > 1 and (weight := weight_behind(x))]
            if not weights:
                attention += flops / 2 if op.call in causal or op.arguments.get("is_causal") else flops
            elif any(weight.requires_grad for weight in weights):
                trained += flops
            else:
                frozen += flops
    tokens = max(rows * length, 1)
    return Flops(trained / tokens, frozen / tokens, attention / tokens / max(length, 1))


def flops_of(op: Op) -> int:
    if op.name in ("mm", "addmm", "bmm", "baddbmm", "_grouped_mm"):
        left = op.inputs[op.name in ("addmm", "baddbmm")]
        return 2 * math.prod(op.outputs[0].shape) * left.shape[-1]
    if op.name == "convolution":
        positions = op.inputs[0] if op.arguments["transposed"] else op.outputs[0]
        return 2 * math.prod(positions.shape) * math.prod(op.inputs[1].shape[1:])
    if op.name.startswith("_scaled_dot_product"):
        query, key, value = (x.shape for x in op.inputs[:3])
        return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])
    return 0
