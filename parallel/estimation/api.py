"""`estimate`: runs a job's own code as one rank of each candidate mesh, and times what it did."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch.distributed as dist
from torch import nn

from shardmesh import collectives
from shardmesh.parallel.estimation.replay import step_seconds
from shardmesh.parallel.estimation.report import Estimate, Estimates
from shardmesh.parallel.estimation.running import Run, Setup, run_rank
from shardmesh.parallel.hardware.profile import DeviceProfile
from shardmesh.parallel.hardware.shipped import device_profile, on_network
from shardmesh.parallel.tables import describe


def estimate(
    setup: Setup,
    *meshes: Mapping[str, int],
    ranks: Iterable[int] = (0,),
    steps: int = 2,
    profile: str | os.PathLike[str] | DeviceProfile = "H100",
    network: collectives.Network | None = None,
) -> Estimates:
    """The time, memory, FLOPs and communication of a training step on GPUs, found in this process with no GPU.

    For each mesh and rank, this starts a job on the `dry` back end, calls `setup` and runs its step on fake tensors.

    Args:
        setup: Takes the mesh, and returns the model and a function of no arguments that runs one training step. It
            builds, splits and materializes the model and makes the optimizer as the real job does, on `mesh.device`.
        meshes: The candidates, each the sizes of its axes from the outermost, such as `{"dp": 64, "tp": 8}`.
        ranks: The ranks to describe; -1 is each mesh's last. Rank 0 has the largest of uneven shards.
        steps: How many to run. The second is the first with optimizer state and with FSDP's prefetching.
        profile: The GPU: its name, a file of `shardmesh measure`, or a `DeviceProfile`.
        network: The links between the ranks. By default the profile's.

    Returns:
        A tuple that prints as a table, with one estimate for each mesh and rank. Each has `parameters`, `gradients`,
        `optimizer`, `activations` and `peak` in bytes, `flops`, and in `sent` the bytes for each axis. Its `step` and
        `exposed` communication are in seconds, and a pipeline's `idle` time and the `utilization` are shares.

    Example, in one process:
        >>> def setup(mesh):
        ...     with torch.device("meta"):
        ...         model = nn.Sequential(*(nn.Linear(4096, 4096, bias=False) for _ in range(4)))
        ...     parallelize(model, mesh).to_empty(device=mesh.device)
        ...     optimizer = torch.optim.AdamW(model.parameters())
        ...
        ...     def step():
        ...         model(torch.randn(64, 4096, device=mesh.device)).sum().backward()
        ...         optimizer.step()
        ...         optimizer.zero_grad()
        ...
        ...     return model, step
        >>> for each in estimate(setup, {"dp": 8}, {"dp": 64}):
        ...     print(each.mesh, each.parameters // 2**20, each.optimizer // 2**20)  # MiB on one rank.
        {'dp': 8} 32 64
        {'dp': 64} 4 8
    """
    if not callable(setup) or isinstance(setup, nn.Module):
        got = type(setup).__name__
        raise TypeError(f"setup is a function that builds the model for a mesh and returns (model, step); got a {got}")
    if not meshes:
        raise TypeError('estimate needs at least one mesh, as in estimate(setup, {"dp": 64, "tp": 8})')
    if type(steps) is not int or steps < 1:
        raise ValueError(f"steps must be a positive integer, not {steps!r}")
    chosen = list(ranks) if isinstance(ranks, Iterable) else ranks
    jobs = [(mesh, _checked_ranks(chosen, mesh)) for mesh in map(_checked_mesh, meshes)]
    profile = on_network(device_profile(profile), network)
    if collectives.is_initialized() or dist.is_initialized():
        raise RuntimeError(
            "estimate starts jobs of its own, but this process is already in one. Call it before making any mesh or "
            "process group; collectives.shutdown() leaves a dry job or a job of one rank"
        )
    results = []
    for mesh, wanted in jobs:
        run = cache(partial(run_rank, setup, mesh, count=steps, profile=profile))
        results += [_timed(rank, run, mesh, profile) for rank in wanted]
    return Estimates(results)


def _timed(rank: int, run: Callable[[int], Run], mesh: dict[str, int], profile: DeviceProfile) -> Estimate:
    """A rank waits for the other stages of its pipeline, so those are run too."""
    row, events, model_flops = run(rank)
    stride = math.prod(list(mesh.values())[list(mesh).index("pp") + 1 :]) if "pp" in mesh else 1
    first = rank - rank // stride % mesh.get("pp", 1) * stride
    stages = range(first, first + mesh.get("pp", 1) * stride, stride)
    alone = step_seconds({rank: events}, profile)
    step = max(step_seconds({each: run(each).events for each in stages}, profile), alone) if stages[1:] else alone
    exposed = alone - step_seconds({rank: events}, profile, has_network=False)
    utilization = model_flops / profile.peak_flops / step
    return replace(row, step=step, exposed=exposed, idle=1 - alone / step, utilization=utilization)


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
