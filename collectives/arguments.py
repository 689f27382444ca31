"""Checks on the arguments of a collective. Back ends trust them, and work on raw memory."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

PLAIN = (Tensor, torch.nn.Parameter)


def check_buffer(tensor: Tensor, like: Tensor | None = None) -> None:
    """Raise unless `tensor` is a plain block of memory, with the dtype and device of `like`."""
    if type(tensor) not in PLAIN and getattr(type(tensor), "__torch_dispatch__", None) is not Tensor.__torch_dispatch__:
        hint = "; for a DTensor, pass `.to_local()`" if isinstance(tensor, Tensor) else ""
        raise TypeError(f"a collective takes plain tensors, not a {type(tensor).__name__}{hint}")
    if not tensor.is_contiguous():
        raise ValueError(
            f"a collective needs contiguous buffers, but one of shape {tuple(tensor.shape)} has strides "
            f"{tensor.stride()}; call `.contiguous()`, or use `shardmesh.collectives.functional`"
        )
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError("a collective cannot use a lazily conjugated or negated view; call `.clone()` first")
    if like is not None and (tensor.dtype != like.dtype or tensor.device != like.device):
        raise ValueError(
            f"the buffers of a collective must have one dtype and device, but got {tensor.dtype} on {tensor.device} "
            f"and {like.dtype} on {like.device}"
        )


def check_member(index: int, size: int, name: str) -> None:
    if not 0 <= index < size:
        raise ValueError(f"{name}={index} is not in a group of {size}: give an index from 0 to {size - 1}")


def check_sizes(sizes: Sequence[int], size: int) -> tuple[int, ...]:
    if len(sizes) != size or min(sizes) < 0:
        raise ValueError(f"sizes must give a number of rows, zero or more, for each of {size} ranks, not {list(sizes)}")
    return tuple(sizes)


def counts_of(whole: Tensor, sizes: Sequence[int] | None, size: int) -> list[int] | None:
    """How many elements of `whole` belong to each rank, given their rows; None if it is cut evenly."""
    rows = whole.shape[0] if whole.dim() else 1
    if sizes is None:
        if rows % size:
            raise ValueError(f"{rows} rows cannot be cut evenly among {size} ranks; give each rank's rows as `sizes`")
        return None
    if sum(check_sizes(sizes, size)) != rows:
        raise ValueError(f"sizes {list(sizes)} add up to {sum(sizes)}, but the tensor has {rows} rows")
    width = math.prod(whole.shape[1:])
    return [count * width for count in sizes]


def check_part(whole: Tensor, part: Tensor, sizes: Sequence[int] | None, rank: int, size: int) -> list[int] | None:
    """Raise unless `part` is this rank's share of `whole`. Returns each rank's elements, or None if all are equal."""
    check_buffer(whole)
    check_buffer(part, whole)
    if sizes is None:
        if whole.numel() == part.numel() * size:
            return None
        wanted = f"1/{size} of its elements"
    else:
        counts = counts_of(whole, sizes, size)
        assert counts is not None
        if part.numel() == counts[rank]:
            return None if min(counts) == max(counts) else counts
        wanted = f"{sizes[rank]} of its rows"
    raise ValueError(
        f"the whole tensor has shape {tuple(whole.shape)} and rank {rank}'s part should have {wanted}, but the part "
        f"has shape {tuple(part.shape)}; for uneven parts, give each rank's rows as `sizes`"
    )


def check_apart(out: Tensor, tensor: Tensor) -> None:
    if tensor.data_ptr() and out.data_ptr() and -tensor.nbytes < tensor.data_ptr() - out.data_ptr() < out.nbytes:
        raise ValueError("all_to_all cannot work in place: `out` and `tensor` share memory")
