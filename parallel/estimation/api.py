"""`estimate`: runs a job's own code as one rank of each candidate mesh, and reads the books."""

from __future__ import annotations

import math
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardmesh import collectives
from shardmesh.dtensor import DeviceMesh, init_device_mesh
from shardmesh.dtensor.autograd.plain_operands import without_values
from shardmesh.parallel.estimation.fake import USE_MESH_DEVICE, FakeDevice
from shardmesh.parallel.estimation.like_cuda import like_cuda
from shardmesh.parallel.estimation.report import Estimate, Estimates, describe, traffic
from shardmesh.parallel.estimation.steps import Steps
from shardmesh.parallel.estimation.timeline import MemoryTimeline

Setup = Callable[[DeviceMesh], tuple[nn.Module, Callable[[], object]]]


def estimate(setup: Setup, *meshes: Mapping[str, int], ranks: Iterable[int] = (0,), steps: int = 2) -> Estimates:
    """The memory, FLOPs and communication of a training step on GPUs, found in this process with no GPU.

    For each mesh and rank, this starts a job on the `dry` back end, calls `setup` and runs its step on fake tensors.

    Args:
        setup: Takes the mesh, and returns the model and a function of no arguments that runs one training step. It
            builds, splits and materializes the model and makes the optimizer as the real job does, on `mesh.device`.
        meshes: The candidates, each the sizes of its axes from the outermost, such as `{"dp": 64, "tp": 8}`.
        ranks: The ranks to describe; -1 is each mesh's last. Rank 0 has the largest of uneven shards.
        steps: How many to run. The second is the first with optimizer state and with FSDP's prefetching.

    Returns:
        A tuple that prints as a table, with one estimate for each mesh and rank. Each has `parameters`, `gradients`,
        `optimizer`, `activations` and `peak` in bytes, `flops`, and in `sent` the bytes for each axis.
    """
    if not callable(setup) or isinstance(setup, nn.Module):
        raise TypeError(
            f"setup is a function that builds the model for a mesh and returns (model, step); got a {_kind(setup)}"
        )
    if not meshes:
        raise TypeError('estimate needs at least one mesh, as in estimate(setup, {"dp": 64, "tp": 8})')
    if type(steps) is not int or steps < 1:
        raise ValueError(f"steps must be a positive integer, not {steps!r}")
    chosen = list(ranks) if isinstance(ranks, Iterable) else ranks
    jobs = [(mesh, rank) for mesh in map(_checked_mesh, meshes) for rank in _checked_ranks(chosen, mesh)]
    if collectives.is_initialized() or dist.is_initialized():
        raise RuntimeError(
            "estimate starts jobs of its own, but this process is already in one. Call it before making any mesh or "
            "process group; collectives.shutdown() leaves a dry job or a job of one rank"
        )
    results = []
    for mesh, rank in jobs:
        try:
            results.append(_estimate_rank(setup, mesh, rank, steps))
        except Exception as error:
            error.add_note(f"while estimating rank {rank} of the mesh {describe(mesh)}")
            frames = traceback.walk_tb(error.__traceback__)
            if any(frame.f_globals.get("__package__") == "torch.cuda" for frame, _ in frames):
                error.add_note(USE_MESH_DEVICE)
            raise
    return Estimates(results)


def _kind(value: object) -> str:
    return type(value).__name__


def _checked_mesh(mesh: Any) -> dict[str, int]:
    if not isinstance(mesh, Mapping):
        raise TypeError(
            f'each mesh is an argument of its own, and a dict of sizes such as {{"dp": 64, "tp": 8}}; got {mesh!r}'
        )
    if not mesh or not all(isinstance(name, str) and type(size) is int and size > 0 for name, size in mesh.items()):
        raise ValueError(f"a mesh gives each axis a name and a positive integer size; got {mesh!r}")
    return dict(mesh)


def _checked_ranks(ranks: Any, mesh: dict[str, int]) -> list[int]:
    size = math.prod(mesh.values())
    if not (isinstance(ranks, list) and ranks and all(type(rank) is int and -size <= rank < size for rank in ranks)):
        raise ValueError(f"ranks is a list of some of the {size} ranks of the mesh {describe(mesh)}; got {ranks!r}")
    return list(dict.fromkeys(rank % size for rank in ranks))


@contextmanager
def _dry_job(mesh: dict[str, int], rank: int) -> Iterator[DeviceMesh]:
    collectives.init("dry", rank=rank, world_size=math.prod(mesh.values()))
    try:
        yield init_device_mesh("cpu", tuple(mesh.values()), mesh_dim_names=tuple(mesh))
    finally:
        collectives.shutdown()


def _estimate_rank(setup: Setup, sizes: dict[str, int], rank: int, count: int) -> Estimate:
    timeline = MemoryTimeline()
    device = FakeDevice(timeline)
    with (
        torch.random.fork_rng(devices=[]),
        torch.compiler.set_stance("force_eager"),
        like_cuda(),
        without_values(),
        device.running(),
        _dry_job(sizes, rank) as mesh,
    ):
        model, step = _checked_job(setup(mesh))
        steps = Steps(model, device)
        for _ in range(count):
            records: list[collectives.Record] = []
            with collectives.observe(records.append):
                steps.run(step)
        timeline.close()

    def most(kind: str, moments: list[int]) -> int:
        return max((timeline.held(moment)[kind] for moment in moments), default=0)

    peaks, last = timeline.peaks(), timeline.held(timeline.now)
    peak = max(peaks.values(), key=lambda each: each.nbytes)
    sent, counts = traffic(records, sizes)
    return Estimate(
        mesh=sizes,
        rank=rank,
        parameters=last["parameters"],
        gradients=most("gradients", steps.after_backward),
        optimizer=last["optimizer"],
        activations=most("activations", steps.before_backward),
        peak=peak.nbytes,
        at_peak=timeline.held(peak.moment),
        peaks={phase: each.nbytes for phase, each in peaks.items()},
        host=max(each.nbytes for each in timeline.peaks(on_host=True).values()),
        flops=device.flops,
        sent=sent,
        collectives=counts,
    )


def _checked_job(job: Any) -> tuple[nn.Module, Callable[[], object]]:
    model, step = job if isinstance(job, tuple) and len(job) == 2 else (None, None)
    if not isinstance(model, nn.Module) or not callable(step) or isinstance(step, nn.Module):
        got = f"({', '.join(map(_kind, job))})" if isinstance(job, tuple) else f"a {_kind(job)}"
        raise TypeError(f"setup must return (model, step), where step() runs one training step; it returned {got}")
    return model, step
