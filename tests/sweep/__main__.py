"""Trains a tiny model of each of transformers' types through `parallelize`, and compares it with one device.

    python -m tests.sweep dp=2 tp=2

It fails if a type is wrong or hangs, or if under 95% match.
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
from tests.sweep import compare, models


def axis(text):
    name, _, size = text.partition("=")
    return name, int(size)


def outcome(case, options, report):
    """The verdict, and a remark."""
    report.unlink(missing_ok=True)
    axes, arguments = dict(options.axes), {"case": case, "stack": options.stack, "report": report}
    arguments["schedule"] = options.schedule
    task = Task(compare.__name__, compare.__file__, "compare", axes, {k: pickle.dumps(v) for k, v in arguments.items()})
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


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("axes", nargs="+", type=axis, metavar="AXIS=SIZE")
    parser.add_argument("--types", nargs="+", help="only these model types")
    parser.add_argument("--stack", choices=["parallelize", "auto_plan"], default="parallelize")
    parser.add_argument("--schedule", choices=["1f1b", "interleaved", "zero_bubble"], help="for the axis pp")
    parser.add_argument("--backend", choices=["gloo", "nccl"], default="gloo")
    parser.add_argument("--timeout", type=float, default=240, help="seconds before a type counts as hung")
    parser.add_argument("-v", "--verbose", action="store_true", help="show tracebacks")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    types = {name: heads for name, heads in models.model_types().items() if name in (options.types or [name])}
    cases = {name: case for name, heads in types.items() if (case := models.tiny_case(name, heads))}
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
    sys.exit(bool(not cases or counts["wrong"] or counts["hangs"] or counts["raises"] > 0.05 * len(cases)))


if __name__ == "__main__":
    main()
