"""The two permutations of rows that take tokens to experts and back. Each is the other's gradient.

`places` has a line for each row of the short side, with the rows of the long side that stand for it, or -1.
"""

from __future__ import annotations

import torch
from torch import Tensor

from shardmesh.dtensor.autograd.plain_operands import has_values


def spread(x: Tensor, places: Tensor, rows: int, scale: float = 1.0) -> Tensor:
    """Each row of `x`, at each of its places. Rows that nothing names are left unset."""
    out = x.new_empty(rows, x.shape[1])
    if not (out.numel() and x.numel() and has_values(x)):
        return out
    if x.is_cuda:
        from shardmesh.parallel.expert.travel import move_kernels

        move_kernels.spread(x.contiguous(), places, out, scale)
        return out
    sources, targets = _pairs(places)
    return out.index_copy_(0, targets, x[sources] if scale == 1 else x[sources] * scale)


def collect(x: Tensor, places: Tensor, out: Tensor | None = None, scale: float = 1.0) -> Tensor:
    """For each line, the sum of the rows of `x` at its places. It is rounded once, and the same in every run."""
    out = x.new_empty(len(places), x.shape[1]) if out is None else out
    if not (out.numel() and x.numel() and has_values(x)):
        return out.zero_()
    if x.is_cuda:
        from shardmesh.parallel.expert.travel import move_kernels

        move_kernels.collect(x.contiguous(), places, out, scale)
        return out
    targets, sources = _pairs(places)
    total = x.new_zeros(out.shape, dtype=torch.promote_types(x.dtype, torch.float32))
    return out.copy_(total.index_add_(0, targets, x[sources].to(total.dtype), alpha=scale))


def _pairs(places: Tensor) -> tuple[Tensor, Tensor]:
    lines, columns = (places >= 0).nonzero(as_tuple=True)
    return lines, places[lines, columns].long()
