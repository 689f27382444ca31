"""One call's tokens on their way to their experts and back, as one autograd node.

Forward and backward each make two all-to-alls of rows for each slice, under the other slices' matmuls. What the experts
compute has a graph of its own inside the node, so every rank sends in one order, whatever tokens it got.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardmesh.dtensor import Partial
from shardmesh.dtensor.layout import Layout
from shardmesh.dtensor.tensor import local_of, wrap
from shardmesh.parallel import torch_private as private
from shardmesh.parallel.engine import inner_gradients
from shardmesh.parallel.expert.compute.batch import Batch
from shardmesh.parallel.expert.travel.moves import collect, spread
from shardmesh.parallel.expert.travel.routes import DTYPES, Deal, Facts, Routes, Slice
from shardmesh.parallel.fsdp.schedule import schedule

Arrival = Callable[[], Tensor]


@dataclass(frozen=True)
class Work:
    """What one call is to do.

    Attributes:
        compute: The experts, given their parameters.
        dtypes: Those in which it takes them.
        used: From all ranks' facts, the places of the parameters that get a gradient even if no token comes.
        width: That of their output.
        length: The tokens in a slice.
        scale: For the parameters' gradients.
        keeps: For the backward pass: "all"; "arrivals", from which it recomputes; "tokens", which it also sends again;
            or None, if there is to be none.
    """

    name: str
    deal: Deal
    facts: Facts
    compute: Callable[[Sequence[Tensor], Batch], Tensor]
    dtypes: Sequence[torch.dtype]
    used: Callable[[list[Facts]], Iterable[int]]
    width: int
    length: int
    scale: float
    keeps: str | None


class _Visit:
    """One slice on the rank of its experts."""

    def __init__(self, part: Slice, routes: Routes, notes: Tensor) -> None:
        self.part, self.pairs = part, sum(part.counts)
        self.places, self.weights, self.ends = routes.sorted(part, notes)
        self.arrived: Tensor | None = None
        self.graph: tuple[Batch, Any] | None = None


class Trip:
    """After the call, `told` has every rank's facts, and `load` the counts of this rank's own choices."""

    def __init__(self, work: Work) -> None:
        self.work = work
        self.told: list[Facts] = []
        self.visits: list[_Visit] | None = None
        self.casts: dict[Any, Any] = {}  # The slices of a pass share them.

    def __call__(
        self, link: Tensor, x: Tensor, choices: Tensor, weights: Tensor | None, parameters: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """A rank that has no token and no expert must still take part in the backward pass, and `link` makes it."""
        return _apply(self, link, x, choices, weights, *parameters)

    def forward(self, x: Tensor, choices: Tensor, weights: Tensor | None, parameters: Sequence[Tensor]) -> Tensor:
        work = self.work
        if work.keeps and work.deal.group.size > 1:
            schedule.expect_exchange()
        routes = Routes(choices, weights, work.deal, work.length, work.facts)
        sent = spread(x, routes.places, len(routes.notes))  # It runs while the host waits.
        self.told, slices = routes.read(work.name)
        self.places, self.shapes, self.wide = routes.places, (x.shape, choices.shape), routes.notes.dtype
        self.dtype = DTYPES[code] if (code := max(facts.dtype for facts in self.told)) >= 0 else x.dtype
        self.trains = any(facts.trains_tokens for facts in self.told), any(facts.trains_weights for facts in self.told)
        self.leaves = [
            local_of(each).detach().to(dtype).requires_grad_(bool(work.keeps) and each.requires_grad)
            for each, dtype in zip(parameters, work.dtypes, strict=True)
        ]
        for leaf in (leaf for leaf in self.leaves if leaf.requires_grad):
            leaf.register_post_accumulate_grad_hook(_refuse_outside_use)
        self.tokens = x.clone() if work.keeps == "tokens" else None
        slices = slices if code >= 0 else []
        sent = sent.to(self.dtype)
        # The rows go first: they are on the wire while the host sends their notes.
        arrivals = [(self._there(sent, part), self._there(routes.notes, part)) for part in slices]
        del sent
        self.visits, returns = [], []
        for part in slices:
            rows, notes = arrivals.pop(0)
            self.visits.append(visit := _Visit(part, routes, notes()))
            visit.arrived = rows() if work.keeps == "arrivals" else None
            y = self._compute(visit, rows(), with_graph=work.keeps == "all")
            returns.append(self._back(collect(y, visit.places), part))
        self.casts.clear()
        self.load = routes.load()
        return self._collected(returns, x.new_empty(len(x), work.width, dtype=self.dtype), 1.0)

    def _compute(self, visit: _Visit, rows: Tensor, with_graph: bool, needs_values: bool = True) -> Tensor:
        if not visit.pairs:
            return rows.new_empty(0, self.work.width)
        x = spread(rows, visit.places, visit.pairs).requires_grad_(with_graph and self.trains[0])
        if x.requires_grad:
            x.register_post_accumulate_grad_hook(_refuse_outside_use)
        if (weights := visit.weights) is not None:
            weights = weights.detach().requires_grad_(with_graph and self.trains[1])
        batch = Batch(x, weights, self.work.deal.own, visit.part.counts, visit.ends, needs_values, casts=self.casts)
        with torch.set_grad_enabled(with_graph):
            y = self.work.compute(self.leaves, batch).to(self.dtype)
        if y.requires_grad:
            visit.graph = batch, torch.autograd.graph.get_gradient_edge(y)
        return y.detach()

    def rehearse(self) -> None:
        """Make the graphs of a recomputation and drop them, for a measure of what they save."""
        for visit in self.visits or ():
            if visit.arrived is not None:
                self._compute(visit, visit.arrived, with_graph=True, needs_values=False)
                visit.graph = None
        self.casts.clear()

    def backward(self, grad: Tensor) -> tuple[Tensor | None, Tensor | None, list[Tensor | None]]:
        """The gradients of the tokens, the routing weights and the parameters. The last are made under the way back."""
        visits, scale, keeps_graph = self._visits_again(), self.work.scale, private.keeps_graph()
        arrivals = self._sent_again(visits, grad)
        schedule.turns.catch_up()
        totals: dict[int, Tensor] = {}
        of_tokens, of_weights = [], []
        for visit in visits:
            again, grads = arrivals.pop(0)
            if (rows := again() if again else visit.arrived) is not None:
                self._compute(visit, rows, with_graph=True, needs_values=False)
            del rows
            grad_x, grad_weights, jobs = self._differentiate(visit, grads(), keeps_graph)
            if self.trains[0]:
                of_tokens.append(self._back(collect(grad_x, visit.places), visit.part))
            if self.trains[1]:
                of_choices = collect(grad_weights[:, None], visit.places.view(-1, 1))
                of_weights.append(self._back(of_choices.view(visit.places.shape), visit.part))
            while jobs:
                leaf, job = jobs.pop()
                totals[id(leaf)] = totals[id(leaf)] + job() if id(leaf) in totals else job()
        self.casts.clear()
        grad_x = self._collected(of_tokens, grad.new_empty(self.shapes[0], dtype=self.dtype), 1 / scale)
        grad_weights = self._collected(of_weights, grad.new_empty(self.shapes[1], dtype=self.wide), 1 / scale)
        gradients = self._of_parameters(totals)
        if not keeps_graph:
            self.visits = self.tokens = None
            self.leaves = []
        return grad_x if self.trains[0] else None, grad_weights if self.trains[1] else None, gradients

    def _sent_again(self, visits: list[_Visit], grad: Tensor) -> list[tuple[Arrival | None, Arrival]]:
        """For each slice: its tokens, if those that came were not kept, and the gradient of its result."""
        rows = sum(sum(visit.part.sends) for visit in visits)
        tokens = None if self.tokens is None else spread(self.tokens.to(self.dtype), self.places, rows)
        grads = spread(grad.to(self.dtype), self.places, rows, self.work.scale)
        parts = [visit.part for visit in visits]
        return [(None if tokens is None else self._there(tokens, part), self._there(grads, part)) for part in parts]

    def _of_parameters(self, totals: dict[int, Tensor]) -> list[Tensor | None]:
        gradients = [totals.get(id(leaf)) for leaf in self.leaves]
        for at in self.work.used(self.told):
            if gradients[at] is None and self.leaves[at].requires_grad:
                gradients[at] = torch.zeros_like(self.leaves[at])
        return gradients

    def _visits_again(self) -> list[_Visit]:
        if torch.is_grad_enabled():
            raise RuntimeError(f"the experts of {self.work.name} have no second derivative; train with ep=None")
        if self.work.keeps is None:
            raise RuntimeError(f"inside gathered(), {self.work.name} has gradients only after model.train()")
        if self.visits is None:
            raise RuntimeError(f"a second backward pass through {self.work.name} needs retain_graph=True in the first")
        return self.visits

    def _differentiate(self, visit: _Visit, grads: Tensor, keeps_graph: bool) -> tuple[Tensor, Any, list[Any]]:
        """Also the work that is left for the parameters."""
        grad_x, grad_weights, jobs = None, None, []
        if visit.graph is not None:
            batch, edge = visit.graph
            inputs = [x for x in (batch.x, batch.weights, *self.leaves) if x is not None and x.requires_grad]
            gradients = inner_gradients(edge, spread(grads, visit.places, visit.pairs), inputs, keeps_graph)
            found = {id(x): gradient for x, gradient in zip(inputs, gradients, strict=True) if gradient is not None}
            jobs = [(leaf, found[id(leaf)].detach) for leaf in self.leaves if id(leaf) in found] + batch.put_off
            grad_x, grad_weights = found.get(id(batch.x)), found.get(id(batch.weights))
            batch.put_off.clear()
            visit.graph = visit.graph if keeps_graph and self.work.keeps == "all" else None
        visit.arrived = visit.arrived if keeps_graph else None
        if grad_x is None:
            grad_x = grads.new_zeros(visit.pairs * self.trains[0], self.shapes[0][1])
        if grad_weights is None and visit.weights is not None:
            grad_weights = torch.zeros_like(visit.weights)
        return grad_x, grad_weights, jobs

    def _there(self, rows: Tensor, part: Slice) -> Arrival:
        return self._send(rows[part.rows], part.sends, part.receives)

    def _back(self, rows: Tensor, part: Slice) -> Arrival:
        return self._send(rows, part.receives, part.sends)

    def _send(self, rows: Tensor, sends: list[int], receives: list[int]) -> Arrival:
        if self.work.deal.group.size == 1:
            return lambda: rows
        out = rows.new_empty(sum(receives), rows.shape[1])
        waiting = [self.work.deal.group.all_to_all(out, rows, receives, sends, async_op=True)]

        def arrival() -> Tensor:
            while waiting:
                waiting.pop().wait()
            return out

        return arrival

    def _collected(self, returns: list[Arrival], out: Tensor, scale: float) -> Tensor:
        for visit, rows in zip(self.visits or (), returns, strict=False):
            tokens, first = visit.part.tokens, visit.part.rows.start
            collect(rows(), self.places[tokens] - first if first else self.places[tokens], out[tokens], scale)
        return out


def _refuse_outside_use(leaf: Tensor) -> None:
    """A trip's own pass accumulates nothing, and another's gradient would end here."""
    raise RuntimeError("the loss uses a tensor from inside split experts, such as one that a hook kept; detach it")


class _Node(torch.autograd.Function):
    """It saves no tensor through autograd, so that no checkpoint around it has to send tokens again."""

    @staticmethod
    def forward(
        ctx: Any, trip: Trip, link: Tensor, x: Tensor, choices: Tensor, weights: Tensor | None, *parameters: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.trip, ctx.layouts = trip, [getattr(each, "_layout", None) for each in parameters]
        return trip.forward(x, choices, weights, parameters), link.new_empty(0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, of_link: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        grad_x, grad_weights, gradients = ctx.trip.backward(grad)
        return None, of_link, grad_x, None, grad_weights, *map(_as_gradient, gradients, ctx.layouts)


def _as_gradient(local: Tensor | None, layout: Layout) -> Tensor | None:
    """Of what all experts share, each rank has its tokens' term."""
    if local is None:
        return None
    is_shared = layout.placements[0].is_replicate() and layout.mesh.size() > 1
    return wrap(local.to(layout.dtype).contiguous(), layout.with_placements([Partial()]) if is_shared else layout)


_apply = private.direct_apply(_Node)
