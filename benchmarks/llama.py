"""A step of transformers' Llama 3 8B: `parallelize`, beside FSDP2 with compiled blocks. Each variant is a process.

    python -m benchmarks.llama --layers 4
    python -m benchmarks.llama --launch "--nproc-per-node 8"

Both keep float32 weights, compute in bfloat16 and step a fused AdamW. Without --launch, one device is one rank of 8,
and only shardmesh pays for a modelled network. With it, each variant is a real job: run the command on every node.
Without a GPU the model is tiny and nothing is compiled.
"""

import argparse
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks import kernels, steps, workload
from shardmesh import collectives
from shardmesh.collectives.backends.dry import Dry
from shardmesh.dtensor import init_device_mesh
from shardmesh.parallel import MixedPrecisionPolicy, capture, forward_backward, parallelize
from shardmesh.parallel.training.meter import peak_teraflops

NODE = 8
SIZES = {
    "cuda": workload.LLAMA_8B,
    "cpu": {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 8},
}


class Variant(NamedTuple):
    axis: str  # It spans a node, and `dp_replicate` the nodes. With "dp" and no `is_hybrid`, it spans all ranks.
    rows: int = 1  # Into which each share's tokens are cut.
    is_hybrid: bool = False
    fp8: str | None = None  # What the scales are for.
    is_captured: bool = False


PEER = "torch/fsdp"
VARIANTS = {
    PEER: Variant("dp"),
    "torch/fsdp-fp8": Variant("dp", fp8="tensor"),
    "shardmesh/fsdp": Variant("dp"),
    "shardmesh/fsdp-captured": Variant("dp", is_captured=True),
    "shardmesh/fsdp-fp8": Variant("dp", fp8="row"),
    "shardmesh/fsdp-fp8-captured": Variant("dp", fp8="row", is_captured=True),
    "shardmesh/hybrid": Variant("dp", is_hybrid=True),
    "shardmesh/tp": Variant("tp", is_captured=True),
    "shardmesh/tp-4-rows": Variant("tp", rows=4, is_captured=True),
}
Backward = Callable[[torch.Tensor], object]


def with_torch(model: Any, variant: Variant, shape: dict[str, int], args: argparse.Namespace) -> Backward:
    ranks = shape["dp"]
    if args.launch is None:
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    else:
        dist.init_process_group("nccl" if args.device == "cuda" else "gloo")
    api, wire = workload.names_of("torch"), Dry(0, ranks)
    mesh = api.init_device_mesh(args.device, (ranks,))
    if variant.fp8:
        from torchao import float8

        config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=args.device == "cpu")
        float8.convert_to_float8_training(model.model.layers, config=config)
    for block in model.model.layers if args.device == "cuda" else ():
        block.compile()
    for unit in (*model.model.layers, model):
        api.fully_shard(unit, mesh=mesh, mp_policy=api.MixedPrecisionPolicy(torch.bfloat16, torch.float32))
        if args.launch is None:
            unit.set_custom_all_gather(steps.SameWire(lambda out, x: wire.all_gather(out, x, None)))
            unit.set_custom_reduce_scatter(steps.SameWire(lambda out, x: wire.reduce_scatter(out, x, "avg", None)))

    def backward(tokens: torch.Tensor) -> None:
        if variant.fp8:
            float8.precompute_float8_dynamic_scale_for_fsdp(model)
        own = tokens.chunk(ranks)[dist.get_rank()]
        model(own, labels=own).loss.backward()

    return backward


def with_shardmesh(model: Any, variant: Variant, shape: dict[str, int], args: argparse.Namespace) -> Backward:
    if args.launch is None:
        size = torch.Size(shape.values()).numel()
        collectives.init("dry", rank=0, world_size=size, network=collectives.Network(ranks_per_node=NODE))
    mesh = init_device_mesh(args.device, tuple(shape.values()), mesh_dim_names=tuple(shape))
    policy, example = MixedPrecisionPolicy(torch.bfloat16, torch.float32), torch.zeros(2, 16, dtype=torch.long)
    parallelize(model, mesh, args=(example,), mp_policy=policy, compile=args.device == "cuda", fp8=variant.fp8 or False)
    return lambda tokens: forward_backward(model, {"input_ids": tokens, "labels": tokens})


