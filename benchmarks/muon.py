"""A step of Muon on the block matrices of Llama 3 8B: one rank of 8, beside `torch.optim.Muon` on one device.

One device is the busiest rank, on a modelled network. Weights, gradients and momenta are in float32. Those of all the
layers do not fit one GPU, so torch's optimizer steps one layer's, once for each layer. The two take turns. Without a
GPU the matrices are tiny.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from benchmarks import kernels
from shardmesh import collectives, dtensor
from shardmesh.dtensor import DeviceMesh, Shard, init_device_mesh
from shardmesh.dtensor.layout import Layout
from shardmesh.parallel import Muon
from shardmesh.parallel.optim.planning import plan_step
from shardmesh.parallel.optim.rounds import BUCKET_BYTES
from shardmesh.parallel.optim.teams import Kind

RANKS = 8
# The width, that of the keys and values, and that of the feed-forward layers.
WIDTHS = {"cuda": (4096, 1024, 14336), "cpu": (32, 8, 112)}


def layer_shapes(device: str) -> list[tuple[int, int]]:
    width, keys, inner = WIDTHS[device]
    return [
        (width, width),
        (keys, width),
        (keys, width),
        (width, width),
        (inner, width),
        (inner, width),
        (width, inner),
    ]


def join_as(rank: int, device: str) -> DeviceMesh:
    collectives.init("dry", rank=rank, world_size=RANKS, network=collectives.Network())
    return init_device_mesh(device, (RANKS,), mesh_dim_names=("dp",))


def flops_by_rank(args: argparse.Namespace) -> list[int]:
    mesh, shapes, counts = join_as(0, args.device), layer_shapes(args.device), []
    for shape in dict.fromkeys(shapes):
        layout = Layout.of(mesh, [Shard(0)], shape, torch.float32)
        counts.append((Kind(layout, shape, False, layout.dtype, mesh.device, 0, 5), args.layers * shapes.count(shape)))
    plans = [plan_step(tuple(counts), rank, BUCKET_BYTES)[0] for rank in range(RANKS)]
    return [sum(x.matrices * x.kind.flops for each in plan.rounds for x in each.batches) for plan in plans]


def sharded_step(mesh: DeviceMesh, args: argparse.Namespace) -> Callable[[], object]:
    weights = []
    for shape in layer_shapes(args.device) * args.layers:
        shards = torch.randn(2, shape[0] // RANKS, shape[1], device=mesh.device)
        weight, gradient = (dtensor.DTensor.from_local(x.clone(), mesh, [Shard(0)]) for x in shards)
        weights.append(nn.Parameter(weight))
        weights[-1].grad = gradient
    return Muon(weights).step


def one_device_step(device: torch.device, args: argparse.Namespace) -> Callable[[], object]:
    weights = [nn.Parameter(torch.randn(shape, device=device)) for shape in layer_shapes(args.device)]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    optimizer = torch.optim.Muon(weights)
    return lambda: [optimizer.step() for _ in range(args.layers)]


def milliseconds(step: Callable[[], object], device: torch.device) -> tuple[float, float]:
    """Until the device has finished, and until the host had."""
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    step()
    queued = time.perf_counter()
    wait()
    return (time.perf_counter() - start) * 1e3, (queued - start) * 1e3


def breakdown(ours: Callable[[], object], device: torch.device) -> dict[str, Any]:
    records: list[collectives.Record] = []
    before = torch.cuda.memory_allocated() if device.type == "cuda" else 0
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    with collectives.observe(records.append):
        ours()
    found: dict[str, Any] = {"collectives": len(records), "exchanged_mib": sum(x.nbytes for x in records) / 2**20}
    if device.type == "cuda":
        found["temporary_mib"] = (torch.cuda.max_memory_allocated() - before) / 2**20
        ran = kernels.kernels_of(ours)
        found |= {f"{kind}_ms": ms for kind, ms in kernels.time_by_kind(ran).items() if ms}
        found["exposed_communication_ms"] = kernels.exposed_ms(ran)
    return found


def measure(args: argparse.Namespace) -> dict[str, Any]:
    flops = flops_by_rank(args)
    rank = flops.index(max(flops))
    mesh = join_as(rank, args.device)
    ours, peer = sharded_step(mesh, args), one_device_step(mesh.device, args)
    times = [(*milliseconds(ours, mesh.device), milliseconds(peer, mesh.device)[0]) for _ in range(1 + args.repeats)]
    ms, host_ms, peer_ms = map(statistics.median, zip(*times[1:], strict=True))
    return {
        "machine": torch.cuda.get_device_name() if args.device == "cuda" else "CPU",
        "layers": args.layers,
        "rank": rank,
        "flops_over_mean": flops[rank] / statistics.mean(flops),
        "ms": ms,
        "one_device_ms": peer_ms,
        "ratio": ms / (peer_ms / RANKS),
        "host_ms": host_ms,
        **breakdown(ours, mesh.device),
    }


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=list(WIDTHS), default="cuda" if torch.cuda.is_available() else "cpu")
    for name, default in {"layers": 32, "repeats": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--out", type=Path, help="a folder for muon.json")
    args = parser.parse_args(argv)
    if min(args.layers, args.repeats) < 1:
        parser.error("it needs a layer and a repeat at least")
    row = measure(args)
    print(f"{row['ms']:.1f} ms, one device {row['one_device_ms']:.1f} ms: {row['ratio']:.3f}x an eighth of that")
    for name, value in row.items():
        print(f"  {name:<26}", f"{value:.2f}" if isinstance(value, float) else value)
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
        (args.out / "muon.json").write_text(json.dumps(row, indent=1))


if __name__ == "__main__":
    main()
