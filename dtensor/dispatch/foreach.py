"""Plans for ops on lists of tensors: `foreach` ops and fused optimizers.

Each item is planned as a pointwise op on its own mesh, and the local op still runs once for the whole list.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardmesh.dtensor.dispatch.call import Call, main_mesh, needed_moves, operand
from shardmesh.dtensor.dispatch.execution import LocalPlan, Move, Output, Plan
from shardmesh.dtensor.dispatch.owned import plan_owned
from shardmesh.dtensor.layout import Layout
from shardmesh.dtensor.movement.redistribute import arrange, move
from shardmesh.dtensor.placements import LayoutError, Owner, Partial, Replicate, Shard
from shardmesh.dtensor.propagation.schema import Form, Slot
from shardmesh.dtensor.propagation.solver import Operand, Problem
from shardmesh.dtensor.rules.pointwise import pointwise_rule
from shardmesh.dtensor.tensor import DTensor, wrap


def plan_foreach(call: Call) -> Plan:
    name = call.schema.name.removeprefix("_foreach_").removesuffix("_")
    form = call.form
    if name in ("norm", "powsum"):
        return lambda given, local: _norms(name, **form.named(given))
    if name in ("max", "mm"):
        return lambda given, local: [getattr(torch, name)(*item) for item in zip(*given, strict=True)]
    items: dict[int | None, list[Slot]] = defaultdict(list)
    for slot in call.slots:
        items[slot.item].append(slot)
    # A tensor that the whole list shares, such as a learning rate or a clipping factor, is used whole.
    shared = [slot for slot in items.pop(None, []) if slot in call.tensors]
    layouts = {slot: call.sharded[slot]._layout for slot in shared if slot in call.sharded}
    if not all(_has_one_owner(call, slots) for slots in items.values()):
        return plan_owned(call) if len(items) == 1 else partial(_item_by_item, form)
    moves = [Move(slot, layout, layout.replicated()) for slot, layout in layouts.items() if not layout.is_whole]
    outputs, plain = [], []
    for slots in items.values():
        item_moves, output = _plan_item(call, name, slots, len(shared))
        moves += item_moves
        outputs.append(output)
        plain += [slot for slot in slots if output and slot not in call.sharded and call.tensors[slot].ndim]
    plan = LocalPlan(form, call.mesh, moves, call.writes, plain, outputs).run
    if name.startswith("_fused_"):
        return _with_dense_gradients(plan, [slot for slot in call.sharded if slot.name == "grads"], moves)
    if name.startswith("_amp_"):
        return _with_shared_verdict(plan, [tensor._layout for tensor in call.sharded.values()])
    return _counting_writes(plan, {slot.position for slot in call.writes}) if call.writes else plan


def _has_one_owner(call: Call, slots: list[Slot]) -> bool:
    """Whether the item has no owners, or its tensors are all placed alike, so that each rank's parts fit."""
    layouts = [call.sharded[slot]._layout if slot in call.sharded else None for slot in slots]
    if not any(layout and layout.owner for layout in layouts):
        return True
    first = layouts[0]
    return (first is not None and not first.is_pending) and all(
        (layout.mesh, layout.placements, layout.shape) == (first.mesh, first.placements, first.shape)
        if layout and not layout.is_whole
        else not call.tensors[slot].ndim
        for slot, layout in zip(slots, layouts, strict=True)
    )


def _item_by_item(form: Form, given: Sequence[Any], _: list[Any]) -> Any:
    results = [
        form.call(form.schema.op, [value[at : at + 1] if isinstance(value, list) else value for value in given])
        for at in range(len(given[0]))
    ]
    return [item for result in results for item in result] if form.schema.returned else None


def _counting_writes(plan: Plan, lists: set[Any]) -> Plan:
    """Autograd leaves it to these ops' kernels to count their writes, by which it refuses a graph from before."""

    def run(given: Any, local: list[Any]) -> Any:
        result = plan(given, local)
        for position in lists:
            torch.autograd.graph.increment_version(given[position])
        return result

    return run


