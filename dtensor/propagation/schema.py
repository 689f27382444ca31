"""What an op's schema and tags say about it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple

import torch

from shardmesh.dtensor.torch_private import Op, is_composite

# These update their running statistics without saying so in their schemas.
_UNDECLARED_WRITES = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm", "batch_norm_update_stats"}
# These return views, but hide that from autograd.
_UNDECLARED_VIEWS = {"unsafe_split", "unsafe_split_with_sizes"}


class Slot(NamedTuple):
    """Where a tensor goes in a call: the argument's place among those given, if it is, and the item in a list."""

    position: int | None
    item: int | None
    name: str
    is_written: bool

    def read(self, values: Sequence[Any]) -> Any:
        if self.position is None:
            return None
        return values[self.position] if self.item is None else values[self.position][self.item]

    def write(self, values: list[Any], value: Any) -> None:
        assert self.position is not None
        if self.item is None:
            values[self.position] = value
        else:
            values[self.position][self.item] = value


class Schema:
    def __init__(self, op: Op) -> None:
        self.op, self.name = op, op.overloadpacket.__name__
        self.arguments, returns = op._schema.arguments, op._schema.returns
        self.names = [argument.name for argument in self.arguments]
        self.defaults = {a.name: a.default_value for a in self.arguments if a.has_default_value()}
        self.outs = [argument.name for argument in self.arguments if argument.is_out]
        self.declared_writes = [a.name for a in self.arguments if a.alias_info is not None and a.alias_info.is_write]
        undeclared = ["running_mean", "running_var"] if self.name in _UNDECLARED_WRITES else []
        self.written = self.declared_writes + undeclared
        # For each result that is one of the arguments, that argument's name.
        by_alias = {frozenset(a.alias_info.before_set): a.name for a in self.arguments if a.alias_info is not None}
        aliases = [result.alias_info for result in returns]
        self.returned = [by_alias.get(frozenset(a.before_set)) if a and a.is_write else None for a in aliases]
        self.is_view = any(alias is not None and not alias.is_write for alias in aliases)
        self.is_view |= self.name in _UNDECLARED_VIEWS and not self.outs
        self.is_view_in_place = torch.Tag.inplace_view in op.tags
        self.is_foreach = op.namespace == "aten" and "List[Tensor]" in [str(a.type) for a in self.arguments[:1]]
        self.is_foreach &= self.name.startswith(("_foreach_", "_fused_", "_amp_foreach_")) and not self.outs
        self.is_composite = is_composite(op)
        self.draws = torch.Tag.nondeterministic_seeded in op.tags and "attention" not in self.name
        self.depends_on_data = bool({torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(op.tags))
        self.is_pointwise = any(torch.Tag.pointwise in form.tags for form in (op, self.functional) if form is not None)
        # A plan for these serves every value of their numbers, such as an optimizer's ever-changing step size.
        self.ignores_numbers = self.is_pointwise or self.is_foreach or self.name in ("fill_", "fill", "full_like")

    def named(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """A call's arguments by name and in order, with the defaults of those left out."""
        return dict.fromkeys(self.names) | self.defaults | dict(zip(self.names, args, strict=False)) | kwargs

    @cached_property
    def functional(self) -> Op | None:
        """For an in-place or `out=` op, the form that returns new tensors."""
        if not self.outs and not (self.name.endswith("_") and self.written):
            return None
        name = self.name if self.outs else self.name.replace("__i", "__", 1) if "__i" in self.name else self.name[:-1]
        packet = getattr(getattr(torch.ops, self.op.namespace), name, None)
        wanted = [str(argument.type) for argument in self.arguments if not argument.is_out]
        for overload in packet.overloads() if packet is not None else ():
            form = getattr(packet, overload)
            if not form._schema.is_mutable and [str(a.type) for a in form._schema.arguments] == wanted:
                return form
        return None


@cache
def schema_of(op: Op) -> Schema:
    return Schema(op)


class Form:
    """Which of an op's arguments a call gives. Their values travel as one list, the keyword ones last."""

    def __init__(self, schema: Schema, count: int, keywords: Sequence[str]) -> None:
        self.schema, self.count, self.keywords = schema, count, tuple(keywords)
        self.names = [*schema.names[:count], *keywords]

    def slots(self, values: Sequence[Any]) -> list[Slot]:
        """Every place where the schema takes a tensor, whether or not this call puts one there."""
        slots = []
        for argument in self.schema.arguments:
            if "Tensor" in str(argument.type):
                position = self.names.index(argument.name) if argument.name in self.names else None
                value = None if position is None else values[position]
                items = range(len(value)) if isinstance(value, list | tuple) else [None]
                slots += [Slot(position, item, argument.name, argument.name in self.schema.written) for item in items]
        return slots

    def call(self, function: Callable[..., Any], values: Sequence[Any]) -> Any:
        """Call `function` as the op was called."""
        return function(*values[: self.count], **dict(zip(self.keywords, values[self.count :], strict=True)))

    def named(self, values: Sequence[Any]) -> dict[str, Any]:
        return {**self.schema.defaults, **dict(zip(self.names, values, strict=True))}

    def apply(self, function: Callable[..., Any], values: Sequence[Any], *first: Any, **extra: Any) -> Any:
        """Call `function` with the arguments that it asks for: positional ones in order, keyword-only ones by name."""
        count, keywords = wishes(function)
        named = self.named(values)
        positional = [named[name] for name in self.schema.names[: None if count is None else count - len(first)]]
        offered = {**named, **extra, "op": self.schema.op}
        return function(*first, *positional, **{name: offered[name] for name in keywords if name in offered})


@lru_cache(maxsize=1024)
def wishes(function: Callable[..., Any]) -> tuple[int | None, list[str]]:
    parameters = inspect.signature(function).parameters.values()
    kinds = [parameter.kind for parameter in parameters]
    count = sum(kind < inspect.Parameter.VAR_POSITIONAL for kind in kinds)
    keywords = [parameter.name for parameter in parameters if parameter.kind == parameter.KEYWORD_ONLY]
    return None if inspect.Parameter.VAR_POSITIONAL in kinds else count, keywords


def leaves(result: Any) -> list[Any]:
    """An op's results, with lists spread out."""
    return [leaf for item in result for leaf in leaves(item)] if isinstance(result, list | tuple) else [result]
