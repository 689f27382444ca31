"""Puts loaded values back into the state's containers: dicts, lists, tuples and dataclasses."""

import contextlib
import copy
import dataclasses
import types
import typing
from collections.abc import Iterable, MutableMapping
from typing import Any

from shardmesh.checkpoint.state.tree import is_record


def refilled(node: Any, new: Any, in_place: bool) -> Any:
    """`new`, in the container that stood in its place if that is of its kind, since the caller may refer to it."""
    if is_record(node) and _has_fields(new, type(node)):
        fields = [(name, refilled(getattr(node, name, None), item, False)) for name, item in new.items()]
        return _with_fields(node, fields, in_place)
    if isinstance(node, dict) and type(new) in (dict, type(node)):
        if node and all(type(step) is int for step in node):
            # PyTorch's format turns keys into text, and a scheduler would never reach the milestone "30".
            new = {int(step) if isinstance(step, str) and step.isdecimal() else step: new[step] for step in new}
        new = {step: refilled(node.get(step), item, False) for step, item in new.items()}
        node = node if in_place else copy.copy(node)
        node.clear()
        for step, item in new.items():
            node[step] = item
        return node
    if type(node) is type(new) is list and len(node) == len(new):
        new = [refilled(old, item, False) for old, item in zip(node, new, strict=True)]
    if in_place and type(node) is type(new) and type(node) in (list, set):
        node.clear()
        (node.extend if type(node) is list else node.update)(new)
        return node
    return new


def updated(node: Any, children: list[tuple[Any, Any, Any]], in_place: bool) -> Any:
    """A container with its children, given as (step, old, new), replaced."""
    changed = [(step[1] if isinstance(step, tuple) else step, new) for step, old, new in children if new is not old]
    if is_record(node):
        # A list or dict that was refilled in place may have gained items that are to be dataclasses.
        refills = [(step, new) for step, old, new in children if new is not old or type(new) in (list, dict)]
        return _with_fields(node, refills, in_place)
    if isinstance(node, tuple):
        items = [new for _, _, new in children]
        return node if not changed else getattr(type(node), "_make", tuple)(items)
    if not isinstance(node, MutableMapping | list):
        node = dict(node)
    elif not in_place:
        node = copy.copy(node)
    for step, new in changed:
        node[step] = new
    return node


def _with_fields(record: Any, changed: list[tuple[str, Any]], in_place: bool) -> Any:
    """A dataclass with these fields set. A frozen one is replaced as a tuple is, since others may share it."""
    if changed and (record.__dataclass_params__.frozen or not in_place):
        record = copy.copy(record)
    return _set_fields(record, changed)


def _set_fields(record: Any, changed: Iterable[tuple[str, Any]]) -> Any:
    hints = _hints(type(record))
    for name, value in changed:
        object.__setattr__(record, name, _as_declared(value, hints.get(name)))
    return record


def _hints(kind: type) -> dict[str, Any]:
    # An annotation in quotes may name something that only a function or the type checker can see.
    with contextlib.suppress(NameError, TypeError):
        return typing.get_type_hints(kind)
    return {field.name: field.type for field in dataclasses.fields(kind)}


def _has_fields(value: Any, kind: Any) -> bool:
    """Whether `value` is what an instance of the dataclass `kind` is saved as."""
    is_kind = isinstance(kind, type) and dataclasses.is_dataclass(kind)
    return is_kind and type(value) is dict and set(value) == {field.name for field in dataclasses.fields(kind)}


def _as_declared(value: Any, hint: Any) -> Any:
    """`value`, with dataclasses where a field's annotation has them. A checkpoint itself never names a class."""
    inner = typing.get_args(hint)
    if _has_fields(value, hint):
        return _set_fields(object.__new__(hint), value.items())
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        for option in inner:
            value = _as_declared(value, option)
    elif type(value) is dict and len(inner) == 2:
        value.update({key: _as_declared(item, inner[1]) for key, item in value.items()})
    elif type(value) is list and len(inner) == 1:
        value[:] = [_as_declared(item, inner[0]) for item in value]
    elif type(value) is tuple and inner:
        each = inner if len(inner) == len(value) and ... not in inner else inner[:1] * len(value)
        value = tuple(map(_as_declared, value, each))
    return value
