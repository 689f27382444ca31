"""Linear layers that read one input, as two autograd nodes: one for the input's gradient, one for the weights'.

The second only collects the jobs that the first has left, so it may run much later.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import Any, Literal

import torch
from torch import Tensor

from shardmesh.dtensor import DTensor
from shardmesh.dtensor.tensor import local_of
from shardmesh.parallel import torch_private as private
from shardmesh.parallel.fsdp.schedule import schedule
from shardmesh.parallel.matmul import overlap
from shardmesh.parallel.matmul.backlog import Job, backlog
from shardmesh.parallel.matmul.cuts import BALANCED_WIDTH
from shardmesh.parallel.matmul.ops import in_memory, is_traced, order
from shardmesh.parallel.matmul.overlap import Transfer
from shardmesh.parallel.matmul.products import Operand, Product
from shardmesh.parallel.tensor.runtime.linear import as_gradient
from shardmesh.parallel.tensor.runtime.moves import WHOLE, move_of

# Narrower weights share one matmul for their gradients.
_WIDE = 1024


@dataclass
class Linears:
    """One call, on a matrix with a row for each position.

    Attributes:
        weights: Plain, or DTensors whose local parts are multiplied.
        out_dim: Their dim of output features.
        gradient: The dtype of their gradients, if not their own.
        exchange: "gather" takes a rank's rows of the input and gives gathered outputs; "scatter" takes a gathered input
            and gives a rank's rows of the summed output. Backward, each makes the other's collective, and "gather"
            also gathers the input again.
        goes_last: Whether the weights' gradients wait for the end of the block, and nothing runs them earlier.
    """

    product: Product
    weights: Sequence[Tensor]
    out_dim: int
    gradient: torch.dtype | None
    exchange: Literal["gather", "scatter"] | None = None
    group: Any = None
    goes_last: bool = False
    jobs: list[tuple[list[int], Job]] = field(default_factory=list)  # Each with the places of its weights.
    is_put_off: bool = False  # Until after the backward pass.

    def __call__(self, x: Tensor, biases: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
        token = _apply_weights(self, *self.weights)
        if token.grad_fn is not None and (is_traced(x) or ((self.exchange or self.goes_last) and schedule.running)):
            # The engine takes the highest number first, so this node waits for the end of the block.
            private.renumber(token.grad_fn, 0 if is_traced(x) else schedule.running[-1].first_node)
        return _apply_outputs(self, token, x, *biases)

    def matrix(self, local: Tensor) -> Tensor:
        return local.t() if self.out_dim else local

    def width(self, places: Sequence[int] | None = None) -> int:
        """The split features of these weights on a rank, as `BALANCED_WIDTH` counts them. Equal on all ranks."""
        weights = self.weights if places is None else [self.weights[at] for at in places]
        dim = self.out_dim if self.exchange == "gather" else 1 - self.out_dim
        ranks = 1 if self.group is None else self.group.size
        return max(sum(int(weight.shape[dim]) for weight in weights) // (ranks * self.product.speed), 1)


class _Weights(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Linears, *weights: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.call = call
        return torch.empty(0, device=weights[0].device)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        call = ctx.call
        gradients: list[Tensor | None] = [None] * len(call.weights)
        if call.is_put_off and backlog.put_off is not None:
            backlog.put_off.append((call, private.number_of(ctx)))
            return None, *gradients
        jobs, call.jobs = call.jobs, []
        for places, job in jobs:
            for at, local in zip(places, job.take(), strict=False):
                weight = call.weights[at]
                gradients[at] = as_gradient(local, weight._layout) if isinstance(weight, DTensor) else local
        return None, *gradients


class _Outputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Linears, token: Tensor, x: Tensor, *biases: Tensor | None) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.call, ctx.dtype = call, x.dtype
        weights = [call.product.of_weight(call.matrix(local_of(weight))) for weight in call.weights]
        with torch.autocast(x.device.type, enabled=False):
            kept, outputs = _outputs(call, x, weights, biases)
        ctx.save_for_backward(*(kept if token.requires_grad else (None, None)), *(part for w in weights for part in w))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        call, saved = ctx.call, ctx.saved_tensors
        x, *weights = (Operand(*saved[at : at + 2]) for at in range(0, len(saved), 2))
        if torch.is_grad_enabled():  # This pass is to be differentiated in its turn.
            weights = [Operand(call.matrix(_differentiable(weight))) for weight in call.weights]
        _, _, wants_x, *wants_biases = ctx.needs_input_grad
        used = [at for at, grad in enumerate(grads) if grad is not None]
        if not used:
            return (None,) * len(ctx.needs_input_grad)
        given: list[Any] = [grads[at] for at in used]
        backward = _Backward(call, used, [weights[at] for at in used], ctx.dtype, wants_x)
        with torch.autocast(given[0].device.type, enabled=False):
            grad_x = getattr(backward, call.exchange or "alone")(x, *given)
        grad_biases = [
            g.sum(0) if wants and g is not None else None for g, wants in zip(grads, wants_biases, strict=True)
        ]
        return None, None, grad_x, *grad_biases


_apply_weights, _apply_outputs = private.direct_apply(_Weights), private.direct_apply(_Outputs)


def finish_weights(put_off: list[tuple[Linears, int]]) -> None:
    """A backward pass of the jobs alone. Their nodes get their old numbers, by which FSDP knows whose they are."""
    tokens = []
    for call, number in put_off:
        tokens.append(token := _apply_weights(call, *call.weights))
        private.renumber(token.grad_fn, number)
    if tokens:
        torch.autograd.backward(tokens, [token.detach() for token in tokens])


def _outputs(
    call: Linears, x: Tensor, weights: list[Operand], biases: Sequence[Tensor | None]
) -> tuple[Operand, list[Tensor]]:
    """What the weights' gradients need of the input, and the outputs."""
    product, dtype = call.product, x.dtype
    if call.exchange is None:
        kept = product.of_input(x)
        return kept, [product.output(kept, w, bias, dtype) for w, bias in zip(weights, biases, strict=True)]
    kept = Operand(x)
    if product.can_be_sliced:
        matrices, name = [weight.data.to(dtype).t() for weight in weights], call.group.name
        if call.exchange == "gather":
            outputs = overlap.gather_matmul(x, matrices, name, call.width())[:-1]
        else:
            outputs = [overlap.matmul_scatter(x, matrices[0], name, call.width())]
    elif call.exchange == "gather":
        whole = product.of_input(Transfer("all_gather", x, call.group).result())
        outputs = [product.output(whole, weight, None, dtype) for weight in weights]
    else:
        kept = product.of_input(x)
        outputs = [Transfer("reduce_scatter", product.output(kept, weights[0], None, dtype), call.group).result()]
    return kept, [y if bias is None else y.add_(bias) for y, bias in zip(outputs, biases, strict=True)]


