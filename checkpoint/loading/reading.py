"""Fills tensors from boxes of stored tensors: by byte ranges, on a few threads, checking every block."""

import collections
import concurrent.futures
import itertools
import math
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
import xxhash

from shardmesh.checkpoint.errors import DamagedCheckpointError, explained
from shardmesh.checkpoint.format.boxes import Box, row_major_strides, shape_of, slabs, slices, span, volume, within
from shardmesh.checkpoint.format.datafile import SLAB_BYTES, Staging, Stored, memory_of
from shardmesh.checkpoint.format.dtypes import as_bits
from shardmesh.checkpoint.io.storage import Folder, ReadInto

_MAX_THREADS = 8
_MAX_RUN_BYTES = 256 << 20


class Read(NamedTuple):
    """Copy `box` of a stored tensor into `target`, a plain tensor of the box's shape."""

    key: str
    stored: Stored
    box: Box
    target: torch.Tensor

    def extent(self) -> range:
        """The bytes of the file that cover the box, in whole blocks."""
        stored, block = self.stored, self.stored.block_bytes
        wanted = span(self.box, row_major_strides(stored.shape))
        start, stop = wanted.start * stored.dtype.itemsize, wanted.stop * stored.dtype.itemsize
        return range(stored.offset + start // block * block, stored.offset + min(stop + -stop % block, stored.nbytes))


class _Batch(NamedTuple):
    """Neighbouring reads of one file, for one thread. An object store serves them with one request."""

    extent: range
    reads: list[Read]


def _cut(read: Read) -> Iterator[Read]:
    """Reads that each fit the staging buffer."""
    key, stored, box, target = read
    strides, limit = row_major_strides(stored.shape), SLAB_BYTES // stored.dtype.itemsize
    wanted = span(box, strides)
    if len(wanted) <= limit:
        yield read
        return
    if len(wanted) == volume(box) and target.is_contiguous():
        # Cuts that ignore the rows fall on the edges of blocks, so no block is read twice.
        stored = stored._replace(shape=(math.prod(stored.shape),))
        box, strides, target = (wanted,), (1,), target.view(-1)
    for slab in slabs(box, strides, limit):
        yield Read(key, stored, slab, target[slices(within(slab, box))])


def _batches(reads: Iterable[Read], gap: int, limit: int) -> Iterator[_Batch]:
    batch = None
    for read in sorted(reads, key=lambda read: (read.stored.file, read.stored.offset)):
        for part in _cut(read) if volume(read.box) else ():
            extent = part.extent()
            if batch and batch.reads[0].stored.file == part.stored.file:
                joint = range(min(batch.extent.start, extent.start), max(batch.extent.stop, extent.stop))
                if len(joint) <= min(limit, len(batch.extent) + len(extent) + gap):
                    batch.reads.append(part)
                    batch = _Batch(joint, batch.reads)
                    continue
            if batch:
                yield batch
            batch = _Batch(extent, [part])
    if batch:
        yield batch


def _read_checked(read_into: ReadInto, stored: Stored, start: int, out: memoryview) -> None:
    """Fill `out` from byte `start` of a stored tensor. Blocks that are wanted whole go straight to their place."""
    if stored.checksums is None:
        read_into(stored.offset + start, out)
        return
    block = stored.block_bytes
    while len(out):
        first, skip = divmod(start, block)
        left = stored.nbytes - first * block
        direct = not skip and len(out) >= min(block, left)
        if direct:
            # A few blocks at a time, so that they are still in the processor's cache when they are checked.
            blocks = out[: min(4 * block, left if len(out) == left else len(out) // block * block)]
        else:
            blocks = memoryview(bytearray(min(block, left)))
        read_into(stored.offset + first * block, blocks)
        found = [xxhash.xxh3_64_digest(blocks[at : at + block]) for at in range(0, len(blocks), block)]
        if not stored.checksums.startswith(b"".join(found), 8 * first):
            bad = next(n for n, digest in enumerate(found, first) if not stored.checksums.startswith(digest, 8 * n))
            raise ValueError(f"the block at byte {stored.offset + bad * block} does not match its checksum")
        count = min(len(blocks) - skip, len(out))
        if not direct:
            out[:count] = blocks[skip : skip + count]
        start, out = start + count, out[count:]


def _fill(read: Read, read_into: ReadInto, gap: int, staging: Staging) -> None:
    _, stored, box, target = read
    strides, width = row_major_strides(stored.shape), stored.dtype.itemsize
    wanted = span(box, strides)
    if len(wanted) == volume(box) and target.is_cpu and target.is_contiguous() and target.dtype == stored.dtype:
        _read_checked(read_into, stored, wanted.start * width, memory_of(target))
        return
    # The box is a number of unbroken runs. Read them one by one if they lie far apart, and else with the gaps.
    dim = max((dim for dim, side in enumerate(box) if len(side) < stored.shape[dim]), default=0)
    runs = volume(box[:dim])
    if runs > 1 and (len(wanted) - volume(box)) * width // (runs - 1) >= max(gap, 2 * stored.block_bytes):
        staged = staging.take(stored.dtype, volume(box), target.device)
        out, length, inner = memory_of(staged), volume(box[dim:]) * width, box[dim].start * strides[dim]
        outer = itertools.product(
            *([i * stride for i in side] for side, stride in zip(box[:dim], strides, strict=False))
        )
        for at, steps in zip(range(0, len(out), length), outer, strict=True):
            _read_checked(read_into, stored, (sum(steps) + inner) * width, out[at : at + length])
        source = staged.view(shape_of(box))
    else:
        staged = staging.take(stored.dtype, len(wanted), target.device)
        _read_checked(read_into, stored, wanted.start * width, memory_of(staged))
        source = staged.as_strided(shape_of(box), strides)
    if source.dtype == target.dtype:
        source, target = as_bits(source), as_bits(target)
    target.copy_(source)


def _run(folder: Folder, batch: _Batch, staging: Staging) -> None:
    read = batch.reads[0]
    where = folder.path(read.stored.file)
    with explained(f"read {read.key!r} from {where}"), torch.inference_mode():
        try:
            with folder.open(read.stored.file, batch.extent.start, batch.extent.stop) as read_into:
                for read in batch.reads:
                    _fill(read, read_into, folder.gap_bytes, staging)
        except FileNotFoundError:
            raise DamagedCheckpointError(f"{where}, which holds {read.key!r}, is missing") from None
        except (ValueError, EOFError) as error:
            raise DamagedCheckpointError(f"{where} is damaged where it holds {read.key!r}: {error}") from error


def thread_count(folder: Folder) -> int:
    """How many requests to have under way: a few more than this rank's share of the cores, to keep a disk busy."""
    cores = (os.cpu_count() or 1) // max(1, int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
    return _MAX_THREADS if folder.remote else min(_MAX_THREADS, max(2, cores))


def perform(folder: Folder, reads: Sequence[Read]) -> None:
    """Do all the reads. No thread touches a target after this returns or raises."""
    # The threads copy on their own current streams, which nothing orders with the caller's.
    devices = {read.target.device for read in reads if read.target.is_cuda}
    for device in devices:
        torch.cuda.synchronize(device)
    # An object store's batch is held in memory. A disk's is not, and the kernel reads ahead better the longer it is.
    share = sum(read.target.nbytes for read in reads) // (2 * thread_count(folder))
    limit = SLAB_BYTES if folder.remote else min(max(SLAB_BYTES, share), _MAX_RUN_BYTES)
    _run_all(folder, _batches(reads, folder.gap_bytes, limit))
    for device in devices:
        torch.cuda.synchronize(device)


def _run_all(folder: Folder, batches: Iterator[_Batch]) -> None:
    first = list(itertools.islice(batches, 2))
    if len(first) < 2:
        for batch in first:
            _run(folder, batch, Staging())
        return
    stagings: dict[int, Staging] = collections.defaultdict(Staging)
    threads = thread_count(folder)
    with concurrent.futures.ThreadPoolExecutor(threads, "shardmesh-checkpoint-reader") as pool:
        running: collections.deque[concurrent.futures.Future[None]] = collections.deque()
        for batch in itertools.chain(first, batches):
            running.append(pool.submit(lambda batch: _run(folder, batch, stagings[threading.get_ident()]), batch))
            if len(running) > 4 * threads:
                running.popleft().result()
        for future in running:
            future.result()
