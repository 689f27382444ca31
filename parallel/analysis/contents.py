"""The tensors in a call's arguments, also inside objects such as a key-value cache, which layers share and write to."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

from shardmesh.dtensor.nested import NEVER_ENTERED, Walk, entries, put, rebuilt

_SCALARS = frozenset({int, float, bool, str, type(None)})


def cache_class() -> Any:
    """That of transformers' key-value caches, for `isinstance`."""
    return getattr(sys.modules.get("transformers.cache_utils"), "Cache", ())


def _parts(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, NEVER_ENTERED):
        return None
    parts = entries(value)
    return dict(vars(value)) if parts is None and hasattr(value, "__dict__") else parts


class Contents:
    """What one walk finds.

    Attributes:
        tensors: Each once, in order.
        form: Equal for values that differ only in their tensors and in numbers other than zero.
        places: Each tensor as often as it is held, with the outermost object around it that is no plain container.
        numbers: What `form` leaves out of the numbers, and the dtypes and slices.
        containers: The ids of the containers and objects that can be written to.
    """

    def __init__(self, value: Any) -> None:
        self.tensors: list[Tensor] = []
        self.places: list[tuple[Tensor, Any]] = []
        self.form: list[Any] = []
        self.numbers: list[Any] = []
        self.containers: set[int] = set()
        self._seen: dict[int, int] = {}
        self._visit(value, None)

    def _visit(self, value: Any, holder: Any) -> None:
        kind = type(value)
        if isinstance(value, Tensor):
            self.places.append((value, holder))
        if kind in _SCALARS:
            self.form.append(value if kind is str or value is None else bool(value))
            self.numbers.append(value)
        elif id(value) in self._seen:
            self.form.append((self._seen[id(value)],))
        elif isinstance(value, Tensor):
            self._seen[id(value)] = len(self.form)
            self.form.append(Tensor)
            self.tensors.append(value)
        else:
            parts = _parts(value) or {}
            if kind is not tuple:
                self._seen[id(value)] = len(self.form)
            if isinstance(value, slice | torch.dtype):
                self.numbers.append(repr(value))
            elif not isinstance(value, (tuple, *NEVER_ENTERED)):
                self.containers.add(id(value))
            self.form.append((kind, *parts))
            is_container = holder is not None or isinstance(value, tuple | list | Mapping)
            for part in parts.values():
                self._visit(part, holder if is_container else value)


def replaced(change: Callable[[Any], Any], value: Any, *, in_place: bool, kind: type = Tensor) -> Any:
    """`value` with `change` applied once to each instance of `kind`.

    `in_place` keeps the containers and objects that can be written to. Otherwise all of them are copied.
    """
    return _Replacer(change, in_place, kind).visit(value)


class _Replacer(Walk):
    def __init__(self, change: Callable[[Any], Any], in_place: bool, kind: type) -> None:
        super().__init__(change, kind)
        self.in_place = in_place

    def rebuild(self, value: Any) -> Any:
        if isinstance(value, Tensor) or (parts := _parts(value)) is None:
            return value
        changes = self.changes(parts)
        if isinstance(value, tuple | Mapping) and not isinstance(value, MutableMapping):
            return rebuilt(value, changes) if changes else value
        if not self.in_place:
            value = rebuilt(value, {}) if isinstance(value, list | Mapping) else copy.copy(value)
        for key, new in changes.items():
            put(value, key, new)
        return value
