"""`Meter`: a training loop's speed and memory, for one line of its log."""

from __future__ import annotations

import resource
import time
from dataclasses import dataclass

import torch
from torch import nn

from shardmesh.parallel.hardware.shipped import profile_for
from shardmesh.parallel.training.plan import plan_of


def peak_teraflops(device_name: str) -> float | None:
    profile = profile_for(device_name)
    return None if profile is None else profile.peak_flops / 1e12


@dataclass(frozen=True)
class Reading:
    """What a `Meter` measured. It prints as one line.

    Attributes:
        seconds: Since the reading before.
        tokens_per_second: Over all ranks, with padding. A row with no tokens, such as an image, counts as one.
        utilization: The model's FLOPs as a share of what the devices could do; None if either is unknown.
        peak_memory: The most bytes that this rank has held so far: on its GPU, or else as a process.
    """

    seconds: float
    tokens_per_second: float
    utilization: float | None
    peak_memory: int

    def __str__(self) -> str:
        share = "" if self.utilization is None else f"  MFU {self.utilization:.1%}"
        return f"{self.tokens_per_second:,.0f} tokens/s{share}  peak {self.peak_memory / 2**30:.2f} GiB"


class Meter:
    """Measures a training loop's tokens a second, its use of the devices' FLOPs, and its peak memory.

    It counts what a parallelized model is called with. It never communicates, so one rank alone may read it.

    With `local_batches`, it takes the other ranks' batches to be as large as this rank's.

    Args:
        model: One that `parallelize` returned.
        peak_flops: One device's FLOPs a second. By default that of its profile, if one is shipped, in bfloat16.
        flops_per_token: For forward and backward. By default they are counted in the example that `parallelize` got,
            and scaled to each batch's length. Causal attention counts half, and recomputation does not count.

    Example:
        >>> model = parallelize(nn.Embedding(50, 8), mesh)
        >>> meter = Meter(model)
        >>> model(torch.randint(50, (4, 16))).sum().backward()
        >>> reading = meter.read()
        >>> print("step 1:", reading)
        step 1: ... tokens/s  peak ... GiB
        >>> print(round(reading.tokens_per_second * reading.seconds))  # The tokens of both ranks.
        64
    """

    def __init__(
        self, model: nn.Module, *, peak_flops: float | None = None, flops_per_token: float | None = None
    ) -> None:
        plan = plan_of(model)
        self._program, self._flops, self._flops_per_token = plan._program, plan._flops, flops_per_token
        self._device = self._program.axes.everyone.device
        name = torch.cuda.get_device_name(self._device) if self._device.type == "cuda" else ""
        known = peak_teraflops(name)
        self._peak = peak_flops or (known and 1e12 * known)
        self._seen, self._since = dict(self._program.rows_seen), self._now()

    def _now(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return time.perf_counter()

    def read(self) -> Reading:
        """For the time since the last reading, or since the meter was made. It waits for the device."""
        before, self._seen = self._seen, dict(self._program.rows_seen)
        began, self._since = self._since, self._now()
        seconds = self._since - began
        rows = {kind: count - before.get(kind, 0) for kind, count in self._seen.items()}
        tokens = sum(count * length for (length, _), count in rows.items())
        flops = None if self._flops is None else sum(count * self._flops.of_row(*kind) for kind, count in rows.items())
        flops = flops if self._flops_per_token is None else tokens * self._flops_per_token
        possible = self._peak and self._peak * self._program.axes.everyone.size() * seconds
        utilization = flops / possible if possible and flops is not None else None
        return Reading(seconds, tokens / seconds, utilization, self._peak_memory())

    def _peak_memory(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
