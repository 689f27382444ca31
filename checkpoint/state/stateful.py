"""Calls a state's `Stateful` objects in one order on all ranks, whatever the order of each rank's dicts.

Their methods may communicate. If ranks called them in different orders, unrelated collectives would be paired.
"""

import collections
import dataclasses
import functools
import graphlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from shardmesh.checkpoint.errors import CheckpointError
from shardmesh.checkpoint.format import values
from shardmesh.checkpoint.format.index import Path, key_of
from shardmesh.checkpoint.ranks import CheckpointRanks
from shardmesh.checkpoint.state.names import plain_keys
from shardmesh.checkpoint.state.tree import branches, is_stateful


@dataclasses.dataclass
class StatefulCall:
    """One `Stateful` object at one place in the state, and what its `state_dict()` gave."""

    owner: Any
    path: Path
    #: The positions in the agreed order of the objects around this one, outermost first, and then its own.
    place: tuple[int, ...]
    state: Any = None
    #: For a module whose `state` is under its plain names, its own key for each, if they are others.
    own_keys: dict[str, str] | None = None
    #: In a load, what hands the object its state; None once that is done.
    load: Callable[[], None] | None = None

    def ask(self) -> None:
        self.state = state = self.owner.state_dict()
        if isinstance(self.owner, torch.nn.Module) and isinstance(state, Mapping):
            keys = plain_keys(self.owner, state)
            if any(name != key for name, key in keys.items()):
                self.state, self.own_keys = {name: state[key] for name, key in keys.items()}, keys

    def loading_order(self) -> tuple[float, ...]:
        """Sorts an object after those inside it, which it may rely on having been loaded."""
        return (*self.place, math.inf)


class StatefulCalls:
    """Asks every `Stateful` of a state for its own state, in rounds, since that may hold further ones."""

    def __init__(self, ranks: CheckpointRanks) -> None:
        self._ranks = ranks
        self._waiting: list[StatefulCall] = []
        self._all: list[StatefulCall] = []
        self._unloaded: Iterator[StatefulCall] = iter(())
        self._failures: list[Exception] = []
        # Several at one path, if a `state_dict()` itself returns a Stateful.
        self._asked: dict[Path, collections.deque[StatefulCall]] = collections.defaultdict(collections.deque)

    def ask_all(self, root: Callable[[], Any]) -> None:
        """One stage, in which `root` gives the state or raises, and one more for each level of nested objects."""
        keys = self._ranks.stage(lambda: self._find([(root(), (), ())]))
        for _ in range(values.MAX_DEPTH):
            if not any(keys):
                return
            keys = self._ranks.stage(functools.partial(self._round, keys))
        raise CheckpointError(
            f"{max(keys)[0][:80]!r} is nested more than {values.MAX_DEPTH} deep, or its state_dict() contains itself"
        )

    def take(self, path: Path) -> StatefulCall:
        """The answer of the object at this path, for a walk through the state that meets each object once."""
        return self._asked[path].popleft()

    def owners(self) -> list[Any]:
        return [call.owner for call in self._all]

    def modules(self) -> dict[Path, torch.nn.Module]:
        return {call.path: call.owner for call in self._all if isinstance(call.owner, torch.nn.Module)}

    def owner_at(self, path: Path) -> Any:
        """The object whose `state_dict()` gave what is at this very path; None if none did."""
        return next((call.owner for call in reversed(self._all) if call.path == path), None)

    def load_all(self, walk: Callable[[], object]) -> None:
        """Run a walk through the state that calls `load_through` at each object that it meets."""
        self._unloaded = iter(sorted(self._all, key=StatefulCall.loading_order))
        self._attempt(walk)
        for call in self._all:
            self.load_through(call)
        self._raise_failure()

    def load_through(self, wanted: StatefulCall) -> Any:
        """Load this object, after all that come before it in the agreed order, and return it."""
        while wanted.load is not None:
            call = next(self._unloaded)
            load, call.load = call.load, None
            if load is not None:
                self._attempt(load)
        return wanted.owner

    def _attempt(self, call: Callable[[], object]) -> None:
        """An error waits until all objects have been called, as other ranks may be inside a later one's collective."""
        try:
            call()
        except Exception as error:
            self._failures.append(error)

    def _raise_failure(self) -> None:
        if self._failures:
            raise self._failures[0]

    def _find(self, states: Sequence[tuple[Any, Path, tuple[int, ...]]]) -> list[str]:
        self._waiting = [
            StatefulCall(*found, around) for state, path, around in states for found in _statefuls(state, path)
        ]
        return [key_of(call.path) for call in self._waiting]

    def _round(self, keys: list[list[str]]) -> list[str]:
        positions = {key: position for position, key in enumerate(common_order(keys))}
        for call in self._waiting:
            call.place += (positions[key_of(call.path)],)
            self._asked[call.path].append(call)
        calls = sorted(self._waiting, key=lambda call: call.place[-1])
        self._all += calls
        for call in calls:
            self._attempt(call.ask)
        self._raise_failure()
        return self._find([(call.state, call.path, call.place) for call in calls])


def _statefuls(node: Any, path: Path) -> Iterator[tuple[Any, Path]]:
    if is_stateful(node):
        yield node, path
        return
    for step, child in branches(node, path) or ():
        if not isinstance(child, torch.Tensor):
            yield from _statefuls(child, (*path, step))


def common_order(orders: Sequence[Sequence[str]]) -> list[str]:
    """An order of all ranks' keys that keeps each rank's own. If they contradict, rank 0's comes first."""
    distinct = list(dict.fromkeys(map(tuple, orders)))
    sorter: graphlib.TopologicalSorter[str] = graphlib.TopologicalSorter()
    for order in distinct:
        for position, key in enumerate(order):
            sorter.add(key, *order[position - 1 : position] if position else ())
    try:
        return list(sorter.static_order())
    except graphlib.CycleError:
        return list(dict.fromkeys(itertools.chain(*distinct)))
