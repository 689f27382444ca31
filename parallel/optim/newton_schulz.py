"""Orthogonalises whole matrices in bfloat16, with the roundings of `torch.optim.Muon`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# A batched matmul may add in another order than torch's Muon does, and the iteration amplifies that. So it is kept for
# many small matrices, which one at a time would leave a GPU waiting for the host.
_FEWEST_BATCHED = 4
_SMALL = 2**22


def orthogonalise_(stack: Tensor, coefficients: Sequence[float], steps: int, eps: float) -> None:
    """Bring the singular values of each `stack[i]` near to 1, in place."""
    matrices, rows, columns = stack.shape
    wide = stack.mT if rows > columns else stack
    is_batched = matrices >= _FEWEST_BATCHED and rows * columns < _SMALL
    for each in (wide,) if is_batched else wide.unbind():
        each.copy_(_iterate(each, coefficients, steps, eps))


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
