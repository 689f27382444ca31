"""The functions of `tables` on a GPU. A program walks one rank's part in order, and so needs no atomics and no sort."""

# mypy: ignore-errors

from functools import cache

import torch
import triton
import triton.language as tl

from shardmesh.collectives.kernel_launcher import Launcher
from shardmesh.parallel.expert.travel.table_shape import COUNTS, IS_INVALID, MOST_SLICES, ROWS

_TILE, _WARPS = 4096, 16
_SLICES, _ROWS, _IS_INVALID, _COUNTS = map(tl.constexpr, (MOST_SLICES, ROWS, IS_INVALID, COUNTS))


@triton.jit
def _entry(table, rank, part, HEAD: tl.constexpr, MOST: tl.constexpr):
    return table + rank * (HEAD + _SLICES * (_COUNTS + MOST)) + HEAD + part * (_COUNTS + MOST)


@triton.jit
def _choices_of(start, end, CHOSEN: tl.constexpr, LINES: tl.constexpr, COLUMNS: tl.constexpr):
    """A tile of them: its lines, its columns, and which of its entries exist."""
    line, column = (start + tl.arange(0, LINES)).to(tl.int64), tl.arange(0, COLUMNS)[None, :]
    return line, column, (line < end)[:, None] & (column < CHOSEN)


@triton.jit
def _among(choice, rank, EXPERTS: tl.constexpr, MOST: tl.constexpr):
    """The place among a rank's experts, or -1."""
    at = choice - rank * MOST
    return tl.where((at >= 0) & (at < MOST) & (choice < EXPERTS), at, -1).to(tl.int32)


