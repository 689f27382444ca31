"""What losses need of each position's logits, computed a slice of the vocabulary at a time, on plain tensors.

Slices of the vocabulary, unlike slices of positions, give each part of the weight's gradient in one matmul, and they
merge as the shards of tensor parallelism do.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shardmesh.collectives import Group, functional
from shardmesh.dtensor.dynamo import never_compile
from shardmesh.parallel.compiling import fused
from shardmesh.parallel.matmul.products import add_matmul

# The logits of one slice: an eighth of a rank's, within these bounds.
_LEAST, _MOST = 1 << 16, 1 << 27


def slice_count(logits: int) -> int:
    """A power of two, since each width is compiled for itself."""
    return 1 << (max(min(logits // _LEAST, 8), -(-logits // _MOST), 1) - 1).bit_length()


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
    is_compiled: bool
    steps: tuple[Step, ...] = ()
    kept_copies: int = 2

    def slices(self, positions: int, held: int) -> Iterator[slice]:
        width = max(-(-held // slice_count(positions * held)), 1)
        if width > 128:  # Matmuls are fastest at multiples of that.
            width = -(-width // 128) * 128
        return (slice(start, min(start + width, held)) for start in range(0, held, width))

    def logits(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return _after(self.steps, F.linear(x, weight, bias))

    def kernel(self, function: Callable[..., Tensor], x: Tensor) -> Callable[..., Tensor]:
        return fused(function) if self.is_compiled and x.is_cuda else function

    def own_part(self, by_class: Tensor | None, part: slice) -> Tensor | None:
        return None if by_class is None else by_class[self.first :][part]

    def places(self, index: Tensor, part: slice) -> Tensor:
        """Where these classes are, counted from the start of a slice."""
        return index - (self.first + part.start)

    def of_all_ranks(self, own: Tensor) -> Tensor:
        """Stacked along a new first dim. One all-gather."""
        return own[None] if self.group is None else functional.all_gather(own[None], self.group)


def _after(steps: tuple[Step, ...], z: Tensor, slopes: list[Any] | None = None) -> Tensor:
    for step in steps:
        z = step(z)
        if slopes is not None and (slope := step.slope(z)) is not None:
            slopes.append(slope)
    return z


def _wide(z: Tensor) -> Tensor:
    return z.to(torch.promote_types(z.dtype, torch.float32))


def _part(bias: Tensor | None, part: slice) -> Tensor | None:
    return None if bias is None else bias[part]


def _within(places: Tensor, raw: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest places that a slice has, and whether they are the same."""
    return places.clamp(0, raw.shape[1] - 1), (places >= 0) & (places < raw.shape[1])


def _of_slice(raw: Tensor, steps: tuple[Step, ...], places: Tensor, mix: Tensor | None, found: Tensor) -> Tensor:
    """`found`, with one more slice of the vocabulary."""
    z, (at, is_here) = _wide(_after(steps, raw)), _within(places, raw)
    normalizer = torch.logaddexp(found[:, :1], z.logsumexp(1, keepdim=True))
    mixed = found[:, 1:2] if mix is None else found[:, 1:2] + (z * mix).sum(1, keepdim=True)
    return torch.cat([normalizer, mixed, found[:, 2:] + torch.where(is_here, z.gather(1, at), 0)], 1)


def _gradient_of_slice(
    raw: Tensor,
    steps: tuple[Step, ...],
    places: Tensor,
    of_picked: Tensor,
    mix: Tensor | None,
    of_mixed: Tensor,
    normalizer: Tensor,
    of_normalizer: Tensor,
    dtype: torch.dtype,
) -> Tensor:
    slopes: list[Any] = []
    at, is_here = _within(places, raw)
    of_picked = torch.where(is_here, of_picked, 0)
    grad = (_wide(_after(steps, raw, slopes)) - normalizer[:, None]).exp_().mul_(of_normalizer[:, None])
    if mix is not None:
        grad.addcmul_(of_mixed[:, None], mix)
    if torch.compiler.is_compiling() and at.shape[1] == 1:  # A scatter would be a kernel of its own.
        grad += torch.where(torch.arange(grad.shape[1], device=at.device) == at, of_picked, 0)
    else:
        grad.scatter_add_(1, at, of_picked)
    for slope in slopes:
        grad.mul_(slope)
    return grad.to(dtype)


class Statistics(torch.autograd.Function):
    """For each row of `x`: the log-sum-exp of its logits, their sum weighted by `mix`, and those at `index`.

    The slices are kept for the backward pass if they take no more memory than `kept_copies` of the weight, and are
    otherwise computed again. Forward: one all-gather of these few numbers. Backward: none; `x` gets this rank's term
    of its gradient.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, index: Tensor, mix: Tensor | None, words: Vocabulary
    ) -> tuple[Tensor, Tensor, Tensor]:
        x.new_zeros(()).expand(len(x), words.size).gather(1, index)  # Torch's own error for a class out of range.
        found = _wide(words.logits(x[:0], weight[:0], None)).new_zeros(len(x), 2 + index.shape[1])
        found[:, 0] = -torch.inf
        keeps, ctx.kept = any(ctx.needs_input_grad) and len(x) <= words.kept_copies * x.shape[1], {}
        with torch.autocast(x.device.type, enabled=False):
            for part in words.slices(len(x), len(weight)):
                raw, own_mix = F.linear(x, weight[part], _part(bias, part)), words.own_part(mix, part)
                found = words.kernel(_of_slice, x)(raw, words.steps, words.places(index, part), own_mix, found)
                ctx.kept |= {part.start: raw} if keeps else {}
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
        of_picked, *of_rows = (each.detach().contiguous() for each in (of_picked, of_mixed, normalizer, of_normalizer))
        with torch.autocast(x.device.type, enabled=False):
            for part in words.slices(len(x), len(weight)):
                if (raw := ctx.kept.pop(part.start, None)) is None:
                    raw = F.linear(x, weight[part], _part(bias, part))
                at, own_mix = words.places(index, part), words.own_part(mix, part)
                grad = words.kernel(_gradient_of_slice, x)(raw, words.steps, at, of_picked, own_mix, *of_rows, x.dtype)
                if grad_bias is not None:
                    grad_bias[part] = grad.sum(0)
                if grad_x is not None:
                    add_matmul(grad_x, grad, weight[part])
                if grad_weight is not None:
                    torch.mm(grad.t(), x, out=grad_weight[part])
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
