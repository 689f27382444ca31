"""The side streams on which FSDP communicates.

The rule for memory, which makes `record_stream` needless: whatever both the compute stream and a side stream use is
allocated on the compute stream before the side stream's work is queued, and freed only after the compute stream has
waited for that work. Scratch space that only a side stream uses is allocated and freed on it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from shardmesh.dtensor import tracing
from shardmesh.parallel import torch_private as private


class SideStream:
    """A side stream. On the CPU there is none, and work is done at once."""

    def __init__(self, device: torch.device) -> None:
        has_streams = device.type == "cuda" and torch.cuda.is_available()
        self.stream = torch.cuda.Stream(device, priority=-1) if has_streams else None
        self._fork = torch.cuda.Event() if has_streams else None

    def run(
        self, label: str, module: torch.nn.Module, work: Callable[..., None], *args: Any
    ) -> torch.cuda.Event | None:
        """Queue `work` behind all that the current stream has been given, and return the event of its end."""
        if tracing.tracers or private.profiler._is_profiler_enabled:
            work = tracing.on_behalf_of(module)(work)
            if private.profiler._is_profiler_enabled:
                work = torch.profiler.record_function(label)(work)
        tracks = torch.is_grad_enabled()
        private.set_grad_enabled(False)
        try:
            return self._queue(work, args)
        finally:
            private.set_grad_enabled(tracks)

    def _queue(self, work: Callable[..., None], args: tuple[Any, ...]) -> torch.cuda.Event | None:
        if self.stream is None or self._fork is None:
            work(*args)
            return None
        compute = torch.cuda.current_stream(self.stream.device_index)
        self._fork.record(compute)
        self._fork.wait(self.stream)
        torch.cuda.set_stream(self.stream)
        try:
            work(*args)
        finally:
            torch.cuda.set_stream(compute)
        return self.stream.record_event()

    def finish(self) -> None:
        """Make the host wait for all the work so far."""
        if self.stream is not None:
            self.stream.synchronize()


@functools.cache
def side_stream(purpose: str, device: torch.device) -> SideStream:
    """The one side stream for `purpose` on a device."""
    return SideStream(device)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()
