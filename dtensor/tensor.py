"""`DTensor`: a tensor whose values are spread over a mesh."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from shardmesh.dtensor.layout import Layout
from shardmesh.dtensor.layout import _rebuild as rebuild_layout
from shardmesh.dtensor.mesh import DeviceMesh
from shardmesh.dtensor.mesh import _rebuild as rebuild_mesh
from shardmesh.dtensor.movement.aliasing import Mirror, WriteCounter, sever, write_counter_of
from shardmesh.dtensor.movement.redistribute import arrange, move
from shardmesh.dtensor.pickling import ForeignPart, is_same_part
from shardmesh.dtensor.placements import Owner, Partial, Placement, Replicate, Shard
from shardmesh.dtensor.torch_private import (
    add_mark_key,
    allow_foreach,
    copy_metadata,
    is_fake,
    make_wrapper,
    mend_compiled_strides,
    no_torch_function,
    set_conj,
    set_neg,
)

if TYPE_CHECKING:
    from shardmesh.dtensor.autograd import boundary
    from shardmesh.dtensor.autograd.averaging import DataParallel

# The attributes that a DTensor keeps for itself.
FIELDS = frozenset(
    {"_local_tensor", "_layout", "_write_counter", "_mirror", "_data_parallel", "_is_unpickled", "_counting_alias"}
)


class DTensor(Tensor):
    """A global tensor, of which each rank of a mesh holds a part.

    Every op on it gives the values and gradients that the op gives on the whole tensor. Ops may communicate, so all
    the mesh's ranks must make the same calls in the same order. Make one with `distribute_tensor`,
    `DTensor.from_local` or a factory such as `zeros`.

    Example:
        >>> x = DTensor.from_local(torch.tensor([[1, 2]]) + 2 * rank, mesh, [Shard(0)])  # A row from each rank.
        >>> print(x.full_tensor().tolist())
        [[1, 2], [3, 4]]
        >>> print(x.sum().item())  # Ops are on the whole tensor.
        10
        >>> columns = x.redistribute(mesh, [Shard(1)])
        >>> print(columns.to_local().tolist())
        [[1], [3]]
    """

    _local_tensor: Tensor
    _layout: Layout
    _write_counter: WriteCounter | None = None
    _mirror: Mirror | None = None
    _data_parallel: DataParallel | None = None
    _is_unpickled = False
    # A local tensor, and an alias of it that shares this tensor's version counter.
    _counting_alias: tuple[Tensor, Tensor] | None = None

    __torch_function__ = no_torch_function  # type: ignore[assignment]
    # What builds on this class adds to it: `dispatch` its `__torch_dispatch__`, and `boundary` these methods.
    if TYPE_CHECKING:
        from_local = staticmethod(boundary.from_local)
        to_local = boundary.to_local
        redistribute = boundary.redistribute
        full_tensor = boundary.full_tensor

    def __new__(cls, *args: Any, **kwargs: Any) -> DTensor:
        raise TypeError("make a DTensor with distribute_tensor, DTensor.from_local or a factory such as zeros")

    @property
    def device_mesh(self) -> DeviceMesh:
        """The mesh whose ranks hold the tensor."""
        return self._layout.mesh

    @property
    def placements(self) -> tuple[Placement, ...]:
        """How each axis of the mesh holds the tensor."""
        return self._layout.placements

    @property
    def _is_even(self) -> bool:
        return self._layout.is_even

    def tolist(self) -> Any:
        return self.full_tensor().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.full_tensor().numpy(force=force)

    # torch would look for the device in the dispatch keys, and a mark's key hides it.
    def new(self, *args: Any, **kwargs: Any) -> Tensor:  # type: ignore[override]
        return self._local_tensor.new(*args, **kwargs)

    def new_tensor(self, *args: Any, **kwargs: Any) -> Tensor:
        return self._local_tensor.new_tensor(*args, **kwargs)

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, value: Tensor) -> None:
        """A whole tensor is cut to this rank's part. A weight under `fully_shard` keeps its placements."""
        value, layout = value.detach(), self._layout.with_dtype(value.dtype)
        if not isinstance(value, DTensor):
            if value.shape != self.shape:
                shapes = f"{tuple(self.shape)} cannot be set to a plain tensor of shape {tuple(value.shape)}"
                raise TypeError(f"the data of a DTensor of shape {shapes}; give it a DTensor")
            local = value.new_empty(layout.local_shape, device=self.device)
            value = wrap(arrange(local, layout), layout).copy_(value)
        elif self._data_parallel is not None and (value.device_mesh, value.shape) == (layout.mesh, layout.shape):
            value = moved(value, layout)
        if self._data_parallel is not None:
            # A graph from before would gather the new values where one device has kept the old: autograd refuses it.
            torch.autograd.graph.increment_version(self)
        self._become(value)  # type: ignore[arg-type]

    def _become(self, other: DTensor) -> None:
        """Take over another's values and layout, keeping this object and its place in the autograd graph."""
        copy_metadata(self, other)
        self._local_tensor, self._layout = other._local_tensor, other._layout
        self._write_counter, self._mirror = other._write_counter, other._mirror
        self._mark(self._data_parallel or other._data_parallel)

    def _mark(self, mark: DataParallel | None) -> DTensor:
        """See `data_parallel.py`."""
        if mark is not None:
            add_mark_key(self)
            self._data_parallel = mark
        return self

    def _current(self) -> Tensor:
        """The local tensor, after any writes to the base of a view that needed communication have reached it."""
        if self._mirror is not None:
            write_counter_of(self).notice(self)
            self._mirror.refresh()
        return self._local_tensor

    def _extras(self) -> dict[str, Any]:
        """The attributes that others have set, such as the mark of a parameter."""
        return {k: v for k, v in vars(self).items() if k not in FIELDS}

    def __deepcopy__(self, memo: dict[int, Any]) -> DTensor:
        if not self.is_leaf:
            raise RuntimeError("Only Tensors created explicitly by the user (graph leaves) support deepcopy")
        twin = memo[id(self)] = _rebuild(copy.deepcopy(self._current(), memo), self._layout, self.requires_grad)
        vars(twin).update(copy.deepcopy(self._extras(), memo))
        twin.grad = copy.deepcopy(self.grad, memo)
        return twin._mark(self._data_parallel)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Pickles this rank's part, and whose it is."""
        mesh = self._layout.mesh
        owner = mesh.get_rank(), mesh.get_coordinate()
        return _unpickle, (self._current(), self._layout, self.requires_grad, self._extras(), *owner)

    def __copy__(self) -> DTensor:
        return _rebuild(self._current(), self._layout, self.requires_grad, self._extras())._mark(self._data_parallel)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        if not (self._mirror is None or is_fake(self._local_tensor)):
            self._current()
        if type(layout := self._layout) is not Layout:
            mend_compiled_strides()
        return ["_local_tensor"], (layout.mesh, layout.placements, self._mirror is not None, self._data_parallel)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], context: Any, size: Sequence[int], stride: Sequence[int]
    ) -> DTensor:
        local, (mesh, placements, is_mirrored, mark) = inner["_local_tensor"], context
        tensor = wrap(local, Layout.of(mesh, placements, size, local.dtype, stride))
        if is_mirrored:
            sever(tensor)
        return tensor if mark is None else tensor._mark(mark)

    def __coerce_tangent_metadata__(self) -> DTensor:
        """The layout that the compiler assumes for this output's gradient."""
        return moved(self._bare(), self._layout.settled())

    def __coerce_same_metadata_as_tangent__(self, context: Any, expected_type: type | None = None) -> Tensor | None:
        """A real gradient, in the layout that the compiler assumed."""
        if expected_type not in (None, DTensor):
            return self.full_tensor() if expected_type is Tensor else None
        return moved(self._bare(), self._layout.with_placements(context[1]))

    def _bare(self) -> DTensor:
        is_bare = self._mirror is None and self._data_parallel is None
        return self if is_bare else wrap_view(self._current(), self._layout)

    def _stable_hash_for_caching(self) -> str:
        layout = self._layout
        state = f"{self._mirror is not None} {self._data_parallel}"
        return f"{layout!r} {layout.stride} {layout.mesh._key} {layout.mesh.get_rank()} {state}"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.ndim == 0 and (spec or self._layout.is_whole) else repr(self)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        """Shows this rank's part, so that one rank alone can print it."""
        return (
            f"DTensor(local_tensor={self._local_tensor}, device_mesh={self.device_mesh}, placements={self.placements})"
        )


