"""A step of transformers' Qwen3-30B-A3B on one rank of 8: `ep=8`, beside FSDP2 with compiled blocks.

    python -m benchmarks.experts
    python -m benchmarks.experts --layers 4 --variants shardmesh/ep shardmesh/ep-skewed

Both keep float32 weights, compute in bfloat16 and step a fused AdamW. Only shardmesh pays for a modelled network.
Without a GPU the model is tiny and nothing is compiled.
"""

import argparse
import json
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

from benchmarks import llama
from benchmarks.peers import chosen_by_lot
from shardmesh import collectives
from shardmesh.dtensor import init_device_mesh
from shardmesh.parallel import ExpertParallel, MixedPrecisionPolicy, expert_load, forward_backward, parallelize

RANKS, PEER = 8, "torch/fsdp"
SIZES: dict[str, dict[str, Any]] = {
    "cuda": {"vocab_size": 151936, "hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128}
    | {"num_experts_per_tok": 8, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128},
    "cpu": {"vocab_size": 256, "hidden_size": 32, "moe_intermediate_size": 16, "num_experts": 32}
    | {"num_experts_per_tok": 2, "num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 8},
}


class Variant(NamedTuple):
    # How much likelier each of the first rank's experts is. None keeps the router's choice.
    favour: float | None = None
    has_router_loss: bool = False
    fp8: bool = False
    recompute: str | None = None


VARIANTS = {
    PEER: Variant(),
    "shardmesh/ep": Variant(),
    "shardmesh/ep-even": Variant(favour=1.0),
    "shardmesh/ep-skewed": Variant(favour=2.4),
    "shardmesh/ep-router-loss": Variant(has_router_loss=True),
    "shardmesh/ep-recomputed": Variant(recompute="selective"),
    "shardmesh/ep-fp8": Variant(fp8=True),
}


@contextmanager
def training(name: str, args: argparse.Namespace, style: ExpertParallel | None = None) -> Iterator[tuple[Any, Any]]:
    """The model, and a step that gives its milliseconds."""
    variant, device = VARIANTS[name], torch.device(args.device)
    config = Qwen3MoeConfig(num_hidden_layers=args.layers, use_cache=False, **SIZES[args.device])
    config.output_router_logits = variant.has_router_loss
    torch.manual_seed(0)
    with torch.device("meta"):
        model: Any = Qwen3MoeForCausalLM(config)
    if name == PEER:
        backward = llama.with_torch(model, llama.Variant("dp"), {"dp": RANKS}, args)
    else:
        backward = with_experts(model, variant, args.device, style)
    llama.fill(model, device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)
    tokens = torch.randint(config.vocab_size // RANKS, (RANKS, args.tokens), device=device)

    def step() -> float:
        start = time.perf_counter()
        backward(tokens)
        optimizer.step()
        optimizer.zero_grad()
        if device.type == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e3

    try:
        with chosen_by_lot(device, variant.favour, config.num_experts // RANKS) if variant.favour else nullcontext():
            yield model, step
    finally:
        dist.destroy_process_group() if name == PEER else collectives.shutdown()


def with_experts(model: Any, variant: Variant, device: str, style: ExpertParallel | None) -> Callable[[Tensor], object]:
    collectives.init("dry", rank=0, world_size=RANKS, network=collectives.Network())
    mesh = init_device_mesh(device, (RANKS,), mesh_dim_names=("dp",))
    options: dict[str, Any] = {"compile": device == "cuda", "fp8": variant.fp8, "recompute": variant.recompute}
    policy, example = MixedPrecisionPolicy(torch.bfloat16, torch.float32), torch.zeros(2, 16, dtype=torch.long)
    parallelize(model, mesh, args=(example,), ep=RANKS, experts=style, mp_policy=policy, **options)
    return lambda tokens: forward_backward(model, {"input_ids": tokens, "labels": tokens})


def flops_per_token(config: Any, length: int) -> int:
    """Causal attention counts half."""
    queries, keys = (heads * config.head_dim for heads in (config.num_attention_heads, config.num_key_value_heads))
    layer = 2 * (queries + keys) + 3 * config.num_experts_per_tok * config.moe_intermediate_size
    weights = config.hidden_size * (config.num_hidden_layers * layer + config.vocab_size)
    return 6 * (weights + config.num_hidden_layers * queries * length)


def measure(name: str, args: argparse.Namespace) -> dict[str, Any]:
    with training(name, args) as (model, step):
        for _ in range(2):
            step()
        if args.device == "cuda":
            torch.cuda.empty_cache()
            step()
            torch.cuda.reset_peak_memory_stats()
        median = statistics.median(step() for _ in range(args.repeats))
        row = {"variant": name, "ms": median, "tokens_per_second_per_rank": (speed := args.tokens / median * 1e3)}
        if VARIANTS[name].favour:
            loads = sum(expert_load(model).values()).view(RANKS, -1).sum(1)  # type: ignore[attr-defined]
            row["load_over_mean"] = (loads[0] / loads.float().mean()).item()
        if args.device == "cuda":
            row |= llama.on_the_gpu(step, speed * flops_per_token(model.config, args.tokens))
    return row


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=list(SIZES), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--variants", nargs="+", choices=list(VARIANTS), default=list(VARIANTS), help="default: all")
    parser.add_argument("--layers", type=int, help="default: 16 on a GPU, 2 on the CPU")
    parser.add_argument("--tokens", type=int, help="for each rank; default: 8192, or 32")
    parser.add_argument("--repeats", type=int, default=7, help="timed steps; default: %(default)s")
    parser.add_argument("--out", type=Path, help="a folder for experts.json")
    is_gpu = parser.parse_args(argv).device == "cuda"
    parser.set_defaults(layers=16 if is_gpu else 2, tokens=8192 if is_gpu else 32, launch=None)
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    args, rows = parse(argv), {}
    for name in (name for name in VARIANTS if name in args.variants):
        # In a process of its own, since the profiler leaves each later launch slower.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            row = rows[name] = process.submit(measure, name, args).result()
        row["times_peer"] = rows[PEER]["ms"] / row["ms"] if PEER in rows else None
        load = f"\n  this rank has {row['load_over_mean']:.2f} times the mean load" if "load_over_mean" in row else ""
        print(llama.line(row) + load, flush=True)
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
        setup = {"torch": torch.__version__, "layers": args.layers, "tokens": args.tokens}
        (args.out / "experts.json").write_text(json.dumps(setup | {"rows": list(rows.values())}, indent=1))


if __name__ == "__main__":
    main()
