"""A step of Llama 3 8B through our `Trainer`, beside the same step in a bare loop, on one rank of 8.

    python -m benchmarks.trainer --layers 8

Both train one model, in bfloat16 with compiled blocks, clip, step a fused AdamW, and pay for a modelled network.
The bare loop runs before and after, and its faster time counts. Without a GPU the model is tiny, and eager.
"""

import argparse
import gc
import itertools
import os
import statistics
import tempfile
import time
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM, TrainerCallback, TrainingArguments, default_data_collator

from benchmarks import llama
from shardmesh import collectives
from shardmesh.dtensor import init_device_mesh
from shardmesh.integrations.transformers import Trainer
from shardmesh.parallel import MixedPrecisionPolicy, forward_backward, parallelize

RANKS, WARMUP = 8, 3


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.ends.append(time.perf_counter())

    def median_ms(self) -> float:
        return statistics.median(b - a for a, b in itertools.pairwise(self.ends[WARMUP:])) * 1e3


def bare_ms(model: torch.nn.Module, tokens: torch.Tensor, steps: int) -> float:
    clock, optimizer = Clock(), torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)
    for _ in range(steps):
        loss = forward_backward(model, {"input_ids": tokens, "labels": tokens})
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        clock.on_step_end()
    return clock.median_ms()


def main() -> None:
    is_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=32 if is_gpu else 2)
    parser.add_argument("--tokens", type=int, default=8192 if is_gpu else 32, help="for each rank")
    parser.add_argument("--repeats", type=int, default=9, help="timed steps; default: %(default)s")
    args, device = parser.parse_args(), "cuda" if is_gpu else "cpu"
    steps = WARMUP + args.repeats + 1

    collectives.init("dry", rank=0, world_size=RANKS, network=collectives.Network())
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(RANKS), LOCAL_WORLD_SIZE=str(RANKS))  # For accelerate.
    mesh, policy = init_device_mesh(device, (RANKS,)), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=args.layers, use_cache=False, **llama.SIZES[device]))
    parallelize(model, mesh, args=(torch.zeros(2, 16, dtype=torch.long),), mp_policy=policy, compile=is_gpu)
    llama.fill(model, mesh.device)
    tokens = torch.randint(model.config.vocab_size // RANKS, (RANKS, args.tokens))

    rows, ours = [{"input_ids": row, "labels": row} for row in tokens] * steps, Clock()
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"per_device_train_batch_size": 1, "max_steps": steps, "learning_rate": 0.0}
        quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True}
        # First, since on the CPU it sets the number of threads.
        arguments = TrainingArguments(folder, use_cpu=not is_gpu, bf16=True, **sizes, **quiet)
        before = bare_ms(model, tokens, steps)
        Trainer(model, arguments, default_data_collator, rows, callbacks=[ours]).train()
    gc.collect()  # The trainer's optimizer.
    bare = min(before, bare_ms(model, tokens, steps))
    print(f"Trainer {ours.median_ms():.1f} ms, bare loop {bare:.1f} ms: {ours.median_ms() / bare:.3f}x")


if __name__ == "__main__":
    main()
