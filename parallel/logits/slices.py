"""What losses need of each position's logits, computed a slice of the vocabulary at a time, on plain tensors.

Slices of the vocabulary, unlike slices of positions, give each part of the weight's gradient in one matmul, and they
merge as the shards of tensor parallelism do.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shardmesh.collectives import Group, functional
from shardmesh.dtensor.dynamo import never_compile

# The logits of one slice: an eighth of a rank's, within these bounds.
_LEAST, _MOST = 1 << 16, 1 << 27


class Step(NamedTuple):
    """One pointwise op on the logits: "to" a dtype, "mul", "div" or "add" with a number, "tanh" or "sigmoid"."""

    name: str
    operand: Any = None

    def __call__(self, z: Tensor) -> Tensor:
        return getattr(z, self.name)(*(() if self.operand is None else (self.operand,)))

    def slope(self, result: Tensor) -> Any:
        if self.name == "tanh":
            return 1 - result.square()
        if self.name == "sigmoid":
            return result * (1 - result)
        return {"mul": self.operand, "div": self.name == "div" and 1 / self.operand}.get(self.name)


@dataclass(frozen=True)
class Vocabulary:
    """This rank's classes, from `first` on, and the `group` of ranks that hold the others."""

    size: int
    first: int
    group: Group | None
    steps: tuple[Step, ...] = ()

    def slices(self, positions: int, held: int) -> Iterator[slice]:
        entries = min(max(positions * held // 8, _LEAST), _MOST)
        width = max(entries // max(positions, 1), 1)
        width -= width % 128 if width > 128 else 0  # Matmuls are fastest at such sizes.
        return (slice(start, min(start + width, held)) for start in range(0, held, width))

    def logits(self, x: Tensor, weight: Tensor, bias: Tensor | None, slopes: list[Any] | None = None) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            z = F.linear(x, weight, bias)
            for step in self.steps:
                z = step(z)
                if slopes is not None and (slope := step.slope(z)) is not None:
                    slopes.append(slope)
        return z

    def places(self, index: Tensor, part: slice) -> tuple[Tensor, Tensor]:
        """Where these classes are in a slice, and whether they are in it at all."""
        at, width = index - (self.first + part.start), part.stop - part.start
        return at.clamp(0, width - 1), (at >= 0) & (at < width)

    def of_all_ranks(self, own: Tensor) -> Tensor:
        """Stacked along a new first dim. One all-gather."""
        return own[None] if self.group is None else functional.all_gather(own[None], self.group)


def _wide(z: Tensor) -> Tensor:
    return z.to(torch.promote_types(z.dtype, torch.float32))


def _part(bias: Tensor | None, part: slice) -> Tensor | None:
    return None if bias is None else bias[part]


class Statistics(torch.autograd.Function):
    """For each row of `x`: the log-sum-exp of its logits, their sum weighted by `mix`, and those at `index`.

    Forward: one all-gather of these few numbers. Backward: none; `x` gets this rank's term of its gradient.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, index: Tensor, mix: Tensor | None, words: Vocabulary
    ) -> tuple[Tensor, Tensor, Tensor]:
        x.new_zeros(()).expand(len(x), words.size).gather(1, index)  # Torch's own error for a class out of range.
        found = _wide(words.logits(x[:0], weight[:0], None)).new_zeros(len(x), 2 + index.shape[1])
        found[:, 0] = -torch.inf
        for part in words.slices(len(x), len(weight)):
            z, (at, is_here) = _wide(words.logits(x, weight[part], _part(bias, part))), words.places(index, part)
            found[:, 0] = torch.logaddexp(found[:, 0], z.logsumexp(1))
            if mix is not None:
                found[:, 1] += (z * mix[words.first :][part]).sum(1)
            found[:, 2:] += torch.where(is_here, z.gather(1, at), 0)
        found = words.of_all_ranks(found)
        normalizer = found[..., 0].logsumexp(0)
        ctx.words = words
        ctx.save_for_backward(x, weight, bias, index, mix, normalizer)
        return normalizer, found[..., 1].sum(0), found[..., 2:].sum(0)

    @staticmethod
    @never_compile
    def backward(ctx: Any, of_normalizer: Tensor, of_mixed: Tensor, of_picked: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        if torch.is_grad_enabled():
            raise RuntimeError("a loss on lazy logits has no second derivative; give parallelize lazy_logits=False")
        (x, weight, bias, index, mix, normalizer), words = ctx.saved_tensors, ctx.words
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad[:3]
        grad_x = torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32)) if wants_x else None
        grad_weight = torch.empty_like(weight) if wants_weight else None
        grad_bias = torch.empty_like(bias) if wants_bias else None
        for part in words.slices(len(x), len(weight)):
            slopes: list[Any] = []
            grad = _wide(words.logits(x, weight[part], _part(bias, part), slopes))
            grad.sub_(normalizer[:, None]).exp_().mul_(of_normalizer[:, None])
            if mix is not None:
                grad.addcmul_(of_mixed[:, None], mix[words.first :][part])
            at, is_here = words.places(index, part)
            grad.scatter_add_(1, at, torch.where(is_here, of_picked, 0))
            for slope in slopes:
                grad.mul_(slope)
            if grad_bias is not None:
                grad_bias[part] = grad.sum(0)
            grad = grad.to(x.dtype)
            with torch.autocast(x.device.type, enabled=False):
                if grad_x is not None:
                    grad_x += grad @ weight[part]
                if grad_weight is not None:
                    grad_weight[part] = grad.t() @ x
        return None if grad_x is None else grad_x.to(x.dtype), grad_weight, grad_bias, None, None, None


@torch.no_grad()
def best_classes(x: Tensor, weight: Tensor, bias: Tensor | None, words: Vocabulary) -> Tensor:
    """For each row of `x`, the first class with the largest logit. One all-gather."""
    candidates = [torch.full((len(x), 2), -torch.inf, dtype=torch.float64, device=x.device)]
    candidates[0][:, 1] = 0
    for part in words.slices(len(x), len(weight)):
        values, at = words.logits(x, weight[part], _part(bias, part)).max(1)
        candidates = [
            _best(torch.stack([*candidates, torch.stack([values.double(), at + words.first + part.start], 1)]))
        ]
    return _best(words.of_all_ranks(candidates[0]))[:, 1].long()


def _best(pairs: Tensor) -> Tensor:
    """Of several lists of (value, class), the pair with the largest value in each row."""
    return pairs.take_along_dim(pairs[..., :1].argmax(0, keepdim=True), 0)[0]
