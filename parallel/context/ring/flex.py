"""Soft-capped attention on a GPU. Of the fused kernels only FlexAttention does it, which is compiled on first use."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from shardmesh.parallel import torch_private as private
from shardmesh.parallel.context.ring.kernels import Kernel, Scores
from shardmesh.parallel.context.torch_private import allowing_flex

_BLOCK = 128
_MOST_COMPILATIONS = 64


class Flex(Kernel):
    """For any window. Its backward kernel cannot be called by itself, so the backward pass runs the forward again."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Sequence[Tensor]:
        from torch.nn.attention.flex_attention import BlockMask

        queries, keys = query.shape[1], key.shape[1]
        before, after = (queries + keys if reach is None else reach for reach in scores.window)
        low, high = keys - queries - before, keys - queries + after
        least, most = (query.new_full((), bound, dtype=torch.int32) for bound in (low, high))

        def is_seen(row: Tensor, head: Tensor, query_at: Tensor, key_at: Tensor) -> Tensor:
            return (key_at - query_at >= least) & (key_at - query_at <= most)

        starts = [torch.arange(0, size, _BLOCK, device=query.device) for size in (queries, keys)]
        apart = starts[1] - starts[0][:, None]
        is_full = (apart - _BLOCK >= low) & (apart + _BLOCK <= high)
        is_partial = (apart + _BLOCK > low) & (apart - _BLOCK < high) & ~is_full
        tables = *_listed(is_partial), *_listed(is_full)
        blocks = BlockMask.from_kv_blocks(*tables, _BLOCK, is_seen, seq_lengths=(queries, keys))
        given = [x.contiguous().transpose(1, 2) for x in (query, key, value)]
        for x in given:
            private.expect_other_sizes(x, [2])
        with private.allowing_compilations(_MOST_COMPILATIONS), private.with_constant_floats(), allowing_flex():
            return [x.transpose(1, 2) for x in _compiled(scores.scale, scores.softcap)(*given, blocks)]

    def backward(self, of_queries: Sequence[Tensor], key: Tensor, value: Tensor, scores: Scores) -> Sequence[Any]:
        query, grad, out, normalizer = of_queries
        with torch.enable_grad():
            inputs = [x.detach().requires_grad_() for x in (query, key, value)]
            own, own_normalizer = self.forward(inputs[0], inputs[1], inputs[2], scores)
        share = (own_normalizer - normalizer).exp()
        of_normalizer = share * (grad * (own.float() - out)).sum(-1)
        return torch.autograd.grad(
            [own, own_normalizer], inputs, [(grad * share[..., None]).to(own.dtype), of_normalizer]
        )


def _listed(is_chosen: Tensor) -> tuple[Tensor, Tensor]:
    """For each block of queries: how many blocks of keys are chosen, and those first."""
    order = is_chosen.int().argsort(dim=-1, descending=True, stable=True)
    return is_chosen.sum(-1).int()[None, None], order.int()[None, None]


@cache
def _compiled(scale: float, softcap: float) -> Callable[..., Any]:
    from torch.nn.attention.flex_attention import AuxRequest, flex_attention

    def capped(score: Tensor, *_: Tensor) -> Tensor:
        return softcap * (score / softcap).tanh()

    def attention(query: Tensor, key: Tensor, value: Tensor, blocks: Any) -> tuple[Tensor, Any]:
        options: Any = {"FORCE_USE_FLEX_ATTENTION": True}
        wanted = AuxRequest(lse=True)
        out, more = flex_attention(
            query, key, value, capped, blocks, scale, True, kernel_options=options, return_aux=wanted
        )
        return out, more.lse

    return torch.compile(attention, fullgraph=True)


FLEX = Flex()
