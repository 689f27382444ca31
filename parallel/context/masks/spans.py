"""For each query, the run of keys that it attends to.

Where a lazy mask compares what follows the keys with what follows the queries, the runs are found by binary search,
in time that grows with the length. Any other mask is read, a few queries at a time.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardmesh.parallel.context.masks.terms import Term, block_of, evaluated, leaves, parts_of, with_leaves

# A key whose bias is this far below its query's largest gets no weight. If that largest is below `SUNK`, it is taken
# off the scores again, or they would be lost in the rounding of their log-sum-exp.
FAR, SUNK = 9e3, -1e3
_ENTRIES_AT_ONCE = 1 << 24
_ALL = (slice(None),) * 4
_OPPOSITE = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq"}
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
_CONNECTIVES = {
    name: kind for kind in ("and", "or") for name in (kind, f"r{kind}", f"logical_{kind}", f"bitwise_{kind}")
}


@dataclass
class Spans:
    """Each tensor is rows by heads by queries by 1, or broadcasts to that.

    Attributes:
        start, stop: No key outside them is attended to.
        is_plain: Whether every key between them is, with no bias.
        floor: What to take off each query's scores, if any needs it.
    """

    start: Tensor
    stop: Tensor
    is_plain: Tensor
    floor: Tensor | None = None


class _Irregular(Exception):
    pass


def spans_of(term: Any, shape: tuple[int, ...], dtype: torch.dtype) -> Spans:
    """For a term or a dense tensor that broadcasts to the four dims of `shape`."""
    term = with_leaves(lambda x: block_of(x, _ALL), term)
    try:
        if isinstance(term, Term) and all(1 in (1, 1, *x.shape)[-2:] for x in leaves(term)):
            return _searched(term, shape, dtype)
    except _Irregular:
        pass
    return _read(term, shape)


def _read(term: Any, shape: tuple[int, ...]) -> Spans:
    rows, heads, queries, _ = torch.broadcast_shapes((1, 1, 1, 1), *(x.shape for x in leaves(term)))
    step, found = max(_ENTRIES_AT_ONCE // (rows * heads * shape[3]), 1), []
    for first in range(0, queries, step):
        index = (*_ALL[:2], slice(first, first + step), _ALL[3])
        block = evaluated(with_leaves(partial(block_of, index=index), term))
        found.append(_of_block(block.expand(-1, -1, -1, shape[3])))
    start, stop, is_plain, floor = (torch.cat(parts, 2) for parts in zip(*found, strict=True))
    return Spans(start, stop, is_plain, floor if floor.any() else None)


def _of_block(block: Tensor) -> tuple[Tensor, ...]:
    if block.dtype == torch.bool:
        counts, unbiased, floor = block, block, torch.zeros_like(block[..., :1])
    else:
        top = block.amax(-1, keepdim=True).float()
        counts, unbiased = ~(block < top - FAR) & (block != -torch.inf), block == 0
        floor = torch.where((top < SUNK) & top.isfinite(), top, 0)
    marks, total = counts.byte(), counts.sum(-1, keepdim=True)
    start = marks.argmax(-1, keepdim=True)
    stop = torch.where(total > 0, block.shape[-1] - marks.flip(-1).argmax(-1, keepdim=True), 0)
    return start, stop, (total == stop - start) & (unbiased.sum(-1, keepdim=True) == total), floor


def _searched(term: Term, shape: tuple[int, ...], dtype: torch.dtype) -> Spans:
    condition, if_true, if_false = _as_choice(term)
    if dtype == torch.bool:
        if_true, if_false = (0 if value else -torch.inf for value in (if_true, if_false))
    fill = min(if_true, if_false)
    if max(if_true, if_false) != 0 or fill > -FAR:
        raise _Irregular
    spans = _Search(shape[3], next(leaves(term)).device).spans(condition, is_wanted=if_true == 0)
    if fill == -torch.inf or not (is_dead := spans.start >= spans.stop).any():
        return spans
    # With a finite number for the hidden keys, a query that sees none weighs them all alike.
    start, stop = torch.where(is_dead, 0, spans.start), torch.where(is_dead, shape[3], spans.stop)
    return Spans(start, stop, spans.is_plain & ~is_dead, torch.where(is_dead, fill, 0.0))


def _as_choice(term: Term) -> tuple[Term, Any, Any]:
    """The one condition on which the term depends, and the term's values where it holds and where not."""
    conditions = {id(each): each for each in _conditions(term)}
    if len(conditions) != 1:
        raise _Irregular
    ((key, condition),), device = conditions.items(), next(leaves(term)).device
    values = evaluated(term, {key: torch.tensor([True, False], device=device).view(1, 1, 1, 2)})
    if values.numel() != 2:
        raise _Irregular
    if_true, if_false = values.flatten().tolist()
    return condition, if_true, if_false


