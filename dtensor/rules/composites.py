"""Composite ops that torch would take apart wrongly for a DTensor, before dispatch could see them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardmesh.dtensor.registry import aten_ops
from shardmesh.dtensor.rules.blocks import aten
from shardmesh.dtensor.tensor import DTensor
from shardmesh.dtensor.torch_private import before_autograd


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
    for _op in aten_ops(f"linalg_matrix_rank.{_form}"):
        before_autograd(_op, partial(_into_out, aten.linalg_matrix_rank))