@triton.jit(do_not_specialize=["tokens", "length"])
def _count_rows(
    choices,
    head,
    table,
    tokens,
    length,
    EXPERTS: tl.constexpr,
    MOST: tl.constexpr,
    HEAD: tl.constexpr,
    BINS: tl.constexpr,
    CHOSEN: tl.constexpr,
    LINES: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    part, rank, bins = tl.program_id(0), tl.program_id(1), tl.arange(0, BINS)
    entry, end = _entry(table, rank, part, HEAD, MOST), tl.minimum((part + 1) * length, tokens)
    counts, rows, faults = tl.zeros((BINS,), tl.int32), tl.zeros((LINES,), tl.int32), tl.zeros((LINES,), tl.int32)
    for start in range(part * length, end, LINES):
        token, column, exists = _choices_of(start, end, CHOSEN, LINES, COLUMNS)
        choice = tl.load(choices + token[:, None] * CHOSEN + column, exists, other=-1)
        at = _among(choice, rank, EXPERTS, MOST)
        counts += tl.histogram(tl.reshape(tl.where(at < 0, MOST, at), (LINES * COLUMNS,)), BINS)
        rows += (tl.max(at, 1) >= 0).to(tl.int32)
        faults |= tl.max(((choice < -1) | (choice > EXPERTS)).to(tl.int32), 1)
    tl.store(entry + _ROWS, tl.sum(rows))
    tl.store(entry + _IS_INVALID, tl.max(faults))
    tl.store(entry + _COUNTS + bins, counts, bins < MOST)
    if part == 0:
        tl.store(entry - HEAD + bins, tl.load(head + bins, bins < HEAD), bins < HEAD)


@triton.jit(do_not_specialize=["tokens", "length"])
def _place_rows(
    choices,
    weights,
    table,
    places,
    notes,
    tokens,
    length,
    EXPERTS: tl.constexpr,
    MOST: tl.constexpr,
    HEAD: tl.constexpr,
    RANKS: tl.constexpr,
    ALL_RANKS: tl.constexpr,
    NOTES: tl.constexpr,
    CHOSEN: tl.constexpr,
    LINES: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    part, rank = tl.program_id(0), tl.program_id(1)
    parts, ranks = tl.arange(0, _SLICES)[:, None], tl.arange(0, ALL_RANKS)[None, :]
    is_earlier = (ranks < RANKS) & ((parts < part) | ((parts == part) & (ranks < rank)))
    taken = tl.sum(tl.load(_entry(table, ranks, parts, HEAD, MOST) + _ROWS, is_earlier, other=0))
    end = tl.minimum((part + 1) * length, tokens)
    for start in range(part * length, end, LINES):
        token, column, exists = _choices_of(start, end, CHOSEN, LINES, COLUMNS)
        given = token[:, None] * CHOSEN + column
        at = _among(tl.load(choices + given, exists, other=-1), rank, EXPERTS, MOST)
        is_needed = tl.max(at, 1) >= 0
        row = taken + tl.cumsum(is_needed.to(tl.int32), 0) - 1
        tl.store(places + token * RANKS + rank, tl.where(is_needed, row, -1), token < end)
        note, is_noted = notes + row[:, None] * NOTES + column, exists & is_needed[:, None]
        tl.store(note, at, is_noted)
        if weights is not None:
            tl.store(note + CHOSEN, tl.load(weights + given, is_noted), is_noted)
        taken += tl.sum(is_needed.to(tl.int32))


@triton.jit(do_not_specialize=["part", "own"], do_not_specialize_on_alignment=["table"])
def _sort_rows(
    notes,
    table,
    places,
    weights,
    ends,
    part,
    own,
    MOST: tl.constexpr,
    HEAD: tl.constexpr,
    RANKS: tl.constexpr,
    ALL_RANKS: tl.constexpr,
    ALL_EXPERTS: tl.constexpr,
    NOTES: tl.constexpr,
    CHOSEN: tl.constexpr,
    LINES: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    rank, expert = tl.program_id(0), tl.program_id(1)
    ranks, experts = tl.arange(0, ALL_RANKS), tl.arange(0, ALL_EXPERTS)[None, :]
    entries = _entry(table, ranks, part, HEAD, MOST)
    counts = tl.load(entries[:, None] + _COUNTS + experts, (ranks < RANKS)[:, None] & (experts <= expert), other=0)
    if rank == 0:
        tl.store(ends + expert, tl.sum(counts))
    taken = tl.sum(tl.where((experts < expert) | (ranks < rank)[:, None], counts, 0))
    rows = tl.load(entries + _ROWS, ranks <= rank, other=0)
    end = tl.sum(rows)
    for start in range(tl.sum(tl.where(ranks < rank, rows, 0)), end, LINES):
        row, column, exists = _choices_of(start, end, CHOSEN, LINES, COLUMNS)
        note = notes + row[:, None] * NOTES + column
        at = tl.load(note, exists, other=-1).to(tl.int32)
        is_its = (at == expert).to(tl.int32)
        of_rows = tl.sum(is_its, 1)
        pair = taken + (tl.cumsum(of_rows, 0) - of_rows)[:, None] + tl.cumsum(is_its, 1) - 1
        is_nobodys = exists & (expert == 0) & ((at < 0) | (at >= own))
        tl.store(places + row[:, None] * CHOSEN + column, tl.where(is_nobodys, -1, pair), (at == expert) | is_nobodys)
        if weights is not None:
            tl.store(weights + pair, tl.load(note + CHOSEN, at == expert), at == expert)
        taken += tl.sum(of_rows)


_count, _place, _sort = (Launcher(each, num_warps=_WARPS) for each in (_count_rows, _place_rows, _sort_rows))


def _rounded(size):
    return 1 << (size - 1).bit_length()


@cache
def _tile(chosen):
    columns = _rounded(max(chosen, 2))
    return chosen, max(_TILE // max(columns, 8), 2), columns


def count(choices, length, head, shape, table):
    sizes = shape.experts, shape.most, shape.head, _rounded(max(shape.most + 1, shape.head, 32))
    grid, (tokens, chosen) = (MOST_SLICES, shape.ranks, 1), choices.shape
    _count(choices.get_device(), grid, choices, head, table, tokens, length, *sizes, *_tile(chosen))


def place(choices, weights, length, shape, table, notes):
    places, (tokens, chosen) = choices.new_empty(len(choices), shape.ranks, dtype=torch.int32), choices.shape
    sizes = shape.experts, shape.most, shape.head, shape.ranks, _rounded(shape.ranks), notes.shape[1]
    grid = -(-tokens // length), shape.ranks, 1
    _place(choices.get_device(), grid, choices, weights, table, places, notes, tokens, length, *sizes, *_tile(chosen))
    return places


def sort(notes, chosen, at, own, pairs, shape, table):
    places, ends = notes.new_empty(len(notes), chosen, dtype=torch.int32), notes.new_empty(own, dtype=torch.int32)
    weights = notes.new_empty(pairs) if notes.shape[1] > chosen else None
    sizes = shape.most, shape.head, shape.ranks, _rounded(shape.ranks), _rounded(shape.most), notes.shape[1]
    grid = shape.ranks, own, 1
    _sort(notes.get_device(), grid, notes, table, places, weights, ends, at, own, *sizes, *_tile(chosen))
    return places, weights, ends
