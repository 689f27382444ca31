"""A piece as FSDP runs it: its passes, with the gathers and reductions of its weights beside them."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from shardmesh.parallel.choosing.rank import Load, Rank, Times
from shardmesh.parallel.choosing.survey import Weights

# The share of FSDP's traffic that a block's own messages queue behind, if they take the same link.
_QUEUED = 0.57


class Seconds(NamedTuple):
    """All in all, if the network took no time, and the host's alone."""

    total: float = 0
    without_network: float = 0
    host: float = 0

    def plus(self, other: Seconds, count: float = 1) -> Seconds:
        return Seconds(self[0] + count * other[0], self[1] + count * other[1], self[2] + count * other[2])


def _slower(a: float, b: float) -> float:
    """Of two things that run side by side, the slower sets the pace, but not at every moment."""
    return float((a**4 + b**4) ** 0.25)


class Unit:
    """Nothing runs while the weights of the one that `is_first` travel, at the start and the end of a micro-batch.

    Attributes:
        sharded: A rank's shards.
        whole: The weights as they are gathered.
        held: The bytes that it takes if it stays gathered from one micro-batch to the next.
    """

    def __init__(self, rank: Rank, load: Load, is_block: bool = False, is_first: bool = False) -> None:
        self.rank, self.load, self.is_block, self.is_first = rank, load, is_block, is_first
        self.sharded, self.whole = Weights(), Weights()
        self._gather, self._reduce, self._sum = Times(), Times(), Times()
        shape = rank.shape
        self._shard(load.dense, shape.dp * shape.cp, shape.tp, in_fp8=is_block and bool(rank.task.fp8))
        self._shard(load.experts, shape.dp * shape.cp * shape.tp // shape.ep, shape.ep, in_fp8=False)
        self.held = self.whole.used + self.whole.reduced
        for times in (self._gather, self._reduce):
            times.host = rank.host("unit", bool(self.whole.stored))
            times.waits = self.sharded.stored / rank.profile.host_bandwidth / 2 * rank.task.offloads
        self.seconds = cache(self._seconds)

    def _shard(self, weights: Weights, ranks: int, stride: int, in_fp8: bool) -> None:
        rank, shape = self.rank, self.rank.shape
        self.sharded.add(weights, 1 / ranks)
        self.whole.add(weights)
        sent = weights.used / 2 if in_fp8 else weights.used
        replicas = 2 * weights.reduced / ranks, shape.dp_replicate, shape.dp * shape.cp * shape.tp
        collectives = (sent, ranks, stride), (weights.reduced, ranks, stride), replicas
        for times, collective in zip((self._gather, self._reduce, self._sum), collectives, strict=True):
            link, seconds = rank.ring(*collective)
            times.wire[link] += seconds
        self._gather.kernels += rank.moving((weights.stored + sent) / ranks + 1.6 * sent * (ranks > 1))
        self._reduce.kernels += rank.moving(2 * weights.reduced / ranks)

    def _seconds(self, recompute: str, is_kept: bool, is_alone: bool) -> Seconds:
        """Of one micro-batch. One that `is_alone` has what a step does once: it is both the first and the last."""
        load = self.load
        backward = Times().add(load.backward, {"none": Times(), "selective": load.selective}.get(recompute, load.full))
        if is_kept and not is_alone:
            # A block's matmuls add to its gradients. Any other gradient is first made, and then cast and added.
            adding = Times(self.rank.moving(self.whole.reduced * (1 if self.is_block else 4.5)))
            return self._beside(load.forward).plus(self._beside(backward, adding))
        collectives = [self._reduce, *[self._gather] * (self.is_block and not is_kept), *[self._sum] * is_alone]
        return self._beside(load.forward, self._gather).plus(self._beside(backward, *collectives))

    def _beside(self, own: Times, *others: Times) -> Seconds:
        """Kernels hide the wire, each link by itself."""
        total = Times().add(own, *others)
        queued = sum(total.wire[link] - seconds for link, seconds in own.wire.items() if seconds)
        busy, wire = total.kernels + total.waits + _QUEUED * queued, total.wire.values()
        device = busy + sum(wire) if self.is_first else _slower(busy, max(wire))
        return Seconds(_slower(device, total.host), _slower(total.kernels, total.host), total.host)
