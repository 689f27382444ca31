"""A record of the ops and module calls of one forward pass. It holds shapes and never data."""

from __future__ import annotations

import copy
import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from shardmesh.collectives.watchdog.state import wait_for_held_frames
from shardmesh.dtensor.nested import entries, found, mapped
from shardmesh.dtensor.propagation.schema import schema_of
from shardmesh.dtensor.torch_private import DispatchMode, untraced
from shardmesh.dtensor.torch_private import Op as OpOverload
from shardmesh.parallel import torch_private as private
from shardmesh.parallel.analysis.contents import Contents, cache_class
from shardmesh.parallel.analysis.shapes import meta_result

aten = torch.ops.aten


@dataclass(eq=False)
class Value:
    """One tensor of the run."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    maker: Op | None = field(default=None, repr=False)
    parameter: str | None = None
    requires_grad: bool = False
    constant: Any = None  # The number, or the few numbers, that a tensor was made from.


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

    @cached_property
    def name(self) -> str:
        """The op's name, the same for its in-place form."""
        name = self.func.overloadpacket.__name__
        return name if name.endswith("__") else name.removesuffix("_")

    @cached_property
    def inputs(self) -> list[Value]:
        return values_in(self.arguments)

    @property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self.func.tags and self.arguments.get("dropout_p", 1) != 0


def values_in(tree: Any) -> list[Value]:
    return found(tree, Value)


def bases_of(value: Value) -> list[Value]:
    """The tensors of which this is a view."""
    bases = []
    while (op := value.maker) is not None and op.func.is_view and op.inputs[0] is not value:
        bases.append(value := op.inputs[0])
    return bases


def weight_behind(value: Value) -> Value | None:
    """The parameter of which this is a view, a copy or a selection."""
    while value.parameter is None:
        op = value.maker
        if op is None or not (op.func.is_view or op.name in ("_to_copy", "clone", "index", "_unsafe_view")):
            return None
        value = op.inputs[0]
    return value


