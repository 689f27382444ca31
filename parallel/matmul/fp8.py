"""Matmuls in fp8.

Every scale is a power of two. Scaling then moves only the exponent, so an entry is rounded alike under any scale that
keeps it in range. Hence a rank needs no collective to get the numbers of a global scale, and a matrix that was cast
by rows can be given one scale without being rounded again. Only entries below 2**-14 of the largest can differ.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardmesh.collectives import Group
from shardmesh.dtensor.torch_private import make_wrapper, no_torch_function, pytree
from shardmesh.parallel import torch_private as private
from shardmesh.parallel.compiling import fused
from shardmesh.parallel.matmul.ops import define, is_traced
from shardmesh.parallel.matmul.products import Operand, Product, side_by_side

# The kernels need every size to be a multiple of this.
ALIGNMENT = 16
_PRECISE, _WIDE = torch.float8_e4m3fn, torch.float8_e5m2
_EXPONENT, _MANTISSA = 0x7F800000, 0x007FFFFF


def scale_of(x: Tensor, by_rows: bool, dtype: torch.dtype = _PRECISE) -> Tensor:
    """The least power of two that brings `x` into the dtype's range: a column of them, or one in a 1 x 1 matrix."""
    if not x.numel():
        largest = x.new_zeros(x.shape[0] if by_rows else 1, 1)
    else:
        # The compiler rounds to 16 bits only what it stores, so two readers of such a maximum could get two scales.
        largest = (
            (x.float() if is_traced(x) or torch.compiler.is_compiling() else x)
            .abs()
            .amax(1 if by_rows else (0, 1), keepdim=True)
        )
    exact = (largest.float() / torch.finfo(dtype).max).clamp(min=2.0**-100)
    return ((exact.view(torch.int32) + _MANTISSA) & _EXPONENT).view(torch.float32)


def cast(parts: Sequence[Tensor], by_rows: bool, dtype: torch.dtype = _PRECISE) -> Operand:
    """The parts side by side."""
    scale = reduce(torch.maximum, [scale_of(x, by_rows, dtype) for x in parts])
    return Operand(side_by_side([(x.float() * scale.reciprocal()).to(dtype) for x in parts]), scale)


