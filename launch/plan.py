"""`shardmesh plan`: the best layouts of a model on so many GPUs, found with no GPU."""

import argparse
import json
import sys
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from shardmesh.launch.plan_models import ModelError, example_of, model_named
from shardmesh.parallel import MixedPrecisionPolicy, PlanError, device_profile
from shardmesh.parallel.analysis.model import ExampleError
from shardmesh.parallel.choosing import report
from shardmesh.parallel.choosing.layout import Option, Task
from shardmesh.parallel.choosing.search import MOST_RANKS, Search
from shardmesh.parallel.hardware.profile import DeviceProfile
from shardmesh.parallel.hardware.shipped import PROFILES
from shardmesh.parallel.pipeline.schedules import KINDS
from shardmesh.parallel.tables import as_bytes, as_seconds, as_table
from shardmesh.parallel.training.surveying import survey_of

_MOST_TOKENS, _MOST_ROWS = 1 << 21, 1 << 20
_POLICY = "MixedPrecisionPolicy(torch.bfloat16, torch.float32)"


def _count(most: int) -> Any:
    def count(text: str) -> int:
        if not 1 <= (number := int(text)) <= most:
            raise argparse.ArgumentTypeError(f"it is from 1 to {most:,}; got {number:,}")
        return number

    return count


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("shardmesh plan", description="Model a step on each layout, and print the best.")
    models = "a Hugging Face name, a folder with a config.json, or a factory as FILE.py:FUNCTION or MODULE:FUNCTION"
    parser.add_argument("model", metavar="MODEL", help=models)
    parser.add_argument("--gpus", type=_count(MOST_RANKS), required=True)
    parser.add_argument("--tokens", type=_count(_MOST_TOKENS), help="in a row; needless if a factory gives a batch")
    parser.add_argument("--batch", type=_count(_MOST_ROWS), required=True, help="the rows of a step, over all GPUs")
    hardware = parser.add_argument_group("the hardware")
    profiles = f"a file of `shardmesh measure`, or one of: {', '.join(PROFILES)}; default: %(default)s"
    hardware.add_argument("--profile", default="H100", help=profiles)
    hardware.add_argument("--gpus-per-node", type=_count(MOST_RANKS), help="default: the profile's")
    hardware.add_argument("--within-node", type=float, metavar="GB/S", help="for each GPU; default: the profile's")
    hardware.add_argument("--between-nodes", type=float, metavar="GB/S", help="for each GPU; default: the profile's")
    hardware.add_argument("--memory-limit", type=float, metavar="GIB", help="default: 85%% of a GPU's")
    job = parser.add_argument_group("the job, as for parallelize")
    job.add_argument("--float32", action="store_true", help="compute in the weights' dtype, and not in bfloat16")
    job.add_argument("--compile", action="store_true")
    job.add_argument("--fp8", action="store_true")
    job.add_argument("--ep", type=_count(MOST_RANKS))
    job.add_argument("--schedule", choices=KINDS)
    job.add_argument("--microbatches", type=_count(_MOST_ROWS))
    job.add_argument("--recompute", choices=("none", "selective", "full", "auto"))
    output = parser.add_argument_group("the output")
    output.add_argument("--top", type=_count(1 << 20), default=5, help="how many layouts; default: %(default)s")
    output.add_argument("--json", action="store_true", help="print JSON")
    output.add_argument("--plot", type=Path, metavar="FILE", help="draw all layouts' memory against their speed")
    return parser


def _profile(args: argparse.Namespace) -> DeviceProfile:
    profile, speeds = (
        device_profile(args.profile),
        {name: vars(args)[name] for name in ("within_node", "between_nodes")},
    )
    if any(speed is not None and not speed >= 1e-6 for speed in speeds.values()):
        raise ValueError(f"a link's speed is in GB a second, and above 0; got {speeds}")
    given: dict[str, Any] = {name: speed * 1e9 for name, speed in speeds.items() if speed is not None}
    given |= {"ranks_per_node": args.gpus_per_node} if args.gpus_per_node else {}
    return replace(profile, network=replace(profile.network, **given))


def _task(args: argparse.Namespace) -> Task:
    profile = _profile(args)
    if args.memory_limit is not None and not 1 <= args.memory_limit * 2**30 <= profile.memory:
        most = as_bytes(profile.memory)
        raise ValueError(f"--memory-limit is in GiB, above 0 and at most the GPU's {most}; got {args.memory_limit}")
    if args.fp8 and profile.fp8_matmul <= profile.matmul:
        raise ValueError(f"the profile {profile.name} has no fp8; leave out --fp8")
    return Task(
        profile=profile,
        rows=args.batch,
        mp_policy=None if args.float32 else MixedPrecisionPolicy(torch.bfloat16, torch.float32),
        memory_limit=args.memory_limit and int(args.memory_limit * 2**30),
        **{name: vars(args)[name] for name in ("compile", "fp8", "ep", "schedule", "microbatches", "recompute")},
    )


