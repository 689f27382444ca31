"""Measures a profile: each rate on a kernel that is large enough to show it, and the links by all-gathers."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardmesh.collectives import Group, Network
from shardmesh.collectives.control import values_of
from shardmesh.parallel import torch_private as private
from shardmesh.parallel.hardware.profile import DeviceProfile
from shardmesh.parallel.hardware.shipped import CPU, H100, capacity, profile_for
from shardmesh.parallel.nodes import ranks_in_a_node

_CHAIN = 200


class _Bench:
    """`seconds` is how long it runs each kernel for."""

    def __init__(self, device: torch.device, seconds: float) -> None:
        self.device, self.seconds, self.is_gpu = device, seconds, device.type == "cuda"
        self.side, self.dtype = (8192, torch.bfloat16) if self.is_gpu else (256, torch.float32)

    def noise(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """A GPU multiplies zeros faster."""
        return torch.randn(shape, device=self.device, dtype=dtype or self.dtype)

    def repeated(self, work: Callable[[], object], count: int) -> float:
        torch.cuda.synchronize(self.device) if self.is_gpu else None
        start = time.perf_counter()
        for _ in range(count):
            work()
        torch.cuda.synchronize(self.device) if self.is_gpu else None
        return (time.perf_counter() - start) / count

    def time(self, work: Callable[[], object], longer: float = 1) -> float:
        self.repeated(work, 2)
        count = math.ceil(longer * self.seconds / 3 / self.repeated(work, 1))
        return statistics.median(self.repeated(work, count) for _ in range(3))

    def under_load(self, flops: float, work: Callable[[], object]) -> float:
        """A GPU's clock falls under a lasting load. In training, about a fifth of the time is not arithmetic."""
        x = self.noise(self.side, self.side)
        filler = partial(torch.add, x, x)
        each = self.time(filler, 0.2)
        count = max(round(self.time(work, 0.2) / 4 / each), 1)
        return flops / max(self.time(lambda: (work(), *(filler() for _ in range(count))), 4) - count * each, each)

    def matmul(self, dtype: torch.dtype | None = None, odd: int = 0) -> tuple[float, Callable[[], object]]:
        side = self.side // (2 if dtype or odd else 1)
        x, weight = self.noise(side, side, dtype=dtype), self.noise(side + odd, side, dtype=dtype)
        return 2 * side**3, partial(F.linear, x, weight)

    def float32_matmul(self, precision: str) -> float:
        (flops, work), settings = self.matmul(torch.float32), torch.backends.cuda.matmul
        before, settings.fp32_precision = settings.fp32_precision, precision
        try:
            return flops / self.time(work)
        finally:
            settings.fp32_precision = before

    def fp8_matmul(self) -> float:
        x, scale = (
            self.noise(self.side, self.side).to(torch.float8_e4m3fn),
            torch.ones(self.side, 1, device=self.device),
        )
        return self.under_load(
            2 * self.side**3, partial(private.scaled_mm, x, x.t(), scale, scale.t(), out_dtype=self.dtype)
        )

    def grouped_matmul(self) -> float:
        x, weights = self.noise(65536, 2048), self.noise(8, 2048, 2048)
        ends = torch.arange(1, 9, dtype=torch.int32, device=self.device) * 8192
        return self.under_load(2 * x.numel() * 2048, partial(private.grouped_mm, x, weights.mT, ends))

    def attention(self, is_masked: bool) -> float:
        """The rows are so long that the passes over memory take next to nothing."""
        length, heads = (self.side * 2, 8) if is_masked else (self.side * 4, 8 if self.is_gpu else 1)
        inputs = query, key, value = [self.noise(1, heads, length, 128).requires_grad_() for _ in range(3)]
        mask = self.noise(1, 1, length, length) if is_masked else None

        def work() -> None:
            out = F.scaled_dot_product_attention(query, key, value, mask, is_causal=not is_masked)
            torch.autograd.grad(out, inputs, query.detach())

        return self.under_load(14 * heads * length**2 * 128 / (1 if is_masked else 2), work)

    def memory(self) -> dict[str, float]:
        rows = self.side * 2 if self.is_gpu else 1 << 14
        x, y, column = self.noise(rows, self.side), self.noise(rows, self.side), self.noise(rows, 1)
        bandwidth = 3 * x.nbytes / self.time(partial(torch.add, x, y, out=y))
        whole, moving = self.time(partial(torch.mul, x, column, out=y)), 2 * x.nbytes / bandwidth
        host = torch.zeros_like(x, device="cpu", pin_memory=self.is_gpu)
        return {
            "bandwidth": bandwidth,
            "strided": x.numel() / math.sqrt(max(whole**2 - moving**2, whole**2 / 100)),
            "host_bandwidth": x.nbytes / self.time(partial(y.copy_, host, non_blocking=True)),
        }

    def op_time(self) -> float:
        x = torch.ones(8, device=self.device, requires_grad=True)

        def chain() -> None:
            math.prod([x] * _CHAIN, start=x).sum().backward()

        # Each link is a product, its two gradients and their sum.
        with torch.autograd.set_multithreading_enabled(False):
            return self.time(chain, 2) / (4 * _CHAIN)

    def kernel_time(self) -> float:
        x, graph = torch.ones(8, device=self.device), torch.cuda.CUDAGraph()
        math.prod([x] * _CHAIN, start=x)
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            math.prod([x] * _CHAIN, start=x)
        return self.time(graph.replay) / _CHAIN


