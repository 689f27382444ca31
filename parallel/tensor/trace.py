"""A record of the ops and module calls of one forward pass. It holds shapes and never data."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from shardmesh.parallel.tensor import private
from shardmesh.parallel.tensor.private import OpOverload, TorchDispatchMode, pytree

aten = torch.ops.aten


@dataclass(eq=False)
class Value:
    """One tensor of the run."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    maker: Op | None = field(default=None, repr=False)
    parameter: str | None = None
    requires_grad: bool = False
    constant: Any = None  # The number in a tensor that was made from one.


@dataclass(eq=False)
class Call:
    """One call of a module. Tensors in its arguments and result are replaced by values."""

    name: str
    module: nn.Module = field(repr=False)
    parent: Call | None = field(repr=False)
    arguments: Any
    result: Any = None
    ops: list[Op] = field(default_factory=list, repr=False)  # With those of the modules that it calls.

    def lineage(self) -> Iterator[Call]:
        """This call, and those that it is within."""
        call: Call | None = self
        while call is not None:
            yield call
            call = call.parent


@dataclass(eq=False)
class Op:
    """One ATen op, with its arguments by name."""

    func: OpOverload
    arguments: dict[str, Any]
    call: Call = field(repr=False)
    outputs: list[Value] = field(default_factory=list)
    written: Value | None = None

    @property
    def name(self) -> str:
        """The op's name, the same for its in-place form."""
        name = self.func.overloadpacket.__name__
        return name if name.endswith("__") else name.removesuffix("_")

    @property
    def inputs(self) -> list[Value]:
        return values_in(self.arguments)

    @property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self.func.tags and self.arguments.get("dropout_p", 1) != 0


def values_in(tree: Any) -> list[Value]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Value)]


class Trace(TorchDispatchMode):
    """Records the module's forward pass. `calls[0]` is the module's own call.

    The module's weights may be on `meta`. Whatever does not depend on them is then still computed, on the CPU,
    because models branch on masks and positions.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.calls: list[Call] = []
        self.current: Call | None = None
        self._values = WeakIdKeyDictionary()

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Trace:
        for name, parameter in self.module.named_parameters():
            self._value(parameter).parameter = name
        with ExitStack() as hooks, torch.no_grad():
            for name, module in self.module.named_modules():
                hooks.enter_context(module.register_forward_pre_hook(self._opener(name), with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(self._close))
            with self:
                self.module(*args, **kwargs)
        return self

    @property
    def ops(self) -> list[Op]:
        return self.calls[0].ops

    def _value(self, tensor: torch.Tensor, maker: Op | None = None) -> Value:
        known = self._values.get(tensor)
        if known is None or known.shape != tensor.shape:
            known = self._values[tensor] = Value(tuple(tensor.shape), tensor.dtype, maker)
            known.requires_grad = tensor.requires_grad
        return known

    def _described(self, tree: Any) -> Any:
        if isinstance(tree, torch.Tensor):
            return self._value(tree)
        if isinstance(tree, tuple | list):
            return tuple(map(self._described, tree))
        if isinstance(tree, dict):
            return {key: self._described(item) for key, item in tree.items()}
        return tree

    def _opener(self, name: str) -> Callable[..., None]:
        def open_call(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            self.current = Call(name, module, self.current, self._described((args, kwargs)))
            self.calls.append(self.current)

        return open_call

    def _close(self, module: nn.Module, args: Any, result: Any) -> None:
        assert self.current is not None
        self.current.result = self._described(result)
        self.current = self.current.parent

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.current is None:
            return func(*args, **kwargs)
        op = Op(func, self._described(private.named_arguments(func, args, kwargs)), self.current)
        result = _run_beside_meta(func, args, kwargs)
        op.written = next(iter(values_in(op.arguments.get(private.written_argument(func) or ""))), None)
        op.outputs = [self._value(x, op) for x in pytree.tree_leaves(result) if isinstance(x, torch.Tensor)]
        if func is aten.lift_fresh.default and result.numel() == 1 and not result.is_meta:
            op.outputs[0].constant = result.item()
        for call in self.current.lineage():
            call.ops.append(op)
        return result


def _run_beside_meta(func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    if not any(x.is_meta for x in tensors):
        if kwargs.get("device") == torch.device("meta"):
            kwargs = {**kwargs, "device": torch.device("cpu")}
        return func(*args, **kwargs)
    if func is aten._local_scalar_dense.default:  # Asked of activations to look for infinities and the like.
        return torch.zeros((), dtype=args[0].dtype).item()
    on_meta = pytree.tree_map_only(torch.Tensor, lambda x: x.to("meta"), (args, kwargs))
    result = func(*on_meta[0], **on_meta[1])
    return args[0] if result is on_meta[0][0] else result


def stand_in(module: nn.Module, data: Callable[[str, torch.Tensor], torch.Tensor]) -> nn.Module:
    """A copy of the module whose parameters hold `data(name, parameter)`; its buffers are copies."""
    replaced = {
        id(parameter): nn.Parameter(data(name, parameter), parameter.requires_grad)
        for name, parameter in module.named_parameters()
    }
    return copy.deepcopy(module, replaced)


def on_meta(_: str, parameter: torch.Tensor) -> torch.Tensor:
    return torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
