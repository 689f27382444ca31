"""The ways in which a module of experts is called. Each comes down to tokens with their choices of experts.

| Form      | Arguments                                                      | Result                            |
| "choices" | The tokens, and for each its experts' numbers and the weights  | For each token, the weighted sum  |
| "counts"  | The tokens in the order of their experts, and how many each has | A row for each                    |
| "batches" | The same with no counts, since all experts have equally many   | A row for each                    |
| "turns"   | Any. Its own code calls the modules of a list one by one       | Any                               |
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardmesh.dtensor import DTensor
from shardmesh.parallel.errors import PlanError
from shardmesh.parallel.expert.compute.batch import Batch
from shardmesh.parallel.expert.holding import Holding

_NUMBER_CHOSEN = re.compile(r"top|per_tok|activ|select|(^|_)k$", re.IGNORECASE)
_NUMBER_OF_EXPERTS = re.compile(r"expert|^(n|e|num|count)$", re.IGNORECASE)
_signature = cache(inspect.signature)


class Tokens(NamedTuple):
    """A matrix of them. Each has a line of choices, where -1 or the number of experts stands for none."""

    x: Tensor
    choices: Tensor
    weights: Tensor | None

    def mapped(self, change: Callable[[Any], Tensor]) -> Tokens:
        return Tokens(change(self.x), change(self.choices), None if self.weights is None else change(self.weights))


class Argument(NamedTuple):
    """`role` is a field of `Tokens`, or "counts". A list has no dtype. With `has_lines`, its last dim is a token's."""

    name: str
    role: str
    ndim: int
    dtype: torch.dtype | None
    has_lines: bool


