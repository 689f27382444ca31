"""A job that loses a node resumes from its checkpoint, and its losses go on as in an unbroken run."""

import contextlib
import itertools
import os
import re
import signal
import socket
import time

import pytest
import torch
from torch.distributed import PrefixStore, TCPStore

from shardmesh.checkpoint import Checkpointer
from shardmesh.collectives.job.store import PREFIX
from shardmesh.collectives.watchdog.store import WatchdogStore
from shardmesh.launch.run.rendezvous.elastic import least_at_a_spare
from tests.harness import long
from tests.harness.jobs import SHARDMESH_RUN, Job
from tests.harness.waiting import wait_until
from tests.launch import elastic

pytestmark = pytest.mark.forks


def elastic_flags():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = ["--nnodes=1:2", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--local-addr=127.0.0.1"]
    return port, [*flags, "--rdzv-id=test"]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.parametrize("victim", [0, long(1)], ids=["host-of-the-rendezvous", "other-node"])
def test_a_job_goes_on_with_the_node_that_is_left(tmp_path, victim):
    model = elastic.make_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    unbroken = [elastic.train_step(model, optimizer, step).item() for step in range(elastic.STEPS)]

    port, flags = elastic_flags()
    flags += ["--max-restarts=1", "--rdzv-conf=last_call_timeout=12,keep_alive_interval=1,keep_alive_max_attempt=5"]
    command = [*SHARDMESH_RUN, *flags, elastic.__file__, tmp_path]
    with Job(tmp_path, *command, GLOO_SOCKET_IFNAME="lo") as first:
        wait_until(lambda: is_listening(port), "the rendezvous")
        with Job(tmp_path, *command, GLOO_SOCKET_IFNAME="lo") as second:
            killed, left = (first, second) if victim == 0 else (second, first)
            killed.wait_for_output("paused")
            killed.process.send_signal(signal.SIGKILL)
            wait_until(lambda: not killed.pids(), "the killed node's rank to end")
            (tmp_path / "go on").touch()
            assert left.wait() == 0
            assert left.report.startswith(f"shardmesh: rank {re.match(r'.rank(.)', killed.stdout)[1]} ")
            steps = [
                (int(s), int(n), float(x)) for s, n, x in re.findall(r"step (.+) ranks (.+) loss (.+)", left.stdout)
            ]
            assert [step[:2] for step in steps] == [(step, 2) for step in range(7)] + [
                (step, 1) for step in range(6, 12)
            ]
            assert [loss for _, _, loss in steps] == pytest.approx([unbroken[step] for step, _, _ in steps], rel=1e-5)


def test_a_job_resumes_after_losing_a_rank_and_saves_when_told_to_stop(tmp_path):
    with Job(tmp_path, *SHARDMESH_RUN, "--nproc-per-node=2", "--max-restarts=1", elastic.__file__, tmp_path) as job:
        job.wait_for_output("paused", 2)
        os.kill(int(re.search(r"rank1.: paused (.*)", job.stdout)[1]), signal.SIGKILL)
        job.wait_for_output("paused", 4)
        job.process.send_signal(signal.SIGTERM)
        for pid in re.findall(r"paused (\d+)", job.stdout)[2:]:
            job.wait_for_output(f"{pid} got SIGTERM")
        (tmp_path / "go on").touch()
        assert job.wait() == 143
        assert job.report.startswith("shardmesh: rank 1 was killed by SIGKILL")
        steps = [int(step) for step in re.findall(r"rank0.: step (\d+)", job.stdout)]
    assert steps[:9] == [0, 1, 2, 3, 4, 5, 6, 6, 7]
    assert Checkpointer(tmp_path / "saved", {"model": elastic.make_model()}).resume() == steps[-1] + 1 < elastic.STEPS


def test_a_node_that_comes_late_joins_without_using_up_a_restart(tmp_path):
    (tmp_path / "script.py").write_text(
        "import os, time\nprint('size', size := os.environ['WORLD_SIZE'])\ntime.sleep(600 * (size == '1'))\n"
    )
    command = [*SHARDMESH_RUN, *elastic_flags()[1], "--rdzv-conf=last_call_timeout=3", "script.py"]
    with Job(tmp_path, *command) as first:
        first.wait_for_output("size 1")
        with Job(tmp_path, *command) as second:
            assert (first.wait(), second.wait()) == (0, 0)
            assert re.findall("size (.)", first.stdout + second.stdout) == ["1", "2", "2"]


WAITER = 'echo "size $WORLD_SIZE restarts $TORCHELASTIC_RESTART_COUNT"; while [ ! -e "go on" ]; do sleep 0.05; done'


def waiter(folder, *flags, timeout="3", first=":"):
    command = ["--no-python", "sh", "-c", f"{first}; {WAITER}"]
    return Job(folder, *SHARDMESH_RUN, *flags, *command, SHARDMESH_TIMEOUT=timeout)


@pytest.mark.parametrize("victim", [long(0), 1])
def test_a_replaced_node_rejoins_a_static_rendezvous(tmp_path, victim):
    flags = ["--nnodes=2", f"--master-port={elastic_flags()[0]}", "--max-restarts=1"]
    with contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(waiter(tmp_path, *flags, f"--node-rank={node}")) for node in range(2)]
        for job in jobs:
            job.wait_for_output("size 2 restarts 0")
        jobs[victim].signal_all(signal.SIGKILL)
        jobs[victim].process.wait()
        jobs[victim] = stack.enter_context(waiter(tmp_path, *flags, f"--node-rank={victim}"))
        for job in jobs:
            job.wait_for_output("size 2 restarts 1")
        (tmp_path / "go on").touch()
        assert [job.wait() for job in jobs] == [0, 0]


