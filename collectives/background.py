"""Running a blocking call beside the caller."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import torch

T = TypeVar("T")


def in_thread(call: Callable[[], T], device: torch.device) -> Future[T]:
    """Its CUDA work comes after what the caller has queued so far, and does not wait for what it queues later."""
    future: Future[T] = Future()
    stream = torch.cuda.Stream(device) if device.type == "cuda" else None
    if stream is not None:
        stream.wait_stream(torch.cuda.current_stream(device))

    def run() -> None:
        try:
            if stream is not None:
                torch.cuda.set_stream(stream)
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="shardmesh-connect", daemon=True).start()
    return future
