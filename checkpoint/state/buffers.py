"""After a load, gives values to the non-persistent buffers of a model that was built on the meta device."""

import warnings
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import nn

from shardmesh.checkpoint.errors import CheckpointError, listing
from shardmesh.checkpoint.state.initializing import first_values, generators_kept, put_values
from shardmesh.checkpoint.state.materializing import default_device
from shardmesh.checkpoint.state.shards import Local
from shardmesh.dtensor.parameters.places import Place
from shardmesh.dtensor.parameters.unset_buffers import emptied_buffers, models_with_emptied_buffers
from shardmesh.dtensor.torch_private import non_persistent_buffers


def restore_after_load(modules: Collection[nn.Module], tensors: Iterable[torch.Tensor]) -> None:
    """`restore_buffers` for the modules that were loaded, and for the models that own the tensors that were filled."""
    emptied = models_with_emptied_buffers()
    filled = {Local.of(tensor).identity() for tensor in tensors} if emptied else set()
    named = {inner for module in modules for inner in module.modules()}

    def was_filled(tensor: torch.Tensor) -> bool:
        has_memory = tensor.layout == torch.strided and not nn.parameter.is_lazy(tensor)
        return has_memory and Local.of(tensor).identity() in filled

    def was_loaded(module: nn.Module) -> bool:
        return module in named or any(map(was_filled, (*module.parameters(), *module.buffers())))

    models = list(dict.fromkeys((*modules, *filter(was_loaded, emptied))))
    # From the outermost alone, which knows the initializers of all that is in it.
    nested = {inner for model in models for inner in model.modules() if inner is not model}
    for model in models:
        if model not in nested:
            restore_buffers(model, was_loaded)


def restore_buffers(model: nn.Module, was_loaded: Callable[[nn.Module], bool] = lambda _: True) -> None:
    """Compute the non-persistent buffers that have no values. All others keep theirs.

    One that cannot be computed does not fail the load, since the program may be about to set it.
    """
    # A model that is still partly on meta is being loaded in parts, and its initializers may not run yet.
    is_real = not any(parameter.is_meta for parameter in model.parameters())
    blank: dict[str, Place] = {}
    on_meta: dict[str, torch.Tensor] = {}
    for prefix, module in model.named_modules():
        emptied = emptied_buffers(module)
        for name in non_persistent_buffers(module):
            key, buffer = f"{prefix}.{name}" if prefix else name, getattr(module, name)
            if buffer.is_meta and is_real:
                on_meta[key] = buffer
                setattr(module, name, torch.empty_like(buffer, device=default_device(model)))
            if key in on_meta or name in emptied:
                blank[key] = module, name
    if not blank:
        return
    found = _fixed_values(model, blank)
    put_values(found, blank)
    for key in on_meta.keys() - found.keys():
        setattr(*blank[key], on_meta[key])
    unset = {key: place for key, place in blank.items() if key not in found and was_loaded(_weights_around(model, key))}
    if unset:
        warnings.warn(_describe(unset), stacklevel=2)
        # A program may call just a part of its model.
        for module in dict.fromkeys((model, *(owner for owner, _ in unset.values()))):
            inside = set(module.modules())
            _Guard(module, {key: place for key, place in unset.items() if place[0] in inside})


class _Guard:
    """A hook that refuses a module's forward while these buffers hold what `to_empty` left, and then goes away."""

    def __init__(self, module: nn.Module, places: dict[str, Place]) -> None:
        self._places = places
        self._handle = module.register_forward_pre_hook(self)

    def __call__(self, module: nn.Module, arguments: Any) -> None:
        # A graph cannot branch on a tensor's values.
        if torch.compiler.is_compiling():
            return
        if unset := [key for key, (owner, name) in self._places.items() if name in emptied_buffers(owner)]:
            raise CheckpointError(_describe(unset))
        self._handle.remove()


def _describe(keys: Iterable[str]) -> str:
    return (
        f"the buffers {listing(list(keys))} have no values: they were made on the meta device, no state dict has them, "
        "and no reset_parameters() computes them. Compute them in that method, set them before the first forward, "
        "or register them with persistent=True"
    )


def _weights_around(model: nn.Module, key: str) -> nn.Module:
    """The nearest module around a buffer that has parameters."""
    while key:
        key = key.rpartition(".")[0]
        if next(model.get_submodule(key).parameters(), None) is not None:
            break
    return model.get_submodule(key)


def _fixed_values(model: nn.Module, blank: dict[str, Place]) -> dict[str, torch.Tensor]:
    """The first values that come out the same twice. What is drawn at random would not be what the saved model had."""
    with generators_kept(blank.values()):
        first, second = first_values(model, blank), first_values(model, blank)
    same = (key for key in first if key in second and Local.of(first[key]).data.equal(Local.of(second[key]).data))
    return {key: first[key] for key in same}
