"""Transposes a matrix in fp8 while it changes its scale. Torch's own copy moves one byte for each thread."""

# mypy: ignore-errors

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE = 128


@triton.jit
def _turn(x, scales, scale, out, rows, columns, x_step, scales_step, out_step, TILE: tl.constexpr):
    row = (tl.program_id(0) * TILE + tl.arange(0, TILE)).to(tl.int64)
    column = (tl.program_id(1) * TILE + tl.arange(0, TILE)).to(tl.int64)
    is_inside = (row < rows)[:, None] & (column < columns)[None, :]
    values = tl.load(x + row[:, None] * x_step + column[None, :], is_inside).to(tl.float32)
    ratios = tl.load(scales + row * scales_step, row < rows) / tl.load(scale)
    turned = tl.trans((values * ratios[:, None]).to(out.dtype.element_ty))
    tl.store(out + column[:, None] * out_step + row[None, :], turned, tl.trans(is_inside))


def turn(x: Tensor, scales: Tensor, scale: Tensor, out: Tensor) -> None:
    """`out = (x * scales / scale).T`, where the rows of `x` and of `out` are contiguous."""
    grid = triton.cdiv(x.shape[0], _TILE), triton.cdiv(x.shape[1], _TILE)
    steps = x.stride(0), scales.stride(0) * (len(scales) > 1), out.stride(0)
    with torch.cuda.device(x.device):
        _turn[grid](x, scales, scale, out, *x.shape, *steps, _TILE, num_warps=8)
