"""Attention on one piece, by the kernels that also give the log-sum-exp.

Tensors are rows by positions by heads by features, and a log-sum-exp has no features. A backward kernel is given the
output and the log-sum-exp of the whole softmax, and so gives this piece's terms of the gradients.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shardmesh.dtensor.random.generators import default_generator
from shardmesh.parallel.context import torch_private as private
from shardmesh.parallel.context.ring.totals import wide


class Lengths(NamedTuple):
    """Of documents that lie end to end and are one call: where their queries and keys start, and the most in one."""

    queries: Tensor
    keys: Tensor
    most_queries: int
    most_keys: int


@dataclass
class Scores:
    """How one call's scores come about.

    Attributes:
        window: How far before and after the diagonal that ends in the last query and key they reach. None is no limit.
        bias: Rows by heads by queries by keys, or what broadcasts to that.
        floor: What is taken off them again after the bias.
    """

    scale: float
    softcap: float | None
    dropout: float
    seed: int
    window: tuple[int | None, int | None] = (None, None)
    lengths: Lengths | None = None
    bias: Tensor | None = None
    floor: Tensor | None = None
    wants_bias_gradient: bool = False

    @property
    def is_causal(self) -> bool:
        return self.window[1] == 0


def _by_heads(*tensors: Tensor) -> list[Tensor]:
    return [x.transpose(1, 2) for x in tensors]


class Kernel:
    """`backward` takes the query, the output's gradient, the output and its log-sum-exp, and the key and value."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Sequence[Tensor]:
        raise NotImplementedError

    def backward(self, of_queries: Sequence[Tensor], key: Tensor, value: Tensor, scores: Scores) -> Sequence[Any]:
        """The gradients of the query, the key and the value, and then the bias's if that is wanted."""
        raise NotImplementedError


class Cpu(Kernel):
    """For a rectangle, with or without a bias, and a causal square."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Sequence[Tensor]:
        given = _by_heads(query, key, value)
        return _by_heads(*private.on_cpu(*given, 0.0, scores.is_causal, attn_mask=scores.bias, scale=scores.scale))

    def backward(self, of_queries: Sequence[Tensor], key: Tensor, value: Tensor, scores: Scores) -> Sequence[Any]:
        query, grad, out, normalizer = of_queries
        given = _by_heads(grad, query, key, value, out, normalizer)
        grads = private.on_cpu_backward(*given, 0.0, scores.is_causal, attn_mask=scores.bias, scale=scores.scale)
        return _by_heads(*grads)


class Cudnn(Kernel):
    """For a rectangle and a causal square. It is the fastest, but builds a plan for each new shape."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Sequence[Tensor]:
        given = _by_heads(query, key, value)
        out, normalizer, *_ = private.cudnn(*given, None, True, 0.0, scores.is_causal, scale=scores.scale)
        return _by_heads(out, normalizer.view(out.shape[:3]))

    def backward(self, of_queries: Sequence[Tensor], key: Tensor, value: Tensor, scores: Scores) -> Sequence[Any]:
        query, grad, out, normalizer = of_queries
        # Torch finds the plan by the strides of the query, key and value alone.
        given = _by_heads(grad.contiguous(), query, key, value, out.contiguous())
        normalizer, unused = normalizer.transpose(1, 2).contiguous()[..., None], query.new_empty((), dtype=torch.long)
        rest = unused, unused, None, None, None, query.shape[1], key.shape[1], 0.0, scores.is_causal
        return _by_heads(*private.cudnn_backward(*given, normalizer, *rest, scale=scores.scale))


