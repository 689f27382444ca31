"""Reads and writes at given positions.

Along a split dim, each rank serves the positions that it holds. A read gives zeros for the others, and so is a pending
sum. A write sends the others to a spare row, which is then dropped.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardmesh.dtensor.autograd.plain_operands import has_values
from shardmesh.dtensor.movement.redistribute import identity
from shardmesh.dtensor.propagation.notation import Meta, Mismatch, Rule, factors, terms
from shardmesh.dtensor.propagation.piece import Piece
from shardmesh.dtensor.propagation.registry import Answer, aten_ops, rule
from shardmesh.dtensor.rules.blocks import aten, settled


def _with_spare(x: Tensor, dim: int) -> Tensor:
    return torch.cat([x, x.new_zeros([1 if other == dim else size for other, size in enumerate(x.shape)])], dim)


def _located(piece: Piece, x: Tensor, dim: int, index: Tensor, op: Callable[..., Tensor]) -> Tensor:
    local = piece.locate("n", index.to(x.device))
    if not x.is_cuda and has_values(local) and ((local < 0) | (local > x.shape[dim])).any():
        # Have torch raise its error with the sizes that the user knows.
        op(x.new_zeros(()).expand(*x.shape[:dim], piece._layout().shape[dim], *x.shape[dim + 1 :]), index)
    return local


def _read(piece: Piece, x: Tensor, dim: int, index: Tensor, read: Callable[..., Tensor], after: int) -> Tensor:
    """`read(x, positions)` for the factor `n`. The output has `after` dims behind those of the index."""
    if not piece.is_split("n"):
        return read(x, index)
    local = _located(piece, x, dim, index, read)
    elsewhere = local == x.shape[dim]
    values = read(x if x.shape[dim] else _with_spare(x, dim), local.masked_fill(elsewhere, 0))
    return values.masked_fill_(elsewhere.view((*elsewhere.shape, *[1] * after)), identity("sum", x.dtype))


def _write(piece: Piece, x: Tensor, dim: int, index: Tensor, write: Callable[..., Tensor]) -> Tensor:
    if not piece.is_split("n"):
        return write(x, index)
    return write(_with_spare(x, dim), _located(piece, x, dim, index, write)).narrow(dim, 0, x.shape[dim])


def _from_the_front(index: Tensor, size: int) -> Tensor:
    return torch.where((index < 0) & (index >= -size), index + size, index)


@rule(aten.embedding)
def embedding() -> Rule:
    def local(piece: Piece, weight: Tensor, indices: Tensor) -> Tensor:
        return _read(piece, weight, 0, indices, piece.call, 1)

    return factors("n width, *tokens -> *tokens width", summed="n", linear=[0], local=local)


@rule(aten.embedding_dense_backward)
def embedding_backward(*, scale_grad_by_freq: bool) -> Rule:
    return factors("*tokens width, *tokens -> _ width", summed="" if scale_grad_by_freq else "tokens", nonempty="width")


@rule(aten.index_select.default)
def index_select(x: Meta, dim: int, index: Meta) -> Rule:
    dim = x.dim(dim)

    def local(piece: Piece, x: Tensor, _: int, index: Tensor) -> Tensor:
        return _read(piece, x, dim, index, lambda x, index: x.index_select(dim, index), x.ndim - 1 - dim)

    picks = "picks" if index.ndim else ""
    text = f"*pre n *post, {picks} -> *pre {picks or '_'} *post"
    return factors(text, at={"n": dim}, summed="n", linear=[0], local=local)


def _aligned(dim: int, *tensors: Meta) -> list[str]:
    """The dims of gather and scatter. Their index may be smaller than the other tensors, and then stays whole."""
    if len({x.ndim for x in tensors}) > 1:
        raise Mismatch
    same = [all(size == sizes[0] for size in sizes) for sizes in zip(*(x.shape for x in tensors), strict=True)]
    return ["{}" if other == dim else f"d{other}" if same[other] else "_" for other in range(len(same))]


@rule(aten.gather.default)
def gather(x: Meta, dim: int, index: Meta) -> Rule:
    dim = x.dim(dim)
    dims = " ".join(_aligned(dim, x, index))

    def local(piece: Piece, x: Tensor, _: int, index: Tensor) -> Tensor:
        return _read(piece, x, dim, index, lambda x, index: x.gather(dim, index), 0)

    text = terms([dims.format("n"), dims.format("picks")], [dims.format("picks")])
    return factors(text, summed="n", linear=[0], local=local)


def _writing(x: Meta, dim: int, text: str, adds: bool, wraps: bool = False) -> Rule:
    def local(piece: Piece, mine: Tensor, _: int, index: Tensor) -> Tensor:
        index = _from_the_front(index, x.shape[dim]) if wraps else index
        return _write(piece, mine, dim, index, lambda x, index: piece.call(x, index=index))

    # Unless the op runs through `local`, the solver must not move a split to `n`.
    options: dict[str, Any] = {"local": local} if x.is_split(dim) else {"whole": "n"}
    return factors(text, summed="picks" if adds else "", addends=[0] * adds, **options)


@rule(aten.scatter, aten.scatter_add, aten.scatter_reduce)
def scatter(x: Meta, dim: int, index: Meta, *, op: Any, src: Meta | None = None) -> Rule:
    dim = x.dim(dim)
    dims = " ".join(_aligned(dim, x, index, src or index))
    picks = dims.format("picks" if src is None or src.shape[dim] == index.shape[dim] else "_")
    return _writing(x, dim, terms([dims.format("n"), picks, picks], [dims.format("n")]), "scatter_add" in op.name())


@rule(aten.index_add, aten.index_copy, aten.index_reduce, aten.index_fill)
def index_write(x: Meta, dim: int, index: Meta, *, op: Any, source: Meta | None = None) -> Rule:
    dim = x.dim(dim)
    dims, picks = " ".join(_aligned(dim, x, source or x)), "picks" if index.ndim else ""
    text = terms([dims.format("n"), picks, dims.format(picks or "_") if source else "?"], [dims.format("n")])
    return _writing(x, dim, text, "index_add" in op.name(), wraps=source is None)


class _Indexed:
    """The dims of `x[indices]`. `only` is the indexed dim, if there is just one, of integers."""

    def __init__(self, x: Meta, indices: Sequence[Meta | None]) -> None:
        masks = [index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices]
        spans = [index.ndim if index and mask else 1 for index, mask in zip(indices, masks, strict=True)]
        taken = [index is not None for index, span in zip(indices, spans, strict=True) for _ in range(span)]
        dims = [dim for dim, is_taken in enumerate(taken) if is_taken]
        if not dims or 0 in spans or len(taken) > x.ndim:
            raise Mismatch
        self.only = dims[0] if len(dims) == 1 and not any(masks) else None
        self.x = ["n" if dim == self.only else "_" if dim in dims else name for dim, name in enumerate(x.names())]
        rank = max(1 if mask else index.ndim for index, mask in zip(indices, masks, strict=True) if index)
        self.picks = ["_" if any(masks) else f"pick{dim}" for dim in range(rank)]
        self.indices = ["?" if index is None or any(masks) else self.picks[rank - index.ndim :] for index in indices]
        rest = [name for dim, name in enumerate(self.x) if dim not in dims]
        at = dims[0] if dims == list(range(dims[0], dims[-1] + 1)) else 0
        self.result = rest[:at] + self.picks + rest[at:]


@rule(*aten_ops("index.Tensor _unsafe_index.Tensor"))
def index(x: Meta, indices: Sequence[Meta | None]) -> Rule:
    dims = _Indexed(x, indices)
    text, at = terms([dims.x, *dims.indices], [dims.result]), dims.only
    if at is None or not x.is_split(at):
        return factors(text, linear=[0], copies=True)

    def local(piece: Piece, mine: Tensor, indices: list[Any]) -> Tensor:
        index = _from_the_front(indices[at], x.shape[at])
        return _read(piece, mine, at, index, lambda x, index: piece.call(x, [None] * at + [index]), x.ndim - 1 - at)

    return factors(text, summed="n", linear=[0], local=local)


@rule(*aten_ops("index_put.default _index_put_impl.default _unsafe_index_put.default"))
def index_put(x: Meta, indices: Sequence[Meta | None], values: Meta, accumulate: bool) -> Answer:
    mask = indices[0]
    if len(indices) == 1 and mask and mask.dtype == torch.bool and values.ndim == 0 and not accumulate:
        shape = (*mask.shape, *[1] * (x.ndim - mask.ndim))
        fits = mask.shape == x.shape[: mask.ndim] and values.dtype == x.dtype
        return (lambda x, indices, value: torch.where(indices[0].view(shape), value, x)) if fits else None
    dims = _Indexed(x, indices)
    at, extra = dims.only, values.ndim - len(dims.result)

    def local(piece: Piece, mine: Tensor, indices: list[Any]) -> Tensor:
        assert at is not None
        index = _from_the_front(indices[at], x.shape[at])
        return _write(piece, mine, at, index, lambda x, index: piece.call(x, [None] * at + [index]))

    given = ["_"] * extra + dims.result if extra >= 0 else dims.result[-extra:]
    options: dict[str, Any] = {"local": local} if at is not None and x.is_split(at) else {"whole": "n"}
    text = terms([dims.x, *dims.indices, given], [dims.x])
    return factors(text, summed=" ".join(dims.picks) if accumulate else "", addends=[0] * accumulate, **options)


def _true_before(mask: Any) -> Any:
    """For each element, how many that are true come before it in row-major order."""
    counts = settled(mask).long()
    before = torch.zeros_like(counts)
    for dim in reversed(range(mask.ndim)):
        before = before + (counts.cumsum(dim) - counts)
        counts = settled(counts.sum(dim, True)) if dim else counts
    return before


@rule(aten.masked_scatter)
def masked_scatter(x: Meta, mask: Meta, source: Meta) -> Answer:
    def rewrite(x: Any, mask: Any, source: Any) -> Tensor:
        mask = mask.expand(torch.broadcast_shapes(x.shape, mask.shape))
        if has_values(mask._local_tensor) and not mask.is_cuda and mask.sum().item() > source.numel():
            raise RuntimeError("Number of elements of source < number of ones in mask")
        return torch.where(mask, source.reshape(-1)[torch.where(mask, _true_before(mask), 0)], x)

    return rewrite if source.numel() else None


@rule(aten.masked_scatter_backward)
def masked_scatter_backward(grad: Meta, mask: Meta, sizes: Sequence[int]) -> Answer:
    def rewrite(grad: Any, mask: Any) -> Tensor:
        mask = mask.expand(grad.shape)
        places, values = torch.where(mask, _true_before(mask), 0), torch.where(mask, grad, 0)
        return grad.new_zeros(1, torch.Size(sizes).numel())[0].index_put([places], values, True).view(sizes)

    return rewrite if torch.Size(sizes).numel() else None
