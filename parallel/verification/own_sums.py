"""Whether the calling program looks as if it sums some gradients over ranks itself, after `backward()` has returned.

It is a guess from the names in the program's code. It only decides when unequal gradients raise: at once, or at the
optimizer's step if they are still unequal then.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

_LIBRARIES = ("torch", "shardmesh")
_MOST_CALLS_DEEP = 3


def caller_sums_gradients() -> bool:
    """Whether a function on the stack, or one that it names, names both a gradient and an all-reduce."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    found = {f.f_code: {**f.f_globals, **f.f_locals} for f in frames if _is_users(f.f_globals)}
    for _ in range(_MOST_CALLS_DEEP):
        named = [function for code, scope in found.items() for function in _functions_named(code, scope)]
        found = {function.__code__: function.__globals__ for function in named} | found
    return any("grad" in names and "all_reduce" in " ".join(names) for names in map(_names, found))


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
    return (x for x in values if isinstance(x, FunctionType) and _is_users(x.__globals__))
