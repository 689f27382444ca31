"""The forward of a module whose experts are split: from its own arguments to this rank's tokens, and back.

A gradient follows the rule of `rows.border`: the mean over the ranks that FSDP reduces is the true one. An expert sums
over the tokens of `ep` ranks where a dense layer sums over one share's, so its gradient is scaled by `tp / ep`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from shardmesh.collectives import Group
from shardmesh.dtensor import DeviceMesh, DTensor, Shard
from shardmesh.dtensor.nested import found, mapped
from shardmesh.dtensor.torch_private import in_backward
from shardmesh.parallel import torch_private as private
from shardmesh.parallel.expert.compute.batch import Batch, Kernel
from shardmesh.parallel.expert.compute.grouped import GroupedLinear, can_use_fp8
from shardmesh.parallel.expert.compute.transformers_experts import StackedMlps, is_registered
from shardmesh.parallel.expert.forms import Form, Members, OwnForward, Tokens, bound, form_of, registered_form
from shardmesh.parallel.expert.holding import Holding, holding_instead
from shardmesh.parallel.expert.travel.routes import DTYPES, Deal, Facts
from shardmesh.parallel.expert.travel.trip import Trip, Work
from shardmesh.parallel.expert.trial import tried_form
from shardmesh.parallel.expert.weights import Weights
from shardmesh.parallel.fsdp.owned import match_after_backward, watch_owned
from shardmesh.parallel.nodes import ranks_in_a_node
from shardmesh.parallel.recompute import once
from shardmesh.parallel.rows import levels
from shardmesh.parallel.rows.border import Border
from shardmesh.parallel.rows.generators import own_generators
from shardmesh.parallel.rows.guesses import flat_rows
from shardmesh.parallel.rows.scope import running, scope

# A slice of fewer tokens, or that is on the wire for under a millisecond, costs more than its overlap saves.
_SHORTEST_SLICE, _LONGEST_SLICE = 2048, 16384
_BYTES_IN_A_NODE, _BYTES_BETWEEN_NODES = 1 << 28, 1 << 26


class ExpertLayer:
    """`parallelize` sets the attributes that a plan by hand leaves as they are.

    Attributes:
        tensor: The axis `tp`. Its ranks have the same tokens, and each sends a part.
        counted_over: The ranks whose loads add up to the whole. By default those over which its weights are sharded.
        load: How many of this rank's tokens have chosen each expert, in training.
    """

    def __init__(self, module: nn.Module, holding: Holding, mesh: DeviceMesh, style: Any) -> None:
        self.module, self.holding, self.mesh, self.name = module, holding, mesh, type(module).__name__
        self.slice_tokens, self.keeps_tokens = style.slice_tokens, style.keep_tokens
        self.weights, self.linear = Weights(module, holding, mesh), GroupedLinear()
        self.is_registered, self.form = is_registered(module), style._form
        self.tensor: DeviceMesh | None = None
        self.counted_over: DeviceMesh | None = None
        self.load = np.zeros(holding.count, dtype=np.int64)
        self._link: Tensor | None = None  # While its own code runs: it chains the calls of a list's modules.

    def forward(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        given = bound(self.module, args, kwargs)
        if self.form is None:
            self.form = self.form_for(self.module, self.holding, given, None)
        if self.form.kind == "turns":
            return self._in_turns(args, kwargs)
        y = self._on_global(self.form.tokens(given, self.holding.count, self.name), -1)
        shape = next(iter(given.values())).shape
        return y if len(shape) == 2 else y.reshape(*shape[:-1], y.shape[1])

    @staticmethod
    def form_for(module: nn.Module, holding: Holding, given: dict[str, Any], width: int | None) -> Form:
        if is_registered(module) and (found := form_of(given, holding.count)) and found[0] == "choices":
            return registered_form(module)
        return tried_form(module, holding, given, width)

    def summary(self) -> str:
        """For the printed plan."""
        ranks = self.mesh.size()
        line = f"has {self.holding.count}, split over {ranks} rank{'s' * (ranks > 1)}"
        if self.form is None:
            return f"{line}, and is tried at its first call"
        if self.form.kind == "turns":
            return f"{line}, which take turns, which is slow: its own code calls the experts one by one"
        if not self.is_registered:
            return f"{line}, computed by their own code"
        in_fp8 = self.linear.in_fp8 and can_use_fp8(self.module.down_proj.shape, self.mesh.device)  # type: ignore[arg-type]
        return f"{line}, in grouped matmuls{' in fp8' * in_fp8}"

    def can_be_followed(self, module: nn.Module, local_batches: bool) -> bool:
        """Whether its class's forward may run in place of ours: only to call a list's modules, alike on all ranks."""
        return module is self.module and bool(self.holding.members) and not local_batches

    def forward_of_member(self, expert: int, x: Tensor) -> Tensor:
        """One turn. Each rank may be at another expert, and all serve the tokens that come."""
        if self.form is None:
            self.form = tried_form(self.module, self.holding, {}, x.shape[-1])
        rows = x.reshape(x.shape[:-1].numel(), x.shape[-1])
        y = self._on_global(Tokens(rows, torch.full((len(rows), 1), expert, device=x.device), None), expert)
        return y.reshape(*x.shape[:-1], y.shape[1])

    def _in_turns(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Code may skip an expert on one rank only. So a rank that is done serves the others until all are."""
        outer, self._link = self._link, self._new_link(found((args, kwargs)))
        try:
            result = type(self.module).forward(self.module, *args, **kwargs)
            x = torch.empty(0, self.form.widths[0], device=self.mesh.device)
            while self._on_own(Tokens(x, x[:, :1].long(), None), None)[1]:
                pass
            link = self._link
        finally:
            self._link = outer
        return mapped(lambda x: _tie(x, link) if x.is_floating_point() and link.requires_grad else x, result)

    def _new_link(self, inputs: Sequence[Tensor | None]) -> Tensor:
        trains = any(x is not None and x.requires_grad for x in inputs) or self.weights.any_trained()
        return torch.empty(0, device=self.mesh.device, requires_grad=trains and torch.is_grad_enabled())

    def _on_global(self, tokens: Tokens, expert: int) -> Tensor:
        """Where the code around it runs on DTensors, the tokens first cross each border that is left."""
        axes, program = scope.level.axes, scope.program
        if axes is None or program is None:
            return self._on_share(tokens, expert)
        count, rows = flat_rows(tokens.x, axes)
        border = Border.of(axes, count)
        own = tokens.mapped(lambda x: border.enter(x, rows))
        with running(program, levels.inside(program, border, None)):
            y = self._on_global(own, expert)
        return border.leave(y, rows)

    def _on_share(self, tokens: Tokens, expert: int) -> Tensor:
        """Along `tp`, forward: an all-gather of the result. Backward: all-gathers of the gradients."""
        x, mesh = tokens.x, self.tensor
        if mesh is None or (self.weights.is_whole() and not found(tokens, DTensor)):
            return self._on_own(tokens, expert)[0]
        whole = tokens.mapped(lambda each: each if isinstance(each, DTensor) else DTensor.from_local(each, mesh))
        own = self._on_own(whole.mapped(lambda each: each.redistribute(placements=[Shard(0)]).to_local()), expert)[0]
        y = DTensor.from_local(own, mesh, [Shard(0)], shape=(len(x), own.shape[1]))
        return y.redistribute(placements=x._layout.settled().placements) if isinstance(x, DTensor) else y.full_tensor()

    def _on_own(self, tokens: Tokens, expert: int | None) -> tuple[Tensor, bool]:
        """With no `expert`, this rank only serves. Also returns whether any rank did more than that."""
        if scope.level.is_idle:  # Its row is made up.
            tokens = tokens._replace(choices=torch.full_like(tokens.choices, -1))
        draws = self.form.draws and self.module.training and not self.weights.is_whole()
        keeps = "all" if draws or not private.is_checkpointing() else "arrivals" if self.keeps_tokens else "tokens"
        link = self._new_link(tokens) if self._link is None else self._link
        whose, tape = f"the experts of rank {self.mesh.get_rank()}", once.current.tape
        with own_generators(self.mesh.device, whose, is_sure_to_draw=True) if draws else nullcontext():
            y, link, is_active = once.once(partial(self._travel, tokens, expert, link, keeps, tape))
        self._link = None if self._link is None else link
        return y, is_active

    def _travel(
        self, tokens: Tokens, expert: int | None, link: Tensor, keeps: str, tape: once.Tape | None
    ) -> tuple[Tensor, Tensor, bool]:
        (x, choices, weights), is_whole = tokens, self.weights.is_whole()
        group = self.mesh.group().subgroup([self.mesh.get_rank()]) if is_whole else self.mesh.group().channel("experts")
        deal = Deal(group, self.holding.count)
        places, parameters = self.weights.local(deal.own, self.name)
        dtypes = [each.dtype for each in parameters]
        if self.is_registered:
            x = x.to(_autocast_dtype(x.device) or dtypes[0])
            dtypes = [x.dtype if owner is self.module else own for (owner, _), own in zip(places, dtypes, strict=True)]
        work = Work(
            self.name,
            deal,
            self._facts(Tokens(x, choices, weights), expert),
            compute=partial(self._compute, self._kernel(choices.shape[1], expert), places, _autocast_dtype(x.device)),
            dtypes=dtypes,
            used=partial(self._used, deal.own, len(places)),
            width=self.form.widths[1],
            length=self.slice_tokens or _slice_length(x, choices.shape[1], group),
            scale=(1 if self.tensor is None else self.tensor.size()) / self.mesh.size(),
            keeps=keeps if torch.is_grad_enabled() and link.requires_grad and not is_whole else None,
        )
        y, link = (trip := Trip(work))(link, x, choices, weights, parameters)
        if self.holding.members and link.requires_grad:
            watch_owned()
            link.grad_fn.register_hook(lambda *_: match_after_backward(self.weights.shards))  # type: ignore[union-attr]
        if tape is not None:
            tape.rehearsals.append(trip.rehearse)
        if self.module.training and not (in_backward() or is_whole or scope.is_filler):
            self.load += trip.load
        return y.to(tokens.x.dtype), link, any(facts.dtype >= 0 for facts in trip.told)

    def _facts(self, tokens: Tokens, expert: int | None) -> Facts:
        x, choices, weights = tokens
        call = xxhash.xxh32_intdigest(f"{self.name} {x.shape[1]} {choices.shape[1]} {weights is None}".encode())
        trains = x.requires_grad, weights is not None and weights.requires_grad
        if expert is None:
            return Facts(call, -1, *trains, -1)
        # A made-up row must not count as a call of any expert.
        return Facts(call, DTYPES.index(x.dtype), *trains, -1 if scope.level.is_idle else expert)

    def _compute(
        self, kernel: Kernel, places: Any, autocast: torch.dtype | None, parameters: Sequence[Tensor], batch: Batch
    ) -> Tensor:
        """A recomputation is outside the autocast of its forward."""
        with (
            holding_instead(places, list(parameters)),
            torch.autocast(batch.x.device.type, autocast, enabled=autocast is not None, cache_enabled=False),
        ):
            return kernel(self.module, batch)

    def _kernel(self, chosen: int, expert: int | None) -> Kernel:
        if self.holding.members:
            return Members(self.holding, runs_hooks=expert == -1)
        if self.is_registered:
            return StackedMlps(self.linear)
        return OwnForward(replace(self.form, chosen=chosen) if self.form.kind == "choices" else self.form, self.holding)

    def _used(self, experts: range, count: int, told: list[Facts]) -> list[int]:
        """As on one device, a module of a list that nothing has called gets no gradient."""
        if not self.holding.members or self.form.calls_all:
            return [at for at in range(count) if at not in self.form.unused]
        called = {facts.expert for facts in told}
        owners = [at for at in experts for _ in self.holding.places(self.module, range(at, at + 1))]
        return [at for at, expert in enumerate(owners) if expert in called]


def _slice_length(x: Tensor, chosen: int, group: Group) -> int:
    """For slices of equal lengths."""
    sent = len(x) * min(chosen, group.size) * x.shape[1] * x.itemsize * (group.size > 1)
    return -(-len(x) // slice_count(len(x), sent, ranks_in_a_node(group) == group.size))


def slice_count(tokens: int, sent: int, is_in_a_node: bool) -> int:
    """For a rank's tokens, which may take `sent` bytes."""
    wanted = _BYTES_IN_A_NODE if is_in_a_node else _BYTES_BETWEEN_NODES
    return max(min(sent // wanted, tokens // _SHORTEST_SLICE), -(-tokens // _LONGEST_SLICE), 1)


def _autocast_dtype(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


class _Tie(torch.autograd.Function):
    """A copy of `x`, from which a backward pass also reaches `link`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, link: Tensor) -> Tensor:
        ctx.gradient = torch.zeros_like(link)
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return grad, ctx.gradient


_tie: Callable[[Tensor, Tensor], Tensor] = private.direct_apply(_Tie)
