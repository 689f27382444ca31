"""What every back end offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardmesh.collectives.journal import Entry, Journal

# How many elements of a buffer belong to each rank; None when all have the same.
Counts = Sequence[int] | None


class CommunicationError(RuntimeError):
    """A collective failed because of the network or another rank, not because of its arguments.

    When a stage of a pipeline raises an error, the other ranks raise this one.

    Example:
        >>> stages = init_device_mesh("cpu", (2,), mesh_dim_names=("pp",))
        >>> x, no_such_class = torch.ones(1, 4), torch.tensor([9])
        >>> model = parallelize(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), stages, args=(x,))
        >>> def loss_fn(model, x):
        ...     return nn.functional.cross_entropy(model(x), no_such_class)
        >>> try:
        ...     forward_backward(model, x, loss_fn=loss_fn)
        ... except collectives.CommunicationError as error:
        ...     print(error)
        ... except IndexError:
        ...     pass  # The last stage, on rank 1, gets the cause itself.
        In stage 1 of the pipeline, rank 1 raised IndexError: Target 9 is out of bounds.
    """


class Work:
    """A collective under way. Until `wait` returns, leave its inputs unchanged and its outputs unread.

    Example:
        >>> x = torch.tensor([1.0 + rank])
        >>> work: collectives.Work = mesh.group().all_reduce(x, async_op=True)
        >>> other = torch.ones(8, 8) @ torch.ones(8, 8)  # Meanwhile, anything that leaves `x` alone.
        >>> work.wait()
        >>> print(work.is_completed(), x)
        True tensor([3.])
    """

    __slots__ = ("_call", "_finish", "_test")

    def __init__(self, finish: Callable[[], object] | None = None, test: Callable[[], bool] | None = None) -> None:
        self._finish, self._test = finish, test
        self._call: tuple[Journal, Entry] | None = None  # For a send or a receive.

    @classmethod
    def all_of(cls, works: Sequence["Work"]) -> "Work":
        """One `Work` that waits for each of these."""

        def finish() -> None:
            for work in works:
                work.wait()

        return cls(finish, lambda: all(work.is_completed() for work in works))

    def is_completed(self) -> bool:
        """Whether it is done, on the device too, without blocking. If so, there is no need to `wait`."""
        if self._test is not None and not self._test():
            return False
        self.wait()
        return True

    def wait(self) -> None:
        """Block until the collective is done; for CUDA tensors, make the current stream wait instead."""
        finish, self._finish = self._finish, None
        if finish is not None:
            finish()


DONE = Work()


def flat(tensor: Tensor) -> Tensor:
    """A contiguous tensor's elements in a row, out of autograd's sight, as they are when NCCL writes them."""
    return tensor.data.as_strided((tensor.numel(),), (1,))


def as_bytes(tensor: Tensor) -> Tensor:
    return flat(tensor).view(torch.uint8)


class Backend(ABC):
    """Each collective starts the work, and returns what is left to wait for."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size

    @abstractmethod
    def run(self, entry: Entry, method: str, args: tuple[Any, ...], async_op: bool) -> Work:
        """Call the named collective, and unless `async_op`, wait for it."""

    def pass_on(self, entries: Sequence[Entry], tensors: Sequence[Tensor], async_op: bool) -> Work:
        """In a group of two: the first rank sends these tensors, and the second receives them."""
        pairs = zip(entries, tensors, strict=True)
        return Work.all_of([self.run(entry, "broadcast", (tensor, 0), async_op) for entry, tensor in pairs])

    def replayed(self) -> Work:
        """Stands for the collectives of a CUDA graph, which the device runs without the host."""
        return DONE

    def unfinished(self) -> Entry | None:
        """A call that the host has left behind and the device has not finished. Called by the watchdog."""
        return None

    def error(self) -> str | None:
        """A failure that no call has reported. Called by the watchdog."""
        return None

    def drain(self) -> None:  # noqa: B027
        """Block until the device has finished all calls."""

    def abort(self) -> None:  # noqa: B027
        """Free a device that is stuck in this back end, without releasing Python's lock. The process then exits."""

    def cut(self, tensor: Tensor, counts: Counts) -> Sequence[Tensor]:
        """Each rank's part of a buffer."""
        if counts is None:
            count = tensor.numel() // self.size
            return tensor.data.as_strided((self.size, count), (count, 1)).unbind()
        return flat(tensor).split_with_sizes(counts)

    @abstractmethod
    def all_reduce(self, tensor: Tensor, op: str, source: Tensor) -> Work:
        """Reduce the ranks' `source` into `tensor`, which may be the same."""

    @abstractmethod
    def all_gather(self, out: Tensor, tensor: Tensor, counts: Counts) -> Work: ...

    @abstractmethod
    def reduce_scatter(self, out: Tensor, tensor: Tensor, op: str, counts: Counts) -> Work: ...

    @abstractmethod
    def all_to_all(self, out: Tensor, tensor: Tensor, out_counts: Counts, in_counts: Counts) -> Work: ...

    @abstractmethod
    def broadcast(self, tensor: Tensor, root: int) -> Work: ...

    @abstractmethod
    def scatter(self, out: Tensor, tensor: Tensor | None, root: int, counts: Counts) -> Work: ...

    @abstractmethod
    def gather(self, out: Tensor | None, tensor: Tensor, root: int, counts: Counts) -> Work: ...

    @abstractmethod
    def all_gather_many(self, outs: Sequence[Tensor], tensors: Sequence[Tensor]) -> Work: ...

    @abstractmethod
    def reduce_scatter_many(self, outs: Sequence[Tensor], tensors: Sequence[Tensor], op: str) -> Work: ...
