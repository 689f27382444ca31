"""Differentiable moves between placements on one mesh axis, from and to either plain tensors or DTensors.

A plain tensor does not know its global size, so a style hands out a plain shard only where all ranks' shards are
equal, and takes a plain shard to be one of such.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch

from shardmesh.collectives.prepared import PreparedCollective
from shardmesh.dtensor import DeviceMesh, DTensor, Partial, Placement, Replicate, Shard
from shardmesh.dtensor.layout import Layout
from shardmesh.dtensor.movement.local_layout import even_shape
from shardmesh.dtensor.movement.redistribute import move
from shardmesh.dtensor.tensor import wrap
from shardmesh.parallel import torch_private as private
from shardmesh.parallel.errors import PlanError

WHOLE = Replicate()
PENDING = Partial()


def is_even(placement: Placement, size: int, ranks: int) -> bool:
    """Whether every rank gets as much of a dim of `size`."""
    return not isinstance(placement, Shard) or size % (placement.unit * ranks) == 0


def can_be_plain(layout: Layout) -> bool:
    """Whether the global shape follows from any one rank's shard."""
    placement = layout.placements[0]
    return not isinstance(placement, Shard) or is_even(placement, layout.shape[placement.dim], layout.mesh.shape[0])


def _is_simple(layout: Layout) -> bool:
    """Whether the ranks hold equal runs of one dim, or the whole, so that a collective needs no sizes."""
    placement = layout.placements[0]
    return placement.is_contiguous and can_be_plain(layout) if isinstance(placement, Shard) else placement == WHOLE


def _of_gradient(placement: Placement) -> Placement:
    """A gradient lies as its value does, but each term of a sum gets the whole gradient."""
    return WHOLE if placement.is_partial() else placement


class Move:
    """The way from one layout to another placement. It is worked out once, and so are the ways of its gradient."""

    def __init__(self, source: Layout, wanted: Placement) -> None:
        self.source = source
        self.target = Layout.of(source.mesh, (wanted,), source.shape, source.dtype)
        self.held, self.wanted = source.placements[0], self.target.placements[0]
        self.group = source.mesh.group(0)
        self.can_be_plain = can_be_plain(self.target)
        self.gathers = self.held.is_shard() and self.wanted.is_replicate()
        self.sums_evenly = self.held == PENDING and _is_simple(self.target)
        self.has_other_reduction = any(p.is_partial() and p != PENDING for p in (self.held, self.wanted))
        self.send = self._sender()

    def _sender(self) -> Callable[[torch.Tensor], torch.Tensor] | None:
        """The three moves of every block call their collective directly, and in the activations' own dtype."""
        held, wanted = self.held, self.wanted
        if held == wanted:
            return None
        buffer = self.group, self.source.local_shape, self.source.dtype
        if isinstance(held, Shard) and self.gathers and _is_simple(self.source):
            return PreparedCollective("all_gather", *buffer, held.dim)
        if self.sums_evenly and isinstance(wanted, Shard):
            return PreparedCollective("reduce_scatter", *buffer, wanted.dim)
        if self.sums_evenly:
            return PreparedCollective("all_reduce", *buffer)
        return partial(move, source=self.source, target=self.target)

    def _between(self, held: Placement, wanted: Placement) -> Move:
        return Move(self.target.with_placements((held,)), wanted)

    @cached_property
    def back(self) -> Move:
        """For the result's gradient."""
        return self._between(_of_gradient(self.wanted), _of_gradient(self.held))

    @cached_property
    def back_summing(self) -> Move:
        """For the gradient of a whole result that each rank used differently."""
        return self._between(PENDING, _of_gradient(self.held))

    @cached_property
    def can_overlap_back(self) -> bool:
        """Whether that reduction is one collective, which may be started early."""
        back = self.back_summing
        return back.sums_evenly and self.target.dtype.is_floating_point and 0 not in self.target.shape

    @cached_property
    def back_pending(self) -> Move:
        """For such a gradient, where it may stay a pending sum."""
        return self._between(PENDING, PENDING)

    @cached_property
    def stay(self) -> Move:
        """For wrapping or unwrapping a value that is at the target."""
        return Move(self.target, self.wanted)

    def raw(self, x: torch.Tensor, plain: bool) -> torch.Tensor:
        """Without autograd. The result is never a view, since an autograd function's views are read-only."""
        data = x._current() if isinstance(x, DTensor) else x
        result = data if self.send is None else self.send(data)
        if not plain:
            return wrap(result.contiguous().detach(), self.target)
        return result.detach() if result is data or result._base is not None else result

    def __call__(self, x: torch.Tensor, plain: bool, *, pending: bool = False) -> torch.Tensor:
        """Move `x`, and return a plain tensor or a DTensor. Backward makes the opposite move.

        With `pending`, each rank will use the whole plain result differently, so its gradient is a pending sum. A
        replicated DTensor gets that sum as it is, for whoever made it to reduce; any other `x` gets it reduced.
        """
        if self.send is None and not pending and plain != isinstance(x, DTensor):
            return x
        if x.requires_grad and torch.is_grad_enabled():
            return _apply_move(x, self, plain, pending)
        return self.raw(x, plain)

    def confirm_even(self, x: torch.Tensor) -> None:
        """Have the watchdog compare the ranks' shapes, where a plain shard gets a global shape with no collective."""
        if self.send is None and self.held.is_shard() and not isinstance(x, DTensor):
            even_shape(x, self.source.mesh, self.source.placements)

    def of_gradient(self, grad: torch.Tensor, plain: bool) -> torch.Tensor:
        """Move a gradient, which lies as this move expects unless it is a DTensor and knows better."""
        if isinstance(grad, DTensor):
            return move_of(grad, self.source.mesh, self.held, self.wanted)(grad, plain)
        return self(grad, plain)


