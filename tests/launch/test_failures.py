"""Each failure ends the job, leaves no process, and is blamed on the rank that caused it."""

import json
import os
import re
import signal
import sys
import time
from pathlib import Path

import pytest

from shardmesh.launch.run.mpiexec import mpiexec_command
from tests.harness.jobs import BACKENDS, FLAGS, SHARDMESH_RUN, Job, needs_open_mpi, open_mpi_variables
from tests.harness.waiting import wait_until

pytestmark = pytest.mark.forks

FAULTY = Path(__file__).with_name("faulty.py")
RANKS = int(os.environ.get("TEST_RANKS", 2))
GUILTY = RANKS - 1


def check_failure(job, *words):
    assert job.wait() != 0
    print(f"ended {time.time() - float(re.search(r'fault at (.*)', job.stdout)[1]):.1f} s after the fault")
    assert not job.pids()
    assert job.report.startswith(f"shardmesh: rank {GUILTY} ")
    for word in words:
        assert word in job.report


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("fault", "code", "words"),
    [
        ("raise", 1, ["raised ValueError: the loss is not a number", "faulty.py"]),
        ("kill", 137, ["was killed by SIGKILL"]),
        ("size", 1, ["float32[5, 7]", "float32[3, 2]", "faulty.py:"]),
        ("freeze", 1, ["frozen", "faulty.py"]),
    ],
    ids=["raise", "kill", "size", "freeze"],
)
def test_the_guilty_rank_is_named(tmp_path, backend, fault, code, words):
    # Only a frozen rank should need the timeout, which must also cover the time that ranks take to start.
    env = {"freeze": {"SHARDMESH_TIMEOUT": "10"}, "raise": {"PYTHONPATH": ""}}.get(fault, {})
    flags = [f"--nproc-per-node={RANKS}", "--log-dir=logs", *FLAGS[backend]]
    with Job(tmp_path, *SHARDMESH_RUN, *flags, FAULTY, backend, fault, **env) as job:
        check_failure(job, *words)
        assert job.process.returncode == code
        (saved,) = tmp_path.glob("logs/*/attempt_0/failure.json")
        assert job.report.endswith(f"{saved}\n")
        assert json.loads(saved.read_text())["rank"] == GUILTY


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_killed_launcher_leaves_no_process(tmp_path, backend):
    with Job(tmp_path, *SHARDMESH_RUN, f"--nproc-per-node={RANKS}", *FLAGS[backend], FAULTY, backend, "sleep") as job:
        job.wait_for_output("fault at")
        if backend != "mpi":
            assert job.listening_addresses() - {f"{1 << 24:032X}"} == {"0100007F"}, "more than ::1 and 127.0.0.1"
        job.process.send_signal(signal.SIGKILL)
        killed_at = time.time()
        wait_until(lambda: not job.pids(), "the ranks to end", 60)
        print(f"ended {time.time() - killed_at:.1f} s after the fault")


@pytest.mark.parametrize("backend", BACKENDS[2:])
@pytest.mark.parametrize(("fault", "word"), [("sleep", "has not reached"), ("exit", "exited early")])
def test_a_collective_stuck_on_the_gpu_is_noticed(tmp_path, backend, fault, word):
    flags = [f"--nproc-per-node={RANKS}", *FLAGS[backend]]
    with Job(tmp_path, *SHARDMESH_RUN, *flags, FAULTY, backend, fault, SHARDMESH_TIMEOUT="15") as job:
        check_failure(job, word)


@needs_open_mpi
def test_a_rank_killed_under_open_mpi(tmp_path):
    flags = [f"--nproc-per-node={RANKS}", "--mpi"]
    with Job(tmp_path, *SHARDMESH_RUN, *flags, FAULTY, "mpi", "kill", **open_mpi_variables()) as job:
        check_failure(job, "SIGKILL")


def test_a_script_that_uses_only_torch_is_blamed_rightly(tmp_path):
    """Rank 0 fails too, when rank 1's sockets close, and here it even exits first."""
    (tmp_path / "plain.py").write_text(
        "import atexit, time, torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "dist.all_reduce(x := torch.ones(1))\n"
        "print('sum', x.item())\n"
        "if dist.get_rank() == 1:\n"
        "    atexit.register(time.sleep, 60)\n"
        "    atexit.register(dist.destroy_process_group)\n"
        "    raise KeyError('weights')\n"
        "dist.barrier()\n"
    )
    with Job(tmp_path, *SHARDMESH_RUN, "--nproc-per-node=2", "plain.py") as job:
        assert job.wait() == 1
        assert job.stdout.count("sum 2.0") == 2
        assert job.report.startswith("shardmesh: rank 1 raised KeyError: 'weights'")


@pytest.mark.parametrize("backend", BACKENDS[1:2])
def test_a_rank_that_raises_does_not_wait_in_mpi_finalize(tmp_path, backend):
    with Job(tmp_path, *mpiexec_command(2), sys.executable, FAULTY, backend, "raise") as job:
        assert job.wait() != 0
        assert job.report.startswith("shardmesh: rank 1 raised ValueError")


def test_without_our_launcher_a_rank_makes_the_report(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    # torchrun keeps its store over a restart, with the first attempt's alarm in it.
    with Job(tmp_path, *torchrun, "--nproc-per-node=2", "--max-restarts=1", FAULTY, "gloo", "size") as job:
        assert job.wait() == 0
        assert {"rank 0 of 2.0", "rank 1 of 2.0"} <= set(job.stdout.splitlines())
        assert job.report.startswith("shardmesh: rank 1 called all_reduce(float32[5, 7]")
