"""Reductions. Over a split dim they accumulate as widely as on one device, and weigh uneven shards by their size."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardmesh.dtensor.movement.redistribute import identity
from shardmesh.dtensor.propagation.notation import Meta, Rule, factors, terms
from shardmesh.dtensor.propagation.piece import Piece
from shardmesh.dtensor.propagation.registry import Answer, aten_ops, rule
from shardmesh.dtensor.rules.blocks import aten, positions, settled, wide, widened

Dims = int | Sequence[int] | None


def reduction(x: Meta, dims: list[int], keepdim: bool, how: str | None, outputs: int = 1, **options: Any) -> Rule:
    """`dims` are reduced by `how`, or with None must be whole."""
    names = x.names()
    kept = ["_" if dim in dims else name for dim, name in enumerate(names) if keepdim or dim not in dims]
    reduced = {names[dim]: how for dim in dims if how}
    return factors(terms([names], [kept] * outputs), reduced=reduced, **options)


@rule(aten.sum, aten.nansum, aten.mean, aten.prod)
def accumulate(
    x: Meta, *, op: Any, results: list[Tensor], dim: Dims = None, keepdim: bool = False, dtype: Any = None
) -> Rule:
    name, dims, out = op.overloadpacket.__name__, x.dims(dim), results[0].dtype
    how = "product" if name == "prod" else "sum"
    if not x.is_split(dims) or (name != "mean" and wide(out) == out):
        return reduction(x, dims, keepdim, how, linear=[0] * (name in ("sum", "mean")))
    count = math.prod(x.shape[dim] for dim in dims)

    def local(piece: Piece, x: Tensor) -> Tensor:
        x = x.to(dtype) if dtype else x
        return x.sum(dims, keepdim, dtype=wide(out)) if name == "mean" else piece.call(x, dtype=wide(out))

    return reduction(x, dims, keepdim, how, local=local, then=lambda s: (s / count if name == "mean" else s).to(out))


@rule(aten.count_nonzero)
def count_nonzero(x: Meta, dim: Dims) -> Rule:
    return reduction(x, x.dims(dim), False, "sum")


@rule(aten.histc)
def histogram(x: Meta, bins: int, low: float, high: float) -> Answer:
    # With no range given, the bins follow the extremes of the whole tensor.
    return None if low == high else factors("*d -> _", summed="d")


@rule(aten.bincount.default)
def bin_counts(x: Meta, weights: Meta | None) -> Answer:
    """The result's size depends on the values. With that known, each rank counts its own part."""

    def counted(x: Tensor, weights: None, minlength: int) -> Tensor:
        low, high = torch.stack(x.aminmax()).tolist()
        if min(low, minlength) < 0:
            return torch.bincount(torch.tensor([low], device=x.device), None, minlength)  # For torch's error.
        return (index := x.long()).new_zeros(max(high + 1, minlength)).scatter_add(0, index, torch.ones_like(index))

    is_plain = weights is None and len(x.shape) == 1 and x.shape[0] and x.dtype in (torch.int32, torch.int64)
    return counted if is_plain else None


@rule(aten.any, aten.all, aten._is_any_true, aten._is_all_true)
def any_or_all(x: Meta, *, op: Any, dim: Dims = None, keepdim: bool = False) -> Rule:
    return reduction(x, [] if dim == [] else x.dims(dim), keepdim, "max" if "any" in op.name() else "min")


@rule(aten.amax, aten.amin, aten.max.default, aten.min.default)
def extreme(x: Meta, *, op: Any, dim: Dims = None, keepdim: bool = False) -> Rule:
    how = "max" if "max" in op.name() else "min"

    def local(piece: Piece, x: Tensor) -> Tensor:
        return piece.call() if x.numel() else x.new_full(piece.shape(), identity(how, x.dtype))

    return reduction(x, x.dims(dim), keepdim, how, local=local)


@rule(aten.aminmax)
def aminmax(x: Meta, *, dim: int | None, keepdim: bool) -> Answer:
    dims = x.dims(dim)
    return lambda x: ((x := settled(x)).amin(dims, keepdim), x.amax(dims, keepdim))


