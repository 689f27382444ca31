"""The thread that writes asynchronous saves, one at a time, and the reused memory that it writes from."""

import atexit
import concurrent.futures
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch

from shardmesh.checkpoint.errors import CheckpointError
from shardmesh.checkpoint.format.dtypes import as_bits
from shardmesh.checkpoint.io.pinned import HostMemory
from shardmesh.checkpoint.io.storage import Folder
from shardmesh.checkpoint.saving.stages import Items
from shardmesh.checkpoint.state.shards import Local

_ALIGNMENT = 64


class Snapshots:
    """Copies of tensors on the host. Each snapshot overwrites the one before, in the same memory if it fits."""

    def __init__(self) -> None:
        self._memory = HostMemory(0, pinned=False)
        self._shapes: list[tuple[torch.dtype, torch.Size]] = []
        self._views: list[torch.Tensor] = []

    def take(self, items: Items) -> Items:
        """The same items on the host. Tied tensors stay tied. All copies are over when this returns."""
        sources: dict[Any, tuple[int, torch.Tensor]] = {}
        numbers = {
            key: sources.setdefault(item.identity(), (len(sources), item.data))[0]
            for key, (_, item) in items.items()
            if isinstance(item, Local)
        }
        tensors = [tensor for _, tensor in sources.values()]
        devices = {tensor.device for tensor in tensors if tensor.is_cuda}
        with torch.inference_mode():
            views = self._lay_out(tensors, pinned=bool(devices))
            for view, tensor in zip(views, tensors, strict=True):
                if tensor.is_contiguous():
                    view.copy_(tensor, non_blocking=tensor.is_cuda)
                else:
                    as_bits(view).copy_(as_bits(tensor), non_blocking=tensor.is_cuda)
        copies: Items = {
            key: (path, Local(views[numbers[key]], item.layout) if isinstance(item, Local) else item)
            for key, (path, item) in items.items()
        }
        for device in devices:
            torch.cuda.current_stream(device).synchronize()
        return copies

    def _lay_out(self, tensors: list[torch.Tensor], pinned: bool) -> list[torch.Tensor]:
        shapes = [(tensor.dtype, tensor.shape) for tensor in tensors]
        if shapes == self._shapes and pinned <= self._memory.pinned:
            return self._views
        # An empty tensor takes room too, so that it is not taken for its neighbour's twin.
        sizes = [(tensor.nbytes // _ALIGNMENT + 1) * _ALIGNMENT for tensor in tensors]
        self._shapes, self._views = [], []
        if sum(sizes) > len(self._memory.data) or pinned > self._memory.pinned:
            self._memory = HostMemory(0, pinned=False)
            self._memory = HostMemory(sum(sizes), pinned)
        parts = self._memory.data[: sum(sizes)].split(sizes)
        self._views = [
            part[: like.nbytes].view(like.dtype).view(like.shape) for part, like in zip(parts, tensors, strict=True)
        ]
        self._shapes = shapes
        return self._views


class PendingSave(concurrent.futures.Future[None]):
    """A save under way. It remembers whether anyone asked how it ended, so that no failure goes unseen."""

    def __init__(self, folder: Folder) -> None:
        super().__init__()
        self.folder, self.seen, self.pid = folder, False, os.getpid()
        self.set_running_or_notify_cancel()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.seen = True
        return error

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def wait(self) -> CheckpointError | None:
        """Wait for the end. Returns the failure if it has not reached the caller yet."""
        error = super().exception()
        if error is None or self.seen:
            return None
        return CheckpointError(f"the earlier async_save to {self.folder} failed: {error}")


snapshots = Snapshots()
_latest: PendingSave | None = None


def start(write: Callable[[], None], folder: Folder) -> PendingSave:
    global _latest

    def run() -> None:
        try:
            write()
        except BaseException as error:
            pending.set_exception(error)
        else:
            pending.set_result(None)

    pending = PendingSave(folder)
    threading.Thread(target=run, name="shardmesh-checkpoint-writer", daemon=False).start()
    _latest = pending
    return pending


def finish() -> None:
    """Wait for the save under way, if any, and raise its failure unless the caller has seen it."""
    if _latest is not None and _latest.pid == os.getpid() and (error := _latest.wait()):
        raise error from _latest.exception()


def _wait_at_exit() -> None:
    if _latest is not None and _latest.pid == os.getpid():
        _latest.wait()


def _report_at_exit() -> None:
    try:
        finish()
    except CheckpointError as error:
        sys.stdout.flush()
        print(f"shardmesh: {error}", file=sys.stderr, flush=True)
        # Nothing else that an exit handler does changes the exit code, and the job must not look like a success.
        os._exit(1)


# Object stores need thread pools, which Python shuts down before it joins threads. Hooks run last in, first out.
_ = concurrent.futures.ThreadPoolExecutor
threading._register_atexit(_wait_at_exit)  # type: ignore[attr-defined]
atexit.register(_report_at_exit)
