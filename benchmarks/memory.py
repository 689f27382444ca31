"""One rank's GPU memory under FSDP, beside FSDP2: while it starts from `meta`, and over many steps with AdamW."""

import argparse
import gc
import json
from pathlib import Path
from typing import Any

import torch
from torch import nn

from benchmarks import steps, workload


def measure(stack: str, args: argparse.Namespace) -> dict[str, Any]:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    with torch.device("meta"):
        model = nn.Sequential(*(workload.Block(args.width) for _ in range(args.blocks)))
    row = {"stack": stack, "whole_model": sum(parameter.nbytes for parameter in model.parameters())}
    mesh = steps.mesh_of(stack, "cuda", (steps.RANKS, 1))["dp"]
    workload.shard_blocks(model, workload.names_of(stack), mesh, torch.bfloat16)
    if stack == "torch":
        steps.share_wire(model, steps.RANKS)
    model.to_empty(device="cuda")
    torch.manual_seed(0)
    for module in model.modules():
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
    row["start_peak"] = torch.cuda.max_memory_allocated()
    step = workload.training_step(model, torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True))
    x, peaks = torch.randn(1, args.tokens, args.width, device="cuda", dtype=torch.bfloat16), []
    for _ in range(args.steps):
        torch.cuda.reset_peak_memory_stats()
        step(x)
        peaks.append((torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()))
    for name, (allocated, reserved) in (("step_5", peaks[4]), ("last_step", peaks[-1]), ("any_step", map(max, *peaks))):
        row |= {f"{name}_peak": allocated, f"{name}_reserved": reserved}
    return {key: value if key == "stack" else round(value / 2**30, 3) for key, value in row.items()}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("width", 4096), ("blocks", 8), ("tokens", 2048), ("steps", 200)):
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--out", type=Path, help="a folder for memory.json")
    args = parser.parse_args(argv)
    if not torch.cuda.is_available():
        print("skipped: this benchmark needs a GPU")
        return
    steps.start_stacks()
    rows = [measure(stack, args) for stack in ("shardmesh", "torch")]
    print(f"{'GiB':<20}", *(f"{row['stack']:>10}" for row in rows))
    for key in list(rows[0])[1:]:
        print(f"{key:<20}", *(f"{row[key]:>10.3f}" for row in rows))
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
        (args.out / "memory.json").write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
