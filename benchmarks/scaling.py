"""How our host-side costs grow with the number of blocks, and with the number of ranks.

Tensors are tiny and the wire is removed, so nearly all the time is overhead. Times are this process's CPU time.
"""

import argparse
import gc
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from benchmarks import workload
from shardmesh import collectives
from shardmesh.dtensor import Shard, init_device_mesh
from shardmesh.parallel import ColwiseParallel, RowwiseParallel, fully_shard, parallelize_module


def cpu_ms(work: Callable[..., Any], *args: Any) -> float:
    start = time.process_time()
    work(*args)
    return (time.process_time() - start) * 1e3


def added_ms(plain: nn.Module, split: nn.Module, x: torch.Tensor, repeats: int) -> float:
    """The median of what a forward and backward of `split` takes beyond one of `plain` just before it."""
    steps = [workload.training_step(m, torch.optim.SGD(m.parameters()), updates=False) for m in (plain, split)]
    pairs = [[cpu_ms(step, x) for step in steps] for _ in range(3 + repeats)][3:]
    return statistics.median(second - first for first, second in pairs)


def with_blocks(job: str, blocks: int, repeats: int) -> dict[str, Any]:
    api, mesh = workload.names_of("shardmesh"), init_device_mesh("cpu", (8,))
    tp = 8 if job == "tp" else 1

    def wrap(model: nn.Sequential) -> None:
        if job == "tp":
            workload.split_layers(model, api, mesh)
        else:
            workload.shard_blocks(model, api, mesh, torch.float32)

    plain, *models = (nn.Sequential(*(workload.Block(64, n) for _ in range(blocks))) for n in (tp, 1, 1, 1))
    gc.collect()
    wrapping = statistics.median(cpu_ms(wrap, model) for model in models)
    added = added_ms(plain, models[0], torch.randn(1, 16 // tp, 64), repeats)
    return {"job": job, "blocks": blocks, "wrap_ms_a_block": wrapping / blocks, "added_ms_a_block": added / blocks}


def with_ranks(job: str, ranks: int, repeats: int) -> dict[str, Any]:
    """Eight blocks whose computed size on a rank is the same for any number of ranks."""

    def build(hidden: int) -> nn.Sequential:
        layers = [(nn.Linear(4, hidden, bias=False), nn.Linear(hidden, 4, bias=False)) for _ in range(8)]
        return nn.Sequential(*(nn.Sequential(*pair) for pair in layers))

    mesh = init_device_mesh("cpu", (ranks,))
    plain, model = (build(8), build(8 * ranks)) if job == "tp" else (build(4096), build(4096))
    if job == "tp":
        parallelize_module(model, mesh, {"*.0": ColwiseParallel(), "*.1": RowwiseParallel()})
    else:
        for module in (*model, model):
            fully_shard(module, mesh=mesh, shard_placement_fn=lambda weight: Shard(weight.shape.index(4096)))
    return {"job": job, "ranks": ranks, "added_ms_a_block": added_ms(plain, model, torch.randn(2, 4), repeats) / 8}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--blocks", type=int, nargs="+", default=[8, 20, 80])
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 64, 512, 4096])
    parser.add_argument("--repeats", type=int, default=25)
    parser.add_argument("--out", type=Path, help="a folder for scaling.json")
    args = parser.parse_args(argv)
    torch.set_num_threads(1)
    rows = []
    for measure, sizes in ((with_blocks, args.blocks), (with_ranks, args.ranks)):
        for job in ("tp", "fsdp"):
            for size in sizes:
                collectives.init(backend="dry", rank=0, world_size=size if measure is with_ranks else 8)
                rows.append(measure(job, size, args.repeats))
                collectives.shutdown()
                print(
                    *(f"{k} {v:.3f}" if isinstance(v, float) else f"{k} {v:<4}" for k, v in rows[-1].items()), sep="  "
                )
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
        (args.out / "scaling.json").write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
