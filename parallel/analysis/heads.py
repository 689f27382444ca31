"""Finds a model's output layers: products with a weight that widen their input, and that no other weight follows."""

from __future__ import annotations

from torch import nn

from shardmesh.parallel.analysis.layers import projection
from shardmesh.parallel.analysis.trace import Op, Trace, Value, values_in, weight_behind


def find_heads(model: nn.Module, blocks: list[str], trace: Trace | None) -> dict[str, list[str]]:
    """By the name of a module outside the blocks: the weights that its own code uses so, or none if it is a layer."""
    inside = {module for name in blocks for module in model.get_submodule(name).modules()}
    followed = set() if trace is None else _followed(trace)
    hidden = {call.name for call in (trace.calls if trace else ()) if not followed.isdisjoint(values_in(call.result))}
    heads: dict[str, list[str]] = {}
    for name, module in model.named_modules():
        if module not in inside and name not in hidden and (layer := projection(module)) is not None:
            shape = getattr(module, layer.weight).shape
            if shape[layer.out_dim] > shape[1 - layer.out_dim]:
                heads[name] = []
    for op in trace.ops if trace else ():
        if (weight := _widening_weight(op)) and op.outputs[0] not in followed:
            module = model.get_submodule(op.call.name)
            if module not in inside and projection(module) is None:
                heads.setdefault(op.call.name, []).append(weight)
    return heads


def _widening_weight(op: Op) -> str | None:
    widens = op.name in ("mm", "addmm") and op.inputs[-1].shape[1] > op.inputs[-1].shape[0]
    weight = weight_behind(op.inputs[-1]) if widens else None
    return weight.parameter if weight is not None and len(weight.shape) == 2 else None


def _followed(trace: Trace) -> set[Value]:
    """The values that reach a matrix of weights."""
    reaching: set[Value] = set()
    for op in reversed(trace.ops):
        has_matrix = any(len(weight.shape) > 1 for x in op.inputs if (weight := weight_behind(x)))
        if (has_matrix and len(op.inputs) > 1) or not reaching.isdisjoint(op.outputs):
            reaching.update(op.inputs)
    return reaching
