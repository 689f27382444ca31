"""The `shardmesh` command in a forked process, which saves it the import of torch. Its ranks start as users' do."""

import os
import signal
import sys
import tempfile
from pathlib import Path

from shardmesh.launch.cli import main
from tests.harness.pool import fork_server
from tests.harness.waiting import wait_until


class ForkedLauncher:
    """As much of `subprocess.Popen` as the tests use."""

    def __init__(self, arguments, env, folder, stdout, stderr):
        self.notes, self.returncode = Path(f"{stdout}.process"), None
        self.notes.touch()
        fork_server().start(_parent, (arguments, folder, stdout, self.notes), env, stderr)
        self.pid = self._await_note(0, 60)

    def _read_notes(self):
        return [int(line) for line in self.notes.read_text().split("\n")[:-1]]

    def _await_note(self, index, seconds):
        return wait_until(lambda: self._read_notes()[index:], "the launcher", seconds)[0]

    def poll(self):
        return self.wait() if len(self._read_notes()) > 1 else None

    def wait(self, timeout=60):
        self.returncode = self._await_note(1, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)


def _parent(arguments, folder, stdout, notes):
    """Notes the launcher's id, and then its exit code."""
    pid = os.fork() or _launch(arguments, folder, stdout)
    with open(notes, "a", buffering=1) as file:
        file.write(f"{pid}\n")
        file.write(f"{os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])}\n")


def _launch(arguments, folder, stdout):
    os.chdir(folder)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(os.open(stdout, os.O_WRONLY | os.O_APPEND), 1)
    sys.stdout, tempfile.tempdir = open(1, "w", buffering=1), None  # noqa: SIM115
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under `nohup`.
    os._exit(main(arguments))
