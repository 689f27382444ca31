"""The `dry` back end with a modelled network: each call also takes the time that a ring would."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from shardmesh.collectives.backends.base import DONE, Work
from shardmesh.collectives.backends.dry import Dry
from shardmesh.collectives.journal import Entry
from shardmesh.collectives.streams import SideStream, wait_for


@dataclass(frozen=True)
class Network:
    """A model of a cluster's links, by which `init("dry", network=...)` gives each collective its time.

    The defaults stand for nodes of 8 H100s with InfiniBand.

    Attributes:
        ranks_per_node: Consecutive ranks share a node.
        within_node: The bytes a second that each rank can send inside its node.
        between_nodes: The bytes a second that each rank can send to other nodes.
        latency: The seconds that each collective or send takes besides.

    Example, in one process:
        >>> import time
        >>> slow = collectives.Network(latency=0.05)
        >>> world = collectives.init("dry", world_size=64, network=slow)
        >>> start = time.perf_counter()
        >>> world.all_reduce(torch.ones(1024))
        >>> print(time.perf_counter() - start >= 0.05)
        True
    """

    ranks_per_node: int = 8
    within_node: float = 360e9
    between_nodes: float = 45e9
    latency: float = 20e-6

    def __post_init__(self) -> None:
        if type(self.ranks_per_node) is not int or self.ranks_per_node < 1:
            raise ValueError(f"ranks_per_node must be a whole number above 0, not {self.ranks_per_node!r}")
        for name in ("within_node", "between_nodes"):
            if not (isinstance(speed := getattr(self, name), int | float) and speed > 0):
                raise ValueError(f"{name} must be a positive number of bytes a second, not {speed!r}")
        if not (isinstance(self.latency, int | float) and 0 <= self.latency < math.inf):
            raise ValueError(f"latency must be a number of seconds, not {self.latency!r}")


def slowest_link(network: Network, ranks: Sequence[int]) -> str:
    """The name of the bandwidth that limits a ring through these ranks."""
    nodes = len({rank // network.ranks_per_node for rank in ranks})
    crossed = ["between_nodes"] * (nodes > 1) + ["within_node"] * (nodes < len(ranks))
    return min(crossed, key=lambda name: getattr(network, name))


class Link:
    """Carries one transfer at a time, in the order in which the host starts them."""

    def __init__(self, device: torch.device) -> None:
        self._side = SideStream.on(device, priority=-1)
        self._free_at = 0.0

    def occupy(self, seconds: float) -> Work:
        if self._side.stream is not None:
            from shardmesh.collectives.backends.spin_kernel import spin

            done: Any = self._side.queue(spin, seconds, self._side.stream.device_index)
            return Work(partial(wait_for, done), done.query)
        self._free_at = end = max(self._free_at, time.monotonic()) + seconds
        return Work(lambda: time.sleep(max(end - time.monotonic(), 0)), lambda: time.monotonic() >= end)


class Modelled(Dry):
    """The outputs are filled on the caller's stream, while the link is busy."""

    def __init__(self, rank: int, size: int, link: Link, bandwidth: float, latency: float) -> None:
        super().__init__(rank, size)
        self.link, self.bandwidth, self.latency = link, bandwidth, latency

    def run(self, entry: Entry, method: str, args: tuple[Any, ...], async_op: bool) -> Work:
        if method == "replayed":  # The graph holds its collectives' times.
            return DONE
        work = self.link.occupy(self.latency + self._bytes_moved(method, args) / self.bandwidth)
        super().run(entry, method, args, async_op)
        if not async_op:
            work.wait()
        return work

    def _bytes_moved(self, method: str, args: tuple[Any, ...]) -> float:
        """By the busiest rank that this one knows of, in one direction."""
        others = (self.size - 1) / self.size
        match method, args:
            case "all_reduce", (tensor, *_):
                return 2 * others * tensor.nbytes
            case "broadcast", (tensor, _):
                return tensor.nbytes
            case ("all_gather", (whole, *_)) | ("reduce_scatter", (_, whole, *_)):
                return others * whole.nbytes
            case ("all_gather_many", (wholes, _)) | ("reduce_scatter_many", (_, wholes, _)):
                return others * sum(whole.nbytes for whole in wholes)
            case ("gather", (whole, part, *_)) | ("scatter", (part, whole, *_)):
                return part.nbytes * (self.size - 1) if whole is None else whole.nbytes - part.nbytes
            case "all_to_all", (out, tensor, _, counts):
                kept = counts[self.rank] if counts else tensor.numel() // self.size
                return max(out.nbytes, tensor.nbytes) - kept * tensor.element_size()
        return 0
