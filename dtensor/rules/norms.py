"""Normalization layers. They stay fused unless a dim that they take statistics over is split."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardmesh.dtensor.propagation.notation import Meta, Rule, factors, terms
from shardmesh.dtensor.propagation.piece import Piece
from shardmesh.dtensor.propagation.registry import Answer, aten_ops, rule
from shardmesh.dtensor.rules.blocks import aten, settled, wide, widened


def _mean(x: Any, dims: Sequence[int]) -> Any:
    return settled(x.mean(dims, True))


def _normalized(x: Any, dims: Sequence[int], eps: float, centred: bool = True) -> tuple[Any, Any, Any, Any]:
    """The normalized values, and the mean, variance and reciprocal deviation that gave them."""
    x = widened(x)
    mean = _mean(x, dims) if centred else None
    x = x if mean is None else x - mean
    variance = _mean(x.square(), dims)
    rstd = (variance + eps).rsqrt()
    return x * rstd, mean, variance, rstd


def _affine(x: Any, weight: Any, bias: Any, shape: Sequence[int]) -> Any:
    x = x if weight is None else x * widened(weight).view(shape)
    return x if bias is None else x + widened(bias).view(shape)


def _input_gradient(scaled: Any, normalized: Any, rstd: Any, dims: Sequence[int], centred: bool = True) -> Any:
    """From the output's gradient times the weight, with statistics that depend on the input."""
    grad = scaled - normalized * _mean(scaled * normalized, dims)
    return (grad - _mean(scaled, dims) if centred else grad) * rstd


def _summed_to(grad: Any, dims: Sequence[int], like: Any) -> Any:
    return (grad.sum(dims) if dims else grad).to(like.dtype)


def _trailing(x: Meta, normalized_shape: Sequence[int]) -> tuple[list[str], list[int]]:
    count = x.ndim - len(normalized_shape)
    return [*x.names()[:count], "*_"], list(range(count, x.ndim))


@rule(aten.native_layer_norm, *aten_ops("_fused_rms_norm.default"))
def layer_norm(x: Meta, normalized_shape: Sequence[int], *, op: Any, eps: float | None) -> Answer:
    rows, dims = _trailing(x, normalized_shape)
    centred = op.overloadpacket is aten.native_layer_norm
    if not x.is_split(dims):
        return factors(terms([rows, "?", "?"], [rows] * (2 + centred)))
    eps = torch.finfo(wide(x.dtype)).eps if eps is None else eps

    def rewrite(x: Any, *, weight: Any, bias: Any = None) -> tuple[Tensor, ...]:
        normalized, mean, _, rstd = _normalized(x, dims, eps, centred)
        out = _affine(normalized, weight, bias, normalized_shape).to(x.dtype)
        return (out, mean, rstd) if centred else (out, rstd)

    return rewrite


@rule(aten.native_layer_norm_backward, *aten_ops("_fused_rms_norm_backward"))
def layer_norm_backward(grad: Meta, x: Meta, normalized_shape: Sequence[int], *, output_mask: list[bool]) -> Answer:
    rows, dims = _trailing(x, normalized_shape)
    centred = len(output_mask) == 3
    if not x.is_split(dims):
        text = terms([rows] * (3 + centred) + ["?", "?"], [rows, "*_", "*_"])
        return factors(text, summed=" ".join(rows[:-1]))
    batch = list(range(dims[0]))

    def rewrite(grad: Any, x: Any, *, rstd: Any, weight: Any, mean: Any = None, bias: Any = None) -> tuple[Any, ...]:
        grad = widened(grad)
        normalized = (widened(x) - mean if centred else widened(x)) * rstd
        scaled = _affine(grad, weight, None, normalized_shape)
        makers = (
            lambda: _input_gradient(scaled, normalized, rstd, dims, centred).to(x.dtype),
            lambda: _summed_to(grad * normalized, batch, weight),
            lambda: _summed_to(grad, batch, bias),
        )
        return tuple(make() if wanted else None for make, wanted in zip(makers, output_mask, strict=False))

    return rewrite