class Flash(Kernel):
    """For any window, and many documents at once. With a window, it needs no more queries than keys."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Sequence[Tensor]:
        given, (lengths, options) = (query, key, value), self._options(query, key, scores)
        given = given if scores.lengths is None else tuple(x.flatten(0, 1) for x in given)  # type: ignore[assignment]
        with _seeded(query.device, scores.seed) if scores.dropout else nullcontext():
            out, normalizer, *_ = private.flash(*given, *lengths, False, **options)
        if scores.lengths is None:
            return out, normalizer.transpose(1, 2)
        return out.view(query.shape), normalizer.t().unflatten(0, query.shape[:2])

    def backward(self, of_queries: Sequence[Tensor], key: Tensor, value: Tensor, scores: Scores) -> Sequence[Any]:
        query, grad, out, normalizer = of_queries
        given, (lengths, options) = [grad, query, key, value, out], self._options(query, key, scores)
        if scores.lengths is None:
            normalizer = normalizer.transpose(1, 2).contiguous()
        else:
            given, normalizer = [x.flatten(0, 1) for x in given], normalizer.flatten(0, 1).t().contiguous()
        state = query.new_zeros(2, dtype=torch.long)
        if scores.dropout:
            state[:1].fill_(scores.seed)
        state = state.view(torch.uint64)
        grads = private.flash_backward(*given, normalizer, *lengths, state, state[0], **options)
        return [x.view(like.shape) for x, like in zip(grads, (query, key, value), strict=True)]

    @staticmethod
    def _options(query: Tensor, key: Tensor, scores: Scores) -> tuple[tuple[Any, ...], dict[str, Any]]:
        lengths = scores.lengths or (None, None, query.shape[1], key.shape[1])
        left, right = (-1 if reach is None else reach for reach in scores.window)
        options = {"scale": scores.scale, "window_size_left": left, "window_size_right": right}
        return (*lengths, scores.dropout, scores.window == (None, 0)), options


class Efficient(Kernel):
    """As `Cpu`, on a GPU, also in float32. It wants a key for each head, and padded rows."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Sequence[Tensor]:
        given = self._inputs(query, key, value, scores)
        out, normalizer, *_ = private.efficient(*given, True, 0.0, scores.is_causal, scale=scores.scale)
        return _by_heads(out, normalizer[..., : query.shape[1]])

    def backward(self, of_queries: Sequence[Tensor], key: Tensor, value: Tensor, scores: Scores) -> Sequence[Any]:
        query, grad, out, normalizer = of_queries
        dtype = query.dtype if scores.bias is None else scores.bias.dtype
        grad, out = _by_heads(grad.to(dtype).contiguous(), out.to(dtype).contiguous())
        normalizer = F.pad(normalizer.transpose(1, 2), (0, -query.shape[1] % 32), value=torch.inf).contiguous()
        unused, wanted = torch.empty((), dtype=torch.long, device="cpu"), [True] * 3 + [scores.wants_bias_gradient]
        given = grad, *self._inputs(query, key, value, scores), out, normalizer, unused, unused
        *grads, of_bias = private.efficient_backward(*given, 0.0, wanted, scores.is_causal, scale=scores.scale)
        of_query, *others = _by_heads(*grads)
        return of_query, *(x.unflatten(2, (key.shape[2], -1)).sum(3, dtype=torch.float32) for x in others), of_bias

    @staticmethod
    def _inputs(query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> list[Any]:
        (rows, queries, heads, _), keys, bias = query.shape, key.shape[1], scores.bias
        if heads != key.shape[2]:
            key, value = (x.repeat_interleave(heads // x.shape[2], 2) for x in (key, value))
        if bias is not None:
            query, key, value = (x.to(bias.dtype) for x in (query, key, value))  # A float32 bias must not be rounded.
            padded = bias.new_zeros(*bias.shape[:2], queries, keys + -keys % 16)
            bias = padded[..., :keys].copy_(bias).expand(rows, heads, queries, keys)
        return [*_by_heads(query, key, value), bias]


class Matmuls(Kernel):
    """For a small rectangle, with all that no fused kernel does."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Sequence[Tensor]:
        logits, _ = self._logits(query, key, scores)
        normalizer = logits.logsumexp(-1, keepdim=True)
        weights = logits.sub_(normalizer.masked_fill(normalizer == -torch.inf, 0)).exp_()
        if scores.dropout:
            weights.mul_(self._kept(weights, scores))
        return _by_heads(_product(weights, value.transpose(1, 2)), normalizer[..., 0])

    def backward(self, of_queries: Sequence[Tensor], key: Tensor, value: Tensor, scores: Scores) -> Sequence[Any]:
        query, grad, out, normalizer = _by_heads(*of_queries)
        logits, squashed = self._logits(of_queries[0], key, scores)
        weights = logits.sub_(normalizer[..., None]).exp_()
        of_weights = _product(grad, value.permute(0, 2, 3, 1))
        kept = self._kept(weights, scores) if scores.dropout else None
        of_value = _summed_product(weights if kept is None else weights * kept, grad, key.shape[2])
        mean = (grad.to(weights.dtype) * out).sum(-1, keepdim=True)
        of_logits = (of_weights if kept is None else of_weights.mul_(kept)).sub_(mean).mul_(weights)
        of_products = of_logits * (scores.scale if squashed is None else (1 - squashed.square()) * scores.scale)
        of_query, of_key = _product(of_products, key.transpose(1, 2)), _summed_product(of_products, query, key.shape[2])
        return *_by_heads(of_query, of_key, of_value), of_logits

    @staticmethod
    def _logits(query: Tensor, key: Tensor, scores: Scores) -> tuple[Tensor, Tensor | None]:
        logits, squashed = _product(query.transpose(1, 2), key.permute(0, 2, 3, 1)).mul_(scores.scale), None
        if scores.softcap is not None:
            squashed = logits.div_(scores.softcap).tanh_()
            logits = squashed * scores.softcap
        if scores.bias is not None:
            logits.add_(scores.bias)
        return logits if scores.floor is None else logits.sub_(scores.floor), squashed

    @staticmethod
    def _kept(weights: Tensor, scores: Scores) -> Tensor:
        generator = torch.Generator(weights.device).manual_seed(scores.seed)
        kept = weights.new_empty(weights.shape).bernoulli_(1 - scores.dropout, generator=generator)
        return kept.div_(1 - scores.dropout) if scores.dropout < 1 else kept


def _bmm(a: Tensor, b: Tensor) -> Tensor:
    """With the precision of `b` for the factors, and float32 for the sums."""
    if b.is_cuda and b.dtype != wide(b.dtype):
        return torch.bmm(a.to(b.dtype), b, out_dtype=torch.float32)
    return torch.bmm(a.to(wide(b.dtype)), b.to(wide(b.dtype)))


def _product(by_query: Tensor, by_key: Tensor) -> Tensor:
    """Of matrices by rows and heads, where several heads of the first share one of the second."""
    grouped = by_query.reshape(by_key.shape[0] * by_key.shape[1], -1, by_query.shape[3])
    return _bmm(grouped, by_key.flatten(0, 1)).view(*by_query.shape[:3], -1)


def _summed_product(weights: Tensor, by_query: Tensor, heads: int) -> Tensor:
    """For each key: over the queries, and over the heads that share it."""
    a, b = (x.reshape(len(x) * heads, -1, x.shape[3]) for x in (weights, by_query))
    return _bmm(a.transpose(1, 2), b).unflatten(0, (-1, heads))


@contextmanager
def _seeded(device: torch.device, seed: int) -> Iterator[None]:
    generator = default_generator(device)
    state = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(state)


CPU, CUDNN, FLASH, EFFICIENT, MATMULS = Cpu(), Cudnn(), Flash(), Efficient(), Matmuls()