def _differentiable(weight: Tensor) -> Tensor:
    return move_of(weight, weight.device_mesh, WHOLE, None)(weight, True) if isinstance(weight, DTensor) else weight


@dataclass
class _Backward:
    """One method for each exchange. It returns the input's gradient, and leaves the weights' as jobs."""

    call: Linears
    used: list[int]  # The places of the weights whose outputs have gradients.
    weights: list[Operand]
    dtype: torch.dtype
    wants_x: bool

    def alone(self, x: Operand, *grads: Tensor) -> Tensor | None:
        """Compiled jobs wait for the next layer, so that one kernel can both repeat their input and use it."""
        operand = self._operand(grads)
        backlog.fill(math.inf)
        backlog.add(self._leave_jobs(operand, lambda: x))
        return self._input_gradient(operand)

    def _operand(self, grads: Sequence[Tensor]) -> Operand:
        operand = self.call.product.of_gradient(grads)
        order.keep_from(operand.data)
        return operand

    def gather(self, shard: Operand, *grads: Tensor) -> Tensor | None:
        """The input is gathered under the matmul, and the reduce-scatter runs under jobs."""
        product, group, width = self.call.product, self.call.group, self.call.width(self.used)
        operand, whole, grad_x = self._operand(grads), None, None
        if any(self.call.weights[at].requires_grad for at in self.used):
            whole = Transfer("all_gather", shard.data, group)
            gathered = cache(lambda: product.of_input(whole.result()))
            backlog.add(self._leave_jobs(operand, gathered))
        if (term := self._input_gradient(operand)) is not None:
            summed = Transfer("reduce_scatter", term, group)
            backlog.fill(BALANCED_WIDTH + (0 if whole is None else max(BALANCED_WIDTH - width, 0)))
            grad_x = summed.result()
        if whole is not None:
            whole.result()
        return grad_x

    def scatter(self, x: Operand, grad: Tensor) -> Tensor | None:
        """The gradient is gathered under earlier jobs, or if there are too few, in slices under the matmul."""
        product, group, width = self.call.product, self.call.group, self.call.width()
        order.keep_from(grad := in_memory(grad))
        if backlog.width >= BALANCED_WIDTH or not (product.can_be_sliced and self.wants_x) or torch.is_grad_enabled():
            whole = Transfer("all_gather", grad, group)
            backlog.fill(BALANCED_WIDTH)
            operand = product.of_gradient([whole.result()])
            backlog.add(self._leave_jobs(operand, lambda: x))
            return self._input_gradient(operand)
        grad_x, arrived = overlap.gather_matmul(grad, [self.weights[0].data.to(self.dtype)], group.name, width)
        sliced = group.name, arrived.numel() * arrived.itemsize, width
        backlog.add(self._leave_jobs(Operand(arrived), lambda: Operand(overlap.in_arrival_order(x.data, *sliced))))
        return grad_x

    def _input_gradient(self, grad: Operand) -> Tensor | None:
        return self.call.product.input_gradient(grad, self.weights, self.dtype) if self.wants_x else None

    def _leave_jobs(self, grad: Operand, x: Callable[[], Operand]) -> list[Job]:
        call, sizes = self.call, [weight.data.shape[0] for weight in self.weights]
        spans = zip(self.used, pairwise(accumulate(sizes, initial=0)), strict=True)
        runs = [([at], grad.columns(*span)) for at, span in spans if call.weights[at].requires_grad]
        is_narrow = min(call.width([at]) for at in self.used) * call.product.speed < _WIDE
        if is_narrow and len(runs) == len(self.used) and not call.out_dim:
            runs = [(self.used, grad)]
        call.jobs = [(at, Job(partial(_weight_gradients, call, at, part, x), call.width(at))) for at, part in runs]
        can_wait = not (is_traced(grad.data) or torch.is_grad_enabled()) and all(x.is_leaf for x in call.weights)
        call.is_put_off = backlog.put_off is not None and can_wait
        return [] if call.is_put_off or (call.goes_last and not is_traced(grad.data)) else [job for _, job in call.jobs]


