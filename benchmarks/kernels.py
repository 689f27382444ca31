"""Where a GPU's time goes in one step, from torch's profiler."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

# A kernel is of the first kind that has a word in its name. A modelled network's kernels spin.
KINDS = {
    "communication": ("nccl", "spin_kernel"),
    "attention": ("sdpa", "flash", "fmha"),
    "matmul": ("nvjet", "gemm", "cutlass"),
    "fused": ("triton", "_turn", "_swiglu"),
    "permutations": ("_move_rows", "_count_rows", "_place_rows", "_sort_rows"),
    "optimizer": ("multi_tensor",),
    "copies": ("memcpy", "memset", "copy"),
    "other": ("",),
}


class Kernel(NamedTuple):
    name: str
    start_ms: float
    end_ms: float

    @property
    def kind(self) -> str:
        return next(kind for kind, words in KINDS.items() if any(word in self.name.lower() for word in words))


def kernels_of(step: Callable[[], object]) -> list[Kernel]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    events = (event for event in profile.events() or () if event.device_type.name == "CUDA")
    return [
        Kernel(x.name, x.time_range.start / 1e3, x.time_range.end / 1e3) for x in events if not x.is_user_annotation
    ]


def time_by_kind(kernels: list[Kernel]) -> dict[str, float]:
    return {kind: sum(x.end_ms - x.start_ms for x in kernels if x.kind == kind) for kind in KINDS}


def exposed_ms(kernels: list[Kernel]) -> float:
    """The time in which only communication runs."""
    return _busy_ms(kernels) - _busy_ms(x for x in kernels if x.kind != "communication")


def _busy_ms(kernels: Iterable[Kernel]) -> float:
    total, reached = 0.0, -torch.inf
    for kernel in sorted(kernels, key=lambda x: x.start_ms):
        total += max(kernel.end_ms - max(kernel.start_ms, reached), 0)
        reached = max(reached, kernel.end_ms)
    return total
