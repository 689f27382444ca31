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

from shardmesh.dtensor import DeviceMesh, DTensor, Placement, Shard
from shardmesh.dtensor.tensor import local_of
from shardmesh.dtensor.torch_private import version_of
from shardmesh.parallel import torch_private as private
from shardmesh.parallel.tensor.runtime.moves import WHOLE, Move, move_of
from shardmesh.parallel.tensor.runtime.step import Step


class GradientTerms:
    """The input gradient's terms, summed here so that the last layer can start the reduction at once.

    The collective then runs under that layer's weight-gradient matmul.
    """

    expected = 0
    _pass: int | None = None
    _arrived = 0
    _total: Any = None
    _reduction: tuple[torch.Tensor, Any] | None = None

    def __init__(self, way: Move) -> None:
        self.way = way

    def add(self, term: torch.Tensor) -> None:
        """`term` is a new, contiguous tensor with a row for each position."""
        if self._pass != (now := private.backward_pass()):
            self.take()  # An earlier pass may have stopped short of the input.
            self._pass = now
        self._total = term if self._total is None else self._total.add_(term)
        self._arrived += 1
        if self._arrived == self.expected:
            self._reduction = self._start_reduction(self._total)

    def _start_reduction(self, total: torch.Tensor) -> tuple[torch.Tensor, Any]:
        placement, shape = self.way.wanted, self.way.target.local_shape
        send: Any = self.way.send
        if not isinstance(placement, Shard):
            result = total.view(*shape)
            return result, send.start(result, result, True)
        if not send.is_direct:
            outer = shape[: placement.dim].numel()
            self._total = total = total.view(outer, self.way.group.size, -1).transpose(0, 1).contiguous()
        result = total.new_empty(*shape)
        return result, send.start(result, total, True)

    def take(self) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        """The reduced gradient if every layer gave its term, or else the pending sum of those that did."""
        if self._pass is None:
            return None, None
        reduced, pending = None, self._total
        if self._reduction is not None:
            (reduced, handle), pending = self._reduction, None
            handle.wait()
        elif pending is not None:
            pending = pending.view(self.way.source.shape)
        current = self._pass == private.backward_pass()
        self._pass, self._arrived, self._total, self._reduction = None, 0, None, None
        return (reduced, pending) if current else (None, None)


class _Enter(torch.autograd.Function):
    """Forward: an all-gather, if the input is split. Backward: a reduce-scatter if so, or else an all-reduce."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, way: Move, terms: GradientTerms | None) -> tuple[torch.Tensor, torch.Tensor]:
        ctx.set_materialize_grads(False)
        ctx.way, ctx.terms, ctx.was_plain = way, terms, not isinstance(x, DTensor)
        whole = way.raw(x, True)
        return whole, whole.detach()

    @staticmethod
    def backward(ctx: Any, whole: torch.Tensor | None, pending: torch.Tensor | None) -> tuple[Any, ...]:
        way, result = ctx.way, None
        if ctx.terms is not None:
            result, unreduced = ctx.terms.take()
            pending = _plus(pending, unreduced)
        if pending is not None:
            result = _plus(result, way.back_summing(pending, True))
        if whole is not None:
            result = _plus(result, way.back.of_gradient(whole, True))
        return result if result is None or ctx.was_plain else way.back.stay(result, False), None, None


_apply_enter = private.direct_apply(_Enter)


def _plus(a: torch.Tensor | None, b: torch.Tensor | None) -> torch.Tensor | None:
    return a if b is None else b if a is None else a + b


class _Entry:
    """The twin of one tensor, kept no longer than that tensor lives."""

    def __init__(
        self, x: torch.Tensor, facts: tuple[Any, ...], twin: torch.Tensor, terms: GradientTerms | None
    ) -> None:
        # The callback holds the list and not the entry, so that no cycle delays freeing the twin.
        held = self.held = [(twin, terms)]
        self.tensor = weakref.ref(x, lambda _: held.clear())
        self.facts = facts
        self.readers: set[int] = set()


# A few are enough for layers that take turns at several inputs, as in cross attention.
_recent: deque[_Entry] = deque(maxlen=4)


def _facts(x: torch.Tensor, mesh: DeviceMesh, given: Placement) -> tuple[Any, ...]:
    """What must be as it was for a twin to serve. A recomputation may have a backward pass of its own."""
    return mesh, given, version_of(x), x.requires_grad and torch.is_grad_enabled(), private.backward_pass()


def _enter(x: torch.Tensor, way: Move) -> tuple[torch.Tensor, torch.Tensor, GradientTerms | None]:
    """`x` whole and plain, its twin, and where the terms of the twin's gradient may be left."""
    if not (x.requires_grad and torch.is_grad_enabled()):
        whole = way.raw(x, True)
        return whole, whole.detach(), None
    # A tracer's tensors are of other types, and the compiler does its own overlapping.
    is_real = type(local_of(x)) is torch.Tensor
    terms = GradientTerms(way.back_summing) if is_real and way.can_overlap_back else None
    whole, twin = _apply_enter(x, way, terms)
    return whole, twin, terms


def twin_of(
    x: torch.Tensor, mesh: DeviceMesh, given: Placement, reader: int
) -> tuple[torch.Tensor, GradientTerms | None]:
    """The twin that the column-parallel layer numbered `reader` reads in place of `x`."""
    facts = _facts(x, mesh, given)
    for entry in _recent:
        if entry.tensor() is x:
            readers = entry.readers
            # A layer that comes again is in a later forward pass, and a reused buffer may hold other data by then.
            if entry.facts == facts and reader not in readers and (readers or not private.is_watched(x)):
                readers.add(reader)
                return entry.held[0]
            break
    way = move_of(x, mesh, given, WHOLE)
    if isinstance(x, DTensor) and way.send is None:
        twin, terms = way(x, True, pending=True), None
    else:
        _, twin, terms = _enter(x, way)
    if not x.is_inference():  # Nothing would tell of a change in place.
        _recent.appendleft(entry := _Entry(x, facts, twin, terms))
        entry.readers.add(reader)
    return twin, terms


def hand_over(x: torch.Tensor, way: Move, plain: bool) -> torch.Tensor:
    """Give a value to the model's own code: plain if asked and if its shards are even, and else as a DTensor."""
    if plain and way.gathers and x.requires_grad:
        # Column-parallel layers may follow; through the twin their gradients need only a reduce-scatter.
        whole, twin, terms = _enter(x, way)
        _recent.appendleft(_Entry(whole, _facts(whole, way.source.mesh, WHOLE), twin, terms))
        return whole
    return way(x, plain and way.can_be_plain)


@dataclass(frozen=True)
class Convert(Step):
    """Place one value as `wanted`, or as it is if that is None. A plain input is placed as `given`."""

    given: Placement
    wanted: Placement | None
    plain: bool

    def run(self, x: torch.Tensor) -> torch.Tensor:
        if isinstance(x, DTensor) and x.device_mesh.ndim > 1 and x.device_mesh.group(-1) is self.mesh.group(0):
            # Its other axes split a batch's rows, as between the modules of `parallelize`, so it stays a DTensor.
            return x.redistribute(placements=[*x.placements[:-1], self.wanted or x.placements[-1]])
        way = move_of(x, self.mesh, self.given, self.wanted)
        if way.has_other_reduction:
            x = x if isinstance(x, DTensor) else DTensor.from_local(x, self.mesh, [way.held])
            x = x.redistribute(placements=[way.wanted])
            return x.to_local() if self.plain and way.can_be_plain else x
        if not self.plain:
            way.confirm_even(x)
        return hand_over(x, way, self.plain)
