"""Decides how one call of an op is run. Every choice rests on global facts, so all ranks make the same one."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardmesh.dtensor.autograd.plain_operands import check_replicated, keep_gradient_plain
from shardmesh.dtensor.dispatch.call import Call, changed_at
from shardmesh.dtensor.dispatch.execution import LocalPlan, Output, Plan, admit_plain
from shardmesh.dtensor.dispatch.foreach import plan_foreach
from shardmesh.dtensor.dispatch.owned import plan_owned
from shardmesh.dtensor.layout import Layout
from shardmesh.dtensor.mesh import DeviceMesh
from shardmesh.dtensor.movement.route import route
from shardmesh.dtensor.placements import LayoutError, Replicate, Shard
from shardmesh.dtensor.propagation.notation import Mismatch, Rule, stem
from shardmesh.dtensor.propagation.piece import Piece
from shardmesh.dtensor.propagation.registry import Answer, rule_of, rules
from shardmesh.dtensor.propagation.schema import leaves
from shardmesh.dtensor.propagation.solver import Cut, Problem, Solution
from shardmesh.dtensor.rules.pointwise import divide_expanded, pointwise
from shardmesh.dtensor.tensor import DTensor, moved, wrap, wrap_view
from shardmesh.dtensor.torch_private import decompose, hook_first, with_lazy_signs


def make_plan(call: Call) -> Plan:
    plan = _choose(call)
    # A user's kernel may go through complex numbers whatever its inputs are.
    may_conjugate = call.schema.op.namespace != "aten" or any(x.dtype.is_complex for x in call.tensors.values())
    return partial(with_lazy_signs, plan) if may_conjugate else plan


def _choose(call: Call) -> Plan:
    schema = call.schema
    if schema.is_foreach:
        return plan_foreach(call)
    if not schema.is_view_in_place and any(tensor._layout.owner for tensor in call.sharded.values()):
        return plan_owned(call)
    if any(tensor._layout.mesh != call.mesh for tensor in call.sharded.values()):
        return _across_meshes(call)
    if schema.is_view_in_place:
        return _view_in_place(call)
    if schema.is_composite and schema.op not in rules:
        return _delegate(call, partial(call.form.call, decompose(schema.op)))
    if all(p.is_replicate() for tensor in call.sharded.values() for p in tensor._layout.placements):
        if schema.op is torch.ops.aten.div.Scalar and any(0 in x.stride() for x in call.sharded.values()):
            return _delegate(call, partial(call.form.call, divide_expanded))
        return _whole(call)
    if schema.outs:
        return _through_functional(call) if _outs_fit(call) else _whole(call)
    answer = find_rule(call)
    if answer is None:
        return _whole(call)
    if schema.functional and not rule_of(schema.op) and (not isinstance(answer, Rule) or answer.local or answer.then):
        return _through_functional(call)
    if not isinstance(answer, Rule):
        return _delegate(call, partial(call.form.apply, answer))
    try:
        return by_solution(call, answer, problem_of(call, answer).solve())
    except Mismatch:
        return _whole(call)


def find_rule(call: Call) -> Answer:
    schema = call.schema
    function = rule_of(schema.op) or rule_of(schema.functional) or (pointwise if schema.is_pointwise else None)
    if function is None or (call.results is None and call.is_invalid):
        return None
    try:
        return call.ask(function)
    except Mismatch:
        return None


def problem_of(call: Call, rule: Rule) -> Problem:
    return Problem(rule, call.operands, None if rule.then else call.results)


def by_solution(call: Call, rule: Rule, solution: Solution) -> Plan:
    outputs = []
    metas = itertools.chain(call.results or (), itertools.repeat(None))
    for term, placements, meta in zip(solution.bound.outputs, solution.outputs, metas, strict=False):
        split = {p.dim: solution.bound.size(term[p.dim]) for p in placements if isinstance(p, Shard) and term}
        outputs.append(Output(call.mesh, placements, split, meta, call.schema.is_view))
    moves = call.moves(solution.inputs)
    fragile = [cut.factor for cut in solution.choices if isinstance(cut, Cut) and stem(cut.factor) in rule.nonempty]
    local = _without_the_kernel if any(solution.local_size(factor) == 0 for factor in fragile) else rule.local
    return LocalPlan(call.form, call.mesh, moves, call.writes, call.plain, outputs, solution, local, rule.then).run


def _without_the_kernel(piece: Piece) -> Any:
    like = next(value for value in leaves(piece._values) if isinstance(value, Tensor))
    layouts = [None if output.meta is None else output.expected() for output in piece._outputs]
    zeros = [layout and like.new_zeros(layout.local_shape, dtype=layout.dtype) for layout in layouts]
    return tuple(zeros) if len(zeros) > 1 else zeros[0]


class _WholeOutputs(Sequence[Output]):
    """As many replicated outputs as the op turns out to have."""

    def __init__(self, call: Call) -> None:
        self.mesh, self.is_view = call.mesh, call.schema.is_view
        self.made: list[Output] = []

    def __getitem__(self, index: Any) -> Any:
        while len(self.made) <= index:
            self.made.append(Output(self.mesh, (Replicate(),) * self.mesh.ndim, {}, None, self.is_view))
        return self.made[index]

    def __len__(self) -> int:
        return len(self.made)


def _whole(call: Call) -> Plan:
    """The plan that is right for any op: every rank runs it on whole tensors."""
    moves = call.moves([operand.layout and operand.layout.replicated() for operand in call.operands])
    gathers = [step.nbytes for _, source, target in moves if source.is_split for step in route(source, target)]
    fields = (call.form, call.mesh, moves, call.writes, call.plain, _WholeOutputs(call))
    return LocalPlan(*fields, gathers=round(sum(gathers)), expects_error=call.is_invalid).run


def _delegate(call: Call, compute: Callable[[list[Any]], Any]) -> Plan:
    """A plan that hands the call to other ops on DTensors."""
    form, mesh, plain = call.form, call.mesh, call.plain
    read = [slot for slot in plain if not slot.is_written]

    def run(given: Sequence[Any], local: list[Any]) -> Any:
        admit_plain(form, plain, given, mesh)
        return compute(changed_at(given, read, lambda x: wrap_view(x.detach(), Layout.whole(mesh, x))))

    return run


def _outs_fit(call: Call) -> bool:
    """Whether computing new tensors and copying them to `out=` is what torch would do. If not, torch decides."""
    schema = call.schema
    outs = [tensor for slot, tensor in call.tensors.items() if slot.name in schema.outs]
    if schema.functional is None:
        return False
    try:
        results = call.on_meta(schema.functional, without=schema.outs)
    except Exception:
        return False
    fit = len(results) == len(outs) and all(
        result is not None
        and (out.numel() == 0 or out.shape == result.shape)
        and (out.dtype == result.dtype or (schema.is_pointwise and call.results is not None))
        for out, result in zip(outs, results, strict=True)
    )
    call.is_invalid = not fit
    return fit


def _through_functional(call: Call) -> Plan:
    """An in-place or `out=` op as its functional form and a copy."""
    form, schema = call.form, call.schema
    targets = [slot for slot in call.writes if slot.name in (schema.outs or schema.names[:1])]
    kept = [(at, name) for at, name in enumerate(form.names) if at >= form.count and name not in schema.outs]

    def run(given: Sequence[Any], local: list[Any]) -> Any:
        assert schema.functional is not None
        results = leaves(schema.functional(*given[: form.count], **{name: given[at] for at, name in kept}))
        for slot, result in zip(targets, results, strict=True):
            _store(slot.read(given), result)
        named = form.named(given)
        returned = [named[name] for name in schema.returned if name]
        return tuple(returned) if len(returned) > 1 else returned[0] if returned else None

    return run


def _store(out: Tensor, result: Tensor) -> None:
    if out.shape == result.shape:
        out.copy_(result)
    elif isinstance(out, DTensor) and isinstance(result, DTensor):
        out._become(result.to(out.dtype))  # type: ignore[arg-type]
    else:
        out.resize_(result.shape).copy_(result)


def _view_in_place(call: Call) -> Plan:
    """Ops such as `squeeze_` and `resize_`, which change what a tensor looks at."""
    form, schema = call.form, call.schema

    def run(given: Sequence[Any], local: list[Any]) -> Any:
        tensor = given[0]
        if schema.name in ("resize_", "resize_as_"):
            shape = torch.Size(given[1].shape if schema.name == "resize_as_" else given[1])
            if not isinstance(tensor, DTensor):
                return tensor.resize_(shape)
            if shape == tensor.shape:
                return tensor
            if tensor.numel() == 0 or tensor._layout.is_whole:
                whole = tensor.full_tensor().resize_(shape)
                tensor._become(wrap_view(whole, Layout.whole(tensor.device_mesh, whole)))
                return tensor
        elif schema.op is torch.ops.aten.set_.source_Tensor and all(isinstance(x, DTensor) for x in given):
            tensor._become(given[1].detach())
            return tensor
        elif schema.functional is not None and schema.name != "set_":
            tensor._become(form.call(schema.functional, given))
            return tensor
        raise NotImplementedError(f"{schema.op} works on a tensor's storage, which a sharded tensor does not have")

    return run


def _are_nested(a: DeviceMesh, b: DeviceMesh) -> bool:
    """Whether one is the other's slice along some of its axes."""
    small, large = sorted((a, b), key=DeviceMesh.size)
    shared = [axis for axis in large._axes if axis in small._axes]
    return small._root_ranks == large._root_ranks and shared == [*small._axes] and small.size() < large.size()


