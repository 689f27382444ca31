"""Putting a style's forward in a module, so that it still copies, pickles and compiles as a module does."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import nn

from shardmesh.dtensor import DeviceMesh
from shardmesh.dtensor.debug.profiling import noting_nodes
from shardmesh.dtensor.nested import tree_mapped
from shardmesh.parallel.tensor.runtime.moves import WHOLE
from shardmesh.parallel.tensor.safeguards.drift import Layer
from shardmesh.parallel.tensor.safeguards.hooks import Side, Sides, adopt_global_hooks, flow
from shardmesh.parallel.torch_private import GLOBAL_HOOK_TABLES, profiler

_GLOBAL_PRE_HOOKS, _GLOBAL_HOOKS = GLOBAL_HOOK_TABLES["forward_pre"], GLOBAL_HOOK_TABLES["forward"]
Conversion = Callable[[torch.Tensor], torch.Tensor]


def is_styled(module: nn.Module) -> bool:
    """Whether a style has replaced the module's forward."""
    return "_parallel_style" in vars(module)


def install_forward(module: nn.Module, function: Callable[..., Any]) -> None:
    """As a method, which Dynamo knows by its code; any other callable ties a graph to it."""
    vars(module).update(forward=_bound(module, function), __getstate__=partial(_state, module, function))


def replace_forward(
    module: nn.Module, style: Any, mesh: DeviceMesh, forward: Callable[..., Any], is_overridden: bool = False
) -> None:
    """Where a subclass prepares the inputs and outputs, the style's layouts may not say how they are placed."""
    (given,), (wanted,) = style.input_layouts, style.output_layouts
    is_known, gives_shards = not is_overridden, style.use_local_output and not wanted.is_replicate()
    vars(module).update(
        _parallel_forward=forward,
        _parallel_style=type(style).__name__,
        _parallel_layer=Layer(mesh, is_known and given == WHOLE, is_known and wanted == WHOLE, gives_shards),
        _parallel_sides=_sides(style.use_local_output, *style._sides(module, mesh)) if is_known else None,
    )
    install_forward(module, _forward)  # Last, since `_sides` runs the module's own.


def _sides(is_plain: bool, inputs: Side, outputs: Side) -> Sides:
    """Each term of a pending sum gets the whole gradient."""
    outputs = outputs if is_plain else Side(outputs.mesh, WHOLE)
    values = [None if side.placement == WHOLE else side for side in (inputs, outputs)]
    return Sides(*values, *(side if side.placement.is_shard() else None for side in (inputs, outputs)))


def _forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return module._parallel_forward(*args, **kwargs)
    layer = module._parallel_layer
    drift = layer.drift
    is_watched = drift.is_alert or _GLOBAL_HOOKS or _GLOBAL_PRE_HOOKS or profiler._is_profiler_enabled
    if not is_watched and (layer.round < drift.round or drift.starts_idle_round(layer, module.training)):
        layer.round = drift.round
        result = module._parallel_forward(*args, **kwargs)
    else:
        result = _watched_forward(module, layer, args, kwargs)
    flow.on_shards = layer.gives_shards
    return result


def _watched_forward(module: Any, layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    layer.drift.before(layer, module, next(iter((*args, *kwargs.values())), None))
    adopt_global_hooks()
    with noting_nodes() if profiler._is_profiler_enabled else nullcontext():
        result = module._parallel_forward(*args, **kwargs)
    if layer.drift.is_alert:
        layer.drift.after(layer, module, result)
    return result


def _bound(module: nn.Module, function: Callable[..., Any] = _forward) -> MethodType:
    return MethodType(function, module)


class _Rebinding:
    """Pickles as `_bound(module)`. A method pickles as a name to look up in the class, which does not have this one."""

    def __init__(self, method: MethodType) -> None:
        self.method = method

    def __reduce__(self) -> tuple[Any, ...]:
        return _bound, (self.method.__self__, self.method.__func__)


def _state(module: nn.Module, function: Callable[..., Any] = _forward) -> dict[str, Any]:
    state, method = type(module).__getstate__(module), _bound(module, function)
    return state | {"forward": _Rebinding(method)} if state["forward"] == method else state


def forward_between(
    forward: Callable[..., Any], enter: Conversion, leave: Conversion, /, *args: Any, **kwargs: Any
) -> Any:
    """The module's own forward, between conversions of its first argument and of the tensors that it returns."""
    if args:
        args = (enter(args[0]) if isinstance(args[0], torch.Tensor) else args[0], *args[1:])
    elif kwargs:
        first = next(iter(kwargs))
        kwargs[first] = enter(kwargs[first])
    result = forward(*args, **kwargs)
    return leave(result) if isinstance(result, torch.Tensor) else tree_mapped(leave, result)
