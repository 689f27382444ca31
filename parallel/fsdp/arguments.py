"""Replacing the tensors in a module's inputs and outputs, while its containers stay shared with the caller."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

from shardmesh.dtensor.nested import NEVER_ENTERED, Walk, entries, put, rebuilt
from shardmesh.dtensor.torch_private import version_of


def map_tensors(
    change: Callable[[Tensor], Tensor], value: Any, *, shared: Shared | None = None, enter_objects: bool = False
) -> Any:
    """`value` with `change` applied once to each tensor in its tuples, lists, mappings and dataclasses.

    A container is copied only if something in it changes, and never if it is `shared`. With `enter_objects`, the
    attributes of any other object are searched too, and replaced in place.
    """
    if isinstance(value, Tensor):
        return change(value)
    return _Walk(change, enter_objects, shared).visit(value)


class Shared:
    """The containers in a call's arguments. Later layers may write to one that the call returns, so it stays itself."""

    def __init__(self, arguments: Any, casts: Casts | None) -> None:
        self.arguments, self.casts = arguments, casts
        self._seen: dict[int, Any] | None = None

    def __contains__(self, container: Any) -> bool:
        if self._seen is None:
            walk = _Walk(lambda tensor: tensor, enter_objects=False)
            walk.visit(self.arguments)
            self._seen = walk.seen
        return id(container) in self._seen

    def original(self, container: Any) -> Any:
        """The caller's container, for the copy of it that mixed precision made."""
        return container if self.casts is None else self.casts.original(container)


def may_cast(dtype: torch.dtype, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """False if a glance shows that `Casts` would change nothing."""
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            if value.dtype is not dtype and value.is_floating_point():
                return True
        elif not isinstance(value, NEVER_ENTERED):
            return True
    return False


class Casts:
    """A call's arguments with their floating-point tensors cast, and the way back for what the call does to them.

    The caller's containers and tensors stay as they are, so the module gets copies. But layers also talk through a
    list, dict or tensor that they are all given, so `write_back` repeats on each original what was done to its copy.
    """

    def __init__(self, dtype: torch.dtype, arguments: Any) -> None:
        walk = _Walk(functools.partial(cast, dtype), enter_objects=False)
        self.arguments = walk.visit(arguments)
        self._originals = {id(new): (new, old) for old, new in walk.seen.values() if new is not old}
        self._before = [(new, old, _state(new)) for new, old in self._originals.values() if not isinstance(new, tuple)]

    def write_back(self) -> None:
        for new, old, before in self._before:
            if isinstance(new, Tensor):
                # A leaf that needs a gradient cannot be written to.
                if version_of(new) != before and not (old.is_leaf and old.requires_grad):
                    old.copy_(new)
            elif isinstance(new, list):
                if len(new) != len(before) or any(map(operator.is_not, new, before)):
                    old[:] = map(self.original, new)
            else:
                self._write_entries(_entries(new), before, old)

    def _write_entries(self, now: Any, before: dict[Any, Any], original: Any) -> None:
        for key in (before.keys() - now.keys()) & _entries(original).keys():
            (operator.delitem if isinstance(original, Mapping) else object.__delattr__)(original, key)
        for key, item in now.items():
            if key not in before or item is not before[key]:
                put(original, key, self.original(item))

    def original(self, item: Any) -> Any:
        return self._originals[id(item)][1] if id(item) in self._originals else item


def cast(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    return tensor.to(dtype) if tensor.dtype != dtype and tensor.is_floating_point() else tensor


def _entries(container: Any) -> dict[Any, Any]:
    """A dataclass's count those attributes too that are no fields."""
    items = entries(container) or {}
    return items if isinstance(container, tuple | list | Mapping) else items | getattr(container, "__dict__", {})


def _state(value: Any) -> Any:
    if isinstance(value, Tensor):
        return version_of(value)
    return list(value) if isinstance(value, list) else _entries(value)


class _Walk(Walk):
    def __init__(self, change: Callable[[Tensor], Tensor], enter_objects: bool, shared: Shared | None = None) -> None:
        super().__init__(change)
        self.enter_objects, self.shared = enter_objects, shared

    def rebuild(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return rebuilt(value, changed) if (changed := self.changes(dict(enumerate(value)))) else value
        if isinstance(value, list | MutableMapping) or dataclasses.is_dataclass(value):
            return self.rebuild_mutable(value if self.shared is None else self.shared.original(value))
        if self.enter_objects and hasattr(value, "__dict__"):
            vars(value).update(self.changes(vars(value)))
        return value

    def rebuild_mutable(self, value: Any) -> Any:
        if not (changed := self.changes(_entries(value))):
            return value
        if self.shared is None or value not in self.shared:
            return rebuilt(value, changed)
        for key, item in changed.items():
            # The caller keeps its own tensors, rather than views of them.
            if not (isinstance(item, Tensor) and item._base is not None):
                put(value, key, item)
        return value
