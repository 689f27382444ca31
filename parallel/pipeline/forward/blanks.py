"""Tensors with a shape, a dtype and a device, but no values.

Unlike a tensor on `meta`, a blank is cast by autocast as a real one is. Its ops are recorded by autograd, so it knows
whether it needs a gradient and what it was computed from, but its graph is never run.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardmesh.dtensor.nested import found, mapped
from shardmesh.dtensor.propagation.schema import schema_of
from shardmesh.dtensor.torch_private import Op, copy_metadata, decompose, make_wrapper, no_torch_function, untraced
from shardmesh.parallel import torch_private as private
from shardmesh.parallel.analysis.shapes import Given, Spec, infer

aten = torch.ops.aten
# An input that gives an autograd function a node, whatever its other inputs are. It never gets a gradient.
with torch.inference_mode(False):
    ANCHOR = torch.empty(0, device="cpu", requires_grad=True)


class NeedsValues(Exception):
    """What a blank was asked for depends on values."""


class Memory:
    """What a blank shares with its views."""

    writes = 0
    holders = 0  # How many tensors the model's code has been given on it.
    is_weight = False
    is_overwritten = False  # By more than batch norm, whose backward pass does not read what it has written.
    origin: Any = None  # If it is a copy of another stage's tensor: that one, which must see a write.


class Notes:
    """What the ops on blanks did. With an `answer`, a question about values gets it for each entry."""

    def __init__(self, answer: int | None = None) -> None:
        self.answer, self.was_asked, self.draws = answer, False, False
        self.ops: list[Any] = []
        self.saved: list[Memory | None] = []  # For a backward pass.
        self.made: weakref.WeakValueDictionary[int, Blank] = weakref.WeakValueDictionary()


_notes = [Notes()]


@contextmanager
def noting(answer: int | None = None) -> Iterator[Notes]:
    """For all work on blanks. Neither users' dispatch modes nor their hooks on saved tensors see it."""
    _notes.append(notes := Notes(answer))
    try:
        with untraced(), torch.autograd.graph.saved_tensors_hooks(_note_saved, _note_saved):
            yield notes
    finally:
        _notes.pop()


def _note_saved(x: Any) -> Any:
    _notes[-1].saved.append(getattr(x, "memory", None))


class Form(NamedTuple):
    """All that is known of a tensor on every stage."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool

    @staticmethod
    def of(x: Tensor) -> Form:
        return Form(tuple(x.shape), x.stride(), x.dtype, x.device, x.requires_grad)

    def blank(self, memory: Memory | None = None) -> Blank:
        """A leaf."""
        blank = make_wrapper(Blank, self.shape, self.stride, None, None, self.dtype, torch.strided, self.device)
        private.refuse_pointer(blank)
        blank.memory = memory or Memory()
        _notes[-1].made[id(blank)] = blank
        return blank.requires_grad_() if self.requires_grad else blank


class Blank(Tensor):
    memory: Memory
    known: Tensor | None = None  # Its values, if every stage has them.

    __torch_function__ = no_torch_function  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return without_values(op, args, kwargs or {})

    def _set_data(self, data: Tensor) -> None:
        if not self.memory.is_weight:
            raise NeedsValues("it assigns to a tensor's data")
        Tensor.data.__set__(self, data)  # type: ignore[attr-defined]

    data = property(Tensor.data.__get__, _set_data)  # type: ignore[assignment, attr-defined]

    def tolist(self) -> Any:
        return _made_up(self).tolist()

    def data_ptr(self) -> int:
        raise NeedsValues("a kernel reads a tensor's memory")

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Blank({tuple(self.shape)}, {self.dtype})"


def computed_from(forms: Sequence[Form], inputs: Sequence[Tensor]) -> list[Blank]:
    """New blanks, which as far as they need gradients depend on these."""
    blanks = [form._replace(requires_grad=False).blank() for form in forms]
    if tracked := [blank for blank, form in zip(blanks, forms, strict=True) if form.requires_grad]:
        private.apply_unwatched(_Computed, tracked, ANCHOR, *inputs)
    return blanks


class _Computed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, results: list[Blank], *_: Tensor) -> tuple[Blank, ...]:
        return tuple(results)


def without_values(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The op's results as blanks."""
    schema, tensors, notes = schema_of(op), found((args, kwargs)), _notes[-1]
    if schema.is_composite:
        return decompose(op)(*args, **kwargs)
    if any(isinstance(x, nn.Parameter) and not isinstance(x, Blank) for x in tensors):
        raise NeedsValues("it uses a parameter that is not its own")
    named = schema.named(args, kwargs)
    notes.draws |= torch.Tag.nondeterministic_seeded in op.tags and named.get("dropout_p", 1) != 0
    described = _described(op, args, kwargs)
    notes.ops.append((op, [x.shape for x in tensors]))
    for x in found(
        [named[name] for name in (schema.written if named.get("training", True) else schema.declared_writes)]
    ):
        if isinstance(x, Blank):
            x.memory.writes, x.known = x.memory.writes + 1, None
            x.memory.is_overwritten |= "batch_norm" not in schema.name
    device = kwargs.get("device") or next((x.device for x in tensors if not x.is_cpu), torch.device("cpu"))
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    memory = getattr(tensors[0], "memory", None) if schema.is_view else None

    def new(spec: Spec) -> Blank:
        return Form(spec.shape, spec.stride, spec.dtype, device, False).blank(memory)

    def made(spec: Spec | Given) -> Tensor:
        if isinstance(spec, Spec):
            return new(spec)
        if schema.is_view_in_place or tensors[spec.place].shape != spec.spec.shape:
            copy_metadata(tensors[spec.place], new(spec.spec))
        return tensors[spec.place]

    return mapped(made, described, (Spec, Given))


def _described(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if op is aten.index.Tensor:
        args = args[0], [part for index in args[1] for part in _as_positions(index)]
    elif op is aten._local_scalar_dense.default and getattr(args[0], "known", None) is not None:
        return args[0].known.item()
    elif op is aten.bincount.default and (count := schema_of(op).named(args, kwargs).get("minlength", 0)) > 1:
        # Routers count their experts' tokens so. Waiting to learn that none is larger would stop the pipeline.
        args, kwargs = mapped(lambda x: torch.zeros(1, dtype=x.dtype, device="cpu"), (args[:2], kwargs))
        return Spec.of(op(*args, **kwargs | {"minlength": count}))
    try:
        return infer(op, args, kwargs).result
    except Exception as error:
        if _notes[-1].answer is None or not (schema_of(op).depends_on_data or isinstance(error, NotImplementedError)):
            raise
    if kwargs.get("device") is not None:
        kwargs = kwargs | {"device": torch.device("cpu")}
    args, kwargs = mapped(_made_up, (args, kwargs))
    return mapped(Spec.of, op(*args, **kwargs))


def _as_positions(index: Tensor | None) -> list[Any]:
    """A mask selects as many entries as it has ones."""
    if index is None or index.dtype != torch.bool or not index.ndim:
        return [index]
    known = getattr(index, "known", None) if isinstance(index, Blank) else index
    count = int((_made_up(index) if known is None else known).sum())
    return [torch.empty(count, dtype=torch.long, device="meta")] * index.ndim


def _made_up(x: Tensor) -> Tensor:
    if (notes := _notes[-1]).answer is None:
        raise NeedsValues("it reads a tensor's values")
    notes.was_asked = True
    with untraced():
        return torch.full((), notes.answer, dtype=x.dtype, device="cpu").expand(x.shape)
