"""From the routers' choices to the places of rows, on the side that sends and on the side that receives.

On a GPU each function is one kernel, since the host would take longer to launch these ops than the experts take to run.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardmesh.dtensor.autograd.plain_operands import has_values
from shardmesh.parallel.expert.travel.table_shape import COUNTS, MOST_SLICES, Shape


def _kernels(x: Tensor) -> Any:
    if not (x.is_cuda and has_values(x)):
        return None
    from shardmesh.parallel.expert.travel import table_kernels

    return table_kernels


def _sliced(x: Tensor, length: int, filler: int) -> Tensor:
    count = max(-(-len(x) // length), 1)
    return F.pad(x, (0, 0, 0, count * length - len(x)), value=filler).view(count, length, x.shape[1])


def _needs(sliced: Tensor, shape: Shape) -> tuple[Tensor, Tensor]:
    """The choices, with one past all ranks' for none. And by slice, rank and token, whether the token goes there."""
    experts = torch.where((sliced >= 0) & (sliced < shape.experts), sliced, shape.most * shape.ranks)
    is_needed = sliced.new_zeros(len(sliced), shape.ranks + 1, sliced.shape[1], dtype=torch.bool)
    return experts, is_needed.scatter_(1, (experts // shape.most).mT, True)[:, :-1]


def count(choices: Tensor, length: int, head: Tensor, shape: Shape, table: Tensor) -> None:
    """Fill the table that this rank sends, for slices of `length` tokens."""
    if kernels := _kernels(choices):
        kernels.count(choices, length, head, shape, table)
        return
    sliced = _sliced(choices, length, -1)
    (experts, is_needed), slices = _needs(sliced, shape), len(sliced)
    counts = experts.new_zeros(slices, shape.most * shape.ranks + 1)
    counts = counts.scatter_add_(1, experts.flatten(1), torch.ones_like(experts).flatten(1))[:, :-1]
    is_invalid = ((sliced < -1) | (sliced > shape.experts)).flatten(1).any(1)[:, None].expand(-1, shape.ranks)
    entries = torch.cat([torch.stack([is_needed.sum(2), is_invalid], 2), counts.reshape(slices, shape.ranks, -1)], 2)
    entries = F.pad(entries.transpose(0, 1), (0, 0, 0, MOST_SLICES - slices)).flatten(1)
    torch.cat([head.expand(shape.ranks, -1), entries], 1, out=table)


def place(choices: Tensor, weights: Tensor | None, length: int, shape: Shape, table: Tensor, notes: Tensor) -> Tensor:
    """For each token and rank, the token's row among those that are sent, or -1. They go by slice, then by rank.

    Each row gets its `notes`: the choices, as places among its rank's experts or -1, and then their weights.
    """
    if kernels := _kernels(choices):
        return kernels.place(choices, weights, length, shape, table, notes)  # type: ignore[no-any-return]
    experts, is_needed = _needs(_sliced(choices, length, -1), shape)
    rows = torch.where(is_needed, is_needed.flatten().cumsum(0, dtype=torch.int32).view(is_needed.shape) - 1, -1)
    if has_values(choices):
        slices, ranks, tokens = is_needed.nonzero(as_tuple=True)
        own = experts[slices, tokens] - ranks[:, None] * shape.most
        notes[: len(own), : own.shape[1]] = torch.where((own >= 0) & (own < shape.most), own, -1)
        if weights is not None:
            notes[: len(own), own.shape[1] :] = weights[slices * length + tokens]
    return rows.mT.reshape(-1, shape.ranks)[: len(choices)].contiguous()


def sort(
    notes: Tensor, chosen: int, at: int, own: int, pairs: int, shape: Shape, table: Tensor
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Put the `pairs` of a row and one of this rank's `own` experts in the order of those, and then of the rows.

    `table` is the one that came, and `at` the slice. Returns the place of each row's each choice or -1, each pair's
    weight, and where each expert's pairs end.
    """
    if pairs and (kernels := _kernels(notes)):
        return kernels.sort(notes, chosen, at, own, pairs, shape, table)  # type: ignore[no-any-return]
    keys = torch.where((notes[:, :chosen] >= 0) & (notes[:, :chosen] < own), notes[:, :chosen], own).int()
    order = keys.flatten().sort(stable=True).indices[:pairs]
    rows = torch.arange(len(order), dtype=torch.int32, device=notes.device)
    places = rows.new_full((keys.numel(),), -1).scatter_(0, order, rows).view(keys.shape)
    weights = notes[:, chosen:].flatten()[order] if notes.shape[1] > chosen else None
    return places, weights, shape.entries(table)[:, at, COUNTS : COUNTS + own].sum(0).cumsum(0, dtype=torch.int32)
