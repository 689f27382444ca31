"""The share of a step for which a pipeline's ranks wait: in theory, by `estimate`, and measured beside PyTorch's.

Real CPU ranks on gloo run blocks whose matmuls only sleep, so that a few cores will do. The stacks take turns in one
job. A step lasts until its last rank ends, and all of it that a rank does not sleep counts as idle.
"""

import argparse
import copy
import functools
import json
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from benchmarks import workload
from shardmesh.dtensor import init_device_mesh
from shardmesh.parallel import PipelineSchedule, device_profile, estimate, forward_backward, parallelize

WORDS, WIDTH, LENGTH = 32, 32, 4
BLOCKS = {"llama": lambda: workload.Block(WIDTH), "linear": lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())}
PEERS = {
    "1f1b": "Schedule1F1B",
    "interleaved": "ScheduleInterleaved1F1B",
    "zero_bubble": "ScheduleInterleavedZeroBubble",
}


class Sleeper:
    """Puts a sleep in the CPU's matmul kernels. A dispatch mode would slow all ops, and that counts as idle."""

    def __init__(self) -> None:
        self.start(0)
        self.library = torch.library.Library("aten", "IMPL")
        kernels = {"mm": torch.bmm, "addmm": torch.baddbmm, "addmm_": torch.Tensor.baddbmm_}
        with warnings.catch_warnings(action="ignore"):  # That a kernel is replaced.
            for name, batched in kernels.items():
                self.library.impl(name, functools.partial(self.multiply, batched), "CPU")

    def start(self, seconds_a_flop: float) -> None:
        self.seconds_a_flop, self.flops, self.slept = seconds_a_flop, 0, 0.0

    def multiply(self, batched: Callable[..., torch.Tensor], *args: torch.Tensor, **factors: Any) -> torch.Tensor:
        start, flops = time.perf_counter(), 2 * args[-2].numel() * args[-1].shape[1]
        time.sleep(flops * self.seconds_a_flop)
        self.flops, self.slept = self.flops + flops, self.slept + time.perf_counter() - start
        return batched(*(x[None] for x in args), **factors)[0]


def model_of(blocks: int, args: argparse.Namespace) -> nn.Sequential:
    return nn.Sequential(nn.Embedding(WORDS, WIDTH), *(BLOCKS[args.block]() for _ in range(blocks)))


def with_shardmesh(schedule: PipelineSchedule, mesh: Any, model: nn.Module, ids: torch.Tensor) -> Callable[[], object]:
    parallelize(model, mesh, args=(ids,), schedule=schedule.kind)
    return lambda: forward_backward(
        model, ids, microbatches=len(ids), loss_fn=lambda model, x: model(x).square().mean()
    )


def with_torch(schedule: PipelineSchedule, group: Any, model: nn.Sequential, ids: torch.Tensor) -> Callable[[], object]:
    from torch.distributed import pipelining

    count, rank = schedule.stages or 0, dist.get_rank()
    size = (len(model) - 1) // count
    parts = {
        at: copy.deepcopy(model[at * size + bool(at) : (at + 1) * size + 1])
        for at in range(rank, count, schedule.ranks)
    }
    stages = [pipelining.PipelineStage(part, at, count, torch.device("cpu"), group=group) for at, part in parts.items()]
    given = stages[0] if schedule.kind == "1f1b" else stages
    peer = getattr(pipelining, PEERS[schedule.kind])(given, len(ids), loss_fn=lambda y, _: y.square().mean())
    return lambda: peer.step(*[ids] * (rank == 0), target=ids if rank == schedule.ranks - 1 else None)


def flops_of_a_rank(args: argparse.Namespace) -> int:
    matrices = [x for x in BLOCKS[args.block]().parameters() if x.ndim == 2]
    return 6 * args.microbatches * LENGTH * args.blocks * sum(x.numel() for x in matrices)


