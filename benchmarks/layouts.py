"""How well `parallelize` chooses: the layout that it takes, beside its likeliest rivals, on one GPU as one rank.

    python -m benchmarks.layouts
    python -m benchmarks.layouts --cases mixture

The rivals are the next two, the best with each axis, the best with other options on the same mesh, and two that are
modelled to be faster but to need more than may be used, though no more than the GPU has. A pipeline's time is that of
its first rank without waits, so it is flattered.

Without a GPU it lists the layouts, and times the planning of a large job.
"""

import argparse
import json
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.jobs import BF16, Job, measure_all, model_of, profile_of_this_gpu
from shardmesh.parallel import DeviceProfile, device_profile
from shardmesh.parallel.analysis.example import Example
from shardmesh.parallel.choosing.layout import Option, Task
from shardmesh.parallel.choosing.search import Search
from shardmesh.parallel.training.surveying import survey_of

# The meshes say only how many GPUs there are.
CASES = {
    "short": Job("Llama 3 8B", 32, {"dp": 16}, 32, 8192, {"compile": True}),
    "long": Job("Llama 3 8B", 32, {"dp": 8}, 1, 131072, {"compile": True}),
    "mixture": Job("Qwen3-30B-A3B", 48, {"dp": 16}, 32, 8192, {"compile": True}),
}
LARGE = Job("Llama 3 70B", 80, {"dp": 1024}, 2048, 8192)


def search_for(job: Job, profile: DeviceProfile) -> Search:
    ids = torch.zeros(2, job.tokens, dtype=torch.long)
    task = Task(profile=profile, rows=job.rows, mp_policy=BF16, **job.options)
    return Search(
        survey_of(model_of(job.model, job.layers), Example((), {"input_ids": ids, "labels": ids}), task)[0], task
    )


def rivals(search: Search, ranks: int) -> list[Option]:
    """The chosen one first."""
    options = [each for each in search.options(ranks) if search.fits(each)]
    found, chosen = options[:3], options[0].layout
    for axis in ("pp", "cp", "tp", "ep"):
        found += [each for each in options if getattr(each.layout.shape, axis) > 1][:1]
    others = [each for each in search.on(chosen.shape) if each.layout.recompute not in (chosen.recompute, "auto")]
    found += sorted(filter(search.fits, others), key=lambda each: each.cost.step)[:1]
    roomier = Search(search.survey, replace(search.task, memory_limit=search.task.profile.memory)).options(ranks)
    found += [each for each in roomier if each.cost.step < options[0].cost.step and not search.fits(each)][:2]
    return list({each.layout: each for each in found}.values())


def job_on(case: Job, option: Option) -> Job:
    return replace(case, mesh=option.layout.shape.mesh, options=case.options | option.layout.options)


def compare(case: Job, profile: DeviceProfile, repeats: int) -> list[dict[str, Any]]:
    options, rows = rivals(search_for(case, profile), case.mesh["dp"]), []
    jobs = [job_on(case, option) for option in options]
    reals: Any = measure_all(jobs, repeats) if torch.cuda.is_available() else [None] * len(jobs)
    for (layout, cost), real in zip(options, reals, strict=True):
        rows.append({"layout": str(layout), "modelled": cost._asdict(), "measured": real})
        text = f"modelled {cost.step * 1e3:6.0f} ms {cost.peak / 2**30:5.1f} GiB"
        if real is not None:
            figures = real["step"] and f"{real['step'] * 1e3:6.0f} ms {real['peak'] / 2**30:5.1f} GiB"
            text += f"  measured {figures or 'out of memory':<19}"
        print(f"  {text}  {layout}", flush=True)
    if times := [row["measured"]["step"] for row in rows if row["measured"]]:
        verdict = times[0] and f"takes {times[0] / min(filter(None, times)):.3f} times as long as the best"
        print(f"  The chosen one {verdict or 'does not fit'}.")
    return rows


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="*", choices=list(CASES), default=list(CASES), help="default: all")
    parser.add_argument("--profile", type=device_profile, help="default: the one that is shipped for this GPU")
    parser.add_argument("--repeats", type=int, default=2, help="timed steps; default: %(default)s")
    parser.add_argument("--out", type=Path, help="a folder for layouts.json")
    args = parser.parse_args(argv)
    profile, results = args.profile or profile_of_this_gpu(), dict[str, Any]()
    for name, case in ((name, CASES[name]) for name in args.cases):
        print(f"{case.model} on {case.mesh['dp']} GPUs, {case.rows} x {case.tokens:,} tokens")
        results[name] = compare(case, profile, args.repeats)
    if not torch.cuda.is_available():
        start = time.perf_counter()
        count, results["seconds"] = (
            len(search_for(LARGE, profile).options(LARGE.mesh["dp"])),
            time.perf_counter() - start,
        )
        print(f"{LARGE.model} on {LARGE.mesh['dp']:,} GPUs: {count} meshes in {results['seconds']:.0f} s")
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
        (args.out / "layouts.json").write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
