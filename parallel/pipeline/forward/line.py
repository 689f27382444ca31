"""One rank's place in a pipeline, and the moves of tensors between stages.

A tensor is *staged*, and so on one stage, or *shared*: every stage has computed it from the batch, and has its whole
gradient. Every rank makes each move, and sends or receives if it is at one of the ends.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardmesh.collectives import Group
from shardmesh.dtensor import DeviceMesh, DTensor
from shardmesh.dtensor.torch_private import in_backward
from shardmesh.parallel import torch_private as private
from shardmesh.parallel.analysis.host_generators import python_digest
from shardmesh.parallel.errors import PlanError
from shardmesh.parallel.pipeline.forward.blanks import ANCHOR, Blank, Form, computed_from
from shardmesh.parallel.pipeline.forward.buffers import TAKING_TURNS, Buffers
from shardmesh.parallel.pipeline.forward.staged import Staged
from shardmesh.parallel.pipeline.transport.edges import Arrival, Delivery, Departure, Edge, edges_behind
from shardmesh.parallel.pipeline.transport.mail import Mail
from shardmesh.parallel.rows.generators import own_generators
from shardmesh.parallel.rows.scope import scope

known_lines: dict[tuple[Group, torch.device], Line] = {}
travelling_lines: list[Line] = []


class Trip:
    """One micro-batch's forward, or one call from outside a schedule.

    Attributes:
        stage: That of the latest block.
        floor: While the stages follow a block's own code, that block's stage, where all of it runs.
        part: How often it has been paused.
        reach: Called with a stage before a module runs there. A schedule may pause the forward in it.
        recomputes: Whether modules that run now are to be recomputed in the backward pass.
        waited_for: The last result that all stages had to wait for.
        overwrites: Why the next forward may overwrite what this one's backward pass needs, if it may.
    """

    def __init__(self, name: str, reach: Callable[[int], None] = lambda _: None) -> None:
        self.name, self.reach = name, reach
        self.stage = self.floor = self.part = 0
        self.is_over = self.recomputes = False
        self.waited_for: str | None = None
        self.overwrites: str | None = None
        self.value_modes: list[Any] = []  # Function modes that are to see the ops on real values.
        self._keys = itertools.count()

    def key(self) -> str:
        return f"{self.name}.{next(self._keys)}"

    @contextmanager
    def recomputing(self, is_on: bool = True) -> Iterator[None]:
        before, self.recomputes = self.recomputes, self.recomputes or is_on
        try:
            yield
        finally:
            self.recomputes = before


class Origin(NamedTuple):
    """The tensor of which another stage has a copy."""

    original: weakref.ref[Staged]
    copy: weakref.ref[Staged]
    blank: Blank
    stage: int
    value: Any


def line_of(mesh: DeviceMesh) -> Line:
    """Models on the same ranks share one, so that a loss can join their tensors."""
    if (key := (mesh.group(), mesh.device)) not in known_lines:
        known_lines[key] = Line(mesh)
    return known_lines[key]


class Line:
    def __init__(self, mesh: DeviceMesh) -> None:
        self.mail, self.group = Mail(mesh), mesh.group()
        self.trip: Any = None
        self.is_on_stage = False  # Whether this rank is computing real values, by itself.
        self.buffers = Buffers(self.mail, self.group)

    def holds(self, stage: int) -> bool:
        return stage % self.group.size == self.group.rank

    @contextmanager
    def travelling(self) -> Iterator[None]:
        """For work on staged tensors. Outside a forward it is a trip of its own."""
        if self.trip is not None:
            yield
            return
        if in_backward():
            raise PlanError("a tensor of a pipeline's forward was used in a backward pass, as by a gradient hook")
        with self.mail.round(), self.on_trip(trip := Trip(self.mail.new_name())):
            try:
                yield
            finally:
                trip.is_over = True
        self.buffers.share()

    @contextmanager
    def on_trip(self, trip: Trip) -> Iterator[None]:
        self.trip, start = trip, python_digest()
        travelling_lines.append(self)
        try:
            yield
            if (end := python_digest()) != start:
                self.mail.note_draws(end)
        finally:
            self.trip = None
            travelling_lines.remove(self)

    @contextmanager
    def on_stage(self, stage: int, draws: bool) -> Iterator[None]:
        """For real work. What it draws comes from generators of its own, and `keep_up` does the same to the others'."""
        before, self.is_on_stage = self.is_on_stage, True
        try:
            with ExitStack() as stack:
                stack.enter_context(private.outside_checkpoint())
                if draws:
                    stack.enter_context(own_generators(self.mail.device, f"stage {stage}", is_sure_to_draw=True))
                yield
        except Exception as error:
            name_stage(error, f"stage {stage} of the pipeline")
            raise
        finally:
            self.is_on_stage = before

    @staticmethod
    def keep_up(draws: bool) -> None:
        if draws:
            torch.rand((), device="cpu")

    def bring(self, tensors: Sequence[Tensor], stage: int, may_pause: bool = False) -> list[Staged]:
        """The same tensors on `stage`. One that is sent is kept there for its next use."""
        arrivals = [self._send(x, stage) if isinstance(x, Staged) else None for x in tensors]
        if may_pause:
            self.trip.reach(stage)
        return [arrive() if arrive else self._adopt(x, stage) for x, arrive in zip(tensors, arrivals, strict=True)]

    def _send(self, x: Staged, stage: int) -> Callable[[], Staged]:
        if (
            x.trip is not self.trip
            and not x.trip.is_over
            and not (x.stage // self.group.size == self.trip.part and self.buffers.includes(x))
        ):
            raise PlanError(
                "a micro-batch used a tensor of another, through a list or an object that outlives one forward, "
                f"and not a variable. {TAKING_TURNS}"
            )
        if x.stage == stage:
            return lambda: x
        tracks = x.blank.requires_grad and torch.is_grad_enabled()
        if (kept := (stage, tracks, x.blank.memory.writes, self.trip)) in x.copies:
            return lambda: x.copies[kept]
        edge, ranks, form = Edge(self.trip.key(), x.stage, stage), self.group.size, Form.of(x.blank)
        self.mail.note((x.stage, stage, form.shape, form.dtype, tracks))
        if self.holds(x.stage):
            with self.on_stage(x.stage, False):
                value = _computed(x.value)
                self.mail.send(stage % ranks, edge.key, tensor=value)
                if tracks:
                    edge.tokens[x.stage] = Departure.apply(self.mail, edge.key, stage, value, ANCHOR)

        def arrive() -> Staged:
            value = self._receive(edge.key, x.stage, form).tensor if self.holds(stage) else None
            # Its node comes first, so that the arrival's runs before what waits for the end of the block.
            blank = _crossed(form, edge, tracks, x.blank)
            if tracks and value is not None:
                value, edge.tokens[stage] = Arrival.apply(self.mail, edge.key, [x.stage % ranks], [value], ANCHOR)
            x.copies[kept] = copy = Staged.of(self, blank, stage, value)
            copy.blank.memory.origin = Origin(weakref.ref(x), weakref.ref(copy), x.blank, x.stage, x.value)
            return copy

        return arrive

    def _receive(self, key: str, source: int, form: Form) -> Any:
        letter = self.mail.receive(source % self.group.size, key, f"a tensor of stage {source}", lambda: _like(form))
        if letter.tensor is not None and (tuple(letter.tensor.shape), letter.tensor.dtype) != (form.shape, form.dtype):
            sent = f"stage {source} sent {letter.tensor.dtype}{list(letter.tensor.shape)}"
            raise PlanError(f"{sent} where {form.dtype}{list(form.shape)} was due; all stages must run the same code")
        return letter

    def _adopt(self, x: Tensor, stage: int) -> Staged:
        """A shared tensor. Backward: the stage sends its gradient to all others."""
        if isinstance(x, DTensor) and x._layout.owner is not None:
            x = x.full_tensor()
        form, value = Form.of(x), x if self.holds(stage) else None
        if not (x.requires_grad and torch.is_grad_enabled()):
            blank = form._replace(requires_grad=False).blank()
            blank.known = x
            return Staged.of(self, blank, stage, value)
        edge = Edge(self.trip.key(), None, stage)
        self.mail.note((None, stage, form.shape))
        if value is None:
            edge.tokens[None] = Departure.apply(self.mail, edge.key, stage, _computed(x), ANCHOR)
        else:
            value, edge.tokens[None] = Arrival.apply(self.mail, edge.key, self.mail.peers, [], _computed(x))
        blank = _crossed(form, edge, True, None)
        blank.grad_fn.behind = x.grad_fn  # type: ignore[union-attr]
        return Staged.of(self, blank, stage, value)

    def deliver(self, x: Staged, unless_lazy: bool = False) -> Tensor:
        """The tensor as a shared one. With `unless_lazy`, lazy logits stay where they are."""
        key, form, value, received = self.trip.key(), Form.of(x.blank), x.value, []
        self.mail.note((x.stage, None, form.shape, form.dtype))
        self.trip.waited_for = "a tensor that all stages needed"
        if self.holds(x.stage):
            with self.on_stage(x.stage, False):
                value = None if unless_lazy and hasattr(type(value), "computed") else _computed(value)
                for peer in self.mail.peers:
                    self.mail.send(peer, key, tensor=value)
        else:
            received = [value := self._receive(key, x.stage, form).tensor]
        if value is None:
            return x
        if not (form.requires_grad and torch.is_grad_enabled()):
            return value.detach()
        tokens = [token for edge in edges_behind(x.blank) for token in edge.tokens.values()]
        return Delivery.apply(self.mail, x.blank.grad_fn, received, ANCHOR if received else value, ANCHOR, *tokens)


def name_stage(error: BaseException, where: str) -> None:
    if not any(note.startswith("In stage") for note in getattr(error, "__notes__", ())):
        error.add_note(f"In {where}.")


def _computed(value: Any) -> Tensor:
    return value.computed() if hasattr(type(value), "computed") else value


def _crossed(form: Form, edge: Edge, tracks: bool, source: Blank | None) -> Blank:
    (blank,) = computed_from([form._replace(requires_grad=tracks)], [] if source is None else [source])
    if tracks:
        blank.grad_fn.edge = edge  # type: ignore[union-attr]
    return blank


def _like(form: Form) -> Tensor:
    """For the `dry` back end: the tensor as another stage probably has it."""
    x, program = torch.empty((), dtype=form.dtype, device=form.device).expand(form.shape), scope.program
    if program is None or scope.level.axes is not program.axes or x.ndim < 2 or len(x) < 2:
        return x
    own = len(program.axes.rows_of_all(len(x))[program.axes.share])
    return program.axes.from_own_rows(x.new_empty(own, *x.shape[1:]), len(x))
