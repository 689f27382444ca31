"""Runs one step of any schedule."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardmesh.collectives.polling import doing
from shardmesh.parallel.engine import nodes_behind
from shardmesh.parallel.errors import PlanError
from shardmesh.parallel.fsdp.accumulating import AccumulationScope
from shardmesh.parallel.fsdp.unit import Unit
from shardmesh.parallel.matmul.backlog import backlog
from shardmesh.parallel.matmul.node import finish_weights
from shardmesh.parallel.pipeline.coroutines import Attributes, Coroutine
from shardmesh.parallel.pipeline.forward.buffers import TAKING_TURNS
from shardmesh.parallel.pipeline.forward.line import Trip, name_stage
from shardmesh.parallel.pipeline.forward.modules import Pipeline
from shardmesh.parallel.pipeline.forward.staged import Staged
from shardmesh.parallel.pipeline.forward.weights import StagingWeights
from shardmesh.parallel.pipeline.gradients import pipelines_among, refuse_early_steps
from shardmesh.parallel.pipeline.schedules import Action, PipelineSchedule
from shardmesh.parallel.pipeline.transport.edges import leads_anywhere

_NAMES = {"F": "forward", "B": "backward", "W": "weights' gradients"}


class Loss(NamedTuple):
    """One micro-batch's, on the last stage. There `root` is what to differentiate, inside `guard`."""

    staged: Staged
    root: Tensor | None = None
    guard: Callable[[], AbstractContextManager[Any]] = nullcontext


@dataclass
class _Flight:
    """A micro-batch between its first action and its last."""

    trip: Trip
    coroutine: Coroutine | None = None
    roots: dict[int | None, list[Tensor]] = field(default_factory=dict)  # Where each stage's backward pass starts.
    guard: Callable[[], AbstractContextManager[Any]] = nullcontext
    goes_back: bool = False  # Whether a gradient must pass from a stage to a later one.
    weights: dict[int, list[Any]] = field(default_factory=dict)


def schedule_of(pipeline: Pipeline, microbatches: int) -> PipelineSchedule:
    """Compiled code computes its weights' gradients with the others, so it has none to put off."""
    kind = "interleaved" if pipeline.kind == "zero_bubble" and pipeline.options.compile else pipeline.kind
    return PipelineSchedule(kind, pipeline.line.group.size, microbatches, pipeline.stages.count)


