"""When units are gathered, freed and reduced.

A `Call` is one run of a unit's forward. Its backward opens at the first of its nodes to run, which `calls` finds.
Nothing marks the end of that backward, and nothing needs to: the engine runs nodes from the newest to the oldest, so
when a call opens, all calls that started after it ended are done. That holds whatever a module's inputs are, and
whether or not they need gradients.

Every decision here depends only on which modules were called and on the shape of the graph between them, so all
ranks decide alike. If their programs differ, the watchdog says so.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from shardmesh.dtensor import DTensor, dynamo
from shardmesh.dtensor.dispatch.data_parallel import forget_gathered
from shardmesh.parallel import engine
from shardmesh.parallel.fsdp.arguments import Casts, Shared, cast, map_tensors, may_cast
from shardmesh.parallel.fsdp.autograd_inputs import run_for_inputs
from shardmesh.parallel.fsdp.calls import Call, Reachable, Timelines
from shardmesh.parallel.fsdp.communication import streams
from shardmesh.parallel.fsdp.communication.accumulation import deliver
from shardmesh.parallel.fsdp.communication.reduce import Reduction
from shardmesh.parallel.fsdp.communication.turns import Turns
from shardmesh.parallel.fsdp.passes import Backward, Order
from shardmesh.parallel.fsdp.policies import CPUOffloadPolicy
from shardmesh.parallel.fsdp.slots import holder_of
from shardmesh.parallel.fsdp.unit import Unit, adopters_of, average_additions, living_units, owners_of, sort_leaves
from shardmesh.parallel.modes import OuterMode
from shardmesh.parallel.staged_tensors import is_staged
from shardmesh.parallel.torch_private import after_backward, compiles_backward, without_function_modes

_NOTHING = contextlib.nullcontext()
_ALL_REDUCES_IN_FLIGHT = 3


class Schedule:
    """The state of the one training loop of this process."""

    def __init__(self) -> None:
        self.running: list[Call] = []
        self.timelines = Timelines()
        # Those of the last forward that made a graph.
        self.timeline, self.thread = self.timelines.own, threading.get_ident()
        self.forwards = 0
        self.forward_order: Order | None = None
        self.backwards: list[Backward] = []
        self.in_flight: collections.deque[list[Reduction]] = collections.deque()
        self.turns = Turns()
        # Gathered on a guess, and freed as soon as the guess proves wrong.
        self.spare: list[Unit] = []
        # Those that an optimizer's step concerns: they are kept gathered, or hold gradients back.
        self.waiting_for_step: weakref.WeakValueDictionary[int, Unit] = weakref.WeakValueDictionary()
        self.hears_optimizers = False
        self.is_busy = False  # Its own ops on parameters are none of the model's.

    @property
    def is_between_passes(self) -> bool:
        return not (self.running or self.backwards)

    def watch_backward(self) -> None:
        engine.run_backward_through(self._run_backward)

    def expect_exchange(self) -> None:
        """The running call's backward will wait for a collective of its own, which ours must not queue ahead of.

        It calls `turns.catch_up` once that has started.
        """
        if self.running:
            self.running[-1].has_exchange = True

    @dynamo.never_compile
    def enter(self, unit: Unit, more_follow: bool, args: Any, kwargs: Any) -> tuple[Call, Casts | None, Any, Any]:
        """Before a unit's forward. `more_follow` says that another module of the unit should be called next."""
        call = Call(unit, self.running[-1] if self.running else None, more_follow)
        precision, casts = unit.settings.precision, None
        if precision.param_dtype and precision.cast_forward_inputs and may_cast(precision.param_dtype, args, kwargs):
            casts = Casts(precision.param_dtype, (args, kwargs))
            args, kwargs = casts.arguments
        with without_function_modes(OuterMode):
            self._start(call)
        return call, casts, args, kwargs

    def _start(self, call: Call) -> None:
        if call.is_elsewhere:
            call.unit.users += 1
            self.running.append(call)
            return
        unit, self.is_busy = call.unit, True
        try:
            self.turns.catch_up()
            if not (self.backwards or self.running):
                self._begin_forward(unit)
            order = self._backward_order(unit) if self.backwards else self.forward_order
            if not self.backwards:
                self._refresh(unit)
            call.root.family[unit] = None
            if not unit.is_planned:
                unit.refresh()
            call.more_follow |= self._acquire(call, order)  # type: ignore[arg-type]
        finally:
            self.is_busy = False
        call.plan, call.first_node, call.end = unit.plan, self.timelines.own.switch_to(call), -1
        self.running.append(call)

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Inside, the running forward counts as ended, so that others and backward passes can run."""
        calls = list(self.running)
        for call in reversed(calls):
            self.leave(call, None, (), None)
        try:
            yield
        finally:
            for call in calls:
                self._start(call)

    def _begin_forward(self, root: Unit) -> None:
        forget_gathered()
        self.forwards += 1
        self.forward_order = Order(root, "forward")

    def _refresh(self, unit: Unit, is_exact: bool = False) -> None:
        """Gathered parameters are not trusted from one forward pass to the next, unless the user pinned them."""
        if unit.gathered_in != self.forwards and not unit.users:
            if unit.is_pinned:
                unit.hide()
                unit.release_if_stale()
            else:
                unit.release()
            unit.refresh(is_exact or (unit.is_pinned and unit.is_exact))
            unit.gathered_in = self.forwards

    def _acquire(self, call: Call, order: Order, gather: bool = True) -> bool:
        """Make its unit ready for use and start on the next. Returns whether the unit is expected again at once."""
        unit = call.unit
        guess, again = order.note(unit)
        chosen = unit.prefetches.get(order.phase)
        for spare in self.spare:
            if spare is not unit and spare is not guess and not spare.is_pinned:
                _free(spare)
        upcoming = chosen if chosen is not None else [guess] if guess else []
        if order.phase == "forward":
            for each in upcoming:
                self._refresh(each)
        self.spare = [each for each in upcoming if chosen is None and not each.is_gathered]
        if gather:
            unit.gather()
            unit.wait()
        unit.show()
        unit.users += 1
        self._pin_if_it_stays(unit)
        for each in upcoming:
            call.root.family[each] = None
            self.turns.start(self._prefetch, each, order.phase)
        return again

    def _prefetch(self, unit: Unit, phase: str) -> None:
        if phase == "forward" or unit.settings.unshard_in_backward:
            unit.gather()
        self._pin_if_it_stays(unit)

    def _pin_if_it_stays(self, unit: Unit) -> None:
        if unit.settings.stays_gathered and unit.is_gathered and not unit.is_pinned:
            self.pin(unit)

    @dynamo.never_compile
    def leave(self, call: Call, casts: Casts | None, given: Any, output: Any, failed: bool = False) -> Any:
        """After a unit's forward on the arguments `given`. Returns the output to pass on."""
        unit, self.is_busy = call.unit, True
        try:
            if failed:
                return None
            with without_function_modes(OuterMode):
                unit.write_back()
            if casts is not None:
                casts.write_back()
            return _result(call, output, Shared(given, casts))
        finally:
            self.running.pop()
            unit.users -= 1
            if not call.is_elsewhere:
                with without_function_modes(OuterMode):
                    self._end(call)
            self.is_busy = False

    def _end(self, call: Call) -> None:
        call.note_end()
        if self.timelines.own.switch_to(call.parent) != call.first_node:
            self.timeline, self.thread = self.timelines.own, threading.get_ident()
            call.unit.calls.append(call)
        if self.backwards:
            # A recomputation: this unit's backward is running, or probably comes next.
            self._set_aside(call.unit)
        else:
            self._after_forward(call)
            if not self.running:
                self._end_forward(call.unit)

    def _set_aside(self, unit: Unit) -> None:
        if not unit.users:
            unit.hide()
            self.spare.append(unit)

    def _after_forward(self, call: Call) -> None:
        unit, reshard = call.unit, call.unit.settings.reshard_after_forward
        if unit.users:
            return
        if reshard is False or (reshard is None and not self.running):
            unit.is_pinned &= reshard is False
            unit.is_kept = True
            unit.hide()
            unit.note_writes()
        elif call.more_follow and self.running:
            self._set_aside(unit)
        else:
            _free(unit, keep_among=reshard if call.has_graph and not isinstance(reshard, bool) else None)

    def _end_forward(self, root: Unit) -> None:
        self.spare, self.forward_order = [], None
        for unit in root.family:
            if unit.is_gathered and not (unit.is_kept or unit.is_pinned):
                _free(unit)
        offloads = any(isinstance(unit.settings.offload, CPUOffloadPolicy) for unit in root.family)
        if offloads and root.mesh.device_type == "cuda":
            # The host may write to the shards as soon as we return.
            streams.side_stream("gather", root.mesh.device).synchronize()

    def _backward_order(self, root: Unit) -> Order:
        outermost = self.backwards[0]
        outermost.roots[root] = None
        outermost.order = outermost.order or Order(root, "backward")
        return outermost.order

    def _run_backward(self, request: engine.Request, run: engine.Run) -> Any:
        if not living_units:
            return run(request)
        backward, hooks = Backward(request), []
        reach = self.timeline.reach(request.tensors)
        if self.thread != threading.get_ident() and not _has_weights(reach):
            return run(request)  # Another thread's own affair; its nodes' numbers mean nothing here.
        self.backwards.append(backward)
        try:
            self._prepare(backward, reach)
            opens = _open_untraced if compiles_backward() else self._open
            hooks = [node.register_prehook(functools.partial(opens, backward, call)) for node, call in reach.entries]
            result = run_for_inputs(request, run, self.backwards[0].units) if request.inputs else run(request)
            if not backward.is_finished:
                self._finish(backward)
        except BaseException:
            self._abandon(backward)
            raise
        finally:
            for hook in hooks:
                hook.remove()
        self.backwards.pop()
        return result

    def _prepare(self, backward: Backward, reach: Reachable) -> None:
        for _, entered in reach.entries:
            for call in entered.lineage():
                # A graph that holds old gathered parameters would send its gradients nowhere.
                if call.plan != call.unit.plan:
                    name = call.unit.name
                    raise RuntimeError(f"the parameters of {name} were replaced between this forward and its backward")
                backward.awaited.setdefault(call.unit, set()).add(call)
        # Sorted, since the ranks' graphs may differ inside a module.
        calls = sorted((call for calls in backward.awaited.values() for call in calls), key=lambda call: call.start)
        self._prepare_units(backward, (call.unit for call in calls))
        owners, others = sort_leaves(reach.leaves)
        self._prepare_units(backward, owners)
        if adopters := adopters_of(others):
            for unit in adopters:
                unit.additions.refresh()
            self._prepare_units(backward, adopters)
        for leaf in others if backward.accumulates else ():
            if type(leaf) is DTensor and leaf._data_parallel is not None and holder_of(leaf):
                self._collect(backward, leaf)  # The loss uses the shard itself.

    def _collect(self, backward: Backward, parameter: Tensor) -> None:
        """Its units look at its `grad` first, or they would take it for cleared."""
        if slot := holder_of(parameter):
            self._prepare_units(backward, (unit for tied in slot.sharding.slots for unit in tied.units))
        self.backwards[0].collector.collect(parameter)

    def _prepare_units(self, backward: Backward, units: Iterable[Unit]) -> None:
        outermost = self.backwards[0]
        for unit in units:
            if unit not in outermost.units:
                outermost.units[unit] = None
                unit.hide()
                unit.release_if_stale()
                unit.prepare_backward()
                for parameter in unit.collected() if backward.accumulates else ():
                    self._collect(backward, parameter)

    @dynamo.never_compile
    def _open(self, backward: Backward, entered: Call, _: object) -> None:
        """Before a node by which the pass enters a call."""
        if not backward.has_opened:
            backward.has_opened = True
            after_backward(functools.partial(self._finish, backward))  # Others' callbacks then see the gradients.
        for call in entered.lineage() if entered in backward.awaited[entered.unit] else ():
            unit = call.unit
            if call in backward.awaited[unit]:
                backward.awaited[unit].remove(call)
                self.turns.catch_up()
                # A gather of its own cannot wait, and would overtake the reduction.
                with self.turns.putting_off(call.has_exchange and not call.may_call_again and unit.is_gathered):
                    while backward.running and backward.running[-1].start > call.end:
                        self._close(backward, upcoming=unit)
                    self._acquire(call, self._backward_order(call.root), unit.settings.unshard_in_backward)
                backward.running.append(call)
                unit.owes_reduction |= backward.accumulates and unit.is_trained

    def _close(self, backward: Backward, upcoming: Unit | None) -> None:
        """After the backward of the innermost running call. `upcoming` is None at the end of the engine's run."""
        unit = backward.running.pop().unit
        unit.users -= 1
        if unit.users:
            return
        # Autograd hands over a parameter's gradient only after its last use.
        runs_again = upcoming is not None and (unit is upcoming or bool(backward.awaited[unit]))
        if unit is upcoming or (runs_again and unit.settings.reshard_after_forward is False):
            unit.hide()
        else:
            self._after_backward(unit, backward)
        if backward.accumulates and not runs_again:
            self.turns.start(self._reduce, unit)

    def _after_backward(self, unit: Unit, backward: Backward) -> None:
        unit.is_held |= backward.makes_graph
        if unit.settings.reshard_after_backward:
            _free(unit)
        else:
            unit.hide()
            self.pin(unit)

    def _reduce(self, unit: Unit) -> None:
        if not unit.is_trained:
            return
        syncs = unit.syncs()
        with torch.no_grad() if torch.is_grad_enabled() else _NOTHING:
            if syncs or unit.settings.reduce_scatter:
                self._make_room(leave=unit.settings.reductions_in_flight - 1)
                self.in_flight.append(unit.reduce(fully=syncs))
            else:
                unit.owes_reduction = True
                unit.accumulate()

    def _make_room(self, leave: int) -> None:
        """Wait until only `leave` units' whole gradients are held. All-reduces of shards may take a while longer."""
        has_all_reduces = any(each.summed is not None for reductions in self.in_flight for each in reductions)
        self._deliver(leave + has_all_reduces * _ALL_REDUCES_IN_FLIGHT)
        for reductions in list(self.in_flight)[: max(len(self.in_flight) - leave, 0)]:
            for reduction in reductions:
                reduction.release()

    def _deliver(self, leave: int) -> None:
        while len(self.in_flight) > leave:
            for reduction in self.in_flight.popleft():
                reduction.deliver()

    @torch.no_grad()
    def _finish(self, backward: Backward) -> None:
        backward.is_finished = True
        self.turns.catch_up()
        while backward.running:
            self._close(backward, upcoming=None)
        if backward is not self.backwards[0]:
            return
        family = backward.family()
        for unit in family:
            unit.is_held &= backward.makes_graph
            if unit.is_gathered:
                self._after_backward(unit, backward)
            if backward.accumulates and unit not in backward.units:
                unit.close_old_gradients()
            if backward.accumulates and (unit.has_gradients() or unit.is_overdue()):
                self._reduce(unit)
        self._deliver(leave=0)
        self.spare = []
        if backward.accumulates:
            average_additions(backward.units)
        deliver(backward.collector.release())
        for unit in family:
            unit.mark_gradients()
            if unit.holds_back():
                self._await_step(unit)
        forget_gathered()

    def _abandon(self, backward: Backward) -> None:
        """After a pass that raised. An outer pass gets the same error, and cleans up for both."""
        if backward is self.backwards[0]:
            self.reset()
        else:
            self.backwards.remove(backward)

    def reset(self, *units: Unit) -> None:
        """Forget a backward that failed, and the gradients that it and `units` had not delivered."""
        self.turns.forget()
        while self.in_flight:
            for reduction in self.in_flight.popleft():
                reduction.wait()
        touched = [unit for backward in self.backwards for unit in backward.family()]
        for backward in self.backwards:
            backward.collector.release()
        self.backwards, self.spare = [], []
        for unit in (*touched, *units):
            unit.users = sum(call.unit is unit for call in self.running)
            unit.release()
            unit.discard_gradients()

    def pin(self, unit: Unit) -> None:
        """Keep `unit` gathered across forward passes, until it is released or its shards change."""
        unit.is_pinned = True
        unit.note_writes()
        self._await_step(unit)

    def _await_step(self, unit: Unit) -> None:
        self.waiting_for_step[id(unit)] = unit
        if not self.hears_optimizers:
            self.hears_optimizers = True
            register_optimizer_step_pre_hook(self._before_optimizer_step)
            register_optimizer_step_post_hook(self._after_optimizer_step)

    def _stepped_by(self, optimizer: torch.optim.Optimizer) -> list[Unit]:
        stepped = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        return [unit for unit in self.waiting_for_step.values() if any(id(e.sharded) in stepped for e in unit.entries)]

    @dynamo.disable
    def _before_optimizer_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if copies := owners_of(parameter for group in optimizer.param_groups for parameter in group["params"]):
            raise RuntimeError(
                f"this optimizer holds the gathered copies of {copies[0].name}'s parameters, which get no gradients: "
                "call reshard() before making it"
            )
        # A closure's backward pass reduces it all at once. If it does not, reading a gradient does.
        has_closure = any(map(callable, (*args[1:], *kwargs.values())))
        for unit in self._stepped_by(optimizer) if self.waiting_for_step and not self.backwards else ():
            unit.hide()
            if not has_closure:
                unit.settle()

    @dynamo.disable
    def _after_optimizer_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for unit in self._stepped_by(optimizer) if self.waiting_for_step else ():
            if unit.is_pinned:
                unit.release()
            if not (unit.is_pinned or unit.holds_back()):
                del self.waiting_for_step[id(unit)]

    def unshard(self, unit: Unit) -> None:
        """Start gathering `unit` at the user's request."""
        if not unit.users and not self.backwards:
            if not self.running:
                unit.gathered_in = -1
            self._refresh(unit, is_exact=not self.running)
        unit.gather()
        self.pin(unit)


