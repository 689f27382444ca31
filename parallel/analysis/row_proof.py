"""Traces one call of a module on a few rows, and says whether ranks may make that call on their own rows."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardmesh.dtensor import DTensor
from shardmesh.dtensor.layout import memory_order
from shardmesh.dtensor.nested import found, mapped
from shardmesh.dtensor.torch_private import Op as OpOverload
from shardmesh.dtensor.torch_private import untraced
from shardmesh.parallel import torch_private as private
from shardmesh.parallel.analysis.contents import Contents, replaced
from shardmesh.parallel.analysis.rows import COUNTS, NotRowWise, RowPropagator, Rows
from shardmesh.parallel.analysis.trace import Op, Trace, Value, aten, bases_of
from shardmesh.parallel.analysis.twin import SMALL, bare_twin, blank, like

_CHOICES = frozenset({"topk", "sort", "argmax", "argmin", "max", "min"})
_MOST_INDICES = 1 << 24
# Torch chooses among these by the strides, which differ where a dim has size 1.
_SAME_WORK = {"clone": [], "_unsafe_view": [], "bmm": ["mm"], "mv": ["mm"], "addmm": ["mm", "add"]}


class Output(NamedTuple):
    """A tensor that a call returns, or that its arguments hold afterwards."""

    rows: Rows | None
    dim_order: list[int]


@dataclass(frozen=True)
class Proof:
    """What is known of a call that treats each row by itself.

    Attributes:
        outputs: One for each of the `Contents.places` in the call's arguments and result afterwards.
        written: The places of the arguments that it changes in place.
        draws: Whether it draws random numbers.
    """

    outputs: tuple[Output, ...]
    written: frozenset[int]
    draws: bool


@dataclass(frozen=True)
class Question:
    """A call, with where each of its tensors has the batch's `count` rows. `others` are the model's other modules."""

    module: nn.Module
    others: Iterable[nn.Module]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    rows: Sequence[Rows | None]
    count: int
    may_get_one_row: bool


def prove(question: Question) -> Proof | str:
    """The proof, or what the module does instead. All ranks get the same answer."""
    with_gradients = torch.is_grad_enabled()
    try:
        with private.without_modes(), torch.random.fork_rng([]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            two, three = (_Run(question, count, with_gradients) for count in (2, 3))
            proof = _proof(question, two, three)
            if question.may_get_one_row and not _is_alike(_Run(question, 1, with_gradients), two):
                raise NotRowWise("runs other ops for one row than for several")
            return proof
    except NotRowWise as error:
        return f"it {error}"
    except Exception as error:  # The module is the user's, and may refuse other sizes or `meta` in any way.
        return f"it could not be traced on a few rows ({type(error).__name__}: {error})".splitlines()[0]


def _proof(question: Question, two: _Run, three: _Run) -> Proof:
    propagator = RowPropagator({x: rows for x, rows in zip(two.inputs, question.rows, strict=True) if rows})
    propagator.follow_all(two.trace.ops, three.trace.ops, _needed(two))
    rows, ops = propagator.rows, two.trace.ops
    if not two.trace.kept.isdisjoint(rows):
        raise NotRowWise("keeps a value that it computed from its rows")
    if any(rows.get(x, COUNTS) is not COUNTS or x.requires_grad for x in two.trace.watched):
        raise NotRowWise("reads the values of a tensor, or hooks its gradient")
    if not (propagator.routes or two.trace.watched.isdisjoint(rows)):
        raise NotRowWise("reads a value that depends on all the rows")
    if any(x.requires_grad and not (x.maker or x.parameter or x in two.inputs) for op in ops for x in op.inputs):
        raise NotRowWise("uses a tensor with a gradient that is no argument and no parameter")
    outputs = tuple(Output(_returned(rows.get(value)), order) for value, order in two.outputs)
    written = {base for op in ops if op.written for base in (op.written, *bases_of(op.written))}
    places = frozenset(at for at, value in enumerate(two.inputs) if value in written)
    return Proof(outputs, places, any(op.is_random for op in ops))


def _needed(run: _Run) -> set[Op]:
    """The others' results are at most asked for their shapes."""
    values, ops = {value for value, _ in run.outputs} | run.trace.kept | run.trace.watched, set()
    for op in reversed(run.trace.ops):
        if op.written or op.is_random or not op.outputs or not values.isdisjoint(op.outputs) or op.name == "nonzero":
            values.update(op.inputs)
            ops.add(op)
    return ops


