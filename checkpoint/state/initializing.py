"""Finds the first values of some of a model's tensors by running its own initializers, and undoes all else they do."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import nn

from shardmesh.checkpoint.format.dtypes import as_bits
from shardmesh.checkpoint.state.shards import Local
from shardmesh.checkpoint.state.transformers_models import is_transformers
from shardmesh.checkpoint.torch_private import put_tensor
from shardmesh.dtensor import DTensor
from shardmesh.dtensor.parameters.places import Place, own_tensors
from shardmesh.dtensor.parameters.unset_buffers import is_marked, mark


def generators_kept(places: Iterable[Place], enabled: bool = True) -> contextlib.AbstractContextManager[None]:
    """Afterwards the generators of the CPU and of these tensors' devices are as they were."""
    devices = {getattr(*place).device for place in places}
    return torch.random.fork_rng([device for device in devices if device.type == "cuda"], enabled=enabled)


def first_values(model: nn.Module, wanted: dict[str, Place]) -> dict[str, torch.Tensor]:
    """What the initializers give to those of these keys that they set. The model is left as it was."""
    found: dict[str, torch.Tensor] = {}
    tried: set[str] = set()
    # A module's buffers may be set by a module around it, so go outwards until all are found.
    for level in range(1, max((key.count(".") + 2 for key in wanted), default=0)):
        # An empty shard shows nothing, and all ranks must go the same way, so only plain tensors get another try.
        keys = [key for key in wanted if level == 1 or not isinstance(getattr(*wanted[key]), DTensor)]
        for name in dict.fromkeys(".".join(key.split(".")[:-level]) for key in keys if key not in found):
            inside = [key for key in keys if not name or key.startswith(f"{name}.")]
            for initialize in () if name in tried else _initializers(model, name):
                if unset := {key: wanted[key] for key in inside if key not in found}:
                    found |= _try(initialize, model.get_submodule(name), unset)
            tried.add(name)
    return found


def put_values(found: dict[str, torch.Tensor], places: dict[str, Place]) -> None:
    with torch.no_grad():
        for key, values in found.items():
            getattr(*places[key]).copy_(values)


def _initializers(model: nn.Module, name: str) -> Iterator[Callable[[], object]]:
    """What sets a module's first values: the nearest transformers model around it, and its own `reset_parameters`."""
    module, parts = model.get_submodule(name), name.split(".") if name else []
    around = (model.get_submodule(".".join(parts[:length])) for length in range(len(parts), -1, -1))
    if (owner := next(filter(is_transformers, around), None)) is not None:
        yield lambda: owner._init_weights(module)  # type: ignore[operator]
    if callable(reset := getattr(module, "reset_parameters", None)):
        yield reset


def _try(initialize: Callable[[], object], module: nn.Module, wanted: dict[str, Place]) -> dict[str, torch.Tensor]:
    """Run an initializer, and see which of the wanted tensors it really wrote."""
    with torch.no_grad(), _undone(module):
        for place in wanted.values():
            if not isinstance(tensor := getattr(*place), nn.Parameter):
                put_tensor(*place, torch.empty_like(tensor))
            mark(getattr(*place))
        initialize()
        tensors = {key: getattr(*place) for key, place in wanted.items()}
        return {key: tensor.detach().clone() for key, tensor in tensors.items() if _is_set(tensor)}


def _is_set(tensor: torch.Tensor) -> bool:
    data = Local.of(tensor).data
    return not (data.is_meta or is_marked(tensor) or data.isnan().any())


@contextlib.contextmanager
def _undone(module: nn.Module) -> Iterator[None]:
    """Afterwards the module and those in it have the same tensors as before, with the same memory and values."""
    places = [(inner, name, tensor) for inner in module.modules() for name, tensor in own_tensors(inner).items()]
    tensors = [tensor for tensor in dict.fromkeys(tensor for _, _, tensor in places) if not tensor.is_meta]
    memories = [Local.of(tensor).data for tensor in tensors]
    # On the host, since a module may be the whole model.
    values = [memory.to("cpu", copy=True) for memory in memories]
    try:
        yield
    finally:
        for inner, name, tensor in places:
            put_tensor(inner, name, tensor)
        for tensor, memory, before in zip(tensors, memories, values, strict=True):
            # Most were not written, and an expanded one could not be.
            if not as_bits(memory).cpu().equal(as_bits(before)):
                memory.copy_(before)
            if not isinstance(tensor, DTensor) and not tensor.is_set_to(memory):
                tensor.data = memory
