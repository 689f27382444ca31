"""Some of the tutorial's commands, on ranks that are running already.

`tests/job/test_packaging.py` has the long test, which gives all of them to a shell, with only a wheel installed.
"""

import contextlib
import io
import re
import sys
import types

import pytest
import torch
import transformers.models.mixtral.modeling_mixtral  # noqa: F401  Once, before the ranks are forked.

from tests.docs.commands import NUMBER, TUTORIAL, commands
from tests.docs.pages import blocks
from tests.harness import on_ranks

STEPS = commands(TUTORIAL)
COMMAND = re.compile(r"(?:python|shardmesh run --nproc-per-node (\d+)) (train\.py.*)")


def follow(step, rank, size, folder, monkeypatch):
    ranks, arguments = COMMAND.fullmatch(step.line).groups()
    assert int(ranks or 1) == size
    torch.set_default_device(None)  # As in a user's script.
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "argv", arguments.split())
    monkeypatch.setitem(sys.modules, "task", task := types.ModuleType("task"))
    exec(step.files["task.py"], vars(task))
    with contextlib.redirect_stdout(printed := io.StringIO()):
        exec(step.files["train.py"], {"__name__": "__main__"})
    lines = printed.getvalue().splitlines(keepends=True)
    if rank == 0:
        step.check("".join(f"[rank0]: {line}" if ranks else line for line in lines))
    else:
        assert lines == []


def test_every_command_is_said_to_print_the_losses_of_plain_pytorch():
    plain, *whole_runs, stopped, resumed = (NUMBER.findall(step.printed) for step in STEPS)
    assert "shardmesh" not in "".join(STEPS[0].files.values())
    assert all(losses == plain for losses in (*whole_runs, stopped + resumed))


def test_every_command_but_the_install_shows_its_output():
    assert len(STEPS) == [block.kind for block in blocks(TUTORIAL)].count("sh") - 1


def test_plain_pytorch(tmp_path, monkeypatch):
    follow(STEPS[0], 0, 1, tmp_path, monkeypatch)


@on_ranks(4, backends=["gloo"])
def test_the_first_job(group, tmp_path, monkeypatch):
    first = next(step for step in STEPS if step.line.startswith("shardmesh"))
    follow(first, group.rank, group.size, tmp_path, monkeypatch)


@on_ranks(4, backends=["gloo"])
def stop(group, tmp_path, monkeypatch):
    follow(STEPS[-2], group.rank, group.size, tmp_path, monkeypatch)


@on_ranks(3, backends=["gloo"])
def resume(group, tmp_path, monkeypatch):
    follow(STEPS[-1], group.rank, group.size, tmp_path, monkeypatch)


@pytest.mark.forks
def test_a_job_is_stopped_and_resumed_on_another_mesh(tmp_path):
    stop("gloo", tmp_path=tmp_path)
    resume("gloo", tmp_path=tmp_path)
