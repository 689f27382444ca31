"""Trains a tiny model of each of transformers' types through `parallelize`, and compares it with one device.

    python -m tests.sweep dp=2 tp=2
    python -m tests.sweep dp=4 ep=4 --pretrained

`ep` is no axis of the mesh: it goes to `parallelize`, and only the mixtures of experts are tried.
It fails if a type is wrong or hangs, or if under 95% match; with `ep`, if under 90% do.
"""

import argparse
import collections
import gc
import json
import math
import os
import pickle
import re
import sys
import tempfile
import warnings
from pathlib import Path

os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
import transformers

from tests.harness import pool
from tests.harness.rank import Task
from tests.sweep import compare, mixtures, models, pretrained


def axis(text):
    name, _, size = text.partition("=")
    return name, int(size)


def outcome(case, options, report):
    """The verdict, and a remark."""
    report.unlink(missing_ok=True)
    axes = dict(options.axes)
    arguments = {"case": case, "schedule": options.schedule, "ep": axes.pop("ep", None)}
    if options.pretrained:
        module, function = pretrained, "round_trip"
        arguments["folder"] = Path(tempfile.mkdtemp(dir=report.parent))
    else:
        module, function = compare, "compare"
        arguments |= {"stack": options.stack, "report": report}
    task = Task(module.__name__, module.__file__, function, axes, {k: pickle.dumps(v) for k, v in arguments.items()})
    try:
        pool.pool_of(options.backend, math.prod(axes.values())).run(task, options.timeout)
    except pytest.fail.Exception as failure:
        text = str(failure)
        errors = re.findall(r"^[\w.]+(?:Error|Exception)\b.*", text.partition("--- output")[0], re.MULTILINE)
        is_stuck = "had not finished" in text or not errors
        verdict = "wrong" if compare.WRONG in text else "hangs" if is_stuck else "raises"
        return verdict, text if options.verbose else "".join(errors[-1:])[:200]
    plan = json.loads(report.read_text()) if report.exists() else {"blocks": [], "slow": {}}
    if any(block in plan["slow"] for block in plan["blocks"]):
        return "matches, with blocks on DTensors", "{}: {}".format(*list(plan["slow"].items())[-1])[:200]
    return "matches", ""


def parsed():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("axes", nargs="+", type=axis, metavar="AXIS=SIZE")
    parser.add_argument("--types", nargs="+", help="only these model types")
    parser.add_argument("--stack", choices=["parallelize", "auto_plan"], default="parallelize")
    parser.add_argument("--schedule", choices=["1f1b", "interleaved", "zero_bubble"], help="for the axis pp")
    parser.add_argument("--pretrained", action="store_true", help="load a saved folder, take a step, and export it")
    parser.add_argument("--backend", choices=["gloo", "nccl"], default="gloo")
    parser.add_argument("--timeout", type=float, default=240, help="seconds before a type counts as hung")
    parser.add_argument("-v", "--verbose", action="store_true", help="show tracebacks")
    options = parser.parse_args()
    if options.stack != "parallelize" and (options.pretrained or "ep" in dict(options.axes)):
        parser.error("ep and --pretrained go through parallelize, and take no other --stack")
    return options


def main():
    options = parsed()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    types = {name: heads for name, heads in models.model_types().items() if name in (options.types or [name])}
    shrink, may_raise = models.tiny_case, 0.05
    if "ep" in dict(options.axes):
        types = {name: heads for name, heads in types.items() if mixtures.may_have_experts(name)}
        shrink, may_raise = mixtures.tiny_mixture, 0.1
    cases = {name: case for name, heads in types.items() if (case := shrink(name, heads))}
    print(f"{len(cases)} of {len(types)} types run on one device when shrunk", flush=True)
    gc.freeze()
    counts = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        for name, case in cases.items():
            verdict, remark = outcome(case, options, Path(folder, "report"))
            counts[verdict] += 1
            print(f"{name} ({case.head}) {verdict}  {remark}".rstrip(), flush=True)
    pool.close_pools()
    print(*(f"{count} {verdict}" for verdict, count in counts.most_common()), sep="; ")
    sys.exit(bool(not cases or counts["wrong"] or counts["hangs"] or counts["raises"] > may_raise * len(cases)))


if __name__ == "__main__":
    main()
