"""Watches the code that has global tensors for the making of a mask."""

from __future__ import annotations

from typing import Any

from shardmesh.parallel.context.masks.lazy import born
from shardmesh.parallel.modes import OuterMode


class MakingMasksLazy(OuterMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        mask = born(func, args, kwargs or {})
        return func(*args, **(kwargs or {})) if mask is None else mask
