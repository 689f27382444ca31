"""Installed copies of shardmesh: whole, under their own namespace, and seen by the type checker."""

import importlib.metadata
import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.docs.commands import TUTORIAL, commands, extras_of_the_tutorial
from tests.job.one_device import ROOT, SMALL, assert_losses_of_one_device

PACKAGES = ("collectives", "dtensor", "parallel", "checkpoint", "integrations", "launch")
# Torch and the build tools are those already installed, so nothing is downloaded.
OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation", "--quiet")


def run(*command, cwd, check=True):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "GIT_"))}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=600)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def checkout(tmp_path):
    folder = tmp_path / "checkout"
    for name in (*PACKAGES, "examples"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", "Makefile"):
        shutil.copy(ROOT / name, folder)
    return folder


def install(requirement, folder):
    """A new environment that has our dependencies, and no shardmesh but this one."""
    venv.create(folder, symlinks=True)
    packages = sysconfig.get_path("purelib", "venv", {"base": str(folder)})
    with open(f"{packages}/dependencies.pth", "w") as paths:
        print(*site.getsitepackages(), sep="\n", file=paths)
    run(folder / "bin/python", "-m", "pip", "install", "--ignore-installed", *OFFLINE, requirement, cwd=folder)
    found = run(folder / "bin/python", "-c", "import shardmesh; print(*shardmesh.__path__)", cwd=folder)
    assert found.split() == [f"{packages}/shardmesh"]
    return folder / "bin/shardmesh"


def build_wheel(checkout, folder):
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, f"--wheel-dir={folder}", ".", cwd=checkout)
    (wheel,) = folder.glob("*.whl")
    return wheel


def test_a_wheel_holds_every_source_under_the_namespace(checkout, tmp_path):
    sources = [path for name in PACKAGES for path in (checkout / name).rglob("*") if path.is_file()]
    with zipfile.ZipFile(build_wheel(checkout, tmp_path)) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert packed == {f"shardmesh/{path.relative_to(checkout)}" for path in sources}


@pytest.mark.long
def test_the_job_runs_from_a_wheel_and_resumes_from_a_git_install(checkout, tmp_path):
    run("git", "init", "--quiet", cwd=checkout)
    run("git", "add", ".", cwd=checkout)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    run("git", *author, "commit", "--quiet", "--no-verify", "--message=All", cwd=checkout)
    wheel = build_wheel(checkout, tmp_path)

    project = shutil.copytree(checkout / "examples", tmp_path / "project")
    for name in PACKAGES:
        (project / f"{name}.py").write_text(f"raise SystemExit('the project\\'s own {name}.py was imported')")
    job = ["train.py", *SMALL, "--device=cpu", "--checkpoints=saved", "--log=losses.jsonl"]
    command = install(wheel, tmp_path / "from-wheel")
    assert "saved step 20" in run(
        command, "run", "--standalone", "--nproc-per-node=4", *job, "--tp=2", "--steps=20", cwd=project
    )
    command = install(f"git+{checkout.as_uri()}", tmp_path / "from-git")
    assert "resumed from step 20" in run(
        command, "run", "--standalone", "--nproc-per-node=2", *job, "--steps=24", cwd=project
    )
    assert_losses_of_one_device(project / "losses.jsonl", 24, "cpu")


def installed_with(name, extras, found):
    """Adds to `found` the distributions that pip would install for `name[extras]`, each with an extra or with ""."""
    distribution = importlib.metadata.distribution(name)
    for extra in ("", *extras):
        if (distribution.name, extra) not in found:
            found.add((distribution.name, extra))
            for needed in map(Requirement, distribution.requires or ()):
                if needed.marker is None or needed.marker.evaluate({"extra": extra}):
                    installed_with(needed.name, needed.extras, found)
    return found


def hide_all_but(extras, folder):
    """Leaves the environment only those of our packages that shardmesh asks for, with these extras."""
    (links := folder / "dependencies").mkdir()
    for name in {name for name, _ in installed_with("shardmesh", extras, set())} - {"shardmesh"}:
        distribution = importlib.metadata.distribution(name)
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (links / top).exists():
                (links / top).symlink_to(distribution.locate_file(top))
    Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}), "dependencies.pth").write_text(f"{links}\n")


@pytest.mark.long
def test_the_tutorial_runs_as_written_from_a_wheel(checkout, tmp_path, monkeypatch):
    command = install(build_wheel(checkout, tmp_path), tmp_path / "from-wheel")
    hide_all_but(extras_of_the_tutorial(), tmp_path / "from-wheel")
    shutil.rmtree(checkout)
    monkeypatch.setenv("PATH", os.pathsep.join([str(command.parent), os.defpath]))
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    (folder := tmp_path / "empty").mkdir()
    run("python", "-c", "import importlib.util; assert not importlib.util.find_spec('pytest')", cwd=folder)
    for step in commands(TUTORIAL):
        step.run_in_a_shell(folder)


def test_the_type_checker_sees_across_packages(checkout):
    pytest.importorskip("mypy")
    (checkout / "parallel/planted.py").write_text(
        "from shardmesh.collectives import world\n\nsize: str = world().size\n"
    )
    (checkout / "parallel/__init__.py").write_text("")
    run("make", "build/namespace", cwd=checkout)
    # Without torch's types this takes seconds, and finds other faults too.
    options = ("--no-site-packages", "--cache-dir=/dev/null", "-m", "shardmesh.parallel.planted")
    report = run(sys.executable, "-m", "mypy", *options, cwd=checkout, check=False)
    assert 'planted.py:3: error: Incompatible types in assignment (expression has type "int"' in report
