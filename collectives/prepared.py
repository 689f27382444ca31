"""The collectives of every tensor-parallel block, with all that does not depend on the data worked out once."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from shardmesh.collectives import functional
from shardmesh.collectives.backends.base import Work
from shardmesh.collectives.group import Group
from shardmesh.collectives.torch_private import dispatch_modes


class PreparedCollective:
    """An even "all_gather" or summing "reduce_scatter" along `dim`, or an "all_reduce", of one shape and dtype.

    It gives what the function of that name in `functional` gives, and leaves every unusual case to that function.
    """

    def __init__(self, kind: str, group: Group, shape: torch.Size, dtype: torch.dtype, dim: int = 0) -> None:
        self.kind, self.group, self.shape, self.dtype = kind, group, shape, dtype
        self.general = partial(getattr(functional, kind), group=group, **({} if kind == "all_reduce" else {"dim": dim}))
        self.is_direct = dtype.is_floating_point and all(type(size) is int for size in shape)
        if not self.is_direct:
            return
        sizes = list(shape)
        if kind != "all_reduce":
            sizes[dim] = sizes[dim] * group.size if kind == "all_gather" else sizes[dim] // group.size
            # Otherwise a rank's part is not one run of memory.
            self.is_direct = math.prod(shape[:dim]) == 1
        self.out_sizes: tuple[Any, ...] = tuple(sizes) or ((),)  # Torch parses these faster than one tuple.
        self.nbytes = max(math.prod(sizes), shape.numel()) * dtype.itemsize
        detail = None if kind == "all_gather" else "sum"
        self.options = (None,) if kind == "all_gather" else ("sum", None)
        self.calls = [(kind, device, dtype, shape, detail) for device in ("cpu", "cuda")]

    def __call__(self, x: Tensor) -> Tensor:
        if is_compiling() or not self.is_direct or type(x) is not Tensor or dispatch_modes():
            return self.general(x)
        if x.shape != self.shape or x.dtype is not self.dtype or not x.is_contiguous() or x.is_neg():
            return self.general(x)
        if x.requires_grad and torch.is_grad_enabled():
            return self.general(x)
        out = x.new_empty(*self.out_sizes)
        self.start(out, x, False)
        return out

    def start(self, out: Tensor, x: Tensor, async_op: bool) -> Work:
        """With no checks: for contiguous buffers of the right sizes, which in an all-reduce may be one."""
        args = (out, "sum", x) if self.kind == "all_reduce" else (out, x, *self.options)
        return self.group._start(self.calls[x.is_cuda], self.kind, x.device, self.nbytes, args, async_op)
