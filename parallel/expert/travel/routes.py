"""Where one call's tokens go: once to each rank that has any of their experts, in slices.

The ranks tell each other their counts in one all-to-all. Reading those is the only time that the host waits.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardmesh.collectives import Group
from shardmesh.collectives.streams import current_stream
from shardmesh.dtensor.autograd.plain_operands import has_values
from shardmesh.parallel.errors import PlanError
from shardmesh.parallel.expert.travel import tables
from shardmesh.parallel.expert.travel.table_shape import COUNTS, IS_INVALID, MOST_SLICES, ROWS, Shape
from shardmesh.parallel.fsdp.communication.streams import is_capturing

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass(frozen=True)
class Deal:
    """`experts` experts, dealt to a group's ranks in runs as `torch.chunk` would."""

    group: Group
    experts: int

    @property
    def most(self) -> int:
        """That a rank has."""
        return -(-self.experts // self.group.size)

    @property
    def own(self) -> range:
        return range(self.experts)[self.group.rank * self.most :][: self.most]


class Facts(NamedTuple):
    """What a rank tells all the others beside its counts.

    Attributes:
        call: Stands for the layer and the shapes of its tokens, and must be equal on all ranks.
        dtype: The place in `DTYPES` of its tokens' dtype, or -1 if it only serves the others.
        trains_tokens: Whether its tokens need a gradient.
        trains_weights: Whether its routing weights do.
        expert: The one that its code has called, even with no token, or -1.
    """

    call: int
    dtype: int
    trains_tokens: int
    trains_weights: int
    expert: int


@dataclass
class Slice:
    """Some consecutive tokens of each rank.

    Attributes:
        tokens: This rank's.
        rows: Their rows among all that it sends.
        sends: How many of those go to each rank.
        receives: How many rows come from each.
        counts: How many of those each of this rank's experts takes.
    """

    number: int
    tokens: slice
    rows: slice
    sends: list[int]
    receives: list[int]
    counts: list[int]


class Routes:
    """Making it starts the exchange of counts, and `read` waits for them.

    Attributes:
        places: For each token and rank, the token's row among those that are sent, or -1.
        notes: For each such row, its choices and their weights. It has room for as many rows as there can be.
    """

    def __init__(self, choices: Tensor, weights: Tensor | None, deal: Deal, length: int, facts: Facts) -> None:
        if is_capturing(choices.device):
            raise RuntimeError("a CUDA graph cannot replay ep=, whose messages change size; leave out capture")
        (self.tokens, self.chosen), ranks, self.deal = choices.shape, deal.group.size, deal
        self.length = max(min(length, self.tokens), -(-self.tokens // MOST_SLICES), 1)
        self._head, self._has_values = (*facts, max(-(-self.tokens // self.length), 1)), has_values(choices)
        self._shape = shape = Shape(ranks, deal.experts, deal.most, len(self._head))
        choices, device = choices.long().contiguous(), choices.device

        both = choices.new_empty(2, ranks, shape.line)
        sent, self._received = both.unbind()
        head = _on_device(self._head, device) if self._has_values else choices.new_empty(shape.head)
        tables.count(choices, self.length, head, shape, sent)
        deal.group.all_to_all(self._received, sent)
        self._host = both.to("cpu", non_blocking=True)
        self._arrival = current_stream(device.index).record_event() if choices.is_cuda and self._has_values else None

        wide = torch.float32 if weights is None else torch.promote_types(weights.dtype, torch.float32)
        weights, width = (None, self.chosen) if weights is None else (weights.contiguous(), 2 * self.chosen)
        self.notes = choices.new_empty(self.tokens * min(self.chosen, ranks), width, dtype=wide)
        self.places = tables.place(choices, weights, self.length, shape, sent, self.notes)

    def read(self, name: str) -> tuple[list[Facts], list[Slice]]:
        """All the ranks' facts, and the slices. A fault of any rank raises on all."""
        if self._arrival is not None:
            self._arrival.synchronize()
        both, shape = self._tables(), self._shape
        heads = both[1, :, : shape.head].tolist()
        if any(head[0] != heads[0][0] for head in heads):
            raise PlanError(f"the ranks that share {name} are not all in that layer, or their tokens' widths differ")
        # As lists, by slice and rank: the device is idle now, and NumPy's reductions are slow to start.
        count = max([head[-1] for head in heads])
        sent, received = (shape.entries(table)[:, :count].swapaxes(0, 1).tolist() for table in both)
        if any(entry[IS_INVALID] for entries in received for entry in entries):
            raise PlanError(f"{name} has {shape.experts} experts, and a token chose a number outside those")
        slices, first_row = [], 0
        for at in range(count):
            sends, receives = ([entry[ROWS] for entry in entries[at]] for entries in (sent, received))
            by_expert = zip(*(entry[COUNTS:] for entry in received[at]), strict=True)
            counts = list(map(sum, by_expert))[: len(self.deal.own)]
            tokens, rows = slice(at * self.length, (at + 1) * self.length), slice(first_row, first_row + sum(sends))
            slices.append(Slice(at, tokens, rows, sends, receives, counts))
            first_row = rows.stop
        return [Facts(*head[:-1]) for head in heads], slices

    def load(self) -> Any:
        """After `read`: how many of this rank's tokens chose each expert."""
        sent = self._shape.entries(self._tables()[0])
        return sent[..., COUNTS:].sum(1).flatten()[: self._shape.experts]

    def _tables(self) -> Any:
        """The one that was sent and the one that came, on the host."""
        return self._host.numpy() if self._has_values else self._even()

    def sorted(self, part: Slice, notes: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        """See `tables.sort`, for the notes that have come."""
        own, pairs = len(part.counts), sum(part.counts)
        return tables.sort(notes, self.chosen, part.number, own, pairs, self._shape, self._received)

    def _even(self) -> Any:
        """For an estimate, which has no choices: the tables if all experts are equally likely, on all ranks."""
        deal, both = self.deal, np.zeros(self._host.shape, dtype=np.int64)
        ways = math.comb(deal.experts, self.chosen)
        chance = 1 - math.comb(deal.experts - deal.most, self.chosen) / ways if ways else 1
        entries = np.zeros((MOST_SLICES, COUNTS + deal.most), dtype=np.int64)
        for at, first in enumerate(range(0, self.tokens, self.length)):
            tokens = min(self.length, self.tokens - first)
            entries[at, ROWS] = tokens * min(chance, self.chosen / deal.group.size)
            entries[at, COUNTS:] = (tokens * self.chosen + np.arange(deal.most)) // deal.experts
        both[:] = [*self._head, *entries.flatten()]
        return both


@lru_cache(maxsize=1024)
def _on_device(numbers: tuple[int, ...], device: torch.device) -> Tensor:
    """A layer tells the same in each step, and a copy to the device would wait for it."""
    return torch.tensor(numbers, device=device)
