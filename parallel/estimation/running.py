"""Runs a job's own code as one rank, on a device that is faked, and reads the books."""

from __future__ import annotations

import math
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import chain
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import nn

from shardmesh import collectives
from shardmesh.dtensor import DeviceMesh, init_device_mesh
from shardmesh.dtensor.autograd.plain_operands import without_values
from shardmesh.parallel.engine import forgetting_pipelines
from shardmesh.parallel.estimation import own_kernels
from shardmesh.parallel.estimation.report import Estimate, traffic
from shardmesh.parallel.estimation.steps import Steps
from shardmesh.parallel.estimation.streams import Links, side_streams
from shardmesh.parallel.hardware.profile import DeviceProfile
from shardmesh.parallel.simulation.fake import USE_MESH_DEVICE, FakeDevice
from shardmesh.parallel.simulation.like_cuda import like_cuda
from shardmesh.parallel.simulation.recording import Event
from shardmesh.parallel.simulation.timeline import MemoryTimeline
from shardmesh.parallel.tables import describe

Setup = Callable[[DeviceMesh], tuple[nn.Module, Callable[[], object]]]


class Run(NamedTuple):
    """The estimate without its times, and what the last step did."""

    row: Estimate
    events: list[Event]
    model_flops: float


def run_rank(setup: Setup, sizes: dict[str, int], rank: int, count: int, profile: DeviceProfile) -> Run:
    device = FakeDevice(MemoryTimeline())
    with _explaining(sizes, rank), _standing_in(device, profile), _dry_job(sizes, rank, profile.network) as mesh:
        model, step = _checked_job(setup(mesh))
        steps = Steps(model, device)
        for left in reversed(range(count)):
            records: list[collectives.Record] = []
            with collectives.observe(records.append), nullcontext() if left else device.recording.anew():
                steps.run(step)
        device.timeline.close()
    return Run(_books(steps, records, sizes, rank), device.recording.events, device.model_flops)


@contextmanager
def _explaining(sizes: dict[str, int], rank: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"while estimating rank {rank} of the mesh {describe(sizes)}")
        frames = traceback.walk_tb(error.__traceback__)
        if any(frame.f_globals.get("__package__") == "torch.cuda" for frame, _ in frames):
            error.add_note(USE_MESH_DEVICE)
        raise


@contextmanager
def _standing_in(device: FakeDevice, profile: DeviceProfile) -> Iterator[None]:
    links = Links(device.recording)
    replacements = chain(
        links.replacements(),
        side_streams(device.recording),
        own_kernels.compiler(device),
        own_kernels.kernels(device),
        own_kernels.device_itself(device, profile),
    )
    with (
        ExitStack() as stack,
        torch.random.fork_rng(devices=[]),
        torch.compiler.set_stance("force_eager"),
        collectives.observe(links.note),
        forgetting_pipelines(),
        like_cuda(),
        without_values(),
        device.running(),
    ):
        for replacement in replacements:
            stack.enter_context(mock.patch.object(*replacement))
        yield


@contextmanager
def _dry_job(mesh: dict[str, int], rank: int, network: collectives.Network) -> Iterator[DeviceMesh]:
    collectives.init("dry", rank=rank, world_size=math.prod(mesh.values()), network=network)
    try:
        yield init_device_mesh("cpu", tuple(mesh.values()), mesh_dim_names=tuple(mesh))
    finally:
        collectives.shutdown()


def _books(steps: Steps, records: list[collectives.Record], sizes: dict[str, int], rank: int) -> Estimate:
    timeline = steps.timeline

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
        flops=steps.device.flops,
        sent=sent,
        collectives=counts,
    )


def _checked_job(job: Any) -> tuple[nn.Module, Callable[[], object]]:
    model, step = job if isinstance(job, tuple) and len(job) == 2 else (None, None)
    if not isinstance(model, nn.Module) or not callable(step) or isinstance(step, nn.Module):
        got = f"({', '.join(map(_kind, job))})" if isinstance(job, tuple) else f"a {_kind(job)}"
        raise TypeError(f"setup must return (model, step), where step() runs one training step; it returned {got}")
    return model, step


def _kind(value: object) -> str:
    return type(value).__name__
