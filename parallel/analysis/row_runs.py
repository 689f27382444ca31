"""Runs a copy of a module on another number of rows, with no weights and no data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardmesh.dtensor import DTensor
from shardmesh.dtensor.layout import memory_order
from shardmesh.dtensor.nested import found, mapped
from shardmesh.dtensor.torch_private import Op as OpOverload
from shardmesh.dtensor.torch_private import untraced
from shardmesh.parallel.analysis.contents import Contents, replaced
from shardmesh.parallel.analysis.rows import NotRowWise, Rows
from shardmesh.parallel.analysis.taps import call_tapped
from shardmesh.parallel.analysis.trace import Trace, Value, aten
from shardmesh.parallel.analysis.twin import SMALL, bare_twin, blank, like

_CHOICES = frozenset({"topk", "sort", "argmax", "argmin", "max", "min"})
_QUESTIONS = (aten.nonzero.default, aten._local_scalar_dense.default)
_MOST_INDICES, _MOST_OPS = 1 << 24, 1 << 17


@dataclass(frozen=True)
class Question:
    """A call, with where each of its tensors has the batch's `count` rows. `others` are the model's other modules.

    Where the rows are positions, code may change its ways at any length, so `lengths` says which to trace.
    """

    module: nn.Module
    others: Sequence[nn.Module]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    rows: Sequence[Rows | None]
    count: int
    may_get_one_row: bool
    lengths: tuple[int, ...] = ()


class Run(nn.Module):
    """One traced call. It lets go of the arguments and the result, so that the trace sees what else keeps a tensor."""

    def __init__(self, question: Question, count: int, with_gradients: bool, **options: Any) -> None:
        super().__init__()
        twin = bare_twin(question.module, question.others)
        vars(self).update(_twin=twin, _modules=twin._modules, _parameters=twin._parameters)
        self._question, self.count = question, count
        self.inputs: list[Value] = []
        self.outputs: list[tuple[Value, list[int]]] = []
        self._given_out: list[Any] = []
        self.trace = _RowTrace(self, **options)
        before = _numbers_in(twin)
        try:
            self.trace.run((), {}, with_gradients)
        finally:
            del self._question  # The run and its trace form a cycle, which must not hold the real arguments.
        self.numbers = repr([after := _numbers_in(twin), self._given_out])  # Those that are held afterwards.
        self.changes_numbers = after != before

    def forward(self) -> None:
        given = Contents(self._question.arguments).tensors
        with untraced():
            made = {id(x): self._stand_in(x, rows) for x, rows in zip(given, self._question.rows, strict=True)}
        self.inputs = [self.trace.value_of(x) for x in made.values()]
        args, kwargs = replaced(lambda x: made[id(x)], self._question.arguments, in_place=False)
        with _WithoutRangeChecks():
            result = call_tapped(twin := vars(self)["_twin"], twin.forward, *args, **kwargs)
        after = Contents((args, kwargs, result))
        self.outputs = [(self.trace.value_of(x), memory_order(x.shape, x.stride())) for x, _ in after.places]
        self._given_out = after.numbers
        made.clear()

    def _stand_in(self, x: Tensor, rows: Rows | None) -> Tensor:
        shape = list(x.shape)
        if rows is not None:
            shape[rows.dim] = shape[rows.dim] // self._question.count * self.count
        made = like(x) if rows is None else blank(shape, x.dtype)
        if made.is_meta and x.dtype in (torch.int32, torch.int64) and made.numel() <= _MOST_INDICES:
            made = torch.zeros_like(made, device="cpu")
        # A leaf could not be written to.
        return made.requires_grad_().clone() if x.requires_grad else made


def _numbers_in(module: nn.Module) -> str:
    return repr(found([value for inner in module.modules() for value in vars(inner).values()], (int, float)))


class _WithoutRangeChecks(TorchFunctionMode):
    """On the CPU, `one_hot` reads the extremes of all its indices, only to raise an error."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = (*args, *(kwargs or {}).values())
        if func is F.one_hot and args and len(given) == 2 and given[1] > 0:
            return (args[0][..., None] == torch.arange(given[1], device=args[0].device)).long()
        return func(*args, **(kwargs or {}))


class _RowTrace(Trace):
    """Floats are on `meta`. Every token chooses the first experts, so that code which routes tokens has indices.

    With `any_picked`, that is the answer to each question about the arguments' values, such as `mask.any()`.
    """

    def __init__(self, run: Run, most_ops: int = _MOST_OPS, any_picked: bool | None = None) -> None:
        super().__init__(run)
        self.most_ops, self.any_picked = most_ops, any_picked
        self._from_arguments: set[Value] = set()
        self._followed = 0

    def _is_from_arguments(self, x: Tensor) -> bool:
        self._from_arguments.update(self.module.inputs)  # type: ignore[arg-type]
        for op in self.ops[self._followed :]:
            if not self._from_arguments.isdisjoint(op.inputs):
                self._from_arguments.update(op.outputs)
        self._followed = len(self.ops)
        return self.value_of(x) in self._from_arguments

    def compute(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if len(self.ops) >= self.most_ops:
            raise NotRowWise("runs other ops for another number of rows, or loops on their values")
        if kwargs.get("generator") is not None:
            raise NotRowWise("draws from a generator of its own")
        if self.any_picked is not None and func in _QUESTIONS and self._is_from_arguments(args[0]):
            if func is aten.nonzero.default:
                return torch.full_like(args[0], self.any_picked, device="cpu").nonzero()
            if args[0].dtype == torch.bool:
                return self.any_picked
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
