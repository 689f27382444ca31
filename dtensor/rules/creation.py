"""Ops that make a tensor after the pattern of another, without reading it."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from shardmesh.dtensor.layout import contiguous_strides
from shardmesh.dtensor.propagation.notation import Meta, Rule, factors
from shardmesh.dtensor.propagation.piece import Piece
from shardmesh.dtensor.propagation.registry import aten_ops, rule


@rule(*aten_ops("empty_like zeros_like ones_like full_like"))
def like() -> Rule:
    return factors("*d -> *d", unread=[0])


@rule(*aten_ops("new_empty new_zeros new_ones new_full new_empty_strided"))
def new(x: Meta, size: Sequence[int], *, stride: Sequence[int] | None = None) -> Rule:
    def local(piece: Piece) -> Tensor:
        return piece.call(
            size=piece.shape(), **({} if stride is None else {"stride": contiguous_strides(piece.shape())})
        )

    # One of the same shape is most likely a gradient or a buffer for `x`.
    if tuple(size) == x.shape:
        return factors("*d -> *d", unread=[0], local=local)
    # So is one for the same heads and positions, with another number of features.
    if x.ndim > 3 and tuple(size[:-1]) == x.shape[:-1]:
        return factors("*d _ -> *d _", unread=[0], local=local)
    return factors("? -> ?", unread=[0])
