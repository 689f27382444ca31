"""Pairs an optimizer's parameters with a saved optimizer's by their names, whatever their order and groups."""

import inspect
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from shardmesh.checkpoint.errors import CheckpointError, listing
from shardmesh.dtensor.parameters.places import without_wrappers

#: The `param_groups` of an optimizer's state dict. Each lists under "params" its parameters' ids: the numbers or
#: names by which "state" knows them.
Groups = Sequence[Mapping[str, Any]]

_MEMBERS = ("params", "param_names")


def are_groups(node: Any) -> bool:
    return isinstance(node, list) and all(
        isinstance(group, Mapping) and isinstance(group.get("params"), list) for group in node
    )


def ids_of(groups: Groups) -> list[Any]:
    return [member for group in groups for member in group["params"]]


def has_names_as_ids(groups: Groups) -> bool:
    return all(isinstance(member, str) for member in ids_of(groups))


def names_of(groups: Groups) -> list[str] | None:
    """The name of each of `ids_of`, if the groups tell."""
    if has_names_as_ids(groups):
        return ids_of(groups)
    if all(len(group.get("param_names") or ()) == len(group["params"]) for group in groups):
        return [name for group in groups for name in group.get("param_names") or ()]
    return None


def names_to_pair(own: Any, saved: Any, objects: Sequence[Any], optimizer: Any) -> dict[Any, str] | None:
    """The name of each of the `own` groups' ids; None if a side has no names, so that positions must do.

    An optimizer that was given no names may find them in a module among the state's `objects`.
    """
    if not (are_groups(own) and are_groups(saved)) or (saved_names := names_of(saved)) is None:
        return None
    names = names_of(own)
    if names is None and isinstance(optimizer, Optimizer):
        names = _names_in_a_module(optimizer, objects, saved_names)
    if names is None and saved_names and has_names_as_ids(saved):
        raise CheckpointError(
            "the optimizer was saved by its parameters' names, and has none here; load into what get_state_dict "
            "gives, or make it from named_parameters()"
        )
    return None if names is None else dict(zip(ids_of(own), names, strict=True))


def _names_in_a_module(optimizer: Optimizer, objects: Sequence[Any], saved: list[str]) -> list[str] | None:
    for module in objects:
        if isinstance(module, nn.Module):
            known = {parameter: name for name, parameter in module.named_parameters()}
            names = [known.get(parameter, "") for parameter in ids_of(optimizer.param_groups)]
            if all(names) and len(set(map(frozenset, _comparable(names, saved)))) == 1:
                return names
    return None


def pair(own: Mapping[Any, str], saved: Groups, strict: bool) -> dict[Any, Any]:
    """The saved id for each id in `own`, which gives the parameters' names. The saved groups must have names."""
    names, saved_names = _comparable(list(own.values()), names_of(saved) or [])
    if names == saved_names:
        return dict(zip(own, ids_of(saved), strict=True))
    if twice := [name for side in (names, saved_names) for name, count in Counter(side).items() if count > 1]:
        raise CheckpointError(
            f"the optimizer lists its parameters otherwise than the saved one, and several are named {twice[0]!r}; "
            "list them as they were when it was saved"
        )
    saved_ids = dict(zip(saved_names, ids_of(saved), strict=True))
    lacking = [name for name in names if name not in saved_ids]
    if lacking and len(lacking) == len(names):
        raise CheckpointError(f"the saved optimizer has none of {listing(names)}, but {listing(saved_names)}")
    if lacking and strict:
        raise CheckpointError(f"the saved optimizer lacks {listing(lacking)}; pass strict=False to start them anew")
    return {member: saved_ids[name] for member, name in zip(own, names, strict=True) if name in saved_ids}


def _comparable(own: list[str], saved: list[str]) -> tuple[list[str], list[str]]:
    """Both lists without the levels that wrappers add: torch.compile's anywhere, and DDP's or any other in front."""
    own, saved = list(map(without_wrappers, own)), list(map(without_wrappers, saved))
    if set(own).isdisjoint(saved):
        if (inner := _within_wrapper(own, saved)) is not None:
            return inner, saved
        if (inner := _within_wrapper(saved, own)) is not None:
            return own, inner
    return own, saved


def _within_wrapper(names: list[str], wanted: list[str]) -> list[str] | None:
    """`names` without the prefix that they all have, if some are then among the `wanted`."""
    while all("." in name for name in names) and len({name.partition(".")[0] for name in names}) == 1:
        names = [name.partition(".")[2] for name in names]
        if not set(names).isdisjoint(wanted):
            return names
    return None


def _keeps_groups(own: Groups, saved: Groups, pairs: Mapping[Any, Any]) -> bool:
    """Whether each group has the position that its parameters' group had, so that lists by group still apply."""
    return len(own) == len(saved) and all(
        {pairs[member] for member in group["params"] if member in pairs} <= set(was["params"])
        for group, was in zip(own, saved, strict=True)
    )


def check_schedulers(
    own: Groups, saved: Groups, pairs: Mapping[Any, Any], objects: Sequence[Any], optimizer: Any
) -> None:
    """A scheduler's state has lists with an item for each group and no names, so groups that differ may not move."""
    if _keeps_groups(own, saved, pairs):
        return
    rates = {repr((group.get("lr"), group.get("initial_lr"))) for group in saved}
    for scheduler in objects:
        if not isinstance(scheduler, LRScheduler):
            continue
        if isinstance(optimizer, Optimizer) and scheduler.optimizer is not optimizer:
            continue
        if len(own) != len(saved) or len(rates) > 1 or not _treats_groups_alike(vars(scheduler), len(own)):
            raise CheckpointError(
                "the optimizer has other groups than were saved, or has them in another order, and the state of its "
                f"{type(scheduler).__name__} goes by their positions; make the groups as they were, or leave the "
                "scheduler out of the state and make it after the load, with last_epoch"
            )


def _treats_groups_alike(attributes: Mapping[str, Any], groups: int) -> bool:
    for value in attributes.values():
        # Functions are not saved, so each group keeps the one that this program gave it.
        if not isinstance(value, list) or all(map(inspect.isfunction, value)):
            continue
        if all(isinstance(item, LRScheduler) for item in value):
            if not all(_treats_groups_alike(vars(item), groups) for item in value):
                return False
        elif len(value) == groups and any(item != value[0] for item in value):
            return False
    return True


def regrouped(own: Groups, saved: Groups, pairs: Mapping[Any, Any], names: Mapping[Any, str]) -> list[dict[str, Any]]:
    """The `own` groups, each with the settings that its parameters were saved with, or if none was with its own."""
    if _keeps_groups(own, saved, pairs):
        # A group may be empty, and is then known by its position alone.
        stand_ins = [group if group["params"] else was for group, was in zip(own, saved, strict=True)]
    else:
        stand_ins = list(own)
    group_of = {member: number for number, group in enumerate(saved) for member in group["params"]}
    groups = []
    for group, stand_in in zip(own, stand_ins, strict=True):
        numbers = dict.fromkeys(group_of[pairs[member]] for member in group["params"] if member in pairs)
        sources = [saved[number] for number in numbers] or [stand_in]
        settings = [{key: value for key, value in source.items() if key not in _MEMBERS} for source in sources]
        if len({repr(sorted(each.items())) for each in settings}) > 1:
            members = [names[member] for member in group["params"]]
            raise CheckpointError(f"{listing(members)} are one group here, but were saved with different settings")
        groups.append(settings[0] | {key: group[key] for key in _MEMBERS if key in group})
    return groups
