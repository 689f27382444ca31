"""Which ranks share the work on a parameter's matrices, and what each holds of them. Pure."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from shardmesh.dtensor import DeviceMesh, Owner, Shard
from shardmesh.dtensor.layout import Layout
from shardmesh.parallel.optim.boxes import Runs


class Kind(NamedTuple):
    """What parameters have in common whose matrices can be handled together.

    Attributes:
        layout: None for plain tensors.
        is_stack: Whether dim 0 counts matrices. If not, it is the rows of one, and the other dims are its columns.
        device: Where the shards are, which under offloading is not where they are orthogonalised.
        group: The index of the parameter group.
    """

    layout: Layout | None
    shape: tuple[int, ...]
    is_stack: bool
    dtype: torch.dtype
    device: torch.device
    group: int
    ns_steps: int

    @property
    def matrix_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[self.is_stack :])

    @property
    def sides(self) -> tuple[int, int]:
        rows, *columns = self.matrix_shape
        return rows, math.prod(columns)

    @property
    def flops(self) -> int:
        """Of one matrix. With no step there is still its norm."""
        short, long = sorted(self.sides)
        return self.ns_steps * short * short * (4 * long + 2 * short) + short * long


class Team(NamedTuple):
    """The ranks that hold the same matrices, as one of them sees it.

    A matrix is split among the *members* of a replica, and the team may have several replicas. An axis that splits a
    stack, or that gives it to one owner, leads to other teams.

    Attributes:
        order: Sorts teams alike on all ranks, so that no two ranks wait for each other in different teams.
        members: The ranks of this rank's replica.
        replicas: The ranks that hold the same shards as this one.
        coordinate: This rank's, in the mesh.
        split_axes: The axes along which the members lie.
    """

    order: tuple[str, tuple[int, ...], tuple[int, ...], tuple[int, ...]]
    device: torch.device
    members: tuple[int, ...]
    replicas: tuple[int, ...]
    coordinate: tuple[int, ...] = ()
    split_axes: tuple[int, ...] = ()


def team_of(kind: Kind, rank: int) -> Team | None:
    """None if the rank has no part in these parameters."""
    layout = kind.layout
    if not math.prod(kind.shape):
        return None
    if layout is None:
        return Team(("", (), (), ()), kind.device, (rank,), (rank,))
    mesh = layout.mesh
    found = np.argwhere(mesh._table == rank).tolist()
    if not found or not layout.is_held_at(here := tuple(found[0])):
        return None
    split_axes = _split_axes(kind, layout)
    local_shape = layout.local_shape_at(here)
    # An empty shard of a matrix that others split is no reason to be idle.
    if not math.prod(local_shape[: kind.is_stack] if split_axes else local_shape):
        return None
    copies = {
        axis: placement.ranks if isinstance(placement, Owner) else range(mesh.shape[axis])
        for axis, placement in enumerate(layout.placements)
        if not isinstance(placement, Shard)
    }
    members = _ranks_along(mesh, here, {axis: range(mesh.shape[axis]) for axis in split_axes})
    order = mesh._key, split_axes, tuple(copies), () if layout.owner is None else layout.owner.ranks
    return Team(order, mesh.device, members, _ranks_along(mesh, here, copies), here, split_axes)


def _split_axes(kind: Kind, layout: Layout) -> tuple[int, ...]:
    """There are none if one rank has all of a matrix, since that need not travel. The first shard is the largest."""
    first = [placement.ranks[0] if isinstance(placement, Owner) else 0 for placement in layout.placements]
    if layout.local_shape_at(first)[kind.is_stack :] == kind.matrix_shape:
        return ()
    axes = (axis for cuts in layout.cuts[kind.is_stack :] for axis, _ in cuts)
    return tuple(sorted(axis for axis in axes if layout.mesh.shape[axis] > 1))


def _places(here: tuple[int, ...], along: dict[int, Sequence[int]]) -> list[Sequence[int]]:
    return [along.get(axis, (at,)) for axis, at in enumerate(here)]


def _ranks_along(mesh: DeviceMesh, here: tuple[int, ...], along: dict[int, Sequence[int]]) -> tuple[int, ...]:
    return tuple(mesh._table[np.ix_(*_places(here, along))].flatten().tolist())


def local_shape_of(kind: Kind, team: Team) -> tuple[int, ...]:
    return tuple(kind.shape if kind.layout is None else kind.layout.local_shape_at(team.coordinate))


def shards_of(kind: Kind, team: Team) -> list[Runs]:
    """What each member holds of one matrix."""
    assert kind.layout is not None
    along: dict[int, Sequence[int]] = {axis: range(kind.layout.mesh.shape[axis]) for axis in team.split_axes}
    coordinates = itertools.product(*_places(team.coordinate, along))
    return [kind.layout.ranges(coordinate)[kind.is_stack :] for coordinate in coordinates]
