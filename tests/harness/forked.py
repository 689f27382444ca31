"""A job with no launcher, forked in milliseconds, for the many ways in which the watchdog must end one."""

import contextlib
import json
import os
import signal
import socket
import sys
import time

from shardmesh import collectives
from shardmesh.collectives import startup
from tests.harness.pool import fork_server
from tests.harness.waiting import LIMIT_SECONDS, wait_until


def run_forked(folder, program, size, **env):
    """Run `program(world)` on each rank. Returns the exit codes and the output. Rank 0 hosts the store."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    env |= {
        "WORLD_SIZE": str(size),
        "LOCAL_WORLD_SIZE": str(size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
    }
    env["GLOO_SOCKET_IFNAME"] = "lo"
    fork_server().start(_parent, (program, size, folder), env, folder / "log")
    wait_until((folder / "codes").exists, "the job to end", LIMIT_SECONDS + 10)
    output = (folder / "log").read_text()
    print(output)
    return json.loads((folder / "codes").read_text()), output


def _parent(program, size, folder):
    """Leaves the ranks to end by themselves, except one that is stopped."""
    pids = [os.fork() or _rank(program, rank) for rank in range(size)]
    codes, deadline = {}, time.monotonic() + LIMIT_SECONDS
    while len(codes) < size:
        pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED)
        if pid and os.WIFSTOPPED(status):
            codes[pid] = "stopped"
        elif pid:
            codes[pid] = os.waitstatus_to_exitcode(status)
        elif time.monotonic() > deadline:
            break
        else:
            time.sleep(0.02)
    for pid in (pid for pid in pids if codes.get(pid, "stopped") == "stopped"):
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    (folder / "draft").write_text(json.dumps([codes.get(pid, "hung") for pid in pids]))
    (folder / "draft").rename(folder / "codes")


def _rank(program, rank):
    """What the interpreter does with a script, short of the exit handlers that were inherited from pytest."""
    os.environ["RANK"], code = str(rank), 1
    try:
        with contextlib.suppress(SystemExit):
            program(collectives.init())
        code = 0
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        startup._leave()
        os._exit(code)
