"""Launches Triton kernels at less cost to the host than Triton's own call, which binds its arguments anew each time."""

from typing import Any

import torch
from torch import Tensor

from shardmesh.collectives.torch_private import current_device, current_stream_pointer


class Launcher:
    """For a kernel that takes tensors, constants, and counts that are listed in its `do_not_specialize`."""

    def __init__(self, kernel: Any, **options: Any) -> None:
        self._kernel, self._options = kernel, options
        self._is_count = [parameter.do_not_specialize for parameter in kernel.params]
        self._compiled: dict[tuple[Any, ...], Any] = {}

    def __call__(self, device: int, grid: tuple[int, int, int], *args: Any) -> None:
        """On the device's current stream."""
        if device != current_device():
            with torch.cuda.device(device):
                return self(device, grid, *args)
        # It tells apart all that Triton does: of a tensor the dtype and alignment, and of a count whether 32 bits do.
        kinds = [
            x >> 31 if is_count else (x.dtype, x.data_ptr() % 16) if isinstance(x, Tensor) else x
            for x, is_count in zip(args, self._is_count, strict=True)
        ]
        if (compiled := self._compiled.get(key := (device, *kinds))) is None:
            compiled = self._compiled[key] = self._kernel.warmup(*args, grid=grid, **self._options)
        return compiled[grid](*args, stream=current_stream_pointer(device))
