"""Where a tensor that needs a gradient passes from one stage to another.

Each rank's graph ends there, in a node whose result is a *token*. A backward pass has the tokens among its roots, so
that each of those nodes runs, with a gradient or without. The engine runs nodes from the newest to the oldest, and all
ranks made theirs in one order, so they send and receive in an order that fits.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from shardmesh.parallel.engine import nodes_behind
from shardmesh.parallel.errors import PlanError
from shardmesh.parallel.pipeline.transport import wire
from shardmesh.parallel.pipeline.transport.mail import Mail


@dataclass(eq=False)
class Edge:
    """Every rank knows it. A `source` of None stands for a tensor that all stages have, and all get its gradient."""

    key: str
    source: int | None
    target: int
    tokens: dict[int | None, Tensor] = field(default_factory=dict)  # This rank's, by the stage whose graph each ends.

    @property
    def is_forward(self) -> bool:
        return self.source is not None and self.source < self.target


class Departure(torch.autograd.Function):
    """Forward: none. Backward: receives the gradient from the target."""

    @staticmethod
    def forward(ctx: Any, mail: Mail, key: str, target: int, x: Tensor, anchor: Tensor) -> Tensor:
        ctx.mail, ctx.key, ctx.target, ctx.description = mail, key, target, wire.describe(x) if mail.is_dry else None
        return torch.empty(0, device=mail.device)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        mail = _mail_of(ctx)
        letter = mail.receive(*_gradients_letter(ctx), lambda: wire.room_for(ctx.description, mail.device)[1])
        return None, None, None, letter.tensor if ctx.needs_input_grad[3] else None, None


def _gradients_letter(ctx: Any) -> tuple[int, str, str]:
    return ctx.target % ctx.mail.group.size, f"{ctx.key} back", f"a gradient of stage {ctx.target}"


def leads_anywhere(root: Tensor) -> bool:
    """False for a departure whose target sends no gradient, for which this waits.

    The nodes behind it must not run, since some would make zeros of nothing, and an optimizer skips only `None`.
    """
    node: Any = root.grad_fn
    return not hasattr(node, "target") or node.mail.brings_a_tensor(*_gradients_letter(node))


class Arrival(torch.autograd.Function):
    """The value that was received, or a copy of `x`, and a token. Backward: sends the gradient to these ranks."""

    @staticmethod
    def forward(
        ctx: Any, mail: Mail, key: str, ranks: list[int], received: list[Tensor], x: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.mail, ctx.key, ctx.ranks, ctx.passes_on = mail, key, ranks, not received
        return received[0] if received else x.clone(), torch.empty(0, device=mail.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        for rank in ctx.ranks:
            _mail_of(ctx).send(rank, f"{ctx.key} back", tensor=None if grad is None else grad.to_dense())
        return None, None, None, None, grad if ctx.passes_on else None


class Delivery(torch.autograd.Function):
    """A value that all stages now have, tied to the tokens behind it. Only its own stage uses its gradient."""

    @staticmethod
    def forward(ctx: Any, mail: Mail, behind: Any, received: list[Tensor], x: Tensor, *tokens: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.mail, ctx.behind, ctx.passes_on = mail, behind, not received
        return received[0] if received else x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return None, None, None, grad if ctx.passes_on else None, *[None] * (len(ctx.needs_input_grad) - 4)


def _mail_of(ctx: Any) -> Mail:
    if torch.is_grad_enabled():
        raise PlanError("a pipeline has no second derivatives: create_graph=True needs a mesh without pp")
    return ctx.mail


def edges_behind(blank: Tensor) -> list[Edge]:
    return [node.edge for node in nodes_behind([blank.grad_fn]) if hasattr(node, "edge")]
