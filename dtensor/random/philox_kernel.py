"""The Triton kernel of `philox.py`. It repeats cuRAND's arithmetic step by step, fused multiply-adds included."""

# mypy: ignore-errors

import struct

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from shardmesh.dtensor.random.indexing import MOST_LEVELS, Box, Launch

_TILE = 1024
_SCALARS = "count start first stop threads counter seed_low seed_high a b scale n1 n2 n3 n4 n5 s0 s1 s2 s3 s4 s5"


def launch_kernel(
    out: torch.Tensor, box: Box, launch: Launch, seed: int, kind: int, width: int, double: bool, numbers: tuple
) -> None:
    levels = [*reversed(box.levels), *[(1, 0)] * (MOST_LEVELS - len(box.levels))]
    counts, steps = zip(*levels, strict=True)
    # Triton would round a Python float to 32 bits, so the numbers travel as the bits of doubles.
    bits = struct.unpack("3q", struct.pack("3d", *numbers))
    with torch.cuda.device(out.device):
        _draw[(triton.cdiv(out.numel(), _TILE),)](
            out,
            *(out.numel(), box.start, launch.start, launch.stop, launch.threads, launch.offset // 4),
            *(seed & 0xFFFFFFFF, seed >> 32, *bits, *counts[:-1], *steps),
            LEVELS=len(box.levels),
            KIND=kind,
            WIDTH=width,
            DOUBLE=double,
            TILE=_TILE,
            enable_fp_fusion=False,
        )


@triton.jit
def _unit(bits):
    return bits.to(tl.float32) * 2.3283064365386963e-10 + 1.1641532182693481e-10


@triton.jit
def _bits53(low, high):
    return (low.to(tl.uint64) ^ (high.to(tl.uint64) << 21)).to(tl.float64)


@triton.jit
def _single(r0, r1, r2, r3, lane, NORMAL: tl.constexpr):
    first, second = tl.where(lane < 2, r0, r2), tl.where(lane < 2, r1, r3)
    if NORMAL:
        radius = libdevice.sqrt_rn(-2.0 * libdevice.log(_unit(first)))
        turn = tl.full(second.shape, 6.2831854820251465 * 2.3283064365386963e-10, tl.float32)
        angle = tl.fma(second.to(tl.float32), turn, turn * 0.5)
        value = tl.where(lane % 2 == 0, libdevice.fast_sinf(angle), libdevice.fast_cosf(angle)) * radius
    else:
        value = _unit(tl.where(lane % 2 == 0, first, second))
    return value


@triton.jit
def _double(r0, r1, r2, r3, lane, NORMAL: tl.constexpr):
    step = tl.full(r0.shape, 1.1102230246251565e-16, tl.float64)
    first, second = _bits53(r0, r1) * step + step * 0.5, _bits53(r2, r3) * step + step * 0.5
    if NORMAL:
        radius = libdevice.sqrt_rn(-2.0 * libdevice.log(first))
        value = tl.where(lane == 0, libdevice.sinpi(second * 2.0), libdevice.cospi(second * 2.0)) * radius
    else:
        value = tl.where(lane == 0, first, second)
    return value


@triton.jit(do_not_specialize=_SCALARS.split())
def _draw(
    out,
    count: tl.int64,
    start: tl.int64,
    first: tl.int64,
    stop: tl.int64,
    threads: tl.int64,
    counter: tl.int64,
    seed_low: tl.int64,
    seed_high: tl.int64,
    a: tl.int64,
    b: tl.int64,
    scale: tl.int64,
    n1: tl.int64,
    n2: tl.int64,
    n3: tl.int64,
    n4: tl.int64,
    n5: tl.int64,
    s0: tl.int64,
    s1: tl.int64,
    s2: tl.int64,
    s3: tl.int64,
    s4: tl.int64,
    s5: tl.int64,
    LEVELS: tl.constexpr,
    KIND: tl.constexpr,
    WIDTH: tl.constexpr,
    DOUBLE: tl.constexpr,
    TILE: tl.constexpr,
):
    mine = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    counts, steps = (n1, n2, n3, n4, n5), (s0, s1, s2, s3, s4, s5)
    place, rest = tl.zeros_like(mine) + start, mine
    for level in tl.static_range(LEVELS):
        if level == LEVELS - 1:
            place += rest * steps[level]
        else:
            place += rest % counts[level] * steps[level]
            rest = rest // counts[level]
    wanted = (mine < count) & (place >= first) & (place < stop)
    place = tl.where(wanted, place - first, 0)

    thread, turn = place // WIDTH % threads, place // WIDTH // threads
    if WIDTH > 1:
        draw, lane = turn * ((WIDTH + 3) // 4) + place % WIDTH // 4, place % WIDTH % 4
    elif DOUBLE and KIND != 2:
        draw, lane = turn // 2, turn % 2
    else:
        draw, lane = turn // 4, turn % 4
    draw += counter
    low, high, stream = draw.to(tl.uint32), (draw >> 32).to(tl.uint32), thread.to(tl.uint32)
    r0, r1, r2, r3 = tl.philox(seed_high << 32 | seed_low, low, high, stream, tl.zeros_like(stream))

    if DOUBLE and KIND != 2:
        value = _double(r0, r1, r2, r3, lane, KIND == 1)
    else:
        value = _single(r0, r1, r2, r3, lane, KIND == 1)
    if DOUBLE:
        value = value.to(tl.float64)
    zeros = tl.zeros_like(mine)
    base = (zeros + a).to(tl.float64, bitcast=True).to(value.dtype)
    if KIND == 2:
        result = value < base
    else:
        factor = (zeros + scale).to(tl.float64, bitcast=True).to(value.dtype)
        result = tl.fma(value, factor, base).to(out.dtype.element_ty)
        if KIND == 0:  # cuRAND's numbers include 1, and torch's ranges exclude their end.
            end = (zeros + b).to(tl.float64, bitcast=True).to(value.dtype)
            result = tl.where(result.to(value.dtype) == end, base.to(out.dtype.element_ty), result)
    tl.store(out + mine, result, mask=wanted)
