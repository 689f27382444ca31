"""`silu(gate) * up * weight`, the middle of most experts, in one kernel each way. It keeps only its inputs."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardmesh.dtensor.autograd.plain_operands import has_values
from shardmesh.parallel import torch_private as private


def _kernels(x: Tensor) -> Any:
    if not (x.is_cuda and x.numel() and x.itemsize <= 4 and has_values(x)):
        return None
    from shardmesh.parallel.expert.compute import swiglu_kernels

    return swiglu_kernels


def _halves(hidden: Tensor) -> tuple[Tensor, ...]:
    return hidden.to(torch.promote_types(hidden.dtype, torch.float32)).chunk(2, 1)


class _SwiGlu(torch.autograd.Function):
    """Each row of `hidden` is its gate and then its `up`, and has one of the `weights`."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, weights)
        out = hidden.new_empty(len(hidden), hidden.shape[1] // 2)
        if kernels := _kernels(hidden):
            kernels.run(hidden, weights, out, None, None)
        elif has_values(hidden):
            gate, up = _halves(hidden)
            out.copy_(F.silu(gate) * up * weights[:, None])
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        hidden, weights = ctx.saved_tensors
        of_hidden, of_weights = torch.empty_like(hidden), torch.empty_like(weights)
        if kernels := _kernels(hidden):
            kernels.run(hidden, weights, grad.contiguous(), of_hidden, of_weights)
        elif has_values(hidden):
            gate, up = _halves(hidden)
            active, share, weighted = F.silu(gate), gate.sigmoid(), grad * weights[:, None]
            of_hidden.copy_(torch.cat([weighted * up * (share + active * (1 - share)), weighted * active], 1))
            of_weights.copy_((grad * active * up).sum(1))
        return of_hidden, of_weights


swiglu = private.direct_apply(_SwiGlu)
