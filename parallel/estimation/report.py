"""The estimate's results, and the table that compares them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from shardmesh.collectives import Record
from shardmesh.parallel.tables import as_bytes, as_seconds, as_table, describe, scaled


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
        step: The seconds that the step takes. In a pipeline, until all stages have ended.
        exposed: Those of them that this rank would not need if the network took no time.
        idle: The share of the step for which it waits for other stages.
        utilization: Its FLOPs without recomputation, as a share of what the device could do in the step.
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
    # The host's count of calls differs a little between runs, so rows are equal without their times.
    step: float = field(default=0.0, compare=False)
    exposed: float = field(default=0.0, compare=False)
    idle: float = field(default=0.0, compare=False)
    utilization: float = field(default=0.0, compare=False)


class Estimates(tuple[Estimate, ...]):
    """An `Estimate` for each mesh and rank. It prints as a table."""

    def __repr__(self) -> str:
        sizes = ["parameters", "gradients", "optimizer", "activations", "peak"] + ["host"] * any(e.host for e in self)
        axes = list(dict.fromkeys(axis for each in self for axis in each.sent))
        times = ["step", "exposed", *["idle"] * any(each.idle for each in self), "MFU"]
        rows = [["mesh", "rank", *sizes, "FLOPs", *(f"sent on {axis}" for axis in axes), *times]]
        for each in self:
            row = [describe(each.mesh), str(each.rank), *(as_bytes(getattr(each, size)) for size in sizes)]
            row.append(scaled(each.flops, 1000, ("", "k", "M", "G", "T", "P")))
            row += [as_bytes(each.sent[axis]) if axis in each.sent else "-" for axis in axes]
            shown = {"step": as_seconds(each.step), "exposed": as_seconds(each.exposed)}
            shown |= {"idle": f"{each.idle:.0%}", "MFU": f"{each.utilization:.0%}"}
            rows.append(row + [shown[name] for name in times])
        return as_table(rows)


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