def _returned(rows: Rows | None) -> Rows | None:
    if rows is not None and (rows.target is not None or not isinstance(rows.order, int | None)):
        raise NotRowWise("returns a value that depends on all the rows")
    return rows and Rows(rows.dim, rows.order or 1)


def _is_alike(one: _Run, two: _Run) -> bool:
    def work(ops: list[Op]) -> Counter[str]:
        return Counter(name for op in ops if not op.func.is_view for name in _SAME_WORK.get(op.name, [op.name]))

    dims = [[len(value.shape) for value, _ in run.outputs] for run in (one, two)]
    return dims[0] == dims[1] and work(one.trace.ops) == work(two.trace.ops)


class _Run(nn.Module):
    """One traced call. It lets go of the arguments and the result, so that the trace sees what else keeps a tensor."""

    def __init__(self, question: Question, count: int, with_gradients: bool) -> None:
        super().__init__()
        twin = bare_twin(question.module, question.others)
        vars(self).update(_twin=twin, _modules=twin._modules, _parameters=twin._parameters)
        self._question, self._count = question, count
        self.inputs: list[Value] = []
        self.outputs: list[tuple[Value, list[int]]] = []
        self.trace = _RowTrace(self)
        try:
            self.trace.run((), {}, with_gradients)
        finally:
            del self._question  # The run and its trace form a cycle, which must not hold the real arguments.

    def forward(self) -> None:
        given = Contents(self._question.arguments).tensors
        with untraced():
            made = {id(x): self._stand_in(x, rows) for x, rows in zip(given, self._question.rows, strict=True)}
        self.inputs = [self.trace.value_of(x) for x in made.values()]
        args, kwargs = replaced(lambda x: made[id(x)], self._question.arguments, in_place=False)
        with _WithoutRangeChecks():
            result = vars(self)["_twin"].forward(*args, **kwargs)
        after = [x for x, _ in Contents((args, kwargs, result)).places]
        self.outputs = [(self.trace.value_of(x), memory_order(x.shape, x.stride())) for x in after]
        made.clear()

    def _stand_in(self, x: Tensor, rows: Rows | None) -> Tensor:
        shape = list(x.shape)
        if rows is not None:
            shape[rows.dim] = shape[rows.dim] // self._question.count * self._count
        made = like(x) if rows is None else blank(shape, x.dtype)
        if made.is_meta and x.dtype in (torch.int32, torch.int64) and made.numel() <= _MOST_INDICES:
            made = torch.zeros_like(made, device="cpu")
        # A leaf could not be written to.
        return made.requires_grad_().clone() if x.requires_grad else made


class _WithoutRangeChecks(TorchFunctionMode):
    """On the CPU, `one_hot` reads the extremes of all its indices, only to raise an error."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = (*args, *(kwargs or {}).values())
        if func is F.one_hot and args and len(given) == 2 and given[1] > 0:
            return (args[0][..., None] == torch.arange(given[1], device=args[0].device)).long()
        return func(*args, **(kwargs or {}))


class _RowTrace(Trace):
    """Floats are on `meta`. Every token chooses the first experts, so that code which routes tokens has indices."""

    def compute(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensors = found((args, kwargs))
        if any(isinstance(x, DTensor) for x in tensors):
            raise NotRowWise("uses a DTensor that is no argument")
        if kwargs.get("device") is not None and not tensors:
            on_meta = func(*args, **kwargs | {"device": "meta"})
            is_large = on_meta.numel() > (SMALL if on_meta.is_floating_point() else _MOST_INDICES)
            return on_meta if is_large else func(*args, **kwargs | {"device": "cpu"})
        if func in (aten.index.Tensor, aten.index_put.default, aten.index_put_.default):
            args = (args[0], mapped(_selecting_all, args[1]), *args[2:])
        if func is aten.histc.default:  # Only CUDA's takes integers.
            return super().compute(func, (args[0].float(), *args[1:]), kwargs).to(args[0].dtype)
        result = super().compute(func, args, kwargs)
        if func.overloadpacket.__name__ in _CHOICES and args[0].is_meta:
            return mapped(_first_choices, result)
        return result


def _selecting_all(index: Tensor) -> Tensor:
    return torch.ones_like(index, device="cpu") if index.is_meta and index.dtype == torch.bool else index


def _first_choices(x: Tensor) -> Tensor:
    is_index = x.dtype == torch.int64 and x.numel() <= _MOST_INDICES
    return torch.zeros_like(x, device="cpu") if is_index else x
