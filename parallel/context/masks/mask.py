"""The mask of one call of attention, in whichever form it came."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor

from shardmesh.dtensor.autograd.plain_operands import has_values
from shardmesh.parallel.context.masks.lazy import LazyMask, dense, is_lazy
from shardmesh.parallel.context.masks.pieces import Piece, pieces_of
from shardmesh.parallel.context.masks.spans import spans_of
from shardmesh.parallel.context.masks.terms import block_of, evaluated, with_leaves


@dataclass(eq=False)
class Mask:
    """It is the same on all ranks that share the positions.

    Attributes:
        pieces: All the pairs that are attended to, each once.
        term: What gives a masked piece its bias.
        floor: See `Spans`.
        plans: For the ring, by what they were made for.
    """

    pieces: list[Piece]
    term: Any = None
    floor: Tensor | None = None
    is_learned: bool = False
    plans: dict[Any, Any] = field(default_factory=dict)

    @staticmethod
    def of(mask: Tensor | None, is_causal: bool, shape: tuple[int, ...]) -> Mask:
        """`shape` is that of the scores. The host waits for the device, but for a lazy mask only the first time."""
        if mask is None:
            return _unmasked(*shape[2:], is_causal)
        if not is_lazy(mask):
            mask = dense(mask)
            return _analysed(mask.detach(), shape, mask.dtype, mask.requires_grad and torch.is_grad_enabled())
        assert isinstance(mask, LazyMask)
        if shape[2:] not in mask.notes:
            mask.notes[shape[2:]] = _analysed(mask.term, shape, mask.dtype, False)
        return mask.notes[shape[2:]]

    @cached_property
    def reach(self) -> int:
        """How far a key can be from its query."""
        return max((max(-piece.low, piece.high) for piece in self.pieces), default=0)

    def block(self, piece: Piece, heads: range) -> Tensor:
        """The mask's own entries."""
        return evaluated(with_leaves(lambda x: block_of(x, index_of(piece, heads)), self.term))

    def floor_at(self, piece: Piece, heads: range) -> Tensor | None:
        return None if self.floor is None or not piece.is_masked else block_of(self.floor, index_of(piece, heads))


def index_of(piece: Piece, heads: range) -> tuple[slice, ...]:
    runs = piece.rows, heads, piece.queries, piece.keys
    return tuple(slice(None) if run is None else slice(run.start, run.stop) for run in runs)


@lru_cache(maxsize=64)
def _unmasked(queries: int, keys: int, is_causal: bool) -> Mask:
    whole = Piece.rectangle(None, range(queries), range(keys))
    return Mask(list(filter(None, [whole._replace(high=0).within() if is_causal else whole])))


@torch.no_grad()
def _analysed(term: Any, shape: tuple[int, ...], dtype: torch.dtype, is_learned: bool) -> Mask:
    if isinstance(term, Tensor) and not has_values(term):  # As in an estimate, which computes only small tensors.
        return Mask([Piece.rectangle(None, range(shape[2]), range(shape[3]), is_masked=True)], term, None, is_learned)
    spans = spans_of(term, shape, dtype)
    start, stop, is_plain = torch.broadcast_tensors(spans.start, spans.stop, spans.is_plain)
    is_empty = start >= stop
    first, last = start.masked_fill(is_empty, shape[3]).amin(1), stop.masked_fill(is_empty, 0).amax(1)
    is_plain = (is_plain & (start == first[:, None]) & (stop == last[:, None])).all(1) & (not is_learned)
    first, last, is_plain = (x[..., 0].cpu().expand(-1, shape[2]) for x in (first, last, is_plain))
    return Mask(pieces_of(first.numpy(), last.numpy(), is_plain.numpy()), term, spans.floor, is_learned)
