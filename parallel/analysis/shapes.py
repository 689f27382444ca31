"""What an op would return, without running it. Meta kernels are slow and models repeat, so answers are kept."""

from __future__ import annotations

import mmap
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardmesh.dtensor.dispatch.call import meta_kernel
from shardmesh.dtensor.nested import found, mapped
from shardmesh.dtensor.propagation.schema import schema_of
from shardmesh.dtensor.torch_private import Op

# Lets a mapping exceed the machine's memory. Python has a name for Linux's flag only from 3.13.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
_MOST_KNOWN = 1 << 14
_known: dict[Any, Outcome] = {}


class Spec(NamedTuple):
    """A new tensor, with the size of its storage."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    nbytes: int

    @staticmethod
    def of(tensor: Tensor) -> Spec:
        return Spec(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.untyped_storage().nbytes())

    def on_meta(self) -> Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device="meta")

    def fake(self) -> Tensor:
        """A plain CPU tensor on pages that are never touched, and so take no memory. A stray read sees zeros."""
        tensor = torch.empty(0, dtype=self.dtype, device="cpu")
        if not self.nbytes:
            return tensor.as_strided_(self.shape, self.stride)
        pages = mmap.mmap(-1, self.nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
        return tensor.set_(torch.frombuffer(pages, dtype=torch.uint8).untyped_storage(), 0, self.shape, self.stride)


class Given(NamedTuple):
    """One of the op's own tensors, by its place among them, and what the op makes of its shape."""

    place: int
    spec: Spec


class Outcome(NamedTuple):
    result: Any  # With a `Spec` or a `Given` for each tensor.
    new: list[Spec]


def _key(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_key, value))
    return type(value), value


def infer(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Outcome:
    """Raises as the meta kernel does, also if the answer depends on values."""
    if op.namespace != "aten":  # A custom op's answer may depend on more than its arguments.
        return _run_on_meta(op, args, kwargs)
    key = op, _key(args), tuple(kwargs), _key(list(kwargs.values())), torch.get_default_dtype()
    if (outcome := _known.get(key)) is None:
        if len(_known) >= _MOST_KNOWN:
            _known.clear()
        outcome = _known[key] = _run_on_meta(op, args, kwargs)
    return outcome


def meta_result(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call the op on meta tensors. A kept answer serves only for torch's own ops that make new, plain tensors."""
    schema, tensors = schema_of(op), found((args, kwargs))
    is_plain = all(type(x) in (Tensor, nn.Parameter) and x.is_meta and x.layout is torch.strided for x in tensors)
    is_special = op.namespace != "aten" or schema.is_view or schema.written or "sparse" in schema.name
    if is_special or not (tensors and is_plain):
        return meta_kernel(op)(*args, **kwargs)
    return mapped(Spec.on_meta, infer(op, args, kwargs).result, Spec)


def _run_on_meta(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Outcome:
    args, values = mapped(lambda x: Spec.of(x).on_meta(), (args, list(kwargs.values())))
    overrides = {"device": torch.device("meta"), "generator": None, "pin_memory": None}
    kernel = meta_kernel(op)
    result = kernel(*args, **{name: overrides.get(name, value) for name, value in zip(kwargs, values, strict=True)})
    inputs = found((args, values)) if schema_of(op).written else []
    places = {id(x): place for place, x in enumerate(inputs)}
    new: list[Spec] = []

    def describe(out: Tensor) -> Spec | Given:
        # A meta kernel may return a slice where the real one allocates exactly.
        spec = Spec.of(Spec.of(out).on_meta())
        if id(out) in places:
            return Given(places[id(out)], spec)
        new.append(spec)
        return spec

    return Outcome(mapped(describe, result), new)
