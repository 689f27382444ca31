"""The notation of sharding rules. `docs/layers/rules.md` is its manual.

A rule says how the dims of an op's inputs and outputs correspond, by naming their factors. It never sees a mesh and
never communicates: `solver.py` turns it into placements.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch

# A dim is sections laid end to end, each a product of factors. Most are one factor. No section means "kept whole".
Dim = tuple[tuple[str, ...], ...]
# The dims of one tensor. None stands for `?`: a tensor of any shape that takes no part in the split.
Term = tuple[Dim, ...] | None


class Mismatch(Exception):
    """The arguments do not fit a rule. The op then runs on whole tensors, which gives its value or torch's error."""


@dataclass(frozen=True)
class Meta:
    """What a rule is told about a tensor: its global `shape`, its `dtype`, and in `parts` each dim's shard count.

    Example:
        >>> @torch.library.custom_op("example::running_sum", mutates_args=())
        ... def running_sum(x: torch.Tensor, dim: int) -> torch.Tensor:
        ...     return x.cumsum(dim)
        >>> @rule(running_sum)
        ... def running_sum_rule(x: Meta, dim: int):
        ...     names = x.names()
        ...     text = " ".join(names)
        ...     return factors(f"{text} -> {text}", whole=names[x.dim(dim)])
        >>> y = running_sum(ones(2, 3, device_mesh=mesh, placements=[Shard(0)]), -1)
        >>> print(y.to_local())
        tensor([[1., 2., 3.]])
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    parts: tuple[int, ...]
    # For each dim, the lengths of the groups and sections that its split keeps apart; none if they are nested.
    sections: tuple[tuple[int, ...], ...]

    @property
    def ndim(self) -> int:
        """The number of dims."""
        return len(self.shape)

    def numel(self) -> int:
        """The number of elements in the whole tensor."""
        return math.prod(self.shape)

    def dim(self, dim: int) -> int:
        """`dim` counted from the front."""
        if not -self.ndim <= dim < self.ndim:
            raise Mismatch
        return dim % self.ndim

    def dims(self, dims: int | Sequence[int] | None) -> list[int]:
        """As a reduction reads its `dim`: nothing stands for all."""
        listed = [dims] if isinstance(dims, int) else dims
        return [self.dim(dim) for dim in listed] if listed and self.ndim else list(range(self.ndim))

    def is_split(self, dims: int | Iterable[int] | None = None) -> bool:
        """Whether ranks hold different parts of any of these dims, by default of any dim."""
        dims = range(self.ndim) if dims is None else [dims] if isinstance(dims, int) else dims
        return self.ndim > 0 and any(self.parts[self.dim(dim)] > 1 for dim in dims)

    def names(self, stem: str = "d") -> list[str]:
        """A factor for each dim, for rules that build their text."""
        return [f"{stem}{dim}" for dim in range(self.ndim)]


@dataclass(frozen=True)
class Rule:
    """See `factors`."""

    text: str
    at: Mapping[str, int]
    sizes: Mapping[str, int]
    reduced: Mapping[str, str]
    whole: frozenset[str]
    nonempty: frozenset[str]
    linear: tuple[tuple[int, ...], ...]
    copies: bool
    addends: tuple[int, ...]
    unread: tuple[int, ...]
    local: Callable[..., Any] | None
    then: Callable[..., Any] | None

    def __str__(self) -> str:
        notes = [f"{op} over {factor}" for factor, op in self.reduced.items()]
        return "; ".join([self.text, *notes, *(f"{factor} whole" for factor in sorted(self.whole))])


def factors(
    text: str,
    *,
    at: Mapping[str, int] | None = None,
    sizes: Mapping[str, int] | None = None,
    summed: str = "",
    reduced: Mapping[str, str] | None = None,
    whole: str = "",
    nonempty: str = "",
    linear: Iterable[int | Sequence[int]] = (),
    copies: bool = False,
    addends: Iterable[int] = (),
    unread: Iterable[int] = (),
    local: Callable[..., Any] | None = None,
    then: Callable[..., Any] | None = None,
) -> Rule:
    """Say how an op's dims correspond, so that it can run on shards. A function under `rule` returns this.

    A factor names a size that dims share, as a letter does in einsum. A matmul is
    `factors("rows inner, inner cols -> rows cols", summed="inner", linear=[0, 1])`.

    Args:
        text: A term for each tensor argument, then one for each output. In a term, `name` is a dim, `*name` any
            number of dims, `_` and `*_` dims that stay whole, and `(a b)` a dim that is a product of factors.
            `?` is a whole tensor of any shape. A dim of size 1 broadcasts.
        at: Where a factor stands that has `*name` on both sides.
        sizes: The sizes of factors that only appear in products.
        summed: Factors that are summed over: an output without one is a pending sum if it is split.
        reduced: The same for other reductions, as factor to "min", "max" or "product".
        whole: Factors that must not be split. So is any that an output lacks and that is not reduced.
        nonempty: Factors of which the kernel cannot take an empty share. A rank that has one skips it.
        linear: The inputs through which a pending sum may pass; a tuple for those that must be pending together.
        copies: The op only copies values, so any pending reduction passes where `linear` says.
        addends: Inputs that are added to a sum, and so must be counted once.
        unread: Inputs of which the op uses only the shape.
        local: Runs in the op's place on each rank, with a `Piece` before the op's arguments.
        then: Takes the outputs, as DTensors, and returns the op's result.

    Example:
        >>> @torch.library.custom_op("example::row_sums", mutates_args=())
        ... def row_sums(x: torch.Tensor) -> torch.Tensor:
        ...     return x.sum(1)
        >>> @rule(row_sums)
        ... def row_sums_rule():
        ...     return factors("rows cols -> rows", summed="cols")
        >>> for split in (Shard(0), Shard(1)):
        ...     print(row_sums(ones(4, 6, device_mesh=mesh, placements=[split])).placements)
        (Shard(dim=0),)
        (Partial('sum'),)
    """
    return Rule(
        text,
        at or {},
        sizes or {},
        {**dict.fromkeys(summed.split(), "sum"), **(reduced or {})},
        frozenset(whole.split()),
        frozenset(nonempty.split()),
        tuple((inputs,) if isinstance(inputs, int) else tuple(inputs) for inputs in linear),
        copies,
        tuple(addends),
        tuple(unread),
        local,
        then,
    )


def terms(inputs: Iterable[Iterable[str] | str], outputs: Iterable[Iterable[str] | str]) -> str:
    """The text of a rule, from a list of dims for each tensor."""
    sides = ([term if isinstance(term, str) else " ".join(term) for term in side] for side in (inputs, outputs))
    return " -> ".join(", ".join(side) for side in sides)


class Bound(NamedTuple):
    """A rule's terms, spelled out for the shapes of one call."""

    inputs: list[Term]
    outputs: list[Term]
    sizes: dict[str, int]

    def size(self, dim: Dim) -> int:
        return sum(math.prod(self.sizes[factor] for factor in section) for section in dim)


