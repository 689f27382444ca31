"""When units are gathered, freed and reduced.

A `Call` is one run of a unit's forward. Each of its outputs passes through an autograd node, and the first of those
to run opens the call's backward. Nothing marks the end of that backward, and nothing needs to: the engine runs nodes
from the newest to the oldest, so when a call opens, all calls that started after it ended are done. That holds
whatever a module's inputs are, and whether or not they need gradients.

Every decision here depends only on which modules were called and on the shape of the graph between them, so all
ranks decide alike. If their programs differ, the watchdog says so.
"""

from __future__ import annotations

import collections
import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from shardmesh.parallel import torch_private as private
from shardmesh.parallel.fsdp import streams
from shardmesh.parallel.fsdp.nested import map_tensors
from shardmesh.parallel.fsdp.policies import CPUOffloadPolicy
from shardmesh.parallel.fsdp.reduce import Reduction
from shardmesh.parallel.fsdp.unit import Shown, Unit

_clock = itertools.count()


class Call:
    """One run of a unit's forward. The graph holds it, and it holds nothing of the graph."""

    def __init__(self, unit: Unit, root: Unit, more_follow: bool) -> None:
        self.unit, self.root, self.more_follow = unit, root, more_follow
        self.start = self.end = next(_clock)
        self.nodes: list[weakref.ref[Any]] = []
        self.is_outdated = False

    def will_run(self) -> bool:
        return any((node := ref()) is not None and private.will_run(node) for ref in self.nodes)


class _OpenBackward(torch.autograd.Function):
    """The identity. It detaches because a view made here could not be changed in place."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, call: Call) -> Tensor:
        ctx.call = call
        ctx.set_materialize_grads(False)
        call.nodes.append(weakref.ref(ctx))
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        schedule.open(ctx.call)
        return gradient, None


class Order:
    """The units that a pass needs, in order, and from the same root's last pass a guess at the next one."""

    def __init__(self, root: Unit, phase: str) -> None:
        self.phase, self.expected = phase, root.orders.get(phase, [])
        self.seen: list[Unit] = []
        root.orders[phase] = self.seen

    def note(self, unit: Unit) -> tuple[Unit | None, bool]:
        """Record `unit`. Returns the next other unit, if this pass is going as the last did, and if `unit` is first."""
        at = len(self.seen)
        self.seen.append(unit)
        if at >= len(self.expected) or self.expected[at] is not unit:
            return None, False
        for index in range(at + 1, len(self.expected)):
            if self.expected[index] is not unit:
                return self.expected[index], index > at + 1
        return None, len(self.expected) > at + 1


class Backward:
    """One run of the autograd engine. Reentrant checkpointing nests runs; the outermost finishes the job."""

    def __init__(self, order: Order, finish: Callable[[Backward], None]) -> None:
        self.id, self.order = private.backward_pass(), order
        self.roots: dict[Unit, None] = {}
        self.opened: set[Call] = set()
        self.running: list[Call] = []
        self.makes_graph = False
        callback = functools.partial(finish, self)
        self.callback = weakref.ref(callback)
        private.after_backward(callback)


