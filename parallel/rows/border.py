"""Takes tensors between their global form and the form in which a rank computes on its own rows.

FSDP averages the ranks' gradients, so the gradient of a rank's own tensor is its share of the whole gradient, times the
number of shares. With that rule a gathered weight is right wherever it is used: on a rank's own rows, and beside a
DTensor, where every rank gets its whole gradient.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor

from shardmesh.dtensor import DTensor, Partial, Placement, Replicate, Shard
from shardmesh.dtensor.dynamo import never_compile
from shardmesh.dtensor.layout import Layout, dense_strides
from shardmesh.dtensor.movement.redistribute import arrange
from shardmesh.dtensor.placements import LayoutError
from shardmesh.dtensor.tensor import local_of, wrap
from shardmesh.parallel.analysis.rows import Rows
from shardmesh.parallel.context.masks.lazy import dense, is_lazy
from shardmesh.parallel.errors import PlanError
from shardmesh.parallel.rows.axes import Axes


@dataclass(frozen=True)
class Border:
    """For one batch of `count` rows. With a `count` of None, every rank computes the same, on whole tensors.

    On a rank's side, a tensor is plain unless one of the other axes, `cp` and `tp`, splits it or has a sum pending.
    The border along `cp` is a second one, inside that of the rows. Its "rows" are positions.
    """

    axes: Axes
    count: int | None

    @staticmethod
    @lru_cache(maxsize=256)
    def of(axes: Axes, count: int | None) -> Border:
        return Border(axes, count)

    @cached_property
    def sizes(self) -> list[int]:
        """How many rows each share has."""
        return [len(run) for run in self.axes.rows_of_all(self.count or 0)]

    @property
    def fewest_rows(self) -> int:
        return self.sizes[-1]

    @property
    def is_idle(self) -> bool:
        """Code rarely runs on no rows, so a rank that has none computes on a made-up one, and drops the result."""
        return self.count is not None and not self.sizes[self.axes.share]

    @property
    def own_rows(self) -> int:
        return self.sizes[self.axes.share] or 1

    def _along_data(self, shape: tuple[int, ...], rows: Rows | None) -> Placement:
        if rows is None or self.count is None:
            return Replicate()
        return Shard(rows.dim, block=max(shape[rows.dim] // (self.count * rows.order), 1), groups=rows.order)

    def _along_rest(self, x: Tensor) -> tuple[Placement, ...]:
        if self.axes.rest is None or not isinstance(x, DTensor):
            return ()
        return x.placements[-self.axes.rest.ndim :]

    def enter(self, x: Tensor, rows: Rows | None) -> Tensor:
        """This rank's rows of a global tensor, or all of one that has none. Forward: usually no collective."""
        if is_lazy(x) and rows is not None and rows.order == 1:
            return x.part(rows.dim, self._run_of(x.shape[rows.dim]))  # type: ignore[attr-defined]
        x = x if rows is None else dense(x)
        if rows is None and not isinstance(x, DTensor) and not (x.requires_grad and self.count is not None):
            return x
        x = self.axes.adopt(x)
        own = self._enter(x, rows, self._along_rest(x))
        holds_indices = not (x.is_floating_point() or x.is_complex() or isinstance(own, DTensor))
        if rows is None or self.count is None or self.fewest_rows or not holds_indices:
            return own
        # Zeros may be out of range as lengths or indices, so an idle rank takes the first row's.
        by_row = x.full_tensor().unflatten(rows.dim, (rows.order, self.count, -1))
        return by_row.select(rows.dim + 1, 0).reshape(own.shape) if self.is_idle else own

    def _enter(self, x: DTensor, rows: Rows | None, along_rest: tuple[Placement, ...]) -> Tensor:
        along_rest = self._within_each_share(x, rows, along_rest)
        layout = x._layout.with_placements(self.axes.placements(self._along_data(x.shape, rows), along_rest))
        if layout is not x._layout:
            x = x.redistribute(placements=layout.placements)
        return _Enter.apply(x, self, rows) if x.requires_grad and torch.is_grad_enabled() else self.own(x, rows)

    def _within_each_share(
        self, x: DTensor, rows: Rows | None, along_rest: tuple[Placement, ...]
    ) -> tuple[Placement, ...]:
        """Groups or blocks that cut the whole dim of rows may not divide a share of it. Those are gathered."""
        if rows is None or self.count is None:
            return along_rest
        plain = tuple(
            Replicate() if isinstance(p, Shard) and p.dim == rows.dim and p.unit != 1 else p for p in along_rest
        )
        if plain == along_rest:
            return along_rest
        shape = list(x.shape)
        try:
            for size in set(self.sizes):
                shape[rows.dim] = x.shape[rows.dim] // self.count * (size or 1)
                Layout.of(self.axes.rest, along_rest, shape, x.dtype)  # type: ignore[arg-type]
        except LayoutError:
            return plain
        return along_rest

    def _run_of(self, size: int) -> range:
        """This rank's part of a dim of rows. An idle rank takes the first row."""
        unit, first = size // (self.count or 1), 0 if self.is_idle else sum(self.sizes[: self.axes.share])
        return range(first * unit, (first + self.own_rows) * unit)

    def leave(self, x: Tensor, rows: Rows | None, dim_order: list[int] | None = None) -> Tensor:
        """The global tensor of which `x` is this rank's rows. `dim_order` is how its dims lie in memory."""
        x = x if rows is None else dense(x)
        if isinstance(x, DTensor) and self.axes.context is not None:
            x = self.axes.context.adopt(x)
        if isinstance(x, DTensor) and x.device_mesh == self.axes.rest:
            x = self._in_one_layout(x, rows)
        if rows is None and not isinstance(x, DTensor) and not (x.requires_grad and self.count is not None):
            return x
        if x.requires_grad and torch.is_grad_enabled():
            return _Leave.apply(x, self, rows, dim_order, Replicate())
        return self.whole(x, rows, dim_order, Replicate())

    def _in_one_layout(self, x: DTensor, rows: Rows | None) -> DTensor:
        """No layout splits each row of a flat list of tokens if the shares differ, so those are gathered.

        Along `cp`, so are the rows themselves: whether it splits those depends on how many a share has.
        """
        if rows is None or self.sizes[0] == self.fewest_rows:
            return x
        is_flat = x.shape[rows.dim] > self.own_rows * rows.order
        along_cp = 0 if self.axes.context is not None else None
        placements = tuple(
            Replicate() if p.is_shard(rows.dim) and (is_flat or axis == along_cp) else p
            for axis, p in enumerate(x.placements)
        )
        return x if placements == x.placements else x.redistribute(placements=placements)

    def own(self, x: DTensor, rows: Rows | None) -> Tensor:
        """`enter` with no autograd, for a tensor that is in place."""
        local, shape, along_rest = x._current().detach(), list(x.shape), self._along_rest(x)
        if rows is not None and self.count is not None:
            shape[rows.dim] = shape[rows.dim] // self.count * self.own_rows
        is_made_up = rows is not None and self.is_idle
        if all(placement.is_replicate() for placement in along_rest):
            return local.new_zeros(shape) if is_made_up else local
        layout = Layout.of(self.axes.rest, along_rest, shape, x.dtype)  # type: ignore[arg-type]
        return wrap(local.new_zeros(layout.local_shape) if is_made_up else local.contiguous(), layout)

    def whole(self, x: Tensor, rows: Rows | None, dim_order: list[int] | None, shared: Placement) -> DTensor:
        """`leave` with no autograd. `shared` says what the ranks' tensors are to the whole, if they have no rows."""
        if isinstance(x, DTensor) and x.device_mesh != self.axes.rest:
            raise PlanError(f"a module that ran on each rank's own rows gave a DTensor on {x.device_mesh}")
        local, shape = (x._current() if isinstance(x, DTensor) else x).detach(), list(x.shape)
        if rows is not None and self.count is not None:
            shape[rows.dim] = shape[rows.dim] // self.own_rows * self.count
            shared = self._along_data(tuple(shape), rows)
            local = local.narrow(rows.dim, 0, 0) if self.is_idle else local
        stride = dense_strides(shape, dim_order or range(len(shape)))
        layout = Layout.of(self.axes.joint, self.axes.placements(shared, self._along_rest(x)), shape, x.dtype, stride)
        if layout.local_shape != local.shape:
            raise PlanError(f"a module gave a tensor of shape {tuple(x.shape)} for {self.own_rows} rows, unlike before")
        return wrap(arrange(local, layout), layout)


