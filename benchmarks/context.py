"""One rank of 8 along `cp`, with one long row of transformers' Llama 3 8B and a modelled network.

    python -m benchmarks.context speed
    python -m benchmarks.context memory

`speed` needs a GPU. `memory` measures a few layers if there is one, and has `estimate` model those and all.
"""

import argparse
import gc
import json
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.llama import fill, flops_per_token
from benchmarks.workload import LLAMA_8B
from shardmesh import collectives
from shardmesh.collectives import Group, Network, Work
from shardmesh.dtensor import DeviceMesh, init_device_mesh
from shardmesh.parallel import MixedPrecisionPolicy, estimate, forward_backward, parallelize
from shardmesh.parallel.training.meter import peak_teraflops

RANKS = 8
NETWORK = Network()
Step = Callable[[], None]


def setup(layers: int, length: int, mesh: DeviceMesh, document: int = 0, **options: Any) -> tuple[nn.Module, Step]:
    config = LlamaConfig(num_hidden_layers=layers, use_cache=False, **LLAMA_8B)
    with torch.device("meta"):
        model = LlamaForCausalLM(config)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    parallelize(model, mesh, args=(torch.zeros(2, 16, dtype=torch.long),), mp_policy=policy, **options)
    fill(model, mesh.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)
    batch = dict.fromkeys(["input_ids", "labels"], torch.randint(config.vocab_size, (1, length), device=mesh.device))
    if document:
        batch["position_ids"] = torch.arange(length, device=mesh.device)[None] % document

    def step() -> None:
        forward_backward(model, batch)
        optimizer.step()
        optimizer.zero_grad()

    return model, step


@contextmanager
def one_rank(rank: int) -> Iterator[DeviceMesh]:
    collectives.init("dry", rank=rank, world_size=RANKS, network=NETWORK)
    torch.cuda.reset_peak_memory_stats()
    try:
        yield init_device_mesh("cuda", (RANKS,), mesh_dim_names=("cp",))
    finally:
        collectives.shutdown()
        gc.collect()
        torch.cuda.empty_cache()


@contextmanager
def watching_the_ring() -> Iterator[list[tuple[Any, Any]]]:
    """Gives a pair of events around each wait of the compute stream for the ring.

    What arrives is noise. The `dry` back end would give zeros, which a GPU multiplies faster than real numbers.
    """
    usual, noise, waits = Group.send_recv, torch.randn(1 << 27, device="cuda", dtype=torch.bfloat16), []

    def wait(work: Work) -> None:
        waits.append(events := (torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)))
        events[0].record(), work.wait(), events[1].record()

    def send_recv(group: Group, sends: Any, receives: Any, async_op: bool) -> Work:
        for x, _ in receives:
            x.view(-1).copy_(noise[: x.numel()]) if x.ndim == 4 else x.fill_(12)  # A log-sum-exp has no features.
        with mock.patch.object(torch.Tensor, "zero_", lambda x: x):
            work = usual(group, sends, receives, async_op)
        return Work(partial(wait, work), work.is_completed)

    with mock.patch.object(Group, "send_recv", send_recv):
        yield waits


def timed(rank: int, layers: int, args: argparse.Namespace, **options: Any) -> dict[str, float]:
    """`wire` is how long the busier direction of the rank's link carries the ring's messages, in the last step."""
    with one_rank(rank) as mesh, watching_the_ring() as waits:
        model, step = setup(layers, args.tokens, mesh, **options)
        seconds = []
        for _ in range(args.repeats + 1):
            records: list[collectives.Record] = []
            waits.clear()
            start = time.perf_counter()
            with collectives.observe(records.append):
                step()
            torch.cuda.synchronize()
            seconds.append(time.perf_counter() - start)
        flops, took = flops_per_token(model, args.tokens) * args.tokens / RANKS, statistics.median(seconds[1:])
        del model, step
    row = {"ms": 1e3 * took, "GiB": peak()}
    if "document" not in options and (most := peak_teraflops(torch.cuda.get_device_name())):
        row["% MFU"] = flops / took / most / 1e10
    if options.get("attention") == "ring":
        ways = [[record.nbytes for record in records if record.kind == kind] for kind in ("send", "recv")]
        row["ms of wire"] = 1e3 * max(sum(way) / NETWORK.within_node + len(way) * NETWORK.latency for way in ways)
        row["% hidden"] = 100 - 100 * sum(start.elapsed_time(end) for start, end in waits) / row["ms of wire"]
    return row


def peak() -> float:
    return torch.cuda.max_memory_allocated() / 2**30


def speed(args: argparse.Namespace) -> Iterator[tuple[str, dict[str, float]]]:
    options = {"recompute": "selective", "keep_matmuls": args.keep, "compile": not args.eager}
    run = partial(timed, layers=args.layers, args=args, **options)
    yield "auto (all-to-all)", run(0)
    for rank in (0, RANKS - 1):
        yield f"ring, rank {rank}", run(rank, attention="ring")
    yield "documents of 1,000 tokens", run(1, document=1000)


def memory(args: argparse.Namespace) -> Iterator[tuple[str, dict[str, float]]]:
    for layers in sorted({2, 4, args.layers}):
        job = partial(setup, layers, args.longest, recompute="full")
        row = {"modelled GiB": estimate(job, {"cp": RANKS})[0].peak / 2**30}
        if layers <= 4 and torch.cuda.is_available():
            with one_rank(0) as mesh:
                _, step = job(mesh)
                step(), step()
                del _, step
            row["measured GiB"] = peak()
        yield f"{layers} layers", row


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", nargs="?", choices=["speed", "memory"], help="default: both")
    for name, default in (("layers", 32), ("tokens", 1 << 17), ("longest", 1 << 20), ("repeats", 3)):
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--keep", type=int, default=5, help="keep_matmuls, for speed; default: 5")
    parser.add_argument("--eager", action="store_true", help="do not compile the blocks, for speed")
    parser.add_argument("--out", type=Path, help="a folder for context.json")
    args = parser.parse_args(argv)
    if args.part == "speed" and not torch.cuda.is_available():
        parser.error("speed needs a GPU")
    rows = {}
    for part in (speed, memory) if torch.cuda.is_available() else (memory,):
        for name, row in part(args) if args.part in (None, part.__name__) else ():
            rows[name] = row
            print(f"{name:<26}", *(f"{value:9.2f} {unit}" for unit, value in row.items()), flush=True)
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
        (args.out / "context.json").write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
