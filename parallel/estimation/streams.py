"""Puts side streams, modelled links and a pipeline's letters into a recording, where a GPU would have real ones."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from shardmesh.collectives import Record, Work, streams
from shardmesh.collectives.backends.network import Link
from shardmesh.collectives.streams import SideStream
from shardmesh.parallel.expert.travel.routes import Routes
from shardmesh.parallel.pipeline.transport.mail import Mail
from shardmesh.parallel.simulation.recording import Recording

# What has an attribute, its name, and what takes its place.
Replacement = tuple[Any, str, Any]


@dataclass
class _Event:
    """Stands for CUDA's."""

    recording: Recording
    mark: int

    def wait(self, stream: object = None) -> None:
        self.recording.add("wait", self.mark)

    def synchronize(self) -> None:
        self.recording.add("sync", self.mark)


def side_streams(recording: Recording) -> Iterator[Replacement]:
    read_routes = Routes.read

    def queue(stream: SideStream, work: Callable[..., object], *args: Any) -> _Event:
        with recording.on(id(stream)):
            work(*args)
            return _Event(recording, recording.mark())

    def read(routes: Routes, name: str) -> Any:
        recording.sync()
        return read_routes(routes, name)

    yield SideStream, "queue", queue
    yield streams, "current_stream", lambda _: None
    yield streams, "current_device", lambda: 0
    yield Routes, "read", read


class Links:
    """A transfer is ready when the letter or the collective that it belongs to says so. `note` observes those."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self._counts = Counter[str]()
        self._next: tuple[Any, Any] | None = None  # An event for the link, with the next transfer.

    def note(self, record: Record) -> None:
        if record.kind not in ("send", "recv"):
            self._counts[record.group.name] += 1
            self._next = "meet", ((record.group.name, self._counts[record.group.name]), record.group.ranks)

    def _occupy(self, link: Link, seconds: float) -> Work:
        recording, (kind, detail), self._next = self.recording, self._next or (None, None), None
        with recording.on(id(link), follows=kind != "expect"):  # A receive is not queued behind the model's work.
            if kind == "meet":
                recording.add(kind, detail)
            recording.add("transfer", seconds)
            if kind in ("post", "expect"):
                recording.add(kind, detail)
            waits = [_Event(recording, recording.mark()).wait]
        # Code that polls would find it done some time, and would not have waited.
        return Work(lambda: waits and waits[0](), lambda: waits.clear() is None)  # type: ignore[func-returns-value]

    def replacements(self) -> Iterator[Replacement]:
        usual_send, usual_receive = Mail.send, Mail.receive

        def with_letter(kind: Any, letter: tuple[int, int, str], call: Callable[[], Any]) -> Any:
            if letter[0] == letter[1]:
                return call()
            self._next = kind, letter
            result = call()
            if self._next is not None:  # It has no tensor.
                self._next = None
                self.recording.add(kind, letter)
            return result

        def send(mail: Mail, peer: int, key: str, *args: Any, **kwargs: Any) -> None:
            letter = mail.group.ranks[mail.group.rank], mail.group.ranks[peer], key
            with_letter("post", letter, lambda: usual_send(mail, peer, key, *args, **kwargs))

        def receive(mail: Mail, peer: int, key: str, *args: Any, **kwargs: Any) -> Any:
            letter = mail.group.ranks[peer], mail.group.ranks[mail.group.rank], key
            return with_letter("expect", letter, lambda: usual_receive(mail, peer, key, *args, **kwargs))

        yield Link, "occupy", lambda link, seconds: self._occupy(link, seconds)
        yield Mail, "send", send
        yield Mail, "receive", receive
