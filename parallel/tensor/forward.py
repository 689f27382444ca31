"""Putting a style's forward in a module, so that it still copies, pickles and compiles as a module does."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import nn

from shardmesh.dtensor import DeviceMesh, DTensor, LayoutError
from shardmesh.dtensor.mixing import check_replicated
from shardmesh.dtensor.profiling import noting_nodes
from shardmesh.parallel.tensor.step import Step
from shardmesh.parallel.torch_private import profiler, pytree


def is_styled(module: nn.Module) -> bool:
    """Whether a style has replaced the module's forward."""
    return "_parallel_style" in vars(module)


def replace_forward(module: nn.Module, style: Any, mesh: DeviceMesh, forward: Callable[..., Any]) -> None:
    """Install `forward` behind a method, which Dynamo knows by its code; any other callable ties a graph to it."""
    vars(module).update(
        forward=_bound(module),
        __getstate__=partial(_state, module),
        _parallel_forward=forward,
        _parallel_style=type(style).__name__,
        _replicas_to_check=mesh if style.input_layouts[0].is_replicate() else None,
    )


def _forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        if module._replicas_to_check is not None:
            _check_first_input(module, next(iter((*args, *kwargs.values())), None))
        if profiler._is_profiler_enabled:
            with noting_nodes():
                return module._parallel_forward(*args, **kwargs)
    return module._parallel_forward(*args, **kwargs)


def _check_first_input(module: Any, x: Any) -> None:
    """Ranks with different batches or dropout masks would sum unrelated terms, and train on without an error."""
    mesh, module._replicas_to_check = module._replicas_to_check, None
    if not isinstance(x, torch.Tensor) or isinstance(x, DTensor) or mesh.size() == 1:
        return
    try:
        check_replicated(module._parallel_style, [x], mesh)
    except LayoutError:
        warnings.warn(
            f"a {type(module).__name__} under {module._parallel_style} takes its input as replicated, but the ranks of "
            f"{mesh} gave it different values, so its results are not one device's. Give those ranks the same batch "
            "and the same seed, or say with input_layouts how the input is split.",
            stacklevel=5,
        )


def _bound(module: nn.Module) -> MethodType:
    return MethodType(_forward, module)


class _Rebinding:
    """Pickles as `_bound(module)`. A method pickles as a name to look up in the class, which does not have this one."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __reduce__(self) -> tuple[Any, ...]:
        return _bound, (self.module,)


def _state(module: nn.Module) -> dict[str, Any]:
    state = type(module).__getstate__(module)
    return state | {"forward": _Rebinding(module)} if state["forward"] == _bound(module) else state


def forward_between(forward: Callable[..., Any], enter: Step, leave: Step, /, *args: Any, **kwargs: Any) -> Any:
    """The module's own forward, between conversions of its first argument and of the tensors that it returns."""
    if args:
        args = (enter(args[0]) if isinstance(args[0], torch.Tensor) else args[0], *args[1:])
    elif kwargs:
        first = next(iter(kwargs))
        kwargs[first] = enter(kwargs[first])
    result = forward(*args, **kwargs)
    return leave(result) if isinstance(result, torch.Tensor) else pytree.tree_map_only(torch.Tensor, leave, result)