def _plan_item(call: Call, name: str, slots: list[Slot], shared: int) -> tuple[list[Move], Output | None]:
    sharded = {slot: call.sharded[slot] for slot in slots if slot in call.sharded}
    if not sharded:
        return [], None
    mesh = main_mesh(sharded)
    operands = [operand(slot, call.tensors[slot], mesh) for slot in slots]
    for index, (slot, given) in enumerate(zip(slots, operands, strict=True)):
        if given.layout is not None and given.layout.mesh != mesh:
            if not given.layout.is_whole:
                raise LayoutError(f"item {slot.item} of {call.schema.op} is on both {mesh} and {given.layout.mesh}")
            operands[index] = Operand(Layout.whole(mesh, call.tensors[slot]), slot.is_written, is_plain=True)
    layouts = [given.layout for given in operands if given.layout is not None]
    first = layouts[0]
    like: Any
    alike = [x.is_whole if not x.shape else (x.placements, x.shape) == (first.placements, first.shape) for x in layouts]
    if first.owner is not None:
        return [], Output(mesh, first.placements, dict(enumerate(first.shape)), _Like(first), is_view=False)
    if all(alike) and not first.is_pending and (first.shape or not any(x.shape for x in layouts)):
        moves, placements, like = [], first.placements, _Like(first)
    else:
        # A pending sum only passes ops of one dtype, which the output then has too.
        rule = pointwise_rule(name if len({x.dtype for x in layouts}) == 1 else "", len(operands) + shared)
        number = Operand(Layout.of(mesh, (Replicate(),) * mesh.ndim, (), first.dtype))
        shape = torch.broadcast_shapes(*(x.shape for x in layouts))
        like = _Like(
            first if shape == first.shape else Layout.of(mesh, first.replicated().placements, shape, first.dtype)
        )
        solution = Problem(rule, operands + [number] * shared, [like]).solve()
        moves, placements = needed_moves(slots, operands, solution.inputs[: len(slots)]), solution.outputs[0]
    split = {p.dim: like.shape[p.dim] for p in placements if isinstance(p, Shard)}
    return moves, Output(mesh, placements, split, like, is_view=False)


class _Like:
    """Stands in for a meta tensor, which would cost more to make than the rest of an item's plan."""

    def __init__(self, layout: Layout) -> None:
        self.shape, self.dtype, self._stride = layout.shape, layout.dtype, layout.stride

    def stride(self) -> tuple[int, ...]:
        return self._stride

    def numel(self) -> int:
        return math.prod(self.shape)


def _with_dense_gradients(plan: Plan, gradients: list[Slot], moves: list[Move]) -> Plan:
    """Fused kernels walk a parameter's memory and its gradient's side by side, whatever their strides."""
    moved = {move.slot for move in moves}
    unmoved = [slot for slot in gradients if slot not in moved]

    def run(given: Sequence[Any], local: list[Any]) -> Any:
        for slot in unmoved:
            if not (grad := local[1][slot.item]).is_contiguous():
                local[1][slot.item] = arrange(grad, slot.read(given)._layout)
        return plan(given, local)

    return run


def _with_shared_verdict(plan: Plan, layouts: list[Layout]) -> Plan:
    """If any rank's shard of a gradient overflowed, every rank must skip the step."""
    meshes = list(dict.fromkeys(layout.mesh for layout in layouts if layout.is_split))

    def run(given: Sequence[Any], local: list[Any]) -> None:
        plan(given, local)
        for mesh in meshes:
            flags = Layout.of(mesh, [Partial()] * mesh.ndim, local[1].shape, local[1].dtype)
            local[1].copy_(move(local[1], flags, flags.replicated()) > 0)

    return run


def _norms(name: str, self: list[Tensor], ord: float, dtype: torch.dtype | None = None) -> list[Tensor]:
    """The norms of many tensors, with one all-reduce for all that are split over the same axes."""
    powers = name == "powsum"
    norms: dict[int, Tensor] = {}
    buckets: dict[tuple[Any, ...], list[tuple[int, Tensor]]] = defaultdict(list)
    for index, x in enumerate(self):
        if isinstance(x, DTensor) and (0 < ord < math.inf or (ord == math.inf and x.numel())):
            layout = x._layout.settled()
            axes = tuple(isinstance(placement, Shard | Owner) for placement in layout.placements)
            local = move(x._local_tensor, x._layout, layout)
            counts = layout.owner is None or layout.mesh.get_local_rank(layout.owner_axis) == layout.owner.ranks[0]
            part = local if counts and local.numel() else local.new_zeros(1)
            buckets[layout.mesh, axes, x.dtype, x.device].append((index, part))
        else:
            norm = torch.linalg.vector_norm(x, ord, dtype=dtype)
            norms[index] = norm**ord if powers else norm
    for (mesh, axes, source, _), members in buckets.items():
        indices, parts = zip(*members, strict=True)
        wide = torch.promote_types(dtype or source, torch.float32)
        totals = torch.stack(torch._foreach_norm(parts, ord, wide))
        pending = [Partial("max" if ord == math.inf else "sum") if split else Replicate() for split in axes]
        layout = Layout.of(mesh, pending, totals.shape, totals.dtype)
        if layout.is_pending and ord == math.inf:
            totals = move(totals, layout, layout.replicated())
        elif layout.is_pending or powers:
            totals = move(totals**ord, layout, layout.replicated()) ** (1 if powers else 1 / ord)
        totals = totals.to((dtype or source).to_real())
        scalar = Layout.of(mesh, (Replicate(),) * mesh.ndim, (), totals.dtype)
        norms.update({index: wrap(total, scalar) for index, total in zip(indices, totals.unbind(), strict=True)})
    return [norms[index] for index in range(len(self))]
