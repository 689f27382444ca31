"""The host time of one op on a sharded tensor, once its plan is cached, beside PyTorch's DTensor and a plain tensor.

One process stands for rank 0 of 4, and the tensors are tiny. The stacks take turns, and times are CPU time.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed import tensor as peer
from torch.testing._internal.distributed.fake_pg import FakeStore

from shardmesh import collectives, dtensor


def ops(place: Callable[..., torch.Tensor]) -> dict[str, Callable[[], Any]]:
    x, y, learned = place((8, 8), 0), place((8, 8), 0), place((8, 8), 0).requires_grad_()
    weight, scale, many = place((8, 8), None), place((8,), None), [place((8, 8), 0) for _ in range(32)]
    return {
        "add": lambda: x + y,
        "add_": lambda: x.add_(y),
        "mul by a number": lambda: x * 0.5,
        "mul, recorded by autograd": lambda: learned * y,
        "silu": lambda: F.silu(y),
        "mm": lambda: torch.mm(y, weight),
        "transpose": lambda: x.transpose(0, 1),
        "view": lambda: x.view(-1, 2, 4),
        "sum": lambda: x.sum(1),
        "softmax": lambda: y.softmax(1),
        "layer_norm": lambda: F.layer_norm(y, (8,), scale, scale),
        "cat": lambda: torch.cat([x, y], 1),
        "foreach_add_ of 32": lambda: torch._foreach_add_(many, 0.5),
    }


def placing(api: Any) -> Callable[..., torch.Tensor]:
    mesh = api.init_device_mesh("cpu", (4,))

    def place(shape: tuple[int, ...], dim: int | None) -> torch.Tensor:
        placement = api.Replicate() if dim is None else api.Shard(dim)
        return api.distribute_tensor(torch.randn(shape), mesh, [placement], src_data_rank=None)

    return place


def microseconds(op: Callable[[], Any], calls: int) -> float:
    start = time.thread_time()
    for _ in range(calls):
        op()
    return (time.thread_time() - start) / calls * 1e6


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=21)
    parser.add_argument("--out", default="runs/benchmarks")
    args = parser.parse_args(argv)
    torch.set_num_threads(1)
    dist.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
    collectives.init(backend="dry", rank=0, world_size=4)
    stacks = {
        "plain": ops(lambda shape, dim: torch.randn(shape)),
        "torch": ops(placing(peer)),
        "shardmesh": ops(placing(dtensor)),
    }
    rows = []
    print(f"{'microseconds':28}{'plain':>8}{'torch':>8}{'shardmesh':>11}{'ratio':>7}")
    for name in stacks["plain"]:
        turns = [
            {stack: microseconds(each[name], 200) for stack, each in stacks.items()} for _ in range(args.repeats + 1)
        ][1:]
        row = {stack: statistics.median(turn[stack] for turn in turns) for stack in stacks}
        row["ratio"] = statistics.median(turn["shardmesh"] / turn["torch"] for turn in turns)
        print(f"{name:28}{row['plain']:8.1f}{row['torch']:8.1f}{row['shardmesh']:11.1f}{row['ratio']:7.2f}")
        rows.append({"op": name, **row})
    Path(args.out).mkdir(parents=True, exist_ok=True)
    (Path(args.out) / "dispatch.json").write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
