"""A middle stage of transformers' Llama 3 8B on `pp=4`, beside the same number of its blocks run alone.

One device is the third rank, on a modelled network with each rank on a node of its own. What it waits for is taken to
be ready, so the ratio shows what a stage costs besides its blocks, and not a schedule's waits. Both compute forward and
backward in bfloat16 and accumulate gradients, and they take turns. Without a GPU the model is tiny.
"""

import argparse
import gc
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM, LlamaModel

from benchmarks.llama import SIZES, fill
from benchmarks.peers import receiving_noise
from shardmesh import collectives
from shardmesh.dtensor import init_device_mesh
from shardmesh.parallel import forward_backward, parallelize, plan_of

RANKS, RANK = 4, 2
VARIANTS = {
    "1f1b": {"schedule": "1f1b"},
    "interleaved": {"schedule": "interleaved"},
    "zero_bubble": {"schedule": "zero_bubble"},
    "1f1b-compiled": {"schedule": "1f1b", "compile": True},
}


def stage(options: dict[str, Any], mesh: Any, args: argparse.Namespace) -> tuple[Callable[[], None], int]:
    """A step, and how many blocks this rank has."""
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=args.layers, **SIZES[args.device])).bfloat16()
    parallelize(model, mesh, args=(torch.zeros(1, args.tokens, dtype=torch.long),), **options)
    fill(model, mesh.device)
    tokens = torch.randint(model.config.vocab_size, (args.microbatches, args.tokens), device=mesh.device)

    def step() -> None:
        forward_backward(model, {"input_ids": tokens, "labels": tokens}, microbatches=args.microbatches)
        model.zero_grad()

    return step, sum(each % RANKS == RANK for each in plan_of(model).stages.values())


def alone(blocks: int, is_compiled: bool, device: torch.device, args: argparse.Namespace) -> Callable[[], None]:
    config = LlamaConfig(num_hidden_layers=blocks, **SIZES[args.device] | {"vocab_size": 8})
    with torch.device(device):
        model = LlamaModel(config).bfloat16()
        x, gradient = torch.randn(2, 1, args.tokens, config.hidden_size, dtype=torch.bfloat16)
        tables = model.rotary_emb(x, torch.arange(args.tokens)[None])
    for block in model.layers if is_compiled else ():
        block.compile()

    def step() -> None:
        for _ in range(args.microbatches):
            y = x.detach().requires_grad_()
            for block in model.layers:
                y = block(y, position_embeddings=tables)
            y.backward(gradient)
        model.zero_grad()

    return step


def milliseconds(step: Callable[[], None], device: torch.device) -> float:
    start = time.perf_counter()
    step()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3


def measure(name: str, mesh: Any, args: argparse.Namespace) -> dict[str, Any]:
    ours, blocks = stage(VARIANTS[name], mesh, args)
    steps = [ours, alone(blocks, "compile" in VARIANTS[name], mesh.device, args)]
    times = [[milliseconds(step, mesh.device) / args.microbatches for step in steps] for _ in range(1 + args.repeats)]
    stage_ms, alone_ms = map(statistics.median, zip(*times[1:], strict=True))
    ratios = sorted(first / second for first, second in times[1:])
    row = {"variant": name, "blocks": blocks, "stage_ms": stage_ms, "alone_ms": alone_ms, "ratios": ratios}
    return row | {"machine": torch.cuda.get_device_name() if args.device == "cuda" else "CPU"}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=list(SIZES), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument(
        "--variants", nargs="+", choices=list(VARIANTS), help="default: all; on the CPU, the eager ones"
    )
    parser.add_argument("--tokens", type=int, help="in each micro-batch; default: 8192, or 32")
    for name, default in {"layers": 32, "microbatches": 8, "repeats": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--out", type=Path, help="a folder for pipeline_stage.json")
    is_gpu = parser.parse_args(argv := sys.argv[1:] if argv is None else argv).device == "cuda"
    parser.set_defaults(tokens=8192 if is_gpu else 32, variants=list(VARIANTS)[: None if is_gpu else -1])
    args = parser.parse_args(argv)
    if min(args.tokens, args.microbatches, args.repeats) < 1 or args.layers < 2 * RANKS:
        parser.error(f"it needs a token, a micro-batch, a repeat and {2 * RANKS} layers at least")
    collectives.init("dry", rank=RANK, world_size=RANKS, network=collectives.Network(ranks_per_node=1))
    mesh, rows = init_device_mesh(args.device, (RANKS,), mesh_dim_names=("pp",)), []
    with receiving_noise():
        for name in args.variants:
            rows.append(row := measure(name, mesh, args))
            ratio = f"{statistics.median(row['ratios']):.3f}x ({row['ratios'][0]:.3f} to {row['ratios'][-1]:.3f})"
            print(
                f"{name:<14} {row['blocks']} blocks  {row['stage_ms']:6.1f} ms, alone {row['alone_ms']:6.1f}: {ratio}",
                flush=True,
            )
            gc.collect()
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
        (args.out / "pipeline_stage.json").write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
