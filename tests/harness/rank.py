"""One rank of a pool: runs the tests that it is sent, and says how each ended."""

import ast
import contextlib
import faulthandler
import gc
import inspect
import os
import pickle
import signal
import sys
import traceback
import types
from multiprocessing.connection import Client
from typing import NamedTuple

import pytest
import torch
from _pytest.assertion.rewrite import rewrite_asserts
from _pytest.mark.structures import ParameterSet

from shardmesh import collectives
from tests.harness import economy


class Task(NamedTuple):
    module: str
    file: str
    name: str
    axes: dict | None
    arguments: dict


def parameter_values(test):
    """Every value in the test's `parametrize` marks, in an order that is the same in each process."""
    for mark in test.pytestmark:
        for row in mark.args[1] if mark.name == "parametrize" else ():
            yield row
            if isinstance(row, tuple | list):
                yield from row.values if isinstance(row, ParameterSet) else row


def serve(address, backend):
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR2, all_threads=False)
    torch.set_num_threads(1)
    gc.freeze()
    economy.configure()
    group = collectives.init()
    with Client(address) as connection, contextlib.suppress(EOFError, ConnectionError):
        connection.send((group.rank, os.getpid()))
        while True:
            outcome = _run(connection.recv(), group, backend)
            sys.stdout.flush()
            sys.stderr.flush()
            connection.send(outcome)
            # What outlives a test is not walked again, by the collector or by code that searches the heap.
            gc.collect()
            gc.freeze()
    os._exit(0)


def _run(task, group, backend):
    try:
        with pytest.MonkeyPatch.context() as monkeypatch:
            _call(task, group, backend, monkeypatch)
    except pytest.skip.Exception as skip:
        return "skipped", str(skip)
    except BaseException:
        return "failed", traceback.format_exc()
    return "passed", ""


def _call(task, group, backend, monkeypatch):
    test = getattr(_module(task), task.name)
    arguments = {
        name: pickle.loads(packed) if isinstance(packed, bytes) else list(parameter_values(test))[packed]
        for name, packed in task.arguments.items()
    }
    wanted = inspect.signature(test.on_each_rank).parameters
    arguments |= {name: made for name, made in (("backend", backend), ("monkeypatch", monkeypatch)) if name in wanted}
    device_type = "cuda" if backend == "nccl" else "cpu"
    device = collectives.local_device(device_type)
    first = collectives.init()
    if task.axes is not None:
        from shardmesh.dtensor import DeviceMesh

        ranks = torch.arange(group.size).view(*task.axes.values())
        first = DeviceMesh(device_type, ranks.numpy(), mesh_dim_names=tuple(task.axes))
    torch.manual_seed(0)
    if backend == "nccl":
        torch.set_default_device(device)
    try:
        test.on_each_rank(first, **arguments)
        if backend == "nccl":
            torch.cuda.synchronize()
    finally:
        if backend == "nccl":
            torch.set_default_device(None)
    # Ranks that parted in this test must fail this test, not the next.
    group.settle()


def _module(task):
    """A forked rank has the test's module already; any other imports it, with pytest's informative asserts."""
    if task.module not in sys.modules:
        with open(task.file, "rb") as file:
            source = file.read()
        tree = ast.parse(source)
        rewrite_asserts(tree, source, task.file)
        module = sys.modules[task.module] = types.ModuleType(task.module)
        module.__file__ = task.file
        exec(compile(tree, task.file, "exec"), module.__dict__)
    return sys.modules[task.module]