@rule(aten.native_group_norm, aten.native_group_norm_backward)
def group_norm(*, group: int, output_mask: list[bool] | None = None) -> Rule:
    def local(piece: Piece, x: Tensor) -> Any:
        return piece.call(N=x.shape[0], C=x.shape[1], group=piece.size("g"))

    x, stats, affine = "n (g c) *_", "n g", "(g c)"
    forward = terms([x, affine, affine], [x, stats, stats])
    backward = terms([x, x, stats, stats, affine], [x, affine, affine])
    text, summed = (forward, "") if output_mask is None else (backward, "n")
    return factors(text, sizes={"g": group}, summed=summed, whole="c", nonempty="n g", local=local)


def _per_channel(x: Meta) -> tuple[list[int], list[int]]:
    return [0, *range(2, x.ndim)], [1, x.shape[1]] + [1] * (x.ndim - 2)


@rule(
    *aten_ops("""native_batch_norm cudnn_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training
    _batch_norm_with_update _batch_norm_no_update""")
)
def batch_norm(x: Meta, *, op: Any, results: list[Tensor], training: bool | None = None) -> Answer:
    """The statistics, the running ones too, are those of the whole batch."""
    dims, shape = _per_channel(x)
    count, extra = math.prod(x.shape[dim] for dim in dims), len(results) - 3
    training = "with_update" in op.name() if training is None else training

    def rewrite(
        x: Any,
        weight: Any,
        bias: Any,
        *,
        running_mean: Any = None,
        running_var: Any = None,
        momentum: float = 0.0,
        exponential_average_factor: float = 0.0,
        eps: float = 0.0,
        epsilon: float = 0.0,
    ) -> tuple[Tensor, ...]:
        rate, eps = momentum or exponential_average_factor, eps or epsilon  # cuDNN's forms name these differently.
        if training:
            normalized, mean, variance, rstd = _normalized(x, dims, eps)
            for running, seen in ((running_mean, mean), (running_var, variance * count / (count - 1))):
                if running is not None:
                    running.copy_(running * (1 - rate) + seen.view(-1) * rate)
            saved = [mean.view(-1), rstd.view(-1)]
        else:
            rstd = (widened(running_var) + eps).rsqrt()
            normalized = (widened(x) - running_mean.view(shape)) * rstd.view(shape)
            if x.is_cuda and "cudnn" not in op.name():  # Only torch's own CUDA kernel returns what it used.
                saved = [widened(running_mean).clone(), rstd]
            else:
                saved = [normalized.new_empty(0), normalized.new_empty(0)]
        reserve = [x.new_empty(0, dtype=torch.uint8)] * extra
        return _affine(normalized, weight, bias, shape).to(x.dtype), *saved, *reserve

    return rewrite if x.is_split() else factors("?, ?, ?, ?, ? -> ?, ?, ?, ?")


@rule(*aten_ops("native_batch_norm_backward cudnn_batch_norm_backward batch_norm_backward"))
def batch_norm_backward(
    *, input: Meta, train: bool = True, update: bool = True, eps: float = 0.0, output_mask: Sequence[bool] = (True,) * 3
) -> Answer:
    dims, shape = _per_channel(input)

    def rewrite(
        *,
        input: Any,
        weight: Any,
        running_mean: Any,
        running_var: Any,
        save_mean: Any,
        grad_out: Any = None,
        grad_output: Any = None,
        save_invstd: Any = None,
        save_var: Any = None,
    ) -> tuple[Any, ...]:
        grad = widened(grad_output if grad_out is None else grad_out)
        if by_batch := train and update:
            mean, rstd = save_mean, save_var if save_invstd is None else save_invstd  # Both are reciprocal deviations.
        else:
            mean, rstd = running_mean, (widened(running_var) + eps).rsqrt()
        rstd = widened(rstd).view(shape)
        normalized, scaled = (widened(input) - mean.view(shape)) * rstd, _affine(grad, weight, None, shape)
        like = input if weight is None else weight
        makers = (
            lambda: (_input_gradient(scaled, normalized, rstd, dims) if by_batch else scaled * rstd).to(input.dtype),
            lambda: _summed_to(grad * normalized, dims, like),
            lambda: _summed_to(grad, dims, like),
        )
        return tuple(make() if wanted else None for make, wanted in zip(makers, output_mask, strict=True))

    return rewrite
