"""Column- and row-parallel matmuls on plain tensors. Only the parameters and their gradients are DTensors."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F

from shardmesh.dtensor import DTensor, Placement, Shard
from shardmesh.dtensor.layout import Layout
from shardmesh.dtensor.tensor import wrap
from shardmesh.parallel.tensor.carry import (
    PENDING,
    WHOLE,
    can_be_plain,
    carry,
    carry_gradient,
    gradient_layout,
    layout_of,
    moved,
    placed,
)
from shardmesh.parallel.tensor.entry import Terms, hand_over, twin_of
from shardmesh.parallel.tensor.errors import PlanError
from shardmesh.parallel.tensor.step import Step


@dataclass(frozen=True)
class _Matmul(Step):
    """`x @ weight + bias`, from an input placed as `given` to an output placed as `wanted`."""

    given: Placement
    wanted: Placement
    plain: bool
    features: Shard  # How the split features are cut, as a placement of the activations' last dim.
    out_dim: int  # The weight's dim of output features: 0 in `nn.Linear`, 1 where it is stored transposed.

    def parameter(self, tensor: Any, placement: Placement) -> Any:
        """The parameter as this layer needs it. It is so already unless it is tied to one that is split otherwise."""
        if tensor is None or (isinstance(tensor, DTensor) and tensor._layout.placements[0] == placement):
            return tensor
        source = layout_of(tensor, self.mesh, WHOLE)
        return carry(tensor, source, placed(source, placement), plain=False)


@dataclass(frozen=True)
class Columns(_Matmul):
    """No collective of its own: see `entry` for the input's."""

    @cached_property
    def placements(self) -> tuple[Placement, Placement]:
        return replace(self.features, dim=self.out_dim), replace(self.features, dim=0)

    def run(self, x: torch.Tensor, weight: DTensor, bias: DTensor | None, layer: int | None) -> torch.Tensor:
        x, terms = twin_of(x, self.mesh, self.given, layer or id(weight))
        weight, bias = self.parameter(weight, self.placements[0]), self.parameter(bias, self.placements[1])
        y = _Linear.apply(x, weight, bias, self, terms)
        if self.plain and self.wanted == self.features:
            return y
        shape = (*y.shape[:-1], weight.shape[self.out_dim])
        return hand_over(y, Layout.of(self.mesh, (self.features,), shape, y.dtype), self.wanted, self.plain)


@dataclass(frozen=True)
class Rows(_Matmul):
    """Forward: an all-reduce, or a reduce-scatter for a split output. Backward: nothing, or an all-gather."""

    @cached_property
    def placement(self) -> Placement:
        return replace(self.features, dim=1 - self.out_dim)

    def run(self, x: torch.Tensor, weight: DTensor, bias: DTensor | None, layer: int | None) -> torch.Tensor:
        weight, bias = self.parameter(weight, self.placement), self.parameter(bias, WHOLE)
        if self.given != self.features or isinstance(x, DTensor):
            source = layout_of(x, self.mesh, self.given)
            x = carry(x, source, placed(source, self.features), plain=True)
        width = weight._local_tensor.shape[1 - self.out_dim]
        if x.shape[-1] != width:
            raise PlanError(
                f"a row-parallel layer of {weight.shape[1 - self.out_dim]} input features holds {width} on this rank, "
                f"but its input has {x.shape[-1]}; make the layers before it column-parallel, or pass "
                "input_layouts=Replicate() if the input is whole"
            )
        return _Linear.apply(x, weight, bias, self, None)


class _Linear(torch.autograd.Function):
    """The matmul, the wrapping of gradients and a row-parallel layer's collectives, as one autograd node."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: DTensor, bias: DTensor | None, step: _Matmul, terms: Terms | None
    ) -> torch.Tensor:
        ctx.save_for_backward(x, weight)
        rows = isinstance(step, Rows)
        matrix = weight._current().t() if step.out_dim else weight._current()
        # One rank adds a row-parallel bias, so that the sum holds it once.
        offset = None if bias is None or (rows and step.mesh.get_local_rank()) else bias._current()
        y = F.linear(x, matrix, offset)
        if terms is not None and y.dtype == x.dtype:
            terms.expected += 1
        else:
            terms = None
        ctx.step, ctx.terms, ctx.bias, ctx.target = step, terms, None if bias is None else bias._layout, None
        if not rows:
            return y if y._base is None else y.detach()
        source = Layout.of(step.mesh, (PENDING,), y.shape, y.dtype)
        ctx.target = target = placed(source, step.wanted)
        return moved(y, source, target, step.plain and can_be_plain(target))

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        layout, out_dim, differentiable = weight._layout, ctx.step.out_dim, torch.is_grad_enabled()
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad[:3]
        grad_x = grad_weight = grad_bias = None
        if ctx.target is not None:
            whole = placed(ctx.target, WHOLE)
            grad = carry_gradient(grad, gradient_layout(ctx.target), whole, plain=True)
        rows = x.shape[:-1].numel()
        flat = for_bias = grad.reshape(rows, grad.shape[-1])
        if differentiable and ctx.target is not None:
            flat = carry(grad, whole, whole, plain=True, pending=True).reshape(flat.shape)
        if wants_x:
            matrix = carry(weight, layout, layout, plain=True) if differentiable else weight._local_tensor
            grad_x = torch.mm(flat, _cast(matrix.t() if out_dim else matrix, flat.dtype)).view(x.shape)
            if ctx.terms is not None and not differentiable and not torch.compiler.is_compiling():
                ctx.terms.add(grad_x)
                grad_x = None
        if wants_weight:
            inputs = _cast(x, flat.dtype).reshape(rows, x.shape[-1])
            grad_weight = _wrapped(torch.mm(inputs.t(), flat) if out_dim else torch.mm(flat.t(), inputs), layout)
        if wants_bias:
            grad_bias = _wrapped(for_bias.sum(0), ctx.bias)
        return grad_x, grad_weight, grad_bias, None, None


def _cast(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Repeat the cast that autocast made in the forward pass, and conjugate a complex factor."""
    x = x if x.dtype is dtype else x.to(dtype)
    return x.conj() if dtype.is_complex else x


def _wrapped(grad: torch.Tensor, layout: Layout) -> torch.Tensor:
    if grad.dtype is not layout.dtype:
        grad = grad.to(layout.dtype)
    if grad.requires_grad or layout.stride[-1] != 1:
        layout = placed(layout, layout.placements[0])
        return carry(grad, layout, layout, plain=False)
    return wrap(grad, layout)