def _result(call: Call, output: Any, shared: Shared) -> Any:
    """The output of a call, cast, and changed only where a backward pass or the freeing of the unit requires it."""
    unit, dtype, tracks = call.unit, call.unit.settings.precision.output_dtype, torch.is_grad_enabled()

    def passed_on(tensor: Tensor) -> Tensor:
        if dtype is not None:
            tensor = cast(dtype, tensor)
        if is_staged(tensor):  # All stages must do the same to it. The pipeline sees to its value.
            call.has_graph |= tracks and tensor.requires_grad
            return tensor
        if unit.holds(tensor):
            tensor = tensor.clone()
        if tracks and tensor.requires_grad:
            if not call.made(tensor):
                # Other ranks may have computed theirs, and all must open the call.
                is_dense = tensor.layout is torch.strided and not tensor.is_nested
                tensor = tensor.view_as(tensor) if is_dense else tensor.clone()
            call.live_with(tensor)
        return tensor

    output = map_tensors(passed_on, output, shared=shared)
    if tracks and not call.has_graph:
        return map_tensors(passed_on, output, shared=shared, enter_objects=True)
    return output


def _has_weights(reach: Reachable) -> bool:
    return bool(owners_of(reach.leaves)) or any(map(holder_of, reach.leaves))


def _free(unit: Unit, keep_among: int | None = None) -> None:
    if unit.is_held:
        unit.hide()
    else:
        unit.release(keep_among)


schedule = Schedule()
_open_untraced = dynamo.disable(schedule._open)