def _conditions(value: Any) -> Iterator[Term]:
    """The outermost terms that compare or connect tensors of several entries."""
    if not isinstance(value, Term):
        if isinstance(value, Tensor) and value.numel() > 1:
            raise _Irregular
        return
    varying = [part for part in parts_of(value) if any(x.numel() > 1 for x in leaves(part))]
    is_condition = value.name in _OPPOSITE or value.name in _CONNECTIVES
    if is_condition and (len(varying) > 1 or not all(any(_can_choose(part)) for part in varying)):
        yield value
    else:
        for part in varying:
            yield from _conditions(part)


def _can_choose(value: Any) -> Iterator[bool]:
    if isinstance(value, Term):
        yield value.name in _OPPOSITE or value.name in _CONNECTIVES
        for part in parts_of(value):
            yield from _can_choose(part)


def _follows(value: Any, dim: int) -> bool:
    return any(x.ndim and x.shape[dim] > 1 for x in leaves(value))


class _Search:
    def __init__(self, keys: int, device: torch.device) -> None:
        self.keys, self.zero = keys, torch.zeros(1, 1, 1, 1, dtype=torch.long, device=device)

    def spans(self, condition: Any, is_wanted: bool) -> Spans:
        return self._narrowed(Spans(self.zero, self.zero + self.keys, self.zero == 0), condition, is_wanted)

    def _narrowed(self, spans: Spans, value: Any, is_wanted: bool) -> Spans:
        """To the keys for which the condition is as wanted."""
        if not (_follows(value, 2) and _follows(value, 3)):
            holds = block_of(torch.as_tensor(evaluated(value), device=self.zero.device), _ALL).bool() == is_wanted
            if _follows(value, 3):
                return self._with_keys(spans, holds)
            return Spans(spans.start, torch.where(holds, spans.stop, spans.start), spans.is_plain)
        if value.kwargs:
            raise _Irregular
        if value.name in _CONNECTIVES and all(map(_is_boolean, value.args)):
            is_both = (_CONNECTIVES[value.name] == "and") == is_wanted
            return (self._both if is_both else self._either)(spans, value.args, is_wanted)
        if value.name in _OPPOSITE and not any(map(_is_boolean, value.args)):
            return self._compared(spans, value.name if is_wanted else _OPPOSITE[value.name], *value.args)
        condition, if_true, if_false = _as_choice(value)
        if condition is value or bool(if_true) == bool(if_false):
            raise _Irregular
        return self._narrowed(spans, condition, bool(if_true) == is_wanted)

    def _both(self, spans: Spans, parts: tuple[Any, ...], is_wanted: bool) -> Spans:
        """One may be searchable only within the other, as positions are within a document."""
        try:
            return self._narrowed(self._narrowed(spans, parts[0], is_wanted), parts[1], is_wanted)
        except _Irregular:
            return self._narrowed(self._narrowed(spans, parts[1], is_wanted), parts[0], is_wanted)

    def _either(self, spans: Spans, parts: tuple[Any, ...], is_wanted: bool) -> Spans:
        a, b = (self._narrowed(spans, part, is_wanted) for part in parts)
        has_a, has_b = a.start < a.stop, b.start < b.stop
        start = torch.where(has_a & has_b, a.start.minimum(b.start), torch.where(has_a, a.start, b.start))
        stop = torch.where(has_a & has_b, a.stop.maximum(b.stop), torch.where(has_a, a.stop, b.stop))
        has_gap = has_a & has_b & (a.start.maximum(b.start) > a.stop.minimum(b.stop))
        return Spans(start, stop, a.is_plain & b.is_plain & ~has_gap)

    def _with_keys(self, spans: Spans, is_seen: Tensor) -> Spans:
        before = F.pad(is_seen.cumsum(-1), (1, 0))
        first, last = _at(before, spans.start), _at(before, spans.stop)
        start = self._first(spans, lambda key: _at(before, key + 1) > first)
        stop = self._first(spans, lambda key: _at(before, key) >= last).maximum(start)
        return Spans(start, stop, spans.is_plain & (last - first == stop - start))

    def _compared(self, spans: Spans, name: str, left: Any, right: Any) -> Spans:
        if _follows(right, 3):
            name, left, right = _MIRRORED[name], right, left
        if _follows(right, 3) or name == "ne":
            raise _Irregular
        if not _follows(left, 2):
            return self._within(spans, name, evaluated(left), evaluated(right))
        bound = evaluated(right)
        if left.name == "abs" and name in ("lt", "le"):
            return self._compared(
                self._compared(spans, name, left.args[0], bound), _MIRRORED[name], left.args[0], -bound
            )
        if left.name != "sub" or left.kwargs or not all(map(_is_integer, (*left.args, bound))):
            raise _Irregular
        a, b = left.args
        if not (_follows(a, 2) or _follows(b, 3)):
            return self._within(spans, name, evaluated(a), evaluated(b) + bound)
        if not (_follows(a, 3) or _follows(b, 2)):
            return self._within(spans, _MIRRORED[name], evaluated(b), evaluated(a) - bound)
        raise _Irregular

    def _within(self, spans: Spans, name: str, of_keys: Tensor, bound: Any) -> Spans:
        """To the keys for which `of_keys <name> bound`. It must not fall within any query's span."""
        if of_keys.is_floating_point() or of_keys.dtype == torch.bool:
            raise _Irregular
        falls = F.pad((of_keys[..., 1:] < of_keys[..., :-1]).cumsum(-1), (1, 0))
        if ((_at(falls, spans.stop - 1) != _at(falls, spans.start)) & (spans.start < spans.stop)).any():
            raise _Irregular

        def first(compare: Callable[[Any, Any], Tensor]) -> Tensor:
            return self._first(spans, lambda key: compare(_at(of_keys, key), bound))

        start = spans.start if name in ("lt", "le") else first(operator.gt if name == "gt" else operator.ge)
        stop = spans.stop if name in ("gt", "ge") else first(operator.ge if name == "lt" else operator.gt)
        return Spans(start, stop, spans.is_plain)

    def _first(self, spans: Spans, holds: Callable[[Tensor], Tensor]) -> Tensor:
        """The key of each span from which on it holds, or the span's end."""
        low, high = spans.start, spans.stop
        for _ in range(self.keys.bit_length()):
            middle = (low + high) // 2
            is_after = holds(middle) | (middle >= high)
            low, high = torch.where(is_after, low, middle + 1), torch.where(is_after, middle, high)
        return high


def _at(of_keys: Tensor, key: Tensor) -> Tensor:
    return of_keys.take_along_dim(key.clamp(0, of_keys.shape[-1] - 1), -1)


def _dtype_of(value: Any) -> torch.dtype:
    return torch.as_tensor(evaluated(with_leaves(lambda x: x[..., :0, :0], value))).dtype


def _is_boolean(value: Any) -> bool:
    return _dtype_of(value) == torch.bool


def _is_integer(value: Any) -> bool:
    return _dtype_of(value) in (torch.int32, torch.int64)
