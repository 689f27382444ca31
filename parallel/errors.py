"""The error and the warnings for a plan, style or input that does not fit."""

import warnings
from typing import Any

from shardmesh.dtensor.call_site import call_site

_shown: dict[Any, Any] = {}


def warn(message: str) -> None:
    """From the user's own line, however many of torch's frames lie between."""
    warnings.warn_explicit(message, UserWarning, *call_site(), registry=_shown)


def is_count(value: Any, least: int = 1) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= least


class PlanError(ValueError, RuntimeError):
    """A plan or style that does not fit the module, the mesh or the values. Raised on every rank alike.

    Example:
        >>> model = nn.ModuleDict({"up": nn.Linear(4, 8), "down": nn.Linear(8, 4)})
        >>> try:
        ...     parallelize_module(model, mesh, {"up": ColwiseParallel(), "dwon": RowwiseParallel()})
        ... except PlanError as error:
        ...     print(error)
        plan key 'dwon' matches no submodule of ModuleDict; did you mean 'down'?
    """
