"""Where each element of a sharded tensor lives. Pure arithmetic: nothing here communicates."""

from __future__ import annotations

import math
import operator
import threading
import weakref
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any

import torch

from shardmesh.dtensor.mesh import DeviceMesh
from shardmesh.dtensor.placements import LayoutError, Owner, Partial, Placement, Replicate, Shard
from shardmesh.dtensor.torch_private import anchor_sizes, same_among, size_hint

# The splits of one dim, outermost first, each with its mesh axis.
Cuts = tuple[tuple[int, Shard], ...]

_interned: weakref.WeakValueDictionary[tuple[Any, ...], Layout] = weakref.WeakValueDictionary()
_interning = threading.RLock()


class Layout:
    """A global tensor's shape, strides and dtype, and its placements on a mesh.

    Equal layouts are one object, so they compare and hash by identity, which keeps the plan cache's keys cheap.
    """

    def __init__(
        self,
        mesh: DeviceMesh,
        placements: tuple[Placement, ...],
        shape: torch.Size,
        dtype: torch.dtype,
        stride: tuple[int, ...],
    ) -> None:
        self.mesh, self.placements, self.shape, self.dtype, self.stride = mesh, placements, shape, dtype, stride
        self.cuts = cuts_by_dim(placements, len(shape))
        # An axis of one rank neither splits nor postpones anything.
        real = [placement for placement, size in zip(placements, mesh.shape, strict=True) if size > 1]
        self.owner = next((placement for placement in real if isinstance(placement, Owner)), None)
        self.owner_axis = -1 if self.owner is None else placements.index(self.owner)
        self.is_split = self.owner is not None or any(placement.is_shard() for placement in real)
        self.is_pending = any(placement.is_partial() for placement in real)
        self.is_whole = not (self.is_split or self.is_pending)

    @staticmethod
    def of(
        mesh: DeviceMesh,
        placements: Sequence[Placement],
        shape: Sequence[int],
        dtype: torch.dtype,
        stride: Sequence[int] | None = None,
    ) -> Layout:
        """The layout with these fields, after checking them and putting the placements in their plainest form."""
        shape = torch.Size(shape)
        stride = contiguous_strides(shape) if stride is None else tuple(stride)
        try:
            return _interned[mesh, tuple(placements), shape, dtype, stride]
        except (KeyError, TypeError):
            anchor_sizes(shape)
            placements = _plainest(mesh, checked_placements(mesh, placements, len(shape)), shape)
        if len(stride) != len(shape):
            raise LayoutError(f"the strides {stride} do not fit the shape {tuple(shape)}")
        fields = (mesh, placements, shape, dtype, stride)
        try:
            with _interning:
                return _interned.get(fields) or _interned.setdefault(fields, Layout(*fields))
        except TypeError:
            return SymbolicLayout(mesh, placements, shape, dtype, _traceable(shape, stride))

    @staticmethod
    def whole(mesh: DeviceMesh, like: torch.Tensor) -> Layout:
        """The layout of a tensor like this one that every rank of the mesh holds whole."""
        return Layout.of(mesh, (Replicate(),) * mesh.ndim, like.shape, like.dtype, like.stride())

    def with_placements(self, placements: Sequence[Placement]) -> Layout:
        return Layout.of(self.mesh, placements, self.shape, self.dtype, self.stride)

    def with_dtype(self, dtype: torch.dtype) -> Layout:
        return Layout.of(self.mesh, self.placements, self.shape, dtype, self.stride)

    def replicated(self) -> Layout:
        return self.with_placements((Replicate(),) * self.mesh.ndim)

    def settled(self) -> Layout:
        """This layout with every pending reduction made."""
        if not any(placement.is_partial() for placement in self.placements):
            return self
        return self.with_placements([Replicate() if p.is_partial() else p for p in self.placements])

    def unowned(self) -> Layout:
        """This layout with replicas along the axis of its owners."""
        if self.owner is None:
            return self
        return self.with_placements([Replicate() if p is self.owner else p for p in self.placements])

    def within(self, axis: int) -> Layout:
        """As the ranks at one place along `axis` hold the tensor. It must not be split or pending along it."""
        placements = [Replicate() if at == axis else p for at, p in enumerate(self.placements)]
        return Layout.of(_narrowed(self.mesh, axis), placements, self.shape, self.dtype, self.stride)

    def is_held_at(self, coordinate: Sequence[int]) -> bool:
        return self.owner is None or coordinate[self.owner_axis] in self.owner.ranks

    @cached_property
    def is_held(self) -> bool:
        """Whether this rank is among the owners, if there are any."""
        return self.owner is None or self.is_held_at(self.mesh._here())

    def contiguous(self) -> Layout:
        return Layout.of(self.mesh, self.placements, self.shape, self.dtype)

    @cached_property
    def is_dense(self) -> bool:
        """Whether the global tensor's elements fill their memory, with no gap and no overlap."""
        dense = dense_strides(self.shape, memory_order(self.shape, self.stride))
        return all(size == 1 or a == b for size, a, b in zip(self.shape, self.stride, dense, strict=True))

    def parts(self, dim: int) -> int:
        """How many pieces `dim` is split into."""
        return math.prod(self.mesh.shape[axis] for axis, _ in self.cuts[dim])

    @property
    def is_even(self) -> bool:
        """Whether all ranks' parts have one shape."""
        first, last = [0] * self.mesh.ndim, [n - 1 for n in self.mesh.shape]
        return self.owner is None and self.local_shape_at(first) == self.local_shape_at(last)

    def local_shape_at(self, coordinate: Sequence[int]) -> torch.Size:
        sizes = list(self.shape) if self.is_held_at(coordinate) else [0] * len(self.shape)
        for dim, cuts in enumerate(self.cuts):
            for axis, shard in cuts:
                sizes[dim] = shard.local_size(sizes[dim], self.mesh.shape[axis], coordinate[axis])
        return torch.Size(sizes)

    @cached_property
    def local_shape(self) -> torch.Size:
        return self.local_shape_at(self.mesh._here())

    def ranges(self, coordinate: Sequence[int] | None = None) -> tuple[tuple[range, ...], ...]:
        """For each dim, the runs of global indices that a rank holds, in local order. An empty dim has none."""
        coordinate = self.mesh._here() if coordinate is None else coordinate
        dims = zip(self.shape if self.is_held_at(coordinate) else [0] * len(self.shape), self.cuts, strict=True)
        return tuple(held_ranges(size, cuts, self.mesh.shape, coordinate) for size, cuts in dims)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (self.mesh, self.placements, self.shape, self.dtype, self.stride)

    def __repr__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{dtype}{list(self.shape)}|{''.join(map(str, self.placements))}"


