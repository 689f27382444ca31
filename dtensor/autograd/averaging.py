"""A sharded weight as a plain tensor in each rank's own loss: gathered forward, and averaged backward.

Along a data-parallel axis the job's loss is the mean of the ranks' losses. So the gradient of a tensor that each rank
holds for itself is that rank's own, and the gradient of a DTensor is the mean of those.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardmesh.dtensor.dynamo import never_compile
from shardmesh.dtensor.layout import Layout
from shardmesh.dtensor.mesh import DeviceMesh
from shardmesh.dtensor.movement.redistribute import arrange, move
from shardmesh.dtensor.placements import Partial, Replicate
from shardmesh.dtensor.tensor import DTensor, wrap


@dataclass(frozen=True)
class DataParallel:
    """The mark of a DTensor whose leading axes are data-parallel: a sharded weight, or what was computed from one.

    Attributes:
        mesh: Those axes.
        inner: The remaining axes, if there are any.
        dtype: The dtype that the weight's module computes in, if it is not the weight's own.
        scale: What the mean of the ranks' gradients is multiplied by.
    """

    mesh: DeviceMesh
    inner: DeviceMesh | None = None
    dtype: torch.dtype | None = None
    scale: float = 1.0

    def gathered(self, layout: Layout) -> Layout:
        """`layout` made whole along the data-parallel axes, with nothing pending along the others."""
        whole = (Replicate(),) * self.mesh.ndim
        return layout.with_placements(whole + layout.placements[self.mesh.ndim :]).settled()

    def has_replicas(self, layout: Layout) -> bool:
        return any(placement.is_replicate() for placement in layout.placements[: self.mesh.ndim])

    def of_own_gradients(self, layout: Layout) -> Layout:
        """What the ranks' own gradients of their parts of `layout` are to the whole gradient."""
        placements = enumerate(layout.settled().placements)
        axes = self.mesh.ndim
        return layout.with_placements([Partial("avg") if i < axes and p.is_replicate() else p for i, p in placements])


class GatherWeight(torch.autograd.Function):
    """This rank's part of `x` under `layout`. Forward: usually an all-gather. Backward: `AverageGradient`."""

    @staticmethod
    def forward(ctx: Any, x: DTensor, layout: Layout, mark: DataParallel, shares_memory: bool) -> Tensor:
        ctx.way_back = layout, x._layout.settled(), x.device, mark
        local = x._current()
        if shares_memory:
            return local.view_as(local)
        moved = move(local.to(mark.mesh.device), x._layout, x._layout.with_placements(layout.placements))
        return local.clone() if moved is local else moved.detach()

    @staticmethod
    @never_compile
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:  # type: ignore[override]
        if isinstance(grad, DTensor):
            grad = grad.full_tensor()
        return AverageGradient.apply(grad, *ctx.way_back), None, None, None


class AverageGradient(torch.autograd.Function):
    """The mean of the ranks' gradients, under `target`. Forward: usually a reduce-scatter. Backward: `GatherWeight`."""

    @staticmethod
    def forward(
        ctx: Any, own: Tensor, layout: Layout, target: Layout, device: torch.device, mark: DataParallel
    ) -> DTensor:
        ctx.layout, ctx.mark = layout, mark
        source = mark.of_own_gradients(target.with_placements(layout.placements))
        terms = arrange(own.to(mark.mesh.device, target.dtype), source, copy=True)
        local = move(terms if mark.scale == 1 else terms.mul_(mark.scale), source, target)
        return wrap(local.to(device).detach(), target)

    @staticmethod
    @never_compile
    def backward(ctx: Any, grad: DTensor) -> tuple[Tensor, None, None, None, None]:  # type: ignore[override]
        if not isinstance(grad, DTensor):
            grad = DTensor.from_local(grad, ctx.layout.mesh)
        return GatherWeight.apply(grad, ctx.layout, ctx.mark, False), None, None, None, None
