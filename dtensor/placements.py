"""How one mesh axis holds a tensor: split along a dim, replicated, on some ranks, or as a pending reduction."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar

from shardmesh.dtensor.torch_private import ConstantMeta


class LayoutError(ValueError, RuntimeError):
    """A mesh, placement or shape that does not fit.

    It is both a `ValueError` and a `RuntimeError`, since PyTorch raises either for these.

    Example:
        >>> try:
        ...     distribute_tensor(torch.ones(4), mesh, [Shard(1)])
        ... except LayoutError as error:
        ...     print(error)
        Shard(dim=1) is out of range for a tensor of 1 dims; use a dim from -1 to 0
    """


class Placement(metaclass=ConstantMeta):
    """How the ranks along one axis of a mesh hold a tensor: the base of `Shard`, `Replicate`, `Partial` and `Owner`.

    Example:
        >>> x = ones(4, 4, device_mesh=mesh, placements=[Shard(1)])
        >>> placement: Placement = x.placements[0]
        >>> print(placement.is_shard(), placement.is_shard(0), placement.is_replicate())
        True False False
        >>> print(x.sum().placements[0].is_partial())
        True
    """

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
    """Every rank along the axis holds the same values.

    Example:
        >>> x = distribute_tensor(torch.arange(4), mesh, [Shard(0)])
        >>> print(x.redistribute(mesh, [Replicate()]).to_local())  # One all-gather.
        tensor([0, 1, 2, 3])
    """

    def is_replicate(self) -> bool:
        return True

    def __repr__(self) -> str:
        return "Replicate()"

    def __str__(self) -> str:
        return "R"


@dataclass(frozen=True, repr=False)
class Partial(Placement):
    """Each rank along the axis holds one term of a sum, or of another reduction, that is made when it is needed.

    Args:
        reduce_op: "sum", "avg", "min", "max" or "product".

    Example:
        >>> x = DTensor.from_local(torch.tensor([1.0 + rank]), mesh, [Partial()])
        >>> print(x.to_local())  # One term of the sum; rank 1 has 2.
        tensor([1.])
        >>> print(x.full_tensor())
        tensor([3.])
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

    Example:
        >>> x = distribute_tensor(torch.arange(3), mesh, [Owner(1)])
        >>> print(x.to_local().numel())  # Rank 1 has all three.
        0
        >>> print((2 * x).full_tensor())
        tensor([0, 2, 4])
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
    """Each rank along the axis holds one part of a dim, cut as `torch.chunk` would cut it.

    With `block` or `groups`, the dim is seen as `groups x units x block`, and it is the units that are cut.

    Args:
        dim: The tensor dim to split.
        block: How many neighbours stay together: the head size, to keep heads whole. A tuple gives each group
            sections of unequal size, such as `(4 * head, head, head)` for a fused grouped-query QKV weight.
        groups: How many equal parts the dim has that are each split alike: 3 for a fused QKV weight.
        order: Axes that split the same dim do so in order of `(order, axis)`, each splitting the piece that the
            one before it left.

    Example:
        >>> def share(placement):
        ...     return distribute_tensor(torch.arange(12), mesh, [placement]).to_local().tolist()
        >>> print(share(Shard(0)))
        [0, 1, 2, 3, 4, 5]
        >>> print(share(Shard(0, block=4)))  # Two of three heads of size 4.
        [0, 1, 2, 3, 4, 5, 6, 7]
        >>> print(share(Shard(0, groups=3)))  # Half of each of Q, K and V.
        [0, 1, 4, 5, 8, 9]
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
