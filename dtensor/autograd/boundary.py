"""The differentiable ways into, out of and between layouts, which become methods of `DTensor`.

A DTensor's gradient is the gradient of its global value, in whatever layout. So ops need no rules for gradients, and
these functions are the only places where a gradient's layout is chosen.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from shardmesh.dtensor import dynamo
from shardmesh.dtensor.autograd.averaging import GatherWeight
from shardmesh.dtensor.layout import Layout, checked_placements
from shardmesh.dtensor.mesh import DeviceMesh, resolve_mesh
from shardmesh.dtensor.movement.local_layout import even_shape, fit, gathered_shape, same_replicas
from shardmesh.dtensor.movement.redistribute import move
from shardmesh.dtensor.pickling import ForeignPart
from shardmesh.dtensor.placements import LayoutError, Partial, Placement, Shard
from shardmesh.dtensor.tensor import DTensor, moved, wrap_view

Placements = Sequence[Placement]


def _averaged_over(layout: Layout) -> int:
    return math.prod(n for p, n in zip(layout.placements, layout.mesh.shape, strict=True) if p.is_partial("avg"))


def _gradient_layout(layout: Layout, grad_placements: Placements | None) -> Layout:
    if grad_placements is None:
        return layout.settled()
    wanted = layout.with_placements(grad_placements)
    if wanted.local_shape_at((0,) * layout.mesh.ndim) != layout.local_shape_at((0,) * layout.mesh.ndim):
        raise LayoutError(f"grad_placements={grad_placements} would not give the local shape of {layout.placements}")
    return wanted


def _lifted(grad: Tensor, mesh: DeviceMesh) -> DTensor:
    """Some of torch's backward formulas start from plain zeros, and so return the whole gradient as a plain tensor."""
    if isinstance(grad, DTensor):
        return grad
    layout = Layout.whole(mesh, grad)
    return _FromLocal.apply(grad, layout, layout)


class _FromLocal(torch.autograd.Function):
    """Forward: none. Backward: whatever brings the gradient to `grad_layout`."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, layout: Layout, grad_layout: Layout) -> DTensor:
        ctx.layout, ctx.grad_layout = layout, grad_layout
        return wrap_view(local.detach(), layout)

    @staticmethod
    @dynamo.never_compile
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        grad = _lifted(grad, ctx.layout.mesh)
        # Each rank's second-order term is its own, so where the value was pending, they are pending too.
        back = ctx.layout if _averaged_over(ctx.layout) == 1 else _as_sum(ctx.layout)
        local = _ToLocal.apply(grad, ctx.grad_layout, back, False)
        return local / n if (n := _averaged_over(ctx.layout)) > 1 else local, None, None


def _as_sum(layout: Layout) -> Layout:
    return layout.with_placements([Partial() if p.is_partial() else p for p in layout.placements])


class _ToLocal(torch.autograd.Function):
    """Forward: whatever brings `x` to `layout`. Backward: none."""

    @staticmethod
    def forward(ctx: Any, x: DTensor, layout: Layout, grad_layout: Layout, own: bool) -> Tensor:
        ctx.layout, ctx.grad_layout = layout, grad_layout
        local = x._current()
        result = move(local, x._layout, x._layout.with_placements(layout.placements))
        if result is not local:
            return result
        # Autograd refuses writes to a view made here, which would change `x` behind its back.
        return local.clone() if own else local.view_as(local)

    @staticmethod
    @dynamo.never_compile
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:  # type: ignore[override]
        if (n := _averaged_over(ctx.layout)) > 1:
            grad = grad * n
        like = ctx.grad_layout
        grad, layout = fit(grad, like.mesh, like.placements, like.shape, None)
        return _FromLocal.apply(grad, layout, ctx.layout), None, None, None


class _Redistribute(torch.autograd.Function):
    """Forward: the route to `layout`. Backward: the route from the gradient's layout to that of `x`, settled."""

    @staticmethod
    def forward(ctx: Any, x: DTensor, layout: Layout, backward_dtype: torch.dtype | None) -> DTensor:
        ctx.source, ctx.backward_dtype = x._layout, backward_dtype
        return moved(x if x.dtype == layout.dtype else x.to(layout.dtype), layout)  # type: ignore[arg-type]

    @staticmethod
    @dynamo.never_compile
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        layout = ctx.source.settled().with_dtype(ctx.backward_dtype or grad.dtype)
        return _Redistribute.apply(_lifted(grad, layout.mesh), layout, None).to(ctx.source.dtype), None, None


