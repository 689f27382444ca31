"""Collectives by size, beside PyTorch's on the same ranks, and the host time of one call with the wire removed.

The variants take turns within one job. Times are rank 0's medians, by the wall clock.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as torch_functional

from shardmesh import collectives
from shardmesh.collectives import functional

Calls = dict[str, Callable[[], object]]


def variants(ours: collectives.Group, theirs: dist.ProcessGroup, nbytes: int, device: torch.device) -> dict[str, Calls]:
    whole = torch.zeros(max(nbytes // 4 // ours.size, 1) * ours.size, device=device)
    other, part, wait = whole.clone(), whole.chunk(ours.size)[0].clone(), torch_functional.wait_tensor
    return {
        "all_reduce": {
            "shardmesh": lambda: ours.all_reduce(whole),
            "torch": lambda: dist.all_reduce(whole, group=theirs),
        },
        "all_gather": {
            "shardmesh": lambda: ours.all_gather(whole, part),
            "torch": lambda: dist.all_gather_into_tensor(whole, part, theirs),
        },
        "reduce_scatter": {
            "shardmesh": lambda: ours.reduce_scatter(part, whole),
            "torch": lambda: dist.reduce_scatter_tensor(part, whole, group=theirs),
        },
        "all_to_all": {
            "shardmesh": lambda: ours.all_to_all(other, whole),
            "torch": lambda: dist.all_to_all_single(other, whole, group=theirs),
        },
        "functional all_reduce": {
            "shardmesh": lambda: functional.all_reduce(whole, ours),
            "torch": lambda: wait(torch_functional.all_reduce(whole, "sum", theirs)),
        },
    }


def measure(calls: Calls, device: torch.device, batch: int, rounds: int) -> dict[str, float]:
    """Microseconds for one call: until the host is free again, and until the device has finished."""
    times: dict[str, list[float]] = {}
    for turn in range(rounds + 1):
        for name, call in calls.items():
            start = time.perf_counter()
            for _ in range(batch):
                call()
            queued = time.perf_counter()
            if device.type == "cuda":
                torch.cuda.synchronize()
            for key, end in ((f"{name}_host_us", queued), (f"{name}_us", time.perf_counter())):
                times.setdefault(key, []).extend([(end - start) / batch * 1e6] * bool(turn))
    return {key: statistics.median(values) for key, values in times.items()}


def work(args: argparse.Namespace) -> None:
    warnings.simplefilter("ignore", FutureWarning)
    backend, result = args.work
    if backend == "dry":
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
    ours, device = collectives.init(), collectives.local_device(args.device)
    theirs = dist.group.WORLD if backend == "dry" else dist.new_group(backend="nccl" if backend == "nccl" else "gloo")
    rows = []
    for nbytes in [256] if backend == "dry" else args.bytes:
        batch = 200 if backend == "dry" else 10 if nbytes <= 2**20 else 1
        for kind, calls in variants(ours, theirs, nbytes, device).items():
            row = {"backend": backend, "ranks": ours.size, "collective": kind, "bytes": nbytes}
            rows.append(row | measure(calls, device, batch, args.rounds))
    if ours.rank == 0:
        Path(result).write_text(json.dumps(rows))
    dist.destroy_process_group()


def launch(backend: str, args: argparse.Namespace) -> list[dict]:
    flags = {"mpi": ["--mpi"], "nccl": ["--share-gpu"] * (torch.cuda.device_count() < args.ranks)}.get(backend, [])
    launcher = [] if backend == "dry" else ["-m", "shardmesh.launch", "run", f"--nproc-per-node={args.ranks}", *flags]
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "rows.json")
        script = ["-m", "benchmarks.collectives", f"--device={args.device}", f"--rounds={args.rounds}"]
        script += ["--bytes", *map(str, args.bytes), "--work", backend, str(result)]
        subprocess.run([sys.executable, *launcher, *script], env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True)
        return json.loads(result.read_text())


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--ranks", type=int, default=2, help="default: 2")
    parser.add_argument("--rounds", type=int, default=15, help="default: 15")
    parser.add_argument(
        "--bytes", type=int, nargs="+", default=[2**10, 2**16, 2**20, 2**24], help="of the whole tensor"
    )
    parser.add_argument("--out", type=Path, help="a folder for collectives.json")
    parser.add_argument("--work", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args(argv)
    if args.work:
        return work(args)
    rows = []
    print(f"{'':38}{'shardmesh us':>14}{'torch us':>12}{'ratio':>7}{'host us: ours':>15}{'torch':>9}")
    for backend in ("dry", "nccl") if args.device == "cuda" else ("dry", "gloo", "mpi"):
        for row in launch(backend, args):
            rows.append(row)
            ours, theirs = row["shardmesh_us"], row["torch_us"]
            print(
                f"{backend:5}{row['collective']:22}{row['bytes']:>9} B{ours:14.1f}{theirs:12.1f}{ours / theirs:7.2f}"
                f"{row['shardmesh_host_us']:15.1f}{row['torch_host_us']:9.1f}",
                flush=True,
            )
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
        (args.out / "collectives.json").write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
