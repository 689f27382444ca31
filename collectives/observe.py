"""A way to see each collective that runs."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from torch.profiler import record_function

if TYPE_CHECKING:
    from shardmesh.collectives.group import Group


class Record(NamedTuple):
    """What `observe` tells of one collective: its `kind`, its `group` and its `nbytes`.

    `nbytes` is the size of the whole tensor: an all-gather's output, a reduce-scatter's input.

    Example:
        >>> records: list[collectives.Record] = []
        >>> with collectives.observe(records.append):
        ...     mesh.group().all_gather(torch.empty(6), torch.ones(3))
        >>> kind, group, nbytes = records[0]
        >>> print(kind, group.ranks, nbytes)
        all_gather (0, 1) 24
    """

    kind: str
    group: "Group"
    nbytes: int


class ProfilerRanges:
    """How collectives appear in `torch.profiler`. A package that knows of modules sets `module`."""

    module: Callable[[], str] = str

    @classmethod
    def around(cls, kind: str, group: "Group", nbytes: int) -> AbstractContextManager[Any]:
        name, module = f"shardmesh::{kind} group={group.name} bytes={nbytes}", cls.module()
        return record_function(f"{name} module={module}" if module else name)


observers: list[Callable[[Record], object]] = []


@contextmanager
def observe(callback: Callable[[Record], object]) -> Iterator[None]:
    """Call `callback` as each collective starts, in any thread and in compiled code too.

    A group of one rank moves nothing, and is not reported.

    Example:
        >>> x = ones(4, device_mesh=mesh, placements=[Shard(0)])
        >>> with collectives.observe(lambda record: print(record.kind)):
        ...     doubled = 2 * x  # Sends nothing.
        ...     doubled.full_tensor()
        ...     doubled.sum().item()
        all_gather
        all_reduce
    """
    observers.append(callback)
    try:
        yield
    finally:
        observers.remove(callback)
