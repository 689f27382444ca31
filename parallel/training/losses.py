"""One micro-batch's loss, and the weight by which it counts."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardmesh.dtensor import DTensor
from shardmesh.dtensor.nested import found
from shardmesh.parallel import torch_private as private
from shardmesh.parallel.analysis.example import Example
from shardmesh.parallel.engine import nodes_behind
from shardmesh.parallel.errors import PlanError
from shardmesh.parallel.fsdp.communication.streams import is_capturing
from shardmesh.parallel.rows.batches import rows_in
from shardmesh.parallel.training.targets import TargetCounter


class Weighted(NamedTuple):
    """A loss as the model gave it, and its weight.

    Attributes:
        nodes: The loss's autograd nodes.
        is_safe: Whether it is a cross-entropy alone, whose gradient is right also if the weight is zero.
    """

    loss: Tensor
    weight: Any
    nodes: list[Any]
    is_safe: bool


def own_loss(model: nn.Module, batch: Any) -> Any:
    call = Example.of_batch(batch)
    output = model(*call.args, **call.kwargs)
    if isinstance(output, Tensor):
        return output
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if loss is None:
        kind = type(output).__name__
        raise PlanError(f"the model gave a {kind} with no loss; put labels in the batch, or give loss_fn")
    return loss


def weighted(result: Any, batch: Any, counter: TargetCounter) -> Weighted:
    """From what a `loss_fn` returned."""
    loss, weight = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise PlanError(f"a loss is a scalar tensor, or (loss, weight); got {got}. Give a loss_fn that returns one")
    if not loss.requires_grad:
        raise PlanError("the loss does not depend on anything that needs a gradient")
    is_safe, nodes = weight is None and counter.has_given(loss), nodes_behind([loss.grad_fn])
    weight = counter.denominator(set(nodes)) if weight is None else weight
    if isinstance(weight, Tensor) and (weight := weight.detach()).numel() != 1:
        raise PlanError(f"a loss's weight is one number; got shape {tuple(weight.shape)}")
    return Weighted(loss, rows_in(found(batch)) or 1 if weight is None else weight, nodes, is_safe)


def as_scalars(given: Weighted) -> tuple[Tensor, Tensor, bool]:
    """The loss and the weight, both plain; and whether the weight is zero, where that can spoil the gradient."""
    loss, weight, is_safe = _whole(given.loss).reshape(()), _whole(given.weight), given.is_safe
    dtype = torch.promote_types(loss.dtype, torch.float32)
    if not is_safe and isinstance(weight, Tensor) and is_capturing(weight.device):
        private.assert_on_device(weight != 0, "a captured step got a micro-batch whose loss has a weight of zero")
        is_safe = True
    is_void = not (is_safe or weight)  # Reading the weight makes the host wait for the device.
    weight = weight if isinstance(weight, Tensor) else torch.full((), weight, device=loss.device)
    return loss.to(dtype), weight.to(loss.device, dtype).reshape(()), is_void


@contextmanager
def without_nans(nodes: Iterable[Any], is_own: bool) -> Iterator[None]:
    """A mean over no targets divides by zero, so a gradient of zero would come out of it as NaN.

    Where ranks have their own batches, a DTensor may hold other ranks' terms, and so an overflow that must be seen.
    """

    def cleaned(gradients: tuple[Tensor | None, ...], _: Any) -> tuple[Tensor | None, ...]:
        return tuple(
            x if x is None or (is_own and isinstance(x, DTensor)) else x.nan_to_num(0, torch.inf, -torch.inf)
            for x in gradients
        )

    with ExitStack() as hooks:
        for node in nodes:
            hooks.enter_context(node.register_hook(cleaned))
        yield


def _whole(x: Tensor) -> Tensor:
    return x.full_tensor() if isinstance(x, DTensor) else x
