"""Draws one rank's part of a random CUDA tensor, bit for bit as torch would draw the whole.

Torch's kernels give each thread its own Philox stream and hand its numbers out in a grid-stride loop. So an element's
place in memory fixes its thread, its counter and its lane, and any element can be computed by itself.
"""

from __future__ import annotations

import importlib.util
import itertools
import math
import warnings
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from shardmesh.dtensor.autograd.plain_operands import has_values
from shardmesh.dtensor.layout import Layout, dense_strides, memory_order
from shardmesh.dtensor.random.generators import default_generator
from shardmesh.dtensor.random.indexing import MOST_LEVELS, Box, Launch
from shardmesh.dtensor.torch_private import untraced

_KINDS = ("uniform", "normal", "dropout")
_BLOCK = 256


def blank_part(layout: Layout, device: torch.device) -> Tensor:
    strides = dense_strides(layout.local_shape, memory_order(layout.shape, layout.stride))
    return torch.empty_strided(layout.local_shape, strides, dtype=layout.dtype, device=device)


def rounded(number: float, dtype: torch.dtype) -> float:
    with untraced():
        return torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype).item()


def fill(out: Tensor, layout: Layout, kind: str, numbers: Sequence[float], generator: torch.Generator | None) -> bool:
    """Fill `out` with its part of a draw for a tensor of `layout`. If this cannot, it changes nothing and says so."""
    if not (out.is_cuda and kind in _KINDS and layout.is_split and layout.is_dense and has_values(out)):
        return False
    if layout.dtype not in (torch.float32, torch.bfloat16, torch.float16, torch.float64) or 0 in layout.shape:
        return False
    if generator is not None and generator.device.type != "cuda":
        return False
    a, b = numbers
    if not 0 <= (b - a if kind == "uniform" else b) <= torch.finfo(layout.dtype).max:
        return False  # Torch has the words for what is wrong with these.
    width = _width(kind, layout.dtype, layout.shape.numel())
    if kind == "dropout" and width == 1:
        layout = layout.contiguous()  # Unlike the others, this kernel counts elements by index, not by address.
    places = list(boxes(layout))
    if any(len(box.levels) > MOST_LEVELS for _, box in places) or not _is_faithful(
        kind, layout.dtype, width, out.device
    ):
        return False
    order = memory_order(layout.shape, layout.stride)
    views = [(out[index].permute(order), box) for index, box in places]
    _draw(views, layout.shape.numel(), layout.dtype, kind, numbers, generator or default_generator(out.device))
    return True


def boxes(layout: Layout) -> Iterator[tuple[tuple[slice, ...], Box]]:
    """The local tensor as regular boxes of the whole, each with the slices of the local tensor that it fills."""
    order = memory_order(layout.shape, layout.stride)
    for parts in itertools.product(*map(_regular, layout.ranges())):
        levels: list[tuple[int, int]] = []
        for dim in order:
            for count, step in parts[dim][1].levels:
                if levels and levels[-1][1] == count * step * layout.stride[dim]:
                    count *= levels.pop()[0]
                levels += [(count, step * layout.stride[dim])] * (count > 1)
        start = sum(box.start * stride for (_, box), stride in zip(parts, layout.stride, strict=True))
        yield tuple(index for index, _ in parts), Box(start, tuple(levels))


def _regular(runs: Sequence[range]) -> list[tuple[slice, Box]]:
    gaps = {b.start - a.start for a, b in itertools.pairwise(runs)}
    if len(gaps) == 1 and len(set(map(len, runs))) == 1:
        return [(slice(None), Box(runs[0].start, ((len(runs), gaps.pop()), (len(runs[0]), 1))))]
    ends = itertools.accumulate(map(len, runs))
    return [(slice(end - len(run), end), Box(run.start, ((len(run), 1),))) for run, end in zip(runs, ends, strict=True)]


def _width(kind: str, dtype: torch.dtype, numel: int) -> int:
    """How many neighbouring elements one thread fills at a time. Only dropout is vectorized."""
    return math.gcd(16 // dtype.itemsize, numel) if kind == "dropout" else 1


def _most_threads(device: torch.device) -> int:
    card = torch.cuda.get_device_properties(device)
    return card.multi_processor_count * (card.max_threads_per_multi_processor // _BLOCK) * _BLOCK


def launches(start: int, stop: int, dtype: torch.dtype, kind: str, most: int, offset: int) -> tuple[list[Launch], int]:
    """The launches with which torch fills this memory, and the generator's offset after them."""
    count = stop - start
    threads = min(-(-count // _BLOCK) * _BLOCK, most)
    per_counter = 2 if dtype == torch.float64 and kind != "dropout" else 4
    after = offset + 4 * -(-count // (threads * per_counter))
    if kind == "dropout" or (count - 1) * dtype.itemsize < 2**31 - 1:
        return [Launch(start, stop, threads, offset)], after
    # What 32 bits cannot index is halved, after the offsets for the whole have been taken and left unused.
    first, after = launches(start, start + count // 2, dtype, kind, most, after)
    second, after = launches(start + count // 2, stop, dtype, kind, most, after)
    return first + second, after


def _draw(
    views: list[tuple[Tensor, Box]], numel: int, dtype: torch.dtype, kind: str, numbers: Any, generator: torch.Generator
) -> None:
    from shardmesh.dtensor.random.philox_kernel import launch_kernel

    a, b = numbers
    if kind == "uniform":
        a, b = rounded(a, dtype), rounded(b, dtype)
    scale = rounded(b - a, dtype) if kind == "uniform" else b
    most = _most_threads(views[0][0].device if views else torch.device("cuda"))
    todo, offset = launches(0, numel, dtype, kind, most, generator.get_offset())
    for view, box in views:
        dense = view.contiguous()
        for launch in todo if dense.numel() else ():
            seed, width = generator.initial_seed(), _width(kind, dtype, numel)
            launch_kernel(dense, box, launch, seed, _KINDS.index(kind), width, dtype == torch.float64, (a, b, scale))
        if dense is not view:
            view.copy_(dense)
    generator.set_offset(offset)


@cache
def _is_faithful(kind: str, dtype: torch.dtype, width: int, device: torch.device) -> bool:
    """Whether the kernel matches this build of torch, whose way of drawing is not a promise. Tried once."""
    if torch.version.hip or importlib.util.find_spec("triton") is None:
        return False
    threads, generator = _most_threads(device), default_generator(device)
    numel = (threads * 2 + 1) * width if width > 1 else threads * 5 + 1
    numbers = (0.75, 0.0) if kind == "dropout" else (-0.3, 1.7)
    with untraced(), torch.random.fork_rng([device]):
        generator.manual_seed(2**40 + 1).set_offset(8)
        x = torch.empty(numel, dtype=dtype, device=device)
        stock = torch.native_dropout(x, 0.25, True)[1] if kind == "dropout" else getattr(x, f"{kind}_")(*numbers)
        offset, ours = generator.get_offset(), torch.empty_like(stock)
        generator.set_offset(8)
        _draw([(ours, Box(0, ((numel, 1),)))], numel, dtype, kind, numbers, generator)
        faithful = torch.equal(ours, stock) and generator.get_offset() == offset
    if not faithful:
        warnings.warn(
            f"this torch draws {kind} {dtype} in a new way, so each rank draws the whole tensor", stacklevel=2
        )
    return faithful
