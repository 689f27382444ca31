"""What trainers log of each position's distribution. Lazy logits give it in one pass over their slices."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from shardmesh.parallel.logits.slices import Vocabulary


def moments(logits: Tensor) -> list[Tensor]:
    """Along the last dim, with no gradient: the entropy, the mean, the log of the sum of p², and the best class."""
    if has_torch_function_unary(logits):
        return handle_torch_function(moments, (logits,), logits)
    z = logits.detach().float()
    logs = z.log_softmax(-1)
    return [-(logs.exp() * logs).sum(-1), z.mean(-1), (2 * logs).logsumexp(-1), z.argmax(-1)]


@torch.no_grad()
def moments_in_slices(x: Tensor, weight: Tensor, bias: Tensor | None, words: Vocabulary) -> list[Tensor]:
    """For each row of `x`. One all-gather."""
    summary = _of_nothing(x)
    for part in words.slices(len(x), len(weight)):
        z = words.logits(x, weight[part], None if bias is None else bias[part]).float()
        summary = _merged(torch.stack([summary, _of_slice(z, words.first + part.start)]))
    normalizer, expected, total, squares, _, best = _merged(words.of_all_ranks(summary)).unbind(1)
    entropy, mean, log_squares = normalizer - expected, total / words.size, squares - 2 * normalizer
    return [entropy.float(), mean.float(), log_squares.float(), best.long()]


def _of_nothing(x: Tensor) -> Tensor:
    summary = x.new_zeros(len(x), 6, dtype=torch.float64)
    summary[:, [0, 3, 4]] = -torch.inf
    return summary


def _of_slice(z: Tensor, first: int) -> Tensor:
    """For each row: logsumexp(z), the expected z, the sum of z, logsumexp(2 z), the largest z and its class."""
    largest, at = z.max(1)
    columns = z.logsumexp(1), (z.softmax(1) * z).sum(1), z.sum(1), (2 * z).logsumexp(1), largest, at + first
    return torch.stack([column.double() for column in columns], 1)


def _merged(summaries: Tensor) -> Tensor:
    normalizers, expected, totals, squares, largest, classes = summaries.unbind(2)
    shares, (most, whose) = normalizers.softmax(0).nan_to_num(), largest.max(0)
    best = classes.gather(0, whose[None])[0]
    columns = normalizers.logsumexp(0), (shares * expected).sum(0), totals.sum(0), squares.logsumexp(0), most, best
    return torch.stack(columns, 1)
