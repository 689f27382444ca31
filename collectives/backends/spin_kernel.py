"""Keeps a CUDA stream busy for a time. Torch's own kernel counts cycles, whose rate falls by a quarter under load."""

# mypy: ignore-errors

import triton
from triton.language.extra.cuda import globaltimer

from shardmesh.collectives.kernel_launcher import Launcher


@triton.jit(do_not_specialize=["nanoseconds"])
def _spin_kernel(nanoseconds):
    end = globaltimer() + nanoseconds
    while globaltimer() < end:
        pass


_launch = Launcher(_spin_kernel, num_warps=1)


def spin(seconds: float, device: int) -> None:
    """On the current stream, with one warp."""
    _launch(device, (1, 1, 1), round(seconds * 1e9))
