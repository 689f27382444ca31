"""What Lightning and its hooks put in a checkpoint beside the weights: any objects, with sharded tensors among them."""

from __future__ import annotations

import io
import pickle
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_with_path

from shardmesh.checkpoint import CheckpointError
from shardmesh.dtensor import DTensor

_MARK = "shardmesh tensor "


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, DTensor):
            raise CheckpointError("a sharded tensor is inside an object; put it in the checkpoint's dicts or lists")
        return NotImplemented


def packed(state: dict[str, Any]) -> tuple[bytes, dict[str, Tensor]]:
    """The bytes of `torch.save`, with a mark for each sharded tensor; and those tensors by their marks."""
    tensors: dict[str, Tensor] = {}
    facts, written = {}, io.BytesIO()

    def marked(path: Any, value: Any) -> Any:
        if not isinstance(value, DTensor):
            return value
        tensors[mark := f"{_MARK}{len(tensors)}"] = value
        facts[mark] = str(getattr(path[-1], "key", "")), list(value.shape), value.dtype
        return mark

    guarded = SimpleNamespace(__name__="pickle", Pickler=_Pickler)
    torch.save((tree_map_with_path(marked, state), facts), written, pickle_module=guarded)
    return written.getvalue(), tensors


def unpacked(data: bytes, weights: Mapping[str, Any], weights_only: bool | None) -> tuple[Any, dict[str, Tensor]]:
    """The state, and the tensors in it that are yet to be loaded.

    One under the name of a weight is sharded as that is now, and any other is whole.
    """
    state, facts = torch.load(io.BytesIO(data), "cpu", weights_only=weights_only)
    tensors = {}
    for mark, (name, shape, dtype) in facts.items():
        is_like = name in weights and list(weights[name].shape) == shape
        tensors[mark] = torch.empty_like(weights[name], dtype=dtype) if is_like else torch.empty(shape, dtype=dtype)
    return tree_map(lambda x: tensors.get(x, x) if isinstance(x, str) else x, state), tensors
