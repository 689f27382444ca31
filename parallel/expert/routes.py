"""Where one call's tokens go: once to each rank that has any of their experts, in slices.

The ranks tell each other their counts in one all-to-all. Reading those is the only time that the host waits.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shardmesh.collectives import Group
from shardmesh.dtensor.autograd.plain_operands import has_values
from shardmesh.parallel.errors import PlanError
from shardmesh.parallel.expert.moves import spread
from shardmesh.parallel.fsdp.communication.streams import is_capturing

# The table of counts has room for so many, since ranks must agree on its size before they know each other's tokens.
MOST_SLICES = 16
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
        ends: The running sum of the counts, on the device.
    """

    tokens: slice
    rows: slice
    sends: list[int]
    receives: list[int]
    counts: list[int]
    ends: Tensor


class Routes:
    """Making it starts the exchange of counts, and `read` waits for them.

    Attributes:
        places: For each token and rank, the token's row among those that are sent, or -1.
        most_rows: A bound on the number of those, known before `read`.
        notes: For each such row, the choices as places among its rank's experts, and then their weights.
        load: How many of this rank's tokens chose each expert.
    """

    def __init__(self, choices: Tensor, weights: Tensor | None, deal: Deal, length: int, facts: Facts) -> None:
        if is_capturing(choices.device):
            raise RuntimeError("a CUDA graph cannot replay ep=, whose messages change size; leave out capture")
        (self.tokens, self.chosen), ranks, self.deal = choices.shape, deal.group.size, deal
        self.length = max(min(length, self.tokens), -(-self.tokens // MOST_SLICES), 1)
        self.most_rows, self._has_values = self.tokens * min(self.chosen, ranks), has_values(choices)
        padded = self._sliced(choices.long(), -1)
        is_chosen = (padded >= 0) & (padded < deal.experts)
        experts = torch.where(is_chosen, padded, deal.most * ranks)
        owners = experts // deal.most
        is_needed = is_chosen.new_zeros(len(padded), ranks + 1, self.length).scatter_(1, owners.mT, True)[:, :-1]
        counts = experts.new_zeros(len(padded), deal.most * ranks + 1)
        counts = counts.scatter_add_(1, experts.flatten(1), torch.ones_like(experts).flatten(1))[:, :-1]
        self._tell(is_needed.sum(2), counts, ((padded < -1) | (padded > deal.experts)).any(), facts)

        rows = torch.where(is_needed, is_needed.flatten().cumsum(0, dtype=torch.int32).view(is_needed.shape) - 1, -1)
        self.places, self.load = rows.mT.reshape(-1, ranks)[: self.tokens].contiguous(), counts[:, : deal.experts]
        starts = torch.arange(0, deal.most * ranks, deal.most, device=choices.device)
        parts = [experts[:, None] - starts[:, None, None]]
        if weights is not None:
            parts.append(self._sliced(weights, 0)[:, None].expand(parts[0].shape))
        wide = torch.float32 if weights is None else torch.promote_types(weights.dtype, torch.float32)
        notes = torch.cat([part.to(wide) for part in parts], 3)
        self.notes = spread(notes.flatten(0, 2), rows.reshape(-1, 1), self.most_rows)

    def _sliced(self, x: Tensor, filler: int) -> Tensor:
        count = max(-(-self.tokens // self.length), 1)
        return F.pad(x, (0, 0, 0, count * self.length - len(x)), value=filler).view(count, self.length, self.chosen)

    def _tell(self, rows: Tensor, counts: Tensor, is_invalid: Tensor, facts: Facts) -> None:
        """Each rank gets a line: the facts, then for each slice its rows and the counts of that rank's experts."""
        ranks, device = self.deal.group.size, rows.device
        table = torch.cat([rows[..., None], counts.reshape(len(rows), ranks, -1)], 2).transpose(0, 1)
        table = F.pad(table, (0, 0, 0, MOST_SLICES - len(rows))).flatten(1)
        self._own_facts = [*facts, len(rows)]
        head = torch.tensor(self._own_facts, device="cpu", pin_memory=rows.is_cuda).to(device, non_blocking=True)
        both = table.new_empty(2, ranks, len(head) + 1 + table.shape[1])
        torch.cat([head.expand(ranks, -1), is_invalid.expand(ranks, 1), table], 1, out=both[0])
        self.deal.group.all_to_all(both[1], both[0])
        self._host = torch.empty_like(both, device="cpu", pin_memory=rows.is_cuda).copy_(both, non_blocking=True)
        self._arrival = torch.cuda.current_stream(device).record_event() if rows.is_cuda else None
        received = both[1, :, len(head) + 1 :].view(ranks, MOST_SLICES, -1)[..., 1 : 1 + len(self.deal.own)]
        self._ends = received.sum(0).cumsum(1, dtype=torch.int32)

    def read(self, name: str) -> tuple[list[Facts], list[Slice]]:
        """All the ranks' facts, and the slices. A fault of any rank raises on all."""
        if self._arrival is not None:
            self._arrival.synchronize()
        both, start = self._host.numpy() if self._has_values else self._even(), len(self._own_facts) + 1
        heads = both[1, :, :start].tolist()
        if any(head[0] != heads[0][0] for head in heads):
            raise PlanError(f"the ranks that share {name} are not all in that layer, or their tokens' widths differ")
        if any(head[-1] for head in heads):
            raise PlanError(f"{name} has {self.deal.experts} experts, and a token chose one past those")
        sent, received = both[:, :, start:].reshape(2, len(heads), MOST_SLICES, -1)
        slices, row = [], 0
        for at in range(max(head[-2] for head in heads)):
            sends, counts = sent[:, at, 0].tolist(), received[:, at, 1 : 1 + len(self.deal.own)].sum(0).tolist()
            tokens, rows = slice(at * self.length, (at + 1) * self.length), slice(row, row := row + sum(sends))
            slices.append(Slice(tokens, rows, sends, received[:, at, 0].tolist(), counts, self._ends[at]))
        return [Facts(*head[:-2]) for head in heads], slices

    def _even(self) -> Any:
        """For an estimate, which has no choices: the table if all experts are equally likely, on all ranks."""
        deal, both = self.deal, np.zeros(self._host.shape, dtype=np.int64)
        ways = math.comb(deal.experts, self.chosen)
        chance = 1 - math.comb(deal.experts - deal.most, self.chosen) / ways if ways else 1
        table = np.zeros((MOST_SLICES, 1 + deal.most), dtype=np.int64)
        for at, first in enumerate(range(0, self.tokens, self.length)):
            tokens = min(self.length, self.tokens - first)
            table[at] = [int(min(tokens * chance, self.most_rows / deal.group.size * tokens / self.tokens))] + [
                (tokens * self.chosen + place) // deal.experts for place in range(deal.most)
            ]
        both[:] = [*self._own_facts, 0, *table.flatten()]
        return both
