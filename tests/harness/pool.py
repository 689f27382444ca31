"""Ranks that outlive a test. A test that fails takes its pool with it, so the next starts clean."""

import contextlib
import functools
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Connection, wait
from pathlib import Path

import pytest

from shardmesh.collectives.job.store import serve
from shardmesh.launch.run.mpiexec import family_of, find_mpiexec, mpiexec_command, version_of
from tests.harness import mpi_place, rank
from tests.harness.economy import QUICK_START
from tests.harness.fork_server import ROOT, ForkServer

START_SECONDS = 240
# Once one rank has failed, the others are most likely waiting for it.
GRACE_SECONDS = 1.5

fork_server = functools.cache(ForkServer)
_pools = {}


def pool_of(backend, size):
    """The job's world is exactly the test's ranks, so there is a pool for each size."""
    if (backend, size) not in _pools:
        if backend != "gloo":
            # These hold GPU memory, or a copy of torch for each rank.
            close_pools(backend)
        _pools[backend, size] = Pool(backend, size)
    return _pools[backend, size]


def close_pools(backend=None):
    for pool in list(_pools.values()):
        if backend in (None, pool.backend):
            pool.close()


def _serve_in_place(folder, index, address):
    mpi_place.borrow(folder, index)
    rank.serve(address, "mpi")


class Pool:
    def __init__(self, backend, size):
        self.backend, self.size = backend, size
        self.folder = Path(tempfile.mkdtemp(prefix="pool"))
        self.log, self.shown = self.folder / "log", 0
        self.log.touch()
        self.connections, self.pids, self.launcher, self.store = {}, {}, None, None
        address = str(self.folder / "socket")
        with socket.create_server(address, family=socket.AF_UNIX) as listener:
            self._start_mpi(address) if backend == "mpi" else self._fork(address)
            self._accept(listener)

    def _fork(self, address):
        fork_server()
        self.store = serve(socket.create_server(("127.0.0.1", 0)), "127.0.0.1")
        for index in range(self.size):
            env = {"RANK": index, "LOCAL_RANK": index, "WORLD_SIZE": self.size, "LOCAL_WORLD_SIZE": self.size}
            env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": self.store.port, "TORCHELASTIC_USE_AGENT_STORE": True}
            env |= {"SHARDMESH_SHARE_GPU": 1, "GLOO_SOCKET_IFNAME": "lo"}
            env = {name: str(value) for name, value in env.items()}
            self.pids[index] = fork_server().start(rank.serve, (address, self.backend), env, self.log)

    def _start_mpi(self, address):
        serve_rank = f"from tests.harness import rank; rank.serve({address!r}, 'mpi')"
        program = ["-c", serve_rank]
        if family_of(version_of(find_mpiexec())) == "MPICH":
            program = ["-I", "-S", mpi_place.__file__, self.folder]
            for index in range(self.size):
                self.pids[index] = fork_server().start(_serve_in_place, (self.folder, index, address), {}, self.log)
        command = [*mpiexec_command(self.size), sys.executable, *program]
        with open(self.log, "ab") as log:
            self.launcher = subprocess.Popen(
                command, cwd=ROOT, env=os.environ | QUICK_START, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def _accept(self, listener):
        deadline = time.monotonic() + START_SECONDS
        while len(self.connections) < self.size:
            if wait([listener], 0.5):
                connection = Connection(listener.accept()[0].detach())
                index, self.pids[index] = connection.recv()
                self.connections[connection] = index
            elif time.monotonic() > deadline or "Traceback" in self.log.read_text():
                time.sleep(GRACE_SECONDS)
                self._fail("the ranks did not start")

    def run(self, task, timeout):
        __tracebackhide__ = True
        try:
            outcomes = self._collect(task, timeout)
        except BaseException:
            self.close()
            raise
        stuck = sorted(set(range(self.size)) - set(outcomes))
        failures = {}
        for index, (kind, text) in outcomes.items():
            if kind == "failed":
                failures.setdefault(text, []).append(index)
        if failures or stuck:
            lines = [f"rank {', '.join(map(str, sorted(ranks)))}: {text}" for text, ranks in failures.items()]
            if stuck:
                lines.append(f"rank {', '.join(map(str, stuck))} had not finished")
            if not failures:
                self._dump_stacks(stuck)
            self._fail("\n".join(lines))
        print(self._new_output(), end="")
        if reasons := [text for kind, text in outcomes.values() if kind == "skipped"]:
            pytest.skip(reasons[0])

    def _collect(self, task, timeout):
        """Each rank's outcome, in the order in which they came: the first failure is usually the cause."""
        for connection in self.connections:
            with contextlib.suppress(OSError):
                connection.send(task)
        outcomes, running, deadline = {}, dict(self.connections), time.monotonic() + timeout
        while running and (ready := wait(running, max(0, deadline - time.monotonic()))):
            for connection in ready:
                try:
                    outcome = connection.recv()
                except (EOFError, OSError):
                    outcome = ("failed", "the process died")
                outcomes[running.pop(connection)] = outcome
                if outcome[0] == "failed":
                    deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        return outcomes

    def _dump_stacks(self, ranks):
        for index in ranks:
            with open(self.log, "a") as log:
                print(f"--- rank {index}", file=log)
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pids[index], signal.SIGUSR2)
            time.sleep(0.3)

    def _new_output(self):
        with open(self.log, "rb") as log:
            log.seek(self.shown)
            output = log.read()
        self.shown += len(output)
        return output.decode(errors="replace")

    def _fail(self, message):
        __tracebackhide__ = True
        output = self._new_output()
        self.close()
        pytest.fail(message + (f"\n--- output of the ranks\n{output}" if output else ""), pytrace=False)

    def close(self):
        _pools.pop((self.backend, self.size), None)
        for pid in self.pids.values():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        if self.launcher is not None:
            self.launcher.terminate()
            self.launcher.wait()
        for connection in self.connections:
            connection.close()
        self.store = None
        shutil.rmtree(self.folder, ignore_errors=True)
