"""An N-dimensional array of ranks with named axes."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import xxhash

from shardmesh import collectives
from shardmesh.collectives import Group
from shardmesh.dtensor.placements import LayoutError
from shardmesh.dtensor.torch_private import ConstantMeta

# An axis is the steps that it takes through the root mesh's flat list of ranks. Slicing picks axes, and flattening
# adds their steps, so every rank describes its own slice of a mesh in the same words, without communication.
Axis = tuple[int, ...]


class _Entered(threading.local):
    def __init__(self) -> None:
        self.meshes: list[DeviceMesh] = []


_entered = _Entered()
_by_key: dict[str, DeviceMesh] = {}


class DeviceMesh(metaclass=ConstantMeta):
    """Ranks arranged in an array. Making or slicing a mesh does not communicate.

    Args:
        device_type: "cpu" or "cuda".
        mesh: The ranks, as a nested list or an integer tensor. They may be only some of the job's.
        mesh_dim_names: A name for each axis, by which `mesh["tp"]` slices it.

    Example, in one process:
        >>> collectives.init("dry", rank=5, world_size=8)  # Play rank 5 of 8.
        >>> mesh = DeviceMesh("cpu", [[0, 1, 2, 3], [4, 5, 6, 7]], mesh_dim_names=("dp", "tp"))
        >>> print(mesh.get_coordinate(), mesh.size("tp"), mesh.get_local_rank("tp"))
        (1, 1) 4 1
        >>> print(mesh["tp"].mesh.tolist())  # The slice through this rank.
        [4, 5, 6, 7]
        >>> print(mesh.group("dp").ranks)
        (1, 5)
    """

    def __init__(
        self,
        device_type: str,
        mesh: Any = None,
        *,
        mesh_dim_names: Sequence[str] | None = None,
        backend_override: None = None,
    ) -> None:
        _refuse_override(backend_override)
        if device_type not in ("cpu", "cuda"):
            raise LayoutError(f"a mesh's device_type is 'cpu' or 'cuda', without an index; got {device_type!r}")
        table = np.atleast_1d(np.array(mesh.tolist() if isinstance(mesh, torch.Tensor) else mesh))
        ranks, size = table.flatten().tolist(), collectives.world().size
        if not ranks or table.dtype.kind not in "iu" or len(set(ranks)) < len(ranks):
            raise LayoutError(f"a mesh is an array of ranks, each given once; got {table.tolist()}")
        if min(ranks) < 0 or max(ranks) >= size:
            raise LayoutError(f"the mesh {table.tolist()} names ranks outside this job's 0 to {size - 1}")
        strides = [math.prod(table.shape[axis + 1 :]) for axis in range(table.ndim)]
        axes = [tuple(range(0, n * stride, stride)) for n, stride in zip(table.shape, strides, strict=True)]
        self._describe(device_type, tuple(ranks), tuple(axes), mesh_dim_names, None)

    def _describe(
        self,
        device_type: str,
        root_ranks: tuple[int, ...],
        axes: tuple[Axis, ...],
        names: Sequence[str] | None,
        root: DeviceMesh | None,
    ) -> None:
        if names is not None and (isinstance(names, str) or len(names) != len(axes) or len(set(names)) < len(names)):
            raise LayoutError(f"a mesh of {len(axes)} axes needs {len(axes)} different names; got {names!r}")
        self.device_type = device_type
        self.mesh_dim_names = None if names is None else tuple(names)
        self.shape = tuple(len(axis) for axis in axes)
        self.ndim = len(axes)
        self._root_ranks, self._axes, self._root = root_ranks, axes, root or self
        self._world = collectives.world()
        self._slices: dict[tuple[str, ...], DeviceMesh] = {self.mesh_dim_names or (): self}
        self._flattened: dict[str, Axis] = {}
        self._groups: dict[int | str | None, Group] = {}
        self._given_groups: dict[Axis, dist.ProcessGroup] = {}
        self._table, self._coordinate = self._locate()
        self._key = xxhash.xxh3_64_hexdigest(repr((device_type, root_ranks, axes, self.mesh_dim_names)).encode())
        self._hash = hash(self._key)
        _by_key[self._key] = self
        self.device = collectives.local_device(device_type)

    def _locate(self) -> tuple[np.ndarray, tuple[int, ...] | None]:
        """The ranks of the slice that holds this rank, and its place there."""
        steps = np.asarray(sum(np.ix_(*self._axes)))
        ranks = np.array(self._root_ranks)
        if self._world.rank not in self._root_ranks:
            return ranks[steps], None
        mine, taken = self._root_ranks.index(self._world.rank), np.zeros(len(ranks), dtype=bool)
        # The slices tile the root, and each starts at the first place that those before it leave free.
        while not taken[mine]:
            start = int(taken.argmin())
            taken[start + steps] = True
        return ranks[start + steps], tuple(np.argwhere(start + steps == mine)[0].tolist())

    def _derive(self, axes: Sequence[Axis], names: Sequence[str] | None) -> DeviceMesh:
        steps = np.asarray(sum(np.ix_(*axes)))
        if len(np.unique(steps)) < steps.size:
            raise LayoutError(f"the axes {names} of {self._root} overlap; each part of a mesh can be used once")
        return _rebuild(self.device_type, self._root_ranks, tuple(axes), names, self._root)

    def _axis(self, mesh_dim: int | str | None) -> int:
        if mesh_dim is None:
            if self.ndim > 1:
                raise LayoutError(f"{self} has {self.ndim} axes: say which with mesh_dim, or slice the mesh")
            return 0
        if isinstance(mesh_dim, str):
            if mesh_dim not in (self.mesh_dim_names or ()):
                known = [*(self.mesh_dim_names or ()), *self._root._flattened]
                raise KeyError(f"{self} has no axis {mesh_dim!r}; its mesh_dim_names are {known}")
            return (self.mesh_dim_names or ()).index(mesh_dim)
        if not -self.ndim <= mesh_dim < self.ndim:
            raise LayoutError(f"{self} has no axis {mesh_dim}; use 0 to {self.ndim - 1}")
        return mesh_dim % self.ndim

    def _is_flattened(self, name: object) -> bool:
        return name in self._root._flattened and name not in (self.mesh_dim_names or ())

    @property
    def mesh(self) -> torch.Tensor:
        """The ranks, as a tensor of the mesh's shape."""
        return torch.tensor(self._table.tolist(), dtype=torch.int, device="cpu")

    def __getitem__(self, mesh_dim_names: str | tuple[str, ...]) -> DeviceMesh:
        """The slice along these axes that holds this rank."""
        names = mesh_dim_names if isinstance(mesh_dim_names, tuple) else (mesh_dim_names,)
        if names not in self._slices:
            if not all(isinstance(name, str) for name in names):
                raise KeyError(f"a mesh is sliced by the names of its axes, {self.mesh_dim_names}; got {names}")
            flattened = self._root._flattened
            axes = [flattened[name] if self._is_flattened(name) else self._axes[self._axis(name)] for name in names]
            self._slices[names] = self._derive(axes, names)
        return self._slices[names]

    def _flatten(self, mesh_dim_name: str | None = None, backend_override: None = None) -> DeviceMesh:
        """This mesh as one axis, which the root mesh can then slice by name. The default name joins the axes' names."""
        _refuse_override(backend_override)
        name = mesh_dim_name or "_".join(self.mesh_dim_names or map(str, range(self.ndim)))
        if self.mesh_dim_names == (name,):
            return self
        axis = tuple(np.asarray(sum(np.ix_(*self._axes))).flatten().tolist())
        if name in (self._root.mesh_dim_names or ()) or self._root._flattened.setdefault(name, axis) != axis:
            raise LayoutError(f"{self._root} already has another axis named {name!r}; choose a new name")
        return self._root[name]

    def _unflatten(
        self, dim: int | str, mesh_sizes: Sequence[int], mesh_dim_names: Sequence[str], backend_override: None = None
    ) -> DeviceMesh:
        """This mesh with the axis `dim` split into several."""
        _refuse_override(backend_override)
        at = self._axis(dim)
        if math.prod(mesh_sizes) != self.shape[at]:
            raise LayoutError(f"axis {dim!r} of {self} has {self.shape[at]} ranks, which is not {tuple(mesh_sizes)}")
        steps = np.array(self._axes[at]).reshape(mesh_sizes)
        parts = [tuple(np.moveaxis(steps, i, 0).reshape(n, -1)[:, 0].tolist()) for i, n in enumerate(mesh_sizes)]
        if not np.array_equal(steps, sum(np.ix_(*parts))):
            raise LayoutError(f"{tuple(mesh_sizes)} cuts across the axes that {dim!r} was flattened from")
        names = self.mesh_dim_names or tuple(map(str, range(self.ndim)))
        axes = (*self._axes[:at], *parts, *self._axes[at + 1 :])
        return self._derive(axes, (*names[:at], *mesh_dim_names, *names[at + 1 :]))

    @staticmethod
    def _concatenate(device_mesh_list: Sequence[DeviceMesh]) -> DeviceMesh:
        """The mesh that has the axes of all these slices of one mesh."""
        first = device_mesh_list[0]
        if any((m.device_type, m._root_ranks) != (first.device_type, first._root_ranks) for m in device_mesh_list):
            raise LayoutError(f"{list(device_mesh_list)} are not slices of one mesh; slice them as mesh['name']")
        names = [name for mesh in device_mesh_list for name in mesh.mesh_dim_names or ()]
        axes = [axis for mesh in device_mesh_list for axis in mesh._axes]
        return first._derive(axes, names if len(set(names)) == len(axes) else None)

    @staticmethod
    def from_group(
        group: Any, device_type: str, mesh: Any = None, *, mesh_dim_names: Sequence[str] | None = None
    ) -> DeviceMesh:
        """The mesh of a process group's ranks, or, for a group for each axis, the mesh that `mesh` spells out.

        Each group must hold the ranks along its axis. `get_group` then returns it.
        """
        groups = list(group) if isinstance(group, list | tuple) else [group]
        if mesh is None:
            if len(groups) != 1:
                raise LayoutError("from_group needs mesh= to arrange several groups")
            mesh = dist.get_process_group_ranks(groups[0])
        made = DeviceMesh(device_type, mesh, mesh_dim_names=mesh_dim_names)
        if len(groups) != made.ndim:
            raise LayoutError(f"from_group takes a group for each of the {made.ndim} axes of mesh; got {len(groups)}")
        for axis, given in enumerate(groups):
            if made._coordinate is None and not isinstance(given, dist.ProcessGroup):
                continue  # What `new_group` gives the ranks that it leaves out.
            ranks = dist.get_process_group_ranks(given)
            along = [] if made._coordinate is None else list(made.group(axis).ranks)
            if sorted(ranks) != sorted(along):
                raise LayoutError(
                    f"the group for axis {axis} has the ranks {ranks}, but along that axis of the mesh "
                    f"{made._table.tolist()}, rank {made.get_rank()} is among {along}: reorder the groups or the mesh"
                )
            made._given_groups[made._axes[axis]] = given
        return made

    def _get_root_mesh(self) -> DeviceMesh:
        return self._root

    def size(self, mesh_dim: int | str | None = None) -> int:
        """The number of ranks along an axis, or in all."""
        return math.prod(self.shape) if mesh_dim is None else self.shape[self._axis(mesh_dim)]

    def get_rank(self) -> int:
        """This process's rank in the job."""
        return self._world.rank

    def get_coordinate(self) -> tuple[int, ...] | None:
        """This rank's place in the mesh, or None if it has none."""
        return self._coordinate

    def _here(self) -> tuple[int, ...]:
        if self._coordinate is None:
            raise LayoutError(f"rank {self.get_rank()} is not in the mesh {self._table.tolist()}, so cannot use it")
        return self._coordinate

    def get_local_rank(self, mesh_dim: int | str | None = None) -> int:
        """This rank's place along an axis."""
        return self._here()[self._axis(mesh_dim)]

    def group(self, axis: int | str | None = None) -> Group:
        """The ranks along an axis through this rank, or with no axis all the mesh's ranks."""
        if axis not in self._groups:
            index: list[Any] = [slice(None) if axis is None else at for at in self._here()]
            if axis is not None:
                index[self._axis(axis)] = slice(None)
            self._groups[axis] = self._world.subgroup(tuple(self._table[tuple(index)].flatten().tolist()))
        return self._groups[axis]

    def get_group(self, mesh_dim: int | str | None = None) -> dist.ProcessGroup:
        """The `torch.distributed` process group along an axis."""
        if isinstance(mesh_dim, str) and self._is_flattened(mesh_dim):
            return self[mesh_dim].get_group()
        axis = self._axis(mesh_dim)
        given = self._root._given_groups.get(self._axes[axis])
        return self.group(axis).process_group if given is None else given

    def get_all_groups(self) -> list[dist.ProcessGroup]:
        """The process group along each axis."""
        return [self.get_group(axis) for axis in range(self.ndim)]

    def __enter__(self) -> DeviceMesh:
        """Make this the mesh of calls that are given none."""
        _entered.meshes.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _entered.meshes.pop()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DeviceMesh) and self._key == other._key and self._world is other._world

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (self.device_type, self._root_ranks, self._axes, self.mesh_dim_names, None)

    def __deepcopy__(self, memo: dict[int, Any]) -> DeviceMesh:
        return self

    def __repr__(self) -> str:
        if self.mesh_dim_names is None:
            return f"DeviceMesh({self.shape}, {self.device_type!r})"
        axes = ", ".join(f"{name}={size}" for name, size in zip(self.mesh_dim_names, self.shape, strict=True))
        return f"DeviceMesh(({axes}), {self.device_type!r})"


