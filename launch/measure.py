"""`shardmesh measure`: writes a profile of this machine's GPU, and of the network if it runs as a job."""

import argparse
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from shardmesh import collectives
from shardmesh.parallel.hardware.measuring import measure_device, measure_network
from shardmesh.parallel.hardware.profile import DeviceProfile

_DESCRIPTION = """Time this GPU's kernels and write a profile, for `shardmesh plan --profile`, estimate and parallelize.

To measure the network too, run it as a job on two whole nodes or more:

  shardmesh run --nnodes 2 --nproc-per-node 8 ... -m shardmesh.launch measure"""


def _summary(profile: DeviceProfile, ranks: int) -> str:
    network = profile.network
    has_links = {"within a node": network.ranks_per_node > 1, "between nodes": ranks > network.ranks_per_node}
    links = [
        f"{speed / 1e9:.3g} GB/s {name}" + ("" if is_there and ranks > 1 else " (assumed)")
        for speed, (name, is_there) in zip((network.within_node, network.between_nodes), has_links.items(), strict=True)
    ]
    return (
        f"{profile.name}, {profile.memory / 2**30:.1f} GiB\n"
        f"  matmuls {profile.matmul / 1e12:.3g} TFLOP/s, attention {profile.attention / 1e12:.3g} TFLOP/s, "
        f"memory {profile.bandwidth / 1e9:,.0f} GB/s, host {profile.op_time * 1e6:.1f} us an op\n"
        f"  {', '.join(links)}, latency {network.latency * 1e6:.0f} us{'' if ranks > 1 else ' (assumed)'}"
    )


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        "shardmesh measure", description=_DESCRIPTION, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, default=Path("profile.json"), help="default: %(default)s")
    parser.add_argument("--device", choices=("cuda", "cpu"), help="default: cuda if there is one")
    parser.add_argument("--seconds", type=float, default=0.25, help="for each kernel; default: %(default)s")
    args = parser.parse_args(argv)
    if not 0 < args.seconds <= 60:
        parser.error(f"--seconds is above 0 and at most 60; got {args.seconds}")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU; `shardmesh doctor` may say why")
    world = collectives.world()
    if world.rank == 0 and (args.out.is_dir() or not os.access(args.out.parent, os.W_OK)):
        parser.error(f"--out is a file in a folder that can be written to; got {args.out}")
    device = collectives.local_device(args.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    profile = measure_device(device, args.seconds)
    if world.size > 1:
        profile = replace(profile, network=measure_network(world, device, profile.network))
    if world.rank == 0:
        profile.save(args.out)
        print(f"{_summary(profile, world.size)}\nWrote {args.out}")
    return 0
