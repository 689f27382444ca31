"""Ops that order or scan one dim. Where it is split, only each shard's total or its best candidates travel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardmesh.dtensor.propagation.notation import Meta, Rule, factors, terms
from shardmesh.dtensor.propagation.registry import Answer, aten_ops, rule
from shardmesh.dtensor.rules.blocks import aten, by_shard, settled, unsplit, wide
from shardmesh.dtensor.tensor import moved, wrap


def along(x: Meta, dims: int | Sequence[int], inputs: int = 1, outputs: int = 1, **options: Any) -> Rule:
    """Every tensor has the dims of `x`, of which `dims` stay whole."""
    names = ["_" if dim in x.dims(dims) else name for dim, name in enumerate(x.names())]
    return factors(terms([names] * inputs, [names] * outputs), **options)


def _in_runs(x: Meta, dim: int) -> bool:
    """Whether `dim` is split, with one run of it on each rank."""
    return x.is_split(dim) and len(x.sections[dim]) == 1


@rule(
    *aten_ops("""sort.default sort.stable cummax.default cummin.default logcumsumexp.default _logcumsumexp glu
    glu_backward linalg_cross""")
)
def over_one_dim(x: Meta, *, dim: int, inputs: int, results: list[Tensor]) -> Rule:
    return along(x, dim, inputs, len(results))


@rule(aten._fft_c2c, aten._fft_r2c, aten._fft_c2r)
def fft(x: Meta, dim: Sequence[int]) -> Rule:
    return along(x, dim, nonempty=" ".join(x.names()))


@rule(aten.searchsorted.Tensor)
def searchsorted(boundaries: Meta) -> Rule:
    return factors("?, *d, ? -> *d" if boundaries.ndim == 1 else "*b _, *b n, *b _ -> *b n")


@rule(aten.cumsum.default, aten.cumprod.default)
def running(x: Meta, dim: int, *, op: Any, results: list[Tensor]) -> Answer:
    adds, out = "sum" in op.name(), results[0].dtype
    if not _in_runs(x, dim):
        return along(x, dim, linear=[0] * adds)
    dim = x.dim(dim)
    scan, total, join = (torch.cumsum, torch.sum, torch.add) if adds else (torch.cumprod, torch.prod, torch.mul)

    def rewrite(x: Any) -> Any:
        x = settled(x).to(out)
        local = x._current().to(wide(out))
        totals = by_shard(total(local, dim, keepdim=True), x, dim)
        through = scan(unsplit(totals, dim), dim)
        before: Any = torch.full_like(through.narrow(dim, 0, 1), 0 if adds else 1)
        before = torch.cat([before, through.narrow(dim, 0, through.shape[dim] - 1)], dim)
        result = join(scan(local, dim), moved(before, totals._layout)._local_tensor).to(out)
        return wrap(result.contiguous(), x._layout.contiguous())

    return rewrite


@rule(aten.topk)
def topk(x: Meta, k: int, dim: int, largest: bool) -> Answer:
    if not _in_runs(x, dim) or not 0 < k * x.parts[dim] < x.shape[dim]:
        return along(x, dim, outputs=2)
    dim = x.dim(dim)

    def rewrite(x: Any) -> Any:
        x = settled(x)
        layout = x._layout
        if layout.local_shape_at([size - 1 for size in layout.mesh.shape])[dim] < k:
            return unsplit(x, dim).topk(k, dim, largest)
        values, places = x._current().topk(k, dim, largest)
        places += layout.ranges()[dim][0].start
        values, chosen = unsplit(by_shard(values, x, dim), dim).topk(k, dim, largest)
        return values, unsplit(by_shard(places, x, dim), dim).gather(dim, chosen)

    return rewrite
