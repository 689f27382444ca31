"""The profiles of common GPUs. Those that were not measured are the H100's, scaled by their makers' data sheets."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

import torch

from shardmesh.collectives import Network
from shardmesh.parallel.hardware.profile import DeviceProfile, read_profile

GIB = 2**30
# The share of a device's memory that blocks may fill. The rest is left to the allocator's gaps, to NCCL and to the code
# around the blocks.
USABLE = 0.85

H100 = DeviceProfile(
    name="H100",
    is_measured=True,
    memory=85017493504,
    peak_flops=989e12,
    matmul=718e12,
    fp8_matmul=1213e12,
    tf32_matmul=357e12,
    float32_matmul=51.1e12,
    grouped_matmul=605e12,
    unaligned_matmul=97e12,
    attention=565e12,
    masked_attention=303e12,
    strided=460e9,
    bandwidth=3.08e12,
    host_bandwidth=44.5e9,
    kernel_time=1.0e-6,
    op_time=8.9e-6,
    network=Network(),
)
H200 = replace(
    H100,
    name="H200",
    memory=150109880320,
    matmul=708e12,
    fp8_matmul=1223e12,
    tf32_matmul=352e12,
    float32_matmul=50.3e12,
    grouped_matmul=621e12,
    unaligned_matmul=94e12,
    attention=576e12,
    masked_attention=308e12,
    strided=445e9,
    bandwidth=4.36e12,
    host_bandwidth=55.5e9,
    kernel_time=0.9e-6,
    op_time=8.7e-6,
)
_H100_BANDWIDTH = 3.35e12
_IN_16_BITS = ("matmul", "grouped_matmul", "unaligned_matmul", "attention", "masked_attention")
_PCIE_4, _PCIE_5 = Network(within_node=20e9, between_nodes=10e9), Network(within_node=40e9, between_nodes=20e9)
_NVLINK_3 = Network(within_node=240e9, between_nodes=22e9)


def _scaled(name: str, gib: float, tflops: float, float32: float, bandwidth: float, network: Network) -> DeviceProfile:
    """From the TFLOPs in bfloat16 and in float32, and the TB a second."""
    faster, wider = tflops * 1e12 / H100.peak_flops, bandwidth * 1e12 / _H100_BANDWIDTH
    rates = {rate: getattr(H100, rate) * faster for rate in (*_IN_16_BITS, "fp8_matmul", "tf32_matmul", "peak_flops")}
    rates |= {rate: getattr(H100, rate) * float32 / 67 for rate in ("float32_matmul", "strided")}
    rates["fp8_matmul"] = rates["matmul" if name.startswith("A100") else "fp8_matmul"]  # It has none.
    rates["bandwidth"] = H100.bandwidth * wider
    return replace(H100, name=name, is_measured=False, memory=int(gib * GIB), network=network, **rates)


# One core, and ranks that share a host. It only has to put layouts in a sensible order.
CPU = replace(
    H100,
    name="CPU",
    is_measured=False,
    memory=8 * GIB,
    **dict.fromkeys((*_IN_16_BITS, "fp8_matmul", "tf32_matmul", "float32_matmul", "peak_flops"), 50e9),  # type: ignore[arg-type]
    strided=1e9,
    bandwidth=10e9,
    network=Network(within_node=1e9, between_nodes=1e9, latency=300e-6),
)
PROFILES = {
    each.name: each
    for each in (
        H100,
        _scaled("H100 PCIe", 79, 756, 51, 2.0, _PCIE_5),
        _scaled("H100 NVL", 93, 835, 60, 3.9, _PCIE_5),
        H200,
        _scaled("H200 NVL", 139.8, 835, 60, 4.8, _PCIE_5),
        _scaled("B200", 178, 2250, 75, 7.7, Network(within_node=720e9)),
        _scaled("A100", 79, 312, 19.5, 2.04, _NVLINK_3),
        _scaled("A100 40GB", 39.4, 312, 19.5, 1.56, _NVLINK_3),
        _scaled("A100 PCIe", 79, 312, 19.5, 1.94, _PCIE_4),
        _scaled("L40S", 44.4, 362, 91.6, 0.86, _PCIE_4),
        _scaled("RTX 4090", 23.5, 165, 82.6, 1.01, _PCIE_4),
        CPU,
    )
}


def _words(name: str) -> set[str]:
    return set(name.upper().replace("-", " ").split())


def profile_for(device_name: str) -> DeviceProfile | None:
    """For a name such as CUDA gives: the profile that has the most of its words, and no other."""
    fitting = [each for each in reversed(PROFILES.values()) if _words(each.name) <= _words(device_name)]
    return max(fitting, key=lambda each: len(_words(each.name)), default=None)


def device_profile(name: str | os.PathLike[str] | DeviceProfile) -> DeviceProfile:
    """The profile that is shipped for a GPU such as "H100" or "A100", or the one in a file of `shardmesh measure`.

    Example, in one process:
        >>> for profile in map(device_profile, ["H100", "A100"]):
        ...     print(profile.name, round(profile.memory / 2**30), profile.is_measured)
        H100 79 True
        A100 79 False
    """
    if isinstance(name, DeviceProfile):
        return name
    if not isinstance(name, str | os.PathLike):
        raise TypeError(f"profile is a GPU's name, a file's path or a DeviceProfile; got {name!r}")
    named = (each for each in PROFILES.values() if isinstance(name, str) and _words(each.name) == _words(name))
    if (found := next(named, None)) is not None:
        return found
    if not Path(name).is_file():
        raise ValueError(
            f"{os.fspath(name)!r} is no file, and none of the profiles that are shipped: {', '.join(PROFILES)}. "
            "`shardmesh measure` writes one for your GPU"
        )
    return read_profile(Path(name))


def capacity(device: torch.device) -> int:
    """The bytes of a GPU, or a CPU rank's share of the host's."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def on_network(profile: DeviceProfile, network: Network | None) -> DeviceProfile:
    if network is not None and not isinstance(network, Network):
        raise TypeError(f"network is a Network of shardmesh.collectives; got {network!r}")
    return replace(profile, network=network or profile.network)
