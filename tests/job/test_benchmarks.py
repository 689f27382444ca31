"""The benchmarks still run. Nothing here judges a time."""

import json
import os
import re
import subprocess
import sys
from functools import partial

import pytest

from benchmarks import checkpoints, kernels, llama, scaling
from tests.job.one_device import ROOT


@pytest.mark.long
def test_steps_writes_its_table_and_plot(tmp_path):
    options = ["--device=cpu", "--blocks=1", "--rounds=1", "--repeats=2", f"--out={tmp_path}"]
    subprocess.run([sys.executable, "-m", "benchmarks.steps", *options], cwd=ROOT, check=True, timeout=600)
    rows = {row["variant"]: row for row in json.loads((tmp_path / "steps.json").read_text())["rows"]}
    assert {f"{job}/{stack}/eager" for job in ("tp", "fsdp", "both") for stack in ("torch", "shardmesh")} <= set(rows)
    assert rows["tp/torch/eager"]["times_hand"] == rows["tp/torch/eager"]["ms"] / rows["tp/hand/eager"]["ms"]
    assert (tmp_path / "steps.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.long
@pytest.mark.parametrize(("launch", "ranks"), [([], 8), (["--launch", "--standalone --nproc-per-node 2"], 2)])
def test_llama_runs_alone_and_on_real_ranks(tmp_path, launch, ranks):
    options = ["--device=cpu", "--repeats=2", "--variants", "torch/fsdp", "shardmesh/tp", f"--out={tmp_path}", *launch]
    subprocess.run([sys.executable, "-m", "benchmarks.llama", *options], cwd=ROOT, check=True, timeout=600)
    peer, ours = json.loads((tmp_path / "llama.json").read_text())["rows"]
    assert (peer["mesh"], ours["mesh"]) == ({"dp": ranks}, {"dp_replicate": 1, "tp": ranks})
    assert ours["times_peer"] == pytest.approx(peer["ms"] / ours["ms"] / ranks)
    assert (tmp_path / "llama.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.long
def test_pipelines_idle_beside_torchs(tmp_path):
    options = ["--ranks=2", "--blocks=2", "--microbatches=2", "--repeats=1", "--sleep=0.01", f"--out={tmp_path}"]
    subprocess.run([sys.executable, "-m", "benchmarks.pipeline_idle", *options], cwd=ROOT, check=True, timeout=600)
    rows = json.loads((tmp_path / "pipeline_idle.json").read_text())
    assert [row["theory"] for row in rows] == pytest.approx([1 / 3, 1 / 5, 1 / 7])
    assert all(0 < row[stack] < 1 for row in rows for stack in ("estimate", "shardmesh", "torch"))


@pytest.mark.long
def test_estimates_and_layouts_are_listed(tmp_path):
    run = partial(subprocess.run, cwd=ROOT, check=True, timeout=600, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    run([sys.executable, "-m", "benchmarks.estimates", "--jobs", "tiny", "Mixtral", f"--out={tmp_path}"])
    rows = json.loads((tmp_path / "estimates.json").read_text())["rows"]
    assert [(row["kind"], row["measured"]) for row in rows] == [("held out", None), ("on the host", None)]
    run([sys.executable, "-m", "benchmarks.layouts", "--cases", "long", f"--out={tmp_path}"])
    layouts = [row["layout"] for row in json.loads((tmp_path / "layouts.json").read_text())["long"]]
    assert all(any(f"{axis}=" in layout for layout in layouts) for axis in ("pp", "cp", "tp"))


@pytest.mark.long
def test_a_stage_runs_beside_its_blocks(tmp_path):
    options = ["--device=cpu", "--layers=8", "--microbatches=4", "--repeats=1", f"--out={tmp_path}"]
    subprocess.run([sys.executable, "-m", "benchmarks.pipeline_stage", *options], cwd=ROOT, check=True, timeout=600)
    rows = json.loads((tmp_path / "pipeline_stage.json").read_text())
    assert [row["variant"] for row in rows] == ["1f1b", "interleaved", "zero_bubble"]
    assert all(row["ratios"] == [row["stage_ms"] / row["alone_ms"]] for row in rows)


@pytest.mark.long
def test_the_trainer_runs_beside_a_bare_loop():
    command = [sys.executable, "-m", "benchmarks.trainer", "--layers=1", "--tokens=32", "--repeats=2"]
    printed = subprocess.run(command, cwd=ROOT, check=True, timeout=600, capture_output=True, text=True).stdout
    ours, bare, ratio = map(float, re.search(r"Trainer (\S+) ms, bare loop (\S+) ms: (\S+)x", printed).groups())
    assert ratio == pytest.approx(ours / bare, rel=0.02)


@pytest.mark.long
def test_experts_run_beside_fsdp_and_a_skewed_router_skews_the_load(tmp_path):
    options = ["--device=cpu", "--tokens=256", "--repeats=2", f"--out={tmp_path}"]
    subprocess.run([sys.executable, "-m", "benchmarks.experts", *options], cwd=ROOT, check=True, timeout=600)
    rows = {row["variant"]: row for row in json.loads((tmp_path / "experts.json").read_text())["rows"]}
    assert all(row["times_peer"] == rows["torch/fsdp"]["ms"] / row["ms"] for row in rows.values())
    assert rows["shardmesh/ep-even"]["load_over_mean"] < 1.3 < rows["shardmesh/ep-skewed"]["load_over_mean"]


def test_llama_refuses_too_few_steps_before_it_runs_any(capsys):
    with pytest.raises(SystemExit):
        llama.main(["--repeats=1"])
    assert "at least 2 timed steps" in capsys.readouterr().err


def test_communication_is_exposed_only_where_nothing_else_runs():
    spans = [("ncclAllGather", 0, 4), ("sm90_gemm", 3, 8), ("spin_kernel", 5, 7), ("Memcpy", 6, 9), ("nccl", 12, 14)]
    ran = [kernels.Kernel(*span) for span in spans]
    assert kernels.exposed_ms(ran) == 5
    assert {kind: ms for kind, ms in kernels.time_by_kind(ran).items() if ms} == {
        "communication": 8,
        "matmul": 5,
        "copies": 3,
    }


def test_scaling_reaches_thousands_of_ranks(tmp_path):
    scaling.main(["--blocks=1", "--ranks=4096", "--repeats=1", f"--out={tmp_path}"])
    assert [row.get("ranks") for row in json.loads((tmp_path / "scaling.json").read_text())] == [None, None, 4096, 4096]


def test_a_checkpoint_is_planned_for_many_ranks():
    small, large = (checkpoints.plan_once(tensors, 128)["index_kib"] for tensors in (10, 100))
    assert 0 < small < large
