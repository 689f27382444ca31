"""Running a program on fake tensors, with the CPU standing for the GPU.

They are plain CPU tensors whose kernels are skipped. Torch's `FakeTensor` would not do: libraries take it for a sign
of tracing and choose other code, as transformers does by building a mask that eager attention never has.

Small tensors that do not depend on a fake one are really computed, since models branch on masks and positions and
optimizers read their step counts. The rest have no values, and asking for one raises.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, UntypedStorage

from shardmesh.dtensor.call_site import call_site
from shardmesh.dtensor.nested import found, mapped
from shardmesh.dtensor.propagation.schema import Schema, schema_of
from shardmesh.dtensor.torch_private import DispatchMode, Op, decompose, is_composite
from shardmesh.parallel.analysis.shapes import Given, Outcome, Spec, infer, meta_result
from shardmesh.parallel.hardware.profile import Kernel
from shardmesh.parallel.simulation import costs
from shardmesh.parallel.simulation import torch_private as private
from shardmesh.parallel.simulation.fusion import Fusion, Virtual, bytes_in
from shardmesh.parallel.simulation.recording import COMPUTE, Recording
from shardmesh.parallel.simulation.timeline import Block, MemoryTimeline
from shardmesh.parallel.torch_private import has_saved_tensor_hooks

aten = torch.ops.aten

USE_MESH_DEVICE = 'in an estimate the CPU stands for the GPU: write mesh.device for "cuda", and leave out torch.cuda'

# The largest results that are computed. Token ids and masks get more room than floats, of which there are many.
_MOST_FLOAT_BYTES = 64 << 10
_MOST_OTHER_BYTES = 16 << 20

_BLANK = {"empty", "empty_strided", "empty_permuted", "empty_like", "new_empty", "new_empty_strided"}
_READS_NO_VALUES = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
_OVERWRITES = {"copy_", "fill_", "zero_", "random_"}
_UNMARKED_VIEWS = {"_unsafe_view", "set_"}
# Our own ops that are one kernel on a GPU. The others are run, to see what they call.
_ONE_KERNEL = {"scaled_matmul", "turn"}
# The Python functions that torch puts before a mode's own.
_CALLS_ON_THE_WAY = 5


def _resizes(schema: Schema) -> bool:
    return schema.name in ("resize_", "resize_as_") or bool(schema.outs)


def _is_view(schema: Schema) -> bool:
    return (schema.is_view or schema.is_view_in_place or schema.name in _UNMARKED_VIEWS) and not _resizes(schema)


def _is_small(spec: Spec) -> bool:
    return spec.nbytes <= (_MOST_FLOAT_BYTES if spec.dtype.is_floating_point else _MOST_OTHER_BYTES)


class FakeDevice(DispatchMode):
    """Enters each storage in the timeline, and each kernel in the recording.

    Attributes:
        flops: Of all kernels so far.
        model_flops: The same without recomputation, as a utilization counts them.
    """

    supports_higher_order_operators = True  # To refuse them in our own words.

    def __init__(self, timeline: MemoryTimeline) -> None:
        super().__init__()
        self.timeline, self.recording = timeline, Recording()
        self.fusion = Fusion(timeline, self.block_of, self.launch)
        self.flops, self.model_flops = 0, 0.0
        self._workspace = Block("workspace")
        self._new: list[Tensor] = []  # What the running op has made.

    def block_of(self, tensor: Tensor) -> Block:
        storage = tensor.untyped_storage()
        if (block := self.timeline.find(storage)) is None:
            # It came from outside. A wrapped number or a step count would stay on the host, as would the rest of
            # a data set that this is a batch of.
            nbytes = min(tensor.nbytes, storage.nbytes()) if tensor.ndim else 0
            block = self.timeline.follow(storage, Block("other", has_values=True), nbytes)
        return block

    @contextmanager
    def running(self) -> Iterator[None]:
        """Enter the mode, and take over the methods that reach memory without passing it."""
        real_resize = UntypedStorage.resize_

        def resize(storage: UntypedStorage, nbytes: int) -> UntypedStorage:
            if (block := self.timeline.find(storage)) is not None:
                block.kind = "fsdp buffers"
                self.timeline.resize(block, nbytes)
            return real_resize(storage, nbytes) if storage.resizable() or nbytes > storage.nbytes() else storage

        def guarded(name: str) -> Any:
            real = getattr(Tensor, name)

            def read(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
                if tensor.is_cpu and tensor.numel() and not self.block_of(tensor).has_values:
                    self._lacks_values(f"{name}()", [tensor])
                return real(tensor, *args, **kwargs)

            return mock.patch.object(Tensor, name, read)

        with mock.patch.object(UntypedStorage, "resize_", resize), guarded("tolist"), guarded("numpy"), self:
            yield

    def _lacks_values(self, what: object, tensors: list[Tensor]) -> None:
        """If it returns, it has given these tensors values."""
        raise RuntimeError(
            f"{what} at {call_site()} needs the values of a tensor, and an estimate has none for what is large or "
            "comes from the weights. Leave out logging and checks, such as loss.item(), and give a fixed size to "
            "whatever has a shape that depends on the data, such as an expert's share of the tokens"
        ) from None

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs, recording = kwargs or {}, self.recording
        # Our own calls are not the program's, and compiled code makes none.
        recording.counts_calls = False
        recording.calls = max(recording.calls - _CALLS_ON_THE_WAY, 0)
        try:
            return self._dispatch(op, types, args, kwargs)
        finally:
            recording.counts_calls = self.fusion.owner is None

    def _dispatch(self, op: Any, types: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        if not isinstance(op, Op):
            raise NotImplementedError(
                f"{op} at {call_site()} needs the compiler, which an estimate does not run; for attention, "
                "estimate with scaled_dot_product_attention"
            )
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # A DTensor goes first, and its local ops come back here.
        if op.namespace == "shardmesh" and op.overloadpacket.__name__ not in _ONE_KERNEL:
            self.fusion.need(found(args))
            with self.fusion.eagerly(), self:
                self.recording.counts_calls = True
                return private.run_own_kernel(op, args, kwargs)
        if torch.is_inference_mode_enabled() and is_composite(op):
            with self:
                return decompose(op)(*args, **kwargs)
        schema = schema_of(op)
        if _is_view(schema):
            self.recording.views += self.fusion.owner is None
            return op(*args, **kwargs)
        tensors = found((args, kwargs))
        device = kwargs.get("device")
        if not tensors and device is None:
            return op(*args, **kwargs)
        if device.type == "meta" if device is not None else any(x.is_meta for x in tensors):
            return meta_result(op, args, kwargs)
        if schema.name not in _BLANK and schema.name not in _READS_NO_VALUES:
            if any(x.is_meta for x in tensors):
                return op(*args, **kwargs)
        elif tensors and tensors[0].is_meta:
            tensors = []
        _check_supported(op, tensors, device)
        return self._run(op, schema, args, kwargs, tensors)

    def _run(self, op: Op, schema: Schema, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        blocks = [self.block_of(x) for x in tensors]
        named = dict(zip(schema.names, args, strict=False)) | kwargs
        written = found([named.get(name) for name in schema.written])
        if schema.name in _OVERWRITES and _fills_its_storage(args[0]) and _is_small(Spec.of(args[0])):
            blocks[0].has_values = True
        known = schema.name in _READS_NO_VALUES or all(block.has_values for block in blocks)
        # The shards that FSDP offloads are marked as the host's, and so is whatever is computed from them alone.
        sized = [block for block, x in zip(blocks, tensors, strict=True) if x.ndim] or blocks
        on_host = bool(kwargs.get("pin_memory") or (sized and all(block.on_host for block in sized)))
        if kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}

        only_writes = schema.written and not _resizes(schema) and not private.returns_new(op)
        only_writes = only_writes or op is aten.addmm.dtype_out  # Torch 2.11 cannot run it on meta.
        outcome = None if only_writes else self._infer(op, schema, args, kwargs, known)
        known = known or all(block.has_values for block in blocks)
        computes = known and schema.name not in _BLANK and (outcome is None or self._is_worth_computing(outcome.new))
        for given in () if outcome is None else found(outcome.result, Given):
            self._fit(tensors[given.place], given.spec)
        if computes:
            result = op(*args, **kwargs)
        elif outcome is None:
            result = kwargs.get("out", args[0]) if private.returns_any(op) else None
        else:
            result = mapped(lambda x: x.fake() if type(x) is Spec else tensors[x.place], outcome.result, Spec | Given)
        for x in written:
            self.block_of(x).has_values = computes

        for x in found(result):
            if self.timeline.find(x.untyped_storage()) is None:
                self._new.append(x)
                self.timeline.follow(x.untyped_storage(), Block(self._kind(), on_host, computes), 0)
        self._account(op, args, named, result, tensors)
        return result

    def _is_worth_computing(self, new: list[Spec]) -> bool:
        return all(map(_is_small, new))

    def _account(self, op: Op, args: Any, named: dict[str, Any], result: Any, tensors: list[Tensor]) -> None:
        """For the memory of an op's new tensors, and for its kernel."""
        schema, new, self._new = schema_of(op), self._new, []
        written = found([named.get(name) for name in schema.written])
        if schema.name in _BLANK or not (new or written):
            self._allocate(new)
            self._note_no_kernel(schema.name)
        elif self.fusion.is_on(self.recording.stream == COMPUTE) and costs.can_fuse(schema.name):
            self._fuse(schema.name, tensors, new, written)
        else:
            self.fusion.need(tensors)
            # Without a mode, autograd adds a gradient to the one before in place.
            is_sum = op is aten.add.Tensor and self._kind() == "temporary" and self.timeline.phase == "backward"
            self._allocate(new, may_peak=not is_sum)
            self._charge(op, args, named, result, written, [self.block_of(x) for x in (*tensors, *new) if x.ndim])

    def _allocate(self, tensors: list[Tensor], may_peak: bool = True) -> None:
        for x in tensors:
            self.timeline.resize(self.block_of(x), x.untyped_storage().nbytes(), may_peak)

    def _note_no_kernel(self, name: str) -> None:
        self.recording.views += 1
        # An optimizer's step counts are on the host.
        if name == "_local_scalar_dense" and self.timeline.phase != "optimizer":
            self.recording.sync()

    def _fuse(self, name: str, tensors: list[Tensor], new: list[Tensor], written: list[Tensor]) -> None:
        """A result that is smaller than an input ends a kernel, and so does a write to a real tensor."""
        sources = self.fusion.sources([] if name in _READS_NO_VALUES else tensors)
        most, real = max((x.numel() for x in tensors), default=0), []
        can_repeat = name != "cat" and all(v.can_repeat for x in tensors if (v := self.block_of(x).virtual))
        for x in new or written:
            block, is_whole = self.block_of(x), x.numel() >= most and not costs.only_picks(name)
            if (is_whole or name in _READS_NO_VALUES) if new else (block.virtual is not None and not block.nbytes):
                block.virtual = Virtual(self.fusion.owner, x.untyped_storage().nbytes(), sources, can_repeat)
            else:
                block.virtual = None
                real.append(x)
        self._allocate(real if new else [])
        if nbytes := sum(map(costs.span, real)):
            self.launch(Kernel("strided", 0, nbytes + (nbytes if costs.only_picks(name) else bytes_in(sources))))

    def launch(self, kernel: Kernel) -> None:
        self.recording.ops += 1
        self.recording.add("kernel", kernel)

    def _infer(self, op: Op, schema: Schema, args: Any, kwargs: Any, known: bool) -> Outcome | None:
        """None if only running the op can tell what it returns."""
        if op is aten.index.Tensor:
            args = args[0], [part for index in args[1] for part in self._as_positions(index)]
        try:
            return infer(op, args, kwargs)
        except (RuntimeError, NotImplementedError) as error:
            if known:
                return None
            if schema.depends_on_data:
                self._lacks_values(op, found((args, kwargs)))
                return None
            if isinstance(error, NotImplementedError):
                raise NotImplementedError(
                    f"{op} at {call_site()} cannot be estimated, since torch cannot tell the shape of its result; "
                    "give it a kernel for that with torch.library.register_fake"
                ) from error
            raise

    def _as_positions(self, index: Tensor | None) -> tuple[Tensor | None, ...]:
        if index is not None and index.dtype == torch.bool and index.ndim and self.block_of(index).has_values:
            return index.nonzero(as_tuple=True)
        return (index,)

    def _fit(self, tensor: Tensor, spec: Spec) -> None:
        """Resize a tensor as the op that writes to it would."""
        if tensor.shape == spec.shape:
            return
        block = self.block_of(tensor)
        if tensor.storage_offset() * tensor.itemsize + spec.nbytes <= tensor.untyped_storage().nbytes():
            tensor.as_strided_(spec.shape, spec.stride)
            return
        storage = spec.fake().untyped_storage()
        self.timeline.follow(storage, Block(self._kind(), block.on_host), spec.nbytes)
        tensor.set_(storage, 0, spec.shape, spec.stride)

    def _kind(self) -> str:
        phase = self.timeline.phase
        if phase == "forward" or (phase == "backward" and torch.is_grad_enabled()):
            return "activations"
        return "other" if phase == "setup" else "temporary"

    def _charge(
        self, op: Op, args: Any, named: dict[str, Any], result: Any, written: list[Tensor], blocks: list[Block]
    ) -> None:
        name, flops = op.overloadpacket.__name__, costs.flops(op, args, named, result)
        kernel = costs.kernel(op, named, result, written, flops)
        if blocks and all(block.on_host for block in blocks):
            self.recording.add("on_host", Kernel("host_bandwidth", kernel.nbytes, 0))
            return
        crosses = any(block.on_host for block in blocks)
        self.launch(Kernel("host_bandwidth", kernel.nbytes / 2, 0) if crosses else kernel)
        self.flops += flops
        if flops and not (self.timeline.phase == "backward" and (torch.is_grad_enabled() or has_saved_tensor_hooks())):
            # Attention's backward computes its scores again.
            self.model_flops += flops * (0.8 if costs.is_attention(name) and "backward" in name else 1)
        if name in costs.MATMULS:
            self.timeline.resize(self._workspace, costs.CUBLAS_WORKSPACE)
        if nbytes := costs.scratch(name, named):
            self.timeline.borrow(nbytes)


def _fills_its_storage(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()


def _check_supported(op: Op, tensors: list[Tensor], device: torch.device | None) -> None:
    if (device is not None and device.type != "cpu") or not all(x.is_cpu for x in tensors):
        raise RuntimeError(f"{op} at {call_site()} uses a real accelerator; {USE_MESH_DEVICE}")
    if any(x.layout is not torch.strided for x in tensors) or "sparse" in op.name():
        raise NotImplementedError(f"{op} at {call_site()} uses a sparse tensor, whose size an estimate cannot know")
