"""The wire removed: every output is filled from local data. For a group of one rank, that is the right answer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardmesh.collectives.backends.base import DONE, Backend, Counts, Work, as_bytes
from shardmesh.collectives.journal import Entry
from shardmesh.collectives.torch_private import copy_each

# From this many bytes, the device's time counts for more than the host's.
_LARGE = 2**20


def _wide(tensor: Tensor) -> Tensor:
    return (tensor if tensor.dim() == 1 else tensor.view(-1)).view(torch.complex128)


def _fill(out: Tensor, source: Tensor) -> None:
    """Repeat `source` over `out`."""
    out, source = as_bytes(out), as_bytes(source).clone()
    if not source.numel():
        out.zero_()
        return
    times, rest = divmod(out.numel(), source.numel())
    out[: out.numel() - rest].view(times, source.numel()).copy_(source)
    out[out.numel() - rest :].copy_(source[:rest])


class Dry(Backend):
    def run(self, entry: Entry, method: str, args: tuple[Any, ...], async_op: bool) -> Work:
        return getattr(self, method)(*args)

    def _own_part(self, out: Tensor, tensor: Tensor) -> Tensor:
        """This rank's part of an evenly cut `tensor`, in the shape of `out`."""
        return tensor.data.as_strided(out.shape, out.stride(), tensor.storage_offset() + self.rank * out.numel())

    def all_reduce(self, tensor: Tensor, op: str, source: Tensor) -> Work:
        if source is not tensor:
            tensor.data.copy_(source.data)
        return DONE

    def all_gather(self, out: Tensor, tensor: Tensor, counts: Counts) -> Work:
        if counts is None:
            rows, nbytes = out.data, tensor.nbytes
            if nbytes >= _LARGE and out.is_cuda and not (nbytes | tensor.data_ptr() | out.data_ptr()) % 16:
                # A copy that repeats its source moves one element for each thread, so make the elements wide.
                rows, own = _wide(rows), _wide(tensor)
            else:
                own = tensor.data
            shape = (self.size, own.numel())
            # As a source of the same shape, a part of `out` itself is not refused as an overlap.
            rows.as_strided(shape, (shape[1], 1)).copy_(own.as_strided(shape, (0, 1)))
        else:
            own = as_bytes(tensor).clone()
            _fill(out, own)
            as_bytes(self.cut(out, counts)[self.rank]).copy_(own)
        return DONE

    def reduce_scatter(self, out: Tensor, tensor: Tensor, op: str, counts: Counts) -> Work:
        return self.scatter(out, tensor, self.rank, counts)

    def all_to_all(self, out: Tensor, tensor: Tensor, out_counts: Counts, in_counts: Counts) -> Work:
        if out.shape == tensor.shape:
            out.data.copy_(tensor.data)
        else:
            _fill(out, tensor)
        return DONE

    def broadcast(self, tensor: Tensor, root: int) -> Work:
        return DONE

    def scatter(self, out: Tensor, tensor: Tensor | None, root: int, counts: Counts) -> Work:
        if tensor is None:
            as_bytes(out).zero_()
        elif counts is None:
            out.data.copy_(self._own_part(out, tensor))
        else:
            as_bytes(out).copy_(as_bytes(self.cut(tensor, counts)[self.rank]))
        return DONE

    def gather(self, out: Tensor | None, tensor: Tensor, root: int, counts: Counts) -> Work:
        return DONE if out is None else self.all_gather(out, tensor, counts)

    def barrier(self) -> Work:
        return DONE

    def all_gather_many(self, outs: Sequence[Tensor], tensors: Sequence[Tensor]) -> Work:
        for out, tensor in zip(outs, tensors, strict=True):
            self.all_gather(out, tensor, None)
        return DONE

    def reduce_scatter_many(self, outs: Sequence[Tensor], tensors: Sequence[Tensor], op: str) -> Work:
        targets, sources = [], []
        for out, tensor in zip(outs, tensors, strict=True):
            if out.nbytes >= _LARGE:
                # One kernel for all would use too few blocks for these.
                self.scatter(out, tensor, self.rank, None)
            else:
                targets.append(out.data)
                sources.append(self._own_part(out, tensor))
        if targets:
            copy_each(targets, sources)
        return DONE
