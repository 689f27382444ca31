"""`swiglu` on a GPU. A compiled function would do the same, at several times the cost to the host."""

# mypy: ignore-errors

import triton
import triton.language as tl

from shardmesh.collectives.kernel_launcher import Launcher

_LINES, _COLUMNS = 4, 256


@triton.jit(do_not_specialize=["rows"])
def _swiglu_rows(
    hidden, weights, short, of_hidden, of_weights, rows, WIDTH: tl.constexpr, LINES: tl.constexpr, COLUMNS: tl.constexpr
):
    """`short` gets the result, or with `of_hidden` it is the result's gradient."""
    row = (tl.program_id(0) * LINES + tl.arange(0, LINES)).to(tl.int64)
    weight, total = tl.load(weights + row, row < rows).to(tl.float32)[:, None], tl.zeros((LINES, COLUMNS), tl.float32)
    for first in range(0, WIDTH, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        at, own = row[:, None] * (2 * WIDTH) + column, short + row[:, None] * WIDTH + column
        exists = (row < rows)[:, None] & (column < WIDTH)
        gate = tl.load(hidden + at, exists, other=0).to(tl.float32)
        up = tl.load(hidden + at + WIDTH, exists, other=0).to(tl.float32)
        share = tl.sigmoid(gate)
        active = gate * share
        if of_hidden is None:
            tl.store(own, active * up * weight, exists)
        else:
            grad = tl.load(own, exists, other=0).to(tl.float32)
            tl.store(of_hidden + at, grad * weight * up * (share + active * (1 - share)), exists)
            tl.store(of_hidden + at + WIDTH, grad * weight * active, exists)
            total += grad * active * up
    if of_hidden is not None:
        tl.store(of_weights + row, tl.sum(total, 1), row < rows)


_launch = Launcher(_swiglu_rows)


def run(hidden, weights, short, of_hidden, of_weights):
    rows, width = short.shape
    grid = -(-rows // _LINES), 1, 1
    _launch(hidden.get_device(), grid, hidden, weights, short, of_hidden, of_weights, rows, width, _LINES, _COLUMNS)
