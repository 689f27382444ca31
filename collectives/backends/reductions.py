"""Which dtypes can be reduced and how, and the arithmetic for back ends that only move bytes."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

OPS = ("sum", "avg", "min", "max", "product")

_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.float8_e8m0fnu)
_COMMON_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_FLOATS = (*_COMMON_FLOATS, *_FLOAT8)
_COMPLEX = (torch.complex128, torch.complex64, torch.complex32)
_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)
_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, *_UNSIGNED)

ALLOWED = frozenset(
    [(dtype, op) for dtype in _FLOATS for op in OPS]
    + [(dtype, op) for dtype in _COMPLEX for op in ("sum", "avg", "product")]
    + [(dtype, op) for dtype in _INTEGERS for op in ("sum", "min", "max", "product")]
)

# Narrow floats round once, at the end. torch has no arithmetic on the wide unsigned types.
_ACCUMULATE_IN = {
    **dict.fromkeys((torch.float16, torch.bfloat16, *_FLOAT8), torch.float32),
    **dict.fromkeys(_UNSIGNED, torch.int64),
    torch.complex32: torch.complex64,
}
_COMBINE: dict[str, Callable[..., Tensor]] = {
    "sum": torch.add,
    "avg": torch.add,
    "min": torch.minimum,
    "max": torch.maximum,
    "product": torch.mul,
}
_TOP_BIT = -(2**63)


def check_reduction(dtype: torch.dtype, op: str) -> None:
    if (dtype, op) in ALLOWED:
        return
    if op not in OPS:
        raise ValueError(f"op must be one of {', '.join(map(repr, OPS))}, not {op!r}")
    possible = ", ".join(repr(other) for other in OPS if (dtype, other) in ALLOWED)
    advice = f"use one of {possible}, or convert the tensor" if possible else "convert the tensor first"
    raise TypeError(f"{op!r} is not defined for {dtype}; {advice}")


def reduce_rows(out: Tensor, rows: Sequence[Tensor], op: str, scratch: Tensor) -> None:
    """Combine two or more rows into `out`, one after another, so that the bits depend on nothing but the data.

    `out` may be any of the rows. `scratch` is overwritten, and may be one of the first two.
    """
    wide, combine = _ACCUMULATE_IN.get(out.dtype), _COMBINE[op]
    if wide is None:
        total = rows[0]
        for row in rows[1:]:
            total = combine(total, row, out=out if row is rows[-1] else scratch)
        if op == "avg":
            out.div_(len(rows))
        return
    # Flipping the top bit maps the order of uint64 onto that of int64.
    flip = out.dtype == torch.uint64 and op in ("min", "max")
    widened = (row.to(wide) ^ _TOP_BIT if flip else row.to(wide) for row in rows)
    total = functools.reduce(lambda total, row: combine(total, row, out=total), widened)
    out.copy_(total ^ _TOP_BIT if flip else total.div_(len(rows)) if op == "avg" else total)


def reduce_stack(out: Tensor, stack: Tensor, op: str) -> None:
    """Like `reduce_rows`, for the rows of a matrix that may be overwritten."""
    if op in ("min", "max") and out.dtype in _COMMON_FLOATS:
        (torch.amin if op == "min" else torch.amax)(stack, 0, out=out)
    else:
        rows = stack.unbind()
        reduce_rows(out, rows, op, rows[0])
