"""Four ranks that check the ops they are sent, and that are given up if one fails, hangs or dies."""

import logging
import multiprocessing
import os
import socket
import time
import traceback
import warnings
from multiprocessing.connection import wait

import torch

from shardmesh.dtensor.dispatch import fallback
from tests.conformance.checks import check, database, stack
from tests.conformance.rules import check_rules

RANKS = 4


def serve(rank, port, name, options, pipe):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS), LOCAL_WORLD_SIZE=str(RANKS))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo", SHARDMESH_SHARE_GPU="1")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    api, gathered = stack(name, options.device), set()
    fallback.warn_once = lambda op, nbytes: gathered.add(str(op))
    ops = {op.full_name: op for op in database(options)}
    while True:
        op = ops[pipe.recv()]
        gathered.clear()
        try:
            with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # The tolerance is float32's.
                cases = (check_rules if options.form == "rules" else check)(api, op, options)
            result = {"verdict": "ok", "cases": cases}
        except Exception as error:
            text = " ".join([*f"{error!r}"[:900].replace("\\n", " ").split(), *getattr(error, "__notes__", [])])
            verdict = "wrong" if isinstance(error, AssertionError) else "raises"
            if isinstance(error, torch.AcceleratorError):  # The process cannot use the GPU again.
                verdict = "dies"
            result = {"verdict": verdict, "detail": text, "traceback": traceback.format_exc()}
        pipe.send({**result, "gathered": sorted(gathered)})


class Job:
    """On the CPU the ranks are forked from this process, which has already paid for the imports."""

    def __init__(self, name, options):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        # Some ops draw their samples from a set of strings, whose order must be the same on all ranks.
        os.environ["PYTHONHASHSEED"] = "0"
        context = multiprocessing.get_context("fork" if options.device == "cpu" else "spawn")
        self.pipes, self.ranks = [], []
        for rank in range(RANKS):
            ours, theirs = context.Pipe()
            self.ranks.append(context.Process(target=serve, args=(rank, port, name, options, theirs), daemon=True))
            self.ranks[-1].start()
            self.pipes.append(ours)
            theirs.close()

    def run(self, op, timeout):
        results, waiting, deadline = [], list(self.pipes), time.monotonic() + timeout
        try:
            for pipe in self.pipes:
                pipe.send(op.full_name)
            while waiting and (ready := wait(waiting, max(deadline - time.monotonic(), 0))):
                waiting.remove(ready[0])
                results.append(ready[0].recv())
                if results[-1]["verdict"] != "ok":
                    deadline = min(deadline, time.monotonic() + 5)
        except (EOFError, OSError):
            return {"verdict": "dies"}
        failures = [result for result in results if result["verdict"] != "ok"]
        if waiting:
            return {**(failures[0] if failures else {}), "verdict": "hangs"}
        return failures[0] if failures else results[0]

    def close(self):
        for rank in reversed(self.ranks):  # The first hosts the store.
            rank.kill()
            rank.join()
