"""One rank's plan for a step of Muon: which matrices it orthogonalises, and what travels when. Pure.

Each member of a team makes the same deal, and works out only what it sends and receives itself.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from shardmesh.parallel.optim.boxes import Box, Runs, boxes_of, shape_of
from shardmesh.parallel.optim.dealing import Hands, Pile, deal
from shardmesh.parallel.optim.teams import Kind, Team, local_shape_of, shards_of, team_of

_BFLOAT16_BYTES = 2


class Piece(NamedTuple):
    """This rank's shard of a parameter, or of some matrices of a stack, and its place in the round's buffer.

    Attributes:
        parameter: Its index among the parameters of its kind.
        matrices: Which of the local stack's; None if the parameter is one matrix.
    """

    parameter: int
    matrices: slice | None
    shape: tuple[int, ...]
    span: slice


class Batch(NamedTuple):
    """Like matrices that this rank orthogonalises. With no `boxes` they are whole already, in `span` of its part."""

    kind: Kind
    matrices: int
    boxes: list[Box]
    span: slice


class Round(NamedTuple):
    """The round's buffer has this rank's shards of all the team's matrices, by replica, by member and by kind.

    Attributes:
        by_replica: The size of each replica's part of the buffer.
        own: The part whose matrices this rank's replica orthogonalises.
        to_members: How much of that goes to each member. Empty if nothing travels within this replica.
        from_members: How much each member sends here.
        sent: The pieces in the own part.
        applied: All the pieces.
    """

    by_replica: list[int]
    own: slice
    to_members: list[int]
    from_members: list[int]
    sent: dict[Kind, list[Piece]]
    applied: dict[Kind, list[Piece]]
    batches: list[Batch]


class TeamPlan(NamedTuple):
    team: Team
    kinds: list[Kind]
    rounds: list[Round]


@functools.lru_cache(maxsize=16)
def plan_step(counts: tuple[tuple[Kind, int], ...], rank: int, bucket_bytes: int) -> list[TeamPlan]:
    """The plan of `rank`, given how many parameters of each kind have a gradient."""
    teams: dict[Team, dict[Kind, int]] = defaultdict(dict)
    for kind, parameters in counts:
        if (team := team_of(kind, rank)) is not None:
            teams[team][kind] = parameters
    ordered = sorted(teams, key=lambda team: team.order)
    return [TeamPlan(team, [*teams[team]], _Planner(team, teams[team], rank).rounds(bucket_bytes)) for team in ordered]


class _Planner:
    """Plans one team's rounds. Worker `w` is member `w // replicas` of replica `w % replicas`."""

    def __init__(self, team: Team, counts: dict[Kind, int], rank: int) -> None:
        self.team, self.counts, self.kinds = team, counts, list(counts)
        self.member, self.replica = team.members.index(rank), team.replicas.index(rank)
        self.local_shapes = [local_shape_of(kind, team) for kind in self.kinds]
        self.dealt: Counter[int] = Counter()
        self.shards: dict[int, list[Runs]] = {}

    def rounds(self, bucket_bytes: int) -> list[Round]:
        piles = [
            Pile(self.counts[kind] * self._depth(index), kind.flops, math.prod(kind.sides) * _BFLOAT16_BYTES)
            for index, kind in enumerate(self.kinds)
        ]
        members, replicas = len(self.team.members), len(self.team.replicas)
        # A rank gets its shard of every replica's results.
        return [self._round(hands) for hands in deal(piles, members * replicas, bucket_bytes // replicas)]

    def _depth(self, index: int) -> int:
        """How many matrices the team has of one parameter."""
        return self.local_shapes[index][0] if self.kinds[index].is_stack else 1

    def _round(self, hands: Hands) -> Round:
        members, replicas = len(self.team.members), len(self.team.replicas)
        by_replica, to_members, end = [0] * replicas, [0] * members, 0
        sent: dict[Kind, list[Piece]] = defaultdict(list)
        applied: dict[Kind, list[Piece]] = defaultdict(list)
        for worker in sorted(hands, key=lambda worker: (worker % replicas, worker)):
            member, replica = divmod(worker, replicas)
            start = end
            for index, matrices in hands[worker].items():
                for piece in self._next_pieces(index, matrices, end):
                    end = piece.span.stop
                    applied[self.kinds[index]].append(piece)
                    if replica == self.replica:
                        sent[self.kinds[index]].append(piece)
            by_replica[replica] += end - start
            if replica == self.replica:
                to_members[member] = end - start
        own = slice(sum(by_replica[: self.replica]), sum(by_replica[: self.replica + 1]))
        hand = hands.get(self.member * replicas + self.replica, Counter())
        if members > 1 and any(worker % replicas == self.replica for worker in hands):
            from_members, batches = self._joined_batches(hand)
        else:
            to_members, from_members, batches = [], [], self._whole_batches(hand)
        return Round(by_replica, own, to_members, from_members, dict(sent), dict(applied), batches)

    def _next_pieces(self, index: int, matrices: int, offset: int) -> Iterator[Piece]:
        """A worker takes neighbouring matrices, so that many of a stack are one piece."""
        is_stack, depth = self.kinds[index].is_stack, self._depth(index)
        shard_shape = self.local_shapes[index][is_stack:]
        shard_size: int = math.prod(shard_shape)
        at, self.dealt[index] = self.dealt[index], self.dealt[index] + matrices
        while at < self.dealt[index] and shard_size:
            parameter, first = divmod(at, depth)
            taken = min(depth - first, self.dealt[index] - at)
            span = slice(offset, offset + taken * shard_size)
            if is_stack:
                yield Piece(parameter, slice(first, first + taken), (taken, *shard_shape), span)
            else:
                yield Piece(parameter, None, shard_shape, span)
            at, offset = at + taken, span.stop

    def _whole_batches(self, hand: Counter[int]) -> list[Batch]:
        batches, end = [], 0
        for index, matrices in hand.items():
            start, end = end, end + matrices * math.prod(self.kinds[index].sides)
            batches.append(Batch(self.kinds[index], matrices, [], slice(start, end)))
        return batches

    def _joined_batches(self, hand: Counter[int]) -> tuple[list[int], list[Batch]]:
        """The size of each member's message, and where the matrices are in those messages."""
        sizes: dict[int, list[int]] = {}
        for index, matrices in hand.items():
            if index not in self.shards:
                self.shards[index] = shards_of(self.kinds[index], self.team)
            sizes[index] = [matrices * math.prod(shape_of(shard)) for shard in self.shards[index]]
        from_members = [sum(each[member] for each in sizes.values()) for member in range(len(self.team.members))]
        offsets = list(itertools.accumulate(from_members[:-1], initial=0))
        batches = []
        for index, matrices in hand.items():
            kind = self.kinds[index]
            boxes = boxes_of(kind.matrix_shape, matrices, self.shards[index], offsets)
            batches.append(Batch(kind, matrices, boxes, slice(0)))
            offsets = [offset + size for offset, size in zip(offsets, sizes[index], strict=True)]
        return from_members, batches
