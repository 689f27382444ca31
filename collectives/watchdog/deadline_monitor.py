"""The thread that enforces deadlines. It never calls the store, which may be the very thing that froze."""

import contextlib
import faulthandler
import os
import sys
import threading
import time
from types import FrameType
from typing import Any, NoReturn

from shardmesh.collectives.job.environment import DEFAULT_TIMEOUT
from shardmesh.collectives.job.job import Job
from shardmesh.collectives.torch_private import C10D_FILE
from shardmesh.collectives.watchdog.diagnosis import Fault, is_secondhand
from shardmesh.collectives.watchdog.report import format_report, make_report
from shardmesh.collectives.watchdog.state import State, Wait, answer, heartbeat, holding_frames
from shardmesh.collectives.watchdog.store import ANSWER_SECONDS, TICK

# How long a store may take to answer, once something is wrong.
STORE_SECONDS = 5.0
# NCCL can take long to connect, however short the timeout; no rank is keeping another waiting then.
CONNECT_SECONDS = 120.0
# What is left, after the diagnosis, for a rank to exit by itself or at its launcher's signal.
PARTING_SECONDS = 2.0


def say(text: str) -> None:
    """In one write, and without the lock of `sys.stderr`, which a stuck thread may hold."""
    with contextlib.suppress(OSError):
        os.write(2, text.encode(errors="replace"))


