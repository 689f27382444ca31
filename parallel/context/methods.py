"""Attention on each rank's own run of positions: by an all-to-all from positions to heads, by the ring, or by both."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shardmesh.collectives import Group, functional
from shardmesh.parallel.context.call import Attention, order_of
from shardmesh.parallel.context.masks.lazy import dense
from shardmesh.parallel.context.masks.mask import Mask
from shardmesh.parallel.context.ring.attention import Job, RingAttention
from shardmesh.parallel.context.ring.calls import Chooser
from shardmesh.parallel.fsdp.communication.streams import is_capturing
from shardmesh.parallel.nodes import ranks_in_a_node

METHODS = ("auto", "all_to_all", "ring")


@dataclass(frozen=True)
class Split:
    """How many queries and keys each rank of a group has, in their order. With no group, this rank has all.

    Attributes:
        salt: Tells apart the dropout of groups whose generators are equal.
    """

    group: Group | None
    queries: tuple[int, ...]
    keys: tuple[int, ...]
    method: str = "auto"
    salt: int = 0

    @staticmethod
    def none(call: Attention) -> Split:
        return Split(None, (call.query.shape[2],), (call.key.shape[2],))


def attend(call: Attention, split: Split) -> Tensor:
    """The output for this rank's queries. A learned mask and the sinks get this rank's term of their gradients.

    Forward and backward: four all-to-alls among the ranks that share out the heads, and the ring between such teams.
    """
    if is_capturing(call.query.device):
        raise RuntimeError("attention over split positions plans on the host, so call the step without capture")
    order, call = order_of(call.query), call.autocast()
    shape = (*call.query.shape[:2], sum(split.queries), sum(split.keys))
    require_fitting_mask(call.mask, shape)
    mask = Mask.of(call.mask, call.is_causal, shape)
    size = team_size(split, shape[1], call.key.shape[1], mask.reach)
    team, ring, place = _groups(split.group, size)
    first = 0 if split.group is None else split.group.rank - place
    of_team = [sizes[first : first + size] for sizes in (split.queries, split.keys)]
    query, key, value = (x.transpose(1, 2) if x.stride(3) == 1 else x.transpose(1, 2).contiguous() for x in call.inputs)
    if team is not None:
        if (copies := size // math.gcd(size, key.shape[2])) > 1:
            key, value = (x.repeat_interleave(copies, 2) for x in (key, value))
        query = _to_heads(query, team, of_team[0])
        key, value = (_to_heads(x, team, of_team[1]) for x in (key, value))
    heads = range(place * query.shape[2], (place + 1) * query.shape[2])
    seed = int(torch.randint(1 << 62, (), device="cpu")) + split.salt if call.dropout else 0
    scale = query.shape[3] ** -0.5 if call.scale is None else call.scale
    with torch.autocast(query.device.type, enabled=False):
        chooser = Chooser.of(query, key, value, heads, call.softcap, call.dropout)
        sizes = _by_teams(split.queries, size), _by_teams(split.keys, size)
        job = Job(ring, sizes, mask, chooser, scale, call.softcap, call.dropout, seed)
        sinks = None if call.sinks is None else call.sinks[heads.start : heads.stop]
        out = RingAttention.apply(query, key, value, dense(call.mask) if mask.is_learned else None, sinks, job)
    out = (out if team is None else _to_positions(out, team, of_team[0])).transpose(1, 2)
    return out.permute(order).contiguous().permute(order)


def require_fitting_mask(mask: Tensor | None, scores: Sequence[int]) -> None:
    sizes = () if mask is None else tuple(mask.shape)
    if any(size not in (1, wanted) for size, wanted in zip(sizes[::-1], scores[::-1], strict=False)):
        raise ValueError(f"a mask of shape {sizes} does not fit the scores of the whole rows, {tuple(scores)}")


def team_size(split: Split, heads: int, key_heads: int, reach: int) -> int:
    """How many neighbouring ranks share out the heads."""
    if split.group is None or split.method == "ring":
        return 1
    if split.method == "all_to_all":
        return math.gcd(split.group.size, heads)
    # An all-to-all is not hidden, so it stays within a node. A window needs only a few of the neighbours' keys.
    return 1 if 2 * reach <= split.keys[0] else math.gcd(ranks_in_a_node(split.group), key_heads)


def _groups(group: Group | None, size: int) -> tuple[Group | None, Group | None, int]:
    """This rank's team, its ring, and its place in the team. A group of one is None."""
    if group is None:
        return None, None, 0
    place = group.rank % size
    team, ring = group.ranks[group.rank - place :][:size], group.ranks[place::size]
    return group.subgroup(team) if team[1:] else None, group.subgroup(ring) if ring[1:] else None, place


def _by_teams(sizes: Sequence[int], size: int) -> tuple[int, ...]:
    return tuple(sum(sizes[at : at + size]) for at in range(0, len(sizes), size))


def _to_heads(x: Tensor, team: Group, sizes: Sequence[int]) -> Tensor:
    """Rows by this rank's positions by heads, to rows by the team's positions by this rank's heads."""
    sent = x.unflatten(2, (team.size, x.shape[2] // team.size)).permute(2, 1, 0, 3, 4).flatten(0, 1)
    return _exchanged(sent, team, sizes, [x.shape[1]] * team.size, sizes).transpose(0, 1)


def _to_positions(x: Tensor, team: Group, sizes: Sequence[int]) -> Tensor:
    own = sizes[team.rank]
    received = _exchanged(x.transpose(0, 1), team, [own] * team.size, sizes, sizes)
    return received.unflatten(0, (team.size, own)).permute(2, 1, 0, 3, 4).flatten(2, 3)


def _exchanged(x: Tensor, team: Group, receives: Sequence[int], sends: Sequence[int], sizes: Sequence[int]) -> Tensor:
    is_even = len(set(sizes)) == 1
    return functional.all_to_all(x, team, *((None, None) if is_even else (list(receives), list(sends))))
