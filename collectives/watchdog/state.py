"""What a rank tells of itself: a small heartbeat all the time, and its whole state when it is asked."""

import dataclasses
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import xxhash

from shardmesh.collectives.journal import Entry, Journal

_PACKAGE = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
_TORCH_DISTRIBUTED = os.path.join(os.path.dirname(torch.__file__), "distributed", "")
# A longer description of a call, as with a size for each of many ranks, ends in a digest of the rest.
_LONGEST_TEXT = 1000
# About how many sizes of a group's latest uneven all-to-alls a state holds.
_MOST_SIZES = 4096


class Wait(NamedTuple):
    """A call that has not finished: the host is blocked in it, or the device has yet to get through it."""

    group: str
    number: int
    seconds: float
    on_host: bool


class Step(NamedTuple):
    """One call of a journal, in words. Members that agree have the same `text`."""

    text: str
    site: str
    advice: str = ""


@dataclass
class State:
    """All that is known of one rank. Every field is JSON."""

    rank: int
    # From its heartbeat; `beat` is 0 until the rank has joined.
    beat: int = 0
    exited: bool = False
    # For each group: calls made, their digest, and calls known to have finished.
    marks: dict[str, list[int]] = field(default_factory=dict)
    waits: list[Any] = field(default_factory=list)
    in_torch: float = 0.0
    last: str = ""
    # From its answer to an inquiry.
    answered: bool = False
    process: str = ""
    stack: str = ""
    handling: str = ""
    doing: str = ""
    blocked: bool = False
    errors: list[str] = field(default_factory=list)
    # For each group, its latest calls; the last is number `marks[group][0]`. Ranks that agree share one list.
    history: dict[str, list[Step]] = field(default_factory=dict)
    # For each group, some items of its journal's `traffic`.
    traffic: dict[str, list[Any]] = field(default_factory=dict)
    # From the rank or its launcher: how it failed, when, and with which exit code (negative for a signal).
    exception: str = ""
    stderr: str = ""
    failed_at: float | None = None
    code: int | None = None

    def calls(self, group: str) -> int:
        return self.marks[group][0] if group in self.marks else 0

    def step(self, group: str, number: int) -> Step | None:
        """Call `number` on the group, counted from 1, if the rank has made it and still remembers it."""
        back = self.calls(group) - number
        history = self.history.get(group, [])
        return history[-1 - back] if 0 <= back < len(history) else None

    def recall(self, group: str, number: int) -> Step:
        return self.step(group, number) or Step("made a call", "a place that it no longer remembers")

    def pending(self) -> list[Wait]:
        return [Wait(*wait) for wait in self.waits]

    @classmethod
    def merge(cls, rank: int, *parts: dict[str, Any] | None) -> "State":
        """Later parts win."""
        names = {known.name for known in dataclasses.fields(cls)}
        return cls(rank, **{k: v for part in parts for k, v in (part or {}).items() if k in names})


def describe(entry: Entry) -> Step:
    _, _, (kind, device, dtype, shape, detail), (_, code, offset), local = entry
    line = next((line for start, end, line in code.co_lines() if start <= offset < end), code.co_firstlineno)
    site = f"{code.co_filename}:{line} in {code.co_name}"
    if kind == "agree":
        return Step(f"has {detail[0]} with fingerprint {local:#x}", site, detail[1])
    if isinstance(shape, tuple) and dtype is None:
        facts = [_tensor_text(*tensor) for tensor in shape]
    else:
        facts = [] if dtype is None else [_tensor_text(dtype, shape)]
    if device is not None:
        facts.append(device)
    for value in detail if type(detail) is tuple and not all(type(v) is int for v in detail) else [detail]:
        if value is not None:
            facts.append({int: f"root={value}", tuple: f"sizes={value}"}.get(type(value), str(value)))
    text = ", ".join(facts)
    if len(text) > _LONGEST_TEXT:
        text = f"{text[:_LONGEST_TEXT]} ... {xxhash.xxh32_hexdigest(text.encode())}"
    return Step(f"called {kind}({text})", site)


def _tensor_text(dtype: Any, shape: Any) -> str:
    return str(dtype).removeprefix("torch.") + ("" if shape is None else str(list(shape)))


def heartbeat(journals: Iterable[Journal], waits: Iterable[Wait], finished: dict[str, int]) -> dict[str, Any]:
    latest = {journal: journal.entries[-1] for journal in journals if journal.entries}
    beat: dict[str, Any] = {
        "marks": {j.name: [entry[0], entry[1], finished.get(j.name, 0)] for j, entry in latest.items()},
        "waits": list(waits),
    }
    if latest:
        journal = max(latest, key=lambda journal: journal.stamp)
        step = describe(latest[journal])
        beat["last"] = f"{step.text[:300]} on group {journal.name}, at {step.site}"
    return beat


def answer(journals: Iterable[Journal], waits: Iterable[Wait]) -> dict[str, Any]:
    """The part of the state that is too large to send with each heartbeat. It does not grow with the job."""
    awaited = {wait[:2] for wait in waits}
    history, marks, traffic = {}, {}, {}
    for journal in journals:
        if not (entries := journal.entries.copy()):
            continue
        kinds = {entry[2:]: entry for entry in entries}
        steps = {kind: describe(entry) for kind, entry in kinds.items()}
        history[journal.name] = [steps[entry[2:]] for entry in entries]
        marks[journal.name] = [entries[-1][0], entries[-1][1], 0]
        if calls := list(journal.traffic.copy()):
            recent = len(calls) - _MOST_SIZES // (2 * len(journal.ranks))
            traffic[journal.name] = [c for at, c in enumerate(calls) if at >= recent or (journal.name, c[0]) in awaited]
    own = {"answered": True, "process": f"pid {os.getpid()} on {socket.gethostname()}", **_main_thread()}
    return {**own, "history": history, "marks": marks, "traffic": traffic}


_frame_holders: set[int] = set()
os.register_at_fork(after_in_child=_frame_holders.clear)


@contextmanager
def holding_frames() -> Iterator[None]:
    """Decorates a function that looks at another thread's frames. Their variables live on until it returns."""
    _frame_holders.add(threading.get_ident())
    try:
        yield
    finally:
        _frame_holders.discard(threading.get_ident())


def wait_for_held_frames() -> None:
    """Afterwards the watchdog keeps no variable of a finished call alive. It takes no lock that the watchdog needs."""
    while _frame_holders:
        time.sleep(0.001)


@holding_frames()
def _main_thread() -> dict[str, Any]:
    main = threading.main_thread().ident or 0
    frame = sys._current_frames().get(main)
    if frame is None:
        return {}
    handled: Any = sys._current_exceptions().get(main)
    handled = handled[1] if isinstance(handled, tuple) else handled
    frames = [step for step in traceback.extract_stack(frame) if step.filename != torch.nn.modules.module.__file__]
    inside = frames[-1].filename.startswith(_PACKAGE)
    while len(frames) > 1 and frames[-1].filename.startswith((_PACKAGE, _TORCH_DISTRIBUTED)):
        frames.pop()
    return {
        "stack": "".join(traceback.format_list(frames[-12:])),
        "handling": "".join(traceback.format_exception(handled)) if isinstance(handled, Exception) else "",
        "blocked": inside,
    }
