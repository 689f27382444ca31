"""Gives memory to a model that was built on the meta device, and values to what no file holds."""

from collections.abc import Callable, Collection

import torch
from torch import nn

from shardmesh.checkpoint.errors import CheckpointError, listing
from shardmesh.checkpoint.hub import is_ignorable, is_transformers
from shardmesh.checkpoint.shards import Local
from shardmesh.checkpoint.torch_private import convert_tensors, non_persistent_buffers, writes_to
from shardmesh.dtensor import DTensor

#: A module, and the name of one of its own parameters or buffers.
Place = tuple[nn.Module, str]


def _tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    own = {"recurse": False, "remove_duplicate": False}
    return dict(module.named_parameters(**own)) | dict(module.named_buffers(**own))  # type: ignore[arg-type]


def ties_of(model: nn.Module) -> list[tuple[Place, Place]]:
    """Each place that holds a tensor that an earlier place does, and that earlier place."""
    first: dict[torch.Tensor, Place] = {}
    places = [
        ((module, name), first.setdefault(tensor, (module, name)))
        for module in model.modules()
        for name, tensor in _tensors(module).items()
    ]
    return [(place, earlier) for place, earlier in places if place != earlier]


def retie(ties: list[tuple[Place, Place]]) -> None:
    for place, earlier in ties:
        if getattr(*place) is not getattr(*earlier):
            setattr(*place, getattr(*earlier))


def default_device(model: nn.Module) -> torch.device:
    tensors = [*model.parameters(), *model.buffers()]
    devices = [tensor.device_mesh.device for tensor in tensors if isinstance(tensor, DTensor)]
    devices += [tensor.device for tensor in model.parameters()] + [torch.get_default_device(), torch.device("cpu")]
    return next(device for device in devices if device.type != "meta")


def materialize(model: nn.Module, device: torch.device, absent: Collection[str]) -> None:
    """Allocate what is on meta, keeping ties, and give first values to what will not be loaded.

    That is the `absent` keys that had no values, and the buffers that are never saved. A transformers model's are
    always computed again, as `from_pretrained` does, since after `to_empty` nothing shows that they hold garbage.
    """
    blank: dict[str, Place] = {}
    optional: set[str] = set()
    for prefix, module in model.named_modules():
        unsaved = non_persistent_buffers(module)
        for name, tensor in _tensors(module).items():
            key = f"{prefix}.{name}" if prefix else name
            computed = key in absent and is_ignorable(model, key, "missing")
            if computed or (tensor.is_meta and (name in unsaved or key in absent)):
                blank[key] = module, name
            elif name in unsaved and is_transformers(model):
                blank[key] = module, name
                optional.add(key)
    if any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers())):
        ties = ties_of(model)
        convert_tensors(model, lambda tensor: torch.empty_like(tensor, device=device) if tensor.is_meta else tensor)
        retie(ties)
    if blank:
        state = model.state_dict()
        kept = [(state[key], state[key].clone()) for key in absent if key not in blank and torch.is_tensor(state[key])]
        # Computing buffers must not move the generators; drawing a new head's weights must.
        draws = any(key in absent and not is_ignorable(model, key, "missing") for key in blank)
        with torch.no_grad(), torch.random.fork_rng([device] if device.type == "cuda" else [], enabled=not draws):
            _initialize(model, blank, optional)
            for tensor, values in kept:
                tensor.copy_(values)


def _initializer(model: nn.Module, name: str) -> Callable[[], object]:
    """What sets a module's first values: the nearest transformers model around it, or its own `reset_parameters`."""
    module, parts = model.get_submodule(name), name.split(".") if name else []
    for length in range(len(parts), -1, -1):
        owner = model.get_submodule(".".join(parts[:length]))
        if is_transformers(owner):
            return lambda: owner._init_weights(module)  # type: ignore[operator]
    return getattr(module, "reset_parameters", lambda: None)


def _initialize(model: nn.Module, blank: dict[str, Place], optional: set[str]) -> None:
    """Run the initializers, and see which tensors they really wrote."""
    before = {key: getattr(*blank[key]) for key in optional}
    for key in optional:
        setattr(*blank[key], torch.empty_like(before[key]))
    marks = {}
    for key, place in blank.items():
        tensor = getattr(*place)
        if tensor.is_floating_point():
            Local.of(tensor).data.fill_(torch.nan)
        marks[key] = tensor, writes_to(tensor)
    # Some models set a module's buffers when they are handed its parent, so go outwards until all are set.
    tried: set[str] = set()
    unset = list(blank)
    for level in range(1, 4):
        # An empty shard shows nothing, and all ranks must go the same way, so only plain tensors get another try.
        keys = [key for key in unset if level == 1 or not isinstance(marks[key][0], DTensor)]
        for name in dict.fromkeys(".".join(key.split(".")[:-level]) for key in keys):
            if name not in tried and (level == 1 or is_transformers(model)):
                tried.add(name)
                _initializer(model, name)()
        unset = [key for key in unset if not _was_set(getattr(*blank[key]), *marks[key])]
    for key in optional:
        new = getattr(*blank[key])
        setattr(*blank[key], before[key] if key in unset else before[key].copy_(new))
    if lacking := [key for key in unset if key not in optional]:
        raise CheckpointError(
            f"{listing(lacking)} had no values on the meta device, are in no file, and are not set by their module's "
            "reset_parameters(); give them real values before load_pretrained, or set them in that method"
        )


def _was_set(tensor: torch.Tensor, marked: torch.Tensor, writes: int) -> bool:
    if tensor.is_floating_point():
        return not tensor.is_meta and not Local.of(tensor).data.isnan().any()
    return not tensor.is_meta and (tensor is not marked or writes_to(tensor) > writes)