@lru_cache(maxsize=64)
def _narrowed(mesh: DeviceMesh, axis: int) -> DeviceMesh:
    return mesh._derive([(0,) if at == axis else steps for at, steps in enumerate(mesh._axes)], mesh.mesh_dim_names)


def _rebuild(*fields: Any) -> Layout:
    return Layout.of(*fields)


class SymbolicLayout(Layout):
    """A layout with sizes that the compiler keeps symbolic. They belong to one trace, so nothing may cache it."""

    __hash__ = None  # type: ignore[assignment]

    @property
    def local_shape(self) -> torch.Size:  # type: ignore[override]
        return self.local_shape_at(self.mesh._here())


def _traceable(shape: Sequence[int], stride: Sequence[int]) -> tuple[int, ...]:
    """The same strides, as products that the tracer saw made. It cannot rebuild a meta kernel's `length**2`."""
    order = memory_order([*map(size_hint, shape)], [*map(size_hint, stride)])
    products = list(accumulate((shape[dim] for dim in reversed(order)), operator.mul))
    return tuple([same_among(step, products) for step in stride])


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return dense_strides(shape, range(len(shape)))


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """Strides without gaps, for dims that lie in memory in `order`, outermost first."""
    strides, step = [1] * len(shape), 1
    for dim in reversed(order):
        strides[dim] = step
        step = step * (shape[dim] if shape[dim] > 0 else 1)
    return tuple(strides)


def memory_order(shape: Sequence[int], stride: Sequence[int]) -> list[int]:
    """The dims from outermost to innermost. Those whose stride says nothing keep their place."""
    telling = [dim for dim in range(len(shape)) if shape[dim] != 1 and stride[dim] != 0]
    by_stride = iter(sorted(telling, key=lambda dim: -stride[dim]))
    return [next(by_stride) if dim in telling else dim for dim in range(len(shape))]