class DeadlineMonitor:
    """Knows how this rank is doing, without asking any other."""

    def __init__(self, job: Job, supervised: bool) -> None:
        self.job, self.supervised = job, supervised
        # Seconds for which this process has run: a job that was suspended and resumed has not stalled.
        self.clock = 0.0
        self.waits: list[Wait] = []
        # For how long the main thread has been blocked in one call on a process group of torch's own.
        self.in_torch = 0.0
        self._torch_call: tuple[FrameType | None, float] = (None, 0.0)
        self.errors: list[str] = []
        # Why the job must end, going on from "rank N"; and this rank's own exception, if it had one.
        self.suspicion: str | None = None
        self.failure: dict[str, Any] = {}
        # The script has ended; and its device has finished too.
        self.exited = self.drained = False
        # Set by the peer monitor: when the store last answered, and when to end the process.
        self.heard_at, self.store_lost = 0.0, False
        self.deadline: float | None = None
        # There is news for the peer monitor; the main thread may exit; this thread is to stop.
        self.news, self.released, self.stopped = threading.Event(), threading.Event(), threading.Event()
        self._finished: dict[str, int] = {}
        self._since: dict[tuple[str, int], float] = {}
        self._beats = 0

    @property
    def longest_wait(self) -> float:
        return max((wait.seconds for wait in self.waits), default=0)

    @property
    def may_exit_by_itself(self) -> bool:
        """Whether, after an alarm, the job is sure to fail without this rank's help, and no clean-up would block."""
        return bool(self.failure or self.supervised) and not (self.job.place.mpi or self.waits)

    def suspect(self, reason: str) -> None:
        if self.suspicion is None:
            self.suspicion = reason
            self.news.set()

    def heartbeat(self) -> dict[str, Any]:
        self._beats += 1
        # `exited` is read first: once it is true, the counts that follow are final.
        beat = {"beat": self._beats, "exited": self.exited, "timeout": self.job.timeout, "in_torch": self.in_torch}
        return {**beat, **heartbeat(self.job.all_journals(), self.waits, self._finished)}

    def state(self) -> dict[str, Any]:
        own = {"errors": self.errors, "doing": self.job.doing, **self.failure}
        return {**self.heartbeat(), **answer(self.job.all_journals(), self.waits), **own}

    def run(self) -> None:
        before, calm_at = time.monotonic(), 0.0
        while not self.stopped.wait(TICK):
            now = time.monotonic()
            self.clock, before = self.clock + min(now - before, 4 * TICK), now
            self._look_at_groups()
            for wait in self.waits:
                if wait.seconds > self._limit(wait):
                    self.suspect(f"waited {wait.seconds:.0f} s in a collective")
            self._look_at_main_thread()
            if self.errors:
                self.suspect(f"saw an error: {self.errors[0]}")
            if self.deadline is not None:
                if self.clock >= self.deadline:
                    self.end()
            elif not (self.suspicion or self.exited):
                calm_at = self.clock
            else:
                patience = STORE_SECONDS + ANSWER_SECONDS + self.job.size * 0.01 if self.suspicion else self.job.timeout
                if self.store_lost or self.clock - max(self.heard_at, calm_at) > patience:
                    self._act_alone()

    def _limit(self, wait: Wait) -> float:
        if self.store_lost:
            return min(self.job.timeout, STORE_SECONDS)
        connecting = self.job.journals[wait.group].connecting
        return max(self.job.timeout, CONNECT_SECONDS if connecting and connecting[0] == wait.number else 0)

    @holding_frames()
    def _look_at_main_thread(self) -> None:
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        blocked = frame is not None and frame.f_code.co_filename == C10D_FILE
        if not blocked or frame is not self._torch_call[0]:
            self._torch_call = (frame if blocked else None, self.clock)
        self.in_torch = self.clock - self._torch_call[1]
        # Such a group has a timeout of its own, which only one that the user has chosen overrides.
        if self.job.timeout != DEFAULT_TIMEOUT and self.in_torch > self.job.timeout:
            self.suspect(f"waited {self.in_torch:.0f} s in a call of torch.distributed")

    def _look_at_groups(self) -> None:
        journals = self.job.all_journals()
        counts = {journal.name: journal.count for journal in journals}
        found, errors = [(journal.name, journal.waiting, True) for journal in journals], []
        for journal, backend in list(self.job.backends):
            # After a fault in a kernel every CUDA call raises; the main thread's traceback will say more.
            with contextlib.suppress(RuntimeError):
                found.append((journal.name, backend.unfinished(), False))
                errors.append(backend.error())
        pending = [(name, entry[0], on_host) for name, entry, on_host in found if entry is not None]
        self._since = since = {wait[:2]: self._since.get(wait[:2], self.clock) for wait in pending}
        self.waits = [Wait(name, number, self.clock - since[name, number], host) for name, number, host in pending]
        busy = {wait.group for wait in self.waits}
        self._finished = {**self._finished, **{name: count for name, count in counts.items() if name not in busy}}
        self.errors = [error for error in errors if error]

    def _act_alone(self) -> None:
        """The store is gone or frozen. That harms no rank that is finishing, but one in trouble must speak up."""
        if self.suspicion is not None:
            self.deadline = self.clock + PARTING_SECONDS
            own = State.merge(self.job.rank, self.state())
            if not self.supervised and (not own.exception or is_secondhand(own)):
                # One report is enough: a launcher that sees rank 1 exit stops the rest before they speak.
                time.sleep(0 if self.job.rank == 1 else PARTING_SECONDS)
                states = [own if rank == own.rank else State(rank) for rank in range(self.job.size)]
                detail = f"Rank {own.rank} {self.suspicion}, and could not ask the others why."
                fault = Fault(0, "frozen", "is frozen or lost: the job's store, on its node, does not answer", detail)
                say(format_report(make_report(fault, states)))
                self.end()
        self.released.set()

    def end(self) -> NoReturn:
        """Abort the communicators and exit."""
        # Each step below may hang; this timer runs without Python's lock.
        faulthandler.dump_traceback_later(PARTING_SECONDS, file=os.open(os.devnull, os.O_WRONLY), exit=True)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        # An abort frees a stuck stream with its buffers half written, so no other thread may run after it.
        sys.setswitchinterval(1000)
        time.sleep(0.01)
        for _, backend in list(self.job.backends):
            with contextlib.suppress(Exception):
                backend.abort()
        os._exit(1)
