"""A linear layer with one matrix for each expert: one grouped matmul, or a loop where torch has no such kernel."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardmesh.parallel import torch_private as private
from shardmesh.parallel.compiling import fused
from shardmesh.parallel.expert.compute.batch import Batch
from shardmesh.parallel.matmul import fp8

_ALIGNMENT_BYTES, _MOST_GROUPS = 16, 1023


class _Groups(NamedTuple):
    """What the graph keeps of a batch. The batch itself would keep its tokens."""

    counts: list[int]
    ends: Tensor
    put_off: list[Any]
    casts: dict[Any, Any]


@dataclass(frozen=True)
class GroupedLinear:
    """In fp8, the output and the input's gradient take scales by row, and the weight's gradient stays in 16 bits."""

    is_compiled: bool = False
    in_fp8: bool = False

    def __call__(self, x: Tensor, weight: Tensor, out_dim: int, batch: Batch, needs_values: bool = True) -> Tensor:
        """`out_dim` is the weight's dim of output features: 1 or 2."""
        groups = _Groups(batch.counts, batch.ends, batch.put_off, batch.casts)
        return _apply(x.contiguous(), weight, out_dim, groups, self, needs_values)

    def product(self, x: Tensor, weight: Tensor, out_dim: int, groups: _Groups) -> Tensor:
        matrices = weight.mT if out_dim == 1 else weight
        if self.in_fp8 and can_use_fp8(weight.shape, x.device):
            cast = fused if self.is_compiled and x.is_cuda and min(len(x), len(weight)) > 1 else lambda each: each
            if (key := (id(weight), out_dim)) not in groups.casts:
                groups.casts[key] = cast(_cast)(matrices.detach().mT)
            (x8, of_x), (w8, of_w) = cast(_cast)(x.detach()), groups.casts[key]
            if x.is_cuda:
                y = private.scaled_grouped_mm(x8, w8.mT, of_x, of_w, groups.ends, out_dtype=torch.bfloat16)
                return y.to(x.dtype)
            return _loop(x8.float() * of_x[:, None], (w8.float() * of_w[..., None]).mT, groups.counts).to(x.dtype)
        if _has_kernel(x, weight.shape):
            return private.grouped_mm(x, matrices, groups.ends)
        return _loop(x, matrices, groups.counts)


def _cast(x: Tensor) -> tuple[Tensor, Tensor]:
    data, scale = fp8.cast([x.reshape(-1, x.shape[-1])], by_rows=True)
    return data.contiguous().view(x.shape), scale.view(x.shape[:-1])  # type: ignore[union-attr]


def _loop(x: Tensor, matrices: Tensor, counts: list[int]) -> Tensor:
    out = x.new_empty(len(x), matrices.shape[2])
    for rows, matrix, part in zip(x.split(counts), matrices, out.split(counts), strict=True):
        if len(rows):
            torch.mm(rows, matrix, out=part)
    return out


def _outer_products(a: Tensor, b: Tensor, groups: _Groups) -> Tensor:
    """`a.T @ b` over each expert's rows."""
    shape = len(groups.counts), a.shape[1], b.shape[1]
    if _has_kernel(a, shape):
        return private.grouped_mm(a.t(), b, groups.ends)
    out = a.new_empty(shape)
    for left, right, part in zip(a.split(groups.counts), b.split(groups.counts), out, strict=True):
        torch.mm(left.t(), right, out=part)
    return out


@cache
def _generation(device: torch.device) -> int:
    return torch.cuda.get_device_capability(device)[0]


def _has_kernel(x: Tensor, shape: tuple[int, ...]) -> bool:
    """Elsewhere torch loops itself, and waits for the device to learn the counts."""
    return x.is_cuda and suits_kernel(x, shape) and _generation(x.device) in (9, 10)


def suits_kernel(x: Tensor, shape: tuple[int, ...]) -> bool:
    is_aligned = not any(size * x.itemsize % _ALIGNMENT_BYTES for size in shape[1:])
    return x.dtype == torch.bfloat16 and is_aligned and shape[0] <= _MOST_GROUPS


def can_use_fp8(shape: tuple[int, ...], device: torch.device) -> bool:
    """The CPU rounds as the kernel would."""
    is_aligned = not any(size % fp8.ALIGNMENT for size in shape[1:])
    return is_aligned and (device.type != "cuda" or (_generation(device) == 9 and shape[0] <= _MOST_GROUPS))


class _Grouped(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, out_dim: int, groups: _Groups, linear: GroupedLinear, needs_values: bool
    ) -> Tensor:
        ctx.weight, ctx.settings = weight, (out_dim, groups, linear)
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        if not needs_values:
            return x.new_empty(len(x), weight.shape[out_dim])
        return linear.product(x, weight, out_dim, groups)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (x, _), weight, (out_dim, groups, linear), grad = ctx.saved_tensors, ctx.weight, ctx.settings, grad.contiguous()
        if x is not None:
            left, right = (grad, x) if out_dim == 1 else (x, grad)
            groups.put_off.append((weight, partial(_outer_products, left, right, groups)))
        grad_x = linear.product(grad, weight, 3 - out_dim, groups) if ctx.needs_input_grad[0] else None
        return grad_x, None, None, None, None, None


_apply = private.direct_apply(_Grouped)