def _rebuild(*description: Any) -> DeviceMesh:
    mesh = object.__new__(DeviceMesh)
    mesh._describe(*description)
    return mesh


def mesh_with_key(key: str) -> DeviceMesh:
    """How a compiled graph names a mesh."""
    return _by_key[key]


def _refuse_override(backend_override: object) -> None:
    if backend_override:
        raise LayoutError("backend_override is not supported: the device and collectives.init() choose the back end")


def resolve_mesh(mesh: DeviceMesh | None) -> DeviceMesh:
    """`mesh`, or the one that the innermost `with mesh:` entered."""
    if mesh is None:
        if not _entered.meshes:
            raise LayoutError("no mesh was given: pass device_mesh=, or call this inside `with mesh:`")
        return _entered.meshes[-1]
    if not isinstance(mesh, DeviceMesh):
        kind = f"{type(mesh).__module__}.{type(mesh).__name__}"
        raise TypeError(f"expected a mesh from shardmesh.dtensor.init_device_mesh, got a {kind}")
    return mesh


def init_device_mesh(
    device_type: str,
    mesh_shape: Sequence[int],
    *,
    mesh_dim_names: Sequence[str] | None = None,
    backend_override: None = None,
) -> DeviceMesh:
    """Arrange all the job's ranks in a mesh, the last axis varying fastest. Joins the job if need be.

    Example:
        >>> grid = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
        >>> print(grid)
        DeviceMesh((dp=1, tp=2), 'cpu')
        >>> print(grid["tp"].mesh.tolist())
        [0, 1]
    """
    size = collectives.world().size
    if not isinstance(mesh_shape, Sequence) or not all(isinstance(n, int) and n > 0 for n in mesh_shape):
        raise LayoutError(f"mesh_shape is a tuple of positive sizes, such as ({size},); got {mesh_shape!r}")
    if math.prod(mesh_shape) != size:
        raise LayoutError(
            f"a mesh of shape {tuple(mesh_shape)} needs {math.prod(mesh_shape)} ranks, but this job has {size}; "
            f"use a shape such as ({size},), or launch with --nproc-per-node {math.prod(mesh_shape)}"
        )
    ranks = np.arange(size).reshape(mesh_shape)
    return DeviceMesh(device_type, ranks, mesh_dim_names=mesh_dim_names, backend_override=backend_override)