def _turn(parts: list[Tensor], scales: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The transpose of the parts, one below another, as a contiguous matrix with one scale."""
    out, scale = _new_turned(parts, scales)
    every = scales[0] if len(scales) == 1 else torch.cat(scales)
    scale = every.amax(0, keepdim=True) if len(every) else scale.fill_(1)
    for x, own, target in zip(parts, scales, out.split([len(x) for x in parts], 1), strict=True):
        if x.is_cuda and x.numel():
            from shardmesh.parallel.matmul.turn_kernel import turn

            turn(x if x.stride(1) == 1 else x.contiguous(), own, scale, target)
        else:
            target.copy_((x.float() * (own / scale)).t())
    return out, scale


def _new_turned(parts: list[Tensor], scales: list[Tensor]) -> tuple[Tensor, Tensor]:
    return parts[0].new_empty(parts[0].shape[1], sum(x.shape[0] for x in parts)), scales[0].new_empty(1, 1)


_opaque_turn = define("turn(Tensor[] parts, Tensor[] scales) -> (Tensor, Tensor)", _turn, _new_turned)


def _turned(parts: Sequence[Operand]) -> Operand:
    return Operand(*_opaque_turn([part.data for part in parts], [part.scale for part in parts]))


@dataclass(frozen=True)
class Fp8Product(Product):
    """With one scale for a whole gradient, that gets the dtype with the wider range.

    A rank's gradients are `shares` times those of one device. So that they round alike, that goes into their scales.
    """

    by_rows: bool
    is_compiled: bool = False
    shares: int = 1
    speed = 2
    can_be_sliced = False

    def of_input(self, x: Tensor) -> Operand:
        return cast([x], self.by_rows)

    def of_gradient(self, grads: Sequence[Tensor]) -> Operand:
        if torch.is_grad_enabled():
            raise RuntimeError("a matmul in fp8 has no second derivative; give parallelize fp8=False")
        dtype = _PRECISE if self.by_rows else _WIDE
        if self.shares.bit_count() == 1:
            return cast(grads, self.by_rows, dtype)
        data, scale = cast([grad.float() / self.shares for grad in grads], self.by_rows, dtype)
        return Operand(data, scale * self.shares)  # type: ignore[operator, arg-type]

    def of_weight(self, weight: Tensor) -> Operand:
        return Operand(weight.cast, weight.scale) if isinstance(weight, Fp8Weight) else cast([weight], self.by_rows)

    def output(self, x: Operand, weight: Operand, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        y = _multiply(*x, *weight, dtype, True)
        return y if bias is None else y.add_(bias)

    def input_gradient(self, grad: Operand, weights: Sequence[Operand], dtype: torch.dtype) -> Tensor:
        return _multiply(*grad, *_turned(weights), dtype, False)

    def weight_gradient(self, a: Operand, b: Operand, dtype: torch.dtype, into: Tensor | None = None) -> Tensor:
        gradient = _multiply(*_turned([a]), *_turned([b]), dtype, False)
        return gradient if into is None else into.add_(gradient)

    # The rest is FSDP's `Encoding`.

    def new_scale(self, rows: int, device: torch.device) -> Tensor:
        return torch.ones(rows if self.by_rows else 1, 1, device=device)

    def encode(self, shards: list[Tensor], casts: list[Tensor], scales: list[Tensor], group: Group) -> list[Tensor]:
        """Scales by tensor take one all-reduce. Those by row are returned, to be gathered with the weights."""
        run = fused if self.is_compiled and shards[0].is_cuda else lambda function: function
        casts = [each.view(_PRECISE) for each in casts]
        if self.by_rows:
            own = [scale.view(group.size, -1)[group.rank, : len(x)] for scale, x in zip(scales, shards, strict=True)]
            run(_cast_by_rows)(casts, own, shards)
            return scales
        group.all_reduce(found := run(_scales_of)(shards), "max")
        run(_cast_by_tensor)(casts, scales, shards, found)
        return []

    def parameter(self, cast: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
        return Fp8Weight(cast.view(_PRECISE), scale[: len(cast)] if self.by_rows else scale, dtype)


def _cast_by_rows(casts: list[Tensor], scales: list[Tensor], shards: list[Tensor]) -> None:
    for out, scale, shard in zip(casts, scales, shards, strict=True):
        found = scale_of(shard, True)
        out.copy_(shard.float() * found.reciprocal())
        scale.copy_(found[:, 0])


def _scales_of(shards: list[Tensor]) -> Tensor:
    return torch.stack([scale_of(shard, False) for shard in shards])


def _cast_by_tensor(casts: list[Tensor], scales: list[Tensor], shards: list[Tensor], found: Tensor) -> None:
    for at, (out, scale, shard) in enumerate(zip(casts, scales, shards, strict=True)):
        out.copy_(shard.float() * found[at].reciprocal())
        scale.copy_(found[at])


def _scaled_matmul(a: Tensor, of_a: Tensor, b: Tensor, of_b: Tensor, dtype: torch.dtype, fast: bool) -> Tensor:
    """`a @ b.T`. With `fast`, the GPU sums with fewer bits."""
    if not (a.is_cuda and a.numel() and b.numel()):
        return torch.mm(a.float() * of_a, (b.float() * of_b).t()).to(dtype)
    rows, columns, by_rows = len(a), len(b), of_a.numel() > 1 or of_b.numel() > 1
    a, b = _padded(a, 0), _padded(b, -columns % ALIGNMENT)
    if by_rows:
        of_a, of_b = of_a.expand(rows, 1).contiguous(), of_b.expand(columns, 1).contiguous()
        of_b = of_b if len(b) == columns else F.pad(of_b, (0, 0, 0, len(b) - columns))
    made = torch.bfloat16 if by_rows or dtype == torch.float64 else dtype
    out = private.scaled_mm(a, b.t(), of_a, of_b.view(1, -1), out_dtype=made, use_fast_accum=fast)
    return out[:, :columns].to(dtype).contiguous()


def _padded(x: Tensor, rows: int) -> Tensor:
    columns = -x.shape[1] % ALIGNMENT
    return F.pad(x.view(torch.uint8), (0, columns, 0, rows)).view(x.dtype) if rows or columns else x.contiguous()


_multiply = define(
    "scaled_matmul(Tensor a, Tensor of_a, Tensor b, Tensor of_b, ScalarType dtype, bool fast) -> Tensor",
    _scaled_matmul,
    lambda a, of_a, b, of_b, dtype, fast: a.new_empty(a.shape[0], b.shape[0], dtype=dtype),
)


class Fp8Weight(Tensor):
    """A weight as FSDP gathered it. Its own layer takes the cast; any other reader gets the rounded values."""

    __slots__ = ("cast", "scale")  # What is in a gathered parameter's dict passes to its shard.
    cast: Tensor
    scale: Tensor
    __torch_function__ = no_torch_function  # type: ignore[assignment]

    def __new__(cls, cast: Tensor, scale: Tensor, dtype: torch.dtype) -> Fp8Weight:
        weight = make_wrapper(cls, cast.shape, dtype=dtype, device=cast.device)
        weight.cast, weight.scale = cast, scale
        return weight

    def __tensor_flatten__(self) -> tuple[list[str], torch.dtype]:
        return ["cast", "scale"], self.dtype

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], dtype: torch.dtype, *_: Any) -> Fp8Weight:
        return Fp8Weight(inner["cast"], inner["scale"], dtype)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Fp8Weight(shape={tuple(self.shape)}, dtype={self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op is torch.ops.aten.detach.default:
            return Fp8Weight(args[0].cast, args[0].scale, args[0].dtype)
        if private.writes_first_argument(op) and isinstance(args[0], cls):
            raise RuntimeError(
                f"{op} writes to a weight that is gathered in fp8; change it between steps, or leave fp8 off"
            )
        args, kwargs = pytree.tree_map_only(cls, lambda x: (x.cast.float() * x.scale).to(x.dtype), (args, kwargs or {}))
        return op(*args, **kwargs)
