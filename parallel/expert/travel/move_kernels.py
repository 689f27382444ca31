"""The permutations of `moves` on a GPU. Each reads and writes every row once, with no atomics."""

# mypy: ignore-errors

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardmesh.collectives.kernel_launcher import Launcher

_TILE, _WIDEST = 2048, 1024


@triton.jit(do_not_specialize=["lines"], do_not_specialize_on_alignment=["places"])
def _move_rows(
    short,
    long,
    places,
    lines,
    SCALE: tl.constexpr,
    WIDTH: tl.constexpr,
    PLACES: tl.constexpr,
    LINES: tl.constexpr,
    COLUMNS: tl.constexpr,
    SUM: tl.constexpr,
    SPREADS: tl.constexpr,
):
    line = (tl.program_id(0) * LINES + tl.arange(0, LINES)).to(tl.int64)
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    own, is_own = short + line[:, None] * WIDTH + column, (line < lines)[:, None] & (column < WIDTH)
    scale = tl.full((1, 1), SCALE, SUM)
    if SPREADS:  # noqa: SIM108 - Triton decides a statement when it compiles.
        values = tl.load(own, is_own).to(SUM) * scale
    else:
        values = tl.zeros((LINES, COLUMNS), SUM)
    for at in tl.range(0, PLACES, loop_unroll_factor=8):
        place = tl.load(places + line * PLACES + at, line < lines, other=-1).to(tl.int64)[:, None]
        other, is_named = long + place * WIDTH + column, (place >= 0) & (column < WIDTH)
        if SPREADS:
            tl.store(other, values, is_named)
        else:
            values += tl.load(other, is_named, other=0).to(SUM)
    if not SPREADS:
        tl.store(own, values * scale, is_own)


_launch = Launcher(_move_rows)


def _move(short: Tensor, long: Tensor, places: Tensor, scale: float, spreads: bool) -> None:
    (lines, count), width = places.shape, short.shape[1]
    columns = min(1 << (width - 1).bit_length(), _WIDEST)
    each, total = _TILE // columns, tl.float64 if short.dtype == torch.float64 else tl.float32
    grid, sizes = (-(-lines // each), -(-width // columns), 1), (width, count, each, columns)
    _launch(short.get_device(), grid, short, long, places, lines, float(scale), *sizes, total, spreads)


def spread(x: Tensor, places: Tensor, out: Tensor, scale: float) -> None:
    _move(x, out, places, scale, spreads=True)


def collect(x: Tensor, places: Tensor, out: Tensor, scale: float) -> None:
    _move(out, x, places, scale, spreads=False)