class Schedule:
    """The state of the one training loop of this process."""

    def __init__(self) -> None:
        self.running: list[Call] = []
        self.forwards = 0
        self.forward_order: Order | None = None
        self.backwards: list[Backward] = []
        self.in_flight: collections.deque[list[Reduction]] = collections.deque()
        # Gathered on a guess, and freed as soon as the guess proves wrong.
        self.spare: list[Unit] = []
        self.pinned: weakref.WeakSet[Unit] = weakref.WeakSet()
        self.hears_optimizers = False
        self.is_finishing = False

    @torch.compiler.disable
    def enter(self, unit: Unit, more_follow: bool, args: Any, kwargs: Any) -> tuple[Call, Any, Any]:
        """Before a unit's forward. `more_follow` says that another module of the unit should be called next."""
        if private.backward_pass() != -1:
            order = self._backward(unit).order
        else:
            if not self.running:
                self._begin_forward(unit)
            assert self.forward_order is not None
            order = self.forward_order
            self._refresh(unit)
        call = Call(unit, self.running[0].root if self.running else unit, more_follow)
        call.root.family[unit] = None
        precision = unit.settings.precision
        if precision.param_dtype is not None and precision.cast_forward_inputs:
            args, kwargs = map_tensors(functools.partial(_cast, precision.param_dtype), (args, kwargs))
        if not unit.is_planned:
            unit.refresh()
        call.more_follow |= self._acquire(unit, order, call.root)
        self.running.append(call)
        return call, args, kwargs

    def _begin_forward(self, root: Unit) -> None:
        self.recover()
        self.forwards += 1
        self.forward_order = Order(root, "forward")

    def _refresh(self, unit: Unit) -> None:
        """Gathered parameters are not trusted from one forward pass to the next: `.data` edits leave no trace."""
        if unit.gathered_in != self.forwards and not unit.users:
            if unit.shown is Shown.AS_ATTRIBUTES:
                unit.write_back()
            if not unit.is_pinned:
                unit.release()
            unit.refresh()
            unit.gathered_in = self.forwards

    def _acquire(self, unit: Unit, order: Order, root: Unit, gather: bool = True) -> bool:
        """Make `unit` ready for use and start on the next. Returns whether `unit` is expected again at once."""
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
        unit.show(Shown.REGISTERED)
        unit.users += 1
        for each in upcoming:
            root.family[each] = None
            if order.phase == "forward" or each.settings.unshard_in_backward:
                each.gather()
        return again

    @torch.compiler.disable
    def leave(self, call: Call, output: Any, failed: bool = False) -> Any:
        """After a unit's forward. Returns the output to pass on."""
        unit = call.unit
        try:
            if failed:
                return None
            unit.write_back()
            return self._tie(call, output)
        finally:
            self.running.pop()
            call.end = next(_clock)
            unit.users -= 1
            if private.backward_pass() != -1:
                # A recomputation: this unit's backward is running, or probably comes next.
                self._set_aside(unit)
            else:
                self._after_forward(call)
                if not self.running:
                    self._end_forward(unit)

    def _tie(self, call: Call, output: Any) -> Any:
        unit, dtype, tracks = call.unit, call.unit.settings.precision.output_dtype, torch.is_grad_enabled()

        def tie(tensor: Tensor) -> Tensor:
            if dtype is not None:
                tensor = _cast(dtype, tensor)
            if unit.holds(tensor):
                tensor = tensor.clone()
            return _OpenBackward.apply(tensor, call) if tracks and tensor.requires_grad else tensor

        output = map_tensors(tie, output)
        if tracks and not call.nodes:
            output = map_tensors(tie, output, enter_objects=True)
        if call.nodes:
            unit.calls.add(call)
        elif tracks and not unit.is_watched:
            # Its parameters may still get gradients, through a tensor that left by another way than its output.
            unit.is_watched = True
            for entry in unit.trainable:
                entry.gathered.register_hook(functools.partial(self._notice, weakref.ref(unit)))
        return output

    def _notice(self, unit: weakref.ref[Unit], gradient: Tensor) -> None:
        if (alive := unit()) is not None:
            self._backward(alive)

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
            unit.show(Shown.AS_ATTRIBUTES)
        elif call.more_follow and self.running:
            self._set_aside(unit)
        else:
            _free(unit, keep_among=reshard if call.nodes and not isinstance(reshard, bool) else None)

    def _end_forward(self, root: Unit) -> None:
        self.spare, self.forward_order = [], None
        for unit in root.family:
            if unit.is_gathered and unit.shown is Shown.NOWHERE and not unit.is_pinned:
                _free(unit)
        offloads = any(isinstance(unit.settings.offload, CPUOffloadPolicy) for unit in root.family)
        if offloads and root.mesh.device_type == "cuda":
            # The host may write to the shards as soon as we return.
            streams.lane("gather", root.mesh.device).finish()

    def _backward(self, root: Unit) -> Backward:
        """The run of the engine that this thread is in."""
        if self.backwards and self.backwards[0].callback() is None:
            self.reset()
        if not self.backwards or self.backwards[-1].id != private.backward_pass():
            order = self.backwards[0].order if self.backwards else Order(root, "backward")
            self.backwards.append(Backward(order, self._finish_backward))
        self.backwards[0].roots[root] = None
        return self.backwards[-1]

    @torch.compiler.disable
    def open(self, call: Call) -> None:
        """Before the backward of a call."""
        backward, unit = self._backward(call.root), call.unit
        if call in backward.opened:
            return
        if call.is_outdated:
            raise RuntimeError(f"the parameters of {unit.name} were replaced between this forward and its backward")
        backward.opened.add(call)
        backward.makes_graph = torch.is_grad_enabled()
        unit.calls.discard(call)
        while backward.running and backward.running[-1].start > call.end:
            self._close(backward, upcoming=unit)
        self._acquire(unit, backward.order, call.root, unit.settings.unshard_in_backward)
        backward.running.append(call)
        unit.owes_reduction |= bool(unit.trainable)

    def _close(self, backward: Backward, upcoming: Unit | None) -> None:
        """After the backward of the innermost running call. `upcoming` is None at the end of the engine's run."""
        unit = backward.running.pop().unit
        unit.users -= 1
        if unit.users:
            return
        # Autograd hands over a parameter's gradient only after its last use.
        runs_again = upcoming is not None and (unit is upcoming or any(other.will_run() for other in unit.calls))
        if unit is upcoming or (runs_again and unit.settings.reshard_after_forward is False):
            unit.hide()
        else:
            self._after_backward(unit, backward)
        if not runs_again:
            self._reduce(unit)

    def _after_backward(self, unit: Unit, backward: Backward) -> None:
        unit.is_held |= backward.makes_graph
        if unit.settings.reshard_after_backward:
            _free(unit)
        else:
            unit.hide()
            self.pin(unit)

    def _reduce(self, unit: Unit) -> None:
        if not unit.trainable:
            return
        with torch.no_grad():
            if not unit.settings.reduce_scatter:
                unit.owes_reduction = True
                unit.accumulate()
                return
            self._deliver(leave=unit.settings.reductions_in_flight - 1)
            self.in_flight.append(unit.reduce())

    def _deliver(self, leave: int) -> None:
        while len(self.in_flight) > leave:
            for reduction in self.in_flight.popleft():
                reduction.deliver()

    @torch.compiler.disable
    def _finish_backward(self, backward: Backward) -> None:
        self.is_finishing = True
        try:
            self._finish(backward)
        finally:
            self.is_finishing = False

    def _finish(self, backward: Backward) -> None:
        while backward.running:
            self._close(backward, upcoming=None)
        if backward is self.backwards[0]:
            for unit in {unit: None for root in backward.roots for unit in root.family}:
                unit.is_held &= backward.makes_graph
                if unit.is_gathered:
                    self._after_backward(unit, backward)
                if unit.has_gradients() or unit.is_overdue():
                    self._reduce(unit)
            with torch.no_grad():
                self._deliver(leave=0)
            self.spare = []
        self.backwards.remove(backward)

    def recover(self) -> None:
        """Clean up after a backward that raised, which ran none of our code on its way out."""
        if self.backwards and not self.is_finishing and private.backward_pass() == -1:
            self.reset()

    def reset(self, *units: Unit) -> None:
        """Forget a backward that failed, and the gradients that it and `units` had not delivered."""
        while self.in_flight:
            for reduction in self.in_flight.popleft():
                reduction.wait()
        touched = [unit for backward in self.backwards for root in backward.roots for unit in root.family]
        self.backwards, self.spare = [], []
        for unit in (*touched, *units):
            unit.users = sum(call.unit is unit for call in self.running)
            unit.release()
            unit.discard_gradients()

    def pin(self, unit: Unit) -> None:
        """Keep `unit` gathered across forward passes, until it is released or an optimizer changes its shards."""
        unit.is_pinned = True
        self.pinned.add(unit)
        if not self.hears_optimizers:
            self.hears_optimizers = True
            register_optimizer_step_post_hook(self._after_optimizer_step)

    @torch.compiler.disable
    def _after_optimizer_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if pinned := [unit for unit in self.pinned if unit.is_pinned]:
            stepped = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
            for unit in pinned:
                if any(id(entry.sharded) in stepped for entry in unit.entries):
                    unit.release()

    def unshard(self, unit: Unit) -> None:
        """Start gathering `unit` at the user's request."""
        if not unit.users and private.backward_pass() == -1:
            if not self.running:
                unit.gathered_in = -1
            self._refresh(unit)
        unit.gather()
        self.pin(unit)


def _free(unit: Unit, keep_among: int | None = None) -> None:
    if unit.is_held:
        unit.hide()
    else:
        unit.release(keep_among)


def _cast(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    return tensor.to(dtype) if tensor.dtype != dtype and tensor.is_floating_point() else tensor


schedule = Schedule()
