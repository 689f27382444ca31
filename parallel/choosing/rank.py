"""One rank of a mesh with its part of a micro-batch, and the terms in which a piece's cost to it is counted.

The constants of this model, here and in the files that use it, were fitted to `estimate`. Tests hold them to that.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from shardmesh.parallel.choosing.layout import Shape, Task
from shardmesh.parallel.choosing.survey import Split, Survey, Weights

# What each adds to the host's work in a forward or a backward, in a profile's `op_time`.
_HOST = {
    "unit": 90,
    "compiled block": 30,
    "recomputed block": 190,
    "region": 35,
    "collective": 30,
    "split attention": 300,
    "step of a ring": 130,
    "layer of experts": 210,
    "slice of tokens": 120,
    "slice of logits": 45,
    "micro-batch": 580,
    "stage": 250,
    "block elsewhere": 45,
}


@dataclass
class Times:
    """The seconds of a forward or a backward.

    Attributes:
        wire: For which each link is busy. Kernels may hide that.
        waits: For which the kernels must wait for it all the same.
    """

    kernels: float = 0
    host: float = 0
    waits: float = 0
    wire: dict[str, float] = field(default_factory=lambda: {"within_node": 0, "between_nodes": 0})

    def add(self, *others: Times) -> Times:
        for other in others:
            self.kernels += other.kernels
            self.host += other.host
            self.waits += other.waits
            for link, seconds in other.wire.items():
                self.wire[link] += seconds
        return self


@dataclass
class Load:
    """A piece on one rank, for one micro-batch.

    Attributes:
        full: What a full recomputation repeats.
        selective: What a selective one does.
        of_weights: The seconds of the backward that are for the weights' gradients.
        saved: The bytes that wait for the backward pass.
        inputs: Those of its input alone.
        saved_if_full: Those that wait under full recomputation.
        saved_if_selective: The same under selective recomputation.
        remade: Those that a recomputation makes and holds at one time.
        working: Those that its backward needs besides.
        dense: Its weights after `tp` has split them.
        experts: Its experts' after `ep` has.
    """

    forward: Times = field(default_factory=Times)
    backward: Times = field(default_factory=Times)
    full: Times = field(default_factory=Times)
    selective: Times = field(default_factory=Times)
    of_weights: float = 0
    saved: float = 0
    inputs: float = 0
    saved_if_full: float = 0
    saved_if_selective: float = 0
    remade: float = 0
    working: float = 0
    dense: Weights = field(default_factory=Weights)
    experts: Weights = field(default_factory=Weights)


class Rank:
    """It has `rows` of a micro-batch.

    Attributes:
        scale: Its tokens over the survey's. The ranks along `tp` have the same ones.
    """

    def __init__(self, survey: Survey, task: Task, shape: Shape, rows: int) -> None:
        self.survey, self.task, self.shape, self.profile = survey, task, shape, task.profile
        self.scale = rows / survey.rows / shape.cp
        self.tokens = rows * survey.length / shape.cp
        self.stream_share = 1 / shape.tp if task.sequence_parallel else 1

    def share(self, split: Split) -> float:
        """Of such work, what the busiest rank along `tp` has."""
        if split.kind in ("layers", "squares"):
            return math.ceil(split.units / self.shape.tp) / split.units
        return self.stream_share if split.kind == "stream" else 1 / self.shape.tp

    def ring(self, nbytes: float, size: int, stride: int) -> tuple[str, float]:
        """The link and the seconds of an all-gather of so many bytes in all, among ranks that lie `stride` apart."""
        network = self.profile.network
        crosses = self.shape.ranks > network.ranks_per_node and network.ranks_per_node % (size * stride)
        link = "between_nodes" if crosses else "within_node"
        if size == 1 or not nbytes:
            return link, 0
        return link, network.latency + nbytes * (size - 1) / size / getattr(network, link)

    def moving(self, nbytes: float) -> float:
        """The seconds of kernels that read and write so much."""
        return nbytes / self.profile.bandwidth

    def host(self, what: str, count: float = 1) -> float:
        return _HOST[what] * count * self.profile.op_time
