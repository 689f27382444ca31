"""Run PyTorch's installed OpInfo database on 4 real ranks: `python -m tests.conformance --help`.

Each op is checked for values and gradients under six layouts of each sample. An op that hangs or kills a rank is
recorded as such, and the run goes on with new ranks.
"""

import argparse
import json
import multiprocessing
import os
import re
import socket
import sys
import time
import traceback
from collections import Counter
from multiprocessing.connection import wait

os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")

import torch

from shardmesh.dtensor import fallback
from tests.conformance.checks import UNDEFINED, Options, check, database, stack

RANKS = 4


def serve(rank, port, name, ops, options, pipe):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS), LOCAL_WORLD_SIZE=str(RANKS))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    api, gathered = stack(name, options.device), set()
    fallback.warn_once = lambda op, nbytes: gathered.add(str(op))
    while (index := pipe.recv()) is not None:
        gathered.clear()
        try:
            result = {"verdict": "ok", "cases": check(api, ops[index], options)}
        except Exception as error:
            text = " ".join([*f"{error!r}"[:300].replace("\\n", " ").split(), *getattr(error, "__notes__", [])])
            verdict = "wrong" if isinstance(error, AssertionError) else "raises"
            result = {"verdict": verdict, "detail": text, "traceback": traceback.format_exc()}
        pipe.send({**result, "gathered": sorted(gathered)})


class Job:
    """Ranks forked from this process, which has already paid for the imports."""

    def __init__(self, *arguments):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        context = multiprocessing.get_context("fork")
        self.pipes, self.ranks = [], []
        for rank in range(RANKS):
            ours, theirs = context.Pipe()
            self.ranks.append(context.Process(target=serve, args=(rank, port, *arguments, theirs), daemon=True))
            self.ranks[-1].start()
            self.pipes.append(ours)
            theirs.close()

    def run(self, index, timeout):
        results, waiting, deadline = [], list(self.pipes), time.monotonic() + timeout
        try:
            for pipe in self.pipes:
                pipe.send(index)
            while waiting and (ready := wait(waiting, max(deadline - time.monotonic(), 0))):
                waiting.remove(ready[0])
                results.append(ready[0].recv())
                if results[-1]["verdict"] != "ok":
                    deadline = min(deadline, time.monotonic() + 2)
        except (EOFError, OSError):
            return {"verdict": "dies"}
        failures = [result for result in results if result["verdict"] != "ok"]
        if waiting:
            return {**(failures[0] if failures else {}), "verdict": "hangs"}
        return failures[0] if failures else results[0]

    def close(self):
        for rank in self.ranks:
            rank.kill()
            rank.join()


def run_all(name, ops, options, arguments):
    results, job = {}, None
    for index, op in enumerate(ops):
        job = job or Job(name, ops, options)
        result = results[op.full_name] = job.run(index, arguments.timeout)
        if result["verdict"] != "ok":
            job = job.close()  # The ranks may have failed at different points.
            if name == "shardmesh" or arguments.verbose:
                detail = result.get("traceback" if arguments.verbose else "detail", "")
                print(f"{name}: {op.full_name} {result['verdict']} {detail}", flush=True)
    if job:
        job.close()
    return results


def summarize(name, results):
    """Prints the counts, and returns whether all is well."""
    defined = {op: result for op, result in results.items() if not UNDEFINED.match(op)}
    verdicts = Counter(result["verdict"] for result in defined.values())
    compared = {op: result for op, result in defined.items() if result.get("cases")}
    print(
        f"{name}: {len(compared)} of {len(defined)} ops match one device in {sum(r['cases'] for r in compared.values())} cases"
    )
    print(f"  {dict(verdicts)}; {len(results) - len(defined)} more have no defined value on a sharded tensor")
    print(f"  with no sample that one device can run: {[op for op, r in defined.items() if r.get('cases') == 0]}")
    if name == "shardmesh":
        print(f"  {sum(not result['gathered'] for result in compared.values())} never use the gathering fallback")
    clear = all(
        results[op]["verdict"] in ("ok", "raises") for op in results.keys() - defined.keys() if "lstsq" not in op
    )
    return clear and verdicts["ok"] == len(defined)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stacks", nargs="+", choices=["shardmesh", "torch"], default=["shardmesh"])
    parser.add_argument("-k", default="", help="only ops whose name matches this regular expression")
    parser.add_argument("--part", default="1/1", help="such as 2/3, to run the second third of the ops")
    parser.add_argument("--samples", type=int, default=Options.samples, help="at most this many for each op")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--form", choices=["function", "inplace", "out"], default="function")
    parser.add_argument("--second-order", action="store_true")
    parser.add_argument("--timeout", type=float, default=180, help="seconds before an op counts as hung")
    parser.add_argument("--json", help="write each op's result to this file")
    parser.add_argument("-v", "--verbose", action="store_true")
    arguments = parser.parse_args()
    dtype = getattr(torch, arguments.dtype)
    options = Options(arguments.samples, arguments.seed, dtype, arguments.form, arguments.second_order)
    part, parts = map(int, arguments.part.split("/"))
    ops = [op for op in database(options) if re.search(arguments.k, op.full_name)][part - 1 :: parts]
    results = {name: run_all(name, ops, options, arguments) for name in arguments.stacks}
    if arguments.json:
        with open(arguments.json, "w") as file:
            json.dump(results, file, indent=1)
    passed = {name: summarize(name, each) for name, each in results.items()}
    sys.exit(not passed.get("shardmesh", True))


if __name__ == "__main__":
    main()
