"""A forward hook may keep what it is given, so it gets a copy of any view of the weights, which will soon be freed."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from shardmesh.dtensor.torch_private import put_first
from shardmesh.parallel.fsdp.arguments import map_tensors
from shardmesh.parallel.staged_tensors import is_staged

if TYPE_CHECKING:
    from shardmesh.parallel.fsdp.unit import Unit

_KEY = -1  # Torch's own keys count up from 0.


def copy_views_for_hooks(unit: Unit, tables: Iterable[Any]) -> None:
    """Put our hook first in each of these tables of forward hooks that has a user's."""
    for table in filter(None, tables):
        homes = (getattr(hook, "__module__", None) or "" for key, hook in table.items() if key != _KEY)
        if all(home.startswith("shardmesh.") for home in homes):
            table.pop(_KEY, None)
            continue
        if next(iter(table)) != _KEY or table[_KEY].args[0] is not unit:
            put_first(table, _KEY, partial(_copy_views, unit))


def _copy_views(unit: Unit, module: nn.Module, args: Any, output: Any) -> Any:
    if torch.compiler.is_compiling():
        return None
    return map_tensors(
        lambda tensor: tensor.clone() if not is_staged(tensor) and unit.holds(tensor) else tensor, output
    )
