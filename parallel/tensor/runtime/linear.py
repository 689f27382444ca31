"""Column- and row-parallel matmuls on plain tensors. Only the parameters and their gradients are DTensors."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import torch
import torch.nn.functional as F

from shardmesh.dtensor import DTensor, Placement, Shard
from shardmesh.dtensor.dispatch.data_parallel import as_in_its_module
from shardmesh.dtensor.layout import Layout
from shardmesh.dtensor.tensor import wrap
from shardmesh.parallel import torch_private as private
from shardmesh.parallel.errors import PlanError
from shardmesh.parallel.tensor.runtime.moves import PENDING, WHOLE, Move, move_of
from shardmesh.parallel.tensor.runtime.region_input import GradientTerms, hand_over, twin_of
from shardmesh.parallel.tensor.runtime.step import Step


@dataclass(frozen=True)
class _Matmul(Step):
    """`x @ weight + bias`, from an input placed as `given` to an output placed as `wanted`."""

    given: Placement
    wanted: Placement
    plain: bool
    features: Shard  # How the split features are cut, as a placement of the activations' last dim.
    out_dim: int  # The weight's dim of output features: 0 in `nn.Linear`, 1 where it is stored transposed.
    fitting: ClassVar[object] = object()

    def parameter(self, tensor: Any, placement: Placement) -> Any:
        """The parameter as this layer needs it. It is so already unless it is tied to one that is split otherwise."""
        tensor = as_in_its_module(tensor)
        way = move_of(tensor, self.mesh, WHOLE, placement)
        return tensor if way.send is None and isinstance(tensor, DTensor) else way(tensor, False)

    @cached_property
    def placement(self) -> Placement:
        """The weight's."""
        raise NotImplementedError

    def fits(self, weight: Any) -> bool:
        """Whether the weight needs no move."""
        return weight._layout is self.fitting or self.weight(weight, self.placement) is weight

    def weight(self, tensor: Any, placement: Placement) -> Any:
        """`parameter`, which notes in `fitting` a layout that needs no move."""
        found = self.parameter(tensor, placement)
        if found is tensor:
            self.__dict__["fitting"] = tensor._layout
        return found


