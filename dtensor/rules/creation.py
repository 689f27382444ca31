"""Ops that make a tensor after the pattern of another, without reading it."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from shardmesh.dtensor.layout import contiguous_strides
from shardmesh.dtensor.notation import Meta, Rule, factors
from shardmesh.dtensor.piece import Piece
from shardmesh.dtensor.registry import aten_ops, rule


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
    return factors("*d -> *d", unread=[0], local=local) if tuple(size) == x.shape else factors("? -> ?", unread=[0])
