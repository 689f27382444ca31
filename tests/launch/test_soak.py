"""Training on three nodes, while ranks and nodes are killed, frozen and cut off at random."""

import os
import random
import re
import signal
import sys
import time
from typing import NamedTuple

import pytest
from torch.testing import assert_close

from shardmesh import checkpoint
from tests.harness.hosts import Hosts, needs_hosts
from tests.harness.jobs import SHARDMESH_RUN
from tests.harness.waiting import wait_until
from tests.launch import training

NODES, FAULTS = 3, int(os.environ.get("TEST_FAULTS", 20))
FLAGS = ["--nnodes=2:3", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=node0", "--max-restarts=99"]
KINDS = ["rank killed", "rank frozen", "node killed", "node frozen", "node cut off", "node powered off"]


class Step(NamedTuple):
    number: int
    nodes: int
    pid: int
    at: float


class Cluster:
    def __init__(self, hosts, folder):
        self.hosts, self.folder, self.jobs, self.started = hosts, folder, {}, []
        self.replaced = set()
        for host in range(NODES):
            self.start(host)

    def start(self, host):
        command = [*SHARDMESH_RUN, *FLAGS, training.__file__, self.folder]
        self.jobs[host] = self.hosts.start(host, *command, SHARDMESH_TIMEOUT="15")
        self.started.append(self.jobs[host])

    def steps(self, jobs=None):
        found = re.findall(
            r"step (\d+) nodes (\d) pid (\d+) at (.+)\n", "".join(j.stdout for j in jobs or self.started)
        )
        return sorted((Step(*map(int, row[:3]), float(row[3])) for row in found), key=lambda step: step.at)

    def await_new_ranks(self, nodes):
        """Returns the first step that ranks which have not yet trained take on that many nodes, and the step before."""
        old = {step.pid for step in self.steps()}
        # Ranks before these may have got further, if a fault came before the last one's lost steps were made up.
        latest, self.replaced = old - self.replaced, old

        def started():
            steps = self.steps()
            new = [step for step in steps if step.pid not in old and step.nodes == nodes]
            if len({step.pid for step in new}) >= 2 * nodes:
                return new[0], max((step.number for step in steps if step.pid in latest), default=0)
            time.sleep(0.3)

        return wait_until(started, f"training on {nodes} nodes")

    def strike(self, kind, host, choose):
        job = self.jobs[host]
        number = signal.SIGSTOP if "frozen" in kind else signal.SIGKILL
        if kind.startswith("rank"):
            os.kill(choose(sorted({step.pid for step in self.steps([job])} & job.pids())), number)
        if kind in ("node cut off", "node powered off"):
            self.hosts.plug(host, False)
        if kind in ("node killed", "node frozen", "node powered off"):
            job.signal_all(number)

    def mend(self, kind, host):
        self.hosts.plug(host, True)
        self.jobs[host].signal_all(signal.SIGCONT)
        if kind in ("node killed", "node powered off"):
            self.start(host)

    def suffer(self, kind, host, choose):
        """Returns a line of the report."""
        struck_at, is_node = time.time(), kind.startswith("node")
        self.strike(kind, host, choose)
        first, reached = self.await_new_ranks(NODES - is_node)
        lost = reached + 1 - first.number
        # The save that was under way may be lost too.
        assert 0 <= lost <= 2 * training.SAVE_EVERY
        line = f"{kind:17} on node{host}: {lost:2} steps and {first.at - struck_at:3.0f} s"
        if is_node:
            self.mend(kind, host)
            first, reached = self.await_new_ranks(NODES)
            assert first.number == reached + 1
            paused = first.at - max(step.at for step in self.steps() if step.nodes < NODES)
            line += f"; its return 0 steps and {paused:.0f} s"
        return line


@needs_hosts
@pytest.mark.long
def test_training_outlasts_random_faults_and_ends_with_the_weights_of_an_undisturbed_run(tmp_path, capsys):
    chance = random.Random(int(os.environ.get("TEST_SEED", 0)))
    faults = [(kind, host) for kind in KINDS for host in range(NODES)]
    faults = chance.sample(faults, len(faults)) + chance.choices(faults, k=FAULTS)
    with Hosts(tmp_path, NODES) as hosts:
        cluster = Cluster(hosts, tmp_path)
        cluster.await_new_ranks(NODES)
        for kind, host in faults[:FAULTS]:
            time.sleep(chance.uniform(0, 4))
            line = cluster.suffer(kind, host, chance.choice)
            with capsys.disabled():
                print(line, file=sys.stderr, flush=True)
        (tmp_path / "draft").write_text(str(last := cluster.steps()[-1].number + 25))
        (tmp_path / "draft").rename(tmp_path / "last")
        assert [job.wait() for job in cluster.jobs.values()] == [0] * NODES
    checkpoint.load(final := {}, checkpoint_id=tmp_path / "final")
    assert_close(final["model"], dict(training.undisturbed(last)), rtol=0, atol=1e-12)
