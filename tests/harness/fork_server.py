"""A process that has imported torch and done nothing else, from which ranks are forked in milliseconds."""

import contextlib
import gc
import os
import signal
import subprocess
import sys
import threading
import traceback
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

import torch

from tests.harness.economy import with_room

ROOT = Path(__file__).parents[2]


class ForkServer:
    def __init__(self):
        self.connection, theirs = Pipe()
        if torch.cuda.is_available():
            # Importing the tests may have started CUDA, which does not survive a fork.
            command = [
                sys.executable,
                "-c",
                f"from tests.harness import fork_server; fork_server.main({theirs.fileno()})",
            ]
            self.process = subprocess.Popen(command, pass_fds=[theirs.fileno()], cwd=ROOT)
        elif os.fork() == 0:
            self.connection.close()
            _serve(theirs)
        theirs.close()

    def start(self, function, arguments, env, log):
        """Call `function` in a new process, with more environment variables and its output in `log`. Returns its id."""
        self.connection.send((function, arguments, env, log))
        return self.connection.recv()


def _serve(connection):
    children = []
    try:
        # Optimizers and custom ops import this on first use, which takes each rank seconds.
        import torch._dynamo  # noqa: F401

        # Or each rank's collector would walk, and so copy, all that it inherits.
        gc.freeze()
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        while True:
            request = connection.recv()
            children = [child for child in children if os.waitpid(child, os.WNOHANG) == (0, 0)]
            # A new thread's stack is empty. This one's is deep in pytest, and the compiler keeps copying the stack.
            forking = threading.Thread(target=_fork, args=(connection, request, children))
            forking.start()
            forking.join()
    finally:
        for child in children:
            with contextlib.suppress(ProcessLookupError):
                os.kill(child, signal.SIGKILL)
        os._exit(0)


def _fork(connection, request, children):
    if (child := os.fork()) == 0:
        connection.close()
        _become(*request)
    children.append(child)
    connection.send(child)


def _become(function, arguments, env, log):
    try:
        os.environ.update(env)
        output = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        os.dup2(output, 1)
        os.dup2(output, 2)
        sys.stdout = sys.stderr = open(output, "w", buffering=1)  # noqa: SIM115
        with_room(function, *arguments)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def main(descriptor):
    _serve(Connection(descriptor))
