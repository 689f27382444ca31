"""Lets the debugging modes follow what dispatch does. It costs next to nothing while none is active."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from shardmesh.dtensor.layout import Layout
from shardmesh.dtensor.torch_private import Op


class Tracer:
    """Each method gives a context that is entered around the event."""

    def op(self, op: Op, values: Sequence[Any]) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def redistribution(self, op: Op | None, source: Layout, target: Layout) -> contextlib.AbstractContextManager[Any]:
        """`op` is what needed it, or None if the user asked for it."""
        return contextlib.nullcontext()


# Not local to a thread: on CUDA, autograd runs the backward pass in threads of its own.
tracers: list[Tracer] = []
_NOTHING = contextlib.nullcontext()


@contextlib.contextmanager
def _all(contexts: list[contextlib.AbstractContextManager[Any]]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        yield


def op(op: Op, values: Sequence[Any]) -> contextlib.AbstractContextManager[Any]:
    return _all([tracer.op(op, values) for tracer in tracers])


def redistribution(op: Op | None, source: Layout, target: Layout) -> contextlib.AbstractContextManager[Any]:
    return _all([tracer.redistribution(op, source, target) for tracer in tracers]) if tracers else _NOTHING