def cuts_by_dim(placements: Sequence[Placement], ndim: int) -> tuple[Cuts, ...]:
    shards = [(axis, shard) for axis, shard in enumerate(placements) if isinstance(shard, Shard)]
    shards.sort(key=lambda cut: cut[1].order)
    return tuple(tuple(cut for cut in shards if cut[1].dim == dim) for dim in range(ndim))


def held_ranges(size: int, cuts: Cuts, mesh_shape: Sequence[int], coordinate: Sequence[int]) -> tuple[range, ...]:
    """The runs of a dim of `size` that are left to the rank at `coordinate` after `cuts`."""
    held = [range(size)] if size else []
    for axis, shard in cuts:
        wanted = shard.ranges(sum(map(len, held)), mesh_shape[axis], coordinate[axis])
        kept, start, next_wanted = [], 0, 0
        for run in held:
            while next_wanted < len(wanted) and wanted[next_wanted].start < start + len(run):
                part = wanted[next_wanted]
                kept.append(run[max(part.start - start, 0) : part.stop - start])
                if part.stop > start + len(run):
                    break
                next_wanted += 1
            start += len(run)
        held = kept
    return tuple(held)


def piece_sizes(sizes: Sequence[int], shard: Shard, parts: int) -> list[int]:
    """The different sizes that pieces of `sizes` leave when `shard` splits them, the largest first."""
    found: list[int] = []
    for size in sizes:
        units = size // shard.unit
        # Full shares come first, then at most one short share, then empty ones.
        short = [] if units % parts == 0 else [min(units // -(-units // parts), parts - 1), parts - 1]
        for index in (0, *short):
            piece = shard.local_size(size, parts, index)
            if piece not in found:
                found.append(piece)
    return found


def checked_placements(mesh: DeviceMesh, placements: Sequence[Placement] | None, ndim: int) -> tuple[Placement, ...]:
    """One placement for each axis, replicated by default, with negative dims resolved."""
    if placements is None:
        return (Replicate(),) * mesh.ndim
    if isinstance(placements, Placement) or len(placements) != mesh.ndim:
        raise LayoutError(f"{mesh} needs a list of {mesh.ndim} placements, one for each axis; got {placements!r}")
    checked: list[Placement] = []
    for placement, size in zip(placements, mesh.shape, strict=True):
        if not isinstance(placement, Shard | Replicate | Partial | Owner):
            kinds = "Shard, Replicate, Partial or Owner"
            raise TypeError(f"a placement is a {kinds} of shardmesh.dtensor; got {placement!r}")
        if isinstance(placement, Owner):
            if placement.ranks[-1] >= size or any(isinstance(other, Owner) for other in checked):
                raise LayoutError(f"{tuple(placements)} on {mesh}: one axis may have an Owner, of places along it")
            placement = placement if size > 1 else Replicate()
        if isinstance(placement, Shard) and not 0 <= placement.dim < ndim:
            if not -ndim <= placement.dim < 0:
                advice = f"use a dim from {-ndim} to {ndim - 1}" if ndim else "use Replicate()"
                raise LayoutError(f"{placement!r} is out of range for a tensor of {ndim} dims; {advice}")
            placement = replace(placement, dim=placement.dim + ndim)
        checked.append(placement)
    pending = {p.reduce_op.replace("avg", "sum") for p in checked if isinstance(p, Partial)}
    if len(pending) > 1:
        raise LayoutError(f"the value of {tuple(checked)} depends on which axis is reduced first; use one reduction")
    return tuple(checked)


def _plainest(mesh: DeviceMesh, placements: tuple[Placement, ...], shape: torch.Size) -> tuple[Placement, ...]:
    plainest = list(placements)
    for dim, cuts in enumerate(cuts_by_dim(placements, len(shape))):
        sizes, order, previous = [shape[dim]], 0, -1
        for axis, shard in cuts:
            if shard.unit != 1:
                if any(size % shard.unit != 0 for size in sizes):
                    raise LayoutError(
                        f"{shard!r} needs a multiple of {shard.unit}, but splits a size of "
                        f"{' or '.join(map(str, sizes))} in dim {dim} of {tuple(shape)}"
                    )
                shard = shard.simplest(sizes, mesh.shape[axis])
            order, previous = order + (axis < previous), axis
            plainest[axis] = shard if shard.order == order else replace(shard, order=order)
            if axis != cuts[-1][0]:
                sizes = piece_sizes(sizes, shard, mesh.shape[axis])
    return tuple(plainest)