@dataclass(frozen=True)
class Columns(_Matmul):
    """No collective of its own: see `entry` for the input's."""

    @cached_property
    def placement(self) -> Placement:
        return replace(self.features, dim=self.out_dim)

    @cached_property
    def bias_placement(self) -> Placement:
        return replace(self.features, dim=0)

    @cached_property
    def stays(self) -> bool:
        return self.plain and self.wanted == self.features

    def run(self, x: torch.Tensor, weight: DTensor, bias: DTensor | None, layer: int | None) -> torch.Tensor:
        """`layer` tells this layer from the others that read `x`. Compiled code, which like blocks share, has none."""
        x, terms = twin_of(x, self.mesh, self.given, layer or id(weight))
        if getattr(weight, "_layout", None) is not self.fitting:
            weight = self.weight(weight, self.placement)
        y = _linear(x, weight, None if bias is None else self.parameter(bias, self.bias_placement), self, terms)
        return y if self.stays else self.leave(y, weight)

    def leave(self, y: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """From this rank's features to the output."""
        if self.stays:
            return y
        return hand_over(y, move_of(y, self.mesh, self.features, self.wanted, weight.shape[self.out_dim]), self.plain)


@dataclass(frozen=True)
class Rows(_Matmul):
    """Forward: an all-reduce, or a reduce-scatter for a split output. Backward: nothing, or an all-gather."""

    @cached_property
    def placement(self) -> Placement:
        return replace(self.features, dim=1 - self.out_dim)

    @cached_property
    def takes_features(self) -> bool:
        return self.given == self.features

    def run(self, x: torch.Tensor, weight: DTensor, bias: DTensor | None, layer: int | None) -> torch.Tensor:
        if getattr(weight, "_layout", None) is not self.fitting:
            weight = self.weight(weight, self.placement)
        return _linear(self.enter(x, weight), weight, None if bias is None else self.parameter(bias, WHOLE), self, None)

    def way_out(self, shape: tuple[int, ...], dtype: torch.dtype) -> Move:
        """From a rank's term of this shape to the output."""
        return move_of(torch.empty(shape, dtype=dtype, device="meta"), self.mesh, PENDING, self.wanted)

    def enter(self, x: torch.Tensor, weight: DTensor) -> torch.Tensor:
        """From the input to this rank's features."""
        if isinstance(x, DTensor) or not self.takes_features:
            x = move_of(x, self.mesh, self.given, self.features)(x, True)
        width = weight._local_tensor.shape[1 - self.out_dim]
        if x.shape[-1] != width:
            raise PlanError(
                f"a row-parallel layer of {weight.shape[1 - self.out_dim]} input features holds {width} on this rank, "
                f"but its input has {x.shape[-1]}; make the layers before it column-parallel, or pass "
                "input_layouts=Replicate() if the input is whole"
            )
        return x


class _Linear(torch.autograd.Function):
    """The matmul, the wrapping of gradients and a row-parallel layer's collectives, as one autograd node."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: DTensor, bias: DTensor | None, step: _Matmul, terms: GradientTerms | None
    ) -> torch.Tensor:
        # As on one device, a frozen layer does not keep its input.
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        matrix = weight._current().t() if step.out_dim else weight._current()
        # A saved tensor may come back as another object, so this is the one whose `grad` may be set.
        owner = weight if type(x) is torch.Tensor and weight.is_leaf and weight.grad_dtype is weight.dtype else None
        facts = x.shape, step.out_dim, owner, None if bias is None else bias._layout
        if type(step) is Columns:
            y = F.linear(x, matrix, None if bias is None else bias._current())
            if terms is not None and y.dtype is x.dtype:
                terms.expected += 1
            else:
                terms = None
            ctx.facts = *facts, terms, None
            return y if y._base is None else y.detach()
        # One rank adds a row-parallel bias, so that the sum holds it once.
        y = F.linear(x, matrix, None if bias is None or step.mesh.get_local_rank() else bias._current())
        way = move_of(y, step.mesh, PENDING, step.wanted)
        ctx.facts = *facts, None, way.back
        return way.raw(y, step.plain and way.can_be_plain)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        shape, out_dim, owner, bias_layout, terms, back = ctx.facts
        wants_x, wants_weight, wants_bias, _, _ = ctx.needs_input_grad
        grad_x = grad_weight = grad_bias = None
        if back is not None:
            grad = back.of_gradient(grad, True)
        dtype, matrix, is_vector = grad.dtype, weight._local_tensor, len(shape) == 1
        if wants_bias:
            grad_bias = _wrapped((grad[None] if is_vector else grad.flatten(0, -2)).sum(0), bias_layout)
        if torch.is_grad_enabled():  # This pass is to be differentiated in its turn.
            grad = grad if back is None else back.stay(grad, True, pending=True)
            matrix, terms, owner = move_of(weight, weight.device_mesh, WHOLE, None)(weight, True), None, None
        elif terms is not None and private.is_compiled_autograd():
            terms = None
        if dtype is not matrix.dtype or dtype.is_complex or (x is not None and dtype is not x.dtype):
            x, matrix = None if x is None else _cast(x, dtype), _cast(matrix, dtype)
        flat = grad[None] if is_vector else grad.flatten(0, -2)
        if wants_x:
            grad_x = torch.mm(flat, matrix.t() if out_dim else matrix)
            grad_x = grad_x.view(*shape) if terms is None else terms.add(grad_x)
        if wants_weight:
            x = x[None] if is_vector else x.flatten(0, -2)
            grad_weight = _wrapped(torch.mm(x.t(), flat) if out_dim else torch.mm(flat.t(), x), weight._layout)
            # Autograd would store a detached copy, which for a DTensor costs a dispatch.
            if owner is not None and private.would_only_store_gradient(owner):
                owner.grad, grad_weight = grad_weight, None
        return grad_x, grad_weight, grad_bias, None, None


_linear = private.direct_apply(_Linear)


def _cast(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Repeat the cast that autocast made in the forward pass, and conjugate a complex factor."""
    x = x if x.dtype is dtype else x.to(dtype)
    return x.conj() if dtype.is_complex else x


def _wrapped(grad: torch.Tensor, layout: Layout) -> torch.Tensor:
    return as_gradient(grad if grad.dtype is layout.dtype else grad.to(layout.dtype), layout)


def as_gradient(grad: torch.Tensor, layout: Layout) -> torch.Tensor:
    """The DTensor for a parameter of this layout, in the gradient's own dtype."""
    layout = layout if grad.dtype is layout.dtype else layout.with_dtype(grad.dtype)
    if grad.requires_grad or layout.stride[-1] != 1:
        return Move(layout, layout.placements[0]).stay(grad, False)
    return wrap(grad, layout)
