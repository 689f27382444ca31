"""What `tp`, `cp` and `ep` add to a piece: messages, the kernels that pack them, work for the host, and memory."""

from __future__ import annotations

import math

from shardmesh.parallel.choosing.rank import Load, Rank
from shardmesh.parallel.choosing.survey import Attention, Experts, Part, Piece, Split
from shardmesh.parallel.expert.layer import slice_count
from shardmesh.parallel.expert.travel.table_shape import MOST_SLICES

# How often the kernels around each go over the tensors that it moves.
_PASSES = {"collective": 1.2, "all-to-all": 5, "step of a ring": 16, "experts": 4.4}
# A collective of `tp` runs in one more slice for so many bytes, up to four.
_SLICE_BYTES = 1 << 26


def add_regions(rank: Rank, load: Load, piece: Piece) -> None:
    """Forward, each has a gather and a reduce-scatter. Backward it has those, and its input's gather again."""
    task, whole = rank.task, piece.stream * rank.scale
    link, seconds = rank.ring(whole, rank.shape.tp, 1)
    slices = min(1 + whole / _SLICE_BYTES, 4)
    forward, backward = (0.25, 0.1) if task.sequence_parallel and not task.fp8 else (1, 0.3)
    passes = (load.forward, 2, forward), (load.full, 2, forward), (load.backward, 3, backward), (load.selective, 0, 0)
    for times, each, exposed in passes:
        count = piece.regions * each
        times.wire[link] += count * seconds
        times.waits += count * seconds * exposed
        times.kernels += rank.moving(count * whole * _PASSES["collective"])
        times.host += rank.host("region", piece.regions * (not task.compile)) + rank.host("collective", count * slices)
    results = piece.regions * whole * (1 + rank.stream_share)
    load.saved_if_selective += results
    load.selective.kernels += rank.moving(4 * results)
    load.selective.host += rank.host("collective", 4 * piece.regions * slices)
    load.saved += whole * rank.stream_share * (not task.compile)
    # Weights' gradients are put off, and hold those of the layers' outputs meanwhile.
    layers = [(split, part) for split, part in piece.parts.items() if split.kind == "layers"]
    outputs = sum(sum(part.matmul_outputs) * rank.share(split) for split, part in layers)
    load.working += 3 * whole + outputs * rank.scale


def add_positions(rank: Rank, load: Load, call: Attention) -> None:
    """Teams in a node trade positions for heads, and the teams form a ring."""
    cp, tp, network = rank.shape.cp, rank.shape.tp, rank.profile.network
    share = rank.scale * rank.share(Split("layers", call.heads))
    queries, keys = call.queries * share, call.keys * share
    in_a_node = math.gcd(cp, max(network.ranks_per_node // tp, 1))
    team = math.gcd({"ring": 1, "all_to_all": cp}.get(rank.task.attention, in_a_node), math.ceil(call.heads / tp))
    traded, steps = (2 * queries + keys) * (team > 1), cp // team - 1
    near, trading = rank.ring(traded, team, tp)
    far, passing = rank.ring(2 * steps * (keys + queries / 2), 2, cp * tp // 2)
    # Attention hides the ring, but for its first and last messages.
    waiting = max(passing / max(steps, 1) / 4, passing - call.causal * share)
    for times, rounds in ((load.forward, 1), (load.full, 1), (load.backward, 2)):
        times.wire[near] += trading
        times.wire[far] += rounds * passing
        times.waits += trading + 3 * network.latency * (team > 1) + rounds * waiting
        times.kernels += rank.moving(traded * _PASSES["all-to-all"] + steps * queries * _PASSES["step of a ring"])
        times.host += rank.host("split attention") + rank.host("step of a ring", steps)
    load.selective.kernels += rank.moving(traded * (4 + _PASSES["all-to-all"] / 2))
    load.selective.host += rank.host("split attention")
    load.saved_if_selective += traded
    output = queries * (team > 1)  # It is kept both by heads and by positions.
    load.saved, load.remade = load.saved + output, load.remade + output
    # Attention cuts a compiled block in two, and on a GPU each half was seen to keep its input.
    load.saved += call.queries * rank.scale * rank.stream_share * rank.task.compile
    load.working += 4 * (queries + keys) * bool(steps)


def add_experts(rank: Rank, load: Load, layer: Experts, part: Part, fraction: float) -> None:
    """Each token goes to the ranks of its experts and back, and so does its gradient. It is a `fraction` of `part`."""
    ep, share = rank.shape.ep, rank.scale / rank.shape.tp
    unevenness = math.ceil(layer.count / ep) * ep / layer.count
    # In bytes: the rank's tokens, those that it sends, one for each choice that comes, and the experts' own results.
    tokens = layer.tokens * share
    sent = tokens * min(ep * (1 - (1 - 1 / ep) ** layer.chosen), layer.chosen)
    pairs = tokens * layer.chosen * unevenness
    hidden = max(part.around_matmuls * share * fraction * unevenness - 2 * pairs, 0)
    link, seconds = rank.ring(sent, ep, 1)
    slices = _slices(rank, tokens * min(layer.chosen, ep), link)
    matmuls = part.passes[0].matmuls * share * fraction * unevenness
    moves = rank.moving(2 * sent + pairs * _PASSES["experts"] + hidden)
    reading = rank.moving(load.experts.used * fraction * slices)
    for times, products in ((load.forward, 1), (load.backward, 2)):
        summing = 2 * reading * (products - 1) * (1 - 1 / slices)  # The slices' gradients of the weights.
        times.kernels += (kernels := math.hypot(matmuls, reading) * products + moves + summing)
        times.wire[link] += 2 * seconds
        # Nothing hides the first slice's way there, nor in a forward the last one's way back.
        times.waits += max(seconds * (3 - products) / slices, 2 * seconds - kernels * (1 - 1 / slices / products))
        times.host += rank.host("layer of experts") + rank.host("slice of tokens", slices)
    for times in (load.full, load.selective):
        times.kernels += (2 * matmuls + moves) / 3
    load.saved += pairs + hidden + tokens
    load.saved_if_full += sent + tokens
    load.saved_if_selective += sent + tokens
    load.remade += (pairs + hidden) / slices
    load.working += 2 * sent + (pairs + hidden) / slices
    if rank.shape.tp > 1:
        _add_gathered_tokens(rank, load, layer.tokens * rank.scale)


def _slices(rank: Rank, nbytes: float, link: str) -> int:
    tokens, most = math.ceil(rank.tokens / rank.shape.tp), rank.task.slice_positions
    return min(
        math.ceil(tokens / most) if most else slice_count(tokens, int(nbytes), link == "within_node"), MOST_SLICES
    )


def _add_gathered_tokens(rank: Rank, load: Load, whole: float) -> None:
    """Along `tp`, each rank sends a part of its share's tokens to the experts, and gathers the result."""
    load.saved += whole
    load.saved_if_selective += 2 * whole
    for times in (load.forward, load.backward):
        times.waits += rank.ring(whole, rank.shape.tp, 1)[1]
        times.host += rank.host("collective", 3)
