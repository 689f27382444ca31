"""`forward_backward`: gradient accumulation in which each micro-batch counts by its weight.

The total weight is known only after the last forward. So each backward pass uses a guess at it, and the step's
gradients are corrected at the end, apart from those that were there before.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardmesh.collectives.control import values_of
from shardmesh.dtensor.nested import found
from shardmesh.dtensor.tensor import local_of
from shardmesh.parallel import torch_private as private
from shardmesh.parallel.engine import nodes_behind
from shardmesh.parallel.errors import PlanError, is_count
from shardmesh.parallel.fsdp.accumulating import AccumulationScope
from shardmesh.parallel.fsdp.module import units_of
from shardmesh.parallel.fsdp.unit import Unit, sort_leaves
from shardmesh.parallel.pipeline.executor import Executor, Loss
from shardmesh.parallel.pipeline.gradients import complete_gradients
from shardmesh.parallel.rows import batches as batching
from shardmesh.parallel.rows.scope import Program, known_alike
from shardmesh.parallel.training.losses import Weighted, as_scalars, own_loss, weighted, without_nans
from shardmesh.parallel.training.memory import free_bytes, gathered_bytes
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
        microbatches: Into how many runs of rows each batch is cut. By default what `parallelize` was given or
            chose, and else 1.
        scaler: It scales the gradients.

    Returns:
        A plain scalar, the same on all ranks, detached and unscaled.

    Example:
        >>> model = parallelize(nn.Linear(1, 1, bias=False), mesh)
        >>> nn.init.ones_(model.weight)
        >>> batch = torch.arange(5.0).view(5, 1)
        >>> loss = forward_backward(model, batch, loss_fn=lambda model, x: model(x).mean(), microbatches=2)
        >>> print(f"{loss:.2f} {model.weight.grad.item():.2f}")  # The mean of all 5 rows, though the cuts are uneven.
        2.00 2.00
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
    parts, count = _microbatches(program, batches, microbatches or plan.microbatches, is_own)
    step = _Step(plan, count, is_own, scaler)

    def loss_of(at: int) -> Weighted:
        # A rank with fewer micro-batches than others must still join their collectives.
        part = batching.on_device(parts[min(at, len(parts) - 1)], program.axes)
        with known_alike(found(part), at >= len(parts)), TargetCounter() as counter:
            result = (loss_fn or own_loss)(model, part)
        return weighted(result, part, counter)

    with step:
        (step.run_in_turn if program.pipeline is None else step.run_schedule)(loss_of, len(parts))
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
    told: list[Any] = values_of(program.axes.data.group(), [len(parts), fault]) if is_own else [[len(parts), fault]]
    if fault := next((fault for _, fault in told if fault), None):
        raise PlanError(fault)
    return parts, max(length for length, _ in told)


class _Step:
    """The backward passes of `count` micro-batches. If one fails, `grad` is left as it was before the first."""

    def __init__(self, plan: ModelPlan, count: int, is_own: bool, scaler: Any) -> None:
        self.plan, self.count, self.scaler = plan, count, scaler
        self.group = plan._program.axes.data.group() if is_own else None
        self.scope = AccumulationScope(units_of(plan._program.model))
        self.other_units: list[Unit] = []  # Of other sharded models that the losses reach.
        self.pipeline, self.dtype = plan._program.pipeline, torch.float32
        self.guess: Any = None
        self.totals: Any = 0  # The weighted losses and the weights so far.
        self.earlier: dict[int, tuple[Tensor, Tensor | None]] = {}

    def __enter__(self) -> None:
        self.scope.__enter__()
        self._set_aside(self.plan._program.model.parameters())

    def _set_aside(self, leaves: Iterable[Tensor]) -> None:
        for leaf in leaves if self.count > 1 or self.pipeline is not None else ():
            if id(leaf) not in self.earlier:
                self.earlier[id(leaf)], leaf.grad = (leaf, leaf.grad), None

    def run_in_turn(self, loss_of: Callable[[int], Weighted], counted: int) -> None:
        """The micro-batches from `counted` on add nothing."""
        for at in range(self.count):
            given = loss_of(at)
            root, guard = self._root(given, at < counted)
            self._notice(given.nodes)
            if at == self.count - 1:
                self.scope.release(self.scope.units)
            elif at == 0:
                self.scope.hold(self._units_that_fit())
            with guard(), torch.autocast(root.device.type, enabled=False):
                root.backward()
            del given, root, guard

    def run_schedule(self, loss_of: Callable[[int], Weighted], counted: int) -> None:
        """The last stage weights the losses, and tells the others at the end."""
        line, last = self.pipeline.line, self.pipeline.stages.count - 1

        def on_last_stage(at: int) -> Loss:
            given = loss_of(at)
            loss, *weights = line.bring([x for x in given[:2] if isinstance(x, Tensor)], last)
            self.dtype = torch.promote_types(loss.blank.dtype, torch.float32)
            if not line.holds(last):
                return Loss(loss)
            with line.on_stage(last, draws=False):
                weight, nodes = weights[0].value if weights else given.weight, nodes_behind([loss.value.grad_fn])
                return Loss(loss, *self._root(Weighted(loss.value, weight, nodes, given.is_safe), at < counted))

        if self.scaler is not None:  # It makes its state at its first use.
            self.scaler.scale(torch.ones((), device=line.mail.device))
        self.scope.hold(self._units_that_fit())
        Executor(self.pipeline, self.count, on_last_stage, self._notice, self.scope).run()

    def _root(self, given: Weighted, counts: bool) -> tuple[Tensor, Callable[[], AbstractContextManager[None]]]:
        """What to differentiate, and inside what. With ranks' own batches, the first all-reduces the weights."""
        loss, weight, is_void = as_scalars(given)
        weight = weight * counts
        product = torch.where(weight != 0, loss, 0) * weight
        self.totals = self.totals + torch.stack([product.detach(), weight])
        if self.guess is None:
            first = self._summed(weight)
            self.guess = torch.where(first != 0, first, 1) * self.count
        # FSDP averages over the ranks.
        scaled = product * ((self.group.size if self.group else 1) / self.guess)
        guard = partial(without_nans, given.nodes if is_void else (), self.group is not None)
        return scaled if self.scaler is None else self.scaler.scale(scaled), guard

    def _notice(self, nodes: Iterable[Any]) -> None:
        """Set aside the gradients of what else a backward pass will reach."""
        units, leaves = sort_leaves(node.variable for node in nodes if hasattr(node, "variable"))
        known = {*self.scope.units, *self.other_units}
        for unit in units:
            if unit not in known:
                self.other_units.append(unit)
                unit.settle()
                leaves += [slot.sharded() for slot in unit.slots.values()]
        self._set_aside(leaves)

    def _share_totals(self) -> None:
        """One broadcast from the last stage."""
        line = self.pipeline.line
        numbers = torch.zeros(3, dtype=torch.float64, device=line.mail.device)
        if self.guess is not None:
            numbers.copy_(torch.cat([self.totals, self.guess[None]]))
        line.group.broadcast(numbers, line.group.size - 1)
        self.totals, self.guess = numbers[:2].to(self.dtype), numbers[2].to(self.dtype)

    def _summed(self, x: Tensor) -> Tensor:
        if self.group is not None:
            self.group.all_reduce(x := x.clone())
        return x

    def _units_that_fit(self) -> list[Unit]:
        """Half of the free memory is left for the backward pass, and for longer micro-batches."""
        program, kept = self.plan._program, []
        own = free_bytes(program.model, program.axes, self.plan._memory_limit)
        room = min(values_of(program.axes.joint.group(), own)) // 2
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
            if self.guess is not None:
                self.totals = self._summed(self.totals)
            if self.pipeline is not None:
                complete_gradients(self.pipeline)
                self._share_totals()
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
