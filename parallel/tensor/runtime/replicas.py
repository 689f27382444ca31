"""Replicated parameters that each rank uses on its own positions: one all-reduce sums all their gradients."""

from __future__ import annotations

import weakref
from typing import Any, TypeGuard

import torch
from torch import nn

from shardmesh.dtensor import DeviceMesh, DTensor
from shardmesh.dtensor.dispatch.data_parallel import as_in_its_module
from shardmesh.dtensor.movement.redistribute import arrange
from shardmesh.dtensor.parameters.inheritance import keep_through_conversions
from shardmesh.dtensor.tensor import wrap
from shardmesh.parallel import torch_private as private
from shardmesh.parallel.tensor.runtime.moves import PENDING, WHOLE, move_of


def sum_gradients_together(module: nn.Module) -> None:
    """Reduce the pending gradients of the module's parameters, with all others like them, when backward ends.

    This only saves collectives: a gradient that it misses stays a pending sum, which is right too. Parameters that
    `fully_shard` puts in the module later have no hook, and it reduces their gradients itself.
    """
    for owner in module.modules():
        if next(owner.parameters(recurse=False), None) is not None:
            _hook_parameters(owner)
            # Both of these can make new parameters, or swap the old ones' contents and lose their hooks.
            keep_through_conversions(owner, _hook_parameters)
            owner.register_load_state_dict_post_hook(_hook_parameters)


def _hook_parameters(module: nn.Module, _: object = None) -> None:
    for name, parameter in module.named_parameters(recurse=False):
        if not (isinstance(parameter, DTensor) and parameter.placements == (WHOLE,) and parameter.is_floating_point()):
            continue
        trains = parameter.requires_grad
        parameter.requires_grad_(True)  # A frozen parameter takes no hook, but may be thawed later.
        private.replace_hook(parameter, _Notice(weakref.ref(module), name))
        parameter.requires_grad_(trains)


class _Notice:
    """The first hook that runs before a gradient is added to a parameter's."""

    __torch_unserializable__ = True
    is_internal = True

    def __init__(self, module: weakref.ref[nn.Module], name: str) -> None:
        # A weak reference to the parameter itself would forbid swapping it.
        self.module, self.name = module, name

    def __call__(self, grad: torch.Tensor | None) -> torch.Tensor | None:
        if grad is None or torch.compiler.is_dynamo_compiling() or not _is_pending(grad):
            return None
        parameter = getattr(self.module(), self.name, None)
        if parameter is None:
            return None
        if private.gradient_hooks(parameter) or private.accumulation_hooks(parameter):
            # A user's hook must see the sum, and so this gradient gets an all-reduce of its own.
            return grad.redistribute(placements=[WHOLE])
        if not torch.is_grad_enabled():
            self._postpone(parameter)
        return None

    def _postpone(self, parameter: torch.Tensor) -> None:
        earlier = parameter.grad
        if isinstance(earlier, DTensor) and earlier.placements == (WHOLE,):
            # As one term of a sum, the gradient so far takes the new terms without a collective.
            if earlier.device_mesh.get_local_rank():
                earlier._local_tensor.zero_()
            parameter.grad = wrap(earlier._local_tensor, move_of(earlier, earlier.device_mesh, WHOLE, PENDING).target)
        _unsummed().add(parameter, None)


def _is_pending(grad: torch.Tensor | None) -> TypeGuard[DTensor]:
    return isinstance(grad, DTensor) and grad._layout.placements == (PENDING,)


def local_replica(parameter: torch.Tensor, mesh: DeviceMesh) -> torch.Tensor:
    """The parameter as a plain tensor, whose gradient is this rank's term of a sum."""
    parameter = as_in_its_module(parameter)
    if type(parameter) is DTensor and private.has_hook(parameter, _Notice) and torch.is_grad_enabled():
        return _apply_replica(parameter)
    return move_of(parameter, mesh, WHOLE, WHOLE)(parameter, True, pending=True)


class _Replica(torch.autograd.Function):
    """Where autograd would only store the term, it goes straight to the all-reduce, with no DTensor made for it."""

    @staticmethod
    def forward(ctx: Any, parameter: DTensor) -> torch.Tensor:
        ctx.parameter = parameter
        local, alias = parameter._local_tensor, parameter._counting_alias
        if alias is None or alias[0] is not local or not private.shares_storage(alias[1], local):
            alias = parameter._counting_alias = local, private.with_version_of(parameter, local)
        return alias[1].detach()

    @staticmethod
    def backward(ctx: Any, term: torch.Tensor) -> torch.Tensor | None:
        parameter = ctx.parameter
        is_final = type(term) is torch.Tensor and not torch.is_grad_enabled()
        if is_final and private.would_only_store_gradient(parameter, hooks=1):
            _unsummed().add(parameter, term)
            return None
        # A copy, since autograd cannot see through a new wrapper that others hold the term.
        term = term.clone(memory_format=torch.contiguous_format)
        return move_of(parameter, parameter.device_mesh, WHOLE, WHOLE).back_pending.of_gradient(term, False)


_apply_replica = private.direct_apply(_Replica)


class _Unsummed:
    """The parameters whose gradients one backward pass leaves pending, with any terms that `grad` does not hold."""

    def __init__(self) -> None:
        self.terms: dict[int, tuple[Any, torch.Tensor | None]] = {}

    def add(self, parameter: torch.Tensor, term: torch.Tensor | None) -> None:
        _, earlier = self.terms.get(id(parameter), (None, None))
        self.terms[id(parameter)] = parameter, earlier if term is None else term if earlier is None else earlier + term

    def __call__(self) -> None:
        """One all-reduce for each mesh and dtype."""
        buckets: dict[tuple[DeviceMesh, torch.dtype], list[tuple[Any, torch.Tensor]]] = {}
        with torch.no_grad():
            for parameter, term in self.terms.values():
                layout, grad = parameter._layout, parameter.grad
                if grad is not None:
                    if term is not None:
                        grad = parameter.grad = grad + wrap(term, layout.with_placements((PENDING,)))
                    term = grad._local_tensor if _is_pending(grad) else None
                if term is not None:
                    buckets.setdefault((layout.mesh, term.dtype), []).append((parameter, term))
            self.terms.clear()
            for (mesh, _), members in buckets.items():
                _sum(members, mesh)


def _sum(members: list[tuple[Any, torch.Tensor]], mesh: DeviceMesh) -> None:
    """New gradients are views of the bucket. One that exists keeps its memory, as a CUDA graph needs."""
    flat = torch.cat([term if term.ndim == 1 else term.flatten() for _, term in members])
    mesh.group(0).all_reduce(flat)
    totals = flat.unsafe_split_with_sizes([term.numel() for _, term in members])
    for (parameter, term), total in zip(members, totals, strict=True):
        layout = parameter._layout
        if term.ndim != 1:
            total = arrange(total.view(term.shape), layout)
        if parameter.grad is not None:
            total, layout = term.copy_(total), parameter.grad._layout.replicated()
        parameter.grad = wrap(total, layout)


# The engine holds each one until its pass ends, well or badly.
_by_pass: weakref.WeakValueDictionary[int, _Unsummed] = weakref.WeakValueDictionary()


def _unsummed() -> _Unsummed:
    now = private.backward_pass()
    if (found := _by_pass.get(now)) is None:
        found = _by_pass[now] = _Unsummed()
        private.after_backward(found)
    return found
