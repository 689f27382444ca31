"""Random ops give what stock torch gives for the whole tensor, and advance the generator alike.

Drawing the whole and keeping this rank's part is exact, and needs no communication. On CUDA, `philox.py` draws only
the part where it can. Random ops that read their input, such as `multinomial`, gather it.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from shardmesh.dtensor.layout import Layout
from shardmesh.dtensor.movement.redistribute import move
from shardmesh.dtensor.propagation.notation import Meta, Rule, factors
from shardmesh.dtensor.propagation.piece import Piece
from shardmesh.dtensor.propagation.registry import aten_ops, rule
from shardmesh.dtensor.random import philox
from shardmesh.dtensor.rules.blocks import aten


def _blank_whole(layout: Layout, like: Tensor) -> Tensor:
    """The strides matter: kernels hand out their numbers in memory order."""
    return like.new_empty_strided(layout.shape, layout.stride)


def _my_part(whole: Tensor, layout: Layout) -> Tensor:
    layout = Layout.of(layout.mesh, layout.settled().placements, whole.shape, whole.dtype, whole.stride())
    return move(whole, layout.replicated(), layout)


@rule(*aten_ops("uniform_ normal_ bernoulli_.float exponential_ geometric_ cauchy_ log_normal_ random_"))
def fill(*, op: Any) -> Rule:
    def local(piece: Piece, x: Tensor, *numbers: Any, generator: torch.Generator | None) -> Tensor:
        kind = op.overloadpacket.__name__.removesuffix("_")
        if not philox.fill(x, piece._layout(), kind, numbers[:2], generator):
            x.copy_(_my_part(piece.call(_blank_whole(piece._layout(), x)), piece._layout()))
        return x

    return factors("*d -> *d", local=local)


@rule(
    *aten_ops("""rand_like randn_like randint_like.default randint_like.low_dtype randint_like.generator
    randint_like.low_generator_dtype bernoulli.p uniform normal_functional exponential geometric cauchy log_normal
    random""")
)
def like(*, op: Any, results: list[Tensor]) -> Rule:
    kind = {"rand_like": "uniform", "randn_like": "normal"}.get(op.overloadpacket.__name__, "")

    def local(piece: Piece, x: Tensor, *, device: Any = None, generator: torch.Generator | None = None) -> Tensor:
        layout = piece._outputs[0].expected()
        if kind and x.is_cuda and device in (None, x.device):
            out = philox.blank_part(layout, x.device)
            if philox.fill(out, layout, kind, (0.0, 1.0), generator):
                return out
        return _my_part(piece.call(_blank_whole(piece._layout(), x)), layout)

    return factors("*d -> *d", unread=[0], local=local)


@rule(aten.native_dropout)
def dropout(x: Meta, p: float, train: bool | None) -> Rule:
    def local(piece: Piece, x: Tensor) -> tuple[Tensor, Tensor]:
        if train is False or (p == 1 and x.is_cuda):
            return piece.call()
        layout = piece._layout()
        mask = philox.blank_part(layout.with_dtype(torch.bool), x.device)
        if not philox.fill(mask, layout, "dropout", (1 - p, 0.0), None):
            mask = _my_part(piece.call(_blank_whole(layout, x))[1], layout)
        # The CUDA kernel rounds the chance of keeping to its accumulation type before it takes the reciprocal.
        keep = philox.rounded(1 - p, torch.float32) if x.is_cuda and x.dtype != torch.float64 else 1 - p
        return aten.native_dropout_backward(x, mask, 1 / keep if keep else 0.0), mask

    return factors("*d -> *d, *d", local=local)
