"""Attention over the ring as one autograd node."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import xxhash
from torch import Tensor

from shardmesh.collectives import Group
from shardmesh.dtensor.dynamo import never_compile
from shardmesh.parallel.context.masks.mask import Mask, index_of
from shardmesh.parallel.context.masks.spans import FAR, SUNK
from shardmesh.parallel.context.masks.terms import block_of
from shardmesh.parallel.context.ring.calls import Call, Chooser
from shardmesh.parallel.context.ring.kernels import MATMULS, Scores
from shardmesh.parallel.context.ring.passing import Ring, Side, Stretch, Totals
from shardmesh.parallel.context.ring.schedule import Task, ring_steps, runs_of
from shardmesh.parallel.context.ring.totals import Outputs, Sums, wide


@dataclass
class Job:
    """One call of attention, apart from its tensors. `sizes` are how many queries, and keys, each rank has."""

    group: Group | None
    sizes: tuple[tuple[int, ...], tuple[int, ...]]
    mask: Mask
    chooser: Chooser
    scale: float
    softcap: float | None
    dropout: float
    seed: int
    bias_gradient: Tensor | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        rank = 0 if self.group is None else self.group.rank
        self.queries, self.keys = (runs_of(each)[rank] for each in self.sizes)
        if (key := (self.sizes, rank, self.chooser)) not in self.mask.plans:
            steps = ring_steps(self.mask.pieces, *self.sizes)
            steps = [[task for task in step if rank in task[:3]] for step in steps]
            own = (task for step in steps for task in step if task.worker == rank)
            self.mask.plans[key] = steps, {id(task): self.chooser.calls(task.pieces, self.mask) for task in own}
        self.steps, self.calls = self.mask.plans[key]

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """The output and its log-sum-exp."""
        empty = query.new_empty(len(query), 0, query.shape[2], value.shape[3])
        outputs = partial(Outputs, [empty, empty[..., 0].to(wide(query.dtype))])
        sides = Side(Stretch(self.queries, [query]), outputs), Side(Stretch(self.keys, [key, value]), None)
        return Ring(self.group, sides, self._forward).run(self.steps)

    def backward(self, of_queries: Sequence[Tensor], key: Tensor, value: Tensor) -> list[Tensor]:
        queries = Side(Stretch(self.queries, of_queries), partial(Sums, of_queries[:1]))
        keys = Side(Stretch(self.keys, [key, value]), partial(Sums, [key, value]))
        return Ring(self.group, (queries, keys), self._backward).run(self.steps)

    def _forward(self, task: Task, given: list[Stretch], totals: list[Totals | None]) -> None:
        for call in self.calls[id(task)]:
            rows, queries, keys, *_ = call.piece
            (query,), (key, value) = given[0].at(queries, rows), given[1].at(keys, rows)
            scores = self._scores(call, query)
            out, normalizer = call.kernel.forward(query, key, value, scores)
            if call.piece.is_masked and call.kernel is not MATMULS:  # The kernels differ on a query with no key.
                is_blind = (scores.bias == -torch.inf).all(-1).transpose(1, 2)  # type: ignore[union-attr]
                out, normalizer = out.masked_fill(is_blind[..., None], 0), normalizer.masked_fill(is_blind, -torch.inf)
            totals[0].add(queries, rows, [out, normalizer])  # type: ignore[union-attr]

    def _backward(self, task: Task, given: list[Stretch], totals: list[Totals | None]) -> None:
        for call in self.calls[id(task)]:
            rows, queries, keys, *_ = call.piece
            of_queries, (key, value) = given[0].at(queries, rows), given[1].at(keys, rows)
            grads = call.kernel.backward(of_queries, key, value, self._scores(call, key))
            totals[0].add(queries, rows, grads[:1])  # type: ignore[union-attr]
            totals[1].add(keys, rows, grads[1:3])  # type: ignore[union-attr]
            if self.bias_gradient is not None:
                block = block_of(self.bias_gradient, index_of(call.piece, self.chooser.heads))
                block += grads[3].to(block.dtype).sum_to_size(block.shape)

    def _scores(self, call: Call, like: Tensor) -> Scores:
        piece, heads, bias, floor = call.piece, self.chooser.heads, None, None
        if call.has_band:
            queries, keys = (torch.arange(run.start, run.stop, device=like.device) for run in piece[1:3])
            bias = ((keys >= queries[:, None] + piece.low) & (keys <= queries[:, None] + piece.high))[None, None]
        elif piece.is_masked:
            bias, floor = self.mask.block(piece, heads), self.mask.floor_at(piece, heads)
        if bias is not None and bias.dtype == torch.bool:
            bias = like.new_zeros(bias.shape).masked_fill_(~bias, -torch.inf)
        elif bias is not None and call.kernel is not MATMULS:
            bias = bias.masked_fill(bias <= SUNK - FAR, -torch.inf)
            bias = bias if bias.dtype == like.dtype else bias.to(wide(like.dtype))
        seed = xxhash.xxh3_64_intdigest(repr((self.seed, heads, piece)).encode()) >> 1 if self.dropout else 0
        learns = self.bias_gradient is not None
        return Scores(self.scale, self.softcap, self.dropout, seed, call.window, call.lengths, bias, floor, learns)

    def sink_logits(self, sinks: Tensor) -> Tensor:
        """Rows by queries by heads, or what broadcasts to that."""
        sinks = sinks.to(wide(sinks.dtype))
        if self.mask.floor is None:
            return sinks
        runs = (slice(run.start, run.stop) for run in (self.chooser.heads, self.queries))
        return sinks - block_of(self.mask.floor, (slice(None), *runs, slice(None)))[..., 0].transpose(1, 2)


# As one op, the forward is something that selective recomputation can keep. An op takes no object, so it gets a number.
_jobs: dict[int, Job] = {}
_tickets = itertools.count()
_library = torch.library.Library("shardmesh", "FRAGMENT")
_library.define("ring_attention(Tensor query, Tensor key, Tensor value, int ticket) -> Tensor[]")
_library.impl("ring_attention", lambda q, k, v, ticket: _jobs[ticket].forward(q, k, v), "CompositeExplicitAutograd")


class RingAttention(torch.autograd.Function):
    """Forward and backward: sends and receives between the group's ranks.

    `bias` is the mask, if it is learned. It and the sinks get this rank's term of their gradients.
    """

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, sinks: Tensor | None, job: Job
    ) -> Tensor:
        _jobs[ticket := next(_tickets)] = job
        try:
            out, normalizer = torch.ops.shardmesh.ring_attention(query, key, value, ticket)
        finally:
            del _jobs[ticket]
        if sinks is not None:  # A sink is one more key, whose value is zero.
            without, normalizer = normalizer, torch.logaddexp(normalizer, job.sink_logits(sinks))
            out = (out * (without - normalizer).exp_()[..., None]).to(out.dtype)
        out = out.contiguous()
        ctx.job = job
        ctx.save_for_backward(query, key, value, out, normalizer, bias, sinks)
        return out

    @staticmethod
    @never_compile
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        if torch.is_grad_enabled():
            raise RuntimeError("attention over split positions has no second derivative")
        (query, key, value, out, normalizer, bias, sinks), job = ctx.saved_tensors, ctx.job
        grad, of_sinks = grad.contiguous(), None
        with torch.autocast(query.device.type, enabled=False):
            if ctx.needs_input_grad[4]:
                shares = (job.sink_logits(sinks) - normalizer).exp_()
                of_sinks = -(shares * (grad.to(shares.dtype) * out).sum(-1)).sum((0, 1))
            of_bias = job.bias_gradient = None if bias is None else bias.new_zeros(bias.shape, dtype=wide(bias.dtype))
            normalizer = normalizer.masked_fill(normalizer == -torch.inf, 0)
            grads = job.backward([query, grad, out, normalizer], key, value)
        job.bias_gradient = None
        return *grads, of_bias, of_sinks, None
