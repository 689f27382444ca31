"""Views, their `_copy` forms and their gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardmesh.dtensor.propagation.notation import Meta, Rule, factors, terms
from shardmesh.dtensor.propagation.piece import Piece
from shardmesh.dtensor.propagation.registry import Answer, aten_ops, rule
from shardmesh.dtensor.rules.blocks import aten


def with_copies(names: str) -> list[Any]:
    """The named views and their `_copy` forms."""
    copies = [".".join([parts[0] + "_copy", *parts[1:]]) for name in names.split() if (parts := name.split("."))]
    return aten_ops(" ".join([names, *copies]))


def rearranged(text: str, **options: Any) -> Rule:
    """The rule of an op that only copies or views values of its first input."""
    return factors(text, linear=[0], copies=True, **options)


@rule(*with_copies("alias detach lift_fresh"))
def alias() -> Rule:
    return rearranged("*d -> *d")


@rule(*with_copies("_conj _neg_view"))
def lazy_sign() -> Rule:
    return factors("*d -> *d", linear=[0])


@rule(*with_copies("view_as_real"))
def view_as_real() -> Rule:
    return factors("*d -> *d _")


@rule(*with_copies("view_as_complex"))
def view_as_complex() -> Rule:
    return factors("*d _ -> *d")


@rule(*with_copies("view.dtype"))
def reinterpret(x: Meta, dtype: torch.dtype) -> Rule:
    return factors("*d -> *d" if dtype.itemsize == x.dtype.itemsize else "*d _ -> *d _")


@rule(*with_copies("view.default"), aten._unsafe_view, aten._reshape_copy, aten._reshape_alias)
def reshape(x: Meta, *, op: Any, results: list[Tensor]) -> Rule:
    def local(piece: Piece, x: Tensor) -> Tensor:
        if op.overloadpacket in (aten.view, aten._reshape_alias):
            return x.view(piece.shape())
        return x.reshape(piece.shape()) if op.overloadpacket is aten._unsafe_view else piece.call(size=piece.shape())

    if x.shape == results[0].shape:
        return rearranged("*d -> *d", local=local)
    before, after, sizes = common_factors(x.shape, results[0].shape)
    sides = ([f"({' '.join(names)})" if names else "_" for names in side] for side in (before, after))
    return rearranged(terms([next(sides)], [next(sides)]), sizes=sizes, local=local)


def common_factors(a: Sequence[int], b: Sequence[int]) -> tuple[list[list[str]], list[list[str]], dict[str, int]]:
    """Two shapes of one tensor as products of factors. Those on both sides are the ones that a reshape keeps."""
    names: list[list[list[str]]] = [[[] for _ in a], [[] for _ in b]]
    sizes: dict[str, int] = {}
    left = [[*a, 1], [*b, 1]]
    at = [0, 0]

    def take(size: int, *sides: int) -> None:
        sizes[name := f"f{len(sizes)}"] = size
        for side in sides:
            names[side][at[side]].append(name)
            left[side][at[side]] //= size
            at[side] += int(bool(left[side][at[side]] == 1))

    while math.prod(a) != 0 and at[0] < len(a) and at[1] < len(b):
        x, y = left[0][at[0]], left[1][at[1]]
        if bool(x == 1) != bool(y == 1):
            at[0 if x == 1 else 1] += 1
        elif x == y or x % y == 0 or y % x == 0:
            take(x if x == y or y % x == 0 else y, 0, 1)
        elif (common := math.gcd(int(x), int(y))) > 1:
            take(common, 0, 1)
        else:
            # The dims cut across each other until they next end at the same element.
            passed = [1, 1]
            while passed == [1, 1] or passed[0] != passed[1]:
                side = 0 if passed[0] <= passed[1] else 1
                passed[side] *= left[side][at[side]]
                take(left[side][at[side]], side)
    return names[0], names[1], sizes


@rule(*with_copies("unsqueeze"))
def unsqueeze(x: Meta, dim: int) -> Rule:
    dims = x.names()
    return rearranged(terms([dims], [[*dims[: dim % (x.ndim + 1)], "_", *dims[dim % (x.ndim + 1) :]]]))


@rule(*with_copies("squeeze"))
def squeeze(x: Meta, *, op: Any, dim: int | Sequence[int] | None = None) -> Rule:
    # A shard of size 1 must not be taken for a dim of size 1.
    gone = [] if dim == [] else [d for d in x.dims(dim) if x.shape[d] == 1]
    kept = [name for d, name in enumerate(x.names()) if d not in gone]
    form = aten.squeeze_copy.dims if op.overloadpacket is aten.squeeze_copy else aten.squeeze.dims
    return rearranged(terms([x.names()], [kept]), local=lambda piece, x: form(x, gone))


@rule(*with_copies("permute"))
def permute(x: Meta, dims: Sequence[int]) -> Rule:
    return rearranged(terms([x.names()], [[x.names()[dim] for dim in dims]]))


@rule(*with_copies("transpose.int t"))
def transpose(x: Meta, *, dim0: int = 0, dim1: int = -1) -> Rule:
    dims = list(range(x.ndim))
    if dims:
        dims[dim0], dims[dim1] = dims[dim1], dims[dim0]
    return permute(x, dims)


@rule(*with_copies("expand"))
def expand(x: Meta, *, results: list[Tensor]) -> Rule:
    shape = results[0].shape
    dims = [
        name if size == new else "_"
        for name, size, new in zip(x.names(), x.shape, shape[len(shape) - x.ndim :], strict=True)
    ]
    text = terms([dims], [["_"] * (len(shape) - x.ndim) + dims])
    return rearranged(text, local=lambda piece: piece.call(size=piece.shape()))


@rule(aten.repeat)
def repeat(x: Meta, repeats: Sequence[int]) -> Answer:
    if 0 in repeats:
        return None
    new = len(repeats) - x.ndim
    out = ["_"] * new + [f"(times{dim} {name})" for dim, name in enumerate(x.names())]
    return rearranged(terms([x.names()], [out]), sizes={f"times{dim}": n for dim, n in enumerate(repeats[new:])})


@rule(*with_copies("select.int"))
def select(x: Meta, dim: int) -> Rule:
    return rearranged("*pre n *post -> *pre *post", at={"n": dim})


@rule(*with_copies("unbind.int"))
def unbind(x: Meta, dim: int) -> Rule:
    return rearranged(terms(["*pre n *post"], ["*pre *post"] * x.shape[dim]), at={"n": dim})


@rule(aten.select_backward)
def select_backward(grad: Meta, sizes: Sequence[int], dim: int) -> Rule:
    dims, at = grad.names(), dim % len(sizes)
    return factors(terms([dims], [[*dims[:at], "_", *dims[at:]]]), local=_in_local_sizes)


@rule(aten.slice_backward)
def slice_backward(grad: Meta, sizes: Sequence[int], dim: int, start: int, end: int, step: int) -> Rule:
    if grad.shape == tuple(sizes):
        return factors("*d -> *d", linear=[0], local=lambda piece, grad: grad.clone())
    if step > 1 and 0 <= start < step and end >= sizes[dim] == grad.shape[dim] * step:
        names = grad.names()
        spread = [f"({name} step)" if other == grad.dim(dim) else name for other, name in enumerate(names)]
        return factors(terms([names], [spread]), sizes={"step": step}, whole="step", local=_in_local_sizes)
    return factors("*pre n *post -> *pre _ *post", at={"n": dim}, local=_in_local_sizes)


def _in_local_sizes(piece: Piece) -> Tensor:
    return piece.call(input_sizes=piece.shape())


def _off_diagonal(ndim: int, dim1: int, dim2: int) -> tuple[list[str], list[str]]:
    dims = ["_" if dim in (dim1 % ndim, dim2 % ndim) else f"d{dim}" for dim in range(ndim)]
    return dims, [*(name for name in dims if name != "_"), "_"]


@rule(*with_copies("diagonal.default"))
def diagonal(x: Meta, offset: int, dim1: int, dim2: int) -> Rule:
    matrix, line = _off_diagonal(x.ndim, dim1, dim2)
    return rearranged(terms([matrix], [line]))


@rule(aten.diag_embed, aten.diagonal_backward)
def diag_embed(x: Meta, *, dim1: int, dim2: int, input_sizes: Sequence[int] | None = None) -> Rule:
    matrix, line = _off_diagonal(x.ndim + 1, dim1, dim2)
    return factors(terms([line], [matrix]), local=None if input_sizes is None else _in_local_sizes)


@rule(*with_copies("unfold"))
def unfold(x: Meta, dim: int) -> Rule:
    return rearranged("*pre n *post -> *pre _ *post _", at={"n": dim})


@rule(aten.unfold_backward)
def unfold_backward(grad: Meta, sizes: Sequence[int], dim: int) -> Answer:
    if not sizes:
        return None
    return factors("*pre n *post _ -> *pre _ *post", at={"n": dim % len(sizes)}, local=_in_local_sizes)


@rule(aten.tril, aten.triu)
def triangle(x: Meta, diagonal: int, *, op: Any) -> Rule:
    def local(piece: Piece, x: Tensor) -> Tensor:
        above = piece.indices("cols", x.device) - piece.indices("rows", x.device)[:, None]
        return x.masked_fill(above > diagonal if "tril" in op.name() else above < diagonal, 0)

    return factors("*b rows cols -> *b rows cols", linear=[0], local=local if x.is_split([-2, -1]) else None)


@rule(aten.flip, aten.roll)
def reorder(x: Meta, *, dims: Sequence[int], shifts: Sequence[int] | None = None) -> Rule:
    moved = x.dims(dims) if dims or shifts is not None else []
    names = ["_" if dim in moved else name for dim, name in enumerate(x.names())]
    return rearranged(terms([names], [names]))


@rule(*with_copies("as_strided"), aten.as_strided_scatter)
def as_strided(x: Meta, *, storage_offset: int | None) -> Answer:
    def local(piece: Piece) -> Tensor:
        if storage_offset is not None or not piece._layout().is_dense:
            raise NotImplementedError(
                "as_strided addresses a tensor's storage, which a sharded tensor does not have; use full_tensor() first"
            )
        return piece.call()

    return factors("?, ? -> ?", local=local)