class Trace(DispatchMode):
    """Records the module's forward pass. `calls[0]` is the module's own call.

    The module's weights may be on `meta`. Whatever does not depend on them is then still computed, on the
    example's device, because models branch on masks and positions.
    """

    def __init__(self, module: nn.Module, real: str = "cpu") -> None:
        """`real` is that device if the example is on meta too; "meta" forbids giving memory to anything."""
        super().__init__()
        self.module = module
        self.calls: list[Call] = []
        self.current: Call | None = None
        self.kept: set[Value] = set()  # Those that outlive the run, other than in a key-value cache.
        self.watched: set[Value] = set()  # Those whose numbers or gradient the model's code asked to see.
        self.logs: list[list[Any]] = []  # The lists in which the run left tensors. Those are taken out again.
        self._real = torch.device(real)
        self._values = WeakIdKeyDictionary()

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any], with_gradients: bool = False) -> Trace:
        self._real = next((x.device for x in found((args, kwargs)) if not x.is_meta), self._real)
        for name, parameter in self.module.named_parameters():
            self.value_of(parameter).parameter = name
        with ExitStack() as stack, torch.set_grad_enabled(with_gradients):
            cached: set[int] = set()
            stack.callback(self._take_from_lists, cached)
            for name, module in self.module.named_modules():
                # What a layer's own hooks do is no part of the layer, whose forward alone a style replaces.
                is_layer = module is not self.module and next(module.parameters(recurse=False), None) is not None
                stack.enter_context(module.register_forward_pre_hook(self._opener(name), with_kwargs=True))
                stack.enter_context(module.register_forward_hook(self._close, prepend=is_layer))
            with leaving_no_garbage(), _Watching(self), self:
                result = self.module(*args, **kwargs)
            cached |= set(map(id, _in_caches([result, *((call.arguments, call.result) for call in self.calls)])))
            cached |= {id(private.base_of(x)) for x in self._values if id(x) in cached}
            self.kept = {value for x, value in self._values.items() if id(x) not in cached}
            del result
        return self

    def _take_from_lists(self, cached: set[int]) -> None:
        self.logs = take_from_lists(
            tuple(x for x, value in self._values.items() if value.maker and id(x) not in cached)
        )

    @property
    def ops(self) -> list[Op]:
        return self.calls[0].ops

    def value_of(self, tensor: torch.Tensor, maker: Op | None = None) -> Value:
        known = self._values.get(tensor)
        if known is None or known.shape != tensor.shape:
            known = self._values[tensor] = Value(tuple(tensor.shape), tensor.dtype, maker)
            known.requires_grad = tensor.requires_grad
        return known

    def _described(self, tree: Any) -> Any:
        if isinstance(tree, torch.Tensor):
            return self.value_of(tree)
        if (parts := entries(tree)) is None:
            return tree
        described = {key: self._described(part) for key, part in parts.items()}
        return tuple(described.values()) if isinstance(tree, tuple | list) else described

    def _opener(self, name: str) -> Callable[..., None]:
        def open_call(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            self.current = Call(name, module, self.current, self._described((args, kwargs)))
            self.calls.append(self.current)

        return open_call

    def _close(self, module: nn.Module, args: Any, result: Any) -> None:
        assert self.current is not None
        self.current.result = self._described(result)
        self.current = self.current.parent

    def compute(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return _run_beside_meta(func, args, kwargs, self._real)

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.current is None:
            return func(*args, **kwargs)
        if func is aten.detach.default:  # Autograd detaches what it saves; that is no part of the model's code.
            self._values[result := func(*args)] = self.value_of(args[0])
            return result
        schema = schema_of(func)
        op = Op(func, self._described(schema.named(args, kwargs)), self.current)
        result = self.compute(func, args, kwargs)
        op.written = next(iter(values_in([op.arguments[name] for name in schema.declared_writes[:1]])), None)
        op.outputs = [self.value_of(x, op) for x in found(result)]
        if func is aten.lift_fresh.default and result.numel() <= 16 and not result.is_meta:
            op.outputs[0].constant = result.item() if result.numel() == 1 else result.tolist()
        for call in self.current.lineage():
            call.ops.append(op)
        return result


def take_from_lists(tensors: tuple[torch.Tensor, ...]) -> list[list[Any]]:
    """Code that collects auxiliary losses in a global list must not find a trace's among them. Returns those lists."""
    if not tensors:
        return []
    items = (*tensors, *(holder for holder in gc.get_referrers(*tensors) if type(holder) is tuple))
    logs, ids = [holder for holder in gc.get_referrers(*items) if type(holder) is list], set(map(id, items))
    for log in logs:
        log[:] = [item for item in log if id(item) not in ids]
    return logs


class _Watching(TorchFunctionMode):
    """Notes the methods that read a tensor without an op."""

    _READERS = frozenset({"register_hook", "retain_grad", "tolist", "numpy", "__array__"})

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace = trace

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", None) in self._READERS:
            self.trace.watched.add(self.trace.value_of(args[0]))
        return func(*args, **(kwargs or {}))


@contextmanager
def leaving_no_garbage() -> Iterator[None]:
    """Afterwards a tensor that was made inside is alive only if the model's code kept it."""

    def alias(x: torch.Tensor) -> torch.Tensor:
        with untraced():
            return x.detach()

    was_enabled = gc.isenabled()
    gc.disable()  # All new objects then stay in the youngest generation, which is quick to collect.
    try:
        with private.own_saving_hooks(alias, lambda x: x):
            yield
        wait_for_held_frames()
        gc.collect(0)
    finally:
        if was_enabled:
            gc.enable()


def _in_caches(tree: Any) -> list[torch.Tensor]:
    """The tensors in transformers' key-value caches, which only the attention that filled them reads."""
    return Contents([part for part in found(tree, (cache_class(), Value)) if not isinstance(part, Value)]).tensors


def _run_beside_meta(func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], real: torch.device) -> Any:
    """Run on meta if any input is there, and else on a real device even if meta is asked for."""
    is_meta = any(x.is_meta for x in found((args, kwargs)))
    if kwargs.get("device") is not None and is_meta != (kwargs["device"].type == "meta"):
        kwargs = {**kwargs, "device": torch.device("meta") if is_meta else real}
    if not is_meta:
        return func(*args, **kwargs)
    if func is aten.nonzero.default:  # A mask selects everything, so that a router calls all its experts.
        return torch.ones_like(args[0], device=real).nonzero()
    meta_args, meta_kwargs = mapped(lambda x: x.to("meta"), (args, kwargs))
    try:
        result = meta_result(func, meta_args, meta_kwargs)
    except (RuntimeError, NotImplementedError):
        if real.type == "meta":
            raise
        # The op needs values, as `item` and `nonzero` do, or its meta kernel is stricter than the real one.
        meta_args, meta_kwargs = mapped(lambda x: torch.zeros_like(x, device=real) if x.is_meta else x, (args, kwargs))
        result = func(*meta_args, **meta_kwargs)
        if result is not meta_args[0]:
            return mapped(lambda x: x.to("meta"), result)
    return args[0] if result is meta_args[0] else result


def stand_in(module: nn.Module, data: Callable[[str, torch.Tensor], torch.Tensor]) -> nn.Module:
    """A copy of the module whose parameters hold `data(name, parameter)`; its buffers are copies."""
    replaced = {}
    # A `train` of its own may write to a layer's weights, as one that merges an adapter does.
    written = {id(p) for m in module.modules() if type(m).train is not nn.Module.train for p in m.parameters(False)}
    for name, parameter in module.named_parameters():
        held = data(name, parameter)
        held = held.clone() if id(parameter) in written else held
        replaced[id(parameter)] = nn.Parameter(held, parameter.requires_grad)
    with _CopyingResults():
        return copy.deepcopy(module, replaced)


class _CopyingResults(TorchFunctionMode):
    """Results that a module kept from an earlier pass refuse to be copied, so they are detached."""

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        is_result = func is torch.Tensor.__deepcopy__ and not args[0].is_leaf
        return args[0].detach() if is_result else func(*args, **(kwargs or {}))


def on_meta(_: str, parameter: torch.Tensor) -> torch.Tensor:
    return torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")


def with_zeros(module: nn.Module, device: torch.device) -> nn.Module:
    """A copy for code that reads values. All its parameters are views of one run of zeros, as long as the largest."""
    zeros = torch.zeros(max(x.nbytes for x in module.parameters()), dtype=torch.uint8, device=device)
    twin = stand_in(module, lambda _, x: zeros[: x.nbytes].view(x.dtype).view(x.shape))
    for inner in twin.modules():
        for name, x in inner.named_buffers(recurse=False):
            setattr(inner, name, torch.zeros_like(x, device=device) if x.is_meta else x.to(device))
    return twin