class Executor:
    """`loss_of(at)` runs micro-batch `at`, and `notice` sees the nodes of each backward pass before it starts."""

    def __init__(
        self,
        pipeline: Pipeline,
        count: int,
        loss_of: Callable[[int], Loss],
        notice: Callable[[list[Any]], None],
        scope: AccumulationScope,
    ) -> None:
        self.pipeline, self.line, self.loss_of, self.notice, self.scope = (
            pipeline,
            pipeline.line,
            loss_of,
            notice,
            scope,
        )
        self.schedule, self.last = schedule_of(pipeline, count), pipeline.stages.count - 1
        self.parts = pipeline.stages.count // self.line.group.size
        self.takes_turns = self.parts > 1 and count > 1
        self.attributes = Attributes(list(pipeline.program.model.modules()) if self.takes_turns else [])
        self.flights: dict[int, _Flight] = {}

    def run(self) -> None:
        line, actions = self.line, self.schedule.actions(self.line.group.rank)
        if line.trip is not None:
            raise PlanError("forward_backward was called inside a forward of a pipeline")
        refuse_early_steps(self.pipeline)
        finished, model = self._finished_by(actions), self.pipeline.program.model
        self.pipeline.waited_for = None
        try:
            with line.mail.round(), line.buffers.taking_turns(model) if self.takes_turns else nullcontext():
                for action in actions:
                    self.scope.release(finished.get(action, ()))
                    with self._named(action):
                        {"F": self._forward, "B": self._backward, "W": self._weights}[action.kind](action)
                        line.mail.read()
                    self.scope.retire(finished.get(action, ()))
                with line.on_trip(Trip(line.mail.new_name())):
                    self.pipeline.share_new_buffers()
        finally:
            for flight in self.flights.values():
                if flight.coroutine is not None:
                    with line.on_trip(flight.trip):
                        flight.coroutine.close()
                flight.trip.is_over = True
            self.flights.clear()
        line.buffers.share()

    def _finished_by(self, actions: list[Action]) -> dict[Action, list[Unit]]:
        """The units whose gradients each action completes."""
        latest = {action.stage: at for at, action in enumerate(actions)}
        finished: dict[Action, list[Unit]] = {}
        for unit in self.scope.units:
            stages = {stage for slot in unit.slots.values() for stage in slot.sharding.owners.stages}  # type: ignore[union-attr]
            at = max((latest[stage] for stage in stages if stage in latest), default=len(actions) - 1)
            at = len(actions) - 1 if unit.module is self.pipeline.program.model else at  # Every pass enters it.
            finished.setdefault(actions[at], []).append(unit)
        return finished

    @contextmanager
    def _named(self, action: Action) -> Iterator[None]:
        where = f"stage {action.stage} of the pipeline, in the {_NAMES[action.kind]} of micro-batch {action.microbatch}"
        try:
            with doing(self.line.group, where):
                yield
        except Exception as error:
            name_stage(error, where)
            raise

    def _forward(self, action: Action) -> None:
        at, is_last = action.microbatch, action.stage // self.line.group.size == self.parts - 1
        if at not in self.flights:
            self.flights[at] = self._start(at)
        flight = self.flights[at]
        for fitter in self.pipeline.options.fitters or ():
            fitter.share(self.schedule.in_flight(self.line.group.rank))
        flight.trip.part = action.stage // self.line.group.size
        with self.line.on_trip(flight.trip):
            self._run_model(at) if flight.coroutine is None else flight.coroutine.resume()
        if not is_last:
            if flight.trip.overwrites and self.takes_turns:
                raise PlanError(f"the model has {flight.trip.overwrites}. {TAKING_TURNS}")
            return
        flight.trip.is_over, flight.coroutine = True, None
        self.pipeline.waited_for = self.pipeline.waited_for or flight.trip.waited_for
        if why := "a gradient that goes from a stage to a later one" if flight.goes_back else flight.trip.overwrites:
            self.pipeline.waited_for = why  # All ranks are in this action together, so the whole pass can run now.
            self._differentiate([root for stage in list(flight.roots) for root in flight.roots.pop(stage)], flight)

    def _start(self, at: int) -> _Flight:
        flight = _Flight(Trip(self.line.mail.new_name(), lambda stage: self._reach(at, stage)))
        if self.parts > 1:
            flight.coroutine = Coroutine(
                lambda: self._run_model(at), f"micro-batch {at}", self.attributes, self.line.mail.device
            )
        return flight

    def _reach(self, at: int, stage: int) -> None:
        """All ranks pause at the same places: before the first module of each rank's next stage."""
        coroutine, part = self.flights[at].coroutine, min(stage // self.line.group.size, self.parts - 1)
        while coroutine is not None and coroutine.part < part and torch.is_grad_enabled():
            coroutine.pause()

    def _run_model(self, at: int) -> None:
        flight = self.flights[at]
        with StagingWeights(self.line):
            loss = self.loss_of(at)
        nodes = nodes_behind([loss.staged.blank.grad_fn])
        if any(pipeline is not self.pipeline for pipeline in pipelines_among(nodes)):
            raise PlanError(
                "the loss has gradients for a second pipelined model; call that under torch.no_grad(), or give "
                "parallelize one module that holds both"
            )
        for edge in (node.edge for node in nodes if hasattr(node, "edge")):
            if not edge.key.startswith(f"{flight.trip.name}."):
                raise PlanError("a micro-batch's loss depends on a tensor of an earlier forward; detach what is kept")
            flight.goes_back |= not edge.is_forward
            for stage, token in edge.tokens.items():
                flight.roots.setdefault(stage, []).append(token)
        if loss.root is not None and loss.root.requires_grad:
            flight.roots.setdefault(self.last, []).append(loss.root)
        flight.guard = loss.guard

    def _backward(self, action: Action) -> None:
        flight = self.flights[action.microbatch]
        with backlog.putting_off(self.schedule.kind == "zero_bubble") as flight.weights[action.stage]:
            self._differentiate(list(filter(leads_anywhere, flight.roots.pop(action.stage, []))), flight)

    def _differentiate(self, roots: list[Tensor], flight: _Flight) -> None:
        if roots:
            self.notice(nodes_behind(root.grad_fn for root in roots))
            guard, flight.guard = flight.guard, nullcontext
            with guard(), torch.autocast(roots[0].device.type, enabled=False):
                torch.autograd.backward(roots, [torch.ones_like(root) for root in roots])

    def _weights(self, action: Action) -> None:
        with self.scope.without_gathering():
            finish_weights(self.flights[action.microbatch].weights.pop(action.stage))
