"""Brings tensors that are arranged from sharded ones to the first rank, a slab at a time."""

import collections
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import torch

from shardmesh.checkpoint.format.boxes import (
    Box,
    Grid,
    Shape,
    intersect,
    row_major_strides,
    shape_of,
    slabs,
    slices,
    volume,
    whole,
    within,
)
from shardmesh.checkpoint.format.datafile import SLAB_BYTES
from shardmesh.checkpoint.format.dtypes import as_bits
from shardmesh.checkpoint.huggingface.arrangement import Arrangement, Part
from shardmesh.checkpoint.ranks import CheckpointRanks
from shardmesh.checkpoint.state.shards import Local, tiling_of
from shardmesh.dtensor.layout import Layout


class _Slab(NamedTuple):
    """A box of a tensor whose elements follow one another in its file, and the parts that fill it."""

    dtype: torch.dtype
    box: Box
    parts: list[Part]


def _slabs(tensors: Iterable[tuple[Arrangement, torch.dtype]]) -> Iterator[_Slab]:
    for tensor, dtype in tensors:
        if math.prod(tensor.shape):
            for box in slabs(whole(tensor.shape), row_major_strides(tensor.shape), SLAB_BYTES // dtype.itemsize):
                yield _Slab(dtype, box, tensor.inside(box))


def _rounds(queue: Iterable[_Slab]) -> Iterator[list[_Slab]]:
    """Small slabs of one dtype travel together."""
    batch: list[_Slab] = []
    used = 0
    for slab in queue:
        size = volume(slab.box) * slab.dtype.itemsize
        if batch and (slab.dtype != batch[0].dtype or used + size > SLAB_BYTES):
            yield batch
            batch, used = [], 0
        batch.append(slab)
        used += size
    if batch:
        yield batch


def _copy(target: torch.Tensor, source: torch.Tensor) -> None:
    if source.dtype == target.dtype:
        source, target = as_bits(source), as_bits(target)
    target.copy_(source)


def _unpacked(buffer: torch.Tensor, shapes: list[Shape]) -> list[torch.Tensor]:
    pieces = buffer.split([math.prod(shape) for shape in shapes]) if shapes else ()
    return [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]


def _assembled(slab: _Slab, blocks: Iterable[torch.Tensor], device: torch.device) -> torch.Tensor:
    """`blocks` hold the bounds of the slab's parts."""
    bits = torch.zeros(volume(slab.box) * slab.dtype.itemsize, dtype=torch.uint8, device=device)
    made = bits.view(slab.dtype).view(shape_of(slab.box))
    for part, block in zip(slab.parts, blocks, strict=True):
        sizes, strides = [size for size, _, _ in part.walk], [step * block.stride(dim) for _, dim, step in part.walk]
        _copy(made[slices(within(part.box, slab.box))].view(sizes), block.as_strided(sizes, strides))
    return made


class Gathering:
    """One rank's side of it. The first rank must be on the mesh of each of its own tensors."""

    def __init__(self, state: Mapping[str, Local], ranks: CheckpointRanks) -> None:
        self._state, self._ranks = state, ranks
        layouts = {key: local.layout for key, local in state.items() if local.layout and local.layout.mesh.size() > 1}
        self._device = next((layout.mesh.device for layout in layouts.values()), torch.device("cpu"))
        grids = {layout: self._grid(layout) for layout in set(layouts.values())}
        self._grids = {key: grids[layout] for key, layout in layouts.items()}

    def _grid(self, layout: Layout) -> Grid | None:
        """The rank that gives each cell. None on another slice of the mesh than the first rank's, which gives none."""
        assert self._ranks.group is not None
        numbers = {rank: number for number, rank in enumerate(self._ranks.group.ranks)}
        members = [numbers[rank] for rank in layout.mesh.mesh.flatten().tolist()]
        if 0 not in members:
            return None
        _, tiling = tiling_of(layout)
        givers = (members[sum(at) + tiling.replicas[0]] for at in itertools.product(*tiling.positions))
        return Grid(tuple(map(tuple, tiling.cuts)), tuple(givers))

    def stream(self, tensors: Iterable[tuple[Arrangement, torch.dtype]]) -> Iterator[torch.Tensor]:
        """The tensors' slabs in order on the first rank, and none on the others. All ranks must run it to its end."""
        for batch in _rounds(_slabs(tensors)):
            wanted = [(part.name, part.bounds()) for slab in batch for part in slab.parts]
            blocks = iter(self._fetch(wanted, batch[0].dtype))
            for slab in batch if self._ranks.rank == 0 else ():
                yield _assembled(slab, itertools.islice(blocks, len(slab.parts)), self._device)

    def _cells(self, key: str, box: Box) -> Iterator[tuple[Box, int]]:
        """The box in pieces, each with the rank that gives it."""
        if key not in self._grids:
            yield box, 0
        elif grid := self._grids[key]:
            yield from ((intersect(cell, box), rank) for cell, rank in grid.touching(box))

    def _fetch(self, wanted: list[tuple[str, Box]], dtype: torch.dtype) -> list[torch.Tensor]:
        """Boxes of the state's tensors, on the first rank. One all-to-all, in which no other rank receives."""
        cells: dict[int, list[tuple[int, Box]]] = collections.defaultdict(list)
        for number, (key, box) in enumerate(wanted):
            for cell, rank in self._cells(key, box):
                cells[rank].append((number, cell))
        rank = self._ranks.rank
        values = {rank: [self._state[wanted[number][0]].view(cell) for number, cell in cells[rank]]}
        if any(key in self._grids for key, _ in wanted):
            if rank:
                self._exchange(values[rank], {}, dtype)
            else:
                shapes = {other: [shape_of(cell) for _, cell in given] for other, given in cells.items() if other}
                values |= self._exchange([], shapes, dtype)
        if rank:
            return []
        blocks = [torch.empty(shape_of(box), dtype=dtype, device=self._device) for _, box in wanted]
        for giver, given in cells.items():
            for (number, cell), value in zip(given, values[giver], strict=True):
                _copy(blocks[number][slices(within(cell, wanted[number][1]))], value)
        return blocks

    def _exchange(
        self, sent: list[torch.Tensor], expected: dict[int, list[Shape]], dtype: torch.dtype
    ) -> dict[int, list[torch.Tensor]]:
        """Send tensors to the first rank as `dtype`, and receive tensors of these shapes from these ranks."""
        assert self._ranks.group is not None
        counts = [sum(map(math.prod, expected.get(rank, ()))) for rank in range(self._ranks.size)]
        shapes = [tuple(tensor.shape) for tensor in sent]
        outgoing = torch.empty(sum(map(math.prod, shapes)), dtype=dtype, device=self._device)
        incoming = torch.empty(sum(counts), dtype=dtype, device=self._device)
        for place, tensor in zip(_unpacked(outgoing, shapes), sent, strict=True):
            _copy(place, tensor)
        receives = [count * dtype.itemsize for count in counts]
        sends = [outgoing.nbytes, *[0] * (self._ranks.size - 1)]
        self._ranks.group.all_to_all(incoming.view(torch.uint8), outgoing.view(torch.uint8), receives, sends)
        sections = incoming.split(counts)
        return {rank: _unpacked(sections[rank], expected[rank]) for rank in expected}
