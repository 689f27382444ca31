"""Where shardmesh has code of its own for a GPU, this stands in for that code."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from shardmesh.parallel.compiling import CompiledForward
from shardmesh.parallel.context.ring.attention import RingAttention
from shardmesh.parallel.estimation.streams import Replacement
from shardmesh.parallel.expert.compute import grouped, swiglu
from shardmesh.parallel.expert.travel import moves, trip
from shardmesh.parallel.graphs import replay
from shardmesh.parallel.hardware.profile import DeviceProfile, Kernel
from shardmesh.parallel.logits.slices import Vocabulary
from shardmesh.parallel.matmul import fp8, products
from shardmesh.parallel.recompute import fitting
from shardmesh.parallel.simulation.fake import FakeDevice
from shardmesh.parallel.training import memory

# Entering compiled code costs the host as much as this many ops.
_ENTRY = 20


def compiler(device: FakeDevice) -> Iterator[Replacement]:
    fusion, usual_call, usual_encode = device.fusion, CompiledForward.__call__, fp8.Fp8Product.encode
    usual_storages = fitting._storages

    def compiled(owner: object, repeats: bool, function: Callable[[], Any]) -> Any:
        device.recording.ops += _ENTRY
        return fusion.compiled(owner, repeats, function)

    def block(forward: CompiledForward, *args: Any, **kwargs: Any) -> Any:
        return compiled(forward, forward.repeats_pointwise, lambda: usual_call(forward, *args, **kwargs))

    def of_logits(words: Vocabulary, function: Callable[..., Tensor], x: Tensor) -> Callable[..., Tensor]:
        return (lambda *args: compiled(function, False, lambda: function(*args))) if words.is_compiled else function

    def encode(product: fp8.Fp8Product, *args: Any) -> Any:
        if not product.is_compiled:
            return usual_encode(product, *args)
        return compiled(usual_encode, False, lambda: usual_encode(product, *args))

    def eager(function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            with fusion.eagerly():
                return function(*args, **kwargs)

        return run

    def storages(tensors: Iterable[Tensor]) -> dict[int, int]:
        sizes: dict[int, int] = {}
        for x in tensors:
            virtual = device.block_of(x).virtual if type(x) is Tensor else None
            sources = [storage for storage, _ in virtual.sources.values()] if virtual else None
            sizes |= usual_storages([x]) if sources is None else {each.data_ptr(): each.nbytes() for each in sources}
        return sizes

    yield fitting, "_storages", storages
    yield CompiledForward, "__call__", block
    yield Vocabulary, "kernel", of_logits
    yield fp8.Fp8Product, "encode", encode
    yield from ((trip.Trip, name, eager(getattr(trip.Trip, name))) for name in ("forward", "backward"))
    yield RingAttention, "backward", staticmethod(eager(RingAttention.backward))


def kernels(device: FakeDevice) -> Iterator[Replacement]:
    def one_pass(*tensors: Tensor | None) -> None:
        given = [x for x in tensors if x is not None]
        device.fusion.need(given, for_good=True)
        device.launch(Kernel("strided", 0, sum(x.nbytes for x in given)))

    def spread(x: Tensor, *args: Any) -> Tensor:
        one_pass(x, out := moves.spread(x, *args))
        return out

    def collect(x: Tensor, places: Tensor, out: Tensor | None = None, scale: float = 1.0) -> Tensor:
        one_pass(x, out := x.new_empty(len(places), x.shape[1]) if out is None else out)
        return out

    yield products, "_can_widen", lambda a, dtype: dtype == torch.float32 and a.itemsize == 2
    yield grouped, "_has_kernel", grouped.suits_kernel
    yield grouped, "can_use_fp8", lambda *_: False
    yield swiglu, "_kernels", lambda _: SimpleNamespace(run=one_pass)
    yield trip, "spread", spread
    yield trip, "collect", collect


def device_itself(device: FakeDevice, profile: DeviceProfile) -> Iterator[Replacement]:
    def captured(step: Callable[..., Any], warmup: int) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            device.recording.mark()
            device.recording.is_replayed = True
            try:
                return step(*args, **kwargs)
            finally:
                device.recording.is_replayed = False

        return run

    yield replay, "_captured", captured
    yield memory, "capacity", lambda _: profile.memory
    yield memory, "_allocated", lambda _: device.timeline.allocated
