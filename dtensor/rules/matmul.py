"""Matrix products. `matmul`, `linear`, `einsum` and `tensordot` reach us as these and views."""

from __future__ import annotations

from typing import Any

import torch

from shardmesh.dtensor.propagation.notation import Meta, Rule, factors, terms
from shardmesh.dtensor.propagation.piece import Piece
from shardmesh.dtensor.propagation.registry import Answer, aten_ops, rule
from shardmesh.dtensor.propagation.schema import leaves
from shardmesh.dtensor.rules.blocks import aten, wide, widened

_PRODUCTS = {
    "mm": ("rows inner, inner cols", "rows cols"),
    "_int_mm": ("rows inner, inner cols", "rows cols"),
    "bmm": ("batch rows inner, batch inner cols", "batch rows cols"),
    "mv": ("rows inner, inner", "rows"),
}
_WITH_ADDEND = {
    "addmm": _PRODUCTS["mm"],
    "baddbmm": _PRODUCTS["bmm"],
    "addbmm": ("stack rows inner, stack inner cols", "rows cols"),
    "addmv": _PRODUCTS["mv"],
    "addr": ("rows, cols", "rows cols"),
}


@rule(*aten_ops(" ".join(_PRODUCTS)))
def product(*, op: Any) -> Rule:
    return factors(" -> ".join(_PRODUCTS[op.overloadpacket.__name__]), summed="inner", linear=[0, 1])


@rule(aten.dot, aten.vdot)
def dot(a: Meta, b: Meta, *, op: Any) -> Answer:
    dtype = a.dtype
    if wide(dtype) != dtype and (a.is_split() or b.is_split()):
        # A matmul's terms are too large to send wide, but this is one number.
        return lambda a, b: op(widened(a), widened(b)).to(dtype)
    return factors("inner, inner -> ", summed="inner", linear=[0, 1])


@rule(*aten_ops(" ".join(_WITH_ADDEND)))
def product_plus(addend: Meta, *, op: Any, results: list[torch.Tensor]) -> Rule:
    inputs, output = _WITH_ADDEND[op.overloadpacket.__name__.removesuffix("_")]
    broadcast = output.split()[len(output.split()) - addend.ndim :]
    text = terms([broadcast, inputs], [output])
    # Given an empty matrix, `addmv` returns its addend without broadcasting it.
    nonempty = "rows inner" if output == "rows" and addend.shape != results[0].shape else ""
    return factors(text, summed="inner stack", addends=[0], linear=[(0, 1), (0, 2)], nonempty=nonempty)


@rule(*aten_ops("_scaled_mm _scaled_mm_v2"))
def scaled_mm(a: Meta, b: Meta, *, scale_a: Any, scale_b: Any, results: list[torch.Tensor]) -> Answer:
    scales = leaves([scale_a, scale_b])
    # The kernels want these two dims in multiples of 16.
    sizes = {"k": 16 if a.shape[1] % 16 == 0 else 1, "n": 16 if b.shape[1] % 16 == 0 else 1}
    if len(scales) == 2 and all(scale.numel() == 1 for scale in scales):
        scaling = "?, ?"
    elif [scale.shape for scale in scales] == [(a.shape[0], 1), (1, b.shape[1])]:
        scaling = "rows _, _ (cols n)"
    else:
        return None
    return factors(
        f"rows (inner k), (inner k) (cols n), {scaling}, (cols n), ? -> rows (cols n)",
        sizes=sizes,
        summed="inner" if results[0].dtype.itemsize > 1 else "",
        whole="n",
        nonempty="rows inner cols",
        addends=[4],
    )


@rule(aten._grouped_mm)
def grouped_mm(a: Meta, b: Meta, *, bias: Meta | None = None) -> Answer:
    # The offsets count along a dim that holds all the groups, so that dim stays whole. After each text come the
    # dims of `a` and `b` that may be dense in memory: CUDA's kernel takes groups of any size only along a strided one.
    forms = {
        (2, 3): ("_ inner, _ inner cols, ?, ? -> _ cols", [1], [2, 1]),
        (3, 2): ("_ rows inner, inner _, ?, ? -> rows _", [2, 1], [0]),
        (2, 2): ("rows _, _ cols, ?, ? -> _ rows cols", [0], [1]),
        (3, 3): ("groups rows inner, groups inner cols, ?, ? -> groups rows cols", [2, 1], [2, 1]),
    }
    if (a.ndim, b.ndim) not in forms or bias is not None:
        return None
    text, dense_a, dense_b = forms[a.ndim, b.ndim]

    def local(piece: Piece, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return piece.call(_aligned(a, dense_a), _aligned(b, dense_b))

    return factors(text, summed="inner", nonempty="groups rows inner cols", local=local)


def _aligned(x: torch.Tensor, dense: list[int]) -> torch.Tensor:
    """`x`, dense along one of these dims and with every line on a 16-byte boundary, which a shard may lack."""
    multiple = 16 // x.itemsize
    for dim in dense:
        steps = [step for other, step in enumerate(x.stride()) if other != dim]
        on_boundaries = all(step % multiple == 0 for step in (x.storage_offset(), *steps))
        if x.stride(dim) == 1 and min(steps) >= x.shape[dim] and on_boundaries:
            return x
    lines = x.transpose(dense[0], -1)
    padded = x.new_zeros(*lines.shape[:-1], lines.shape[-1] + -lines.shape[-1] % multiple)
    return padded[..., : lines.shape[-1]].copy_(lines).transpose(dense[0], -1)


@rule(aten.trace)
def trace(x: Meta) -> Answer:
    return lambda x: x.tril().triu().sum()
