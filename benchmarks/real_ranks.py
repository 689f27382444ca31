"""A training step on real CPU ranks: shardmesh on MPI and on gloo, and PyTorch's stack on gloo.

Each stack is a job of its own, and the jobs take turns. Times are rank 0's, by the wall clock.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from benchmarks import workload

LAUNCHERS = {
    "torch-gloo": ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"],
    "shardmesh-gloo": ["-m", "shardmesh.launch", "run", "--standalone"],
    "shardmesh-mpi": ["-m", "shardmesh.launch", "run", "--mpi"],
}


def time_job(stack: str, dp: int, tp: int, args: argparse.Namespace) -> list[float]:
    api = workload.names_of(stack)
    mesh = api.init_device_mesh("cpu", (dp, tp), mesh_dim_names=("dp", "tp"))
    torch.manual_seed(0)
    model = nn.Sequential(*(workload.Block(args.width) for _ in range(args.blocks)))
    if tp > 1:
        workload.split_layers(model, api, mesh["tp"])
    if dp > 1:
        workload.shard_blocks(model, api, mesh["dp"], torch.float32)
    step = workload.training_step(model, torch.optim.AdamW(model.parameters(), fused=True))
    x, times = torch.randn(1, args.tokens // tp, args.width), []
    for _ in range(3 + args.repeats):
        start = time.perf_counter()
        step(x)
        times.append((time.perf_counter() - start) * 1e3)
    return times[3:]


def work(args: argparse.Namespace) -> None:
    stack, result = args.work
    shapes = {"tp": (1, args.ranks), "fsdp": (args.ranks, 1)}
    if args.ranks >= 4:
        shapes["both"] = (args.ranks // 2, 2)
    times = {job: time_job(stack, *shape, args) for job, shape in shapes.items()}
    if dist.get_rank() == 0:
        Path(result).write_text(json.dumps(times))
    dist.destroy_process_group()


def launch(name: str, args: argparse.Namespace) -> dict[str, list[float]]:
    sizes = [f"--{key}={vars(args)[key]}" for key in ("ranks", "width", "blocks", "tokens", "repeats")]
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "times.json")
        script = ["-m", "benchmarks.real_ranks", *sizes, "--work", name.split("-")[0], str(result)]
        environment = dict(os.environ, OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
        command = [sys.executable, *LAUNCHERS[name], f"--nproc-per-node={args.ranks}", *script]
        subprocess.run(command, env=environment, check=True)
        return json.loads(result.read_text())


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in (("ranks", 2), ("width", 64), ("blocks", 4), ("tokens", 16), ("repeats", 20), ("rounds", 3)):
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--out", type=Path, help="a folder for real_ranks.json")
    parser.add_argument("--work", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args(argv)
    if args.work:
        return work(args)
    times: dict[str, list[float]] = {}
    for _ in range(args.rounds):
        for name in LAUNCHERS:
            for job, measured in launch(name, args).items():
                times.setdefault(f"{job}/{name}", []).extend(measured)
    rows = []
    for variant in sorted(times):
        low, median, high = statistics.quantiles(times[variant], n=4)
        rows.append({"variant": variant, "ranks": args.ranks, "ms": median, "quartiles_ms": [low, high]})
        print(f"{variant:<22} {median:8.2f} ms ({low:.2f} to {high:.2f})")
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
        (args.out / "real_ranks.json").write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
