"""State dicts of models and optimizers, by names that do not depend on how the model is wrapped or sharded."""

import collections
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardmesh.checkpoint.errors import CheckpointError, listing
from shardmesh.checkpoint.ranks import CheckpointRanks
from shardmesh.checkpoint.state import optimizers as optimizer_states
from shardmesh.checkpoint.state.buffers import restore_buffers
from shardmesh.checkpoint.state.names import plain_keys, plain_name
from shardmesh.checkpoint.state.relayout import Broadcast, exported, fitted, fitted_state
from shardmesh.checkpoint.torch_private import IncompatibleKeys
from shardmesh.dtensor import DTensor
from shardmesh.dtensor.parameters.places import find_ties, retie

Optimizers = Optimizer | Iterable[Optimizer]


@dataclass
class StateDictOptions:
    """How `get_state_dict`, `set_state_dict` and their forms work.

    Attributes:
        full_state_dict: Get whole tensors and not DTensors. Setting accepts whole tensors with or without it.
        cpu_offload: Get tensors on the CPU. With `full_state_dict`, only rank 0 gets them; the others get `{}`.
        ignore_frozen_params: Leave out the parameters that need no gradient.
        keep_submodule_prefixes: With `submodules`, keep their own names at the start of each key.
        strict: Setting raises if keys are missing or unexpected.
        broadcast_from_rank0: Only rank 0 has the full state dict to set, and sends it tensor by tensor.
        flatten_optimizer_state_dict: Get keys such as `state.NAME.exp_avg` and `param_groups.NAME.lr`.
        dsd_fqn_modifiers: A method by which a module says that its state dict skips a level: it returns a dict
            from the name in the state dict to the attribute that holds it.

    Example:
        >>> model = fully_shard(nn.Linear(4, 6), mesh=mesh)
        >>> on_rank_0 = checkpoint.StateDictOptions(full_state_dict=True, cpu_offload=True)
        >>> for name, x in checkpoint.get_model_state_dict(model, options=on_rank_0).items():
        ...     print(name, type(x).__name__, x.shape)
        weight Tensor torch.Size([6, 4])
        bias Tensor torch.Size([6])
    """

    full_state_dict: bool = False
    cpu_offload: bool = False
    ignore_frozen_params: bool = False
    keep_submodule_prefixes: bool = True
    strict: bool = True
    broadcast_from_rank0: bool = False
    flatten_optimizer_state_dict: bool = False
    dsd_fqn_modifiers: str = "_fqn_modifiers"


def _parameter_names(model: nn.Module, options: StateDictOptions) -> dict[torch.Tensor, str]:
    # FSDP puts its sharded parameters back in their modules when it is asked for a state dict.
    model.state_dict(keep_vars=True)
    return {p: plain_name(model, name, options.dsd_fqn_modifiers) for name, p in model.named_parameters()}


def _own_keys(model: nn.Module, state: Mapping[str, Any], options: StateDictOptions) -> dict[str, str]:
    """For each plain name, the key in `state`, which is the model's own state dict."""
    modifiers = options.dsd_fqn_modifiers
    keys = plain_keys(model, state, modifiers)
    if options.ignore_frozen_params:
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if not parameter.requires_grad:
                keys.pop(plain_name(model, name, modifiers), None)
    return keys


def _prefixes(model: nn.Module, submodules: Iterable[nn.Module], options: StateDictOptions) -> Iterator[str]:
    names = {module: name for name, module in model.named_modules()}
    for module in submodules:
        if module not in names:
            raise CheckpointError(f"this {type(module).__name__} is not a submodule of the model")
        name = plain_name(model, names[module], options.dsd_fqn_modifiers)
        yield f"{name}." if name else ""


def _exported(state: Any, options: StateDictOptions) -> Any:
    keep = not (options.full_state_dict and options.cpu_offload) or CheckpointRanks.of().rank == 0
    state = exported(state, options.full_state_dict, options.cpu_offload, keep)
    return state if keep else {}


