"""A rank's watchdog, from start to exit."""

import contextlib
import os
import sys
import threading
import time
import traceback
from types import TracebackType

from shardmesh.collectives.job.job import Job
from shardmesh.collectives.watchdog.deadline_monitor import DeadlineMonitor
from shardmesh.collectives.watchdog.peer_monitor import PeerMonitor
from shardmesh.collectives.watchdog.store import WatchdogStore

_LONGEST_TRACEBACK = 2**16


class Watchdog:
    def __init__(self, job: Job, supervised: bool, hosts_store: bool) -> None:
        """If `supervised`, a launcher makes the report; otherwise the first rank to hear of the alarm does."""
        self.own = DeadlineMonitor(job, supervised)
        self.peer_monitor = PeerMonitor(self.own, WatchdogStore(job.connect_store(), job.size), hosts_store)
        self.pid = os.getpid()
        self.previous_hook, sys.excepthook = sys.excepthook, self._on_exception
        job.suspect = self.own.suspect
        self.threads = [
            threading.Thread(target=self.own.run, name="shardmesh-deadlines", daemon=True),
            threading.Thread(target=self.peer_monitor.run, name="shardmesh-peers", daemon=True),
        ]
        for thread in self.threads:
            thread.start()

    def _on_exception(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if os.getpid() != self.pid or hasattr(sys, "ps1") or sys.flags.inspect:
            self.previous_hook(kind, error, trace)
            return
        # Noted first, since another rank may raise the alarm while a slow hook shows the error.
        self.own.failure = {
            "exception": "".join(traceback.format_exception(error))[:_LONGEST_TRACEBACK],
            "failed_at": time.time(),
        }
        try:
            self.previous_hook(kind, error, trace)
        finally:
            self.own.suspect("raised an exception")
            self.own.news.set()

    def leave(self) -> None:
        """Block until no rank is known to have parted from this one or to need it. If one has, exit with code 1."""
        own = self.own
        if os.getpid() != self.pid:
            return
        if not own.failure:
            own.exited = True
            with contextlib.suppress(RuntimeError):
                for _, backend in list(own.job.backends):
                    backend.drain()
            own.drained = True
            own.news.set()
        own.released.wait()
        if own.suspicion and not own.may_exit_by_itself:
            own.end()
        own.stopped.set()
        own.news.set()
        for thread in self.threads:
            thread.join(1)
