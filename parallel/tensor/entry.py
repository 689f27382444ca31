"""The way into a region: one gather and one gradient reduction, however many layers read the input.

Column-parallel layers each yield a term of their input's gradient. So a whole input gets a *twin*: the same
memory under a second autograd edge, whose gradient counts as a pending sum. The layers read the twin and all other
code reads the tensor itself, so both kinds of gradient stay right, whatever the model does in between.
"""

from __future__ import annotations

import weakref
from collections import deque
from dataclasses import dataclass
from typing import Any

import torch

from shardmesh.dtensor import DeviceMesh, DTensor, Partial, Placement, Shard
from shardmesh.dtensor.layout import Layout
from shardmesh.parallel.tensor import private
from shardmesh.parallel.tensor.carry import (
    PENDING,
    WHOLE,
    can_be_plain,
    carry,
    gradient_layout,
    is_simple,
    layout_of,
    moved,
    placed,
)
from shardmesh.parallel.tensor.step import Step


class Terms:
    """The input gradient's terms, summed here so that the last layer can start the reduction at once.

    The collective then runs under that layer's weight-gradient matmul.
    """

    def __init__(self, target: Layout) -> None:
        self.target = target
        self.expected = 0
        self._clear()

    def _clear(self) -> None:
        self._pass: int | None = None
        self._arrived = 0
        self._total: Any = None
        self._reduction: tuple[torch.Tensor, Any] | None = None

    def add(self, term: torch.Tensor) -> None:
        if self._pass != private.backward_pass():  # An earlier pass may have stopped short of the input.
            self.take()
            self._pass = private.backward_pass()
        self._total = term if self._total is None else self._total.add_(term)
        self._arrived += 1
        if self._arrived == self.expected:
            self._reduction = self._start_reduction(self._total)

    def _start_reduction(self, total: torch.Tensor) -> tuple[torch.Tensor, Any]:
        group, placement = self.target.mesh.group(0), self.target.placements[0]
        if not isinstance(placement, Shard):
            return total, group.all_reduce(total, async_op=True)
        shape = self.target.local_shape
        by_rank = total.view(shape[: placement.dim].numel(), group.size, -1).transpose(0, 1).contiguous()
        self._total, result = by_rank, total.new_empty(shape)
        return result, group.reduce_scatter(result.view(1, *by_rank.shape[1:]), by_rank, async_op=True)

    def take(self) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        """The reduced gradient if every layer gave its term, or else the pending sum of those that did."""
        reduced, pending = None, self._total
        if self._reduction is not None:
            (reduced, handle), pending = self._reduction, None
            handle.wait()
        current = self._pass == private.backward_pass()
        self._clear()
        return (reduced, pending) if current else (None, None)


