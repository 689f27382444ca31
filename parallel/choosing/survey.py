"""What a few rows cost a model on one device, sorted by how each axis would divide it."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal, NamedTuple


class Split(NamedTuple):
    """How `tp` divides some of a block's work.

    Attributes:
        kind: "layers" are cut by their features, and the "stream" between them by its positions. "experts" are cut by
            `ep`. "squares" are masks and scores with an entry for each pair of positions, which `cp` does without.
        units: For layers and squares: how many heads or features there are to deal out. One stays whole.
    """

    kind: Literal["layers", "stream", "experts", "squares"]
    units: int = 1


STREAM, EXPERTS = Split("stream"), Split("experts")


@dataclass
class Pass:
    """The seconds of a forward's or a backward's kernels that grow with the tokens, and of the host, which do not."""

    matmuls: float = 0
    attention: float = 0
    others: float = 0
    kernels: int = 0
    host: float = 0


@dataclass
class Weights:
    """Bytes: as they are stored, as they are computed with, and of their gradients as stored and as reduced."""

    stored: float = 0
    used: float = 0
    trained: float = 0
    reduced: float = 0

    def add(self, other: Weights, share: float = 1) -> None:
        for name, nbytes in vars(other).items():
            vars(self)[name] += nbytes * share


@dataclass
class Part:
    """`saved` bytes wait for the backward pass. The other two are those of the activations around its matmuls."""

    passes: tuple[Pass, Pass] = field(default_factory=lambda: (Pass(), Pass()))
    weights: Weights = field(default_factory=Weights)
    saved: int = 0
    matmul_inputs: int = 0
    matmul_outputs: list[int] = field(default_factory=list)

    @property
    def around_matmuls(self) -> int:
        return self.matmul_inputs + sum(self.matmul_outputs)


class Attention(NamedTuple):
    """The bytes of one call's queries and of its keys with their values, and its forward's seconds if it is causal."""

    queries: int
    keys: int
    heads: int
    causal: float


class Experts(NamedTuple):
    """One layer's: how many there are, how many a token chooses, and the bytes of the tokens."""

    count: int  # type: ignore[assignment]
    chosen: float
    tokens: int


@dataclass(eq=False)
class Piece:
    """A block, or all the code before the first one or after it.

    Attributes:
        stream: The bytes of its input, or for the code around the blocks of theirs.
        regions: How many runs of layers `tp` splits, each between a gather and a reduce-scatter.
        spike: The bytes that its backward pass needs beyond what was saved.
    """

    parts: dict[Split, Part] = field(default_factory=lambda: defaultdict(Part))
    attentions: list[Attention] = field(default_factory=list)
    experts: list[Experts] = field(default_factory=list)
    stream: int = 0
    regions: int = 0
    spike: int = 0


class Head(NamedTuple):
    """An output layer with lazy logits. `itemsize` is of its matmul's operands."""

    positions: int
    width: int
    classes: int
    itemsize: int
    weights: Weights
    is_tied: bool


@dataclass
class Survey:
    """Like blocks are one object.

    Attributes:
        rows: How many rows all this is for.
        length: The tokens in a row.
        flops: The model's, forward and backward.
        can_cut_rows: Whether the batch can be cut into micro-batches, and its loss has no sum over the rows.
        has_loss: Whether the model gave one. If not, its user's is unknown.
        mixes_rows: Whether those may change its numbers: it has batch norm, or a loss that is no plain mean.
        can_recompute: Whether its blocks leave their inputs as they were.
        can_cut_positions: Whether it has attention that `cp` can split.
        mixes_positions: Whether its blocks also have convolutions, scans or other attention on which `cp` is slow.
    """

    first: Piece
    blocks: list[Piece]
    last: Piece
    heads: list[Head]
    rows: int
    length: int
    flops: float
    can_cut_rows: bool
    has_loss: bool
    mixes_rows: bool
    has_batch_norm: bool
    can_recompute: bool
    can_cut_positions: bool
    mixes_positions: bool
