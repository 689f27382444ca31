"""Calls of a pipelined model's modules.

One that leaves no mark runs on its stage alone, as it would without a pipeline, and the others take its results'
shapes from a rehearsal. Otherwise all stages follow its own code, on staged tensors, and its children get the choice.
So whatever it keeps, or gives to a hook, every stage has as a staged tensor.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from shardmesh.dtensor import DTensor
from shardmesh.dtensor.nested import found, mapped
from shardmesh.dtensor.torch_private import around_functions, in_backward
from shardmesh.parallel import torch_private as private
from shardmesh.parallel.analysis.contents import Contents, replaced
from shardmesh.parallel.analysis.taps import TAPS
from shardmesh.parallel.analysis.twin import has_our_forward
from shardmesh.parallel.errors import PlanError
from shardmesh.parallel.fsdp.slots import slots_of
from shardmesh.parallel.fsdp.unit import Unit, slot_behind
from shardmesh.parallel.modes import OuterMode
from shardmesh.parallel.pipeline.forward.added import Aliases
from shardmesh.parallel.pipeline.forward.blanks import computed_from
from shardmesh.parallel.pipeline.forward.buffers import marks_of, require_unwritten
from shardmesh.parallel.pipeline.forward.line import Line, line_of
from shardmesh.parallel.pipeline.forward.ops import ADVICE, require_as_due
from shardmesh.parallel.pipeline.forward.rehearsal import Outcome, Place, Rehearsals
from shardmesh.parallel.pipeline.forward.staged import Staged
from shardmesh.parallel.pipeline.forward.weights import StagingWeights, apply_function, next_stage, with_weights_staged
from shardmesh.parallel.pipeline.stages import Stages
from shardmesh.parallel.recompute.block import BlockOptions
from shardmesh.parallel.recompute.repeat import RepeatableCall
from shardmesh.parallel.rows.forward import RowsForward, adopt_children, has_cache
from shardmesh.parallel.rows.proofs import Arguments
from shardmesh.parallel.rows.scope import Program
from shardmesh.parallel.tensor.safeguards.hooks import has_users_hooks
from shardmesh.parallel.verification.runs import Observer

_numbers = itertools.count()


class Pipeline:
    """One model's.

    Attributes:
        kind: That of its schedule.
        followed: Why all stages followed a block's own code in its last call, if they did.
        waited_for: What held up the last step's schedule, if anything did.
    """

    number: int  # In the order of their making, which is the same on all ranks.
    aliases: Aliases

    def __init__(
        self, program: Program, stages: Stages, kind: str, options: BlockOptions, dtype: torch.dtype | None
    ) -> None:
        self.program, self.stages, self.kind, self.options = program, stages, kind, options
        self.followed: dict[nn.Module, str] = {}
        self.waited_for: str | None = None
        self._rehearsals = Rehearsals(program.model, dtype, program.axes.data.device)
        self._homes: dict[nn.Module, tuple[int, ...]] = {
            program.model.get_submodule(name): (stage,) for name, stage in stages.of_blocks.items()
        }
        self._units: dict[nn.Module, list[Unit]] = {}
        for module in filter(slots_of, program.model.modules()):
            vars(module)["_parallel_pipeline"] = self
        self.__setstate__({})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, number=next(_numbers), aliases=Aliases())
        around_functions(apply_function)

    @property
    def line(self) -> Line:
        return line_of(self.program.axes.pipeline)  # type: ignore[arg-type]

    def adopt_replaced_layers(self) -> None:
        """Our forwards work on real values only, and any code that the stages follow may call such a layer."""
        for module in filter(has_our_forward, self.program.model.modules()):
            if "_parallel_own_forward" not in vars(module):
                RowsForward(module, self.program)

    @contextmanager
    def seeing_values(self, mode: Any) -> Iterator[None]:
        """Enter a function mode around the real work of ops, where it would otherwise get staged tensors."""
        self.line.trip.value_modes.append(mode)
        try:
            yield
        finally:
            self.line.trip.value_modes.remove(mode)

    def call(self, forward: RowsForward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """From outside a schedule, all stages get the results, apart from lazy logits and what is in a cache."""
        line = self.line
        if line.is_on_stage or in_backward():
            return forward.run_here(args, kwargs)
        if line.trip is not None:
            return self._call(line, forward, (args, kwargs))
        with line.travelling():
            result = self._call(line, forward, (args, kwargs))
            self.share_new_buffers()
            staged = {id(x): x for x in found(result, Staged)}
            shared = {key: line.deliver(x, unless_lazy=not self.program.is_generating) for key, x in staged.items()}
            return mapped(lambda x: shared[id(x)], result, Staged)

    def share_new_buffers(self) -> None:
        """Those to which a module's code has assigned a staged tensor."""
        for table in (module._buffers for module in self.program.model.modules()):
            table.update({name: x.full_tensor().detach() for name, x in table.items() if isinstance(x, Staged)})

    def _call(self, line: Line, forward: RowsForward, arguments: Arguments) -> Any:
        module, trip = forward.module, line.trip
        if module is self.program.model:
            trip.stage = 0
        if not (homes := () if forward.is_outer else self._homes_of(module)):
            return self._follow(line, forward, arguments)
        if unit := next((unit for unit in self._units[module] if not unit.users), None):  # As for `block.forward(x)`.
            return unit.module._fsdp_run(lambda *args, **kwargs: self._call(line, forward, (args, kwargs)), *arguments)  # type: ignore[operator]
        with private.without_function_modes(OuterMode):
            contents = Contents(arguments)
            stage = next_stage(homes, max([trip.stage, *(x.stage for x in contents.tensors if type(x) is Staged)]))
            if any(map(slot_behind, contents.tensors)):
                contents = Contents(arguments := with_weights_staged(line, arguments, stage))
            outcome = self._outcome(forward, modules := list(module.modules()), arguments, contents)
            if forward.is_block:
                trip.stage = stage
                self.followed.pop(module, None)
            if isinstance(outcome, Outcome):
                return self._on_its_stage(forward, modules, arguments, contents.tensors, outcome, stage)
        experts = vars(module).get("_parallel_experts")
        if experts is not None and not experts.can_be_followed(module, self.program.local_batches):
            raise PlanError(f"one stage must run the experts of {experts.name} alone, but {outcome}")
        if not forward.is_block:
            return self._follow(line, forward, arguments)
        self.followed[module], floor = outcome, trip.floor
        line.bring(found(arguments, Staged), stage, may_pause=True)
        try:
            trip.floor = stage
            with trip.recomputing(self.options.recompute != "none"):
                result = self._follow(line, forward, arguments)
        finally:
            trip.floor = floor
        return mapped(lambda x: x.clone() if x.blank.memory.is_weight else x, result, Staged)  # FSDP frees those.

    def _homes_of(self, module: nn.Module) -> tuple[int, ...]:
        """The stages that have all its parameters."""
        if module not in self._units:
            slots = [slot for inner in module.modules() for slot in slots_of(inner).values()]
            self._units[module] = list(dict.fromkeys(slot.units[0] for slot in slots))
            each = [set(slot.sharding.owners.stages) for slot in slots]  # type: ignore[union-attr]
            self._homes.setdefault(module, tuple(sorted(set.intersection(*each))) if each else ())
        return self._homes[module]

    def _outcome(
        self, forward: RowsForward, modules: list[nn.Module], arguments: Arguments, contents: Contents
    ) -> Outcome | str:
        tables = [table for inner in modules[1:] for table in (inner._forward_pre_hooks, inner._forward_hooks) if table]
        tables += [private.GLOBAL_HOOK_TABLES[kind] for kind in ("forward_pre", "forward") if modules[1:]]
        is_hooked = TAPS not in arguments[1] and has_users_hooks(tables)
        is_hooked |= any(isinstance(x, Observer) for table in tables for x in table.values())
        if is_hooked and "_parallel_experts" not in vars(forward.module):  # Split experts cannot be followed.
            return "a module inside it has a hook"
        if has_cache(*arguments):
            return "it is given a cache"
        outcome = self._rehearsals.outcome(modules, arguments, contents)
        is_loss = isinstance(outcome, Outcome) and outcome.has_cross_entropy and not self.line.trip.floor
        return "it computes a loss" if is_loss and not forward.is_block else outcome

    def _follow(self, line: Line, forward: RowsForward, arguments: Arguments) -> Any:
        module, (args, kwargs) = forward.module, arguments
        if TAPS in kwargs:  # Its recorders can then do their own work.
            return self._follow(line, forward, (args, {key: x for key, x in kwargs.items() if key != TAPS})), []
        adopt_children(module, self.program)
        with StagingWeights(line):
            if forward.is_outer:
                return forward.run(args, kwargs)
            is_ours = has_our_forward(module)
            return (MethodType(type(module).forward, module) if is_ours else forward.own_forward)(*args, **kwargs)

    def _on_its_stage(
        self,
        forward: RowsForward,
        modules: list[nn.Module],
        arguments: Arguments,
        given: list[Tensor],
        outcome: Outcome,
        stage: int,
    ) -> Any:
        module, line = forward.module, self.line
        moved = [x for x in given if isinstance(x, Staged) or x.requires_grad or _is_owned(x)]
        here = dict(zip(map(id, moved), line.bring(moved, stage, may_pause=True), strict=True))
        values: list[Any] = [None] * len(outcome.new)
        marks, written = marks_of(modules), list(map(module.get_buffer, outcome.buffers))
        line.buffers.before_use(line.trip, [*given, *(x for x, _ in marks)], stage)
        if line.holds(stage):
            recomputes = line.trip.recomputes or private.is_checkpointing()
            added = modules if self.program.additions.parameters else []
            with line.on_stage(stage, outcome.draws), self.aliases.standing_in(added):
                real = replaced(lambda x: here[id(x)].value if id(x) in here else x, arguments, in_place=False)
                inputs = [here[id(x)].value if id(x) in here else x for x in given]
                values = self._values(self._compute(line, forward, real, recomputes), outcome, inputs, module)
                require_unwritten(modules, marks, written)
        else:
            line.keep_up(outcome.draws)
        line.buffers.stale |= {id(buffer): (buffer, stage) for buffer in written}
        if outcome.saves_written:
            line.trip.overwrites = "a buffer that a forward writes to and its backward pass needs"
        blanks = computed_from(outcome.new, [x.blank for x in here.values()])
        for blank in (blank for blank in blanks if blank.requires_grad):
            blank.grad_fn.pipeline = self  # type: ignore[union-attr]
        tensors = [*given, *(Staged.of(line, blank, stage, value) for blank, value in zip(blanks, values, strict=True))]
        return replaced(lambda place: tensors[place.at], outcome.result, in_place=False, kind=Place)

    def _compute(self, line: Line, forward: RowsForward, arguments: Arguments, recomputes: bool) -> Any:
        run, module = partial(_on_real_values, forward), forward.module
        does_itself = forward.is_block and self.options.recompute != "none"
        if not (recomputes and torch.is_grad_enabled()) or does_itself or next(module.children(), None) is None:
            return run(*arguments[0], **arguments[1])
        call = RepeatableCall(module, run, arguments)
        return checkpoint(call, *call.inputs, use_reentrant=False)

    @staticmethod
    def _values(result: Any, outcome: Outcome, given: list[Tensor], module: nn.Module) -> list[Tensor]:
        """The new tensors of a real result, in the order of the outcome's."""
        contents, count = Contents(result), len(given)
        places, tensors = outcome.places, [x for x, _ in contents.places]
        values = {at - count: x for at, x in zip(places, tensors, strict=False) if at >= count}
        new = [values[at].clone() if at in outcome.of_weights else values[at] for at in sorted(values)]
        require_as_due(type(module).__name__, new if len(places) == len(tensors) else tensors, outcome.new)
        is_passed = all(x is given[at] for at, x in zip(places, tensors, strict=False) if at < count)
        is_same = all(x is values[at - count] for at, x in zip(places, tensors, strict=False) if at >= count)
        if not (is_passed and is_same) or contents.numbers != outcome.numbers:
            raise PlanError(
                f"{type(module).__name__} returned other numbers or arguments than in a run without values. {ADVICE}"
            )
        return new


def _is_owned(x: Tensor) -> bool:
    return isinstance(x, DTensor) and x._layout.owner is not None


def _on_real_values(forward: RowsForward, *args: Any, **kwargs: Any) -> Any:
    """A staged tensor has its global shape, so a region of tensor parallelism that it is in must run on DTensors."""
    with ExitStack() as stack:
        for switch in vars(forward.module).get("_parallel_switches", ()):
            switch.forced += 1
            stack.callback(setattr, switch, "forced", switch.forced - 1)
        return forward.run_here(args, kwargs)
