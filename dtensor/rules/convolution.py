"""Convolutions: split by batch, by groups, or by either side's channels."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import torch

from shardmesh.dtensor.propagation.notation import Meta, Rule, factors, terms
from shardmesh.dtensor.propagation.piece import Piece
from shardmesh.dtensor.propagation.registry import rule
from shardmesh.dtensor.rules.blocks import aten

_INPUT, _OUTPUT, _BIAS = "batch (g ins) *_", "batch (g outs) *_", "(g outs)"


def _rule(text: str, weight: Meta, transposed: bool, groups: int, **options: Any) -> Rule:
    first, second = weight.shape[0] // groups, weight.shape[1]
    ins, outs = (first, second) if transposed else (second, first)
    text = text.replace("weight", "(g ins) outs *_" if transposed else "(g outs) ins *_")
    return factors(text, sizes={"g": groups, "ins": ins, "outs": outs}, nonempty="g ins outs", **options)


@rule(aten.convolution)
def convolution(*, weight: Meta, transposed: bool, groups: int) -> Rule:
    def local(piece: Piece) -> Any:
        return piece.call(groups=piece.size("g"))

    text = terms([_INPUT, "weight", _BIAS], [_OUTPUT])
    return _rule(text, weight, transposed, groups, summed="ins", addends=[2], local=local)


@rule(aten.convolution_backward)
def convolution_backward(*, weight: Meta, transposed: bool, groups: int) -> Rule:
    def local(piece: Piece, grad: Any) -> Any:
        # In torch 2.13, oneDNN corrupts the heap for a lone channel whose kernel is longer than its input.
        is_lone = grad.is_cpu and groups > 1 and grad.shape[1] == 1
        with torch.backends.mkldnn.flags(False, None, None, None) if is_lone else nullcontext():
            return piece.call(groups=piece.size("g"), bias_sizes=[grad.shape[1]])

    text = terms([_OUTPUT, _INPUT, "weight"], [_INPUT, "weight", _BIAS])
    return _rule(text, weight, transposed, groups, summed="batch outs", local=local)
