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

from shardmesh.collectives.streams import SideStream
from shardmesh.dtensor import debug_hooks
from shardmesh.parallel import torch_private as private


@functools.cache
def side_stream(purpose: str, device: torch.device) -> SideStream:
    """The one stream for `purpose` on a device."""
    return SideStream.on(device, priority=-1)


def queue(
    stream: SideStream, label: str, module: torch.nn.Module, work: Callable[..., None], *args: Any
) -> torch.cuda.Event | None:
    """Queue a module's communication outside autograd, and return the event of its end."""
    if debug_hooks.tracers or private.profiler._is_profiler_enabled:
        work = debug_hooks.on_behalf_of(module)(work)
        if private.profiler._is_profiler_enabled:
            work = torch.profiler.record_function(label)(work)
    tracks = torch.is_grad_enabled()
    private.set_grad_enabled(False)
    try:
        return stream.queue(work, *args)
    finally:
        private.set_grad_enabled(tracks)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()
