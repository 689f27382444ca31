"""Ops that cut a dim into runs or join runs into one: slice, split, cat, stack and pad.

A dim whose sections are each split alike, such as a fused QKV output, comes apart and together without communication.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from shardmesh.dtensor.propagation.notation import Meta, Rule, factors, terms
from shardmesh.dtensor.propagation.piece import Piece
from shardmesh.dtensor.propagation.registry import Answer, aten_ops, rule
from shardmesh.dtensor.rules.blocks import aten
from shardmesh.dtensor.rules.views import rearranged, with_copies

_MOST_SECTIONS = 16


def _along(x: Meta, dim: int, name: str) -> list[str]:
    return [name if other == x.dim(dim) else kept for other, kept in enumerate(x.names())]


def _sectioned(indices: Sequence[int]) -> str:
    return "(" + " | ".join(f"unit block{index}" for index in indices) + ")"


def _section_sizes(lengths: Sequence[int]) -> dict[str, int]:
    unit = math.gcd(*map(int, lengths))
    return {"unit": unit, **{f"block{index}": int(length) // unit for index, length in enumerate(lengths)}}


def _runs(x: Meta, dim: int, runs: Sequence[tuple[int, int]], local: Any) -> Rule:
    """The rule for taking runs of a dim. `local` is used if they are whole sections, and gets a unit's local share."""
    lengths = x.sections[dim]
    edges = [0, *itertools.accumulate(lengths)] if 1 < len(lengths) <= _MOST_SECTIONS else []
    if not edges or not all(start < stop and start in edges and stop in edges for start, stop in runs):
        return rearranged(terms([_along(x, dim, "_")], [_along(x, dim, "_")] * len(runs)))
    sizes = _section_sizes(lengths)
    outputs = [_along(x, dim, _sectioned(range(edges.index(start), edges.index(stop)))) for start, stop in runs]

    def scaled(piece: Piece, x: Tensor) -> Any:
        return local(piece, x, lambda n: n // sizes["unit"] * piece.size("unit"))

    return rearranged(terms([_along(x, dim, _sectioned(range(len(lengths))))], outputs), sizes=sizes, local=scaled)


@rule(*with_copies("slice.Tensor"))
def slice_(x: Meta, dim: int, start: int | None, end: int | None, step: int, *, results: list[Tensor]) -> Rule:
    length = results[0].shape[dim]
    if step == 1 and length == x.shape[dim]:
        return rearranged("*d -> *d")
    first = max(start + x.shape[dim], 0) if start is not None and start < 0 else start or 0
    if step > 1 and first < step and length * step == x.shape[dim]:  # One of each `step`, as of interleaved features.
        text = terms([_along(x, dim, "(n step)")], [_along(x, dim, "n")])
        return rearranged(text, sizes={"step": step}, whole="step", local=lambda p, x: p.call(start=first, end=None))
    run = (first, first + length if step == 1 else first)
    return _runs(x, dim, [run], lambda piece, x, local: piece.call(start=local(run[0]), end=local(run[1])))


@rule(*with_copies("split.Tensor split_with_sizes"), *aten_ops("unsafe_split.Tensor unsafe_split_with_sizes"))
def split(x: Meta, *, dim: int, op: Any, results: list[Tensor]) -> Rule:
    lengths = [result.shape[dim] for result in results]
    form = aten.split_with_sizes_copy if "_copy" in op.name() else aten.split_with_sizes
    if len(lengths) == 1:
        return rearranged("*d -> *d", local=lambda piece, x: form(x, [x.shape[dim]], dim))
    runs = list(itertools.pairwise([0, *itertools.accumulate(lengths)]))
    return _runs(x, dim, runs, lambda piece, x, local: form(x, [local(length) for length in lengths], dim))


@rule(aten.narrow_copy)
def narrow_copy(x: Meta, dim: int) -> Rule:
    return rearranged("*pre n *post -> *pre _ *post", at={"n": dim})


@rule(aten.cat)
def cat(tensors: list[Meta], dim: int) -> Answer:
    real = [x for x in tensors if x.shape != (0,)]  # Torch lets an empty vector join tensors of any shape.
    if not real:
        return None
    lengths, parts = [x.shape[dim] for x in real], max(x.parts[dim] for x in real)
    has_no_sections = all(len(x.sections[dim]) == 1 for x in real)
    plain = parts > 1 and len(real) <= _MOST_SECTIONS and 0 not in lengths and has_no_sections
    if len(real) == 1:
        names, joined, sizes = ["n"], "n", {}
    elif plain and (math.gcd(*map(int, lengths)) % parts == 0 or len(set(map(int, lengths))) == 1):
        names = [_sectioned([index]) for index in range(len(real))]
        joined, sizes = _sectioned(range(len(real))), _section_sizes(lengths)
    else:
        names, joined, sizes = ["_"] * len(real), "_", {}
    each = iter(names)
    inputs = ["?" if x.shape == (0,) else _along(x, dim, next(each)) for x in tensors]
    together = [index for index, x in enumerate(tensors) if x.shape != (0,)]
    return factors(terms(inputs, [_along(real[0], dim, joined)]), sizes=sizes, linear=[together], copies=True)


@rule(aten.stack)
def stack(tensors: list[Meta], dim: int) -> Rule:
    dims = tensors[0].names()
    at = dim % (len(dims) + 1)
    text = terms([dims] * len(tensors), [[*dims[:at], "_", *dims[at:]]])
    return factors(text, linear=[range(len(tensors))], copies=True)


@rule(aten.constant_pad_nd)
def pad(x: Meta, pad: Sequence[int], value: float) -> Rule:
    padded = [x.ndim - 1 - index // 2 for index, amount in enumerate(pad) if amount != 0]
    dims = ["_" if dim in padded else name for dim, name in enumerate(x.names())]
    # Torch refuses to leave a dim that `pad` reaches empty, even if it adds nothing there.
    return factors(terms([dims], [dims]), nonempty=" ".join(dims[x.ndim - len(pad) // 2 :]), linear=[0] * (value == 0))


@rule(aten.slice_scatter)
def slice_scatter(x: Meta, src: Meta, dim: int) -> Rule:
    dims = _along(x, dim, "_")
    return factors(terms([dims, dims], [dims]), linear=[(0, 1)], copies=True)


@rule(aten.select_scatter)
def select_scatter(x: Meta, src: Meta, dim: int) -> Rule:
    dims = _along(x, dim, "_")
    return factors(terms([dims, [name for name in dims if name != "_"]], [dims]), linear=[(0, 1)], copies=True)
