"""`forward_backward`: gradient accumulation in which each micro-batch counts by its weight.

The total weight is known only after the last forward. So each backward pass uses a guess at it, and the step's
gradients are corrected at the end, apart from those that were there before.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from shardmesh.dtensor import DTensor
from shardmesh.dtensor.nested import entries, found
from shardmesh.dtensor.tensor import local_of
from shardmesh.parallel import torch_private as private
from shardmesh.parallel.errors import PlanError, is_count
from shardmesh.parallel.fsdp.accumulating import AccumulationScope
from shardmesh.parallel.fsdp.communication.streams import is_capturing
from shardmesh.parallel.fsdp.unit import Unit, sort_leaves
from shardmesh.parallel.rows import batches as batching
from shardmesh.parallel.rows.scope import Program, known_alike
from shardmesh.parallel.training.memory import free_bytes, gathered_bytes, units_of
from shardmesh.parallel.training.microbatches import cut
from shardmesh.parallel.training.plan import ModelPlan, plan_of
from shardmesh.parallel.training.targets import TargetCounter

LossFn = Callable[[Any, Any], Any]


def forward_backward(
    model: nn.Module,
    *batches: Any,
    loss_fn: LossFn | None = None,
    microbatches: int | None = None,
    scaler: torch.amp.GradScaler | None = None,
) -> Tensor:
    """Add the gradient of the batches' mean loss to `grad`, and return that loss. Every rank calls it.

    Each micro-batch counts by its weight: the targets of its cross-entropy, or their summed class weights, or with no
    cross-entropy or several, its rows. One with no target adds zero.

    Args:
        model: One that `parallelize` returned.
        batches: Each a dict, a tuple, a dataclass or a tensor.
        loss_fn: `loss_fn(model, batch)` gives a scalar or `(loss, weight)`. By default the model is called with the
            batch's items, and gives the loss or something with a `loss`.
        microbatches: Into how many runs of rows each batch is cut. By default 1.
        scaler: It scales the gradients.

    Returns:
        A plain scalar, the same on all ranks, detached and unscaled.
    """
    plan = plan_of(model)
    if not batches:
        raise PlanError("forward_backward needs a batch")
    if microbatches is not None and not is_count(microbatches):
        raise PlanError(f"microbatches is a whole number above 0; got {microbatches!r}")
    if not torch.is_grad_enabled():
        raise PlanError("forward_backward needs gradients; to evaluate, call the model itself")
    program = plan._program
    is_own = batching.is_own_batch(program, batches) and program.axes.shares > 1
    batching.require_same_batch(program, batches[0] if len(batches) == 1 else batches, "batch")
    parts, count = _microbatches(program, batches, microbatches or 1, is_own)
    step = _Step(plan, count, is_own, scaler)
    with step:
        for at in range(count):
            # A rank with fewer micro-batches than others must still join their collectives.
            part = batching.on_device(parts[min(at, len(parts) - 1)], program.axes)
            with known_alike(found(part)), TargetCounter() as counter:
                result = (loss_fn or _own_loss)(model, part)
            loss, weight, nodes, is_void = _loss_and_weight(result, part, counter)
            with _without_nans(nodes if is_void else (), is_own):
                step.backward(loss, weight, nodes, counts=at < len(parts))
            del result, loss, nodes
    return step.loss()


def _microbatches(program: Program, batches: Any, count: int, is_own: bool) -> tuple[list[Any], int]:
    """This rank's, and the most that any rank has."""
    parts, fault = [], None
    try:
        if any(batching.rows_in(found(batch)) == 0 for batch in batches):
            raise PlanError("forward_backward was given a batch with no rows")
        parts = [part for batch in batches for part in cut(batch, count, program.axes)]
    except PlanError as error:
        fault = str(error)
    told: list[Any] = program.axes.data.group().exchange([len(parts), fault]) if is_own else [[len(parts), fault]]
    if fault := next((fault for _, fault in told if fault), None):
        raise PlanError(fault)
    return parts, max(length for length, _ in told)


def _own_loss(model: nn.Module, batch: Any) -> Any:
    if isinstance(batch, Mapping) or dataclasses.is_dataclass(batch):
        output = model(**entries(batch))  # type: ignore[arg-type]
    else:
        output = model(*batch) if isinstance(batch, tuple | list) else model(batch)
    if isinstance(output, Tensor):
        return output
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if loss is None:
        kind = type(output).__name__
        raise PlanError(f"the model gave a {kind} with no loss; put labels in the batch, or give loss_fn")
    return loss