def get_model_state_dict(
    model: nn.Module, *, submodules: set[nn.Module] | None = None, options: StateDictOptions | None = None
) -> dict[str, Any]:
    """The model's state dict, under the names of the unwrapped model. It shares the model's memory by default.

    Example:
        >>> model = torch.compile(fully_shard(nn.Linear(4, 6), mesh=mesh), backend="eager")
        >>> print(list(model.state_dict()))
        ['_orig_mod.weight', '_orig_mod.bias']
        >>> print(list(checkpoint.get_model_state_dict(model)))
        ['weight', 'bias']
    """
    options = options or StateDictOptions()
    own = model.state_dict()
    state = {name: own[key] for name, key in _own_keys(model, own, options).items()}
    if submodules is not None:
        prefixes = sorted(_prefixes(model, submodules, options))
        chosen = [(name, prefix) for name in state for prefix in prefixes if name.startswith(prefix)]
        names = {name: name if options.keep_submodule_prefixes else name[len(prefix) :] for name, prefix in chosen}
        if len(set(names.values())) != len(names):
            raise CheckpointError("without their prefixes, the keys of these submodules clash; ask for one at a time")
        state = {short: state[name] for name, short in names.items()}
    return _exported(state, options)


def get_optimizer_state_dict(
    model: nn.Module,
    optimizers: Optimizers,
    *,
    submodules: set[nn.Module] | None = None,
    options: StateDictOptions | None = None,
) -> dict[str, Any]:
    """The optimizers' state, by the names of the model's parameters. The optimizers are left exactly as they were.

    A parameter that has not been stepped has an empty dict under `"state"`, which `load` knows how to fill.
    `submodules` selects only from a model's state, as in PyTorch.

    Example:
        >>> model = fully_shard(nn.Linear(4, 6), mesh=mesh)
        >>> optimizer = torch.optim.AdamW(model.parameters())
        >>> model(torch.ones(2, 4)).sum().backward()
        >>> optimizer.step()
        >>> state = checkpoint.get_optimizer_state_dict(model, optimizer)["state"]
        >>> print(list(state), state["weight"]["exp_avg"].placements)
        ['weight', 'bias'] (Shard(dim=0),)
    """
    options = options or StateDictOptions()
    state = optimizer_states.named_state(_listed(optimizers), _parameter_names(model, options))
    if options.flatten_optimizer_state_dict:
        state = optimizer_states.to_flat(state)
    return _exported(state, options)