@rule(aten.max.dim, aten.min.dim, aten.argmax, aten.argmin)
def extreme_and_its_place(x: Meta, dim: int | None, keepdim: bool, *, op: Any, results: list[Tensor]) -> Answer:
    dims = x.dims(dim)
    if not x.is_split(dims):
        return reduction(x, dims, keepdim, None, len(results))
    shape, both = results[0].shape, len(results) == 2

    def rewrite(x: Any) -> Any:
        x = settled(x)
        best = settled(x.amax(dims, True) if "max" in op.name() else x.amin(dims, True))
        places = sum(positions(x, d) * math.prod(x.shape[e] for e in dims if e > d) for d in dims)
        # The first of equals wins, and a NaN beats every number.
        first = settled(torch.where((x == best) | (x != x), places, x.numel()).amin(dims, True)).view(shape)
        return (best.view(shape), first) if both else first

    return rewrite


@rule(*aten_ops("median.dim nanmedian.dim kthvalue.default mode.default"))
def order_statistic(x: Meta, *, dim: int, keepdim: bool) -> Rule:
    return reduction(x, x.dims(dim), keepdim, None, 2)


@rule(aten.var.correction, aten.std.correction, aten.var_mean.correction, aten.std_mean.correction)
def variance(x: Meta, dim: Dims, *, op: Any, correction: float | None, keepdim: bool, results: list[Tensor]) -> Answer:
    dims = x.dims(dim)
    if not x.is_split(dims):
        return reduction(x, dims, keepdim, None, len(results), nonempty=" ".join(x.names()))
    freedom = max(math.prod(x.shape[dim] for dim in dims) - (1 if correction is None else correction), 0)
    dtypes = [result.dtype for result in results]

    def rewrite(x: Any) -> Any:
        # Two passes: squaring before subtracting the mean would cancel most of the digits.
        x = widened(x)
        mean = settled(x.mean(dims, True))
        spread = settled((x - mean).abs().square().sum(dims, keepdim)) / freedom
        spread = (spread.sqrt() if "std" in op.name() else spread).to(dtypes[0])
        return (spread, mean.view(spread.shape).to(dtypes[1])) if len(dtypes) == 2 else spread

    return rewrite


@rule(aten.linalg_vector_norm)
def vector_norm(x: Meta, ord: float, dim: Dims, keepdim: bool, *, dtype: Any, results: list[Tensor]) -> Rule:
    dims, out = x.dims(dim), results[0].dtype
    if not x.is_split(dims):
        return reduction(x, dims, keepdim, None, nonempty=" ".join(x.names()) if ord < 0 or ord == math.inf else "")
    how = {math.inf: "max", -math.inf: "min"}.get(ord, "sum")
    power = ord if how == "sum" and ord != 0 else 1

    def local(piece: Piece, x: Tensor) -> Tensor:
        if x.numel() == 0:
            return x.new_full(piece.shape(), math.inf if how == "min" else 0, dtype=wide(out))
        return piece.call(dtype=wide(dtype or x.dtype)) ** power

    return reduction(x, dims, keepdim, how, local=local, then=lambda total: (settled(total) ** (1 / power)).to(out))


@rule(*aten_ops("norm.Scalar norm.ScalarOpt_dim norm.ScalarOpt_dtype norm.ScalarOpt_dim_dtype"))
def norm(x: Meta, p: float | None, *, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Answer:
    return lambda x: torch.linalg.vector_norm(x.to(dtype or x.dtype), 2 if p is None else p, dim or None, keepdim)


@rule(aten.dist)
def dist() -> Answer:
    return lambda a, b, p: torch.linalg.vector_norm(a - b, p)


@rule(aten.logsumexp)
def logsumexp(x: Meta, dim: Dims, keepdim: bool, *, results: list[Tensor]) -> Answer:
    dims, out = x.dims(dim), results[0].dtype
    if not x.is_split(dims) or out.is_complex or x.numel() == 0:
        return reduction(x, dims, keepdim, None)

    def rewrite(x: Any) -> Any:
        x = settled(x).to(wide(out))
        peak = settled(x.amax(dims, True)).nan_to_num(0, 0, 0)
        total = (x - peak).exp().sum(dims, True).log() + peak
        return (total if keepdim else total.squeeze(dims)).to(out)

    return rewrite
