"""The examples in the README and in every page of the manual run as written.

A page's `python` blocks are one program, run in an empty folder. Its code says how:

- It has as many ranks as its first `init_device_mesh` with a literal shape needs, or else 4.
- If it names the `dry` back end, or makes no mesh, has none chosen and joins no job, it runs in one plain process.
- Without a GPU it stops before the first block that names "cuda" or calls `capture`, and counts as skipped; unless
  that block asks `is_available` for itself.

A `text printed` block is what the block before it prints on rank 0. A `python separate` block is a program of
its own, for one plain process. Blocks that are files for a shell command are left to `commands.py`.
"""

import contextlib
import importlib
import io
import math
import re
import sys

import pytest
import torch

from shardmesh.dtensor.propagation import registry
from tests.docs.commands import FILE, commands
from tests.docs.pages import PAGES, ROOT, blocks
from tests.harness import on_ranks

CUDA = re.compile(r"""["']cuda\b|\.cuda\(|\bcapture\(""")


def needs_gpu(code):
    return bool(CUDA.search(code)) and "is_available" not in code


def kinds(page):
    return {block.kind for block in blocks(page)}


def program(page):
    return "".join(block.text for block in blocks(page) if block.kind == "python" and not FILE.match(block.text))


def place_of(page):
    """The number of ranks, or 0 for one plain process, and the back end."""
    code = program(page)
    if "parallelize(model, kwargs=" in code:  # It takes GPUs if there are any.
        return 4, "nccl" if torch.cuda.is_available() else "gloo"
    if re.search(r"""["']dry["']""", code) or not re.search(r"init_device_mesh\(|DeviceMesh\(|\binit\(", code):
        return 0, None
    shape = re.search(r"init_device_mesh\([^,()]+, \(([\d, ]+)\)", code)
    size = math.prod(map(int, re.findall(r"\d+", shape[1]))) if shape else 4
    return size, "nccl" if CUDA.search(code) and torch.cuda.is_available() else "gloo"


def comparable(output):
    """Without the names of files, which are the reader's own."""
    return [re.sub(r"\S+\.(py|md):\d+", "FILE:LINE", line).rstrip() for line in output.splitlines()]


def run(page, rank, folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "breakpointhook", lambda: None)
    names, rules, printed = {"__name__": "__main__"}, dict(registry.rules), io.StringIO()
    try:
        for kind, text, line in blocks(page):
            if kind == "python" and needs_gpu(text) and not torch.cuda.is_available():
                pytest.skip(f"{page} needs a GPU from line {line}")
            elif kind == "python":
                with contextlib.redirect_stdout(printed := io.StringIO()):
                    exec(compile("\n" * (line - 1) + text, ROOT / page, "exec"), names)
            elif kind == "text printed" and rank == 0:
                assert comparable(printed.getvalue()) == comparable(text), f"{page}:{line}:\n{printed.getvalue()}"
    finally:
        # The ranks go on to other tests, which must not find a page's rules.
        registry.rules.clear()
        registry.rules.update(rules)
        registry.plans.clear()


PLACES = {page: place_of(page) for page in PAGES if program(page)}

if any("transformers" in program(page) for page in PLACES):
    # Once, before the ranks are forked, and not for seconds on each.
    importlib.import_module("transformers.models.llama.modeling_llama")


def on_its_ranks(place):
    def test(group, page, tmp_path, monkeypatch):
        torch.set_default_device(None)  # As in a user's script.
        run(page, group.rank, tmp_path, monkeypatch)

    test.__name__ = f"test_on_{place[0]}_{place[1]}_ranks"
    pages = [page for page in PLACES if PLACES[page] == place]
    return pytest.mark.parametrize("page", pages)(on_ranks(place[0], backends=[place[1]])(test))


globals().update({test.__name__: test for test in map(on_its_ranks, sorted(set(PLACES.values()) - {(0, None)}))})


@pytest.mark.parametrize("page", [page for page, (size, _) in PLACES.items() if not size])
def test_in_one_process(page, tmp_path, monkeypatch):
    run(page, 0, tmp_path, monkeypatch)


@pytest.mark.parametrize("page", [page for page in PAGES if "python separate" in kinds(page)])
def test_separate_programs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for kind, text, line in blocks(page):
        if kind == "python separate":
            exec(compile("\n" * (line - 1) + text, ROOT / page, "exec"), {"__name__": "__main__"})


# `test_docstrings.py` runs the reference's.
@pytest.mark.parametrize("page", [page for page in PAGES if page != "docs/reference.md"])
def test_no_example_is_passed_over_by_a_slip(page):
    assert {kind for kind in kinds(page) if kind.lower().startswith("py")} <= {"python", "python separate"}
    files = {block.text for block in blocks(page) if FILE.match(block.text)}
    assert files == {text for command in commands(page) for text in command.files.values()}
    assert not (files and program(page)), "a page has either files and commands, or one program"
