"""Turns what transformers' hooks record inside a block, such as routers' logits, into results of the block.

Such a hook, a *recorder*, only appends one output of its module to a list. So it can as well be called after the block,
and the block is then proven, compiled and recomputed like one that has no hook.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import nn

from shardmesh.parallel import torch_private as private

# A keyword of a block's call. It holds a string "name:index" for each output of an inner module that is wanted.
TAPS = "_parallel_taps"
_RECORDER = "install_output_capuring_hook.<locals>.output_capturing_hook"
_PLACE = -1  # In a table of hooks. Like blocks share compiled code only if their tables have equal keys.


def is_recorder(hook: Any) -> bool:
    if getattr(hook, "__qualname__", None) != _RECORDER or "_active_collector" not in hook.__globals__:
        return False
    return {"key", "index"} <= set(hook.__code__.co_freevars)


def wanted_by_recorders(module: nn.Module) -> dict[str, Callable[[Any], None]] | None:
    """For each tap that the running forward asks for, what records it. None if the recorders must stay in place."""
    wanted: dict[str, Callable[[Any], None]] = {}
    for name, inner in list(module.named_modules())[1:]:
        for hook in filter(is_recorder, private.hook_tables(inner)["forward"].values()):
            closure = dict(zip(hook.__code__.co_freevars, hook.__closure__, strict=True))
            key, index = closure["key"].cell_contents, closure["index"].cell_contents
            if key not in (hook.__globals__["_active_collector"].get() or ()):
                continue
            if key == "hidden_states" or f"{name}:{index}" in wanted:  # That one also records an input.
                return None
            wanted[f"{name}:{index}"] = partial(hook, inner, ())
    return wanted


def call_tapped(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """With the keyword `TAPS`, it gives the result and a list of pairs of a tap and its value, and no recorder runs."""
    if (taps := kwargs.pop(TAPS, None)) is None:
        return forward(*args, **kwargs)
    taken: list[tuple[str, Any]] = []
    with ExitStack() as stack:
        for inner in list(module.modules())[1:]:
            table = private.hook_tables(inner)["forward"]
            for key in reversed([key for key, hook in table.items() if is_recorder(hook)]):
                stack.callback(table.__setitem__, key, table.pop(key))
        for tap in taps:
            name, _, index = tap.rpartition(":")
            table = private.hook_tables(module.get_submodule(name))["forward"]
            table[key := _PLACE - len(table)] = partial(take, taken, tap, int(index))
            stack.callback(table.pop, key)
        return forward(*args, **kwargs), taken


def take(taken: list[tuple[str, Any]], tap: str, index: int, module: nn.Module, args: Any, output: Any) -> None:
    if not isinstance(output, tuple):
        taken.append((tap, output))
    elif output[index] is not None:
        taken.append((tap, output[index]))


take.reads_values = True  # type: ignore[attr-defined]
