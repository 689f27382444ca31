"""Names of a model's parts that do not depend on what it is wrapped in."""

from collections.abc import Iterable

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from shardmesh.checkpoint.errors import CheckpointError
from shardmesh.dtensor.torch_private import WRAPPED_NAMES


def plain_name(model: nn.Module, name: str, modifiers: str = "_fqn_modifiers") -> str:
    """A parameter's or module's name without the levels that torch.compile, DDP and other wrappers add."""
    kept, node = [], model
    parts = name.split(".")
    for part, following in zip(parts, [*parts[1:], None], strict=True):
        wrapped = part in WRAPPED_NAMES or (part == "module" and isinstance(node, DistributedDataParallel))
        skipped = getattr(node, modifiers)().get(following) if hasattr(node, modifiers) else None
        if not wrapped and part != skipped:
            kept.append(part)
        node = getattr(node, part, None)  # type: ignore[assignment]
    return ".".join(kept)


def unwrapped(model: nn.Module) -> nn.Module:
    """The module inside torch.compile, DDP and the like."""
    for name, child in model.named_children():
        if not plain_name(model, name):
            return unwrapped(child)
    return model


def plain_keys(model: nn.Module, keys: Iterable[str], modifiers: str = "_fqn_modifiers") -> dict[str, str]:
    """For each plain name, the key in the model's own state dict."""
    keys = list(keys)
    # Following every key through the modules would be a good part of the time for which async_save stalls.
    if not any(_wraps(module) or hasattr(type(module), modifiers) for module in model.modules()):
        return {key: key for key in keys}
    found = {plain_name(model, key, modifiers): key for key in keys}
    if len(found) != len(keys):
        raise CheckpointError("two keys of the model's state dict are the same once wrappers' names are removed")
    return found


def _wraps(module: nn.Module) -> bool:
    return isinstance(module, DistributedDataParallel) or any(
        name in WRAPPED_NAMES for name, _ in module.named_children()
    )