def _loss_and_weight(result: Any, batch: Any, counter: TargetCounter) -> tuple[Tensor, Tensor, set[Any], bool]:
    """Both plain; the loss's autograd nodes; and whether the weight is zero, where that can spoil the gradient."""
    loss, weight = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise PlanError(f"a loss is a scalar tensor, or (loss, weight); got {got}. Give a loss_fn that returns one")
    if not loss.requires_grad:
        raise PlanError("the loss does not depend on anything that needs a gradient")
    # Reading the weight makes the host wait for the device. A cross-entropy's own gradient is safe without that.
    is_safe = weight is None and counter.has_given(loss)
    loss = _whole(loss).reshape(())
    nodes = _nodes_under(loss)
    weight = counter.denominator(nodes) if weight is None else weight
    if weight is None:
        weight = batching.rows_in(found(batch)) or 1
    dtype = torch.promote_types(loss.dtype, torch.float32)
    if isinstance(weight, Tensor) and (weight := _whole(weight.detach())).numel() != 1:
        raise PlanError(f"a loss's weight is one number; got shape {tuple(weight.shape)}")
    if not is_safe and isinstance(weight, Tensor) and is_capturing(weight.device):
        private.assert_on_device(weight != 0, "a captured step got a micro-batch whose loss has a weight of zero")
        is_safe = True
    is_void = not (is_safe or weight)
    weight = weight if isinstance(weight, Tensor) else torch.full((), weight, device=loss.device)
    return loss.to(dtype), weight.to(loss.device, dtype).reshape(()), nodes, is_void


@contextmanager
def _without_nans(nodes: Iterable[Any], is_own: bool) -> Iterator[None]:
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


def _nodes_under(loss: Tensor) -> set[Any]:
    nodes, waiting = {loss.grad_fn, None}, [loss.grad_fn]
    for node in waiting:
        for earlier, _ in node.next_functions if node else ():
            if earlier not in nodes:
                nodes.add(earlier)
                waiting.append(earlier)
    return nodes - {None}


class _Step:
    """The backward passes of `count` micro-batches. If one fails, `grad` is left as it was before the first."""

    def __init__(self, plan: ModelPlan, count: int, is_own: bool, scaler: Any) -> None:
        self.plan, self.count, self.scaler = plan, count, scaler
        self.group = plan._program.axes.data.group() if is_own else None
        self.scope = AccumulationScope(units_of(plan._program.model))
        self.other_units: list[Unit] = []  # Of other sharded models that the losses reach.
        self.done = 0
        self.guess: Any = None
        self.totals: Any = 0  # The weighted losses and the weights so far.
        self.earlier: dict[int, tuple[Tensor, Tensor | None]] = {}

    def __enter__(self) -> None:
        self.scope.__enter__()
        self._set_aside(self.plan._program.model.parameters())

    def _set_aside(self, leaves: Iterable[Tensor]) -> None:
        for leaf in leaves if self.count > 1 else ():
            if id(leaf) not in self.earlier:
                self.earlier[id(leaf)], leaf.grad = (leaf, leaf.grad), None

    def backward(self, loss: Tensor, weight: Tensor, nodes: set[Any], counts: bool) -> None:
        """With ranks' own batches, the first takes an all-reduce of the weights."""
        weight = weight * counts
        weighted = torch.where(weight != 0, loss, 0) * weight
        self.totals = self.totals + torch.stack([weighted.detach(), weight])
        if self.guess is None:
            first = self._summed(weight)
            self.guess = torch.where(first != 0, first, 1) * self.count
        units, leaves = sort_leaves(node.variable for node in nodes if hasattr(node, "variable"))
        known = {*self.scope.units, *self.other_units}
        for unit in units:
            if unit not in known:
                self.other_units.append(unit)
                unit.settle()
                leaves += [slot.sharded() for slot in unit.slots.values()]
        self._set_aside(leaves)
        self.done += 1
        if self.done == self.count:
            self.scope.release()
        elif self.done == 1:
            self.scope.hold(self._units_that_fit())
        # FSDP averages over the ranks.
        scaled = weighted * ((self.group.size if self.group else 1) / self.guess)
        with torch.autocast(loss.device.type, enabled=False):
            (scaled if self.scaler is None else self.scaler.scale(scaled)).backward()

    def _summed(self, x: Tensor) -> Tensor:
        if self.group is not None:
            self.group.all_reduce(x := x.clone())
        return x

    def _units_that_fit(self) -> list[Unit]:
        """Half of the free memory is left for the backward pass, and for longer micro-batches."""
        program, kept = self.plan._program, []
        own = free_bytes(program.model, program.axes, self.plan._memory_limit)
        room = min(program.axes.joint.group().exchange(own)) // 2
        for unit in self.scope.units:
            if (size := gathered_bytes(unit)) <= room:
                room -= size
                kept.append(unit)
        return kept

    @torch.no_grad()
    def __exit__(self, error: type[BaseException] | None, *rest: object) -> None:
        self.scope.__exit__(error, *rest)
        if error is None:
            for unit in self.other_units:
                unit.settle()
            self.totals = self._summed(self.totals)
            self._correct([leaf.grad for leaf, _ in self.earlier.values() if leaf.grad is not None])
        for leaf, earlier in self.earlier.values():
            if error is not None or leaf.grad is None:
                leaf.grad = earlier
            elif earlier is not None:
                leaf.grad = earlier.add_(leaf.grad)

    def _correct(self, gradients: list[Tensor]) -> None:
        factor = self.guess / torch.where(self.totals[1] != 0, self.totals[1], self.guess)
        alike: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
        for gradient in map(local_of, gradients):
            alike.setdefault((gradient.device, gradient.dtype), []).append(gradient)
        for (device, _), group in alike.items():
            private.foreach_mul(group, factor.to(device))

    def loss(self) -> Tensor:
        return self.totals[0] / torch.where(self.totals[1] != 0, self.totals[1], 1)
