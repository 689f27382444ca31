"""Plain Python values as JSON. Reading one can build the types named here and nothing else."""

import base64
import collections
import io
import json
import math
import pathlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from shardmesh.checkpoint.format.dtypes import DTYPES, NAMES

MAX_DEPTH = 64
MAX_BYTES = 256 << 20

_SEQUENCES: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}
_MAPPINGS: dict[str, type] = {"dict": dict, "ordered_dict": collections.OrderedDict, "counter": collections.Counter}
_TAGS = {kind: tag for tag, kind in (_SEQUENCES | _MAPPINGS).items()} | {collections.defaultdict: "dict"}
_NUMPY_KINDS = "biufcSU"


def encode(value: Any) -> bytes:
    """Raises `TypeError` or `ValueError` for a value that would not come back as it is."""
    data = json.dumps(_pack(value, 0), separators=(",", ":"), allow_nan=False).encode()
    if len(data) > MAX_BYTES:
        raise ValueError(f"it takes {len(data)} bytes as JSON and the limit is {MAX_BYTES}; make it a tensor")
    return data


def decode(data: bytes) -> Any:
    """Raises `ValueError` for anything that `encode` could not have written."""
    try:
        return _unpack(json.loads(data), 0)
    except (TypeError, KeyError, RuntimeError, OverflowError) as error:
        raise ValueError(f"{type(error).__name__}: {error}") from error


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _bytes(text: str) -> bytes:
    return base64.b64decode(text, validate=True)


def _pack(value: Any, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep, or contains itself")
    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    if kind is list:
        return [_pack(item, depth + 1) for item in value]
    if kind is collections.deque:
        return {"deque": [[_pack(item, depth + 1) for item in value], value.maxlen]}
    if kind in _TAGS and isinstance(value, dict):
        return {_TAGS[kind]: [[_pack(key, depth + 1), _pack(item, depth + 1)] for key, item in value.items()]}
    if kind in _TAGS:
        items = [_pack(item, depth + 1) for item in value]
        # Equal sets must give equal bytes on every rank, whatever each one's hash seed.
        return {_TAGS[kind]: sorted(items, key=json.dumps) if isinstance(value, set | frozenset) else items}
    return _pack_atom(value)


def _pack_atom(value: Any) -> Any:
    kind = type(value)
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in _NUMPY_KINDS:
        shape = list(value.shape) if kind is np.ndarray else None
        return {"numpy": [value.dtype.str, shape, _text(value.tobytes())]}
    if kind is bytes:
        return {"bytes": _text(value)}
    if kind is io.BytesIO:
        return {"bytes_io": _text(value.getvalue())}
    if kind is complex:
        return {"complex": [repr(value.real), repr(value.imag)]}
    if kind is range:
        return {"range": [value.start, value.stop, value.step]}
    if kind is torch.dtype and value in NAMES:
        return {"dtype": NAMES[value]}
    if kind is torch.device:
        return {"device": str(value)}
    if isinstance(value, pathlib.Path):
        return {"path": str(value)}
    raise TypeError(
        f"a {kind.__module__}.{kind.__qualname__} cannot be stored without pickle; use numbers, strings, bytes, "
        "tensors, NumPy arrays, lists, tuples, sets, dicts and dataclasses, or give it state_dict() and "
        "load_state_dict()"
    )


def _array(body: list[Any]) -> Any:
    code, shape, text = body
    if not isinstance(code, str) or code[1:2] not in tuple(_NUMPY_KINDS) or not code[2:].isdigit():
        raise ValueError(f"NumPy dtype {code!r} is not allowed")
    flat = np.frombuffer(_bytes(text), np.dtype(code)).copy()
    return flat.reshape(())[()] if shape is None else flat.reshape(shape)


_ATOMS: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "bytes": _bytes,
    "bytes_io": lambda body: io.BytesIO(_bytes(body)),
    "complex": lambda body: complex(*map(float, body)),
    "range": lambda body: range(*body),
    "dtype": DTYPES.__getitem__,
    "device": lambda body: torch.device(str(body)),
    "path": pathlib.Path,
    "numpy": _array,
}


def _unpack(node: Any, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
    if isinstance(node, list):
        return [_unpack(item, depth + 1) for item in node]
    if not isinstance(node, dict):
        return node
    ((tag, body),) = node.items()
    if tag == "deque":
        items, limit = body
        return collections.deque((_unpack(item, depth + 1) for item in items), limit)
    if tag in _MAPPINGS:
        return _MAPPINGS[tag]({_unpack(key, depth + 1): _unpack(item, depth + 1) for key, item in body})
    if tag in _SEQUENCES:
        return _SEQUENCES[tag]([_unpack(item, depth + 1) for item in body])
    return _ATOMS[tag](body)
