"""Keeps a CUDA stream busy for a time. Torch's own kernel counts cycles, whose rate falls by a quarter under load."""

# mypy: ignore-errors

import triton
from triton.language.extra.cuda import globaltimer


@triton.jit(do_not_specialize=["nanoseconds"])
def _spin_kernel(nanoseconds):
    end = globaltimer() + nanoseconds
    while globaltimer() < end:
        pass


def spin(seconds: float) -> None:
    """On the current stream, with one warp."""
    _spin_kernel[(1,)](round(seconds * 1e9), num_warps=1)
