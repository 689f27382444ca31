"""Making sure, now, of what the watchdog would find out in a while."""

import threading
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from shardmesh.collectives.job.job import Job
from shardmesh.collectives.journal import BALANCE_MODULUS, Journal
from shardmesh.collectives.names import parse_name


def settle(job: Job, ranks: Iterable[int], exchange: Callable[[Any], list[Any]], in_step: bool) -> None:
    """Return only if these ranks agree on their calls so far, on all groups.

    `in_step` says that they are at one point of the main program. Otherwise training goes on meanwhile, and a rank
    that has made fewer calls may just be behind.
    """
    journals, members = job.all_journals(), set(ranks)
    inside = [journal for journal in journals if members.issuperset(journal.ranks)]
    if in_step:
        # A call that one rank has skipped now shows as a difference. Channels belong to other threads.
        for journal in inside:
            if journal.count and not parse_name(journal.name)[1]:
                journal.note(("settle", None, None, None, None))
    # Meet first: a mark taken long before the last rank came might have left the others' memory.
    exchange(None)
    marks = _by_group(exchange({journal.name: journal.mark() for journal in journals}))
    for journal in journals:
        if any(journal.contradicts(*mark) for mark in set(map(tuple, marks[journal.name]))):
            _fail(job, journal)
    # Only the rank that is ahead can tell, so the others must not return before this second exchange.
    shared = [journal for journal in inside if len(marks[journal.name]) == len(journal.ranks)]
    balances = _by_group(exchange({j.name: j.balance(min(marks[j.name])[0]) for j in shared}))
    for journal in shared:
        if sum(balances[journal.name]) % BALANCE_MODULUS:
            _fail(job, journal)


def _by_group(answers: list[dict[str, Any]]) -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {}
    for answer in answers:
        for name, value in answer.items():
            found.setdefault(name, []).append(value)
    return found


def _fail(job: Job, journal: Journal) -> NoReturn:
    """The watchdog makes the report and ends the process."""
    job.suspect(f"has parted from the others on group {journal.name}")
    while True:
        threading.Event().wait()
