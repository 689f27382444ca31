"""One call of an op, as planning sees it: layouts and shapes, never values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from shardmesh.dtensor.dispatch.execution import Move
from shardmesh.dtensor.layout import Layout, SymbolicLayout
from shardmesh.dtensor.mesh import DeviceMesh
from shardmesh.dtensor.propagation.notation import Meta
from shardmesh.dtensor.propagation.schema import Form, Slot, leaves, wishes
from shardmesh.dtensor.propagation.solver import Operand
from shardmesh.dtensor.tensor import DTensor
from shardmesh.dtensor.torch_private import Op, untraced


class Call:
    def __init__(self, form: Form, values: Sequence[Any]) -> None:
        self.form, self.schema, self.values = form, form.schema, values
        self.slots = form.slots(values)
        self.tensors = {slot: value for slot in self.slots if isinstance(value := slot.read(values), Tensor)}
        self.sharded = {slot: value for slot, value in self.tensors.items() if isinstance(value, DTensor)}
        self.plain = [slot for slot in self.tensors if slot not in self.sharded]
        self.writes = [slot for slot in self.tensors if slot.is_written]
        self.mesh = main_mesh(self.sharded)
        self.is_invalid = False

    @cached_property
    def operands(self) -> list[Operand]:
        return [operand(slot, slot.read(self.values), self.mesh) for slot in self.slots]

    def moves(self, targets: Sequence[Layout | None]) -> list[Move]:
        return needed_moves(self.slots, self.operands, targets)

    def mapped(self, change: Callable[[Any], Any]) -> list[Any]:
        return changed_at(self.values, list(self.tensors), change)

    def ask(self, function: Callable[..., Any]) -> Any:
        """What a rule's function says of this call."""
        metas = self.mapped(lambda tensor: meta_of(layout_of(tensor, self.mesh)))
        if self.results is None and "results" in wishes(function)[1]:
            return None
        return self.form.apply(function, metas, inputs=len(self.slots), results=self.results)

    @cached_property
    def results(self) -> list[Tensor | None] | None:
        """The outputs as meta tensors. If torch rejects the call, as opposed to being unable to tell, it is invalid."""
        try:
            return self.on_meta(self.schema.op)
        except Exception as error:
            unable = isinstance(error, NotImplementedError) or self.schema.depends_on_data
            self.is_invalid = not unable and self.schema.op.namespace == "aten"
            return None

    def on_meta(self, op: Op, without: Sequence[str] = ()) -> list[Tensor | None]:
        symbolic = [x._local_tensor for x in self.sharded.values() if isinstance(x._layout, SymbolicLayout)]
        symbolic += [x._local_tensor for x in self.sharded.values() if _has_symbols(self.values)]
        with untraced(symbolic[0] if symbolic else None):
            values = self.mapped(lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta"))
            overrides = {"device": torch.device("meta"), "generator": None, "pin_memory": None}
            values = [overrides.get(name, value) for name, value in zip(self.form.names, values, strict=True)]
            keywords = dict(zip(self.form.keywords, values[self.form.count :], strict=True))
            result = meta_kernel(op)(
                *values[: self.form.count], **{k: v for k, v in keywords.items() if k not in without}
            )
        return [leaf if isinstance(leaf, Tensor) else None for leaf in leaves(result)]


def meta_kernel(op: Op) -> Any:
    """What gives the op's outputs for meta tensors."""
    return _grouped_mm if op is torch.ops.aten._grouped_mm.default else op


def _grouped_mm(a: Tensor, b: Tensor, offsets: Any = None, bias: Any = None, dtype: Any = None) -> Tensor:
    """Torch's meta kernel takes only bfloat16, though the real ones take more."""
    groups = () if a.ndim != b.ndim else (len(a if offsets is None else offsets),)
    return a.new_empty((*groups, a.shape[-2], b.shape[-1]), dtype=dtype)


def _has_symbols(values: Sequence[Any]) -> bool:
    return any(
        isinstance(leaf, torch.SymInt) or (isinstance(leaf, Tensor) and not all(type(n) is int for n in leaf.shape))
        for leaf in leaves(values)
    )


def main_mesh(sharded: dict[Slot, DTensor]) -> DeviceMesh:
    """The mesh that an op runs on: that of a split input, else of one that is written, else the largest."""
    ranked = max(
        sharded.items(), key=lambda pair: (pair[1]._layout.is_split, pair[0].is_written, pair[1]._layout.mesh.size())
    )
    return ranked[1]._layout.mesh


def layout_of(tensor: Tensor, mesh: DeviceMesh) -> Layout:
    return tensor._layout if isinstance(tensor, DTensor) else Layout.whole(mesh, tensor)


def operand(slot: Slot, value: Any, mesh: DeviceMesh) -> Operand:
    if not isinstance(value, Tensor):
        return Operand(None, is_number=value is not None)
    return Operand(layout_of(value, mesh), slot.is_written, is_plain=not isinstance(value, DTensor))


def needed_moves(slots: Sequence[Slot], operands: Sequence[Operand], targets: Sequence[Layout | None]) -> list[Move]:
    return [
        Move(slot, given.layout, target)
        for slot, given, target in zip(slots, operands, targets, strict=True)
        if given.layout is not None and target is not None and target.placements != given.layout.placements
    ]


def changed_at(values: Sequence[Any], slots: Sequence[Slot], change: Callable[[Any], Any]) -> list[Any]:
    """A copy of a call's values, changed at `slots`."""
    changed = [list(value) if isinstance(value, list | tuple) else value for value in values]
    for slot in slots:
        slot.write(changed, change(slot.read(values)))
    return changed


def meta_of(layout: Layout) -> Meta:
    sections: list[tuple[int, ...]] = []
    for size, cuts in zip(layout.shape, layout.cuts, strict=True):
        if any(not shard.is_contiguous for _, shard in cuts[1:]):
            sections.append(())
        elif cuts and not (shard := cuts[0][1]).is_contiguous:
            sections.append(tuple(size // shard.unit * block for block in shard.blocks) * shard.groups)
        else:
            sections.append((size,))
    return Meta(tuple(layout.shape), layout.dtype, tuple(map(layout.parts, range(len(layout.shape)))), tuple(sections))
