"""Run PyTorch's installed OpInfo database on 4 real ranks: `python -m tests.conformance --help`.

Each op is checked for values and gradients under six layouts of each sample. An op that hangs or kills a rank is
recorded as such, and the run goes on with new ranks.
"""

import argparse
import json
import multiprocessing
import os
import re
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")

import torch

from tests.conformance.checks import UNDEFINED, Options, database
from tests.conformance.job import Job


def run_all(name, options, arguments):
    part, parts = map(int, arguments.part.split("/"))
    ops = [op for op in database(options) if re.search(arguments.k, op.full_name)][part - 1 :: parts]
    results, job = {}, None
    for index, op in enumerate(ops):
        job = job or Job(name, options)
        result = results[op.full_name] = job.run(op, arguments.timeout)
        if index % 50 == 49:
            print(f"{name}: {index + 1} of {len(ops)} ops done", flush=True)
        if result["verdict"] != "ok":
            job = job.close()  # The ranks may have failed at different points.
            if name == "shardmesh" or arguments.verbose:
                detail = result.get("traceback" if arguments.verbose else "detail", "")
                print(f"{name}: {op.full_name} {result['verdict']} {detail}", flush=True)
    if job:
        job.close()
    return results


def summarize(name, results, form):
    """Prints the counts, and returns whether all is well."""
    defined = {op: result for op, result in results.items() if not UNDEFINED.match(op)}
    verdicts = Counter(result["verdict"] for result in defined.values())
    compared = {op: result for op, result in defined.items() if result.get("cases")}
    cases = sum(result["cases"] for result in compared.values())
    if form == "rules":
        print(f"{name}: {cases} shardings of single ops match the whole op; {dict(verdicts)}")
        return verdicts["ok"] == len(defined) and cases > 0
    print(f"{name}: {len(compared)} of {len(defined)} ops match one device, in {cases} cases; {dict(verdicts)}")
    print(f"  {len(results) - len(defined)} more have no defined value on a sharded tensor")
    if idle := [op for op, result in defined.items() if result.get("cases") == 0]:
        print(f"  no sample was compared of {', '.join(idle)}")
    if name == "shardmesh":
        print(f"  {sum(not result['gathered'] for result in compared.values())} never use the gathering fallback")
    undefined = [result["verdict"] for op, result in results.items() if op not in defined and "lstsq" not in op]
    return len(compared) == len(defined) > 0 and set(undefined) <= {"ok", "raises"}


def main(argv=None):
    """Returns whether all is well."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stacks", nargs="+", choices=["shardmesh", "torch"], default=["shardmesh"])
    parser.add_argument("-k", default="", help="only ops whose name matches this regular expression")
    parser.add_argument("--part", default="1/1", help="such as 2/3, to run the second third of the ops")
    parser.add_argument("--samples", type=int, default=Options.samples, help="at most this many for each op")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--form", choices=["function", "inplace", "out", "sharing", "rules"], default="function")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="the ranks share one card")
    parser.add_argument("--second-order", action="store_true")
    parser.add_argument("--timeout", type=float, default=90, help="seconds before an op counts as hung")
    parser.add_argument("--json", help="write each op's result to this file")
    parser.add_argument("-v", "--verbose", action="store_true")
    arguments = parser.parse_args(argv)
    dtype = getattr(torch, arguments.dtype)
    options = Options(
        arguments.samples, arguments.seed, dtype, arguments.form, arguments.second_order, arguments.device
    )
    database(options)  # Imported once, before any fork.
    with ProcessPoolExecutor(len(arguments.stacks), multiprocessing.get_context("fork")) as pool:
        runs = {name: pool.submit(run_all, name, options, arguments) for name in arguments.stacks}
        results = {name: run.result() for name, run in runs.items()}
    if arguments.json:
        with open(arguments.json, "w") as file:
            json.dump(results, file, indent=1)
    passed = {name: summarize(name, each, options.form) for name, each in results.items()}
    return passed.get("shardmesh", True)


if __name__ == "__main__":
    sys.exit(not main())
