"""A copy of a module as it would be on one device, with no weights, for tracing it after it was parallelized."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardmesh.dtensor import DTensor
from shardmesh.dtensor.nested import found
from shardmesh.dtensor.torch_private import untraced
from shardmesh.parallel import torch_private as private
from shardmesh.parallel.analysis.contents import replaced
from shardmesh.parallel.analysis.example import Example, seeded_generators
from shardmesh.parallel.analysis.layers import is_setting
from shardmesh.parallel.analysis.trace import Trace

# Up to this many entries, a tensor that is no weight keeps its values, since code may branch on them.
SMALL = 1 << 16
_REPLACED = ("forward", "generate", "__getstate__")


def _on_meta(parameter: Tensor) -> Tensor:
    return nn.Parameter(blank(parameter.shape, parameter.dtype), parameter.requires_grad)


def _small_copy(tensor: Tensor) -> Tensor:
    return tensor if isinstance(tensor, DTensor) or tensor.requires_grad else like(tensor)


def has_our_forward(module: nn.Module) -> bool:
    """Whether a style or a matmul has replaced its own."""
    return any(mark in vars(module) for mark in ("_parallel_style", "_parallel_matmul", "_parallel_experts"))


def bare_twin(
    module: nn.Module,
    others: Iterable[nn.Module],
    of_parameter: Callable[[Tensor], Tensor] = _on_meta,
    of_tensor: Callable[[Tensor], Tensor] = _small_copy,
    is_for_shapes: bool = False,
) -> nn.Module:
    """The twin has no styles, no sharding and no hooks but those that compute a weight. By default it is in float32.

    References to `others`, the modules around it, are kept as they are. A twin that `is_for_shapes` need not show
    which of its arguments' rows a result depends on.
    """
    memo: dict[int, Any] = {id(other): other for other in others}
    for inner in module.modules():
        memo[id(inner)] = object.__new__(getattr(inner, "_fsdp_plain_class", type(inner)))
        for parameter in inner.parameters(recurse=False):
            memo[id(parameter)] = of_parameter(parameter)
    for inner in module.modules():
        twin = memo[id(inner)]
        nn.Module.__init__(twin)
        state = {name: value for name, value in vars(inner).items() if is_setting(name) and name not in _REPLACED}
        state |= {name: vars(inner)[name] for name in ("training", "_parameters", "_buffers", "_modules")}
        if (forward := vars(inner).get("_parallel_own_forward", vars(inner).get("forward"))) is not None:
            state |= {} if has_our_forward(inner) else {"forward": forward}
        for tensor in found(state):
            if id(tensor) not in memo:
                memo[id(tensor)] = of_tensor(tensor)
        vars(twin).update(copy.deepcopy(state, memo))
        if (simpler := vars(inner).get("_parallel_stand_in")) and (forward := simpler(inner, twin, is_for_shapes)):
            twin.forward = forward
        for key, hook in private.hook_tables(inner)["forward_pre"].items():
            if type(hook).__module__.startswith("torch.nn.utils."):
                private.hook_tables(twin)["forward_pre"][key] = hook
    return memo[id(module)]


def first_calls(model: nn.Module, example: Example, names: Iterable[str]) -> dict[str, Any]:
    """The arguments with which the example first calls these modules, as far as it runs with no weights."""
    calls: dict[str, Any] = {}

    def note(name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        with untraced():
            calls.setdefault(name, replaced(like, (args, kwargs), in_place=False))

    # The model is the user's, and may refuse `meta` in any way.
    with private.without_modes(), seeded_generators(), suppress(Exception):
        twin = bare_twin(model, [])
        for name in names:
            twin.get_submodule(name).register_forward_pre_hook(partial(note, name), with_kwargs=True)
        Trace(twin).run(*example.fresh())
    return calls


def blank(shape: Iterable[int], dtype: torch.dtype) -> Tensor:
    """Autocast does nothing on `meta`, so all floats get one dtype."""
    return torch.empty(tuple(shape), dtype=torch.float32 if dtype.is_floating_point else dtype, device="meta")


def like(tensor: Tensor) -> Tensor:
    """A copy of a small plain tensor on the CPU, and a blank for any other."""
    made = blank(tensor.shape, tensor.dtype)
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_meta or tensor.numel() > SMALL:
        return made
    return tensor.detach().to("cpu", made.dtype, copy=True)