def _weight_gradients(call: Linears, places: list[int], grad: Operand, x: Callable[[], Operand]) -> Sequence[Tensor]:
    """None, if it could add to the gradient that is there."""
    weight = call.weights[places[0]]
    operands = (x(), grad) if call.out_dim else (grad, x())
    dtype = call.gradient or weight.dtype
    with torch.autocast(weight.device.type, enabled=False):
        if len(places) == 1 and (total := _gradient_so_far(weight, dtype)) is not None:
            call.product.weight_gradient(*operands, dtype, into=total)
            return ()
        joined = call.product.weight_gradient(*operands, dtype)
    return [joined] if len(places) == 1 else joined.split([local_of(call.weights[at]).shape[0] for at in places])


def _gradient_so_far(weight: Any, dtype: torch.dtype) -> Tensor | None:
    """Where all that autograd would do with a new gradient is to add it to this one."""
    if not weight.is_leaf or (total := weight.grad) is None or torch.is_grad_enabled() or total.requires_grad:
        return None
    is_alike = not isinstance(total, DTensor) or total.placements == weight.placements
    is_plain = type(local_of(total)) is Tensor and total.layout is torch.strided and total.dtype == dtype
    return local_of(total) if is_alike and is_plain and private.would_only_accumulate(weight) else None
