"""How well `estimate` does: its step and its peak beside those of a GPU, which is one rank on a modelled network.

    python -m benchmarks.estimates
    python -m benchmarks.estimates --profile profile.json --jobs 70B Mixtral

Without a GPU it gives the estimates alone, and how long each took. One rank cannot wait for other stages, so for a
pipeline the estimate is of the time in which that rank is not idle.
"""

import argparse
import json
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.jobs import Job, measure_all, profile_of_this_gpu
from shardmesh import collectives
from shardmesh.parallel import DeviceProfile, device_profile, estimate

LLAMA, MIXTURE, COMPILED = "Llama 3 8B", "Qwen3-30B-A3B", {"compile": True}
# The model of kernels and of the host was made with these in view.
FITTED = [
    Job(LLAMA, 4, {"dp": 8}, 8, 8192),
    Job(LLAMA, 4, {"dp": 8}, 8, 8192, COMPILED | {"fp8": True}),
    Job(LLAMA, 4, {"dp": 32}, 64, 2048, {"microbatches": 2}),
    Job(LLAMA, 4, {"tp": 8}, 4, 8192, COMPILED),
    Job(LLAMA, 4, {"cp": 8}, 1, 65536, {"recompute": "selective"}),
    Job(LLAMA, 2, {"cp": 8}, 1, 65536, {"attention": "ring"}, rank=7),
    Job(LLAMA, 16, {"pp": 4}, 8, 8192, {"microbatches": 8}, rank=2),
    Job(MIXTURE, 4, {"dp": 8}, 16, 8192, COMPILED | {"ep": 8}),
]
# These were first run when it was finished.
HELD_OUT = [
    Job("Llama 3 70B", 4, {"dp": 4, "tp": 8}, 8, 8192, COMPILED | {"recompute": "selective"}),
    Job("Qwen2.5 7B", 4, {"dp_replicate": 4, "dp": 8}, 128, 4096, {"microbatches": 2}),
    Job("Mixtral 8x7B", 2, {"dp": 8}, 16, 8192, {"ep": 8}),
    Job("Mistral Nemo", 3, {"cp": 4, "tp": 2}, 1, 65536, {"recompute": "full"}),
    Job("Phi-4", 8, {"pp": 2, "dp": 4}, 32, 4096, {"schedule": "interleaved", "microbatches": 4}, rank=4),
    Job("Llama 3.2 1B", 16, {"pp": 4}, 32, 4096, {"schedule": "zero_bubble", "microbatches": 8}, rank=1),
    Job("Llama 3.2 1B", 4, {"cp": 16}, 1, 131072),
    Job("GPT-2 large", 12, {"dp": 8}, 256, 1024),
    Job("Qwen3 14B", 6, {"tp": 8}, 1, 8192, COMPILED, is_captured=True),
]
# Here the GPU waits for the host, whose speed differs from one machine to the next.
ON_THE_HOST = [Job(LLAMA, 4, {"tp": 8}, 1, 1024), Job("tiny", 8, {"dp": 8}, 8, 64)]
KINDS = {"fitted": FITTED, "held out": HELD_OUT, "on the host": ON_THE_HOST}


def estimated(job: Job, profile: DeviceProfile) -> dict[str, float]:
    start = time.perf_counter()
    (row,) = estimate(job.setup, job.mesh, ranks=[job.rank], profile=profile, network=collectives.Network())
    return {"step": row.step * (1 - row.idle), "peak": row.peak, "took": time.perf_counter() - start}


def line(row: dict[str, Any]) -> str:
    guess, real = row["estimated"], row.get("measured")
    if real is None:
        return (
            f"{guess['step'] * 1e3:6.0f} ms  {guess['peak'] / 2**30:6.2f} GiB  in {guess['took']:4.1f} s  {row['job']}"
        )
    if real["step"] is None:
        return f"out of memory, at an estimated {guess['peak'] / 2**30:.2f} GiB  {row['job']}"
    step, peak = (guess[key] / real[key] - 1 for key in ("step", "peak"))
    times, sizes = f"{guess['step'] * 1e3:5.0f} for {real['step'] * 1e3:5.0f} ms", f"{real['peak'] / 2**30:6.2f} GiB"
    return f"{times} {step:+6.1%}  {sizes} {peak:+6.1%}  {row['kind']:<12} {row['job']}"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jobs", nargs="+", default=[""], metavar="WORD", help="only those with one of these words")
    parser.add_argument("--profile", type=device_profile, help="default: the one that is shipped for this GPU")
    parser.add_argument("--repeats", type=int, default=5, help="timed steps; default: %(default)s")
    parser.add_argument("--out", type=Path, help="a folder for estimates.json")
    args = parser.parse_args(argv)
    jobs = [(kind, job) for kind, some in KINDS.items() for job in some if any(word in str(job) for word in args.jobs)]
    profile, rows = args.profile or profile_of_this_gpu(), []
    workers, context = 4 if torch.cuda.is_available() else 1, multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, context, os.putenv, ("CUDA_VISIBLE_DEVICES", "")) as pool:
        guesses = pool.map(partial(estimated, profile=profile), [job for _, job in jobs])
        reals = measure_all([job for _, job in jobs], args.repeats) if torch.cuda.is_available() else [None] * len(jobs)
        for (kind, job), guess, real in zip(jobs, guesses, reals, strict=True):
            rows.append({"job": str(job), "kind": kind, "estimated": guess, "measured": real})
            print(line(rows[-1]), flush=True)
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
        (args.out / "estimates.json").write_text(json.dumps({"profile": profile.name, "rows": rows}, indent=1))


if __name__ == "__main__":
    main()
