"""Cuts a batch by rows."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from shardmesh.collectives import functional
from shardmesh.dtensor import DTensor, Shard
from shardmesh.dtensor.nested import entries, found, is_per_row, rebuilt
from shardmesh.parallel.errors import PlanError
from shardmesh.parallel.rows.axes import Axes
from shardmesh.parallel.rows.batches import rows_in


def cut(batch: Any, parts: int, axes: Axes) -> list[Any]:
    """Into runs of rows as `torch.tensor_split` makes them, but none is empty."""
    count = rows_in(found(batch)) or 1
    if (parts := min(parts, count)) == 1:
        return [batch]
    starts = [at * (count // parts) + min(at, count % parts) for at in range(parts + 1)]
    return [rows_between(batch, start, stop, axes) for start, stop in pairwise(starts)]


def rows_between(batch: Any, start: int, stop: int, axes: Axes | None) -> Any:
    """Of each tensor, and each list with an item for each row. Scalars and tensors of one row are shared."""
    count = rows_in(found(batch))

    def visit(value: Any, path: str) -> Any:
        if isinstance(value, Tensor):
            if value.ndim and len(value) not in (1, count):
                raise PlanError(
                    f"{path} has shape {tuple(value.shape)}, so it cannot be cut with the batch's {count} rows; "
                    "pass the micro-batches themselves, as in forward_backward(model, first, second)"
                )
            if not value.ndim or len(value) != count:
                return value
            return _sent_rows(value, start, stop, axes) if isinstance(value, DTensor) and axes else value[start:stop]
        if path != "batch" and is_per_row(value, count):
            return value[start:stop]
        parts = entries(value) or {}
        return rebuilt(value, {key: visit(part, f"{path}[{key!r}]") for key, part in parts.items()}) if parts else value

    return visit(batch, "batch")


def _sent_rows(x: DTensor, start: int, stop: int, axes: Axes) -> Tensor:
    """Some rows of a DTensor, split anew over all the shares. One all-to-all."""
    x = axes.adopt(x)
    if x.placements != axes.placements(Shard(0)) or x.requires_grad:
        return x[start:stop]
    held = axes.rows_of_all(len(x))
    wanted = [range(start + run.start, start + run.stop) for run in axes.rows_of_all(stop - start)]
    mine = held[axes.share]
    sends, receives = [_overlap(mine, run) for run in wanted], [_overlap(run, wanted[axes.share]) for run in held]
    sent = x.to_local()[max(start - mine.start, 0) : max(stop - mine.start, 0)]
    raw = sent.view(torch.uint8) if sent.dtype == torch.bool else sent
    received = functional.all_to_all(raw, axes.data.group(), receives, sends)
    return axes.from_own_rows(received.view(x.dtype), stop - start)


def _overlap(a: range, b: range) -> int:
    return max(min(a.stop, b.stop) - max(a.start, b.start), 0)
