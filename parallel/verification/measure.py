"""How far two tensors are apart, and how far rounding alone would put them."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch

from shardmesh.dtensor import DTensor

# Bounds on the relative error in norm. Another order of summation stays well inside them, and a lost or doubled
# term of a sum is far outside.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}


def coarsest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    """The floating-point dtype that rounds most, of those with a tolerance."""
    real = {dtype.to_real() for dtype in dtypes if dtype.is_floating_point or dtype.is_complex}
    if torch.float32 in real and torch.cuda.is_initialized() and torch.backends.cuda.matmul.fp32_precision == "tf32":
        real.add(torch.float16)  # As many mantissa bits.
    known = (dtype if dtype in TOLERANCES else torch.bfloat16 for dtype in real)
    return max(known, key=TOLERANCES.__getitem__, default=torch.float64)


def whole(x: torch.Tensor) -> torch.Tensor:
    return (x.full_tensor() if isinstance(x, DTensor) else x).detach()


def _wide(x: torch.Tensor) -> torch.Tensor:
    x = x.to_dense() if x.is_sparse else x
    return x.to(torch.promote_types(x.dtype, torch.float32))


def typical(x: torch.Tensor) -> float:
    """The root mean square of the finite entries."""
    return torch.linalg.vector_norm(_wide(x).nan_to_num(0, 0, 0)).item() / math.sqrt(max(x.numel(), 1))


def error(got: torch.Tensor, want: torch.Tensor, floor: float = 0.0) -> float:
    """The norm of the difference over that of `want`, whose entries count as no smaller than `floor`."""
    if got.shape != want.shape:
        return math.inf
    if not (want.is_floating_point() or want.is_complex()):
        return 0.0 if torch.equal(got.to(want.device), want) else math.inf
    got, want = _wide(got.to(want.device)), _wide(want)
    # Masked entries are infinite or huge on both sides, and would hide all the others.
    masked = (got == want) & (want.abs() > 1e30) | (got.isnan() & want.isnan())
    difference = (got - want).masked_fill(masked, 0)
    if not difference.isfinite().all():
        return math.inf
    apart, size = typical(difference), max(typical(want.masked_fill(masked, 0)), floor)
    return apart / size if size else math.inf if apart else 0.0


def scale(got: torch.Tensor, want: torch.Tensor, within: float) -> float | None:
    """The factor by which `got` is `want`, if there is one."""
    if got.shape != want.shape or not want.is_floating_point() or not typical(want):
        return None
    got, want = _wide(got.to(want.device)), _wide(want)
    factor = ((got * want).sum() / (want * want).sum()).item()
    return factor if factor and error(got, want * factor) <= within else None


def share_of(want: torch.Tensor, got: torch.Tensor, parts: int, index: int) -> torch.Tensor | None:
    """The chunk of `want` that `got` would be, if it is a plain shard of it."""
    dims = [dim for dim, (a, b) in enumerate(zip(want.shape, got.shape, strict=False)) if a != b]
    if got.ndim != want.ndim or len(dims) != 1 or got.shape[dims[0]] * parts != want.shape[dims[0]]:
        return None
    return want.chunk(parts, dims[0])[index]
