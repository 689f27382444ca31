"""What the page on moving from PyTorch says, checked against the installed PyTorch."""

import ast
import contextlib
import enum
import importlib
import inspect
import os
import re
import runpy
import signal
import socket

import pytest
import torch
from torch.testing import assert_close

from shardmesh.collectives.job.store import serve
from tests.docs.pages import ROOT, read
from tests.harness.pool import fork_server
from tests.harness.waiting import wait_until

PAGE = read("docs/moving-from-pytorch.md")
SCRIPT = ROOT / "tests/docs/pytorch_script.py"

described_version = pytest.mark.skipif(
    f"compares with PyTorch {'.'.join(torch.__version__.split('.')[:2])}." not in PAGE,
    reason="the page describes another version of PyTorch",
)


def table(heading):
    """For each row, the names in backquotes in its first cell and in the others."""
    rows = re.search(rf"^\| {heading} \|.*\n.*\n((?:\|.*\n)+)", PAGE, re.MULTILINE)[1].splitlines()
    return [[re.findall(r"`([\w.]+)`", cell) for cell in row.split("|", 2)[1:]] for row in rows]


OURS_FOR = {theirs: ours for (ours,), modules in table("Import from") for theirs in modules}
MODULES = {name: importlib.import_module(name) for name in OURS_FOR}
NEW_ARGUMENTS = {name: arguments for (name,), arguments in table("Name")}
MISSING = {name for names, _ in table("Missing") for name in names}

# The names that the page lists by kind, and aliases for types.
OF_THE_FIRST_FSDP = (
    r"BackwardPrefetch|CPUOffload|MixedPrecision|ShardingStrategy|OptimStateKeyType|\w*StateDict(?!Opt)\w+"
)
OF_THE_FORMAT = r"\w*(Planner|Plan|Reader|Writer|Item|Metadata)"
# Of these, only what a user's program passes to `save` and `load`, or catches, is the same.
IN_PART = re.compile(rf"{OF_THE_FORMAT}|CheckpointException")
TYPES = r"\w+(_T|Type)|StatefulT"


def public_names(module):
    everything = [name for name, value in vars(module).items() if name[0] != "_" and not inspect.ismodule(value)]
    return getattr(module, "__all__", everything)


def ours_for(module, name):
    return importlib.import_module("shardmesh.parallel" if name == "context_parallel" else OURS_FOR[module])


def counterparts():
    """Each name that both stacks have, with PyTorch's value and ours."""
    for name, module in MODULES.items():
        for shared in sorted(public_names(module)):
            if shared in (ours := ours_for(name, shared)).__all__ and not IN_PART.fullmatch(shared):
                yield shared, getattr(module, shared), getattr(ours, shared)


def arguments(function):
    """Each public argument's position, if it has one, its kind and its default."""
    found = {}
    for position, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
        default = parameter.default.value if isinstance(parameter.default, enum.Enum) else parameter.default
        if name[0] != "_":
            found[name] = parameter.kind != parameter.KEYWORD_ONLY and position, parameter.kind, repr(default)
    return found


@described_version
def test_the_page_lists_exactly_the_names_that_are_missing():
    lacking = {
        name
        for theirs, module in MODULES.items()
        for name in public_names(module)
        if name not in ours_for(theirs, name).__all__
    }
    by_kind = re.compile("|".join([OF_THE_FIRST_FSDP, OF_THE_FORMAT, TYPES]))
    assert {name for name in lacking - MISSING if not by_kind.fullmatch(name)} == set()
    assert MISSING - lacking == {"DebugMode", "backend_override"}  # Of these, only parts are.


@described_version
def test_arguments_and_defaults_are_pytorchs_but_for_those_listed():
    new, compared = {}, set()
    for name, theirs, ours in counterparts():
        if name == "DebugMode":
            ours(**{key: parameter.default for key, parameter in inspect.signature(theirs).parameters.items()})
            continue
        if name in ("Placement", "Shard", "Replicate", "Partial"):  # Written in C++, these have no signatures.
            theirs = {"Shard": lambda dim: None, "Partial": lambda reduce_op="sum": None}.get(name, lambda: None)
        elif name == "DTensor":  # Neither is meant to be made by its constructor.
            continue
        mine, wanted = arguments(ours), arguments(theirs)
        assert {key: mine.get(key) for key in wanted} == wanted, name
        new |= {name: extra} if (extra := [key for key in mine if key not in wanted]) else {}
        compared.add(name)
    assert new == NEW_ARGUMENTS
    assert {"init_device_mesh", "ColwiseParallel", "fully_shard", "save", "StateDictOptions"} <= compared


@described_version
def test_classes_have_pytorchs_methods():
    compared = set()
    for name, theirs, ours in counterparts():
        for method, function in vars(theirs).items() if inspect.isclass(theirs) and name != "DebugMode" else ():
            if method[0] != "_" and inspect.isfunction(getattr(function, "__func__", function)):
                assert arguments(getattr(ours, method)) == arguments(getattr(theirs, method)), f"{name}.{method}"
                compared.add(method)
    assert {"get_group", "redistribute", "unshard", "get_comm_counts"} <= compared


def with_our_imports(source):
    lines = source.splitlines(keepends=True)
    for node in ast.parse(source).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = node.module if isinstance(node, ast.ImportFrom) else node.names[0].name
            lines[node.lineno - 1] = lines[node.lineno - 1].replace(module, OURS_FOR.get(module, module), 1)
    return "".join(lines)


def _rank(script):
    os.chdir(script.parent)
    torch.set_num_threads(1)
    runpy.run_path(str(script), run_name="__main__")
    print("finished")
    signal.pause()  # The first to exit would look to the others as if it had crashed.


def numbers_from(source, folder):
    """Runs on four new ranks: those of a pool have joined a job already, and the script starts its own."""
    folder.mkdir()
    script, log = folder / "script.py", folder / "log"
    script.write_text(source)
    log.touch()
    store = serve(socket.create_server(("127.0.0.1", 0)), "127.0.0.1")
    env = {"WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "4", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port)}
    env |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    pids = [fork_server().start(_rank, (script,), env | {"RANK": rank, "LOCAL_RANK": rank}, log) for rank in "0123"]
    try:
        wait_until(lambda: log.read_text().count("finished") == 4 or "Traceback" in log.read_text(), "the script")
        assert "Traceback" not in log.read_text(), log.read_text()
    finally:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
    rows = re.findall(r"step (\d+) loss (\S+) norm (\S+)", log.read_text())
    return torch.tensor([[float(number) for number in row] for row in rows])


@pytest.mark.long
@pytest.mark.forks
def test_a_script_for_pytorch_gives_the_same_losses_with_only_its_imports_changed(tmp_path):
    source = SCRIPT.read_text()
    moved = with_our_imports(source)
    assert re.findall(r"torch\.distributed\S*", moved) == ["torch.distributed"]
    theirs, ours = numbers_from(source, tmp_path / "pytorch"), numbers_from(moved, tmp_path / "shardmesh")
    assert (tmp_path / "shardmesh/latest/shardmesh.index.json").exists()
    assert ours[:, 0].tolist() == [0, 1, 2, 3, 4, 5]
    assert ours[3, 1] < ours[2, 1] < ours[0, 1], "the loss must go on falling after the load"
    assert_close(ours, theirs)