def _tracked(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled()


def from_local(
    local_tensor: Tensor,
    device_mesh: DeviceMesh | None = None,
    placements: Placements | None = None,
    *,
    run_check: bool = False,
    shape: Sequence[int] | None = None,
    stride: Sequence[int] | None = None,
    grad_placements: Placements | None = None,
) -> DTensor:
    """The tensor of which each rank already holds its part. Differentiable, and forward it does not communicate.

    Args:
        local_tensor: This rank's part.
        device_mesh: The mesh; by default that of the enclosing `with mesh:`.
        placements: What the parts are to the whole; by default replicas.
        run_check: Communicate, to find the global shape from the parts and to copy the first replica to the rest.
        shape: The global shape. Without it the shards must be even, which the watchdog checks.
        stride: The global strides.
        grad_placements: How the gradient is laid out when this rank's part is taken from it. By default as
            `placements`, with `Replicate` for `Partial`: each term of a sum gets the whole gradient.
    """
    return _from_local(local_tensor, device_mesh, placements, run_check, shape, stride, grad_placements)


@dynamo.allow_in_graph
@dynamo.never_compile
def _from_local(
    local: Tensor,
    mesh: DeviceMesh | None,
    placements: Placements | None,
    run_check: bool,
    shape: Sequence[int] | None,
    stride: Sequence[int] | None,
    grad_placements: Placements | None,
) -> DTensor:
    if isinstance(local, DTensor) or not isinstance(local, Tensor):
        raise TypeError(f"from_local takes this rank's plain tensor, not a {type(local).__name__}")
    mesh = resolve_mesh(mesh)
    placements = checked_placements(mesh, placements, local.ndim)
    if local.device.type not in (mesh.device_type, "meta"):
        local = local.to(mesh.device)
    if run_check:
        shape = gathered_shape(local, mesh, placements, shape)
        local = same_replicas(local, mesh, placements)
    if shape is None:
        shape = even_shape(local, mesh, placements)
    local, layout = fit(local, mesh, placements, shape, stride)
    if not _tracked(local):
        return wrap_view(local.detach() if local.requires_grad else local, layout)
    if any(p.is_partial() and not p.is_partial("sum") and not p.is_partial("avg") for p in placements):
        return _reduction_of_parts(local, layout)
    return _FromLocal.apply(local, layout, _gradient_layout(layout, grad_placements))


def _reduction_of_parts(local: Tensor, layout: Layout) -> DTensor:
    """A pending max, min or product, made as an op on the stacked parts so that autograd knows its gradient."""
    sizes = zip(layout.placements, layout.mesh.shape, strict=True)
    pending = [(p.reduce_op, n) for p, n in sizes if isinstance(p, Partial)]
    placements = [
        replace(p, dim=p.dim + 1) if isinstance(p, Shard) else Shard(0) if p.is_partial() else p
        for p in layout.placements
    ]
    shape = (math.prod(n for _, n in pending), *layout.shape)
    parts = from_local(local[None], layout.mesh, placements, shape=shape)
    return getattr(parts, {"max": "amax", "min": "amin", "product": "prod"}[pending[0][0]])(0)


@dynamo.never_compile
def to_local(self: DTensor, *, grad_placements: Placements | None = None) -> Tensor:
    """This rank's part, sharing its memory. Differentiable.

    Args:
        grad_placements: What the local gradients are to the whole gradient. Give `Partial()` for an axis whose
            ranks use one replicated value in different ways.
    """
    if isinstance(self._mirror, ForeignPart):
        return self._local_tensor
    if not _tracked(self):
        return self._current()
    if (mark := self._data_parallel) and grad_placements is None and mark.has_replicas(self._layout):
        return GatherWeight.apply(self, self._layout, mark, True)
    return _ToLocal.apply(self, self._layout, _gradient_layout(self._layout, grad_placements), False)


@dynamo.never_compile
def full_tensor(self: DTensor, *, grad_placements: Placements | None = None) -> Tensor:
    """The whole tensor, on every rank. Differentiable; `grad_placements` is as in `to_local`.

    For a weight under `fully_shard`, the default is the mean of the data-parallel ranks' gradients.
    """
    whole = self._layout.replicated()
    if not _tracked(self):
        return move(self._current(), self._layout, whole)
    if self._data_parallel is not None and grad_placements is None:
        return GatherWeight.apply(self, whole, self._data_parallel, False).to(self.device)
    if self._layout.placements != whole.placements:
        gathered = _Redistribute.apply(self, whole, None)
        return _Unwrap.apply(gathered, whole, _gradient_layout(whole, grad_placements), False)
    return _ToLocal.apply(self, whole, _gradient_layout(whole, grad_placements), True)


class _Unwrap(_ToLocal):
    """`_ToLocal` for a DTensor that nobody else holds, so that its local tensor can be given away."""

    @staticmethod
    def forward(ctx: Any, x: DTensor, layout: Layout, grad_layout: Layout, own: bool) -> Tensor:
        ctx.layout, ctx.grad_layout = layout, grad_layout
        return x._local_tensor.detach()


@dynamo.never_compile
def redistribute(
    self: DTensor,
    device_mesh: DeviceMesh | None = None,
    placements: Placements | None = None,
    *,
    async_op: bool = False,
    forward_dtype: torch.dtype | None = None,
    backward_dtype: torch.dtype | None = None,
) -> DTensor:
    """The same tensor under other placements. Backward, the gradient returns to the present ones.

    Args:
        device_mesh: Must be this tensor's mesh, if given.
        placements: One for each axis.
        async_op: Makes no difference: on CUDA the host never waits, and the compiler overlaps what it can.
        forward_dtype: Convert to this dtype before communicating.
        backward_dtype: Communicate the gradient in this dtype.
    """
    if device_mesh is not None and resolve_mesh(device_mesh) != self._layout.mesh:
        raise LayoutError(
            f"a tensor on {self._layout.mesh} cannot be redistributed to {device_mesh}; "
            "use distribute_tensor(x.full_tensor(), mesh, placements)"
        )
    if placements is None:
        raise LayoutError("redistribute needs placements, one for each axis of the mesh")
    layout = self._layout.with_placements(placements)
    return _Redistribute.apply(self, layout.with_dtype(forward_dtype) if forward_dtype else layout, backward_dtype)


DTensor.from_local = staticmethod(from_local)  # type: ignore[method-assign]
for _method in (to_local, redistribute, full_tensor):
    setattr(DTensor, _method.__name__, _method)
