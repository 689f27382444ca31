"""How one mesh axis holds a tensor: split along a dim, replicated, on some ranks, or as a pending reduction."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar

from shardmesh.dtensor.torch_private import ConstantMeta


class LayoutError(ValueError, RuntimeError):
    """A mesh, placement or shape that does not fit. PyTorch raises either base class for these."""


class Placement(metaclass=ConstantMeta):
    """The base of `Shard`, `Replicate`, `Partial` and `Owner`."""

    def is_shard(self, dim: int | None = None) -> bool:
        """Whether this is a `Shard`, of `dim` if that is given."""
        return False

    def is_replicate(self) -> bool:
        """Whether this is `Replicate`."""
        return False

    def is_partial(self, reduce_op: str | None = None) -> bool:
        """Whether this is a `Partial`, of `reduce_op` if that is given."""
        return False


@dataclass(frozen=True, repr=False)
class Replicate(Placement):
    """Every rank along the axis holds the same values."""

    def is_replicate(self) -> bool:
        return True

    def __repr__(self) -> str:
        return "Replicate()"

    def __str__(self) -> str:
        return "R"


@dataclass(frozen=True, repr=False)
class Partial(Placement):
    """The value is the reduction, not yet made, of what the ranks along the axis hold.

    Args:
        reduce_op: "sum", "avg", "min", "max" or "product".
    """

    ALL_REDUCE_OPS: ClassVar[tuple[str, ...]] = ("sum", "avg", "min", "max", "product")
    LINEAR_REDUCE_OPS: ClassVar[tuple[str, ...]] = ("sum", "avg")

    reduce_op: str = "sum"

    def __post_init__(self) -> None:
        if self.reduce_op not in self.ALL_REDUCE_OPS:
            raise LayoutError(f"Partial({self.reduce_op!r}) is no reduction; use one of {self.ALL_REDUCE_OPS}")

    def is_partial(self, reduce_op: str | None = None) -> bool:
        return reduce_op is None or reduce_op == self.reduce_op

    def __repr__(self) -> str:
        return f"Partial({self.reduce_op!r})"

    def __str__(self) -> str:
        return f"P({self.reduce_op})"


@dataclass(frozen=True, repr=False)
class Owner(Placement):
    """Only these ranks of the axis hold the tensor, as a pipeline's stage holds its weights.

    On the others the local tensor is empty, or for a scalar means nothing, and an op computes nothing.

    Args:
        ranks: A place along the axis, or several, which then hold replicas. It is kept as a sorted tuple.
    """

    ranks: Any

    def __post_init__(self) -> None:
        ranks = [self.ranks] if isinstance(self.ranks, int) else list(self.ranks)
        if not ranks or not all(type(rank) is int and rank >= 0 for rank in ranks):
            raise LayoutError(f"Owner takes a place along an axis, or several, such as Owner(0); got {self.ranks!r}")
        object.__setattr__(self, "ranks", tuple(sorted(set(ranks))))

    def __repr__(self) -> str:
        return f"Owner({self.ranks if self.ranks[1:] else self.ranks[0]})"

    def __str__(self) -> str:
        return f"O({','.join(map(str, self.ranks))})"


@dataclass(frozen=True, repr=False)
class Shard(Placement):
    """`dim` is seen as `groups x units x block`, and the units are split as `torch.chunk` would split them.

    Args:
        dim: The tensor dim to split.
        block: How many neighbours stay together: the head size, to keep heads whole. A tuple gives each group
            sections of unequal size, such as `(4 * head, head, head)` for a fused grouped-query QKV weight.
        groups: How many equal parts the dim has that are each split alike: 3 for a fused QKV weight.
        order: Axes that split the same dim do so in order of `(order, axis)`, each splitting the piece that the
            one before it left.
    """

    dim: int
    _: KW_ONLY
    block: int | tuple[int, ...] = 1
    groups: int = 1
    order: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.dim, int):
            raise TypeError(f"Shard takes the index of a tensor dim, such as Shard(0), not {self.dim!r}")
        if isinstance(self.block, list):
            object.__setattr__(self, "block", tuple(self.block))
        if not self.blocks or self.groups < 1 or any(block < 1 for block in self.blocks):
            raise LayoutError(f"{self!r} needs a block and groups of at least 1")

    def is_shard(self, dim: int | None = None) -> bool:
        return dim is None or dim == self.dim

    @property
    def blocks(self) -> tuple[int, ...]:
        """The block of each section of a group."""
        return self.block if isinstance(self.block, tuple) else (self.block,)

    @property
    def unit(self) -> int:
        """How many entries of the dim one unit stands for, over all groups and sections."""
        return self.groups * sum(self.blocks)

    @property
    def is_contiguous(self) -> bool:
        """Whether each rank's share is one run of the dim."""
        return self.groups == 1 and len(self.blocks) == 1

    def span(self, size: int, parts: int, index: int) -> tuple[int, int]:
        """The first unit and the number of units that part `index` of `parts` gets, of a dim of `size`."""
        units = size // self.unit
        if units % parts == 0:  # Keeps a symbolic size free of min and max.
            return index * (units // parts), units // parts
        most = (units + parts - 1) // parts
        first = min(index * most, units)
        return first, min(most, units - first)

    def local_size(self, size: int, parts: int, index: int) -> int:
        """How much of a dim of `size` part `index` of `parts` gets."""
        return self.span(size, parts, index)[1] * self.unit

    def ranges(self, size: int, parts: int, index: int) -> list[range]:
        """The runs of a dim of `size` that part `index` of `parts` gets, in order. None is empty."""
        first, count = self.span(size, parts, index)
        runs, start = [], 0
        for block in self.blocks * self.groups if count else ():
            runs.append(range(start + first * block, start + (first + count) * block))
            start += size // self.unit * block
        return runs

    def simplest(self, sizes: list[int], parts: int) -> Shard:
        """The plainest `Shard` that splits a dim of each of `sizes` exactly as this one does."""
        if parts == 1 or all(size == 0 for size in sizes):
            return replace(self, block=1, groups=1)
        blocks, groups = self.blocks, self.groups
        if all(block == blocks[0] for block in blocks):
            blocks, groups = blocks[:1], groups * len(blocks)
        units = [size // self.unit for size in sizes]
        if len(blocks) == 1 and all(count % parts == 0 for count in units):
            return replace(self, block=1, groups=groups)
        # Finer units give the same shares when the largest share stays as it is.
        common = math.gcd(*map(int, blocks))
        finer = max(k for k in _divisors(common) if all(-(-n * k // parts) == -(-n // parts) * k for n in units))
        blocks = tuple(block // finer for block in blocks)
        return replace(self, block=blocks if len(blocks) > 1 else blocks[0], groups=groups)

    @staticmethod
    def local_shard_size_and_offset(curr_local_size: int, num_chunks: int, rank: int) -> tuple[int, int]:
        """The size and start of chunk `rank` of `num_chunks`, under a plain `Shard`."""
        first, count = Shard(0).span(curr_local_size, num_chunks, rank)
        return count, first

    def _options(self) -> str:
        given: dict[str, tuple[Any, int]] = {
            "block": (self.block, 1),
            "groups": (self.groups, 1),
            "order": (self.order, 0),
        }
        return "".join(f", {name}={value}" for name, (value, default) in given.items() if value != default)

    def __repr__(self) -> str:
        return f"Shard(dim={self.dim}{self._options()})"

    def __str__(self) -> str:
        return f"S({self.dim}{self._options()})"


def _divisors(number: int) -> list[int]:
    small = [k for k in range(1, math.isqrt(number) + 1) if number % k == 0]
    return small + [number // k for k in small]