def estimated_share(kind: str, args: argparse.Namespace) -> float:
    """On a device whose matmuls take as long as the sleeps. It is the mean over the ranks."""

    def setup(mesh: Any) -> tuple[nn.Module, Callable[[], object]]:
        model, ids = model_of(args.ranks * args.blocks, args), torch.randint(WORDS, (args.microbatches, LENGTH))
        return model, with_shardmesh(PipelineSchedule(kind, args.ranks, args.microbatches), mesh, model, ids)

    speed = flops_of_a_rank(args) / max(args.microbatches * args.sleep, 1e-6)
    profile = replace(device_profile("CPU"), float32_matmul=speed)
    return statistics.mean(
        row.idle for row in estimate(setup, {"pp": args.ranks}, ranks=range(args.ranks), profile=profile)
    )


def idle_share(step: Callable[[], object], mesh: Any, sleeper: Sleeper, flops: int, seconds: float) -> float:
    """Each rank's matmuls have this many FLOPs, for which they sleep this long."""
    mesh.group().barrier()
    sleeper.start(seconds / flops)
    start = time.perf_counter()
    step()
    told = mesh.group().exchange([time.perf_counter() - start, sleeper.slept, sleeper.flops])
    took, slept, counted = zip(*told, strict=True)
    if set(counted) != {flops}:
        raise RuntimeError(f"each rank's matmuls should have {flops} FLOPs, but they had {counted}")
    return 1 - statistics.mean(slept) / max(took)


def work(args: argparse.Namespace) -> None:
    torch.manual_seed(0)
    mesh, rows = init_device_mesh("cpu", (args.ranks,), mesh_dim_names=("pp",)), []
    group, ids = dist.new_group(backend="gloo"), torch.randint(WORDS, (args.microbatches, LENGTH))
    sleeper, seconds, flops = Sleeper(), args.microbatches * args.sleep, flops_of_a_rank(args)
    for kind in PEERS:
        sleeper.start(0)
        schedule = PipelineSchedule(kind, args.ranks, args.microbatches)
        ours, theirs = (model_of(args.ranks * args.blocks, args) for _ in range(2))
        steps = {
            "shardmesh": with_shardmesh(schedule, mesh, ours, ids),
            "torch": with_torch(schedule, group, theirs, ids),
        }
        for step in steps.values():
            step()
        shares = [
            {name: idle_share(step, mesh, sleeper, flops, seconds) for name, step in steps.items()}
            for _ in range(args.repeats)
        ]
        row = {name: statistics.median(each[name] for each in shares) for name in steps}
        rows.append(
            {"schedule": kind, "theory": schedule.idle_share(), "estimate": args.work[kind], **row, "steps": shares}
        )
        if mesh.get_rank() == 0:
            print(
                f"{kind:<12}",
                *(f"  {name} {rows[-1][name]:.1%}" for name in ("theory", "estimate", *steps)),
                flush=True,
            )
    if args.out and mesh.get_rank() == 0:
        args.out.mkdir(parents=True, exist_ok=True)
        (args.out / "pipeline_idle.json").write_text(json.dumps(rows, indent=1))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"ranks": 4, "blocks": 4, "microbatches": 8, "repeats": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument(
        "--sleep", type=float, default=2.4, help="a rank's seconds for a micro-batch; default: %(default)s"
    )
    parser.add_argument("--block", choices=list(BLOCKS), default="llama", help="default: %(default)s")
    parser.add_argument("--out", type=Path, help="a folder for pipeline_idle.json")
    parser.add_argument("--work", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args(argv := sys.argv[1:] if argv is None else argv)
    if args.ranks < 2 or args.microbatches % args.ranks or min(args.microbatches, args.repeats) < 1 or args.sleep < 0:
        parser.error("it needs two ranks or more, a multiple of that in micro-batches for PyTorch, and a repeat")
    if args.work:
        return work(args)
    estimates = json.dumps({kind: estimated_share(kind, args) for kind in PEERS})
    launcher = [sys.executable, "-m", "shardmesh.launch", "run", "--standalone", "--nproc-per-node", str(args.ranks)]
    subprocess.run([*launcher, "-m", "benchmarks.pipeline_idle", *argv, "--work", estimates], check=True)


if __name__ == "__main__":
    main()
