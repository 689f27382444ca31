"""Differentiable moves between placements on one mesh axis, from and to either plain tensors or DTensors.

A plain tensor does not know its global size, so a style hands out a plain shard only where all ranks' shards are
equal, and takes a plain shard to be one of such.
"""

from __future__ import annotations

from typing import Any

import torch

from shardmesh.collectives import functional
from shardmesh.dtensor import DeviceMesh, DTensor, Partial, Placement, Replicate, Shard
from shardmesh.dtensor.layout import Layout
from shardmesh.dtensor.redistribute import move
from shardmesh.dtensor.tensor import wrap
from shardmesh.parallel.tensor.errors import PlanError

WHOLE = Replicate()
PENDING = Partial()


def layout_of(x: torch.Tensor, mesh: DeviceMesh, given: Placement) -> Layout:
    """A DTensor's own layout, or that of a plain tensor said to be placed as `given`."""
    if isinstance(x, DTensor):
        layout = x._layout
        if layout.mesh is not mesh and layout.mesh != mesh:
            raise PlanError(f"a module parallelized on {mesh} was given a DTensor on {layout.mesh}; use one mesh")
        return layout
    shape = list(x.shape)
    if isinstance(given, Shard) and -len(shape) <= given.dim < len(shape):
        shape[given.dim] *= mesh.shape[0]
    return Layout.of(mesh, (given,), shape, x.dtype)


def placed(layout: Layout, placement: Placement) -> Layout:
    """The layout of a contiguous tensor of the same shape and dtype, placed otherwise."""
    return Layout.of(layout.mesh, (placement,), layout.shape, layout.dtype)


def is_even(placement: Placement, size: int, ranks: int) -> bool:
    """Whether every rank gets as much of a dim of `size`."""
    return not isinstance(placement, Shard) or size % (placement.unit * ranks) == 0


def can_be_plain(layout: Layout) -> bool:
    """Whether the global shape follows from any one rank's shard."""
    placement = layout.placements[0]
    return not isinstance(placement, Shard) or is_even(placement, layout.shape[placement.dim], layout.mesh.shape[0])


def local(x: torch.Tensor) -> torch.Tensor:
    return x._current() if isinstance(x, DTensor) else x


def gradient_layout(layout: Layout) -> Layout:
    """Where the gradient of a value lies: as the value does, but each term of a sum gets the whole gradient."""
    placement = layout.placements[0]
    return placed(layout, WHOLE if placement.is_partial() else placement)


def is_simple(layout: Layout) -> bool:
    """Whether the ranks hold equal runs of one dim, or the whole, so that a collective needs no sizes."""
    placement = layout.placements[0]
    return placement.is_contiguous and can_be_plain(layout) if isinstance(placement, Shard) else placement == WHOLE


def _move(x: torch.Tensor, source: Layout, target: Layout) -> torch.Tensor:
    """The three moves of every block call their collective directly, and in the activations' own dtype."""
    (held,), (wanted,), group = source.placements, target.placements, source.mesh.group(0)
    if isinstance(held, Shard) and isinstance(wanted, Replicate) and is_simple(source):
        return functional.all_gather(x, group, held.dim)
    if held == PENDING and is_simple(target):
        if isinstance(wanted, Shard):
            return functional.reduce_scatter(x, group, wanted.dim)
        return functional.all_reduce(x, group)
    return move(x, source, target)


def moved(x: torch.Tensor, source: Layout, target: Layout, plain: bool) -> torch.Tensor:
    """`carry` without autograd. The result is never a view, since an autograd function's views are read-only."""
    data = result = local(x)
    if source.placements != target.placements:
        result = _move(data, source, target)
    if not plain:
        return wrap(result.contiguous().detach(), target)
    return result.detach() if result is data or result._base is not None else result


def carry(x: torch.Tensor, source: Layout, target: Layout, plain: bool, *, pending: bool = False) -> torch.Tensor:
    """Move `x` to `target`, as a plain tensor or a DTensor. Backward makes the opposite move.

    With `pending`, each rank will use the whole plain result differently, so its gradient is a pending sum. A
    replicated DTensor gets that sum as it is, for whoever made it to reduce; any other `x` gets it reduced.
    """
    if source.placements == target.placements and plain != isinstance(x, DTensor) and not pending:
        return x
    if x.requires_grad and torch.is_grad_enabled():
        return _Carry.apply(x, source, target, plain, pending)
    return moved(x, source, target, plain)


def carry_gradient(grad: torch.Tensor, held: Layout, target: Layout, plain: bool) -> torch.Tensor:
    """`carry` for a gradient, which lies as `held` unless it is a DTensor and knows better."""
    return carry(grad, grad._layout if isinstance(grad, DTensor) else held, target, plain)


class _Carry(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, source: Layout, target: Layout, plain: bool, pending: bool) -> torch.Tensor:
        ctx.source, ctx.target, ctx.pending, ctx.was_plain = source, target, pending, not isinstance(x, DTensor)
        return moved(x, source, target, plain)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        source = ctx.source
        held = placed(source, PENDING) if ctx.pending else gradient_layout(ctx.target)
        stays_pending = ctx.pending and not ctx.was_plain and source.placements[0].is_replicate()
        result = carry_gradient(grad, held, held if stays_pending else gradient_layout(source), ctx.was_plain)
        return result, None, None, None, None
