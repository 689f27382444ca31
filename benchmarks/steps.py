"""One rank's training step out of eight, with the wire removed: by hand, with PyTorch's stack and with shardmesh.

    python -m benchmarks.steps --device cuda --width 4096 --blocks 8 --tokens 2048 8192
    python -m benchmarks.steps --device cpu --width 64 --blocks 4 --tokens 16 --only eager

A variant is job/stack/mode. All the variants of a job live in one process and take turns, so they share its noise.
Collectives are local copies, so the figures show what a stack adds to the arithmetic, not what a network costs.
"""

import argparse
import functools
import gc
import json
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd import Variable

from benchmarks import workload
from shardmesh import collectives
from shardmesh.parallel import capture
from shardmesh.parallel.training.meter import peak_teraflops

RANKS = 8
TORCHS_ENGINE = Variable._execution_engine
# Each job's (data-parallel, tensor-parallel) ranks. "fsdp" has no optimizer, so that it compares with no sharding.
JOBS = {"tp": (1, 8), "fsdp": (8, 1), "fsdp+adamw": (8, 1), "both": (2, 4)}
VARIANTS = [
    *(f"tp/{stack}/eager" for stack in ("hand", "torch", "shardmesh", "torch-default", "shardmesh-default")),
    *(f"tp/{stack}/compiled" for stack in ("hand", "torch", "shardmesh")),
    *(f"tp/{stack}/captured" for stack in ("hand", "shardmesh")),
    *(f"tp/{stack}/compiled+captured" for stack in ("hand", "torch", "shardmesh")),
    *(f"fsdp/{stack}/{mode}" for mode in ("eager", "compiled") for stack in ("hand", "torch", "shardmesh")),
    *(f"fsdp+adamw/{rest}" for rest in ("torch/eager", "shardmesh/eager", "shardmesh/captured")),
    *(f"both/{stack}/{mode}" for mode in ("eager", "compiled") for stack in ("hand", "torch", "shardmesh")),
    *(f"both/{stack}/captured" for stack in ("hand", "shardmesh")),
]


class SameWire:
    """A collective for FSDP2 that writes what ours does, by the same code. Torch's fake reduce-scatter may not."""

    def __init__(self, collective: Callable[[Tensor, Tensor], Any]) -> None:
        self.collective = collective

    def allocate(self, size: Any, *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        self.collective(output_tensor, input_tensor)


def share_wire(model: nn.Sequential, ranks: int) -> None:
    group = collectives.world().subgroup(range(ranks))
    for block in model:
        block.set_custom_all_gather(SameWire(group.all_gather))
        block.set_custom_reduce_scatter(SameWire(group.reduce_scatter))


def start_stacks() -> None:
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=RANKS, store=FakeStore())
    collectives.init(backend="dry", rank=0, world_size=RANKS)


@functools.cache
def mesh_of(stack: str, device: str, shape: tuple[int, int]) -> Any:
    return workload.names_of(stack).init_device_mesh(device, shape, mesh_dim_names=("dp", "tp"))


def build_model(job: str, stack: str, args: argparse.Namespace, dtype: torch.dtype) -> nn.Sequential:
    (dp, tp), (stack, _, plan) = JOBS[job], stack.partition("-")
    torch.manual_seed(0)
    with torch.device(args.device):
        model = nn.Sequential(*(workload.Block(args.width, tp if stack == "hand" else 1) for _ in range(args.blocks)))
    if stack == "hand" or dp == 1:
        model.to(dtype)
    if stack == "hand":
        return model
    api, mesh = workload.names_of(stack), mesh_of(stack, args.device, (dp, tp))
    if tp > 1:
        workload.split_layers(model, api, mesh["tp"], plain=plan != "default")
    if dp > 1:
        workload.shard_blocks(model, api, mesh["dp"], dtype)
    if dp > 1 and stack == "torch":
        share_wire(model, dp)
    return model


def plain_graph(step: Callable[[Tensor], None], x: Tensor) -> Callable[[], None]:
    """A step in a CUDA graph, with PyTorch alone."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step(x)
    with torch.cuda.graph(graph, stream=stream):
        step(x)
    graph.keeps_alive = step, x
    return graph.replay


def on_torchs_engine(step: Callable[[Tensor], None]) -> Callable[[Tensor], None]:
    """shardmesh looks at every backward pass in its process, and a peer must not pay for that."""

    def run(x: Tensor) -> None:
        ours, Variable._execution_engine = Variable._execution_engine, TORCHS_ENGINE
        try:
            step(x)
        finally:
            Variable._execution_engine = ours

    return run


def build_step(name: str, tokens: int, args: argparse.Namespace) -> Callable[[], None]:
    job, stack, mode = name.split("/")
    dtype = torch.bfloat16 if args.device == "cuda" else torch.float32
    model = build_model(job, stack, args, dtype)
    if "compiled" in mode:
        for block in model:
            # FSDP2's hooks break the graph.
            block.compile(fullgraph=stack != "torch" or job == "tp", dynamic=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True, capturable="captured" in mode)
    step = workload.training_step(model, optimizer, updates=job != "fsdp")
    x = torch.randn(1, tokens // JOBS[job][1], args.width, device=args.device, dtype=dtype)
    if not stack.startswith("shardmesh"):
        step = on_torchs_engine(step)
    if "captured" not in mode:
        return functools.partial(step, x)
    return functools.partial(capture(step), x) if stack == "shardmesh" else plain_graph(step, x)


@dataclass
class Variant:
    name: str
    step: Callable[[], None]
    peak_gib: float | None
    times: list[float] = field(default_factory=list)


def prepare(name: str, tokens: int, args: argparse.Namespace) -> Variant:
    """Build and warm up a variant. Its peak memory is the most that was allocated beyond the other variants'."""
    cuda = args.device == "cuda"
    gc.collect()
    others = torch.cuda.memory_allocated() if cuda else 0
    step = build_step(name, tokens, args)
    step()
    if cuda and "captured" not in name:
        step()
    if cuda:
        torch.cuda.reset_peak_memory_stats()
    for _ in range(3 if "captured" in name else 1):
        step()
    # A graph made by hand was recorded above, and replays allocate nothing.
    measured = cuda and ("captured" not in name or "/shardmesh/" in name)
    return Variant(name, step, (torch.cuda.max_memory_allocated() - others) / 2**30 if measured else None)


