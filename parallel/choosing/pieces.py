"""What a block, the code around the blocks, or an output layer costs a rank: the survey, scaled to its share."""

from __future__ import annotations

import math

from shardmesh.parallel.choosing import exchanges
from shardmesh.parallel.choosing.rank import Load, Rank
from shardmesh.parallel.choosing.survey import EXPERTS, Head, Part, Piece, Split
from shardmesh.parallel.logits.slices import slice_count
from shardmesh.parallel.recompute.slices import SLICE

# Eager, and compiled: how often fp8's casts go over the tensors around a matmul, and for each logit the bytes that a
# loss reads and writes, and those that it holds at one time.
_FP8_PASSES, _LOGIT_TRAFFIC, _LOGIT_BYTES = (15, 2.5), (78, 10), (12, 4)


def load_of(rank: Rank, piece: Piece, is_block: bool) -> Load:
    load, shape = Load(), rank.shape
    for split, part in piece.parts.items():
        if split == EXPERTS and piece.experts:
            count = piece.experts[0].count
            load.experts.add(part.weights, math.ceil(count / shape.ep) / count)
        elif split.kind == "squares" and shape.cp > 1:
            _add_as_fused_attention(rank, load, split, part)
        else:
            load.dense.add(part.weights, rank.share(split) if split.kind == "layers" else 1)
            _add_part(rank, load, piece, split, is_block)
    load.working = piece.spike * rank.scale / shape.tp
    if is_block:
        for times in (load.forward, load.backward):
            times.host += rank.host("compiled block", rank.task.compile)
        _add_recomputation(rank, load, piece)
    if shape.tp > 1 and piece.regions:
        exchanges.add_regions(rank, load, piece)
    for call in piece.attentions if shape.cp > 1 and is_block else ():
        exchanges.add_positions(rank, load, call)
    for layer in piece.experts:
        exchanges.add_experts(rank, load, layer, piece.parts[EXPERTS], 1 / len(piece.experts))
    return load


def _add_part(rank: Rank, load: Load, piece: Piece, split: Split, is_block: bool) -> None:
    part, task, profile = piece.parts[split], rank.task, rank.profile
    is_whole = is_block and split.kind == "stream" and not piece.regions
    share = rank.scale * (1 if is_whole else rank.share(split))
    in_fp8 = bool(task.fp8) and is_block and split.kind == "layers"
    of_matmuls = share * (profile.matmul / profile.fp8_matmul if in_fp8 else 1)
    of_attention = share * _without_masks(rank, piece)
    reading = rank.moving(part.weights.used * rank.share(split))
    casts = rank.moving(part.around_matmuls * share * _FP8_PASSES[task.compile]) * in_fp8
    for times, own, products in zip((load.forward, load.backward), part.passes, (1, 2), strict=True):
        times.kernels += math.hypot(own.matmuls * of_matmuls, products * reading) if own.matmuls else 0
        times.kernels += own.attention * of_attention + own.others * share + casts * (products - 0.5)
        times.kernels += own.kernels * profile.kernel_time
        times.host += own.host
    forward = part.passes[0]
    load.selective.kernels -= forward.attention * of_attention
    load.of_weights += forward.matmuls * of_matmuls * bool(part.weights.trained)
    saved = (part.saved - 0.3 * part.matmul_inputs * in_fp8) * share  # A matmul in fp8 keeps its input in fp8.
    load.saved += saved
    most = task.slice_positions or (SLICE if rank.shape.cp > 1 else math.inf)
    is_sliced = is_block and not forward.attention and rank.tokens > most
    load.remade += saved * most / rank.tokens if is_sliced else saved
    for times in (load.full, load.selective) if is_sliced else ():  # Each slice is computed once more, in part.
        times.kernels += (forward.matmuls * of_matmuls + forward.others * share) / 2


def _without_masks(rank: Rank, piece: Piece) -> float:
    """The share of attention's time that is left along `cp`, where a mask saves at least what a causal one does."""
    seconds = sum(part.passes[0].attention for part in piece.parts.values())
    has_masks = any(split.kind == "squares" for split in (*piece.parts, *rank.survey.first.parts))
    if rank.shape.cp == 1 or not (seconds and has_masks):
        return 1
    return min(sum(call.causal for call in piece.attentions) / seconds, 1)


def _add_as_fused_attention(rank: Rank, load: Load, split: Split, part: Part) -> None:
    whole = part.passes[0].matmuls * rank.scale * rank.share(split) * rank.profile.matmul / rank.profile.attention
    load.forward.kernels += whole / 2
    load.selective.kernels -= whole / 2
    load.backward.kernels += 2.5 * whole / 2


def _add_recomputation(rank: Rank, load: Load, piece: Piece) -> None:
    """The selective kind watches each op from Python, and copies what it keeps, both then and when it uses it."""
    for times in (load.full, load.selective):
        times.add(load.forward).host += rank.host("recomputed block")
    load.selective.host += 1.2 * load.forward.host
    of_matmuls = [nbytes * rank.share(split) for split, part in piece.parts.items() for nbytes in part.matmul_outputs]
    of_attention = [call.queries * rank.share(Split("layers", call.heads)) for call in piece.attentions]
    kept = rank.scale * sum(of_attention + sorted(of_matmuls, reverse=True)[: rank.task.keep_matmuls])
    load.inputs = piece.stream * rank.scale * rank.stream_share
    load.saved_if_full = 0 if rank.task.offload_inputs else load.inputs
    load.saved_if_selective = load.saved_if_full + kept
    load.selective.kernels += rank.moving(4 * kept)


def load_of_logits(rank: Rank, head: Head, saves_memory: bool) -> Load:
    """They are computed in slices, which are kept if there are few positions, and else computed again."""
    load, profile, tp, is_compiled = Load(), rank.profile, rank.shape.tp, rank.task.compile
    load.dense.add(head.weights, 1 / tp)
    positions = head.positions * rank.scale
    logits, inputs = positions * head.classes / tp, positions * head.width * head.itemsize
    matmul = 2 * logits * head.width / (profile.matmul if head.itemsize == 2 else profile.float32_matmul)
    slices, trains = slice_count(int(logits)), bool(head.weights.trained)
    are_kept = positions <= (2 if saves_memory else 4) * head.width
    for times, matmuls in ((load.forward, 1), (load.backward, 1 + trains + (not are_kept))):
        times.kernels = matmuls * matmul + rank.moving(logits * _LOGIT_TRAFFIC[is_compiled] / 2)
        times.host = rank.host("slice of logits", slices) + rank.host("unit", 3)
        times.waits = rank.ring(inputs, tp, 1)[1]
    load.backward.kernels += rank.moving(2 * slices * inputs)  # Each slice adds to the input's gradient.
    load.saved = logits * head.itemsize * are_kept + inputs + load.dense.used
    load.working = logits / slices * _LOGIT_BYTES[is_compiled] + 3 * inputs + load.dense.used * trains
    return load
