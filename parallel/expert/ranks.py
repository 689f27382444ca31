"""Draws the ranks that share a layer's experts from a mesh's axes, the closest first."""

from __future__ import annotations

import math
from typing import NamedTuple

from torch import Tensor

from shardmesh.dtensor import DeviceMesh, DTensor, Shard
from shardmesh.parallel.errors import PlanError
from shardmesh.parallel.rows.axes import Axes


class ExpertRanks(NamedTuple):
    """`experts` is the axis that splits them. FSDP shards each rank's over `weights`: the replicas, and the rest."""

    experts: DeviceMesh
    weights: DeviceMesh

    @staticmethod
    def of(axes: Axes, count: int) -> ExpertRanks:
        steps = dict(zip(axes.joint.mesh_dim_names or (), axes.joint._axes, strict=True))
        replicas = steps.pop("dp_replicate", None)
        if (pool := math.prod(map(len, steps.values()))) % count:
            sizes = [size for size in range(1, pool + 1) if pool % size == 0]
            raise PlanError(
                f"ep={count} must divide the {pool} ranks of dp, cp and tp in {axes.everyone}: use one of {sizes}"
            )
        near, far, left = [0], [0], count
        for axis in sorted(steps.values(), key=lambda axis: axis[:2]):
            taken = math.gcd(left, len(axis))
            if tuple(a + b for a in axis[::taken] for b in axis[:taken]) != axis:
                raise PlanError(f"ep={count} cuts across the axes that one of {axes.everyone} was flattened from")
            near, far = [a + b for a in axis[:taken] for b in near], [a + b for a in axis[::taken] for b in far]
            left //= taken
        rest = {"dp_replicate": replicas} if replicas else {}
        rest["ep_shard"] = tuple(far)
        return ExpertRanks(axes.joint._derive([tuple(near)], ["ep"]), axes.joint._derive([*rest.values()], [*rest]))

    def placement(self, parameter: Tensor) -> Shard | None:
        """For FSDP. It keeps stacked experts whole if the ranks then get equally many, and else cuts each one."""
        if not (isinstance(parameter, DTensor) and parameter.device_mesh == self.experts and parameter.ndim > 1):
            return None
        is_stacked, ranks = parameter.placements[0].is_shard(), self.experts.size() * self.weights.size(-1)
        return Shard(1) if is_stacked and len(parameter) % ranks and self.weights.size(-1) > 1 else None