def take_turns(variants: list[Variant], args: argparse.Namespace) -> None:
    """Time steps one by one, each to its end. On the CPU the clock is this process's, which load disturbs less."""
    finish = torch.cuda.synchronize if args.device == "cuda" else lambda: None
    clock = time.perf_counter if args.device == "cuda" else time.process_time
    for _ in range(args.rounds):
        for variant in variants:
            variant.step()
            finish()
            for _ in range(args.repeats):
                start = clock()
                variant.step()
                finish()
                variant.times.append((clock() - start) * 1e3)


def summary(variant: Variant, tokens: int, args: argparse.Namespace) -> dict[str, Any]:
    low, median, high = statistics.quantiles(variant.times, n=4)
    flops = workload.model_flops(args.width, args.blocks, tokens) / JOBS[variant.name.split("/")[0]][1]
    mfu = flops / (median * 1e9 * args.peak_tflops) if args.peak_tflops else None
    row = {"variant": variant.name, "tokens": tokens, "ms": median, "quartiles_ms": [low, high]}
    return row | {"peak_gib": variant.peak_gib, "mfu": mfu}


def run_job(names: list[str], tokens: int, args: argparse.Namespace) -> list[dict[str, Any]]:
    variants = [prepare(name, tokens, args) for name in names]
    take_turns(variants, args)
    rows = [summary(variant, tokens, args) for variant in variants]
    times = {row["variant"]: row["ms"] for row in rows}
    for row in rows:
        job, _, mode = row["variant"].split("/")
        by_hand = times.get(f"{job}/hand/{mode}")
        row["times_hand"] = by_hand and row["ms"] / by_hand
        extras = (("times_hand", "{:5.2f}x hand"), ("peak_gib", "{:6.2f} GiB"), ("mfu", "MFU {:.0%}"))
        low, high = row["quartiles_ms"]
        line = f"{tokens:>6} {row['variant']:<32} {row['ms']:8.2f} ms ({low:.2f} to {high:.2f})"
        print(line, *(form.format(row[key]) for key, form in extras if row[key]), sep="  ", flush=True)
    return rows


def plot(rows: list[dict[str, Any]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    sizes = sorted({row["tokens"] for row in rows})
    figure = Figure(figsize=(3 + 4 * len(sizes), 1.2 + 0.25 * len(rows) / len(sizes)), layout="constrained")
    for axes, tokens in zip(figure.subplots(1, len(sizes), sharey=True, squeeze=False)[0], sizes, strict=True):
        shown = [row for row in reversed(rows) if row["tokens"] == tokens]
        names, medians = [row["variant"] for row in shown], [row["ms"] for row in shown]
        spread = [[abs(row["quartiles_ms"][side] - row["ms"]) for row in shown] for side in (0, 1)]
        colours = ["tab:blue" if "shardmesh" in n else "tab:orange" if "torch" in n else "tab:gray" for n in names]
        axes.bar_label(axes.barh(names, medians, xerr=spread, color=colours), fmt="%.1f", padding=3)
        axes.set(title=f"{tokens:,} tokens", xlabel="ms a step (median and quartiles)", xmargin=0.15)
    figure.suptitle(title)
    figure.savefig(path, dpi=120)


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--width", type=int, help="default: 4096 on a GPU, 64 on the CPU")
    parser.add_argument("--blocks", type=int, help="default: 8, or 4")
    parser.add_argument("--tokens", type=int, nargs="+", help="default: 2048 and 8192, or 16")
    parser.add_argument("--only", help="a regular expression for the variants to run; default: all, or the eager ones")
    parser.add_argument("--rounds", type=int, help="turns for each variant; default: 4, or 20")
    parser.add_argument("--repeats", type=int, default=4, help="timed steps in a turn")
    parser.add_argument("--peak-tflops", type=float, help="the device's, for MFU; known for some GPUs")
    parser.add_argument("--out", type=Path, help="a folder for steps.json and steps.png")
    if parser.parse_args(argv).device == "cuda":
        name = torch.cuda.get_device_name()
        parser.set_defaults(
            width=4096, blocks=8, tokens=[2048, 8192], only="", rounds=4, peak_tflops=peak_teraflops(name), machine=name
        )
    else:
        parser.set_defaults(width=64, blocks=4, tokens=[16], only="eager", rounds=20, machine="CPU")
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    torch.set_num_threads(1)
    torch._dynamo.config.recompile_limit = 4 * len(VARIANTS)
    start_stacks()
    chosen = [n for n in VARIANTS if re.search(args.only, n) and (args.device == "cuda" or "captured" not in n)]
    rows = []
    for tokens in args.tokens:
        for job in JOBS:
            rows += run_job([name for name in chosen if name.startswith(f"{job}/")], tokens, args)
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
        setup = {"machine": args.machine, "torch": torch.__version__, "width": args.width, "blocks": args.blocks}
        (args.out / "steps.json").write_text(json.dumps(setup | {"rows": rows}, indent=1))
        plot(
            rows,
            f"One rank of {RANKS}, {args.blocks} blocks of width {args.width}, {args.machine}",
            args.out / "steps.png",
        )


if __name__ == "__main__":
    main()