def get_state_dict(
    model: nn.Module,
    optimizers: Optimizers,
    *,
    submodules: set[nn.Module] | None = None,
    options: StateDictOptions | None = None,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The model's and the optimizers' state, as `get_model_state_dict` and `get_optimizer_state_dict` give them.

    Example:
        >>> model = fully_shard(nn.Linear(4, 6), mesh=mesh)
        >>> optimizer = torch.optim.AdamW(model.parameters())
        >>> model_state, optim_state = checkpoint.get_state_dict(model, optimizer)
        >>> print(list(model_state), list(optim_state))
        ['weight', 'bias'] ['state', 'param_groups']
        >>> checkpoint.save({"model": model_state, "optim": optim_state}, checkpoint_id="run")
    """
    return (
        get_model_state_dict(model, submodules=submodules, options=options),
        get_optimizer_state_dict(model, optimizers, submodules=submodules, options=options),
    )


def set_model_state_dict(
    model: nn.Module, model_state_dict: Mapping[Any, Any], *, options: StateDictOptions | None = None
) -> IncompatibleKeys:
    """Load a state dict of DTensors in any layout, or of whole tensors, into a model however it is sharded.

    Keys and shapes are checked before anything changes. Returns the missing and the unexpected keys.

    Example:
        >>> model = fully_shard(nn.Linear(4, 4), mesh=mesh)
        >>> checkpoint.set_model_state_dict(model, {"weight": torch.eye(4), "bias": torch.arange(4.0)})
        >>> print(model.bias.to_local().tolist())
        [0.0, 1.0]
    """
    options = options or StateDictOptions()
    return _set_model(model, _source(dict(_with_prefixes(model, model_state_dict, options)), options), options)


def _set_model(model: nn.Module, source: Broadcast, options: StateDictOptions) -> IncompatibleKeys:
    own = model.state_dict()
    keys = _own_keys(model, own, options)
    known = plain_keys(model, own, options.dsd_fqn_modifiers)
    given = {plain_name(model, key, options.dsd_fqn_modifiers): value for key, value in source.state.items()}
    found = IncompatibleKeys(
        [name for name in keys if name not in given], [name for name in given if name not in known]
    )
    source.check(lambda: _check_model_state(given, {name: own[key] for name, key in known.items()}, found, options))
    state: Any = collections.OrderedDict()
    if hasattr(own, "_metadata"):
        state._metadata = own._metadata
    mesh_device = next((value.device_mesh.device for value in own.values() if isinstance(value, DTensor)), None)
    # In the model's order, since this may communicate, and the ranks' dicts may be in different orders.
    for name in known:
        if name in given:
            like = own[known[name]]
            value = fitted(source.fetch(given[name]), like)
            # A whole tensor that takes the place of one on meta belongs beside the model's shards.
            beside = mesh_device and isinstance(like, torch.Tensor) and like.is_meta and not isinstance(like, DTensor)
            state[known[name]] = value.to(mesh_device) if beside else value
    on_meta = any(isinstance(own[key], torch.Tensor) and own[key].is_meta for key in state)
    ties = find_ties(model) if on_meta else []
    model.load_state_dict(state, strict=False, assign=on_meta)
    retie(ties)
    source.check(lambda: restore_buffers(model))
    return found


def _with_prefixes(model: nn.Module, state: Mapping[Any, Any], options: StateDictOptions) -> Iterator[tuple[str, Any]]:
    """A key may be a submodule, whose value is that submodule's state dict."""
    for key, value in state.items():
        if isinstance(key, nn.Module):
            (prefix,) = _prefixes(model, [key], options)
            yield from ((prefix + name, item) for name, item in value.items())
        else:
            yield key, value


def _check_model_state(
    given: dict[str, Any], own: dict[str, Any], found: IncompatibleKeys, options: StateDictOptions
) -> None:
    problems = []
    if options.strict:
        problems += [f"it lacks {listing(found.missing_keys)}"] * bool(found.missing_keys)
        problems += [f"the model has no {listing(found.unexpected_keys)}"] * bool(found.unexpected_keys)
    for name, value in given.items():
        like = own.get(name)
        has_shape = isinstance(like, torch.Tensor) and not torch.nn.parameter.is_lazy(like)
        if has_shape and "_extra_state" not in name and getattr(value, "shape", None) != like.shape:  # type: ignore[union-attr]
            shape = tuple(value.shape) if hasattr(value, "shape") else type(value).__name__
            problems.append(f"{name!r} is {shape} in it, and {tuple(own[name].shape)} in the model")
    if problems:
        raise CheckpointError(f"the state dict does not fit the model: {'; '.join(problems[:6])}")


def set_optimizer_state_dict(
    model: nn.Module,
    optimizers: Optimizers,
    optim_state_dict: Mapping[str, Any],
    *,
    options: StateDictOptions | None = None,
) -> None:
    """Load what `get_optimizer_state_dict` gave, sharded or whole, flattened or not, into fresh or used optimizers.

    Example:
        >>> model = fully_shard(nn.Linear(4, 6), mesh=mesh)
        >>> used, fresh = torch.optim.AdamW(model.parameters(), lr=0.5), torch.optim.AdamW(model.parameters())
        >>> model(torch.ones(2, 4)).sum().backward()
        >>> used.step()
        >>> checkpoint.set_optimizer_state_dict(model, fresh, checkpoint.get_optimizer_state_dict(model, used))
        >>> print(fresh.param_groups[0]["lr"], fresh.state[model.weight]["step"])
        0.5 tensor(1.)
    """
    options = options or StateDictOptions()
    _set_optimizers(model, _listed(optimizers), _source(optim_state_dict, options), options)


def _arranged(
    names: dict[torch.Tensor, str], listed: list[Optimizer], source: Broadcast, options: StateDictOptions
) -> list[dict[str, Any]]:
    """Each optimizer's part of the state. Raises if one does not fit, and changes nothing."""
    states: list[dict[str, Any]] = []

    def arrange() -> None:
        named = source.state
        if listed and not named and options.strict:
            raise CheckpointError(
                "optim_state_dict is empty; to set the model alone, call set_model_state_dict, and if only rank 0 has "
                "the state, pass options=StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)"
            )
        if not optimizer_states.is_ordinary(named):
            named = optimizer_states.from_flat(named, list(names.values()))
        states.extend(optimizer_states.by_position(each, named, names, options.strict) for each in listed)

    source.check(arrange)
    return states


def _set_optimizers(model: nn.Module, listed: list[Optimizer], source: Broadcast, options: StateDictOptions) -> None:
    names = _parameter_names(model, options)
    states = _arranged(names, listed, source, options)
    parameters = {name: parameter for parameter, name in names.items()}
    for optimizer, state in zip(listed, states, strict=True):
        state = {"param_groups": source.fetch(state["param_groups"]), "state": state["state"]}
        state["state"] = {name: fitted_state(source.fetch(s), parameters[name]) for name, s in state["state"].items()}
        optimizer_states.load_indexed_state(optimizer, state)


def set_state_dict(
    model: nn.Module,
    optimizers: Optimizers,
    *,
    model_state_dict: Mapping[Any, Any],
    optim_state_dict: Mapping[str, Any],
    options: StateDictOptions | None = None,
) -> IncompatibleKeys:
    """Load a model's and its optimizers' state, as `get_state_dict` gave them. Both are checked before either changes.

    With an empty `model_state_dict` only the optimizers are set, and with no optimizers only the model.

    Example:
        >>> whole = nn.Linear(4, 6)
        >>> weights, settings = checkpoint.get_state_dict(whole, torch.optim.AdamW(whole.parameters(), lr=0.5))
        >>> model = fully_shard(nn.Linear(4, 6), mesh=mesh)
        >>> optimizer = torch.optim.AdamW(model.parameters())
        >>> checkpoint.set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=settings)
        >>> print(torch.equal(model.weight.full_tensor(), whole.weight), optimizer.param_groups[0]["lr"])
        True 0.5
    """
    options, listed = options or StateDictOptions(), _listed(optimizers)
    weights = _source(dict(_with_prefixes(model, model_state_dict, options)), options)
    if not listed:
        return _set_model(model, weights, options)
    moments = _source(optim_state_dict, options)
    _arranged(_parameter_names(model, options), listed, moments, options)
    # If both are empty, this rank was left out of a gather, which must not pass for a wish to keep the weights.
    found = IncompatibleKeys([], []) if moments.state and not weights.state else _set_model(model, weights, options)
    _set_optimizers(model, listed, moments, options)
    return found


def _listed(optimizers: Optimizers) -> list[Optimizer]:
    return [optimizers] if isinstance(optimizers, Optimizer) else list(optimizers)


def _source(state: Mapping[str, Any], options: StateDictOptions) -> Broadcast:
    if options.broadcast_from_rank0 and not options.full_state_dict:
        raise ValueError("broadcast_from_rank0=True sends whole tensors, so it needs full_state_dict=True as well")
    return Broadcast(state, CheckpointRanks.of(no_dist=not options.broadcast_from_rank0))