def mesh_shape(variant: Variant, args: argparse.Namespace) -> dict[str, int]:
    node, ranks = NODE, NODE * (args.nodes if variant.is_hybrid else 1)
    if args.launch is not None:
        node, ranks = int(os.environ["LOCAL_WORLD_SIZE"]), int(os.environ["WORLD_SIZE"])
    if variant.axis == "dp" and not variant.is_hybrid:
        return {"dp": ranks}
    return {"dp_replicate": ranks // node, variant.axis: node}


@torch.no_grad()
def fill(model: nn.Module, device: torch.device) -> None:
    """With numbers of a real size: a GPU multiplies zeros faster."""
    model.to_empty(device=device)
    for name, parameter in model.named_parameters():
        local = parameter.to_local()  # type: ignore[attr-defined]
        local.fill_(1) if "norm" in name else local.normal_(0, 0.02)
    for frequencies in model.buffers():
        frequencies.copy_(500000 ** -(torch.arange(len(frequencies)) / len(frequencies)))


def flops_per_token(model: Any, length: int) -> int:
    """Causal attention counts half."""
    weights = sum(layer.weight.numel() for layer in model.modules() if isinstance(layer, nn.Linear))
    return 6 * (weights + model.config.num_hidden_layers * model.config.hidden_size * length)


def measure(name: str, args: argparse.Namespace) -> dict[str, Any]:
    variant, device, began = VARIANTS[name], collectives.local_device(args.device), time.perf_counter()
    shape, length = mesh_shape(variant, args), args.tokens // variant.rows
    ranks, split = torch.Size(shape.values()).numel(), shape.get("tp", 1)
    config = LlamaConfig(num_hidden_layers=args.layers, use_cache=False, **SIZES[args.device])
    with torch.device("meta"):
        model = LlamaForCausalLM(config)
    flops = flops_per_token(model, length)
    torch.manual_seed(0)
    # Words from the first rank's part of the table, since a dry job has no others.
    tokens = torch.randint(config.vocab_size // NODE, (ranks // split * variant.rows, length)).to(device)
    backward = (with_torch if name.startswith("torch/") else with_shardmesh)(model, variant, shape, args)
    fill(model, device)
    is_captured = variant.is_captured and device.type == "cuda"
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True, capturable=is_captured)

    def train(tokens: torch.Tensor) -> None:
        backward(tokens)
        optimizer.step()
        optimizer.zero_grad()

    run = capture(train, warmup=2) if is_captured else train

    def step() -> float:
        start = time.perf_counter()
        run(tokens)
        if device.type == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e3

    for _ in range(2):
        step()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    step()  # A captured step allocates only now, while it is recorded.
    row: dict[str, Any] = {"variant": name, "mesh": shape, "ready_s": time.perf_counter() - began}
    low, median, high = statistics.quantiles([step() for _ in range(args.repeats)], n=4)
    speed = args.tokens / split / median * 1e3
    row |= {"ms": median, "quartiles_ms": [low, high], "tokens_per_second_per_rank": speed}
    return row | (on_the_gpu(step, speed * flops) if device.type == "cuda" else {"machine": "CPU"})


def on_the_gpu(step: Callable[[], object], flops_a_second: float) -> dict[str, Any]:
    name, peak_gib = torch.cuda.get_device_name(), torch.cuda.max_memory_allocated() / 2**30
    peak, ran = peak_teraflops(name), kernels.kernels_of(step)
    found = {"machine": name, "peak_gib": peak_gib, "mfu": peak and flops_a_second / peak / 1e12}
    return found | {"exposed_ms": kernels.exposed_ms(ran), "kernel_ms": kernels.time_by_kind(ran)}


def in_a_process(name: str, argv: list[str], args: argparse.Namespace) -> dict[str, Any] | None:
    """None on a node that does not have rank 0."""
    launcher = [] if args.launch is None else ["-m", "shardmesh.launch", "run", *shlex.split(args.launch)]
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "row.json")
        subprocess.run([sys.executable, *launcher, "-m", "benchmarks.llama", *argv, "--work", name, result], check=True)
        return json.loads(result.read_text()) if result.exists() else None


