"""What fp8 does to a loss: a small Llama learns the bytes of Python's language reference, in bfloat16 and in fp8.

    python -m benchmarks.fp8_loss
    shardmesh run --nproc-per-node 2 -m benchmarks.fp8_loss

For each seed, every variant starts from the same weights and gets the same batches. Without a GPU the model is tiny.
"""

import argparse
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from examples import corpus
from shardmesh import collectives
from shardmesh.parallel import MixedPrecisionPolicy, forward_backward, parallelize

VARIANTS = {"bf16": False, "row": "row", "tensor": "tensor"}
PAGE, LAST_STEPS = 2048, 50


def trained(fp8: Any, seed: int, args: argparse.Namespace) -> dict[str, float]:
    """The mean loss of the last steps, and that of every tenth page, which is held out."""
    pages = corpus.byte_tokens(corpus.read_text(None)).split(PAGE)
    held_out, seen = torch.cat(pages[::10]), torch.cat([page for at, page in enumerate(pages) if at % 10])

    def batch(tokens: torch.Tensor, step: int) -> dict[str, torch.Tensor]:
        ids = corpus.batch_at(tokens, step, args.rows, args.width)[0].contiguous()
        return {"input_ids": ids, "labels": ids}

    sizes = {"hidden_size": args.width, "intermediate_size": 3 * args.width, "num_attention_heads": 4}
    torch.manual_seed(seed)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=256, num_hidden_layers=args.layers, use_cache=False, **sizes))
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    parallelize(model, kwargs=batch(seen, 0), mp_policy=policy, compile=torch.cuda.is_available(), fp8=fp8)
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True), []
    rates = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 50, 1) * (1 + math.cos(math.pi * step / args.steps)) / 2
    )
    for step in range(args.steps):
        losses.append(forward_backward(model, batch(seen, step)))
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        rates.step()
    with torch.no_grad():
        tests = [model(**batch(held_out, step)).loss for step in range(10)]
    return {"training": torch.stack(losses[-LAST_STEPS:]).mean().item(), "held out": torch.stack(tests).mean().item()}


def comparison(runs: list[dict[str, float]], peers: list[dict[str, float]]) -> Iterator[str]:
    for kind in runs[0]:
        own, theirs = (torch.tensor([run[kind] for run in each]) for each in (runs, peers))
        by_seed = " ".join(f"{ratio - 1:+.2%}" for ratio in own / theirs)
        yield f"  {kind} {own.mean():.4f} ({own.mean() / theirs.mean() - 1:+.2%}; by seed {by_seed})"


def main(argv: list[str] | None = None) -> None:
    parser, has_gpu = argparse.ArgumentParser(description=__doc__), torch.cuda.is_available()
    sizes = {"steps": (500, 60), "layers": (4, 2), "width": (256, 32), "rows": (16, 8), "seeds": (3, 1)}
    for name, (large, small) in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=large if has_gpu else small, help="default: %(default)s")
    parser.add_argument("--variants", nargs="+", choices=list(VARIANTS), default=list(VARIANTS), help="default: all")
    parser.add_argument("--out", type=Path, help="a folder for fp8_loss.json")
    args, rows = parser.parse_args(argv), {}
    is_first = collectives.init().rank == 0
    for name in args.variants:
        rows[name] = [trained(VARIANTS[name], seed, args) for seed in range(args.seeds)]
        if is_first:
            print(f"{name:<7}", *comparison(rows[name], rows[args.variants[0]]), flush=True)
    if args.out and is_first:
        args.out.mkdir(parents=True, exist_ok=True)
        (args.out / "fp8_loss.json").write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
