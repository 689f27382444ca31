"""An optimizer's state in and out, without ever taking a step."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from shardmesh.checkpoint.errors import CheckpointError, listing
from shardmesh.checkpoint.state import parameter_groups
from shardmesh.checkpoint.state.tree import ParameterState

# These choose a kernel, and belong to the machine and not to the run.
_IMPLEMENTATION = ("foreach", "fused", "capturable", "differentiable")
# Settings that torch's optimizers fill in for themselves when a state from an older release lacks them.
_ADDED_LATER = ("maximize", "decoupled_weight_decay")
# What torch's optimizers keep for each element of a parameter.
_ELEMENTWISE = {
    *("acc_delta", "ax", "exp_avg", "exp_avg_sq", "exp_inf", "grad_avg", "max_exp_avg_sq", "momentum_buffer"),
    *("prev", "square_avg", "step_size", "sum", "variance"),
}


def is_counter(name: str, shape: tuple[int, ...], parameter: torch.Tensor) -> bool:
    """Whether a tensor of a parameter's state is a plain scalar. Beside a parameter of no dims, only its name tells."""
    return not shape and (parameter.dim() > 0 or name in ("step", "mu_product", "eta", "mu"))


def is_misshapen(name: str, shape: tuple[int, ...], parameter: torch.Tensor) -> bool:
    """Whether a state that is known to match its parameter does not. Other state may have any shape."""
    return name in _ELEMENTWISE and shape != tuple(parameter.shape)


def _numbered(optimizer: Optimizer, state: Mapping[str, Any]) -> Iterator[tuple[Any, torch.Tensor]]:
    for listed, group in zip(state["param_groups"], optimizer.param_groups, strict=True):
        yield from zip(listed["params"], group["params"], strict=True)


def is_ordinary(state: Any) -> bool:
    """Whether this is what `torch.optim.Optimizer.state_dict` gives, and not a subclass's own format."""
    return isinstance(state, dict) and isinstance(state.get("state"), dict) and "param_groups" in state


def with_slots(optimizer: Optimizer, state: Any) -> Any:
    """The optimizer's `state_dict()`, with a place for the state of every parameter, stepped or not."""
    if not is_ordinary(state):
        return state
    slots = {key: ParameterState(p, state["state"].get(key, {})) for key, p in _numbered(optimizer, state)}
    return {**state, "state": {**state["state"], **slots}}


def check_settings(optimizer: Optimizer, groups: Sequence[Mapping[str, Any]]) -> None:
    name = type(optimizer).__name__
    sizes, own = ([len(group["params"]) for group in each] for each in (groups, optimizer.param_groups))
    if sizes != own:
        raise CheckpointError(f"the saved optimizer has groups of {sizes} parameters, and this {name} has {own}")
    for group in groups:
        if lacking := sorted(set(optimizer.defaults) - {*group, *_IMPLEMENTATION, *_ADDED_LATER}):
            raise CheckpointError(f"the saved optimizer is not a {name}: it has no {listing(lacking)}")


def load_indexed_state(optimizer: Optimizer, state: Any) -> None:
    """`optimizer.load_state_dict`, keeping this optimizer's choice of kernels and the precision of its counters."""
    if not is_ordinary(state):
        optimizer.load_state_dict(state)
        return
    check_settings(optimizer, state["param_groups"])
    before = [dict(group) for group in optimizer.param_groups]
    groups = [
        {**saved, **{name: own[name] for name in _IMPLEMENTATION if name in own}}
        for saved, own in zip(state["param_groups"], before, strict=True)
    ]
    slots = {key: dict(slot) if isinstance(slot, Mapping) else slot for key, slot in state["state"].items()}
    slots = {key: slot for key, slot in slots.items() if not isinstance(slot, dict) or slot}
    optimizer.load_state_dict({**state, "state": slots, "param_groups": groups})
    for group, own in zip(optimizer.param_groups, before, strict=True):
        _keep_tensor_settings(group, own)
    for key, parameter in _numbered(optimizer, state):
        loaded = optimizer.state.get(parameter, {})
        for name, value in slots.get(key, {}).items():
            # torch converts all but `step` to the parameter's dtype, which would round NAdam's and ASGD's scalars.
            tensors = isinstance(value, torch.Tensor) and isinstance(loaded.get(name), torch.Tensor)
            if tensors and name != "step" and is_counter(name, value.shape, parameter):
                loaded[name] = value.to(loaded[name].device)


def _keep_tensor_settings(group: dict[str, Any], before: dict[str, Any]) -> None:
    """A rate that is a tensor stays that tensor, since compiled and captured steps refer to it."""

    def kept(old: Any, new: Any) -> Any:
        if isinstance(old, torch.Tensor) and old.numel() == 1 and isinstance(new, int | float | torch.Tensor):
            with torch.no_grad():
                return old.fill_(float(new))
        if isinstance(old, tuple) and isinstance(new, tuple) and len(old) == len(new):
            return tuple(map(kept, old, new))
        return new

    for name in (group.keys() & before.keys()) - {"params"}:
        group[name] = kept(before[name], group[name])


def named_state(optimizers: Sequence[Optimizer], names: Mapping[torch.Tensor, str]) -> dict[str, Any]:
    """The state of all the optimizers in one dict, by the parameters' names."""
    slots: dict[str, ParameterState] = {}
    groups = []
    for optimizer in optimizers:
        state = with_slots(optimizer, optimizer.state_dict())
        has_usual_keys = is_ordinary(state) and len(state) <= 2
        if not (has_usual_keys and all(isinstance(slot, ParameterState) for slot in state["state"].values())):
            raise CheckpointError(
                f"{type(optimizer).__name__} keeps state that belongs to no one parameter, which names cannot carry; "
                "put the optimizer itself in the state that you save"
            )
        by_key = {key: name_of(parameter, names) for key, parameter in _numbered(optimizer, state)}
        if twice := [name for name in by_key.values() if name in slots]:
            raise CheckpointError(f"{listing(twice)} are in two optimizers; ask for each one's state separately")
        slots |= {name: state["state"][key] for key, name in by_key.items()}
        groups += [{**group, "params": [by_key[key] for key in group["params"]]} for group in state["param_groups"]]
    return {"state": slots, "param_groups": groups}


