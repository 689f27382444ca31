"""Deals a model's blocks out to stages, and gives each parameter the stages that use it. Nothing here communicates."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from torch import nn

from shardmesh.parallel.analysis.flops import flops_of
from shardmesh.parallel.analysis.trace import Call, Trace
from shardmesh.parallel.errors import PlanError


class Stages(NamedTuple):
    """By their names: each block's stage, in the order of their calls, and each parameter's stages."""

    count: int  # type: ignore[assignment]
    of_blocks: dict[str, int]
    of_parameters: dict[str, tuple[int, ...]]
    shares: list[float]  # Of the example's FLOPs.


class _Piece:
    """A block with the code that leads up to it, or the code before the first block or after the last."""

    def __init__(self, block: str | None) -> None:
        self.block, self.flops = block, 0.0
        self.parameters: dict[str, None] = {}


def plan_stages(
    model: nn.Module, trace: Trace, blocks: Sequence[str], count: int, sizes: Sequence[int] | None, room: float
) -> Stages:
    """`sizes` are the blocks that the user gives each stage, and `room` the bytes of weights that one may hold."""
    pieces = _pieces(model, trace, blocks)
    if sizes is None:
        nbytes = {name: _bytes_in_training(x) for name, x in model.named_parameters()}
        weights = [sum(nbytes[name] for name in piece.parameters) for piece in pieces]
        sizes = balanced([piece.flops for piece in pieces], weights, count, room)
    elif sum(sizes) != len(blocks):
        raise PlanError(f"stages={list(sizes)} deals out {sum(sizes)} blocks, but this model has {len(blocks)}")
    places = [0, *(stage for stage, size in enumerate(sizes) for _ in range(size)), count - 1]
    used, flops = defaultdict(set), [0.0] * count
    for piece, stage in zip(pieces, places, strict=True):
        flops[stage] += piece.flops
        for name in piece.parameters:
            used[name].add(stage)
    of_blocks = {piece.block: stage for piece, stage in zip(pieces, places, strict=True) if piece.block is not None}
    of_parameters = {name: tuple(sorted(used[name])) for name, _ in model.named_parameters()}
    return Stages(count, of_blocks, of_parameters, [each / (sum(flops) or 1) for each in flops])


def _bytes_in_training(parameter: nn.Parameter) -> int:
    """With a gradient, and the two moments of an optimizer such as AdamW."""
    return parameter.numel() * parameter.itemsize * (4 if parameter.requires_grad else 1)


def _pieces(model: nn.Module, trace: Trace, blocks: Sequence[str]) -> list[_Piece]:
    names = {id(x): name for name, x in model.named_parameters()}
    around = {inner: name for name in blocks for inner, _ in model.get_submodule(name).named_modules(prefix=name)}
    called = list(dict.fromkeys(around[call.name] for call in trace.calls if call.name in around))
    first, last, of_block = _Piece(None), _Piece(None), {name: _Piece(name) for name in blocks}
    upcoming, following = first, dict(zip(called, [*map(of_block.get, called[1:]), last], strict=False))
    seen: set[Call] = set()
    for op in trace.ops:
        block = [None, *(around[call.name] for call in op.call.lineage() if call.name in around)][-1]
        piece = upcoming if block is None else of_block[block]
        upcoming = upcoming if block is None else following[block]  # type: ignore[assignment]
        piece.flops += flops_of(op) * (1 + sum(x.requires_grad for x in op.inputs[-2:]))
        piece.parameters |= dict.fromkeys(x.parameter for x in op.inputs if x.parameter)
        if op.call not in seen and next(op.call.module.children(), None) is None:
            seen.add(op.call)  # A layer runs where it has all its parameters, also those that it did not use.
            piece.parameters |= dict.fromkeys(names[id(x)] for x in model.get_submodule(op.call.name).parameters())
    for name, piece in of_block.items():
        piece.parameters |= dict.fromkeys(names[id(x)] for x in model.get_submodule(name).parameters())
    pieces = [first, *map(of_block.__getitem__, _with_uncalled(blocks, called)), last]
    _place_unused(list(names.values()), pieces)
    return pieces


def _with_uncalled(blocks: Sequence[str], called: list[str]) -> list[str]:
    """A block that the example skips follows the one before it in the model."""
    after: dict[str | None, list[str]] = {None: [], **{name: [name] for name in called}}
    before = None
    for name in blocks:
        if name in after:
            before = name
        else:
            after[before].append(name)
    return [name for names in after.values() for name in names]


def _place_unused(names: list[str], pieces: list[_Piece]) -> None:
    """So does a parameter."""
    homes, before = {name: piece for piece in reversed(pieces) for name in piece.parameters}, pieces[0]
    for name in names:
        before = homes.get(name, before)
        before.parameters[name] = None


def balanced(flops: Sequence[float], weights: Sequence[float], count: int, room: float) -> list[int]:
    """How many of the inner pieces each stage gets. The first piece is the first stage's, and the last the last's.

    As few weights as can be exceed the room; then the slowest stage is as fast as can be; then all are as even.
    """
    work, held, inner = list(accumulate(flops, initial=0.0)), list(accumulate(weights, initial=0.0)), len(flops) - 2

    def loads(stage: int, start: int, stop: int) -> tuple[float, float]:
        start, stop = start + (stage > 0), stop + 1 + (stage == count - 1)
        return work[stop] - work[start], held[stop] - held[start]

    def best(cost, join) -> tuple[float, list[int]]:  # type: ignore[no-untyped-def]
        ends: list[tuple[float, list[int]]] = [(0.0, []), *[(math.inf, [])] * inner]
        for stage in range(count):
            ways = [
                min((join(ends[start][0], cost(*loads(stage, start, stop))), -start) for start in range(stop + 1))
                for stop in range(inner + 1)
            ]
            ends = [(total, [*ends[-start][1], stop + start]) for stop, (total, start) in enumerate(ways)]
        return ends[-1]

    most = max(room, best(lambda _, nbytes: nbytes, max)[0])
    slowest = best(lambda time, nbytes: time if nbytes <= most else math.inf, max)[0]
    scales = work[-1] or 1, 1e3 * held[-1] or 1  # Weights only settle ties.

    def unevenness(time: float, nbytes: float) -> float:
        return (time / scales[0]) ** 2 + (nbytes / scales[1]) ** 2 if time <= slowest and nbytes <= most else math.inf

    return best(unevenness, lambda a, b: a + b)[1]
