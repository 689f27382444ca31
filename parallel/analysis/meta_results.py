"""The results of ops on meta tensors. Most meta kernels are slow Python, and repeated blocks ask the same again."""

from __future__ import annotations

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from shardmesh.dtensor.dispatch.call import meta_kernel
from shardmesh.dtensor.nested import found, mapped
from shardmesh.dtensor.propagation.schema import schema_of
from shardmesh.dtensor.torch_private import Op

_MOST_KNOWN = 1 << 14
_known: dict[tuple[Op, torch.dtype, str], Any] = {}


def meta_result(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What the op gives for these meta tensors."""
    if not (_makes_new_tensors(op) and all(map(_is_plain, found((args, kwargs))))):
        return meta_kernel(op)(*args, **kwargs)
    # As text, since 1, 1.0 and True are equal but give other dtypes.
    key = op, torch.get_default_dtype(), repr(mapped(_form, (args, kwargs)))
    if key in _known:
        return mapped(lambda make: make(), _known[key], partial)
    result = meta_kernel(op)(*args, **kwargs)
    if all(_is_plain(x) and not x.storage_offset() for x in found(result)):
        if len(_known) >= _MOST_KNOWN:
            _known.clear()
        _known[key] = mapped(_maker, result)
    return result


@cache
def _makes_new_tensors(op: Op) -> bool:
    return op.namespace == "aten" and not (op.is_view or schema_of(op).written)


def _is_plain(x: Tensor) -> bool:
    return type(x) in (Tensor, nn.Parameter) and x.is_meta and x.layout is torch.strided and not x.is_nested


def _form(x: Tensor) -> tuple[Any, ...]:
    return x.shape, x.stride(), x.dtype


def _maker(x: Tensor) -> partial[Tensor]:
    return partial(torch.empty_strided, x.shape, x.stride(), dtype=x.dtype, device="meta")