# By ids, which hash far faster than placements do; each entry keeps the objects alive, so that no id is reused.
_moves: dict[tuple[Any, ...], tuple[Move, Any]] = {}
_MOST_MOVES = 1024


def move_of(
    x: torch.Tensor, mesh: DeviceMesh, given: Placement, wanted: Placement | None, size: int | None = None
) -> Move:
    """The move of `x` to `wanted`, or to where it is if that is None.

    A plain `x` is placed as `given`; `size` is the global size of its split dim, if its shards may be uneven.
    """
    key = (x._layout if isinstance(x, DTensor) else x.shape, x.dtype, id(mesh), id(given), id(wanted), size)
    try:
        return _moves[key][0]
    except KeyError:
        keep = True
    except TypeError:  # The compiler's symbolic sizes have no hash.
        keep = False
    source = _layout_of(x, mesh, given, size)
    found = Move(source, wanted or source.placements[0])
    if keep:
        if len(_moves) >= _MOST_MOVES:
            _moves.clear()
        _moves[key] = found, (mesh, given, wanted)
    return found


def _layout_of(x: torch.Tensor, mesh: DeviceMesh, given: Placement, size: int | None) -> Layout:
    if isinstance(x, DTensor):
        if x.device_mesh != mesh:
            raise PlanError(f"a module parallelized on {mesh} was given a DTensor on {x.device_mesh}; use one mesh")
        return x._layout
    shape = list(x.shape)
    if isinstance(given, Shard) and -len(shape) <= given.dim < len(shape):
        shape[given.dim] = shape[given.dim] * mesh.shape[0] if size is None else size
    return Layout.of(mesh, (given,), shape, x.dtype)


class _ApplyMove(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, way: Move, plain: bool, pending: bool) -> torch.Tensor:
        ctx.was_plain = was_plain = not isinstance(x, DTensor)
        ctx.back = way.back if not pending else way.back_summing if was_plain or way.send else way.back_pending
        ctx.leaf = x if x.is_leaf and not was_plain else None
        # Other ranks may have a gradient to send. Torch's zeros for a DTensor would be plain, and of its whole shape.
        ctx.set_materialize_grads(plain and ctx.back.send is not None)
        return way.raw(x, plain)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if grad is None and ctx.back.send is not None:
            layout = ctx.back.source
            grad = torch.zeros(layout.local_shape, dtype=layout.dtype, device=layout.mesh.device)
        elif grad is None:
            return None, None, None, None
        if (leaf := ctx.leaf) is None or ctx.back.send is not None:
            return ctx.back.of_gradient(grad, ctx.was_plain), None, None, None
        # Autograd copies a gradient that others hold before it stores it, but cannot see that through a new wrapper.
        result = ctx.back.of_gradient(grad.clone(memory_format=torch.contiguous_format), False)
        is_final = type(grad) is torch.Tensor and grad.ndim == 1 and not torch.is_grad_enabled()
        # It would store a detached copy, which for a DTensor costs a dispatch.
        if is_final and type(leaf._local_tensor) is torch.Tensor and private.would_only_store_gradient(leaf):
            leaf.grad = result
            return None, None, None, None
        return result, None, None, None


_apply_move = private.direct_apply(_ApplyMove)
