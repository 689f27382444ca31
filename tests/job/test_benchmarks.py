"""The benchmarks still run. Nothing here judges a time."""

import json
import subprocess
import sys

import pytest

from benchmarks import checkpoints, scaling
from tests.job.one_device import ROOT


@pytest.mark.long
def test_steps_writes_its_table_and_plot(tmp_path):
    options = ["--device=cpu", "--blocks=1", "--rounds=1", "--repeats=2", f"--out={tmp_path}"]
    subprocess.run([sys.executable, "-m", "benchmarks.steps", *options], cwd=ROOT, check=True, timeout=600)
    rows = {row["variant"]: row for row in json.loads((tmp_path / "steps.json").read_text())["rows"]}
    assert {f"{job}/{stack}/eager" for job in ("tp", "fsdp", "both") for stack in ("torch", "shardmesh")} <= set(rows)
    assert rows["tp/torch/eager"]["times_hand"] == rows["tp/torch/eager"]["ms"] / rows["tp/hand/eager"]["ms"]
    assert (tmp_path / "steps.png").read_bytes().startswith(b"\x89PNG")


def test_scaling_reaches_thousands_of_ranks(tmp_path):
    scaling.main(["--blocks=1", "--ranks=4096", "--repeats=1", f"--out={tmp_path}"])
    assert [row.get("ranks") for row in json.loads((tmp_path / "scaling.json").read_text())] == [None, None, 4096, 4096]


def test_a_checkpoint_is_planned_for_many_ranks():
    small, large = (checkpoints.plan_once(tensors, 128)["index_kib"] for tensors in (10, 100))
    assert 0 < small < large
