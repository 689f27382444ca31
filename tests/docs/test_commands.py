"""The manual's shell commands. The tutorial's have tests of their own."""

import os
import re
import shlex
import sysconfig

import pytest

from shardmesh.launch.run.options import parse
from tests.docs.commands import TUTORIAL, commands
from tests.docs.pages import PAGES, ROOT, blocks, read


@pytest.mark.long
@pytest.mark.parametrize("page", [page for page in PAGES if commands(page) and page != TUTORIAL])
def test_commands_print_what_the_page_shows(page, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # The pages show what a laptop prints.
    for command in commands(page):
        command.run_in_a_shell(tmp_path)


def test_the_launcher_takes_the_flags_of_every_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scripts = "".join(block.text for page in PAGES for block in blocks(page) if block.kind == "sh")
    # In place of what only a cluster has.
    scripts = re.sub(r"\$\w+|(?<=--nproc-per-node )gpu", "2", scripts.replace("\\\n", ""))
    found = re.findall(r"shardmesh run (.*? (\w+\.py|-m \S+))", scripts)
    assert len(found) == scripts.count("shardmesh run")
    for words, script in found:
        (tmp_path / script).touch()
        parse(shlex.split(words), env={})


@pytest.mark.parametrize("page", PAGES)
def test_the_benchmarks_and_sweeps_that_a_page_names_exist(page):
    paths = [ROOT.joinpath(*names) for names in re.findall(r"python -m (benchmarks|tests)[. ](\w+)", read(page))]
    assert [path for path in paths if not (path.with_suffix(".py").exists() or (path / "__main__.py").exists())] == []
