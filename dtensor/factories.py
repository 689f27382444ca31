"""Makes sharded tensors without making the whole tensor first."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardmesh.dtensor import dynamo
from shardmesh.dtensor.layout import Layout, checked_placements
from shardmesh.dtensor.mesh import DeviceMesh, resolve_mesh
from shardmesh.dtensor.placements import LayoutError, Placement
from shardmesh.dtensor.tensor import DTensor, moved, wrap

Placements = Sequence[Placement] | None


@dynamo.allow_in_graph
@dynamo.never_compile
def _filled(
    size: Sequence[Any],
    fill: str | None,
    value: Any,
    dtype: torch.dtype | None,
    mesh: DeviceMesh | None,
    placements: Placements,
    requires_grad: bool,
) -> DTensor:
    shape = size[0] if len(size) == 1 and isinstance(size[0], Sequence) else size
    if any(n < 0 for n in shape):
        raise LayoutError(f"a tensor cannot have a negative size; got {tuple(shape)}")
    mesh = resolve_mesh(mesh)
    layout = Layout.of(
        mesh, checked_placements(mesh, placements, len(shape)), shape, dtype or torch.get_default_dtype()
    )
    device = "meta" if torch.get_default_device().type == "meta" else mesh.device
    tensor = wrap(torch.empty(layout.local_shape, dtype=layout.dtype, device=device), layout.settled())
    if fill is not None:
        getattr(tensor, fill)(*(() if value is None else (value,)))
    return moved(tensor, layout).requires_grad_(requires_grad)  # type: ignore[return-value]


def _check_strided(layout: torch.layout) -> None:
    if layout != torch.strided:
        raise LayoutError(f"layout={layout} is not supported: a DTensor is always torch.strided")


def _factory(name: str, fill: str | None, value: Any, doc: str) -> Callable[..., DTensor]:
    def factory(
        *size: Any,
        dtype: torch.dtype | None = None,
        layout: torch.layout = torch.strided,
        requires_grad: bool = False,
        device_mesh: DeviceMesh | None = None,
        placements: Placements = None,
    ) -> DTensor:
        _check_strided(layout)
        return _filled(size, fill, value, dtype, device_mesh, placements, requires_grad)

    factory.__name__ = factory.__qualname__ = name
    factory.__doc__ = f"A DTensor of the global `size`, {doc}. It is replicated unless `placements` are given."
    return factory


empty = _factory("empty", None, None, "with no values set")
zeros = _factory("zeros", "zero_", None, "filled with 0")
ones = _factory("ones", "fill_", 1, "filled with 1")
rand = _factory("rand", "uniform_", None, "with the values that `torch.rand` would give")
randn = _factory("randn", "normal_", None, "with the values that `torch.randn` would give")


def full(
    size: Sequence[int],
    fill_value: bool | int | float | complex | Tensor,
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout = torch.strided,
    requires_grad: bool = False,
    device_mesh: DeviceMesh | None = None,
    placements: Placements = None,
) -> DTensor:
    """A DTensor of the global `size`, filled with `fill_value`, whose type sets the default dtype."""
    _check_strided(layout)
    dtype = dtype or torch.as_tensor(fill_value, device="cpu").dtype
    return _filled((size,), "fill_", fill_value, dtype, device_mesh, placements, requires_grad)