def line(row: dict[str, Any]) -> str:
    forms = {
        "ms": "{:7.1f} ms",
        "tokens_per_second_per_rank": "{:7,.0f} tokens/s a rank",
        "times_peer": "{:.2f}x the peer's",
        "mfu": "MFU {:.1%}",
        "peak_gib": "{:.1f} GiB",
        "exposed_ms": "{:.1f} ms exposed",
    }
    figures = [form.format(row[key]) for key, form in forms.items() if row.get(key) is not None]
    spent = ", ".join(f"{kind} {ms:.0f}" for kind, ms in row.get("kernel_ms", {}).items())
    return "  ".join([f"{row['variant']:<20}", *figures]) + (spent and f"\n  kernels, ms: {spent}")


def plot(rows: list[dict[str, Any]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure, rows = Figure(figsize=(12, 1.6 + 0.4 * len(rows)), layout="constrained"), rows[::-1]
    (speeds, times), names = figure.subplots(1, 2, sharey=True), [row["variant"] for row in rows]
    colours = ["tab:orange" if name.startswith("torch/") else "tab:blue" for name in names]
    bars = speeds.barh(names, [row["tokens_per_second_per_rank"] for row in rows], color=colours)
    speeds.bar_label(bars, fmt="{:,.0f}", padding=3)
    speeds.set(xlabel="tokens a second for each rank", xmargin=0.15)
    spent = [row.get("kernel_ms", {}) | {"communication": row.get("exposed_ms", 0)} for row in rows]
    starts = torch.zeros(len(rows))
    for kind in kernels.KINDS:
        widths = torch.tensor([each.get(kind, 0.0) for each in spent])
        times.barh(names, widths.tolist(), left=starts.tolist(), label=kind.replace("communication", "exposed"))
        starts += widths
    times.scatter([row["ms"] for row in rows], names, color="black", marker="|", label="the step")
    times.set(xlabel="ms of kernels")
    figure.legend(loc="outside right center")
    figure.suptitle(title)
    figure.savefig(path, dpi=120)


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=list(SIZES), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--variants", nargs="+", choices=list(VARIANTS), default=list(VARIANTS), help="default: all")
    parser.add_argument("--layers", type=int, help="default: 32 on a GPU, 2 on the CPU")
    parser.add_argument("--tokens", type=int, help="for each share of the batch; default: 8192, or 32")
    parser.add_argument("--repeats", type=int, default=7, help="timed steps; default: %(default)s")
    parser.add_argument("--nodes", type=int, default=8, help="modelled, for hybrid sharding; default: %(default)s")
    parser.add_argument("--launch", metavar="FLAGS", help="for `shardmesh run`, to use real ranks")
    parser.add_argument("--out", type=Path, help="a folder for llama.json and llama.png")
    parser.add_argument("--work", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args(argv)
    if given.repeats < 2:
        parser.error(f"--repeats is {given.repeats}, but quartiles need at least 2 timed steps")
    is_gpu = given.device == "cuda"
    parser.set_defaults(layers=32 if is_gpu else 2, tokens=8192 if is_gpu else 32)
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    args = parse(argv := sys.argv[1:] if argv is None else argv)
    if args.work:
        row = measure(args.work[0], args)
        if dist.get_rank() == 0:
            Path(args.work[1]).write_text(json.dumps(row))
        return dist.destroy_process_group()
    rows: dict[str, dict[str, Any]] = {}
    for name in (name for name in VARIANTS if name in args.variants):
        if name == "torch/fsdp-fp8" and not find_spec("torchao"):
            print(f"{name} is left out: it needs `pip install torchao`", flush=True)
        elif (found := in_a_process(name, argv, args)) is not None:
            rows[name], speed = found, "tokens_per_second_per_rank"
            found["times_peer"] = found[speed] / rows[PEER][speed] if PEER in rows else None
            print(line(found), flush=True)
    if args.out and rows:
        args.out.mkdir(parents=True, exist_ok=True)
        network = "modelled for shardmesh, none for torch" if args.launch is None else "real"
        setup = {"torch": torch.__version__, "layers": args.layers, "tokens": args.tokens, "network": network}
        (args.out / "llama.json").write_text(json.dumps(setup | {"rows": list(rows.values())}, indent=1))
        title = f"Llama, {args.layers} layers, {args.tokens:,} tokens, {next(iter(rows.values()))['machine']}"
        plot(list(rows.values()), f"{title}; network: {network}", args.out / "llama.png")


if __name__ == "__main__":
    main()
