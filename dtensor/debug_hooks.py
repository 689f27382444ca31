"""Lets the debugging modes follow what dispatch does. It costs next to nothing while none is active."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from shardmesh.dtensor.layout import Layout
from shardmesh.dtensor.torch_private import Op, is_fake

Context = contextlib.AbstractContextManager[Any]


class Tracer:
    """Each method gives a context that is entered around the event."""

    def op(self, op: Op, values: Sequence[Any]) -> Context:
        raise NotImplementedError

    def redistribution(self, source: Layout, target: Layout) -> Context:
        raise NotImplementedError


class _ActingFor(threading.local):
    """Set by code that communicates for a module outside its forward and backward, as FSDP does."""

    module: nn.Module | None = None


acting_for = _ActingFor()
# Not local to a thread: on CUDA, autograd may run the backward pass in threads of its own.
tracers: list[Tracer] = []


@contextlib.contextmanager
def on_behalf_of(module: nn.Module) -> Iterator[None]:
    outer, acting_for.module = acting_for.module, module
    try:
        yield
    finally:
        acting_for.module = outer


@contextlib.contextmanager
def traced(tracer: Tracer) -> Iterator[None]:
    tracers.append(tracer)
    try:
        yield
    finally:
        tracers.remove(tracer)


@contextlib.contextmanager
def report(event: str, like: Tensor, *details: Any) -> Iterator[None]:
    """Tell the tracers of an event, unless it is only the compiler's rehearsal on fake tensors."""
    with contextlib.ExitStack() as stack:
        for tracer in () if is_fake(like) else tuple(tracers):
            stack.enter_context(getattr(tracer, event)(*details))
        yield
