"""Finding and replacing what is inside users' tuples, lists, mappings and dataclasses.

Torch's pytrees pass over a dataclass or mapping that was not registered with them, and a tensor that is passed over
is left in the wrong layout without a word. The compiler can trace `entries` and `rebuilt`.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from enum import Enum
from types import FunctionType, MethodType, ModuleType, NoneType
from typing import Any

from torch import Tensor, nn

from shardmesh.dtensor.torch_private import pytree

_SCALARS = (int, float, str, type(None), Tensor)
_SEQUENCES = (tuple, list)
NEVER_ENTERED = (str, int, float, NoneType, type, Enum, nn.Module, ModuleType, FunctionType, MethodType)


def entries(value: Any) -> dict[Any, Any] | None:
    """A container's items by index, key or field name. None for anything else."""
    if isinstance(value, _SCALARS):
        return None
    if isinstance(value, _SEQUENCES):
        return dict(enumerate(value))
    if isinstance(value, Mapping):
        return dict(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        if isinstance(type(value).__getattribute__, FunctionType) and hasattr(value, "__dict__"):
            # As transformers' configs, which refuse to show a field that differs between layers.
            return {f.name: vars(value)[f.name] for f in dataclasses.fields(value) if f.name in vars(value)}
        return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if hasattr(value, f.name)}
    return None


def put(container: Any, key: Any, item: Any) -> None:
    """Replace one of `entries` in place, also in a frozen dataclass."""
    if isinstance(container, list | MutableMapping):
        container[key] = item
    else:
        object.__setattr__(container, key, item)


def rebuilt(container: Any, changes: dict[Any, Any]) -> Any:
    """A copy with some of its `entries` replaced. It keeps its type, unless it is a read-only mapping."""
    kind = type(container)
    if isinstance(container, tuple) or kind is list:
        items = [changes.get(index, item) for index, item in enumerate(container)]
        return kind(*items) if hasattr(container, "_fields") else kind(items)
    if kind is dict or (isinstance(container, Mapping) and not isinstance(container, MutableMapping)):
        return {**container, **changes}
    result = copy.copy(container)
    if isinstance(result, Mapping) and not isinstance(result, dict) and hasattr(result, "__dict__"):
        # Its items are in a dict of its own, which the shallow copy shares.
        vars(result).update({name: copy.copy(held) for name, held in vars(result).items() if isinstance(held, dict)})
    for key, item in changes.items():
        put(result, key, item)
    return result


def mapped(change: Callable[[Any], Any], value: Any, kind: Any = Tensor, unshared: bool = False) -> Any:
    """Apply `change` to each instance of `kind`. Copies the containers that change; `unshared`, all lists and dicts."""
    if isinstance(value, kind):
        return change(value)
    items = (entries(value) or {}).items()
    changes = {key: new for key, old in items if (new := mapped(change, old, kind, unshared)) is not old}
    return rebuilt(value, changes) if changes or (unshared and isinstance(value, list | dict)) else value


class Walk:
    """As `mapped`, but what is held in several places is changed once. A subclass says how containers are rebuilt.

    It is a class, since functions that call each other would form a cycle that keeps tensors alive.
    """

    rebuild: Callable[[Any], Any]

    def __init__(self, change: Callable[[Any], Any], kind: type = Tensor) -> None:
        self.change, self.kind = change, kind
        # Each original is held beside its result, so that its id is not reused during the walk.
        self.seen: dict[int, tuple[Any, Any]] = {}

    def visit(self, value: Any) -> Any:
        if isinstance(value, NEVER_ENTERED):
            return value
        if id(value) not in self.seen:
            self.seen[id(value)] = value, value
            self.seen[id(value)] = value, self.change(value) if isinstance(value, self.kind) else self.rebuild(value)
        return self.seen[id(value)][1]

    def changes(self, items: dict[Any, Any]) -> dict[Any, Any]:
        return {key: new for key, old in items.items() if (new := self.visit(old)) is not old}


def tree_mapped(change: Callable[[Any], Any], value: Any, kind: Any = Tensor) -> Any:
    """`mapped`, also inside the classes that a program has registered with torch's pytrees."""
    return pytree.tree_map(lambda leaf: mapped(change, leaf, kind), value)


def found(value: Any, kind: Any = Tensor, within: tuple[int, ...] = ()) -> list[Any]:
    """The instances of `kind`, in order. `within` has the containers around `value`, to which it may lead back."""
    if isinstance(value, kind):
        return [value]
    if not (items := entries(value)) or id(value) in within:
        return []
    within = (*within, id(value))
    return [leaf for item in items.values() for leaf in found(item, kind, within)]


def is_per_row(value: Any, count: int | None) -> bool:
    """Whether a part of a batch of `count` rows has an item for each, as a list of texts or of images' targets has."""
    if type(value) not in (list, tuple) or len(value) != count:
        return False
    if tensors := found(value):
        return any(x.shape[:1] != (count,) for x in tensors)
    return type(value) is list or all(isinstance(item, str) for item in value)


def named_tensors(value: Any, path: str) -> Iterator[tuple[str, Tensor]]:
    """Each tensor, with the expression that reaches it from `path`."""
    if isinstance(value, Tensor):
        yield path, value
    for key, item in (entries(value) or {}).items():
        is_indexed = isinstance(value, tuple | list | Mapping)
        yield from named_tensors(item, f"{path}[{key!r}]" if is_indexed else f"{path}.{key}")
