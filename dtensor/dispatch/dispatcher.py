"""Where every op on a DTensor arrives: finds the call's plan in the cache, or makes it, and runs it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardmesh.dtensor import debug_hooks
from shardmesh.dtensor.dispatch.call import Call
from shardmesh.dtensor.dispatch.planning import make_plan
from shardmesh.dtensor.dynamo import never_compile
from shardmesh.dtensor.movement.aliasing import write_counter_of
from shardmesh.dtensor.propagation.registry import plans
from shardmesh.dtensor.propagation.schema import Form, Schema, leaves, schema_of
from shardmesh.dtensor.tensor import DTensor, wrap_view
from shardmesh.dtensor.torch_private import Op

MOST_PLANS = 8192

# By the op's id, which hashes faster than the op does. Each schema keeps its op alive.
_schemas: dict[int, Schema] = {}
_DETACH = torch.ops.aten.detach.default
_NUMBERS = frozenset({int, float, bool, complex})


@never_compile
def dispatch(cls: type, op: Op, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None) -> Any:
    if op is _DETACH and (detached := _detached(args[0])) is not None:
        return detached
    schema = _schemas.get(id(op)) or _schemas.setdefault(id(op), schema_of(op))
    given = (*args, *kwargs.values()) if kwargs else args
    key: list[Any] = [schema, *kwargs] if kwargs else [schema]
    local = []
    for value in given:
        if type(value) is DTensor and value._mirror is None:
            key.append(value._layout)
            local.append(value._local_tensor)
        else:
            local.append(_describe(value, key, schema.ignores_numbers))
    try:
        plan = plans[tuple(key)]
    except (KeyError, TypeError):  # The compiler's symbolic sizes have no hash.
        plan = None
    if plan is None:
        call = Call(Form(schema, len(args), list(kwargs or ())), given)
        plan = make_plan(call)
        if not call.is_invalid:  # With other numbers, the same key may be a good call.
            _remember(key, plan)
    if debug_hooks.tracers:
        with debug_hooks.report("op", next(x for x in leaves(local) if isinstance(x, Tensor)), op, given):
            return plan(given, local)
    return plan(given, local)


def _detached(x: DTensor) -> DTensor | None:
    """Autograd detaches each gradient that it stores, so the ordinary case goes without a plan."""
    local = x._local_tensor
    if type(local) is not Tensor or x._mirror is not None or debug_hooks.tracers or torch.is_inference_mode_enabled():
        return None
    view = wrap_view(local.detach(), x._layout)
    view._write_counter = write_counter_of(x)
    return view


def _describe(value: Any, key: list[Any], ignores_numbers: bool) -> Any:
    """Add to `key` all that a plan may depend on in `value`, and return the value that the local op gets."""
    kind = type(value)
    if kind in _NUMBERS:
        key.append(kind if ignores_numbers else (kind, value))
    elif kind is list or isinstance(value, list | tuple):
        key.append(len(value))
        # The long lists of an optimizer's ops.
        layouts = [item._layout for item in value if type(item) is DTensor and item._mirror is None]
        if len(layouts) == len(value):
            key += layouts
            return [item._local_tensor for item in value]
        dtypes = [item.dtype for item in value if type(item) is Tensor and not item.ndim]
        if len(dtypes) == len(value):
            key += dtypes
            return list(value)
        return [_describe(item, key, ignores_numbers) for item in value]
    elif isinstance(value, DTensor):
        key.append(value._layout)
        return value._current()
    elif isinstance(value, Tensor):
        key.append((value.shape, value.stride(), value.dtype))
    else:
        key.append(kind if kind is torch.Generator else value)
    return value


def _remember(key: list[Any], plan: Any) -> None:
    try:
        plans[tuple(key)] = plan
    except TypeError:
        return
    if len(plans) > MOST_PLANS:
        for oldest in list(plans)[: MOST_PLANS // 4]:
            plans.pop(oldest, None)


DTensor.__torch_dispatch__ = classmethod(dispatch)  # type: ignore[assignment]