def stem(factor: str) -> str:
    """The name that the rule gave: `*batch` is spelled out as `batch.1 batch.0`."""
    return factor.partition(".")[0]


def factors_of(term: Term) -> set[str]:
    return {factor for dim in term or () for section in dim for factor in section}


def bind(rule: Rule, shapes: Sequence[Sequence[int] | None]) -> Bound:
    """Spell a rule out for inputs of these shapes, None being an argument that is no tensor in this call."""
    inputs, outputs = _parse(rule.text)
    if len(inputs) < len(shapes):
        raise ValueError(
            f"the rule {rule.text!r} has {len(inputs)} input terms, but the op takes {len(shapes)} tensors"
        )
    lengths: dict[str, int] = {}
    spelled = [
        None if shape is None else _spell(tokens, _lengths(tokens, len(shape), rule.at, lengths))
        for tokens, shape in zip(inputs, shapes, strict=False)
    ]
    sizes = dict(rule.sizes)
    for term, shape in zip(spelled, shapes, strict=True):
        for dim, size in zip(term or (), shape or (), strict=term is not None):
            if len(dim) == 1 and len(dim[0]) == 1 and sizes.get(dim[0][0], 1) == 1:
                sizes[dim[0][0]] = size
    bound = Bound([], [_spell(tokens, lengths) for tokens in outputs], sizes)
    for term, shape in zip(spelled, shapes, strict=True):
        bound.inputs.append(term and tuple(_fitted(bound, *pair) for pair in zip(term, shape or (), strict=True)))
    return bound


def _fitted(bound: Bound, dim: Dim, size: int) -> Dim:
    unknown = [factor for section in dim for factor in section if factor not in bound.sizes]
    if len(unknown) == 1 and len(dim) == 1:
        bound.sizes[unknown[0]] = 1
        bound.sizes[unknown[0]] = size // max(bound.size(dim), 1)
    elif unknown:
        raise ValueError(f"a rule must give sizes= for the factors {unknown}")
    if not dim or bound.size(dim) == size:
        return dim
    if size == 1:
        return ()
    raise Mismatch


@lru_cache(maxsize=1024)
def _parse(text: str) -> tuple[list[list[str]], list[list[str]]]:
    sides = text.split("->")
    if len(sides) != 2 or re.search(r"[^\w\s,*?()|]", "".join(sides)):
        raise ValueError(f"a rule reads like 'm k, k n -> m n'; got {text!r}")
    inputs, outputs = ([re.findall(r"\([^)]*\)|[^\s()]+", term) for term in side.split(",")] for side in sides)
    return inputs, outputs


def _lengths(tokens: list[str], ndim: int, at: Mapping[str, int], known: dict[str, int]) -> dict[str, int]:
    """How many dims each `*name` of one input stands for. `known` keeps the most that any input has had."""
    if tokens == ["?"]:
        return {}
    starred = [token for token in tokens if token[0] == "*"]
    spare = ndim - (len(tokens) - len(starred))
    lengths = {}
    if len(starred) > 1:
        anchors = [token for token in tokens if token in at]
        if starred[0] not in known and not anchors:
            raise ValueError(f"the term {' '.join(tokens)!r} has two starred names, so its rule needs at=")
        place = anchors and at[anchors[0]] + (ndim if at[anchors[0]] < 0 else 0) - (tokens.index(anchors[0]) - 1)
        lengths[starred[0]] = known[starred[0]] if isinstance(place, list) else place
    if starred:
        lengths[starred[-1]] = spare - sum(lengths.values())
    if sum(lengths.values()) != spare or any(length < 0 for length in lengths.values()):
        raise Mismatch
    for name, length in lengths.items():
        known[name] = max(length, known.get(name, 0))
    return lengths


def _spell(tokens: list[str], lengths: Mapping[str, int]) -> Term:
    if tokens == ["?"]:
        return None
    dims: list[Dim] = []
    for token in tokens:
        if token[0] == "*":
            # Numbered from the last, as broadcasting aligns them.
            names = [f"{token[1:]}.{index}" for index in reversed(range(lengths.get(token, 0)))]
            dims += [() if token == "*_" else ((name,),) for name in names]
        else:
            dims.append(() if token == "_" else tuple(tuple(part.split()) for part in token.strip("()").split("|")))
    return tuple(dims)