def measure_device(device: torch.device, seconds: float) -> DeviceProfile:
    """The network, and the peak FLOPs if those are known, are the shipped profile's."""
    bench = _Bench(device, seconds)
    name = torch.cuda.get_device_name(device) if bench.is_gpu else CPU.name
    known, generation = profile_for(name), torch.cuda.get_device_capability(device) if bench.is_gpu else (0, 0)
    rates: dict[str, Any] = {"op_time": bench.op_time(), **bench.memory()}
    flops, work = bench.matmul()
    burst, matmul = flops / bench.time(work, 0.2), bench.under_load(flops, work)
    flops, work = bench.matmul(odd=1)
    rates |= {"matmul": matmul, "unaligned_matmul": flops / bench.time(work)}
    rates |= {"float32_matmul": bench.float32_matmul("ieee"), "tf32_matmul": bench.float32_matmul("tf32")}
    rates |= {"attention": bench.attention(False), "masked_attention": bench.attention(True)}
    rates["fp8_matmul"] = bench.fp8_matmul() if generation >= (8, 9) else matmul
    rates["grouped_matmul"] = bench.grouped_matmul() if generation[0] in (9, 10) else matmul
    rates["kernel_time"] = bench.kernel_time() if bench.is_gpu else CPU.kernel_time
    rates["peak_flops"] = known.peak_flops if known and bench.is_gpu else burst
    return replace(known or H100, name=name, is_measured=True, memory=capacity(device), **rates)


def measure_network(world: Group, device: torch.device, usual: Network) -> Network:
    """Every rank calls it. All send at once, as in training. A link that this job lacks stays as in `usual`."""
    bench, node = _Bench(device, 0), ranks_in_a_node(world)
    place = world.rank % node

    def all_gather(group: Group, nbytes: int) -> float:
        whole = torch.zeros(group.size, max(nbytes // group.size, 1), dtype=torch.uint8, device=device)
        work = partial(group.all_gather, whole.view(-1), whole[group.rank].clone())
        bench.repeated(work, 2)
        world.barrier()
        return float(max(values_of(world, bench.repeated(work, 5 if nbytes else 50))))

    inside, between = world.subgroup(world.ranks[world.rank - place :][:node]), world.subgroup(world.ranks[place::node])
    found: dict[str, Any] = {"latency": all_gather(inside if node > 1 else between, 0), "ranks_per_node": node}
    nbytes = 1 << (28 if bench.is_gpu else 22)
    for name, group in (("within_node", inside), ("between_nodes", between)):
        if group.size > 1:
            seconds = all_gather(group, nbytes)
            found[name] = nbytes * (group.size - 1) / group.size / max(seconds - found["latency"], seconds / 2)
    return replace(usual, **found)
