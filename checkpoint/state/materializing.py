"""Gives memory to a model that was built on the meta device, and values to what no file holds."""

from collections.abc import Collection

import torch
from torch import nn

from shardmesh.checkpoint.errors import CheckpointError, listing
from shardmesh.checkpoint.state.initializing import first_values, generators_kept, put_values
from shardmesh.checkpoint.state.transformers_models import is_ignorable, is_transformers
from shardmesh.checkpoint.torch_private import convert_tensors
from shardmesh.dtensor import DTensor
from shardmesh.dtensor.parameters.places import Place, find_ties, own_tensors, retie
from shardmesh.dtensor.torch_private import non_persistent_buffers


def default_device(model: nn.Module) -> torch.device:
    tensors = [*model.parameters(), *model.buffers()]
    devices = [tensor.device_mesh.device for tensor in tensors if isinstance(tensor, DTensor)]
    devices += [tensor.device for tensor in model.parameters()] + [torch.get_default_device(), torch.device("cpu")]
    return next(device for device in devices if device.type != "meta")


def materialize(model: nn.Module, device: torch.device, absent: Collection[str]) -> None:
    """Allocate what is on meta, keeping ties, and give first values to what will not be loaded.

    That is the `absent` keys that had no values, and the buffers that are never saved. A transformers model's are
    always computed again, as `from_pretrained` does.
    """
    blank: dict[str, Place] = {}
    optional: set[str] = set()
    for prefix, module in model.named_modules():
        unsaved = non_persistent_buffers(module)
        for name, tensor in own_tensors(module).items():
            key = f"{prefix}.{name}" if prefix else name
            computed = key in absent and is_ignorable(model, key, "missing")
            if computed or (tensor.is_meta and (name in unsaved or key in absent)):
                blank[key] = module, name
            elif name in unsaved and is_transformers(model):
                blank[key] = module, name
                optional.add(key)
    if any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers())):
        ties = find_ties(model)
        convert_tensors(model, lambda tensor: torch.empty_like(tensor, device=device) if tensor.is_meta else tensor)
        retie(ties)
    # Computing buffers must not move the generators; drawing a new head's weights must.
    draws = any(key in absent and not is_ignorable(model, key, "missing") for key in blank)
    with generators_kept(blank.values(), enabled=not draws):
        found = first_values(model, blank)
    put_values(found, blank)
    if lacking := [key for key in blank if key not in found and key not in optional]:
        raise CheckpointError(
            f"{listing(lacking)} had no values on the meta device, are in no file, and are not set by their module's "
            "reset_parameters(); give them real values before load_pretrained, or set them in that method"
        )