def _moved_over(op: Any, mesh: DeviceMesh, x: DTensor) -> DTensor:
    """The same values on a mesh with more axes, or with fewer."""
    if x.requires_grad:
        hook_first(x, _GradientHome(op, x._layout.mesh))
    own = dict(zip(x._layout.mesh._axes, x.placements, strict=True))
    local = moved(x, x._layout.with_placements([p if axis in mesh._axes else Replicate() for axis, p in own.items()]))
    if gained := [axis for axis in mesh._axes if axis not in own]:
        check_replicated(op, [local._current()], mesh._derive(gained, None))
    placements = tuple(own.get(axis, Replicate()) for axis in mesh._axes)
    return wrap(local._current(), Layout.of(mesh, placements, x.shape, x.dtype, x.stride()))


@dataclass(frozen=True)
class _GradientHome:
    """A hook that brings a gradient back to the mesh of its tensor."""

    op: Any
    mesh: DeviceMesh
    is_internal = __torch_unserializable__ = True

    def __call__(self, grad: Any) -> Any:
        is_away = isinstance(grad, DTensor) and _are_nested(grad._layout.mesh, self.mesh)
        return _moved_over(self.op, self.mesh, grad.detach()) if is_away else grad


def _across_meshes(call: Call) -> Plan:
    """A tensor on another mesh, such as one parameter's norm among others', joins the op as a plain whole one.

    One that is split, on a slice of the op's mesh, counts as replicated along the other axes, after the same check.
    """
    form = call.form
    foreign = [slot for slot, tensor in call.sharded.items() if tensor._layout.mesh != call.mesh]
    split = {slot: layout.mesh for slot in foreign if (layout := call.sharded[slot]._layout).is_split}
    if nested := [slot for slot, mesh in split.items() if not slot.is_written and _are_nested(mesh, call.mesh)]:
        move = partial(_moved_over, form.schema.op, call.mesh)
        return lambda given, local: form.call(form.schema.op, changed_at(given, nested, move))
    for slot in foreign:
        layout = call.sharded[slot]._layout
        if layout.is_split or (slot.is_written and layout.is_pending):
            raise LayoutError(
                f"{call.schema.op} got sharded tensors on different meshes, {call.mesh} and {layout.mesh}; "
                "bring one over with distribute_tensor(x.full_tensor(), mesh, placements)"
            )

    def run(given: Sequence[Any], local: list[Any]) -> Any:
        for slot in foreign:
            keep_gradient_plain(slot.read(given))
        result = form.call(form.schema.op, changed_at(given, foreign, lambda x: x.detach().full_tensor()))
        return given[0] if form.schema.returned == form.names[:1] else result

    return run
