"""A model of what one block, or the code around the blocks, costs a rank for one micro-batch.

It scales the survey, and adds what each axis adds. Its constants were fitted to `estimate`, and tests hold it to that.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from shardmesh.parallel.choosing.layout import Shape, Task
from shardmesh.parallel.choosing.survey import Experts, Head, Part, Piece, Split, Survey, Weights
from shardmesh.parallel.expert.layer import slice_count
from shardmesh.parallel.expert.travel.table_shape import MOST_SLICES
from shardmesh.parallel.recompute.slices import SLICE

# The host's work in a forward or a backward, in a profile's `op_time`.
_HOST = {"unit": 90, "compiled": 30, "collective": 30, "region": 35, "positions": 300, "ring step": 130}
_HOST |= {"experts": 210, "slice": 120, "recomputed": 190, "logits": 45}
# How often the kernels that an axis adds go over the tensors that it moves, in a forward.
_PASSES = {"region": 2.4, "all-to-all": 5, "ring step": 16, "experts": 4.4, "hidden": 2, "fp8": 5}
# For each logit: the bytes that the loss reads and writes, and those that it holds at one time.
_LOGIT_BYTES = {False: (78, 12), True: (10, 4)}
_MOST_LOGITS, _SLICE_BYTES = 1 << 27, 1 << 26


@dataclass
class Times:
    """Of a forward or a backward. Its kernels may hide what `tp` and the ring send, but not what it `waits` for."""

    kernels: float = 0
    host: float = 0
    waits: float = 0
    wire: dict[str, float] = field(default_factory=lambda: {"within_node": 0, "between_nodes": 0})

    def add(self, other: Times, share: float = 1) -> None:
        self.kernels += share * other.kernels
        self.host += share * other.host
        self.waits += share * other.waits
        for link, seconds in other.wire.items():
            self.wire[link] += share * seconds


@dataclass
class Load:
    """A piece on one rank.

    Attributes:
        again: What a full recomputation repeats, and `selective` what that kind does.
        of_weights: The seconds of the backward that are for the weights' gradients.
        saved: The bytes that wait for the backward pass; `inputs` and `kept` those under the two recomputations.
        working: The bytes that it needs besides while it runs.
        dense: Its weights after `tp` has split them, and `experts` after `ep` has.
    """

    forward: Times = field(default_factory=Times)
    backward: Times = field(default_factory=Times)
    again: Times = field(default_factory=Times)
    selective: Times = field(default_factory=Times)
    of_weights: float = 0
    saved: float = 0
    sliced: float = 0  # What of `saved` a recomputation holds at one time.
    inputs: float = 0
    kept: float = 0
    working: float = 0
    dense: Weights = field(default_factory=Weights)
    experts: Weights = field(default_factory=Weights)


class Rank:
    """Of a mesh, with `rows` of a micro-batch."""

    def __init__(self, survey: Survey, task: Task, shape: Shape, rows: int) -> None:
        self.survey, self.task, self.shape, self.profile = survey, task, shape, task.profile
        self.scale = rows / survey.rows / shape.cp
        self.tokens = rows * survey.length / shape.cp
        self.stream_share = 1 / shape.tp if task.sequence_parallel else 1

    def link(self, size: int, stride: int) -> str:
        """For a group of `size` ranks that lie `stride` apart."""
        node = self.profile.network.ranks_per_node
        return "between_nodes" if self.shape.ranks > node and node % (size * stride) else "within_node"

    def ring(self, nbytes: float, size: int, stride: int) -> tuple[str, float]:
        """The link and the seconds of an all-gather or a reduce-scatter of so many bytes in all."""
        network, link = self.profile.network, self.link(size, stride)
        return link, network.latency + nbytes * (size - 1) / size / getattr(network, link) if size > 1 and nbytes else 0

    def moving(self, nbytes: float) -> float:
        return nbytes / self.profile.bandwidth

    def host(self, what: str, count: float = 1) -> float:
        return _HOST[what] * count * self.profile.op_time

    def share(self, split: Split) -> float:
        if split.kind in ("layers", "squares"):
            return math.ceil(split.units / self.shape.tp) / split.units
        return self.stream_share if split.kind == "stream" else 1 / self.shape.tp

    def load(self, piece: Piece, is_block: bool) -> Load:
        load, passes = Load(), 0.0
        for split, part in piece.parts.items():
            if split.kind == "experts" and piece.experts:
                count = piece.experts[0].count
                load.experts.add(part.weights, math.ceil(count / self.shape.ep) / count)
                continue
            load.dense.add(part.weights, self.share(split) if split.kind == "layers" else 1)
            if split.kind == "squares" and self.shape.cp > 1:
                self._add_fused_scores(load, split, part)
            else:
                passes += self._add_part(load, split, part, piece, is_block)
        load.inputs = load.kept = piece.stream * self.scale * self.stream_share * (not self.task.offload_inputs)
        load.working = piece.spike * self.scale / self.shape.tp
        if is_block:
            self._add_host(load, piece)
        load.again.add(load.forward)
        load.selective.add(load.forward)
        self._spare_attention(load, piece, passes)
        if self.shape.tp > 1 and piece.regions:
            self._add_regions(load, piece)
        if self.shape.cp > 1 and is_block:
            self._add_positions(load, piece)
        for layer in piece.experts:
            self._add_experts(load, layer, piece.parts[Split("experts")], 1 / len(piece.experts))
        return load

    def _add_part(self, load: Load, split: Split, part: Part, piece: Piece, is_block: bool) -> float:
        """Returns its forward's seconds of attention."""
        share, profile = self.scale * self.share(split), self.profile
        in_fp8 = bool(self.task.fp8) and is_block and split.kind == "layers"
        speed, of_attention = profile.fp8_matmul / profile.matmul if in_fp8 else 1, self._attention_factor(piece)
        reading = self.moving(part.weights.used * self.share(split))
        around = (part.matmul_inputs + sum(part.matmul_outputs)) * share
        casts = self.moving(around * _PASSES["fp8"] / 2 * (1 if self.task.compile else 6)) * in_fp8
        for times, own, count in zip((load.forward, load.backward), part.passes, (1, 2), strict=True):
            times.kernels += math.hypot(own.matmuls * share / speed, count * reading * bool(own.matmuls)) + casts * (
                count - 0.5
            )
            times.kernels += (own.attention * of_attention + own.others) * share + own.kernels * profile.kernel_time
            times.host += own.host
        load.of_weights += part.passes[0].matmuls * share / speed * bool(part.weights.trained)
        saved = (part.saved - part.matmul_inputs * 0.3 * in_fp8) * share
        most = self.task.slice_positions or (SLICE if self.shape.cp > 1 else math.inf)
        is_sliced = is_block and not part.passes[0].attention and self.tokens > most
        load.saved, load.sliced = load.saved + saved, load.sliced + (saved * most / self.tokens if is_sliced else saved)
        if is_sliced and self.task.recompute != "none":  # Each slice is computed once more.
            for times in (load.again, load.selective):
                times.kernels += (part.passes[0].matmuls / speed + part.passes[0].others) * share / 2
        return part.passes[0].attention * of_attention * share

    def _attention_factor(self, piece: Piece) -> float:
        """Along `cp` a mask costs nothing, and saves at least what a causal one does."""
        if self.shape.cp == 1 or not any(
            split.kind == "squares" for each in (piece, self.survey.first) for split in each.parts
        ):
            return 1
        seconds = sum(part.passes[0].attention for part in piece.parts.values())
        return min(sum(call.causal for call in piece.attentions) / seconds, 1) if seconds else 1

    def _add_fused_scores(self, load: Load, split: Split, part: Part) -> None:
        seconds = part.passes[0].matmuls * self.scale * self.share(split) * self.profile.matmul / self.profile.attention
        load.forward.kernels += seconds / 2
        load.backward.kernels += seconds * 1.25

    def _add_host(self, load: Load, piece: Piece) -> None:
        for times in (load.forward, load.backward):
            times.host += self.host("compiled") * self.task.compile
        load.again.host += self.host("recomputed")
        load.selective.host += self.host("recomputed") + 2 * load.forward.host * 0.6

    def _spare_attention(self, load: Load, piece: Piece, seconds: float) -> None:
        """Selective recomputation copies what it keeps, when it keeps it and when it uses it."""
        outputs = [nbytes * self.share(split) for split, part in piece.parts.items() for nbytes in part.matmul_outputs]
        kept = sum(call.queries * self.share(Split("layers", call.heads)) for call in piece.attentions)
        kept = (kept + sum(sorted(outputs)[::-1][: self.task.keep_matmuls])) * self.scale
        load.kept += kept
        load.selective.kernels += self.moving(4 * kept) - seconds

    def _add_regions(self, load: Load, piece: Piece) -> None:
        """Forward: a gather and a reduce-scatter. Backward: those, and the input's gather again."""
        whole = piece.stream * self.scale
        link, seconds = self.ring(whole, self.shape.tp, 1)
        slices = min(1 + whole / _SLICE_BYTES, 4)
        hidden = 0.75 if self.task.sequence_parallel and not self.task.fp8 else 0
        for times, count in ((load.forward, 2), (load.again, 2), (load.backward, 3), (load.selective, 0)):
            times.wire[link] += piece.regions * count * seconds
            times.waits += piece.regions * count * seconds * (1 - hidden if count == 2 else 0.1 if hidden else 0.3)
            times.kernels += self.moving(piece.regions * count * whole * _PASSES["region"] / 2)
            times.host += piece.regions * (
                self.host("region") * (not self.task.compile) + self.host("collective", count * slices)
            )
        # Weights' gradients are put off, and hold those of the layers' outputs meanwhile.
        outputs = sum(sum(part.matmul_outputs) * self.share(split) for split, part in piece.parts.items()) * self.scale
        load.saved += whole * self.stream_share * (not self.task.compile)
        kept = piece.regions * whole * (1 + self.stream_share)
        load.kept, load.working = load.kept + kept, load.working + 3 * whole + outputs
        load.selective.kernels += self.moving(4 * kept)

    def _add_positions(self, load: Load, piece: Piece) -> None:
        """Teams in a node trade positions for heads, and the teams form a ring."""
        cp, tp, node = self.shape.cp, self.shape.tp, self.profile.network.ranks_per_node
        for call in piece.attentions:
            share = self.scale * self.share(Split("layers", call.heads))
            queries, keys = call.queries * share, call.keys * share
            most = {"ring": 1, "all_to_all": cp}.get(self.task.attention) or math.gcd(cp, max(node // tp, 1))
            team = math.gcd(most, math.ceil(call.heads / tp))
            traded, steps = (2 * queries + keys) * (team > 1), cp // team - 1
            link, trade = self.ring(traded, team, tp)
            far, passed = self.ring(2 * steps * (keys + queries / 2), 2, cp * tp // 2 or 1)
            for times, count in ((load.forward, 1), (load.again, 1), (load.backward, 2)):
                times.wire[link] += trade
                times.wire[far] += count * passed
                times.waits += trade + 3 * self.profile.network.latency * (team > 1)
                times.waits += count * max(passed / max(steps, 1) / 4, passed - call.causal * share)
                times.kernels += self.moving(traded * _PASSES["all-to-all"] + steps * queries * _PASSES["ring step"])
                times.host += self.host("positions") + self.host("ring step", steps)
            load.saved, load.sliced = load.saved + queries * (team > 1), load.sliced + queries * (team > 1)
            load.kept += traded
            load.working += (4 * queries + 4 * keys) * bool(steps)
            load.selective.kernels += self.moving(traded * (4 + _PASSES["all-to-all"] / 2))
            load.selective.host += self.host("positions")

    def _add_experts(self, load: Load, layer: Experts, part: Part, fraction: float) -> None:
        """Each token goes to the ranks of its experts and back, and so does its gradient."""
        ep, share = self.shape.ep, self.scale / self.shape.tp
        tokens = layer.tokens * share
        pairs = tokens * layer.chosen * math.ceil(layer.count / ep) * ep / layer.count
        sent = tokens * min(ep * (1 - (1 - 1 / ep) ** layer.chosen) * 1.02, layer.chosen)
        hidden = max((part.matmul_inputs + sum(part.matmul_outputs)) * share * fraction - 2 * pairs, 0)
        matmuls = part.passes[0].matmuls * share * fraction * pairs / max(tokens * layer.chosen, 1)
        link, seconds = self.ring(sent, ep, 1)
        count = math.ceil(self.tokens / self.shape.tp)
        slices = slice_count(count, int(tokens * min(layer.chosen, ep)), link == "within_node")
        slices = min(math.ceil(count / self.task.slice_positions) if self.task.slice_positions else slices, MOST_SLICES)
        moves = self.moving(2 * sent + pairs * _PASSES["experts"] + hidden * _PASSES["hidden"] / 2)
        reading = self.moving(load.experts.used * fraction * slices)
        for times, work in ((load.forward, 1), (load.backward, 2)):
            kernels = math.hypot(matmuls, reading) * work + moves + 2 * reading * (work - 1) * (1 - 1 / slices)
            times.kernels += kernels
            times.wire[link] += 2 * seconds
            times.waits += max(seconds * (3 - work) / slices, 2 * seconds - kernels * (1 - 1 / slices / work))
            times.host += self.host("experts") + self.host("slice", slices)
        for times in (load.again, load.selective):
            times.kernels += matmuls * 2 / 3 + moves / 3
        load.saved += pairs + hidden + tokens
        load.sliced += (pairs + hidden) / slices
        load.inputs, load.kept = load.inputs + sent + tokens, load.kept + sent + tokens
        load.working += 2 * sent + (pairs + hidden) / slices
        if self.shape.tp > 1:
            whole = layer.tokens * self.scale
            gather = self.ring(whole, self.shape.tp, 1)[1]
            load.saved, load.kept = load.saved + whole, load.kept + 2 * whole
            for times in (load.forward, load.backward):
                times.waits, times.host = times.waits + gather, times.host + self.host("collective", 3)

    def logits(self, head: Head, saves_memory: bool) -> Load:
        """They are computed in slices, which are kept if there are few positions, and else computed again."""
        load, positions, classes = Load(), head.positions * self.scale, head.classes / self.shape.tp
        load.dense.add(head.weights, 1 / self.shape.tp)
        logits, (passes, held) = positions * classes, _LOGIT_BYTES[self.task.compile]
        rate = self.profile.matmul if head.itemsize == 2 else self.profile.float32_matmul
        matmul, keeps = 2 * logits * head.width / rate, positions <= (2 if saves_memory else 4) * head.width
        slices = 1 << (max(min(int(logits) >> 16, 8), math.ceil(logits / _MOST_LOGITS), 1) - 1).bit_length()
        inputs = positions * head.width * head.itemsize
        gather = self.ring(inputs, self.shape.tp, 1)[1]
        for times, count in ((load.forward, 1), (load.backward, 1 + bool(head.weights.trained) + (not keeps))):
            times.kernels = count * matmul + self.moving(logits * passes / 2 + slices * inputs * (count > 1) * 2)
            times.host = self.host("logits", slices) + self.host("unit", 3)
            times.waits = gather
        load.saved = load.sliced = logits * head.itemsize * keeps + inputs + load.dense.used
        load.working = logits / slices * held + 3 * inputs + load.dense.used * bool(head.weights.trained)
        return load