@pytest.mark.long
def test_what_an_attempt_posts_late_to_a_replaced_node_0_does_not_end_the_next(tmp_path):
    port = elastic_flags()[0]
    flags = ["--nnodes=2", f"--master-port={port}", "--max-restarts=1"]
    with waiter(tmp_path, *flags) as lost, waiter(tmp_path, *flags, "--node-rank=1") as survivor:
        for job in (lost, survivor):
            job.wait_for_output("size 2 restarts 0")
        lost.signal_all(signal.SIGKILL)
        lost.process.wait()
        wait_until(lambda: "restart 1 of 1" in survivor.stderr, "the survivor to give up", 60)
        with waiter(tmp_path, *flags) as replacement:
            wait_until(lambda: is_listening(port), "the replacement's store")
            # As a rank or a launcher does that was still trying to connect when the node was lost.
            late = WatchdogStore(PrefixStore(PREFIX, TCPStore("127.0.0.1", port)), 2)
            late.post_first("alarm", {"rank": 0, "reason": "is lost"})
            for job in (replacement, survivor):
                job.wait_for_output("size 2 restarts 1")
            (tmp_path / "go on").touch()
            assert (replacement.wait(), survivor.wait()) == (0, 0)


def test_two_launchers_with_one_node_rank_are_told_so(tmp_path):
    flags = ["--nnodes=3", f"--master-port={elastic_flags()[0]}"]
    with contextlib.ExitStack() as stack:
        _, *twins = (stack.enter_context(waiter(tmp_path, *flags, f"--node-rank={node}")) for node in (0, 1, 1))
        (refused,) = wait_until(lambda: [job for job in twins if job.process.poll()], "one to be refused", 60)
        assert "two launchers have --node-rank=1" in refused.stderr


@pytest.mark.long
def test_the_others_go_on_without_a_restart_when_one_node_is_told_to_stop(tmp_path):
    port, flags = elastic_flags()
    flags += ["--rdzv-conf=keep_alive_interval=1", "--monitor-interval=5"]
    with waiter(tmp_path, *flags, timeout="60") as first:
        wait_until(lambda: is_listening(port), "the rendezvous")
        with waiter(tmp_path, *flags, timeout="60") as second:
            for job in (first, second):
                job.wait_for_output("size 2")
            second.process.send_signal(signal.SIGTERM)
            assert second.wait() == 143
        first.wait_for_output("size 1 restarts 0")
        (tmp_path / "go on").touch()
        assert first.wait() == 0


@pytest.mark.long
def test_the_others_are_told_when_a_node_of_a_static_job_is_stopped(tmp_path):
    flags = ["--nnodes=2", f"--master-port={elastic_flags()[0]}"]
    with (
        waiter(tmp_path, *flags, timeout="60") as first,
        waiter(tmp_path, *flags, "--node-rank=1", timeout="60") as second,
    ):
        second.wait_for_output("size 2")
        first.wait_for_output("size 2")
        first.process.send_signal(signal.SIGTERM)
        assert (first.wait(), second.wait()) == (143, 143)
        assert second.report.startswith("shardmesh: rank 0 was stopped with its node, whose launcher got SIGTERM")


@pytest.mark.long
def test_a_job_that_its_rendezvous_has_dropped_has_time_to_save_and_meets_again(tmp_path):
    flags = [*elastic_flags()[1], "--rdzv-conf=keep_alive_interval=1,last_call_timeout=1", "--shutdown-timeout=0.5"]
    with waiter(tmp_path, *flags, first="trap 'sleep 2; echo saved; exit' TERM") as job:
        job.wait_for_output("size 1")
        job.process.send_signal(signal.SIGSTOP)
        time.sleep(5)
        job.process.send_signal(signal.SIGCONT)
        job.wait_for_output("size 1 restarts 0", 2)
        assert "saved" in job.stdout and "the rendezvous has dropped the nodes" in job.stderr


@pytest.mark.long
def test_a_node_that_is_lost_in_the_first_meeting_is_left_out(tmp_path):
    port, flags = elastic_flags()
    flags += ["--nnodes=2:3", "--rdzv-conf=read_timeout=5,timeout=5,last_call_timeout=10"]
    with waiter(tmp_path, *flags) as first:
        wait_until(lambda: is_listening(port), "the rendezvous")
        with waiter(tmp_path, *flags):
            time.sleep(4)
        with waiter(tmp_path, *flags) as third:
            for job in (first, third):
                job.wait_for_output("size 2 restarts 0")


@pytest.mark.parametrize(
    ("flag", "code", "said"),
    [
        ("--rdzv-endpoint=localhost:0", 0, ""),
        ("--rdzv-backend=c10", 2, "--rdzv-backend cannot be 'c10': give one of c10d"),
        ("--rdzv-conf=is_host=maybe", 2, "'is_host' does not represent a valid boolean"),
        ("--rdzv-conf=keep_alive_max_attempt=0", 2, "keep_alive_max_attempt must be a whole number from 1 up"),
    ],
)
def test_odd_settings_of_a_rendezvous(tmp_path, flag, code, said):
    (tmp_path / "go on").touch()
    with waiter(tmp_path, *elastic_flags()[1], "--rdzv-conf=last_call_timeout=1", flag) as job:
        assert job.wait() == code
        assert said in job.stderr and "Traceback" not in job.stderr


def test_the_nodes_at_a_spare_store_leave_too_few_for_a_second_job():
    for least, most in itertools.combinations_with_replacement(range(1, 9), 2):
        needed = least_at_a_spare(least, most)
        assert least <= needed <= most and most - needed < least
    assert least_at_a_spare(2, 3) == 2
