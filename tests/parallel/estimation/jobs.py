"""Small jobs to estimate, and the same jobs measured for real on the CPU."""

import gc
import math

import torch
from torch import nn

from shardmesh import collectives
from shardmesh.dtensor import init_device_mesh
from shardmesh.parallel import estimate


def trained(model, mesh, loss, optimizer=torch.optim.AdamW, **options):
    """The end of a setup. `loss` takes no arguments."""
    model.to_empty(device=mesh.device)
    optimizer = optimizer(model.parameters(), **options)

    def step():
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    return model, step


def mlps(count, width, inner):
    def block():
        return nn.Sequential(nn.Linear(width, inner, bias=False), nn.ReLU(), nn.Linear(inner, width, bias=False))

    with torch.device("meta"):
        return nn.Sequential(*(block() for _ in range(count)))


def of_function(function, *shapes, dtype=torch.float32):
    """The estimate of one forward and backward of `function`, whose arguments are parameters of these shapes."""

    def setup(mesh):
        model = nn.ParameterList(torch.empty(shape, dtype=dtype, device=mesh.device) for shape in shapes)
        return model, lambda: function(*model).sum().backward()

    return estimate(setup, {"dp": 1}, steps=1)[0]


def measured_peak(setup, sizes, rank=0):
    """The most that torch's CPU allocator holds during two real steps, with each block rounded as CUDA's does."""
    collectives.init("dry", rank=rank, world_size=math.prod(sizes.values()))
    gc.disable()  # The profiler would also report the freeing of an earlier run's garbage.
    try:
        with (
            # With AVX-512, oneDNN takes the bf16 matmuls, and scratch space that a GPU does not need.
            torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
            torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile,
        ):
            model, step = setup(init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes)))
            with torch.no_grad():
                for tensor in (*model.parameters(), *model.buffers()):
                    tensor.zero_()
            with torch.profiler.record_function("steps"):
                step()
                step()
    finally:
        gc.enable()
    collectives.shutdown()
    total, peak, started = 0, 0, False
    for event in sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns()):
        started |= event.name() == "steps"
        if event.name() == "[memory]":
            total += math.copysign(-(-abs(event.nbytes()) // 512) * 512, event.nbytes())
            peak = max(peak, total * started)
    return peak
