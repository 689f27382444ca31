"""The three matmuls of a linear layer, as a part that can be replaced. This one keeps the operands' own dtype."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from shardmesh.parallel import torch_private as private
from shardmesh.parallel.matmul.ops import define, in_memory, order


class Operand(NamedTuple):
    """A matrix as a product keeps it. Its values are `data`, times `scale` if it has one."""

    data: Tensor
    scale: Tensor | None = None

    def columns(self, start: int, stop: int) -> Operand:
        return Operand(self.data[:, start:stop], self.scale)


@dataclass(frozen=True)
class Product:
    """Activations and gradients have a row for each position, and weights one for each output feature."""

    speed = 1  # Beside that of a matmul in 16 bits.
    can_be_sliced = True

    def of_input(self, x: Tensor) -> Operand:
        return Operand(x)

    def of_gradient(self, grads: Sequence[Tensor]) -> Operand:
        """Those of several outputs, side by side."""
        return Operand(side_by_side(grads))

    def of_weight(self, weight: Tensor) -> Operand:
        return Operand(weight)

    def output(self, x: Operand, weight: Operand, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        return torch.nn.functional.linear(x.data, weight.data.to(dtype), bias)

    def input_gradient(self, grad: Operand, weights: Sequence[Operand], dtype: torch.dtype) -> Tensor:
        """`grad` has the gradients of these weights' outputs side by side."""
        return matmul(grad.data, [weight.data.to(dtype) for weight in weights], dtype)

    def weight_gradient(self, a: Operand, b: Operand, dtype: torch.dtype, into: Tensor | None = None) -> Tensor:
        """`a.T @ b`, rounded only to `dtype`, and added to `into` if that is given."""
        return matmul(a.data.t(), [b.data], dtype) if into is None else add_matmul(into, a.data.t(), b.data)


def side_by_side(parts: Sequence[Tensor]) -> Tensor:
    return in_memory(parts[0] if len(parts) == 1 else torch.cat(list(parts), 1))


def matmul(a: Tensor, parts: list[Tensor], dtype: torch.dtype) -> Tensor:
    """`a @ torch.cat(parts)`, in `dtype`."""
    if torch.is_grad_enabled():
        return (a @ torch.cat(parts)).to(dtype)
    if len(parts) == 1 and dtype == a.dtype and order.last is None:
        return torch.mm(a, parts[0])
    return _opaque_matmul(a, parts, dtype)


def add_matmul(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`total += a @ b`, in one kernel where there is one."""
    if total.dtype == a.dtype:
        return total.addmm_(a, b)
    if _can_widen(a, total.dtype):
        return torch.addmm(total, a, b, out_dtype=total.dtype, out=total)
    return total.add_(a @ b)


def _can_widen(a: Tensor, dtype: torch.dtype) -> bool:
    return a.is_cuda and dtype == torch.float32 and a.itemsize == 2


def _joined_matmul(a: Tensor, parts: list[Tensor], dtype: torch.dtype) -> Tensor:
    b = _joined(parts)
    return torch.mm(a, b, out_dtype=dtype) if _can_widen(a, dtype) else torch.mm(a, b).to(dtype)


def _joined(parts: list[Tensor]) -> Tensor:
    """With no copy where they lie one after another, as a unit's gathered weights do."""
    first, end = parts[0], parts[0].storage_offset()
    for part in parts if len(parts) > 1 else ():
        if not (part.is_contiguous() and private.shares_storage(part, first) and part.storage_offset() == end):
            return torch.cat(parts)
        end += part.numel()
    return first.as_strided((sum(map(len, parts)), first.shape[1]), first.stride())


_opaque_matmul = define(
    "joined_matmul(Tensor a, Tensor[] parts, ScalarType dtype) -> Tensor",
    _joined_matmul,
    lambda a, parts, dtype: a.new_empty(a.shape[0], parts[0].shape[1], dtype=dtype),
)
