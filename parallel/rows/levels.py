"""How attention is computed on each kind of tensors that a model's code may be running on, with the axis `cp`."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from shardmesh.dtensor import DTensor
from shardmesh.parallel.analysis.row_proof import Proof
from shardmesh.parallel.context import catching, sharded
from shardmesh.parallel.context.call import Attention, order_of
from shardmesh.parallel.context.masks.lazy import is_lazy
from shardmesh.parallel.context.methods import Split
from shardmesh.parallel.errors import PlanError
from shardmesh.parallel.rows.axes import Axes
from shardmesh.parallel.rows.border import Border
from shardmesh.parallel.rows.scope import OWN, Level, Program, scope

_library = torch.library.Library("shardmesh", "FRAGMENT")
_library.define(
    "attention_across_positions(Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? sinks, str settings) "
    "-> Tensor"
)


def _shape_of_output(query: Tensor, key: Tensor, value: Tensor, *_: object) -> Tensor:
    return torch.empty_permuted(
        (*query.shape[:3], value.shape[3]), order_of(query), dtype=query.dtype, device=query.device
    )


_library.impl("attention_across_positions", _shape_of_output, "CompositeExplicitAutograd")


def over(program: Program, axes: Axes | None) -> Level:
    """For tensors that are global along these axes."""
    if axes is None or program.axes.context is None:
        return Level(axes)
    return Level(axes, partial(_on_global, axes, program.attention))


def inside(program: Program, border: Border, proof: Proof | None) -> Level:
    """For the tensors that have crossed this border."""
    is_idle = border.is_idle or scope.level.is_idle
    if not border.axes.splits_positions:
        return over(program, border.axes.context)._replace(is_idle=is_idle)
    return Level(None, _OnOwnPositions(border, program.attention) if proof and proof.attends else _on_whole, is_idle)


def in_trace(program: Program, over_positions: bool) -> Level:
    if program.axes.context is None:
        return OWN
    return Level(None, _traced if over_positions else _on_whole)


def _traced(call: Attention) -> Tensor | None:
    if call.fault() or catching.may_be_recomputed_unseen():
        return None
    settings = repr((call.dropout, call.is_causal, call.scale, call.softcap, call.mask is None))
    return torch.ops.shardmesh.attention_across_positions(*call.inputs, call.mask, call.sinks, settings)


def _can_take(call: Attention) -> bool:
    are_real = all(type(x) in (Tensor, DTensor) and not x.is_meta and x.numel() for x in call.inputs)
    return are_real and not call.fault()


def _on_whole(call: Attention) -> Tensor | None:
    """Nothing is to be sent, but the mask need not become dense."""
    return sharded.with_split(call, Split.none(call)) if is_lazy(call.mask) and _can_take(call) else None


class _OnOwnPositions:
    def __init__(self, border: Border, method: str) -> None:
        self.border, self.method, self.calls = border, method, 0

    def __call__(self, call: Attention) -> Tensor:
        if fault := call.fault():
            raise PlanError(f"attention over the axis cp: {fault}")
        self.calls += 1
        units = (x.shape[2] // self.border.own_rows for x in call.inputs[:2])
        queries, keys = (tuple(size * unit for size in self.border.sizes) for unit in units)
        return sharded.with_split(call, Split(self.border.axes.data.group(), queries, keys, self.method))


def require_as_traced(level: Level, proof: Proof | None, name: str) -> None:
    """After a call. Attention that was not caught has seen only this rank's keys."""
    handler = level.handler
    if proof and isinstance(handler, _OnOwnPositions) and (not handler.calls or handler.calls % proof.attends):
        raise PlanError(
            f"{name} called scaled_dot_product_attention {handler.calls} times, but {proof.attends} times when it was "
            "traced without a device. With the axis cp, have it use that function on every device"
        )


def for_later(level: Level) -> Level:
    """For a recomputation that cannot be told which call it repeats. It is known to have no attention to split."""
    return level._replace(handler=_on_whole) if isinstance(level.handler, _OnOwnPositions) else level


def _on_global(axes: Axes, method: str, call: Attention) -> Tensor | None:
    if not any(isinstance(x, DTensor) for x in call.inputs):
        return _on_whole(call)
    along = (axes.joint.mesh_dim_names or ()).index("cp")
    ranks = axes.joint.shape[along]
    if not _can_take(call) or call.query.shape[2] < ranks:
        return None
    call = call.with_inputs(*map(axes.adopt, call.inputs))
    now = call.query.placements[along]  # type: ignore[attr-defined]
    has_whole_rows = now.is_shard(0) or (now.is_shard(1) and call.key.shape[1] % axes.joint.size() == 0)
    axis = None if has_whole_rows else along
    return sharded.on_dtensors(call, axes.joint, axis, sharded.split_along(call, axes.joint, axis, method))
