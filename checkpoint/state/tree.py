"""The shape of a state dict: what is a branch, what is a leaf, and the key of each leaf."""

import collections
import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol, runtime_checkable

import torch

from shardmesh.checkpoint.errors import CheckpointError
from shardmesh.checkpoint.format import values
from shardmesh.checkpoint.format.index import Path, Step, key_of
from shardmesh.checkpoint.state.shards import check_tensor, is_held

Leaves = dict[str, tuple[Path, torch.Tensor | bytes]]


@runtime_checkable
class Stateful(Protocol):
    """An object that `save` and `load` handle through these methods, as modules, optimizers and schedulers are.

    Example:
        >>> class Progress(checkpoint.Stateful):
        ...     def __init__(self, tokens=0):
        ...         self.tokens = tokens
        ...
        ...     def state_dict(self):
        ...         return {"tokens": self.tokens}
        ...
        ...     def load_state_dict(self, state_dict):
        ...         self.tokens = state_dict["tokens"]
        >>> checkpoint.save({"progress": Progress(4096)}, checkpoint_id="run")
        >>> progress = Progress()
        >>> checkpoint.load({"progress": progress}, checkpoint_id="run")
        >>> print(progress.tokens)
        4096
    """

    def state_dict(self) -> dict[str, Any]:
        """What to save. A load calls this too, and fills what it returns."""

    def load_state_dict(self, state_dict: dict[str, Any]) -> Any:
        """Take the state that was loaded."""


class ParameterState(dict[str, Any]):
    """An optimizer's state for one parameter. A load makes it what was saved, laying new tensors out as `parameter`.

    This is how a fresh optimizer is loaded: no step is needed to find out what its state looks like.
    """

    def __init__(self, parameter: torch.Tensor, state: Mapping[str, Any]) -> None:
        super().__init__(state)
        self.parameter = parameter

    def __copy__(self) -> "ParameterState":
        return ParameterState(self.parameter, self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ParameterState":
        return ParameterState(self.parameter, copy.deepcopy(dict(self), memo))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as a dict that `torch.load` accepts, without the parameter."""
        return collections.OrderedDict, (), None, None, iter(self.items())


def is_parameter_groups(node: Any, path: Path) -> bool:
    """An optimizer's settings. A load replaces them whole, since schedulers add keys and a rate may be a tensor."""
    return path[-1:] == ("param_groups",) and isinstance(node, list)


def is_stateful(node: Any) -> bool:
    """As `isinstance(node, Stateful)`, which is too slow to ask of every leaf."""
    return hasattr(node, "state_dict") and hasattr(node, "load_state_dict") and not isinstance(node, type)


def is_record(node: Any) -> bool:
    """A dataclass's instance, which is saved as the dict of its fields unless it has a way of its own."""
    return dataclasses.is_dataclass(node) and not isinstance(node, type | Mapping) and not is_stateful(node)


def holds_tensors(node: Any, depth: int) -> bool:
    if isinstance(node, torch.Tensor | torch.Generator | ParameterState):
        return True
    if isinstance(node, Mapping | list | tuple):
        if depth > values.MAX_DEPTH:
            # Ends the search at once, which in a cycle would be endless; `branches` then raises.
            return True
        items = node.values() if isinstance(node, Mapping) else node
        return any(type(item) not in (int, float, str) and holds_tensors(item, depth + 1) for item in items)
    return is_stateful(node) or is_record(node)


def branches(node: Any, path: Path) -> Iterable[tuple[Step, Any]] | None:
    """The children of a container that is saved key by key; None for what is saved as one value."""
    if len(path) >= values.MAX_DEPTH and (isinstance(node, Mapping | list | tuple) or is_record(node)):
        raise CheckpointError(
            f"{key_of(path[:8])!r}... is nested more than {values.MAX_DEPTH} deep, or contains itself"
        )
    if isinstance(node, Mapping):
        named = type(node) is not collections.Counter and all(type(key) is str for key in node)
        if path and not (node and named) and not holds_tensors(node, len(path)):
            return None
        for key in node:
            if type(key) not in (str, int):
                raise CheckpointError(f"{key_of(path) or 'the state'!r} has the key {key!r}; use strings or integers")
        return list(node.items())
    if isinstance(node, list | tuple) and holds_tensors(node, len(path)):
        kind = "list" if isinstance(node, list) else "tuple"
        return [((kind, position), item) for position, item in enumerate(node)]
    if is_record(node):
        return [(field.name, getattr(node, field.name, None)) for field in dataclasses.fields(node)] or None
    return None


def checked_root(state: Any, kind: type = Mapping) -> Any:
    if not isinstance(state, kind) and not is_stateful(state):
        raise CheckpointError(f"the state must be a dict, such as {{'model': model}}, not a {type(state).__name__}")
    return state


def duplicate_key(key: str) -> CheckpointError:
    return CheckpointError(f"two different places in the state both have the key {key!r}; rename one")


def flatten(state: Any, answer: Callable[[Any, Path], Any] = lambda node, _: node.state_dict()) -> Leaves:
    """Each tensor that this rank holds a part of, and each plain value as the bytes that will be stored.

    `answer` gives the state of the `Stateful` object at a path.
    """
    leaves: Leaves = {}
    _collect(state, (), leaves, answer)
    return leaves


def _collect(node: Any, path: Path, leaves: Leaves, answer: Callable[[Any, Path], Any]) -> None:
    if isinstance(node, torch.Generator):
        node = node.get_state()
    if not isinstance(node, torch.Tensor):
        if is_stateful(node):
            return _collect(answer(node, path), path, leaves, answer)
        if (children := branches(node, path)) is not None:
            for step, child in children:
                _collect(child, (*path, step), leaves, answer)
            return None
    key = key_of(path)
    if key in leaves:
        raise duplicate_key(key)
    if not path:
        raise CheckpointError(f"state_dict() of the state gave a {type(node).__name__}, and not a dict")
    if not isinstance(node, torch.Tensor):
        try:
            leaves[key] = path, values.encode({} if is_record(node) else node)
        except (TypeError, ValueError) as error:
            raise CheckpointError(f"cannot save {key!r}: {error}") from error
    elif is_held(node):
        check_tensor(key, node)
        leaves[key] = path, node
    return None


def assemble(leaves: list[tuple[Path, Any]], key: str) -> Any:
    """The containers that these paths describe, with the leaves in place. `key` is where they start, for messages."""
    if len(leaves) == 1 and not leaves[0][0]:
        return leaves[0][1]
    children: dict[Step, list[tuple[Path, Any]]] = {}
    for path, leaf in leaves:
        if not path:
            raise CheckpointError(f"{key!r} is both a value and a container in the checkpoint: it differed by rank")
        children.setdefault(path[0], []).append((path[1:], leaf))
    built = {step: assemble(below, key_of((key, step)) if key else key_of([step])) for step, below in children.items()}
    kind = next((step[0] for step in built if isinstance(step, tuple)), None)
    if kind is None:
        return built
    if any((kind, position) not in built for position in range(len(built))):
        raise CheckpointError(
            f"{key!r} is a {kind} with gaps in the checkpoint; give it its shape in the state to load"
        )
    items = [built[kind, position] for position in range(len(built))]
    return items if kind == "list" else tuple(items)
