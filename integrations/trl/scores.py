"""The per-token scores that TRL asks of a model, from its lazy logits.

TRL's own forward for these skips the output layer's call, and needs that layer's weight whole.
"""

from __future__ import annotations

from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from trl.trainer.utils import FusedCausalLMOutput

from shardmesh.integrations.sharding import base_of
from shardmesh.parallel.logits.moments import moments

_IGNORED = -100


def give_scores(model: nn.Module, temperature: float, trains_entropy: bool) -> None:
    """The entropy's gradient needs whole logits."""
    inner = base_of(model)
    vars(inner).update(forward=MethodType(_forward, inner), _scoring=(temperature, trains_entropy))


def _forward(model: Any, /, *args: Any, fused_lm_head: bool = False, **kwargs: Any) -> Any:
    if not fused_lm_head:
        return type(model).forward(model, *args, **kwargs)
    labels, targets = kwargs.pop("labels", None), kwargs.pop("shift_labels", None)
    output = type(model).forward(model, *args, **kwargs | {"use_cache": False})
    if targets is not None:
        scores = _scores(output.logits, targets, *model._scoring)
    else:  # Cutting the logits would move them between the ranks of `cp`.
        scores = _scores(output.logits, F.pad(labels[:, 1:], (0, 1), value=_IGNORED), *model._scoring)
        scores = {name: x[:, :-1] for name, x in scores.items()}
    return FusedCausalLMOutput(**scores, aux_loss=getattr(output, "aux_loss", None))


def _scores(logits: Tensor, targets: Tensor, temperature: float, trains_entropy: bool) -> dict[str, Tensor]:
    logits, counts = logits.float() / temperature, targets != _IGNORED
    log_probs = logits.log_softmax(-1).gather(-1, targets.clamp(min=0)[..., None])[..., 0]
    entropy, mean, log_squares, best = moments(logits)
    if trains_entropy and torch.is_grad_enabled():
        entropy = logits.logsumexp(-1) - (logits.softmax(-1) * logits).sum(-1)
    scores = {"log_probs": log_probs, "entropy": entropy, "mean_logits": mean, "log_sum_sq_probs": log_squares}
    masked = {name: x.masked_fill(~counts, 0) for name, x in scores.items()}
    return masked | {"is_top1": (best == targets) & counts, "label_mask": counts}
