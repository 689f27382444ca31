"""The keys in the job's store through which watchdogs and launchers talk.

    beat/RANK          the rank's latest heartbeat
    outcome/RANK       how its process ended, from its launcher
    inquiry            a number; when it changes, each rank posts state/NUMBER/RANK and carries on
    alarm              why the job must end; each rank posts state/alarm/RANK
    diagnosis          the report; the first one posted stands, and the ranks exit
    stopping           a launcher has passed on a signal, and is giving its ranks time to save
    balance            the sum of the balances of the ranks that have finished
    left               how many ranks have finished
    vanished           how many of them did so without a last word, as by os._exit(0)

Every value is JSON, and an empty one stands for none.
"""

import json
import time
from collections.abc import Sequence
from typing import Any

from torch.distributed import PrefixStore, Store

from shardmesh.collectives.watchdog.state import State

# How often a watchdog looks, and how long an inquiry waits for a rank's answer, in seconds.
TICK = 0.5
ANSWER_SECONDS = 3.0


class WatchdogStore:
    """For one thread: a connection to a store serves one request at a time."""

    def __init__(self, store: Store, size: int) -> None:
        self.store: Any = PrefixStore("watchdog", store)
        self.size = size
        self.known: set[str] = set()

    def post(self, key: str, value: Any) -> None:
        self.store.set(key, json.dumps(value))

    def post_first(self, key: str, value: Any) -> Any:
        """Post unless a value is there already, and return the one that stands."""
        self.read([key])
        return json.loads(self.store.compare_set(key, "", json.dumps(value)))

    def read(self, keys: Sequence[str]) -> list[Any]:
        """In one request, and without blocking on a key that has not been posted."""
        for key in keys:
            if key not in self.known:
                self.store.append(key, "")
                self.known.add(key)
        return [json.loads(value) if value else None for value in self.store.multi_get(list(keys))] if keys else []

    def count(self, key: str, more: int = 0) -> int:
        return self.store.add(key, more)

    def leave(self, rank: int) -> None:
        """Count a rank as finished, once, whether it says so or its launcher does."""
        if self.count(f"left/{rank}", 1) == 1:
            self.count("left", 1)

    def collect(self, occasion: str, exits: bool = False) -> list[State]:
        """Every rank's state, once those that are alive have answered, and with `exits`, those leaving have left."""
        ranks, deadline = range(self.size), time.monotonic() + ANSWER_SECONDS + self.size * 0.002
        beats = self.read([f"beat/{rank}" for rank in ranks])
        answers: dict[int, Any] = {}
        while True:
            missing = [rank for rank in ranks if rank not in answers]
            found = self.read([f"state/{occasion}/{rank}" for rank in missing])
            answers.update({rank: answer for rank, answer in zip(missing, found, strict=True) if answer})
            outcomes = self.read([f"outcome/{rank}" for rank in ranks])
            awaited = any(beats[rank] and rank not in answers and not outcomes[rank] for rank in ranks)
            awaited |= exits and any(answer["exited"] and not outcomes[rank] for rank, answer in answers.items())
            if not awaited or time.monotonic() > deadline:
                break
            time.sleep(0.05)
        if occasion != "alarm":
            for key in (f"state/{occasion}/{rank}" for rank in ranks):
                self.store.delete_key(key)
                self.known.discard(key)
        finals = self.read([f"state/exit/{rank}" for rank in ranks])
        # A rank knows its own exception better than a launcher that has read it from stderr.
        return [State.merge(rank, outcomes[rank], beats[rank], finals[rank], answers.get(rank)) for rank in ranks]
