"""Chooses a kernel for each piece, and cuts or joins the pieces into the shapes that it takes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from math import isqrt
from typing import NamedTuple

import torch
from torch import Tensor

from shardmesh.dtensor.autograd.plain_operands import has_values
from shardmesh.parallel.context import torch_private as private
from shardmesh.parallel.context.masks.mask import Mask
from shardmesh.parallel.context.masks.pieces import Piece, hull
from shardmesh.parallel.context.masks.spans import FAR, SUNK
from shardmesh.parallel.context.ring.flex import FLEX
from shardmesh.parallel.context.ring.kernels import CPU, CUDNN, EFFICIENT, FLASH, MATMULS, Kernel, Lengths

# The most entries of a bias, or of the scores that matmuls make.
_MOST_ENTRIES = 1 << 25
# From this many pairs, a plan of cuDNN's repays its making: if it will be used again, and if not.
_LARGE, _HUGE = 1 << 22, 1 << 30
_LEAST_BAND = 128
# Fewer pairs do not repay compiling. Its table of blocks grows with the queries times the keys.
_LEAST_FOR_FLEX, _MOST_FOR_FLEX = 1 << 19, (1 << 15, 1 << 17)


class Call(NamedTuple):
    """With `has_band`, the piece's own bounds go into the bias. The rest is as in `Scores`."""

    kernel: Kernel
    piece: Piece
    window: tuple[int | None, int | None] = (None, None)
    lengths: Lengths | None = None
    has_band: bool = False


@dataclass(frozen=True)
class Chooser:
    """For tensors of one kind. `fused` is the kernel that takes a bias, and `heads` are this rank's."""

    fused: Kernel | None
    has_flash: bool
    has_cudnn: bool
    has_flex: bool
    rows: int
    heads: range
    device: torch.device

    @staticmethod
    def of(query: Tensor, key: Tensor, value: Tensor, heads: range, softcap: float | None, dropout: float) -> Chooser:
        fused: Kernel | None = CPU if query.shape[-1] == value.shape[-1] else None
        cudnn = flash = False
        if query.is_cuda and softcap is None:
            cudnn, flash, efficient = private.usable_on_gpu(query, key, value, dropout)
            fused, flash = EFFICIENT if efficient else None, flash and query.shape[-1] % 8 == 0
            cudnn &= torch.cuda.get_device_capability(query.device) >= (9, 0) and not dropout
        widths = query.shape[-1], value.shape[-1]
        flex = query.is_cuda and softcap is not None and not dropout and query.itemsize < 8 and min(widths) >= 16
        return Chooser(
            None if softcap is not None or dropout else fused, flash, cudnn, flex, len(query), heads, query.device
        )

    def calls(self, pieces: Iterable[Piece], mask: Mask) -> list[Call]:
        calls: list[Call] = []
        for_flash: list[Piece] = []
        for piece in pieces:
            if piece.is_masked:
                calls += self._masked(piece, mask)
            elif self.has_cudnn and not piece.has_window and piece.area >= (_LARGE if mask.term is None else _HUGE):
                calls += self._squared(piece, CUDNN)
            elif self.has_flex and piece.area >= _LEAST_FOR_FLEX:
                calls += (Call(FLEX, part, _window(_reaches(part))) for part in piece.in_blocks(*_MOST_FOR_FLEX))
            elif self.has_flash:
                for_flash += piece.at_corners() if len(piece.queries) > len(piece.keys) else [piece]
            elif self.fused is None or piece.has_window:
                calls += self._in_blocks(piece, self.fused or MATMULS)
            else:
                calls += self._squared(piece, self.fused)
        return calls + [self._joined(*run) for run in _documents(for_flash)]

    @staticmethod
    def _squared(piece: Piece, kernel: Kernel) -> Iterator[Call]:
        for part in piece.at_corners():
            for each in part.cut_at(keys=(part.queries.start + part.high,)) if part.has_diagonal else [part]:
                yield Call(kernel, each, (None, 0 if each.has_diagonal else None))

    def _in_blocks(self, piece: Piece, kernel: Kernel) -> Iterator[Call]:
        has_scores = kernel is MATMULS or piece.is_masked
        pairs = max(_MOST_ENTRIES // (len(piece.rows or range(self.rows)) * len(self.heads) if has_scores else 1), 1)
        height = min(isqrt(pairs), max((piece.high - piece.low) // 4, _LEAST_BAND), len(piece.queries))
        for block in piece.in_blocks(height, pairs // height):
            yield Call(kernel, block, has_band=block.has_window or block.has_diagonal)

    def _masked(self, piece: Piece, mask: Mask) -> Iterator[Call]:
        floor = mask.floor_at(piece, self.heads)
        is_sunk = floor is not None and bool(floor.any())
        is_fused = not (is_sunk or (mask.is_learned and self.fused is CPU))
        for call in self._in_blocks(piece, (is_fused and self.fused) or MATMULS):
            if is_sunk or mask.is_learned or not _is_empty(mask.block(call.piece, self.heads)):
                yield call

    def _joined(self, pieces: list[Piece], window: tuple[int | None, int | None]) -> Call:
        if len(pieces) == 1:
            return Call(FLASH, pieces[0], window)
        rows = len(pieces[0].rows or range(self.rows))
        sizes = [len(piece.queries) for piece in pieces] * rows, [len(piece.keys) for piece in pieces] * rows
        starts = [torch.tensor([0, *accumulate(each)], dtype=torch.int32, device=self.device) for each in sizes]
        runs = hull(piece.queries for piece in pieces), hull(piece.keys for piece in pieces)
        lengths = Lengths(starts[0], starts[1], max(sizes[0]), max(sizes[1]))
        return Call(FLASH, Piece.rectangle(pieces[0].rows, *runs), window, lengths)


def _is_empty(block: Tensor) -> bool:
    return has_values(block) and bool((~block if block.dtype == torch.bool else block <= SUNK - FAR).all())


def _documents(pieces: list[Piece]) -> Iterator[tuple[list[Piece], tuple[int | None, int | None]]]:
    """Runs of pieces that lie end to end and can share a window."""
    run: list[Piece] = []
    reaches = [(0, False), (0, False)]
    for piece in pieces:
        own = _reaches(piece)
        shared = [_shared_reach(a, b) for a, b in zip(reaches, own, strict=True)]
        if run and (None in shared or not _is_next(run[-1], piece)):
            yield run, _window(reaches)
            run = []
        reaches = shared if run else own  # type: ignore[assignment]
        run.append(piece)
    if run:
        yield run, _window(reaches)


def _reaches(piece: Piece) -> list[tuple[int, bool]]:
    """Before and after the diagonal through its last pair: a distance, and if it is a limit or only the least to do."""
    diagonal = piece.keys.stop - piece.queries.stop
    return [(diagonal - piece.low, piece.has_window), (piece.high - diagonal, piece.has_diagonal)]


def _is_next(before: Piece, piece: Piece) -> bool:
    ends, starts = (before.queries.stop, before.keys.stop), (piece.queries.start, piece.keys.start)
    return before.rows == piece.rows and ends == starts and all(len(x.queries) <= len(x.keys) for x in (before, piece))


def _shared_reach(a: tuple[int, bool], b: tuple[int, bool]) -> tuple[int, bool] | None:
    most = max(a[0], b[0])
    return None if any(is_limit and reach < most for reach, is_limit in (a, b)) else (most, a[1] or b[1])


def _window(reaches: list[tuple[int, bool]]) -> tuple[int | None, int | None]:
    left, right = (reach if is_limit else None for reach, is_limit in reaches)
    return left, right
