"""Carries out a plan: redistributes the inputs, runs the op on local tensors and wraps what it returns."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardmesh.dtensor.autograd.plain_operands import check_replicated, keep_gradient_plain
from shardmesh.dtensor.dispatch import fallback
from shardmesh.dtensor.layout import Layout, contiguous_strides, dense_strides, memory_order
from shardmesh.dtensor.mesh import DeviceMesh
from shardmesh.dtensor.movement.aliasing import Mirror, write_counter_of, written
from shardmesh.dtensor.movement.redistribute import arrange, move
from shardmesh.dtensor.placements import Placement
from shardmesh.dtensor.propagation.piece import Piece
from shardmesh.dtensor.propagation.schema import Form, Slot
from shardmesh.dtensor.propagation.solver import Solution
from shardmesh.dtensor.random.generators import check_in_step
from shardmesh.dtensor.tensor import DTensor, wrap, wrap_view
from shardmesh.dtensor.torch_private import are_equal

# A plan takes a call's values as given, and the same with local tensors in place of DTensors.
Plan = Callable[[Sequence[Any], list[Any]], Any]


class Move(NamedTuple):
    slot: Slot
    source: Layout
    target: Layout


class Output:
    """Wraps one result of an op.

    Only the sizes of split dims come from the rule, and the strides from torch's meta kernel. The rest is read from
    the result itself, so data-dependent shapes work, and so do kernels that disagree with their meta kernels.
    """

    def __init__(
        self, mesh: DeviceMesh, placements: tuple[Placement, ...], split: dict[int, int], meta: Any, is_view: bool
    ) -> None:
        self.mesh, self.placements, self.split, self.meta, self.is_view = mesh, placements, split, meta, is_view
        self.layout: Layout | None = None
        self.local_shape: torch.Size | None = None
        self.local_stride: tuple[int, ...] | None = None

    def expected(self) -> Layout:
        return self.layout or Layout.of(
            self.mesh, self.placements, self.meta.shape, self.meta.dtype, self.meta.stride()
        )

    def wrap(self, local: Tensor) -> DTensor:
        layout = self.layout
        if layout is None or local.shape != self.local_shape or local.dtype is not layout.dtype:
            layout = self._learn(local)
        if self.is_view:
            return wrap_view(local, layout)
        if local.stride() != self.local_stride:
            local = arrange(local, layout)
        return wrap_view(local, layout) if layout.dtype.is_complex else wrap(local, layout)

    def _learn(self, local: Tensor) -> Layout:
        if local.layout != torch.strided or local.is_nested or local.is_quantized:
            raise NotImplementedError("a DTensor cannot be sparse, nested or quantized; use full_tensor() first")
        shape = torch.Size([self.split.get(dim, size) for dim, size in enumerate(local.shape)])
        if self.meta is not None and are_equal(self.meta.shape, shape):
            stride = self.meta.stride()
        else:
            stride = contiguous_strides(shape) if self.split else local.stride()
        layout = Layout.of(self.mesh, self.placements, shape, local.dtype, stride)
        if layout.local_shape != local.shape:
            raise RuntimeError(f"a rule expects {tuple(layout.local_shape)} of {layout} here, but got {local.shape}")
        self.layout, self.local_shape = layout, local.shape
        self.local_stride = dense_strides(local.shape, memory_order(shape, layout.stride))
        return layout


@dataclass
class LocalPlan:
    """One call of an op on every rank's local tensors. An output of None stays a plain tensor."""

    form: Form
    mesh: DeviceMesh
    moves: list[Move]
    writes: list[Slot]
    plain: list[Slot]
    outputs: Sequence[Output | None]
    solution: Solution | None = None
    local: Callable[..., Any] | None = None
    then: Callable[..., Any] | None = None
    # The bytes that the fallback gathers, and whether it does so only to have torch raise its own error.
    gathers: int = 0
    expects_error: bool = False

    def __post_init__(self) -> None:
        schema = self.form.schema
        self._op = schema.op._op
        self._is_bare = not (self.moves or self.plain or self.local or self.gathers or schema.draws)
        self._returns_first = schema.returned == schema.names[:1] and len(self.writes) == 1 and not schema.outs
        self._returns_new = len(schema.returned) == 1 and not (self.writes or schema.is_view or self.then)
        # An optimizer's ops write whole lists, and return nothing.
        writes_lists = schema.is_foreach and not schema.returned
        self._written_lists: set[Any] = {
            slot.position for slot in self.writes if slot.item is not None and writes_lists
        }

    def run(self, given: Sequence[Any], local: list[Any]) -> Any:
        if not self._is_bare:
            return self._run_fully(given, local)
        result = self.form.call(self._op, local) if self.form.keywords else self._op(*local)
        if self._returns_new and type(result) is Tensor and (output := self.outputs[0]):
            return output.wrap(result)
        if self._returns_first:
            written(given[0])
            return given[0]
        if self._written_lists:
            for position in self._written_lists:
                for tensor in given[position]:
                    if type(tensor) is DTensor and (counter := tensor._write_counter) and counter.is_running:
                        written(tensor)
            return None
        return self._finish(given, local, result)

    def _run_fully(self, given: Sequence[Any], local: list[Any]) -> Any:
        op = self.form.schema.op
        if self.gathers and not self.expects_error:
            fallback.refuse_if_strict(op, self.gathers)
        if self.plain:
            admit_plain(self.form, self.plain, given, self.mesh)
        if self.form.schema.draws:
            like = next(value for slot in self.form.slots(local) if isinstance(value := slot.read(local), Tensor))
            check_in_step(self.mesh, like, self.form.named(local).get("generator"))
        for slot, source, target in self.moves:
            part = move(slot.read(local), source, target, borrow=not slot.is_written)
            # Other kernels may count on an input being dense because the global tensor is.
            slot.write(local, arrange(part, target) if source.is_dense and not self.form.schema.is_pointwise else part)
        if self.local is None or self.solution is None:
            result = self.form.call(self._op, local)
        else:
            result = self.form.apply(self.local, local, Piece(self.form, local, self.solution, self.outputs))
        if self.gathers:
            if self.expects_error:
                fallback.refuse_if_strict(op, self.gathers)
            fallback.warn_once(op, self.gathers)
        return self._finish(given, local, result)

    def _finish(self, given: Sequence[Any], local: list[Any], result: Any) -> Any:
        schema = self.form.schema
        if schema.is_view:
            return self._views(given[0], local[0], result)
        if self.writes:
            self._write_back(given, local)
        if any(schema.returned):
            named = self.form.named(given)
            results = zip(schema.returned, result if len(schema.returned) > 1 else [result], self.outputs, strict=False)
            kept = [named[name] if name else _wrapped(value, iter([output])) for name, value, output in results]
            return tuple(kept) if len(kept) > 1 else kept[0]
        result = _wrapped(result, iter(self.outputs)) if schema.returned else None
        if self.then is None:
            return result
        return self.then(*result) if isinstance(result, tuple) else self.then(result)

    def _write_back(self, given: Sequence[Any], local: list[Any]) -> None:
        moves = {slot: (source, target) for slot, source, target in self.moves if slot.is_written}
        may_resize = bool(self.form.schema.outs or self.gathers) or self.solution is None
        for slot in self.writes:
            tensor, result = slot.read(given), slot.read(local)
            if not isinstance(tensor, DTensor):
                continue
            source, target = moves.get(slot) or (tensor._layout, tensor._layout)
            if may_resize and target.is_whole and result.shape != target.shape:
                tensor._become(wrap(result, Layout.whole(source.mesh, result)))
                continue
            if result is not tensor._local_tensor:
                tensor._local_tensor.copy_(move(result, target, source, borrow=True))
            written(tensor)

    def _views(self, base: DTensor, viewed: Tensor, result: Any) -> Any:
        if torch.is_inference_mode_enabled() and not base.is_inference():
            with torch.inference_mode(False):  # A view shares its base's version counter, so it needs to have one.
                return self._views(base, viewed, result)
        mirror = base._mirror if viewed is base._local_tensor else Mirror(base, viewed, self.moves[0].target)
        counter, views = write_counter_of(base), _wrapped(result, iter(self.outputs))
        for view in views if isinstance(views, list | tuple) else (views,):
            view._write_counter, view._mirror = counter, mirror
        return views


def _wrapped(result: Any, outputs: Iterator[Output | None]) -> Any:
    if isinstance(result, list | tuple):
        wrapped = [_wrapped(item, outputs) for item in result]
        return wrapped if isinstance(result, list) else tuple(wrapped)
    output = next(outputs, ...)
    if not isinstance(result, Tensor) or output is None:
        return result
    if not isinstance(output, Output):
        raise ValueError("an op returned more tensors than its rule has output terms")
    return output.wrap(result)


def admit_plain(form: Form, slots: Sequence[Slot], given: Sequence[Any], mesh: DeviceMesh) -> None:
    for slot in slots:
        keep_gradient_plain(slot.read(given))
    # One that is written may hold anything so far, and stays each rank's own. So may one that is multiplied by zero.
    ignores_first = form.schema.name in ("addmm", "baddbmm") and form.named(given).get("beta") == 0
    read = [slot.read(given) for slot in slots if not (slot.is_written or (ignores_first and slot.position == 0))]
    if read and mesh.size() > 1:
        check_replicated(form.schema.op, read, mesh)
