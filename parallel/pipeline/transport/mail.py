"""Messages between the ranks of a pipeline, which are asked for by key and in any order.

A letter is a header that goes from host to host, and may announce a tensor. A rank that waits for one letter reads all
that come, and starts to receive their tensors. So a send never waits for the receiver to need it.

Letters are sent in a *round*, which all ranks end together. A rank that fails ends it for all, with its reason.
"""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor

from shardmesh.collectives import CommunicationError, Work
from shardmesh.collectives.polling import doing, poll_until
from shardmesh.dtensor import DeviceMesh
from shardmesh.dtensor.torch_private import untraced
from shardmesh.parallel.errors import PlanError
from shardmesh.parallel.fsdp.communication.streams import is_capturing
from shardmesh.parallel.pipeline.transport import wire

_HEADER_BYTES, _MOST_HEADERS = 512, 1024
# How long a rank that has failed waits for the others' last letters. Later ones are dropped in the next round.
_PARTING_SECONDS = 3.0
_ADVICE = "All stages must run the same code: a line that only some ranks run must not use the model's tensors"


class Letter(NamedTuple):
    body: Any
    tensor: Tensor | None = None
    buffer: Tensor | None = None
    arrival: Work | None = None


class Mail:
    """For one rank of the axis `pp`. Peers are places along it."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self.group, self.device = mesh.group().channel("pipeline"), mesh.device
        self.is_dry = self.group.backend_name("cpu") == "dry"
        self.peers = [peer for peer in range(self.group.size) if peer != self.group.rank]
        self.is_open = self._has_ended = False
        self._round = self._names = 0
        self._ends: dict[int, dict[str, Any]] = {peer: {"round": 0} for peer in self.peers}  # Each one's latest.
        self._listening: dict[int, tuple[Tensor, Work]] = {}
        self._letters: dict[tuple[int, str], Letter] = {}
        self._unfinished: list[Work] = []
        self._headers: list[Work] = []  # Those sent. They are small, so they are not polled until there are many.
        self._connected: set[int] = set()
        self._course = xxhash.xxh3_64()
        self._drawn: int | None = None
        # Receives are queued behind this stream's work, of which there is none, and not behind the model's.
        self._idle = (
            torch.cuda.Stream(self.device) if self.device.type == "cuda" and torch.cuda.is_available() else None
        )

    @contextmanager
    def round(self) -> Iterator[None]:
        """All ranks enter. Inside another round it does nothing."""
        if self.is_open:
            yield
            return
        if is_capturing(self.device):
            raise PlanError("a CUDA graph cannot hold a pipeline, whose hosts talk; call the step without capture")
        self._round, self.is_open, self._has_ended = self._round + 1, True, False
        self._course.reset()
        self._names, self._drawn = 0, None
        try:
            for peer in () if self.is_dry else self.peers:
                self._listen(peer)
            yield
            self._end({"course": self._course.hexdigest(), "drawn": self._drawn})
            self._close()
        except BaseException as error:
            self._fail(error)
            raise
        finally:
            self._unfinished += [letter.arrival for letter in self._letters.values() if letter.arrival]
            self.is_open, self._letters = False, {}

    def new_name(self) -> str:
        """For keys. All ranks get the same ones, also after a round that they left at different points."""
        self._names += 1
        return f"{self._round}-{self._names}"

    def note(self, event: Any) -> None:
        """Something that all ranks must have done by the round's end."""
        self._course.update(repr(event).encode())

    def note_draws(self, state: int) -> None:
        """A forward has moved Python's or NumPy's generator. If it does on all ranks, they must agree."""
        self._drawn = hash((self._drawn or 0, state))

    def send(self, peer: int, key: str, body: Any = None, tensor: Tensor | None = None) -> None:
        """`body` is JSON."""
        if peer == self.group.rank:
            self._letters[peer, key] = Letter(body, None if tensor is None else tensor.detach().clone())
            return
        description = None if tensor is None else wire.describe(tensor)
        self._post(peer, {"key": key, "body": body, "tensor": description})
        if tensor is not None and description is not None:
            with untraced() if not self.is_dry else nullcontext():
                self._unfinished.append(work := self.group.send(wire.packed(tensor, description), peer, async_op=True))
            if not self.is_dry and self._needs_receipt(peer, self.group.rank, description):
                self._wait_while_there(
                    peer, "the start of a receive", lambda: (peer, f"{key} arrives") in self._letters
                )
                self._letters.pop((peer, f"{key} arrives"), None)
            if tensor.is_cuda and peer not in self._connected and not self.is_dry:
                self._wait_while_there(peer, "a connection", work.is_completed)
                self._connected.add(peer)
        self.read()

    @staticmethod
    def _needs_receipt(target: int, source: int, description: wire.Description) -> bool:
        """A send on a GPU runs until it is received, and CUDA makes a host wait for it at times, as to load a kernel.

        Two hosts that so waited for each other's receives would never start them. So only sends to later ranks are
        left behind unreceived.
        """
        return target < source and not description["on_host"]

    def receive(self, peer: int, key: str, what: str, like: Callable[[], Tensor | None] = lambda: None) -> Letter:
        """On the `dry` back end, nothing is known of a letter, and its tensor is as `like()`."""
        if self.is_dry and peer != self.group.rank:
            tensor = like()
            self._letters[peer, key] = self._accept(peer, None, None if tensor is None else wire.describe(tensor))
        self._wait(peer, what, lambda: (peer, key) in self._letters)
        letter = self._letters.pop((peer, key))
        if letter.arrival is not None and letter.buffer is not None:
            with doing(self.group, f"receiving {what}"):
                letter.arrival.wait()
            if letter.buffer.is_cuda and self._idle is not None:
                letter.buffer.record_stream(torch.cuda.current_stream(self.device))
        return letter

    def brings_a_tensor(self, peer: int, key: str, what: str) -> bool:
        """Waits for the letter, and leaves it for `receive`."""
        if self.is_dry and peer != self.group.rank:
            return True
        self._wait(peer, what, lambda: (peer, key) in self._letters)
        return self._letters[peer, key].tensor is not None

    def _wait_while_there(self, peer: int, what: str, is_done: Callable[[], bool]) -> None:
        """A peer that has ended still receives. Its failure is raised only where a letter of its is missing.

        That place does not depend on timing, so the ranks of one stage, which share collectives, all stop at it.
        """
        self._wait(peer, what, lambda: is_done() or peer not in self._listening)

    def _wait(self, peer: int, what: str, is_done: Callable[[], bool]) -> None:
        def has_come() -> bool:
            if not is_done():
                self.read()
            if is_done():
                return True
            if peer not in self._listening:
                self._raise_for(peer)
                raise PlanError(f"rank {self.group.ranks[peer]} ended its forward without sending {what}. {_ADVICE}")
            return False

        if not is_done():
            with doing(self.group, f"waiting for {what} from rank {self.group.ranks[peer]}"):
                poll_until(has_come, lambda: self._listening[peer][1])

    def read(self) -> None:
        """Take in the headers that have come, and let go of what has been sent."""
        for peer in list(self._listening):
            while peer in self._listening and self._listening[peer][1].is_completed():
                self._open(peer, self._listening.pop(peer)[0])
                self._listen(peer)
        if len(self._headers) > _MOST_HEADERS:
            self._unfinished, self._headers = self._unfinished + self._headers, []
        self._unfinished = [work for work in self._unfinished if not work.is_completed()]

    def _listen(self, peer: int) -> None:
        if peer not in self._listening and self._ends[peer]["round"] < self._round:
            self._listening[peer] = self._receive_text(peer, _HEADER_BYTES)

    def _receive_text(self, peer: int, length: int) -> tuple[Tensor, Work]:
        with untraced():
            buffer = torch.empty(length, dtype=torch.uint8, device="cpu")
            return buffer, self.group._pass("recv", [buffer], peer, True, is_control=True)

    def _open(self, peer: int, buffer: Tensor) -> None:
        with untraced():
            header = json.loads(buffer.numpy().tobytes())
        if isinstance(header, int):  # The length of one that did not fit.
            buffer, work = self._receive_text(peer, header)
            work.wait()
            self._open(peer, buffer)
        elif "key" not in header:
            self._ends[peer] = header
        else:
            letter = self._accept(peer, header["body"], header["tensor"])
            if header["round"] < self._round or self._has_ended:
                self._unfinished += filter(None, [letter.arrival])
                return
            self._letters[peer, header["key"]] = letter
            if header["tensor"] and self._needs_receipt(self.group.rank, peer, header["tensor"]):
                self._post(peer, {"key": f"{header['key']} arrives", "body": None, "tensor": None})

    def _accept(self, peer: int, body: Any, description: wire.Description | None) -> Letter:
        if description is None:
            return Letter(body)
        with torch.no_grad(), nullcontext() if self._idle is None else torch.cuda.stream(self._idle):
            buffer, tensor = wire.room_for(description, self.device)
            return Letter(body, tensor, buffer, self.group.recv(buffer, peer, async_op=True))

    def _post(self, peer: int, header: dict[str, Any]) -> None:
        text = json.dumps({"round": self._round, **header}).encode()
        for part in () if self.is_dry else [text] if len(text) <= _HEADER_BYTES else [b"%d" % len(text), text]:
            with untraced():
                buffer = torch.frombuffer(bytearray(part.ljust(_HEADER_BYTES)), dtype=torch.uint8)
                self._headers.append(self.group._pass("send", [buffer], peer, True, is_control=True))

    def _end(self, last_word: dict[str, Any]) -> None:
        if not self._has_ended:
            self._has_ended = True
            for peer in self.peers:
                self._post(peer, last_word)

    def _close(self) -> None:
        for peer in self.peers:
            self._wait_while_there(peer, "the end of the step", lambda: False)
        for peer in () if self.is_dry else self.peers:
            self._raise_for(peer)
            if self._ends[peer]["course"] != self._course.hexdigest():
                raise PlanError(f"rank {self.group.ranks[peer]} took another path through the model. {_ADVICE}")
        if (
            None not in (states := {self._drawn, *(end.get("drawn") for end in self._ends.values())})
            and len(states) > 1
        ):
            raise PlanError(
                "the stages of a pipeline drew different numbers from Python's or NumPy's generator. Seed them alike "
                "on all stages, and give other threads, and draws that only some ranks make, their own"
            )
        Work.all_of(self._unfinished + self._headers).wait()
        self._unfinished, self._headers = [], []

    def _raise_for(self, peer: int) -> None:
        if (reason := self._ends[peer].get("error")) is not None:
            raise CommunicationError(reason)

    def _fail(self, error: BaseException) -> None:
        """The other stages may be stuck in collectives with ranks that have not failed, so none is waited for long."""
        where = next((note for note in getattr(error, "__notes__", ()) if note.startswith("In ")), "In the pipeline")
        rank = self.group.ranks[self.group.rank]
        reason = f"{where.removesuffix('.')}, rank {rank} raised {type(error).__name__}: {error}"
        deadline = time.monotonic() + _PARTING_SECONDS

        def is_over() -> bool:
            self.read()
            return not (self._listening or self._unfinished) or time.monotonic() > deadline

        with suppress(CommunicationError):
            self._end({"error": str(error) if isinstance(error, CommunicationError) else reason[:2000]})
            self._unfinished, self._headers = self._unfinished + self._headers, []
            poll_until(is_over, lambda: None)
