"""The estimate's results, and the table that compares them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from shardmesh.collectives import Record


@dataclass(frozen=True)
class Estimate:
    """One rank of one mesh. Sizes are bytes of the GPU's memory, except for `host`.

    Attributes:
        mesh: The size of each axis.
        rank: The rank that this describes.
        parameters: Its share of the parameters and buffers.
        gradients: Their gradients, when backward has ended.
        optimizer: The optimizer's state.
        activations: What the forward pass made and still holds when backward begins.
        peak: The most that is allocated at once during the steps, as `torch.cuda.max_memory_allocated` counts it.
        at_peak: What the peak consists of.
        peaks: The most in each of "forward", "backward" and "optimizer".
        host: The most host memory that offloaded shards, their gradients and their optimizer take.
        flops: Of the matrix products, convolutions and attention in the last step.
        sent: The bytes that the rank sends along each axis in the last step.
        collectives: How many it joins in that step, by axis and kind.
    """

    mesh: dict[str, int]
    rank: int
    parameters: int
    gradients: int
    optimizer: int
    activations: int
    peak: int
    at_peak: dict[str, int]
    peaks: dict[str, int]
    host: int
    flops: int
    sent: dict[str, int]
    collectives: dict[str, dict[str, int]]


class Estimates(tuple[Estimate, ...]):
    """An `Estimate` for each mesh and rank. It prints as a table."""

    def __repr__(self) -> str:
        sizes = ["parameters", "gradients", "optimizer", "activations", "peak"] + ["host"] * any(e.host for e in self)
        axes = list(dict.fromkeys(axis for each in self for axis in each.sent))
        rows = [["mesh", "rank", *sizes, "FLOPs", *(f"sent on {axis}" for axis in axes)]]
        for each in self:
            row = [describe(each.mesh), str(each.rank), *(_bytes(getattr(each, size)) for size in sizes)]
            row.append(_scaled(each.flops, 1000, ("", "k", "M", "G", "T", "P")))
            rows.append(row + [_bytes(each.sent[axis]) if axis in each.sent else "-" for axis in axes])
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        return "\n".join("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows)


def describe(mesh: dict[str, int]) -> str:
    return " ".join(f"{axis}={size}" for axis, size in mesh.items())


def _bytes(count: int) -> str:
    return _scaled(count, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))


def _scaled(count: int, base: int, units: tuple[str, ...]) -> str:
    power = sum(count >= base**power for power in range(1, len(units)))
    return f"{count / base**power:.{2 if power else 0}f} {units[power]}".rstrip()


def traffic(records: Iterable[Record], mesh: dict[str, int]) -> tuple[dict[str, int], dict[str, dict[str, int]]]:
    """The bytes sent and the collectives, by axis. A group that spans several axes is named as in "dp+tp"."""
    sent = dict.fromkeys(mesh, 0)
    counts: dict[str, dict[str, int]] = {axis: {} for axis in mesh}
    names: dict[tuple[int, ...], str] = {}
    for record in records:
        if (ranks := record.group.ranks) not in names:
            places = np.unravel_index(ranks, tuple(mesh.values()))
            names[ranks] = "+".join(axis for axis, at in zip(mesh, places, strict=True) if at.min() != at.max())
        axis = names[ranks]
        sent[axis] = sent.get(axis, 0) + _sent(record)
        kinds = counts.setdefault(axis, {})
        kinds[record.kind] = kinds.get(record.kind, 0) + 1
    return sent, counts


def _sent(record: Record) -> int:
    """What one rank sends if the collective runs as a ring, on average where the ranks' parts differ."""
    size, nbytes = record.group.size, record.nbytes
    if record.kind in ("send", "recv"):
        return nbytes if record.kind == "send" else 0
    return nbytes * (size - 1) * (2 if record.kind == "all_reduce" else 1) // size
