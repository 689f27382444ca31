"""`DeviceProfile`: the few rates from which a kernel's time is modelled."""

from __future__ import annotations

import dataclasses
import json
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from shardmesh.collectives import Network

# The host's time in a model, as multiples of `op_time`, for an op that starts a kernel, for one that does not, and for
# a call of a Python function with its body. They were fitted on the jobs of `benchmarks.estimates` that say so.
_OP, _VIEW, _CALL = 2.1, 1.7, 0.1


class Kernel(NamedTuple):
    """One launch: it does `amount` of what the profile's field `rate` counts, and reads and writes `nbytes`."""

    rate: str
    amount: float
    nbytes: float


class HostWork(NamedTuple):
    """Ops that start a kernel, those that do not, and calls of Python functions."""

    ops: float = 0
    views: float = 0
    calls: float = 0


@dataclass(frozen=True)
class DeviceProfile:
    """How fast one kind of GPU works, for `estimate` and for choosing a mesh. Rates are for each second.

    `device_profile` gives one by its name, and `shardmesh measure` writes one for your own machines.

    Attributes:
        name: What the GPU is called.
        is_measured: Whether its rates were measured, and not scaled from a data sheet.
        memory: Its bytes.
        peak_flops: The data sheet's dense FLOPs in bfloat16, of which a utilization is a share.
        matmul: The FLOPs of large matmuls in 16 bits, under the load of training.
        fp8_matmul: The same in fp8.
        tf32_matmul: In float32, where TF32 is allowed.
        float32_matmul: In float32 otherwise.
        grouped_matmul: Those of experts.
        unaligned_matmul: In 16 bits, where a matrix's rows are no multiple of 16 bytes.
        attention: The FLOPs of causal or unmasked attention in 16 bits, forward and backward.
        masked_attention: The same with a mask or dropout.
        strided: The entries that a pointwise kernel goes through if it must broadcast, stride or cast.
        bandwidth: The bytes that kernels read and write.
        host_bandwidth: The bytes that pass between the host's memory and the GPU's.
        kernel_time: The seconds that the GPU takes for any kernel besides.
        op_time: The seconds that the host takes to start one, in a loop of the simplest ops with their gradients.
        network: The links between such GPUs.

    Example, in one process:
        >>> from dataclasses import replace
        >>> small = replace(device_profile("H100"), name="H100 with 40 GiB", memory=40 * 2**30, is_measured=False)
        >>> small.save("small.json")
        >>> print(isinstance(small, DeviceProfile), device_profile("small.json") == small)
        True True
    """

    name: str
    is_measured: bool
    memory: int
    peak_flops: float
    matmul: float
    fp8_matmul: float
    tf32_matmul: float
    float32_matmul: float
    grouped_matmul: float
    unaligned_matmul: float
    attention: float
    masked_attention: float
    strided: float
    bandwidth: float
    host_bandwidth: float
    kernel_time: float
    op_time: float
    network: Network

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if kind := {"name": str, "is_measured": bool, "network": Network}.get(name):
                if not isinstance(value, kind):
                    raise ValueError(f"a profile's {name} is a {kind.__name__}, not {value!r}")
            elif isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
                raise ValueError(f"a profile's {name} is a number above 0, not {value!r}")

    def save(self, path: str | os.PathLike[str]) -> None:
        """As JSON, which `device_profile` reads."""
        Path(path).write_text(json.dumps(dataclasses.asdict(self), indent=1) + "\n", encoding="utf-8")


def kernel_seconds(profile: DeviceProfile, kernel: Kernel) -> float:
    """Arithmetic and memory overlap, but not fully. Attention makes extra passes over its tensors, which do not."""
    working, moving = kernel.amount / getattr(profile, kernel.rate), kernel.nbytes / profile.bandwidth
    return profile.kernel_time + (working + moving if "attention" in kernel.rate else math.hypot(working, moving))


def host_seconds(profile: DeviceProfile, work: HostWork) -> float:
    return profile.op_time * (_OP * work.ops + _VIEW * work.views + _CALL * work.calls)


def read_profile(path: Path) -> DeviceProfile:
    try:
        fields: Any = json.loads(path.read_bytes())
        if not (isinstance(fields, dict) and isinstance(fields.get("network"), dict)):
            raise ValueError('it must be an object with one named "network" in it')
        fields["network"] = Network(**fields["network"])
        return DeviceProfile(**fields)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} is no profile as `shardmesh measure` writes one: {error}") from None
