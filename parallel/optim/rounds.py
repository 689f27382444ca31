"""Carries out a plan. In each round: an all-to-all to the workers, one back, and an all-gather over the replicas."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from shardmesh import collectives
from shardmesh.collectives import Group
from shardmesh.parallel.optim.boxes import Box
from shardmesh.parallel.optim.newton_schulz import orthogonalise_
from shardmesh.parallel.optim.planning import Batch, Round, TeamPlan, plan_step
from shardmesh.parallel.optim.shards import Shards
from shardmesh.parallel.optim.teams import Kind

# About the size of each of a round's buffers.
BUCKET_BYTES = 256 * 2**20


def update_matrices(shards: Mapping[Kind, Shards]) -> None:
    """One step of Muon. A team's exchanges end before the next team's start, as ranks may be in different teams."""
    meshes = (kind.layout.mesh for kind in shards if kind.layout is not None)
    rank = next((mesh.get_rank() for mesh in meshes), 0)
    counts = tuple((kind, len(each.weights)) for kind, each in shards.items())
    for plan in plan_step(counts, rank, BUCKET_BYTES):
        _TeamStep(plan, shards).run()


class _TeamStep:
    def __init__(self, plan: TeamPlan, shards: Mapping[Kind, Shards]) -> None:
        self.plan, self.shards = plan, shards
        self.members, self.replicas = self._group(plan.team.members), self._group(plan.team.replicas)

    def _group(self, ranks: tuple[int, ...]) -> Group | None:
        if len(ranks) == 1:
            return None
        group = collectives.world().subgroup(ranks)
        # Like matrices make messages of one size, so ranks that stepped different ones would mix them unnoticed.
        stepped = tuple((kind.group, *self.shards[kind].positions) for kind in self.plan.kinds)
        advice = "a parameter's grad must be None on all the ranks that hold it, or on none"
        group.agree("the matrices that Muon steps", hash(stepped), advice)
        return group

    def run(self) -> None:
        """Newer rounds go first, so one round's shards travel, and another's results, while a third is computed."""
        for kind in self.plan.kinds:
            self.shards[kind].advance_momenta()
        waiting = [self._stages(each) for each in reversed(self.plan.rounds)]
        running: list[Iterator[bool]] = []
        while waiting or running:
            if waiting:
                running.insert(0, waiting.pop())
            running = [stages for stages in running if next(stages, False)]

    def _stages(self, plan: Round) -> Iterator[bool]:
        """Pauses after it starts each exchange. All the team pauses alike, also where a replica has nothing to send."""
        buffer = self._empty(sum(plan.by_replica))
        own = buffer[plan.own]
        for kind, pieces in plan.sent.items():
            self.shards[kind].pack(pieces, buffer)
        if self.members is None:
            for batch in plan.batches:
                self._orthogonalise(batch, own[batch.span])
        elif plan.to_members:
            yield from self._through_workers(self.members, plan, own)
        else:
            yield from (True, True)
        if self.replicas is not None:
            work = self.replicas.all_gather(buffer, own, plan.by_replica, async_op=True) if buffer.numel() else None
            yield True
            if work is not None:
                work.wait()
        for kind, pieces in plan.applied.items():
            self.shards[kind].apply(pieces, buffer)

    def _through_workers(self, members: Group, plan: Round, own: Tensor) -> Iterator[bool]:
        packed = self._empty(sum(plan.from_members))
        work = members.all_to_all(packed, own, plan.from_members, plan.to_members, async_op=True)
        yield True
        work.wait()
        for batch in plan.batches:
            self._orthogonalise_packed(batch, packed)
        work = members.all_to_all(own, packed, plan.to_members, plan.from_members, async_op=True)
        yield True
        work.wait()

    def _orthogonalise_packed(self, batch: Batch, packed: Tensor) -> None:
        rows, columns = batch.kind.sides
        whole = self._empty(batch.matrices * rows * columns)
        views = [_views(box, packed, whole) for box in batch.boxes]
        for in_packed, in_whole in views:
            in_whole.copy_(in_packed)
        self._orthogonalise(batch, whole)
        for in_packed, in_whole in views:
            in_packed.copy_(in_whole)

    def _orthogonalise(self, batch: Batch, whole: Tensor) -> None:
        settings, stack = self.shards[batch.kind].settings, whole.view(batch.matrices, *batch.kind.sides)
        orthogonalise_(stack, settings["ns_coefficients"], settings["ns_steps"], settings["eps"])

    def _empty(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.bfloat16, device=self.plan.team.device)


def _views(box: Box, packed: Tensor, whole: Tensor) -> tuple[Tensor, Tensor]:
    """Both tensors start at the start of their storage."""
    return (
        packed.as_strided(box.size, box.packed_stride, box.packed_offset),
        whole.as_strided(box.size, box.whole_stride, box.whole_offset),
    )
