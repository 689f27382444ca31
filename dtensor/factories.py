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
    factory.__doc__ = doc
    return factory


empty = _factory(
    "empty",
    fill=None,
    value=None,
    doc="""A DTensor of the global `size`, with no values set.

    It is replicated unless `placements` are given.

    Example:
        >>> x = empty(6, 4, device_mesh=mesh, placements=[Shard(0)])
        >>> print(x.shape, x.to_local().shape)
        torch.Size([6, 4]) torch.Size([3, 4])
    """,
)

zeros = _factory(
    "zeros",
    fill="zero_",
    value=None,
    doc="""A DTensor of the global `size`, filled with 0.

    It is replicated unless `placements` are given.

    Example:
        >>> x = zeros(6, device_mesh=mesh, placements=[Shard(0)])
        >>> print(x.to_local())
        tensor([0., 0., 0.])
    """,
)

ones = _factory(
    "ones",
    fill="fill_",
    value=1,
    doc="""A DTensor of the global `size`, filled with 1.

    It is replicated unless `placements` are given.

    Example:
        >>> x = ones(6, device_mesh=mesh, placements=[Shard(0)])
        >>> print(x.to_local(), x.sum().item())
        tensor([1., 1., 1.]) 6.0
    """,
)

rand = _factory(
    "rand",
    fill="uniform_",
    value=None,
    doc="""A DTensor of the global `size`, with the values that `torch.rand` would give.

    It is replicated unless `placements` are given.

    Example:
        >>> torch.manual_seed(0)
        >>> x = rand(6, device_mesh=mesh, placements=[Shard(0)])
        >>> torch.manual_seed(0)
        >>> print(torch.equal(x.full_tensor(), torch.rand(6)))
        True
    """,
)

randn = _factory(
    "randn",
    fill="normal_",
    value=None,
    doc="""A DTensor of the global `size`, with the values that `torch.randn` would give.

    It is replicated unless `placements` are given.

    Example:
        >>> torch.manual_seed(0)
        >>> x = randn(6, device_mesh=mesh, placements=[Shard(0)])
        >>> torch.manual_seed(0)
        >>> print(torch.equal(x.full_tensor(), torch.randn(6)))
        True
    """,
)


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
    """A DTensor of the global `size`, filled with `fill_value`, whose type sets the default dtype.

    Example:
        >>> x = full((6,), 7, device_mesh=mesh, placements=[Shard(0)])
        >>> print(x.to_local(), x.dtype)
        tensor([7, 7, 7]) torch.int64
    """
    _check_strided(layout)
    dtype = dtype or torch.as_tensor(fill_value, device="cpu").dtype
    return _filled((size,), "fill_", fill_value, dtype, device_mesh, placements, requires_grad)
