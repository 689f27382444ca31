"""What a sharded parameter takes over from the parameter that it replaces: attributes and gradient hooks."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from shardmesh.dtensor.tensor import DTensor

_HOOK_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")


def attributes_of(parameter: Tensor) -> dict[str, Any]:
    """Those that the user or a library has set."""
    found = parameter._extras() if isinstance(parameter, DTensor) else dict(vars(parameter))
    found.pop("_is_param", None)
    return found


def inherit(replacement: Tensor, parameter: Tensor) -> None:
    """The two then share their tables of hooks, so a handle from before still removes its hook."""
    _restore(replacement, attributes_of(parameter), hooks_of(parameter))


def hooks_of(parameter: Tensor) -> dict[str, Any]:
    return {name: table for name in _HOOK_TABLES if (table := getattr(parameter, name)) is not None}


def _restore(parameter: Tensor, attributes: dict[str, Any], hooks: dict[str, Any]) -> None:
    vars(parameter).update({name: value for name, value in attributes.items() if not hasattr(parameter, name)})
    for name, table in hooks.items():
        setattr(parameter, name, table)  # This binds the table to the tensor's present contents.


def keep_through_conversions(module: nn.Module, then: Callable[[nn.Module], None] | None = None) -> None:
    """Make `to`, `to_empty` and the like keep the attributes and hooks of the module's own parameters.

    Torch converts a DTensor by swapping its contents with another's, which loses both. `then(module)` is called after
    each conversion.
    """
    followers = vars(module).setdefault("_after_conversion", [])
    if then is not None and then not in followers:
        followers.append(then)
    vars(module)["_apply"] = partial(_convert, module)


def _convert(module: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
    before = {name: (attributes_of(p), hooks_of(p)) for name, p in module._parameters.items() if p is not None}
    type(module)._apply(module, *args, **kwargs)
    for name, kept in before.items():
        _restore(getattr(module, name), *kept)  # In a forward it may be no `Parameter`.
    for callback in vars(module)["_after_conversion"]:
        callback(module)
    return module
