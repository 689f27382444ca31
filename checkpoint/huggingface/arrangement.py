"""A tensor as parts of other tensors, and what slicing, joining, permuting and reshaping do to it. No values."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

from shardmesh.checkpoint.format.boxes import Box, Shape, volume, whole

_T = TypeVar("_T")


def _spliced(items: tuple[_T, ...], at: int, count: int, *new: _T) -> tuple[_T, ...]:
    return (*items[:at], *new, *items[at + count :])


class Factor(NamedTuple):
    """A walk of `size` indices, `step` apart, along `dim` of a source. One of size 1 is left out."""

    size: int
    dim: int
    step: int


Factors = tuple[Factor, ...]


def _fused(factors: Sequence[Factor]) -> Factors:
    """The fewest factors that make the same walk."""
    kept: list[Factor] = []
    for factor in factors:
        if kept and (kept[-1].dim, kept[-1].step) == (factor.dim, factor.size * factor.step):
            kept[-1] = factor._replace(size=kept[-1].size * factor.size)
        elif factor.size > 1:
            kept.append(factor)
    return tuple(kept)


def _parted(factors: Factors, inner: int) -> tuple[Factors, Factors] | None:
    """The same walk as one around another of `inner` indices; None if the sizes do not divide so."""
    at = len(factors)
    while inner > 1:
        at -= 1
        size, dim, step = factors[at]
        if size % inner == 0:
            outer = (*factors[:at], Factor(size // inner, dim, step * inner))
            return _fused(outer), (Factor(inner, dim, step), *factors[at + 1 :])
        if inner % size:
            return None
        inner //= size
    return factors, ()


class Dense(NamedTuple):
    """A part as a plain box of its source, once the source's dims are cut into `shape`.

    `order` lists the part's factors, by number, as the box's dims have them.
    """

    shape: Shape
    box: Box
    order: tuple[int, ...]


class Part(NamedTuple):
    """A box of a tensor, whose values are those of the source `name` from the index `corner` on.

    Each dim of the box walks the source by its factors, outermost first. So rows that are interleaved are one part with
    two factors, and not a part for each row.
    """

    name: str
    corner: tuple[int, ...]
    box: Box
    factors: tuple[Factors, ...]

    @staticmethod
    def of(name: str, box: Box) -> "Part":
        """A box of the source, in its own place."""
        factors = tuple(_fused([Factor(len(side), dim, 1)]) for dim, side in enumerate(box))
        return Part(name, tuple(side.start for side in box), box, factors)

    @property
    def walk(self) -> Factors:
        """All the factors, in the row-major order of the box."""
        return tuple(factor for factors in self.factors for factor in factors)

    def _with(self, dim: int, count: int, sides: Sequence[range], factors: Sequence[Factors]) -> "Part":
        box = _spliced(self.box, dim, count, *sides)
        return Part(self.name, self.corner, box, _spliced(self.factors, dim, count, *factors))

    def shifted(self, dim: int, by: int) -> "Part":
        side = self.box[dim]
        return self._with(dim, 1, [range(side.start + by, side.stop + by)], [self.factors[dim]])

    def _rows(self, dim: int, first: int, stop: int) -> "Part":
        """Only these indices of the outermost factor of `dim`."""
        outer, *rest = self.factors[dim]
        inner = len(self.box[dim]) // outer.size
        corner = _spliced(self.corner, outer.dim, 1, self.corner[outer.dim] + first * outer.step)
        factors = _fused([Factor(stop - first, outer.dim, outer.step), *rest])
        return self._replace(corner=corner)._with(dim, 1, [self.box[dim][first * inner : stop * inner]], [factors])

    def cut(self, dim: int, side: range) -> Iterator["Part"]:
        """What lies within `side` along `dim`: the whole rows of the outermost factor, and the ends of two more."""
        own = self.box[dim]
        start, stop = max(side.start - own.start, 0), min(side.stop - own.start, len(own))
        if start >= stop:
            return
        if stop - start == len(own):
            yield self
            return
        inner = len(own) // self.factors[dim][0].size
        rows = range(-(-start // inner), stop // inner)
        if rows:
            yield self._rows(dim, rows.start, rows.stop)
        for row in sorted({start // inner, (stop - 1) // inner}):
            if row not in rows:
                yield from self._rows(dim, row, row + 1).cut(dim, side)

    def merged(self, dim: int, inner: int) -> Iterator["Part"]:
        """With `dim` and the next, which has `inner` indices, as one dim."""
        rows, columns = self.box[dim : dim + 2]
        if len(rows) == 1 or len(columns) == inner:
            side = range(rows[0] * inner + columns.start, rows[-1] * inner + columns.stop)
            yield self._with(dim, 2, [side], [_fused(self.factors[dim] + self.factors[dim + 1])])
            return
        for row in rows:
            for part in self.cut(dim, range(row, row + 1)):
                yield from part.merged(dim, inner)

    def split(self, dim: int, inner: int) -> Iterator["Part"]:
        """With `dim` as two, of which the second has `inner` indices."""
        side = self.box[dim]
        rows = range(side.start // inner, side[-1] // inner + 1)
        if len(rows) == 1:
            columns = range(side.start % inner, side[-1] % inner + 1)
            yield self._with(dim, 1, [rows, columns], [(), self.factors[dim]])
        elif len(side) == len(rows) * inner and (factors := _parted(self.factors[dim], inner)):
            yield self._with(dim, 1, [rows, range(inner)], factors)
        else:
            for row in rows:
                for part in self.cut(dim, range(row * inner, (row + 1) * inner)):
                    yield from part.split(dim, inner)

    def bounds(self) -> Box:
        """The smallest box of the source that has all the values."""
        last = list(self.corner)
        for size, dim, step in self.walk:
            last[dim] += (size - 1) * step
        return tuple(range(first, end + 1) for first, end in zip(self.corner, last, strict=True))

    def _dense(self, shape: Shape) -> Dense | None:
        sizes, box, walk = [], [], self.walk
        order = sorted(range(len(walk)), key=lambda number: (walk[number].dim, -walk[number].step))
        for dim, (length, at) in enumerate(zip(shape, self.corner, strict=True)):
            for size, _, step in (walk[number] for number in order if walk[number].dim == dim):
                start, at = divmod(at, step)
                if length % step or start + size > length // step:
                    return None
                sizes.append(length // step)
                box.append(range(start, start + size))
                length = step
            if length > 1:
                sizes.append(length)
                box.append(range(at, at + 1))
        return Dense(tuple(sizes), tuple(box), tuple(order))

    def dense(self, shape: Shape) -> Iterator[tuple["Part", Dense]]:
        """As boxes of a source of this shape that hold nothing else: one, unless the steps do not divide the shape."""
        if (found := self._dense(shape)) is not None:
            yield self, found
            return
        widest = max(self.walk, key=lambda factor: factor.step)
        dim = next(dim for dim, factors in enumerate(self.factors) if widest in factors)
        for row in range(self.factors[dim][0].size):
            yield from self._rows(dim, row, row + 1).dense(shape)


class Arrangement(NamedTuple):
    """A tensor whose parts are not empty and do not overlap. It is zero where there is none. Dims are not negative."""

    shape: Shape
    parts: list[Part]

    @staticmethod
    def of(name: str, shape: Sequence[int]) -> "Arrangement":
        """The source itself."""
        return Arrangement(tuple(shape), [Part.of(name, whole(shape))] if math.prod(shape) else [])

    @property
    def has_gaps(self) -> bool:
        return sum(volume(part.box) for part in self.parts) < math.prod(self.shape)

    def is_source(self, name: str, shape: Sequence[int]) -> bool:
        """Whether every value of that source is here, in its own place."""
        in_place = all(part == Part.of(name, part.box) for part in self.parts)
        return self.shape == tuple(shape) and in_place and not self.has_gaps

    def inside(self, box: Box) -> list[Part]:
        """The parts, cut to a box."""
        parts = self.parts
        for dim, side in enumerate(box):
            if len(side) < self.shape[dim]:
                parts = [piece for part in parts for piece in part.cut(dim, side)]
        return parts

    def narrowed(self, dim: int, side: range) -> "Arrangement":
        parts = [piece.shifted(dim, -side.start) for part in self.parts for piece in part.cut(dim, side)]
        return Arrangement(_spliced(self.shape, dim, 1, len(side)), parts)

    def permuted(self, dims: Sequence[int]) -> "Arrangement":
        def moved(items: tuple[_T, ...]) -> tuple[_T, ...]:
            return tuple(items[dim] for dim in dims)

        parts = [part._replace(box=moved(part.box), factors=moved(part.factors)) for part in self.parts]
        return Arrangement(moved(self.shape), parts)

    def unsqueezed(self, dim: int) -> "Arrangement":
        parts = [part._with(dim, 0, [range(1)], [()]) for part in self.parts]
        return Arrangement(_spliced(self.shape, dim, 0, 1), parts)

    def squeezed(self, dim: int) -> "Arrangement":
        if self.shape[dim] != 1:
            return self
        return Arrangement(_spliced(self.shape, dim, 1), [part._with(dim, 1, [], []) for part in self.parts])

    def reshaped(self, shape: Shape) -> "Arrangement":
        if math.prod(shape) != math.prod(self.shape):
            raise ValueError(f"a tensor of shape {self.shape} cannot take the shape {shape}")
        if not self.parts:
            return Arrangement(shape, [])
        made = self
        for dim, size in enumerate(shape):
            if size == 1:
                made = made.unsqueezed(dim)
            while made.shape[dim] % size:
                made = made._merged(dim)
            if made.shape[dim] != size:
                made = made._split(dim, size)
        while len(made.shape) > len(shape):
            made = made.squeezed(len(shape))
        return made

    def _merged(self, dim: int) -> "Arrangement":
        outer, inner = self.shape[dim : dim + 2]
        parts = [piece for part in self.parts for piece in part.merged(dim, inner)]
        return Arrangement(_spliced(self.shape, dim, 2, outer * inner), parts)

    def _split(self, dim: int, outer: int) -> "Arrangement":
        inner = self.shape[dim] // outer
        parts = [piece for part in self.parts for piece in part.split(dim, inner)]
        return Arrangement(_spliced(self.shape, dim, 1, outer, inner), parts)


def joined(tensors: Sequence[Arrangement], dim: int) -> Arrangement:
    """One after another along `dim`."""
    first, parts, start = tensors[0], [], 0
    for tensor in tensors:
        if _spliced(tensor.shape, dim, 1, 0) != _spliced(first.shape, dim, 1, 0):
            names = [repr(each.parts[0].name) if each.parts else "a tensor" for each in (tensor, first)]
            raise ValueError(f"{names[0]} does not have the shape of {names[1]}")
        parts += [part.shifted(dim, start) for part in tensor.parts]
        start += tensor.shape[dim]
    return Arrangement(_spliced(first.shape, dim, 1, start), parts)
