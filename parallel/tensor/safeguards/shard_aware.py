"""Guesses, from the names in a program's code, that it was written for shards and sees to the ranks itself.

Such a program must keep working. A guess only turns an error or a conversion into a warning, so nothing is silent.
"""

from __future__ import annotations

import inspect
import re
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch.optim import Optimizer

from shardmesh.parallel.torch_private import step_pre_hooks

_LIBRARIES = ("torch", "shardmesh")
_MOST_CALLS_DEEP = 3
_COLLECTIVE = re.compile("all_reduce|all_gather|reduce_scatter|all_to_all")
_RANK = frozenset({"rank", "RANK", "get_rank", "local_rank", "get_local_rank", "global_rank"})
_FOR_DTENSORS = frozenset({"full_tensor", "to_local", "placements", "redistribute"})
Scopes = dict[CodeType, Mapping[str, Any]]


def caller_sums_gradients() -> bool:
    """Whether a function on the stack, or an optimizer that it can see, leads to a gradient and an all-reduce."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    found: Scopes = {f.f_code: {**f.f_globals, **f.f_locals} for f in frames if _is_users(f.f_globals)}
    optimizers = [x for scope in found.values() for x in scope.values() if issubclass(type(x), Optimizer)]
    return _sums_gradients(found) or any(map(optimizer_sums_gradients, optimizers))


def optimizer_sums_gradients(optimizer: Optimizer) -> bool:
    steps = [vars(kind)["step"] for kind in type(optimizer).__mro__ if "step" in vars(kind)]
    return _sums_gradients(_scopes([*steps, *step_pre_hooks(optimizer)]))


def expects_shards(hook: Any) -> bool:
    """Whether a hook communicates or asks which rank it is on, and shows no sign of knowing DTensors."""
    own = _scopes([hook])
    names = set().union(*map(_names, _with_callees(own)))
    is_by_rank = any(map(_COLLECTIVE.search, names)) or any(_names(code) & _RANK for code in own)
    return is_by_rank and names.isdisjoint(_FOR_DTENSORS)


def _sums_gradients(found: Scopes) -> bool:
    return any("grad" in names and "all_reduce" in " ".join(names) for names in map(_names, _with_callees(found)))


def _scopes(callables: Iterable[Any]) -> Scopes:
    found: Scopes = {}
    for each in callables:
        while isinstance(each, partial):
            each = each.func
        function = inspect.unwrap(each if inspect.isroutine(each) else type(each).__call__)
        if hasattr(function, "__code__") and _is_users(function.__globals__):
            found[function.__code__] = function.__globals__
    return found


def _with_callees(found: Scopes) -> Scopes:
    for _ in range(_MOST_CALLS_DEEP):
        found = _scopes(f for code, scope in found.items() for f in _functions_named(code, scope)) | found
    return found


def _is_users(scope: Mapping[str, Any]) -> bool:
    return scope.get("__name__", "").partition(".")[0] not in _LIBRARIES


def _names(code: CodeType) -> set[str]:
    """With those of its comprehensions and lambdas."""
    parts = (part for part in code.co_consts if isinstance(part, CodeType) and part.co_name.startswith("<"))
    return {*code.co_names, *code.co_varnames, *code.co_freevars}.union(*map(_names, parts))


def _functions_named(code: CodeType, scope: Mapping[str, Any]) -> Iterator[FunctionType]:
    """By themselves, or as attributes of the modules and objects that the code names."""
    names = _names(code)
    values = [scope[name] for name in names if name in scope]
    owners = [owner for x in values for owner in ((x,) if isinstance(x, ModuleType) else type(x).__mro__)]
    values += [vars(owner)[name] for owner in owners for name in names.intersection(vars(owner))]
    return (x for x in values if isinstance(x, FunctionType))
