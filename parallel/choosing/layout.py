"""What is to be chosen, what it is chosen for, and what a choice is modelled to cost."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from shardmesh.parallel.expert.style import ExpertParallel
from shardmesh.parallel.fsdp import CPUOffloadPolicy
from shardmesh.parallel.hardware.profile import DeviceProfile
from shardmesh.parallel.hardware.shipped import USABLE
from shardmesh.parallel.options import Options
from shardmesh.parallel.rows.axes import NAMES
from shardmesh.parallel.tables import describe


class Shape(NamedTuple):
    """The sizes of a mesh's axes, from the outermost, and `ep`."""

    pp: int
    dp_replicate: int
    dp: int
    cp: int
    tp: int
    ep: int = 1

    @property
    def ranks(self) -> int:
        return self.pp * self.shares * self.cp * self.tp

    @property
    def shares(self) -> int:
        return self.dp_replicate * self.dp

    @property
    def mesh(self) -> dict[str, int]:
        """Without the axes of one rank, but for `dp` if no other is left."""
        return {name: size for name, size in zip(NAMES, self, strict=False) if size > 1} or {"dp": 1}


class Layout(NamedTuple):
    """`stages` are the blocks that each stage of a pipeline gets."""

    shape: Shape
    recompute: str = "none"
    microbatches: int = 1
    schedule: str | None = None
    stages: tuple[int, ...] | None = None
    has_experts: bool = False

    @property
    def chunks(self) -> int:
        """The stages on each rank."""
        return len(self.stages) // self.shape.pp if self.stages else 1

    @property
    def options(self) -> dict[str, Any]:
        """For `parallelize`, without those that are its defaults."""
        options = {"ep": self.shape.ep, "schedule": self.schedule, "recompute": self.recompute}
        options["stages"] = self.stages and list(self.stages)  # type: ignore[assignment]
        options["microbatches"] = self.microbatches
        if self.has_experts and self.shape.ep == 1:  # Their own code would run on all ranks' tokens.
            options["experts"] = ExpertParallel()  # type: ignore[assignment]
        return {name: value for name, value in options.items() if value not in (1, "none", None)}

    def __str__(self) -> str:
        words = [describe(self.shape.mesh), *[f"ep={self.shape.ep}"] * (self.shape.ep > 1)]
        words += [f"schedule={self.schedule}"] * bool(self.schedule)
        words += [f"recompute={self.recompute}"] * (self.recompute != "none")
        return " ".join(words + [f"microbatches={self.microbatches}"] * (self.microbatches > 1))


@dataclass(frozen=True, kw_only=True)
class Task(Options):
    """A step on a batch of `rows`. The options of a `Layout` that are None here are to be chosen."""

    profile: DeviceProfile
    rows: int

    def rows_of_a_share(self, shape: Shape) -> int:
        return self.rows if self.local_batches else math.ceil(self.rows / shape.shares)

    @property
    def offloads(self) -> bool:
        return isinstance(self.offload_policy, CPUOffloadPolicy)

    @property
    def room(self) -> float:
        """The most that a layout may need."""
        return self.memory_limit or USABLE * self.profile.memory


class Cost(NamedTuple):
    """Of a step. The figures are as an `Estimate` has them, for the rank that needs the most."""

    step: float
    peak: float
    exposed: float
    idle: float
    utilization: float
    is_host_bound: bool


class Option(NamedTuple):
    layout: Layout
    cost: Cost
