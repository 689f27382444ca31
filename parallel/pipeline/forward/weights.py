"""A parameter that code outside its layer computes with is staged too, on a stage that has it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from shardmesh.dtensor.dispatch.data_parallel import gather
from shardmesh.dtensor.layout import contiguous_strides
from shardmesh.dtensor.nested import found, mapped
from shardmesh.dtensor.torch_private import in_backward
from shardmesh.parallel.errors import PlanError
from shardmesh.parallel.fsdp.schedule import schedule
from shardmesh.parallel.fsdp.slots import Slot
from shardmesh.parallel.fsdp.unit import slot_behind
from shardmesh.parallel.modes import OuterMode
from shardmesh.parallel.pipeline.forward import ops
from shardmesh.parallel.pipeline.forward.blanks import Form, Memory
from shardmesh.parallel.pipeline.forward.line import Line, travelling_lines
from shardmesh.parallel.pipeline.forward.staged import Staged

_OF_THE_SHARD = ops.getters("grad") | ops.setters("grad requires_grad") | ops.methods("requires_grad_")
_WITHOUT_GRADIENT = ops.getters("data") | ops.methods("detach")


def next_stage(stages: tuple[int, ...], least: int) -> int:
    """Tensors should go on to later stages, and not back."""
    return next((stage for stage in stages if stage >= least), stages[-1])


def _slots(value: Any) -> dict[int, Slot]:
    slots = ((x, slot_behind(x)) for x in found(value) if type(x) is not Staged)
    return {id(x): slot for x, slot in slots if slot is not None and slot.sharding.owners is not None}


def _is_in_use(slot: Slot) -> bool:
    """Whether a module around it is running, and so on its stage has it gathered."""
    return any(unit.users for tied in slot.sharding.slots for unit in tied.units)


def with_weights_staged(line: Line, value: Any, least: int | None = None, has_values: bool = True) -> Any:
    """`least` is the stage on which they are wanted; by default that of the staged tensors beside them."""
    if not (slots := _slots(value)):
        return value
    beside = found(value, Staged)
    least = (
        max((line.trip.floor, *(x.stage for x in beside)) if beside else (line.trip.stage,)) if least is None else least
    )
    dtypes = {x.blank.dtype for x in beside}
    made = {id(x): _staged(line, x, slots[id(x)], least, dtypes, has_values) for x in found(value) if id(x) in slots}
    return mapped(lambda x: made.get(id(x), x), value)


def _staged(line: Line, x: Tensor, slot: Slot, least: int, dtypes: set[torch.dtype], has_values: bool) -> Staged:
    shard, mark, owners = slot.sharded(), slot.mark(), slot.sharding.owners
    layout, stage = shard._layout, next_stage(owners.stages, least)  # type: ignore[union-attr]
    is_cast = layout.dtype.is_floating_point and (_is_in_use(slot) or mark.dtype in dtypes)
    dtype, memory, value = (is_cast and mark.dtype) or layout.dtype, Memory(), None
    memory.is_weight = True
    with line.on_stage(stage, draws=False):
        blank = Form(
            tuple(layout.shape), contiguous_strides(layout.shape), dtype, mark.mesh.device, shard.requires_grad
        ).blank(memory)
        if has_values and line.holds(stage):
            value = (x if x is not shard else gather(slot.sharded(), mark, among_owners=True)).to(dtype)
    blank.pipeline = vars(slot.module)["_parallel_pipeline"]  # type: ignore[attr-defined]
    return Staged.of(line, blank, stage, value)


def _is_watched(line: Line) -> bool:
    return line.trip is not None and not (line.is_on_stage or schedule.is_busy or in_backward())


class StagingWeights(OuterMode):
    """For the code that all stages run."""

    def __init__(self, line: Line) -> None:
        super().__init__()
        self.line = line

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not _is_watched(self.line) or function in _OF_THE_SHARD:
            return function(*args, **kwargs)
        if ((buffers := self.line.buffers).stale or buffers.watched) and not ops.needs_no_values(function):
            buffers.before_use(self.line.trip, found((args, kwargs)))
        if not (slots := _slots((args, kwargs))):
            return function(*args, **kwargs)
        is_fact, is_untracked = (
            ops.needs_no_values(function),
            function in _WITHOUT_GRADIENT or not torch.is_grad_enabled(),
        )
        # A write through such a view must reach the shard, and not a copy that was gathered for this op.
        if is_untracked and not (is_fact or found((args, kwargs), Staged) or any(map(_is_in_use, slots.values()))):
            return function(*args, **kwargs)
        args, kwargs = with_weights_staged(self.line, (args, kwargs), has_values=not is_fact)
        return function(*args, **kwargs)


def apply_function(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A custom autograd function is one op. Torch's checkpoints are left to the stages, which can each recompute."""
    lines = [x.line for x in args if type(x) is Staged] or [
        line for line in travelling_lines if _is_watched(line) and _slots(args)
    ]
    if not lines or (function.__module__ == CheckpointFunction.__module__ and function is not CheckpointFunction):
        return NotImplemented
    if function.__name__ == "BackwardHookFunction":
        raise PlanError("in a pipeline a module's backward hook must be inside a block; or use Tensor.register_hook")
    with lines[0].travelling():
        if function is CheckpointFunction:
            with lines[0].trip.recomputing():
                return args[0](*args[2:])
        lines[0].buffers.before_use(lines[0].trip, found(args))
        return ops.run(function.apply, *with_weights_staged(lines[0], (args, kwargs)))