class _Enter(torch.autograd.Function):
    """Forward: an all-gather, if the input is split. Backward: a reduce-scatter if so, or else an all-reduce."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, source: Layout, terms: Terms | None) -> tuple[torch.Tensor, torch.Tensor]:
        ctx.set_materialize_grads(False)
        ctx.source, ctx.terms, ctx.was_plain = source, terms, not isinstance(x, DTensor)
        whole = moved(x, source, placed(source, WHOLE), plain=True)
        return whole, whole.detach()

    @staticmethod
    def backward(ctx: Any, whole: torch.Tensor | None, pending: torch.Tensor | None) -> tuple[Any, ...]:
        target, result = gradient_layout(ctx.source), None
        if ctx.terms is not None:
            result, unreduced = ctx.terms.take()
            pending = _plus(pending, unreduced)
        if pending is not None:
            result = _plus(result, carry(pending, placed(target, PENDING), target, plain=True))
        if whole is not None:
            result = _plus(result, carry(whole, layout_of(whole, target.mesh, WHOLE), target, plain=True))
        return None if result is None else carry(result, target, target, ctx.was_plain), None, None


def _plus(a: torch.Tensor | None, b: torch.Tensor | None) -> torch.Tensor | None:
    return a if b is None else b if a is None else a + b


class _Entry:
    """The twin of one tensor, kept no longer than that tensor lives."""

    def __init__(self, x: torch.Tensor, facts: tuple[Any, ...], twin: torch.Tensor, terms: Terms | None) -> None:
        # The callback holds the list and not the entry, so that no cycle delays freeing the twin.
        held = self.held = [(twin, terms)]
        self.tensor = weakref.ref(x, lambda _: held.clear())
        self.facts = facts
        self.readers: set[int] = set()


# A few are enough for layers that take turns at several inputs, as in cross attention.
_recent: deque[_Entry] = deque(maxlen=4)


def _facts(x: torch.Tensor, mesh: DeviceMesh, given: Placement) -> tuple[Any, ...]:
    return mesh, given, private.version(x), x.requires_grad and torch.is_grad_enabled()


def _enter(x: torch.Tensor, source: Layout) -> tuple[torch.Tensor, torch.Tensor, Terms | None]:
    """`x` whole and plain, its twin, and where the terms of the twin's gradient may be left."""
    if not (x.requires_grad and torch.is_grad_enabled()):
        whole = moved(x, source, placed(source, WHOLE), plain=True)
        return whole, whole.detach(), None
    target = gradient_layout(source)
    overlap = is_simple(target) and not torch.compiler.is_compiling() and x.numel() > 0
    terms = Terms(target) if overlap else None
    return *_Enter.apply(x, source, terms), terms


def twin_of(x: torch.Tensor, mesh: DeviceMesh, given: Placement, reader: int) -> tuple[torch.Tensor, Terms | None]:
    """The twin that the column-parallel layer numbered `reader` reads in place of `x`."""
    facts = _facts(x, mesh, given)
    for entry in reversed(_recent):
        if entry.tensor() is x:
            # A layer that comes again is in a later forward pass, and a reused buffer may hold other data by then.
            if entry.facts == facts and reader not in entry.readers and (entry.readers or not private.is_watched(x)):
                entry.readers.add(reader)
                return entry.held[0]
            break
    source = layout_of(x, mesh, given)
    if isinstance(x, DTensor) and source.placements[0].is_replicate():
        twin, terms = carry(x, source, placed(source, WHOLE), plain=True, pending=True), None
    else:
        _, twin, terms = _enter(x, source)
    if not x.is_inference():  # Nothing would tell of a change in place.
        _recent.append(_Entry(x, facts, twin, terms))
        _recent[-1].readers.add(reader)
    return twin, terms


def hand_over(x: torch.Tensor, source: Layout, placement: Placement, plain: bool) -> torch.Tensor:
    """Give a value to the model's own code: plain if asked and if its shards are even, and else as a DTensor."""
    target = placed(source, placement)
    if plain and placement.is_replicate() and source.placements[0].is_shard() and x.requires_grad:
        # Column-parallel layers may follow; through the twin their gradients need only a reduce-scatter.
        whole, twin, terms = _enter(x, source)
        _recent.append(_Entry(whole, _facts(whole, source.mesh, WHOLE), twin, terms))
        return whole
    return carry(x, source, target, plain and can_be_plain(target))


@dataclass(frozen=True)
class Convert(Step):
    """Place one value as `wanted`, or as it is if that is None. A plain input is placed as `given`."""

    given: Placement
    wanted: Placement | None
    plain: bool

    def run(self, x: torch.Tensor) -> torch.Tensor:
        source = layout_of(x, self.mesh, self.given)
        held = source.placements[0]
        wanted = self.wanted or held
        if any(isinstance(p, Partial) and p.reduce_op != "sum" for p in (held, wanted)):
            x = x if isinstance(x, DTensor) else DTensor.from_local(x, self.mesh, [held])
            x = x.redistribute(placements=[wanted])
            return x.to_local() if self.plain and can_be_plain(x._layout) else x
        return hand_over(x, source, wanted, self.plain)
