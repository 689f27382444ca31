"""Ops that torch would get wrong for a DTensor, before dispatch could see them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardmesh.dtensor.rules.blocks import aten
from shardmesh.dtensor.tensor import DTensor
from shardmesh.dtensor.torch_private import before_autograd, before_jiterator


def _whole_places(tensor_split: Any, x: Tensor, places: Tensor, *rest: Any) -> Any:
    """`tensor_split` reads its places straight from memory, which a DTensor does not have."""
    return tensor_split(x, places.full_tensor() if isinstance(places, DTensor) else places, *rest)


before_autograd(aten.tensor_split.tensor_indices_or_sections, _whole_places)


def _into_out(functional: Callable[..., Tensor], op: Any, *args: Any, out: Tensor, **kwargs: Any) -> Tensor:
    if not any(isinstance(value, DTensor) for value in (*args, *kwargs.values(), out)):
        return op(*args, out=out, **kwargs)
    # Unlike `copy_`, this checks and resizes `out` as torch does. True changes no value and no dtype.
    return torch.mul(functional(*args, **kwargs), True, out=out)


# It writes through an `_unsafe_view` of `out`, which here may be a copy. Other ops make that view only of a temporary,
# which would be costly to keep in step.
before_autograd(aten.kron.out, partial(_into_out, torch.kron))

# It never writes `out` if its input is a tensor subclass.
for _form in ("out", "out_tol_tensor", "atol_rtol_tensor_out", "atol_rtol_float_out"):
    before_autograd(getattr(aten.linalg_matrix_rank, _form), partial(_into_out, aten.linalg_matrix_rank))


def _matmul_into(op: Any, a: Tensor, b: Tensor, *, out: Tensor) -> Tensor:
    """For batches, torch asks if a reshape of `out` shares its storage, and cannot go on if it does not."""
    if not isinstance(out, DTensor) or max(a.ndim, b.ndim) < 3 or out.dtype != a.dtype:
        return op(a, b, out=out)
    # Autocast leaves `out=` forms alone.
    with nullcontext() if out.is_meta else torch.autocast(out.device.type, enabled=False):
        return _into_out(torch.matmul, op, a, b, out=out)


before_autograd(aten.matmul.out, _matmul_into)


def _refuse_raw_kernel(tensors: tuple[Any, ...]) -> None:
    """The kernel would follow a null pointer, after which the process cannot use the GPU."""
    if any(isinstance(x, DTensor) for x in tensors):
        raise NotImplementedError(
            "a jiterator kernel reads a tensor's storage, which a sharded tensor does not have; call it in local_map"
        )


before_jiterator(_refuse_raw_kernel)


def _is_same_kind(is_compatible: Any, tensor: Tensor, other: Tensor) -> bool:
    """Torch asks this before `tensor.data = other`, which would leave a plain tensor with a wrapper's null pointer."""
    fits = isinstance(tensor, DTensor) if isinstance(other, DTensor) else not hasattr(other, "_has_no_memory")
    return fits and is_compatible(tensor, other)


before_autograd(aten._has_compatible_shallow_copy_type.default, _is_same_kind)