def code_for(option: Option, task: Task) -> str:
    """One line, which takes `model` and `batch`."""
    mesh, layout = option.layout.shape.mesh, option.layout
    options = {name: json.dumps(value, default=repr) for name, value in layout.options.items()}
    options |= {"experts": "ExpertParallel()"} if "experts" in options else {}
    options |= {"mp_policy": _POLICY} if task.mp_policy else {}
    options |= {name: str(vars(task)[name]) for name in ("compile", "fp8", "memory_limit") if vars(task)[name]}
    made = f'init_device_mesh("cuda", {tuple(mesh.values())}, mesh_dim_names={tuple(mesh)})'.replace("'", '"')
    return f"parallelize(model, {made}, kwargs=batch{''.join(f', {name}={text}' for name, text in options.items())})"


def _row(option: Option, search: Search) -> dict[str, Any]:
    (layout, cost), task = option, search.task
    row = {"layout": str(layout), "mesh": layout.shape.mesh, "ep": layout.shape.ep, "schedule": layout.schedule}
    row |= {"stages": layout.stages, "recompute": layout.recompute, "microbatches": layout.microbatches}
    row |= cost._asdict() | {"peak": round(cost.peak), "fits": search.fits(option)}  # type: ignore[dict-item]
    return row | {"tokens_per_second": task.rows * search.survey.length / cost.step, "code": code_for(option, task)}


def _table(rows: list[dict[str, Any]]) -> str:
    lines = [["", "layout", "step", "tokens/s", "MFU", "exposed", "idle", "memory", ""]]
    for at, row in enumerate(rows, 1):
        notes = ["does not fit"] * (not row["fits"]) + ["limited by the host"] * row["is_host_bound"]
        speed = float(f"{row['tokens_per_second']:.2g}")  # A model has no more digits.
        times = [as_seconds(row["step"]), f"{speed:,.0f}", f"{row['utilization']:.0%}"]
        losses = [f"{row['exposed'] / row['step']:.0%}", f"{row['idle']:.0%}"]
        lines.append([str(at), row["layout"], *times, *losses, as_bytes(row["peak"]), ", ".join(notes)])
    return "\n".join([as_table(lines, of_words=2), "", *(f"{at}  {row['code']}" for at, row in enumerate(rows, 1))])


def _plot(rows: list[dict[str, Any]], shown: int, title: str, room: float, path: Path) -> None:
    from matplotlib.figure import Figure

    axes = (figure := Figure(figsize=(10, 6), layout="constrained")).subplots()
    points = [(row["peak"] / 2**30, row["tokens_per_second"]) for row in rows]
    sizes, speeds = zip(*points, strict=True)
    axes.scatter(sizes, speeds, s=12, c=["tab:gray" if row["fits"] else "tab:red" for row in rows])
    for point, row in zip(points[: min(shown, 10)], rows, strict=False):
        axes.scatter(*point, s=60, label=row["layout"])
    axes.axvline(room / 2**30, color="tab:red", linestyle="--", label="the most that fits")
    axes.set(xlabel="GiB a GPU, modelled", ylabel="tokens a second, modelled", ylim=(0, None))
    axes.set_xlim(
        0, min(max(max(x for x, _ in points) * 1.05, room / 2**30 * 1.1), max(3 * room / 2**30, points[0][0] * 2))
    )
    axes.set_title(title, parse_math=False)
    figure.legend(loc="outside lower center", ncols=2)
    figure.savefig(path, dpi=120)


def _plan(args: argparse.Namespace) -> int:
    task = _task(args)
    model, batch = model_named(args.model)
    search = Search(survey_of(model, example_of(model, batch, args.tokens), task)[0], task)
    options = search.options(args.gpus)
    problem = None if options and search.fits(options[0]) else report.refused(search, args.gpus, options)
    rows, title = [_row(option, search) for option in options], f"{args.model} on {report.described(search, args.gpus)}"
    if args.json:
        facts = {"model": args.model, "gpus": args.gpus, "batch": args.batch, "tokens": search.survey.length}
        facts |= {"profile": task.profile.name, "is_measured": task.profile.is_measured, "room": round(task.room)}
        print(json.dumps(facts | {"problem": problem, "layouts": rows[: args.top]}, indent=1))
    elif rows:
        source = "measured" if task.profile.is_measured else "not measured"
        print(f"{title}. All figures are modelled, from a profile that was {source}.\n\n{_table(rows[: args.top])}")
    is_doubtful = search.survey.mixes_rows or search.survey.mixes_positions
    for caution in report.cautions(search, options[0]) if is_doubtful and not problem else ():
        print(f"shardmesh plan: {caution}", file=sys.stderr)
    if problem:
        print(f"shardmesh plan: {problem}", file=sys.stderr)
    if args.plot and rows:
        _plot(rows, args.top, title, task.room, args.plot)
    return int(problem is not None)


def main(argv: Sequence[str]) -> int:
    args = (parser := _parser()).parse_args(argv)
    if args.plot and not find_spec("matplotlib"):
        parser.error("--plot needs matplotlib: pip install matplotlib")
    try:
        return _plan(args)
    except (ExampleError, ModelError, OSError, PlanError, ValueError) as error:
        parser.exit(2, f"shardmesh plan: {error}\n")
