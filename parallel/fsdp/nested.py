"""Replacing the tensors inside a module's inputs and outputs."""

from __future__ import annotations

import copy
import dataclasses
import types
from collections.abc import Callable, MutableMapping
from typing import Any

from torch import Tensor, nn

_NEVER_ENTERED = (str, int, float, type(None), type, nn.Module, types.ModuleType, types.FunctionType)


def map_tensors(change: Callable[[Tensor], Tensor], value: Any, *, enter_objects: bool = False) -> Any:
    """`value` with `change` applied once to each tensor in its tuples, lists, mappings and dataclasses.

    A container is copied only if something in it changes. With `enter_objects`, the attributes of any other object
    are searched too, and replaced in place.
    """
    if isinstance(value, Tensor):
        return change(value)
    return _Walk(change, enter_objects).visit(value)


class _Walk:
    def __init__(self, change: Callable[[Tensor], Tensor], enter_objects: bool) -> None:
        self.change, self.enter_objects = change, enter_objects
        # Each original is held beside its result, so that its id is not reused during the walk.
        self.seen: dict[int, tuple[Any, Any]] = {}

    def visit(self, value: Any) -> Any:
        if isinstance(value, _NEVER_ENTERED):
            return value
        if id(value) not in self.seen:
            self.seen[id(value)] = value, value
            self.seen[id(value)] = value, self.change(value) if isinstance(value, Tensor) else self.rebuild(value)
        return self.seen[id(value)][1]

    def changes(self, items: Any) -> dict[Any, Any]:
        return {key: new for key, old in items if (new := self.visit(old)) is not old}

    def rebuild(self, value: Any) -> Any:
        if isinstance(value, tuple):
            if not (changed := self.changes(enumerate(value))):
                return value
            items = [changed.get(index, item) for index, item in enumerate(value)]
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        if isinstance(value, list | MutableMapping):
            if changed := self.changes(enumerate(value) if isinstance(value, list) else value.items()):
                value = copy.copy(value)
                for key, item in changed.items():
                    value[key] = item
            return value
        if dataclasses.is_dataclass(value):
            fields = dataclasses.fields(value)
            if changed := self.changes((field.name, getattr(value, field.name, None)) for field in fields):
                value = copy.copy(value)
                for name, item in changed.items():
                    object.__setattr__(value, name, item)
        elif self.enter_objects and hasattr(value, "__dict__"):
            vars(value).update(self.changes(vars(value).items()))
        return value
