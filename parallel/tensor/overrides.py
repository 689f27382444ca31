"""The methods that PyTorch's styles are made of, for subclasses that override them.

A style that leaves them alone takes a faster way, on plain tensors. One that overrides any runs as in PyTorch: the
input function, the module's own forward on DTensors, and the output function.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from shardmesh.dtensor import DeviceMesh, DTensor, Placement


def overrides(style: object, *names: str) -> bool:
    """Whether the style has one of these methods from elsewhere than this package."""
    methods = (getattr(style, name, None) for name in names)
    return any(m is not None and not getattr(m, "__module__", "").startswith(f"{__package__}.") for m in methods)


@dataclass(frozen=True, eq=False)
class Place:
    """As `Convert`, but made of DTensor's own methods, so that it may be built while the compiler traces."""

    mesh: DeviceMesh
    given: Placement
    wanted: Placement | None
    plain: bool

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        placed = x if isinstance(x, DTensor) else DTensor.from_local(x, self.mesh, [self.given])
        if self.wanted is not None:
            placed = placed.redistribute(self.mesh, [self.wanted])
        return placed.to_local() if self.plain and placed._is_even else placed


def forward_through(
    forward: Callable[..., Any],
    prepare_input: Callable[..., Any],
    prepare_output: Callable[..., Any],
    module: torch.nn.Module,
    mesh: DeviceMesh,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Both functions take `(module, values, mesh)`, and like hooks may return None to leave the values alone."""
    if not args and kwargs:
        args = (kwargs.pop(next(iter(kwargs))),)
    prepared = prepare_input(module, args, mesh)
    if prepared is not None:
        args = prepared if isinstance(prepared, tuple) else (prepared,)
    result = forward(*args, **kwargs)
    prepared = prepare_output(module, result, mesh)
    return result if prepared is None else prepared