def name_of(parameter: torch.Tensor, names: Mapping[torch.Tensor, str]) -> str:
    if parameter not in names:
        raise CheckpointError(
            f"the optimizer has a parameter of shape {tuple(parameter.shape)} that the model does not; "
            "make the optimizer after parallelize_module, fully_shard and to_empty"
        )
    return names[parameter]


def by_position(
    optimizer: Optimizer, named: Mapping[str, Any], names: Mapping[torch.Tensor, str], strict: bool
) -> dict[str, Any]:
    """This optimizer's part of a `named_state`, as its `load_state_dict` wants it."""
    saved = named["param_groups"]
    parameters = {name_of(parameter, names): parameter for parameter in parameter_groups.ids_of(optimizer.param_groups)}
    own = [{**group, "params": [names[p] for p in group["params"]]} for group in optimizer.param_groups]
    labels = {name: name for name in parameters}
    if parameter_groups.has_names_as_ids(saved):
        pairs = {name: name for name in parameter_groups.ids_of(saved) if name in parameters}
    elif parameter_groups.names_of(saved) is not None:
        pairs = parameter_groups.pair(labels, saved, strict=False)
    else:
        raise CheckpointError(
            "the optimizer's state has no names; pass what get_optimizer_state_dict gave, or call the optimizer's "
            "own load_state_dict"
        )
    if strict and (lacking := [name for name in parameters if name not in pairs]):
        raise CheckpointError(
            f"the optimizer's state lacks {listing(lacking)}; pass options=StateDictOptions(strict=False) to start "
            "them anew"
        )
    slots = {name: named["state"][pairs[name]] for name in parameters if pairs.get(name) in named["state"]}
    for name, slot in slots.items():
        _check_shapes(name, slot, parameters[name])
    groups = parameter_groups.regrouped(own, saved, pairs, labels)
    check_settings(optimizer, groups)
    return {"state": slots, "param_groups": groups}


def _check_shapes(name: str, state: Mapping[str, Any], parameter: torch.Tensor) -> None:
    for field, value in state.items():
        if isinstance(value, torch.Tensor) and value.dim() and is_misshapen(field, value.shape, parameter):
            raise CheckpointError(
                f"'{name}.{field}' has shape {tuple(value.shape)}, and its parameter has {tuple(parameter.shape)}"
            )


def to_flat(named: Mapping[str, Any]) -> dict[str, Any]:
    """Keys such as `state.NAME.exp_avg` and `param_groups.NAME.lr`, which do not depend on the grouping."""
    flat: dict[str, Any] = {}
    for name, slot in named["state"].items():
        flat |= {f"state.{name}.{key}": value for key, value in slot.items()} if slot else {f"state.{name}": slot}
    for group in named["param_groups"]:
        settings = {key: value for key, value in group.items() if key not in ("params", "param_names")}
        flat |= {f"param_groups.{name}.{key}": value for name in group["params"] for key, value in settings.items()}
    return flat


def flat_settings(state: Mapping[Any, Any]) -> list[str]:
    """The keys that `to_flat` gives to settings. Any other dict has none."""
    return [key for key in state if type(key) is str and key.startswith("param_groups.") and key.count(".") > 1]


def from_flat(flat: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    found: dict[str, dict[str, dict[str, Any]]] = {"state": {}, "param_groups": {}}
    known = set(names)
    for key, value in flat.items():
        kind, _, rest = key.partition(".")
        name, _, field = rest.rpartition(".")
        if kind not in found:
            raise CheckpointError(f"{key!r} is not a key of a flattened optimizer state")
        found[kind].setdefault(rest if rest in known else name, {}).update(value if rest in known else {field: value})
    groups = [{**settings, "params": [name]} for name, settings in found["param_groups"].items()]
    return {"state": found["state"], "param_groups": groups}


def init_optimizer_state(optim: Optimizer) -> None:
    """Make the state that an optimizer would make in its first step, for code that fills it by hand.

    It takes a step with no gradient, rate or decay, and sets the counts of steps back. One with a state is left alone.

    Example:
        >>> model = fully_shard(nn.Linear(4, 6), mesh=mesh)
        >>> optimizer = torch.optim.AdamW(model.parameters())
        >>> checkpoint.init_optimizer_state(optimizer)
        >>> state = optimizer.state[model.bias]
        >>> print(state["step"], state["exp_avg"].to_local())
        tensor(0.) tensor([0., 0., 0.])
    """
    if optim.state:
        return
    gradients = {x: x.grad for group in optim.param_groups for x in group["params"] if x.requires_grad}
    settings = [{key: group[key] for key in group.keys() & {"lr", "weight_decay"}} for group in optim.param_groups]
    try:
        for x in gradients:
            x.grad = torch.zeros_like(x)
        for group, before in zip(optim.param_groups, settings, strict=True):
            group.update({key: value * 0 for key, value in before.items()})
        optim.step()
    finally:
        for x, gradient in gradients.items():
            x.grad = gradient
        for group, before in zip(optim.param_groups, settings, strict=True):
            group.update(before)
    for state in (state for state in optim.state.values() if "step" in state):
        state["step"] *= 0
