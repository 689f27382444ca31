"""Host memory of an exact size that a GPU can copy into at full speed."""

import mmap
import weakref

import torch

from shardmesh.checkpoint.errors import CheckpointError


class HostMemory:
    """`data` is a tensor of bytes. torch's own pinned allocator would round a size up to a power of two."""

    def __init__(self, nbytes: int, pinned: bool) -> None:
        self.pinned = pinned
        pages = mmap.mmap(-1, max(nbytes, 1), flags=mmap.MAP_PRIVATE)
        # Forked data loader workers have no use for it, and would make the next snapshot copy every page again.
        for advice in ("MADV_DONTFORK", "MADV_HUGEPAGE"):
            if hasattr(mmap, advice):
                try:
                    pages.madvise(getattr(mmap, advice))
                except OSError:
                    continue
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