class _Enter(torch.autograd.Function):
    """Forward and backward: no collective."""

    @staticmethod
    def forward(ctx: Any, x: DTensor, border: Border, rows: Rows | None) -> Tensor:
        ctx.border, ctx.rows = border, rows
        return border.own(x, rows)

    @staticmethod
    @never_compile
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        border, rows = ctx.border, ctx.rows
        if border.count is None:
            shared: Placement = Replicate()
        elif rows is None:
            shared, grad = Partial("avg"), _zeros_like(grad) if border.is_idle else grad
        else:
            shared, grad = Replicate(), grad / border.axes.shares
        return _Leave.apply(grad, border, rows, None, shared), None, None


class _Leave(torch.autograd.Function):
    """Forward: no collective. Backward: whatever brings the gradient to the rows of the value."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, border: Border, rows: Rows | None, dim_order: list[int] | None, shared: Placement
    ) -> DTensor:
        ctx.border, ctx.rows, ctx.along_rest = border, rows, border._along_rest(x)
        return border.whole(x, rows, dim_order, shared)

    @staticmethod
    @never_compile
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        border, rows, grad = ctx.border, ctx.rows, ctx.border.axes.adopt(grad)
        # A DTensor takes its gradient in any layout, and a plain tensor needs it whole.
        own = border._enter(grad, rows, ctx.along_rest and border._along_rest(grad))
        if ctx.along_rest and not isinstance(own, DTensor):
            own = DTensor.from_local(own, border.axes.rest)
        if border.count is not None and rows is not None:
            own = own * border.axes.shares
        elif border.count is not None and not border.fewest_rows:  # Idle ranks add nothing to the mean.
            own = own * (0 if border.axes.share else border.axes.shares)
        return own, None, None, None, None


def _zeros_like(x: Tensor) -> Tensor:
    return wrap(torch.zeros_like(local_of(x)), x._layout) if isinstance(x, DTensor) else torch.zeros_like(x)


class WithoutGradient(torch.autograd.Function):
    """For an idle rank's weights: its row of zeros may give NaN. Its graph stays like the other ranks'."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        return weight.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:  # type: ignore[override]
        return None