def bound(module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments that a call gives, by name."""
    given = list(_signature(type(module).forward).bind(module, *args, **kwargs).arguments.items())[1:]
    return {name: value for name, value in given if value is not None}


def call_own(module: nn.Module, given: dict[str, Any]) -> Any:
    """The forward of the module's class, on arguments as `bound` gives them."""
    signature = _signature(type(module).forward)
    call = inspect.BoundArguments(signature, {next(iter(signature.parameters)): module} | given)  # type: ignore[arg-type]
    return type(module).forward(*call.args, **call.kwargs)


def form_of(given: dict[str, Any], count: int) -> tuple[str, tuple[Argument, ...]] | None:
    """As far as the arguments' shapes tell. They may be tensors, or a trace's values."""
    values = list(given.values())
    is_float = [getattr(getattr(x, "dtype", None), "is_floating_point", None) for x in values]
    if is_float[:1] != [True] or len(values[0].shape) < 2:
        return None
    (x, *rest), tokens = values, torch.Size(values[0].shape[:-1]).numel()
    if not rest:
        kind, roles = "batches" if x.shape[0] % count == 0 else None, []
    elif len(rest) == 1 and _are_counts(rest[0], count) and (tokens != count or _says_counts(list(given)[1])):
        kind, roles = "counts", ["counts"]
    elif sorted(map(str, is_float[1:])) in (["False"], ["False", "True"]) and len({tuple(y.shape) for y in rest}) == 1:
        entries = torch.Size(rest[0].shape).numel()
        fits = entries == tokens * chosen_in(x, rest[0]) and (len(rest) == 2 or entries == tokens)
        kind, roles = "choices" if fits else None, ["weights" if each else "choices" for each in is_float[1:]]
    else:
        return None
    facts = zip(given, ["x", *roles], values, strict=True)
    arguments = (_described(name, role, y, x) for name, role, y in facts)
    return None if kind is None else (kind, tuple(arguments))


def _described(name: str, role: str, value: Any, x: Any) -> Argument:
    shape = getattr(value, "shape", ())
    return Argument(name, role, len(shape), getattr(value, "dtype", None), bool(shape) and _has_lines(x, value))


def _are_counts(value: Any, count: int) -> bool:
    if isinstance(value, list | tuple):
        return len(value) == count and all(isinstance(each, int) for each in value)
    return tuple(getattr(value, "shape", ())) == (count,) and not value.dtype.is_floating_point


def _says_counts(name: str) -> bool:
    return bool(re.search("count|size|num|per_", name))


def chosen_in(x: Any, choices: Any) -> int:
    """How many experts each token has."""
    return choices.shape[-1] if _has_lines(x, choices) else 1


def _has_lines(x: Any, choices: Any) -> bool:
    return len(choices.shape) > 1 and tuple(choices.shape) != tuple(x.shape[:-1])


@dataclass(frozen=True)
class Form:
    """What is known of one module's calls.

    Attributes:
        widths: Of an expert's input and output.
        chosen: How many experts each token had when it was tried.
        draws: Whether the experts draw random numbers in training.
        unused: The places, among the module's parameters, of those that get no gradient even if all experts are chosen.
        calls_all: Whether an expert of a list that no token chose still gets a gradient, of zeros.
    """

    kind: str
    arguments: tuple[Argument, ...]
    widths: tuple[int, int]
    chosen: int = 1
    draws: bool = False
    unused: frozenset[int] = frozenset()
    calls_all: bool = False

    def tokens(self, given: dict[str, Any], count: int, name: str) -> Tokens:
        if list(given) != [argument.name for argument in self.arguments]:
            raise PlanError(
                f"{name} was split for calls with {[each.name for each in self.arguments]}; got {list(given)}"
            )
        values = {argument.role: given[argument.name] for argument in self.arguments}
        x = values["x"].flatten(0, -2)
        if self.kind == "choices":
            shape = len(x), chosen_in(values["x"], values["choices"])
            weights = values["weights"].reshape(shape) if "weights" in values else None
            return Tokens(x, values["choices"].reshape(shape), weights)
        rows = torch.arange(len(x), device=x.device)[:, None]
        if self.kind == "batches":
            return Tokens(x, rows // max(len(x) // count, 1), None)
        counts = values["counts"].full_tensor() if isinstance(values["counts"], DTensor) else values["counts"]
        return Tokens(x, torch.searchsorted(torch.as_tensor(counts, device=x.device).cumsum(0), rows, right=True), None)


def registered_form(module: Any) -> Form:
    """transformers' registry fixes the order of the arguments, but not their names."""
    _, *names = inspect.signature(type(module).forward).parameters
    arguments = tuple(Argument(name, role, 2, None, True) for name, role in zip(names, Tokens._fields, strict=False))
    width = module.down_proj.shape[2 if module.is_transposed else 1]
    return Form("choices", arguments, (width, width))


@dataclass(frozen=True)
class OwnForward:
    """For stacked experts: the module's own code, told that it has only this rank's and that each row chose one."""

    form: Form
    holding: Holding

    def __call__(self, module: nn.Module, batch: Batch) -> Tensor:
        x, kind = batch.x, self.form.kind
        if kind == "batches":
            x = nn.utils.rnn.pad_sequence(list(x.split(batch.counts)), batch_first=True)
        values = {each.name: self._argument(each, x, batch) for each in self.form.arguments}
        with self._narrowed(module, batch.experts):
            y = call_own(module, values).flatten(0, -2)
        if kind == "batches":
            return torch.cat([rows[:count] for rows, count in zip(y.chunk(len(x)), batch.counts, strict=True)])
        return y

    def _argument(self, argument: Argument, x: Tensor, batch: Batch) -> Any:
        if argument.role == "counts" and argument.dtype is None:
            return batch.counts
        if argument.role == "counts":
            return batch.ends.diff(prepend=batch.ends[:1] * 0).to(argument.dtype)
        if argument.role == "x" and self.form.kind == "batches":
            return x.flatten(0, 1) if argument.ndim == 2 else x[:, *[None] * (argument.ndim - 3)]
        if argument.role == "x":
            return x[(None,) * (argument.ndim - 2)]
        y = batch.places().to(argument.dtype) if argument.role == "choices" else batch.weights.to(x.dtype)  # type: ignore[union-attr]
        y = y[:, None] if argument.has_lines else y
        return y[(None,) * (argument.ndim - y.ndim)]

    @contextmanager
    def _narrowed(self, module: nn.Module, experts: range) -> Iterator[None]:
        with ExitStack() as stack:
            for inner in module.modules():
                for table in (vars(inner), inner._buffers):
                    changes = {
                        name: new for name, old in table.items() if (new := self._own(name, old, experts)) is not old
                    }
                    stack.callback(table.update, {name: table[name] for name in changes})
                    table.update(changes)
            yield

    def _own(self, name: str, value: Any, experts: range) -> Any:
        if isinstance(value, Tensor):
            return value[experts.start : experts.stop] if value.shape[:1] == (self.holding.count,) else value
        if type(value) is not int:
            return value
        if _NUMBER_CHOSEN.search(name):
            return 1 if value == self.form.chosen else value
        return len(experts) if value == self.holding.count and _NUMBER_OF_EXPERTS.search(name) else value


@dataclass(frozen=True)
class Members:
    """For a list: each of this rank's modules on its rows. One that was called by itself has had its hooks run."""

    holding: Holding
    runs_hooks: bool = False

    def __call__(self, module: nn.Module, batch: Batch) -> Tensor:
        members = (module.get_submodule(self.holding.members[at]) for at in batch.experts)
        pairs = zip(members, batch.x.split(batch.counts), strict=True)
        return batch.weighted(torch.cat([self._call(member, rows) for member, rows in pairs if len(rows)]))

    def _call(self, member: nn.Module, rows: Tensor) -> Any:
        if not self.runs_hooks:
            return type(member).forward(member, rows)
        sending = vars(member).pop("forward")
        try:
            return member(rows)
        finally:
            vars(member)["forward"] = sending
