"""A module that runs alone writes to its own stage's buffers only. The other stages' copies are brought up to date."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor, nn

from shardmesh.collectives import Group
from shardmesh.dtensor.tensor import local_of
from shardmesh.dtensor.torch_private import version_of
from shardmesh.parallel import torch_private as private
from shardmesh.parallel.errors import PlanError
from shardmesh.parallel.pipeline.transport.mail import Mail
from shardmesh.parallel.replicas import broadcast_into

if TYPE_CHECKING:
    from shardmesh.parallel.pipeline.forward.line import Trip

TAKING_TURNS = "With several stages on a rank, the micro-batches' forwards take turns; use one stage for each rank"


class _Watched(NamedTuple):
    name: str
    buffer: Tensor
    version: int
    parts: set[int]  # Those of a forward that have used it.


class Buffers:
    """For one rank of the axis `pp`.

    Attributes:
        stale: By id, those that only one stage has written to, with that stage.
        watched: By id, the model's own, while forwards take turns.
    """

    def __init__(self, mail: Mail, group: Group) -> None:
        self._mail, self._group = mail, group
        self._model: nn.Module | None = None
        self.stale: dict[int, tuple[Tensor, int]] = {}
        self.watched: dict[int, _Watched] = {}

    def before_use(self, trip: Trip, tensors: Iterable[Tensor], stage: int | None = None) -> None:
        """On one stage, or on all. Those of the tensors that are no buffers are passed over."""
        for x in tensors:
            if id(x) in self.watched:
                self.watched[id(x)].parts.add(trip.part)
            if id(x) in self.stale and self.stale[id(x)][1] != stage:
                self._send(trip, *self.stale.pop(id(x)))

    def _send(self, trip: Trip, buffer: Tensor, stage: int) -> None:
        mail, key, source = self._mail, trip.key(), stage % self._group.size
        mail.note((stage, "buffer"))
        trip.waited_for = trip.overwrites = "a buffer that one stage writes to and another uses"
        with private.without_functions():
            values = local_of(buffer).data
            if source != self._group.rank:
                values.copy_(mail.receive(source, key, f"a buffer of stage {stage}", lambda: values).tensor)  # type: ignore[arg-type]
            for peer in mail.peers if source == self._group.rank else ():
                mail.send(peer, key, tensor=values)

    def share(self) -> None:
        """After a round: one broadcast for each that is stale."""
        stale, self.stale = self.stale, {}
        for buffer, stage in stale.values():
            broadcast_into(local_of(buffer).data, self._group, self._mail.device, stage % self._group.size)

    @contextmanager
    def taking_turns(self, model: nn.Module) -> Iterator[None]:
        """A buffer that two parts of a forward use is used in another order than on one device, so none may write."""
        self._model = model
        self.watched = {id(x): _Watched(name, x, version_of(x), set()) for name, x in model.named_buffers()}
        try:
            yield
            for key, each in self.watched.items():
                if len(each.parts) > 1 and (key in self.stale or version_of(each.buffer) != each.version):
                    raise PlanError(f"the buffer {each.name} is written to, and used by two stages. {TAKING_TURNS}")
        finally:
            self._model, self.watched = None, {}

    def includes(self, x: Tensor) -> bool:
        """While forwards take turns."""
        return self._model is not None and any(x is buffer for buffer in self._model.buffers())


def marks_of(modules: list[nn.Module]) -> list[tuple[Tensor, int]]:
    """Their buffers, each with a number that a write changes."""
    return [(x, version_of(x)) for module in modules for x in module._buffers.values() if x is not None]


def require_unwritten(modules: list[nn.Module], before: list[tuple[Tensor, int]], known: list[Tensor]) -> None:
    """Apart from the `known` ones, which the other stages expect."""
    after = marks_of(modules)
    if len(before) != len(after) or any(
        x is not y or (old != new and all(x is not each for each in known))
        for (x, old), (y, new) in zip(before, after, strict=True)
    ):
        raise PlanError(
            f"{type(modules[0]).__name__} changed a buffer, which it did not in a run without values. In a pipeline, "
            "pass what decides that as an argument, or keep it in a bool or an int"
        )
