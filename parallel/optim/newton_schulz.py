"""Orthogonalises whole matrices in bfloat16, with the roundings of `torch.optim.Muon`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from shardmesh.dtensor.autograd.plain_operands import has_values

# Many small matrices, one at a time, would leave a GPU waiting for the host.
_FEWEST_BATCHED = 4
_SMALL = 2**22
_verdicts: dict[tuple[torch.Size, torch.device], bool] = {}


def orthogonalise_(stack: Tensor, coefficients: Sequence[float], steps: int, eps: float) -> None:
    """Bring the singular values of each `stack[i]` near to 1, in place."""
    matrices, rows, columns = stack.shape
    is_worth_batching = matrices >= _FEWEST_BATCHED and rows * columns < _SMALL
    is_batched = is_worth_batching and _batches_exactly(stack)
    for each in (_wide(stack),) if is_batched else _wide(stack).unbind():
        each.copy_(_iterate(each, coefficients, steps, eps))


def _wide(stack: Tensor) -> Tensor:
    return stack.mT if stack.shape[1] > stack.shape[2] else stack


def _batches_exactly(stack: Tensor) -> bool:
    """For some shapes batched matmuls round otherwise than single ones, and the iteration amplifies that to percents.

    So each shape is tried once, on random numbers.
    """
    key = stack.shape, stack.device
    if key not in _verdicts and has_values(stack):
        trial = _wide(torch.empty_like(stack).normal_(generator=torch.Generator(stack.device).manual_seed(0)))
        iterate = partial(_iterate, coefficients=(3.4, -4.7, 2.1), steps=5, eps=0.0)
        _verdicts[key] = all(map(torch.equal, iterate(trial), map(iterate, trial)))
    return _verdicts.get(key, True)


def _iterate(x: Tensor, coefficients: Sequence[float], steps: int, eps: float) -> Tensor:
    """`steps` times, x becomes (a + b G + c G G) x, where G is x times its transpose."""
    linear, cubic, quintic = coefficients
    multiply_add: Callable[..., Tensor] = torch.addmm if x.ndim == 2 else torch.baddbmm
    norm = torch.linalg.vector_norm(x) if x.ndim == 2 else torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True)
    # The iteration converges for singular values up to 1, and none exceeds the Frobenius norm.
    x = x / norm.clamp(min=eps)
    for _ in range(steps):
        gram = x @ x.mT
        x = multiply_add(x, multiply_add(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x
