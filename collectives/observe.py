"""A way to see each collective that runs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from shardmesh.collectives.group import Group


class Record(NamedTuple):
    """One collective. `nbytes` is the size of the whole tensor: an all-gather's output, a reduce-scatter's input."""

    kind: str
    group: "Group"
    nbytes: int


observers: list[Callable[[Record], object]] = []


@contextmanager
def observe(callback: Callable[[Record], object]) -> Iterator[None]:
    """Call `callback` as each collective starts, in any thread and in compiled code too.

    A group of one rank moves nothing, and is not reported.
    """
    observers.append(callback)
    try:
        yield
    finally:
        observers.remove(callback)
