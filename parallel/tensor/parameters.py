"""Turning parameters into DTensors, and summing the gradients of the replicated ones."""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from shardmesh.dtensor import DeviceMesh, DTensor, Placement, distribute_tensor
from shardmesh.dtensor.tensor import wrap
from shardmesh.parallel.tensor import private
from shardmesh.parallel.tensor.carry import PENDING, WHOLE, move_of
from shardmesh.parallel.tensor.errors import PlanError

# What each original parameter became. An entry lasts while some module still holds the original, which is how
# a tied weight stays tied even if its modules are parallelized by separate calls.
_successors = WeakIdKeyDictionary()


def distribute(module: nn.Module, name: str, mesh: DeviceMesh, placement: Placement, source: int | None) -> None:
    """Replace one parameter by a DTensor. A tied parameter keeps the placement that it was given first."""
    original = getattr(module, name)
    if isinstance(original, DTensor):
        if original.device_mesh != mesh:
            raise PlanError(
                f"{type(module).__name__}.{name} is already sharded on {original.device_mesh}; "
                "call parallelize_module before fully_shard, and with one mesh"
            )
        return
    successor = _successors.get(original)
    if successor is None or successor.device_mesh != mesh:
        data = distribute_tensor(original.detach(), mesh, [placement], src_data_rank=source)
        successor = _successors[original] = nn.Parameter(data, requires_grad=original.requires_grad)
    setattr(module, name, successor)
    module.register_load_state_dict_pre_hook(partial(_split_loaded, name))


def _split_loaded(name: str, module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A whole tensor in a state dict is cut to this rank's share, so that `assign=True` keeps the module split."""
    value, parameter = state.get(prefix + name), getattr(module, name)
    if not isinstance(value, torch.Tensor) or isinstance(value, DTensor):
        return
    if isinstance(parameter, DTensor) and value.shape == parameter.shape:
        mesh, placements = parameter.device_mesh, parameter.placements
        state[prefix + name] = distribute_tensor(value.detach(), mesh, placements, src_data_rank=None)


def ties(root: nn.Module) -> list[list[tuple[nn.Module, str]]]:
    """The places of each parameter that has more than one."""
    places: dict[int, list[tuple[nn.Module, str]]] = {}
    for module in root.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            places.setdefault(id(parameter), []).append((module, name))
    return [found for found in places.values() if len(found) > 1]


def retie(tied: list[list[tuple[nn.Module, str]]]) -> None:
    """Give every place of a tied parameter the DTensor that a style put in one of them."""
    for places in tied:
        parameters = [getattr(module, name) for module, name in places]
        shared = next((parameter for parameter in parameters if isinstance(parameter, DTensor)), parameters[0])
        for module, name in places:
            setattr(module, name, shared)


_unsummed: dict[int, torch.Tensor] = {}


def sum_gradients_together(module: nn.Module) -> None:
    """Reduce the pending gradients of the module's parameters, with all others like them, when backward ends.

    This only saves collectives: a gradient that it misses stays a pending sum, which is right too. Parameters that
    `fully_shard` puts in the module later have no hook, and it reduces their gradients itself.
    """
    for owner in module.modules():
        if next(owner.parameters(recurse=False), None) is not None:
            _hook_parameters(owner)
            # Both of these can make new parameters, or swap the old ones' contents and lose their hooks.
            private.wrap_conversions(owner, partial(_convert_and_hook, owner))
            owner.register_load_state_dict_post_hook(_hook_parameters)


def _convert_and_hook(module: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
    private.convert(module, *args, **kwargs)
    _hook_parameters(module)
    return module


def _hook_parameters(module: nn.Module, _: object = None) -> None:
    for name, parameter in module.named_parameters(recurse=False):
        if not (isinstance(parameter, DTensor) and parameter.placements == (WHOLE,) and parameter.is_floating_point()):
            continue
        trains = parameter.requires_grad
        parameter.requires_grad_(True)  # A frozen parameter takes no hook, but may be thawed later.
        private.replace_hook(parameter, _Notice(weakref.ref(module), name))
        parameter.requires_grad_(trains)


class _Notice:
    """The hook that runs before a gradient is added to a parameter's."""

    __torch_unserializable__ = True

    def __init__(self, module: weakref.ref[nn.Module], name: str) -> None:
        # A weak reference to the parameter itself would forbid swapping it.
        self.module, self.name = module, name

    def __call__(self, grad: torch.Tensor | None) -> None:
        if torch.compiler.is_compiling() or torch.is_grad_enabled():
            return
        parameter = getattr(self.module(), self.name, None)
        if parameter is None or not (isinstance(grad, DTensor) and grad.placements == (PENDING,)):
            return
        earlier = parameter.grad
        if isinstance(earlier, DTensor) and earlier.placements == (WHOLE,):
            # As one term of a sum, the gradient so far takes the new terms without a collective.
            if earlier.device_mesh.get_local_rank():
                earlier._local_tensor.zero_()
            parameter.grad = wrap(earlier._local_tensor, move_of(earlier, earlier.device_mesh, WHOLE, PENDING).target)
        _unsummed[id(parameter)] = parameter
        private.after_backward(_sum_pending)


def _sum_pending() -> None:
    """One all-reduce for each mesh and dtype."""
    buckets: dict[tuple[DeviceMesh, torch.dtype], list[Any]] = {}
    for parameter in _unsummed.values():
        grad = parameter.grad
        if isinstance(grad, DTensor) and grad.placements == (PENDING,) and grad._local_tensor.is_contiguous():
            buckets.setdefault((grad.device_mesh, grad.dtype), []).append(parameter)
    _unsummed.clear()
    for (mesh, _), parameters in buckets.items():
        terms = [parameter.grad._local_tensor for parameter in parameters]
        flat = torch.cat([term.reshape(-1) for term in terms])
        mesh.group(0).all_reduce(flat)
        torch.split_with_sizes_copy(flat, [term.numel() for term in terms], out=[term.view(-1) for term in terms])
        for parameter, term in zip(parameters, terms, strict=True):
            parameter.grad = wrap(term, move_of(parameter.grad, mesh, WHOLE, WHOLE).target)