def wrap(local: Tensor, layout: Layout) -> DTensor:
    """The DTensor of which `local` is this rank's part: no checks, no autograd, no copy."""
    tensor = make_wrapper(DTensor, layout.shape, layout.stride, None, None, layout.dtype, torch.strided, local.device)
    tensor._local_tensor, tensor._layout = local, layout
    return tensor


def local_of(tensor: Tensor) -> Tensor:
    """A DTensor's part as it is stored, or a plain tensor itself."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def wrap_view(local: Tensor, layout: Layout) -> DTensor:
    """As `wrap`, for a local tensor that may be a lazy conjugate or negation, which torch resolves above us."""
    tensor = wrap(local, layout)
    if local.is_conj():
        set_conj(tensor, True)
    if local.is_neg():
        set_neg(tensor, True)
    return tensor


def moved(x: DTensor, layout: Layout) -> DTensor:
    """`x` under the placements of `layout`, with no autograd."""
    if x._layout.placements == layout.placements:
        return x
    target = x._layout.with_placements(layout.placements)
    local = x._current()
    result = move(local, x._layout, target)
    return wrap(local.clone() if result is local else result, target)


def _rebuild(local: Tensor, layout: Layout, requires_grad: bool, extras: dict[str, Any] | None = None) -> DTensor:
    tensor = wrap_view(local, layout)
    tensor.requires_grad_(requires_grad)
    vars(tensor).update(extras or {})
    return tensor


def _unpickle(
    local: Tensor, layout: Layout, requires_grad: bool, extras: dict[str, Any], rank: int, coordinate: Sequence[int]
) -> DTensor:
    """Files that do not say whose part they hold name `_rebuild` instead."""
    tensor = _rebuild(local, layout, requires_grad, extras)
    tensor._is_unpickled = True
    if not is_same_part(layout, coordinate):
        tensor._mirror = ForeignPart(rank, layout.mesh.get_rank())
    return tensor


allow_foreach(DTensor)
# What a pickled DTensor names, so that `torch.load` reads it with its default of `weights_only=True`.
torch.serialization.add_safe_globals([_rebuild, _unpickle, rebuild_layout, rebuild_mesh])
torch.serialization.add_safe_globals([Shard, Replicate, Partial, Owner])
