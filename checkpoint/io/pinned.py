"""Host memory of an exact size that a GPU can copy into at full speed."""

import contextlib
import mmap
import sys
import weakref

import torch

from shardmesh.checkpoint.errors import CheckpointError

# Linux's MADV_WIPEONFORK, which Python does not name: a data loader's forked workers get zeros and do not share the
# pages, so the next snapshot need not copy each one before writing to it.
_ADVICE = (18, mmap.MADV_HUGEPAGE) if sys.platform == "linux" else ()


class HostMemory:
    """`data` is a tensor of bytes. torch's own pinned allocator would round a size up to a power of two."""

    def __init__(self, nbytes: int, pinned: bool) -> None:
        self.pinned = pinned
        pages = mmap.mmap(-1, max(nbytes, 1), flags=mmap.MAP_PRIVATE)
        for advice in _ADVICE:
            with contextlib.suppress(OSError):
                pages.madvise(advice)
        self.data = torch.frombuffer(pages, dtype=torch.uint8)
        if pinned:
            runtime = torch.cuda.cudart()
            # Flag 1 makes it pinned for every device.
            status = runtime.cudaHostRegister(self.data.data_ptr(), len(self.data), 1)
            if int(status):
                raise CheckpointError(f"cannot pin {nbytes} bytes of host memory: {runtime.cudaGetErrorString(status)}")
            weakref.finalize(self, _unpin, self.data).atexit = False


def _unpin(data: torch.Tensor) -> None:
    torch.cuda.cudart().cudaHostUnregister(data.data_ptr())
