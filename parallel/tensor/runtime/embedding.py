"""An embedding that is split by vocabulary, on plain tensors, so that its gradient is only as large as the shard."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from shardmesh.dtensor import Placement, Shard
from shardmesh.dtensor.dispatch.data_parallel import as_in_its_module
from shardmesh.parallel.tensor.runtime.moves import PENDING, WHOLE, move_of
from shardmesh.parallel.tensor.runtime.step import Step


@dataclass(frozen=True)
class Lookup(Step):
    """Forward: an all-reduce, or a reduce-scatter for a split output. Backward: nothing, or an all-gather."""

    given: Placement
    wanted: Placement
    plain: bool

    def run(self, indices: torch.Tensor, weight: torch.Tensor, padding: int | None) -> torch.Tensor:
        indices = move_of(indices, self.mesh, self.given, WHOLE)(indices, True)
        weight = as_in_its_module(weight)
        # It is split so already, unless it is tied to a weight that is split otherwise.
        table = move_of(weight, self.mesh, WHOLE, _BY_ROWS)(weight, True)
        rows, held = len(weight), len(table)
        first, _ = _BY_ROWS.span(rows, self.mesh.size(), self.mesh.get_local_rank())
        if not held:  # It stays in the graph, so that this rank's backward pass is like the others'.
            table = F.pad(table, (0, 0, 0, 1))
        own = indices - first
        elsewhere = (own < 0) | (own >= held)
        # Another rank's rows are spread over ours, since many reads of one row slow the backward kernel down.
        # An index outside the vocabulary stays outside, for the kernel to report on every rank.
        own = torch.where((indices < 0) | (indices >= rows), -1, own % len(table))
        padding = padding - first if padding is not None and 0 <= padding - first < held else None
        terms = F.embedding(own, table, padding).masked_fill(elsewhere.unsqueeze(-1), 0)
        way = move_of(terms, self.mesh, PENDING, self.wanted)
        return way(terms, self.plain and way.can_be_plain)


_BY_ROWS = Shard(0)


def only_looks_up(module: nn.Module) -> bool:
    return type(module).forward is nn.Embedding.forward and "forward" not in vars(module)


def look_up(module: Any, step: Lookup, on_dtensors: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The forward of an `nn.Embedding`."""
    if module.max_norm is not None or module.sparse or module.scale_grad_by_freq:
        return on_dtensors(*args, **kwargs)
    (indices,) = args or kwargs.values()
    return step(indices, module.weight, module.padding_idx)
