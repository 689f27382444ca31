"""Tensors with no values, which tell where a conversion's own code puts each element.

No conversion is known by its name. An op that only moves elements is followed and any other raises, so a conversion
that has never been seen is either right or refused.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardmesh.checkpoint.huggingface.arrangement import Arrangement, joined
from shardmesh.dtensor.torch_private import make_wrapper, no_torch_function

aten = torch.ops.aten


class Traced(torch.Tensor):
    """Stands for the tensor that `arrangement` describes."""

    arrangement: Arrangement
    __torch_function__ = no_torch_function  # type: ignore[assignment]

    def __new__(cls, arrangement: Arrangement, dtype: torch.dtype) -> "Traced":
        # Not on meta, where a list of indices would lose its values.
        traced: Traced = make_wrapper(cls, arrangement.shape, dtype=dtype, device="cpu")
        traced.arrangement = arrangement
        return traced

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Traced({self.arrangement.shape}, {self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func not in _MOVES:
            # In inference mode, an op that torch defines by others arrives whole.
            if (result := func.decompose(*args, **kwargs)) is NotImplemented:
                raise NotImplementedError(f"{func} does more than move elements")
            return result
        is_list = isinstance(args[0], list | tuple)
        tensors = args[0] if is_list else [args[0]]
        if not all(isinstance(tensor, Traced) for tensor in tensors):
            raise NotImplementedError(f"{func} is given values that no stored tensor holds")
        dtype = functools.reduce(torch.promote_types, {tensor.dtype for tensor in tensors})
        wanted = kwargs.get("dtype") or dtype
        if wanted != dtype and not (wanted.is_floating_point and dtype.is_floating_point):
            raise NotImplementedError(f"a cast from {dtype} to {wanted} changes values")
        arrangements = [tensor.arrangement for tensor in tensors]
        made = _MOVES[func](arrangements if is_list else arrangements[0], *args[1:])
        return [Traced(each, wanted) for each in made] if isinstance(made, list) else Traced(made, wanted)


def _dim(x: Arrangement, dim: int, more: int = 0) -> int:
    return range(len(x.shape) + more)[dim]


def _view(x: Arrangement, shape: Sequence[int]) -> Arrangement:
    known = math.prod(size for size in shape if size != -1)
    return x.reshaped(tuple(math.prod(x.shape) // known if size == -1 else size for size in shape))


def _transpose(x: Arrangement, first: int = 0, second: int = -1) -> Arrangement:
    dims = list(range(len(x.shape)))
    dims[first], dims[second] = dims[second], dims[first]
    return x.permuted(dims)


def _select(x: Arrangement, dim: int, index: int) -> Arrangement:
    return _take(x, _dim(x, dim), [index]).squeezed(_dim(x, dim))


def _take(x: Arrangement, dim: int, indices: Sequence[int]) -> Arrangement:
    places = [range(x.shape[dim])[index] for index in indices]
    return joined([x.narrowed(dim, range(place, place + 1)) for place in places] or [x.narrowed(dim, range(0))], dim)


def _slice(
    x: Arrangement, dim: int = 0, start: int | None = None, stop: int | None = None, step: int = 1
) -> Arrangement:
    side = range(x.shape[dim])[start:stop:step]
    return x.narrowed(_dim(x, dim), side) if step == 1 else _take(x, _dim(x, dim), side)


def _index(x: Arrangement, indices: Sequence[torch.Tensor | None]) -> Arrangement:
    (dim, index), *others = ((dim, index) for dim, index in enumerate(indices) if index is not None)
    if others or isinstance(index, Traced) or index.ndim != 1 or index.dtype not in (torch.int32, torch.int64):
        raise NotImplementedError("only an index by one list of whole numbers can be followed")
    return _take(x, dim, index.tolist())


def _split_with_sizes(x: Arrangement, sizes: Sequence[int], dim: int = 0) -> list[Arrangement]:
    if sum(sizes) != x.shape[dim]:
        raise ValueError(f"a tensor of shape {x.shape} cannot be split into {list(sizes)} along dim {dim}")
    cuts = itertools.accumulate(sizes, initial=0)
    return [x.narrowed(_dim(x, dim), range(start, stop)) for start, stop in itertools.pairwise(cuts)]


def _split(x: Arrangement, size: int, dim: int = 0) -> list[Arrangement]:
    return [_slice(x, dim, start, start + size) for start in range(0, x.shape[dim], size)]


def _squeeze(x: Arrangement, dims: Sequence[int] | None = None) -> Arrangement:
    chosen = range(len(x.shape)) if dims is None else [_dim(x, dim) for dim in dims]
    return functools.reduce(Arrangement.squeezed, sorted(chosen, reverse=True), x)


def _stack(xs: Sequence[Arrangement], dim: int = 0) -> Arrangement:
    dim = _dim(xs[0], dim, 1)
    return joined([x.unsqueezed(dim) for x in xs], dim)


#: Each op's keyword-only arguments say only how its result is stored.
_MOVES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((aten.alias.default, aten.detach.default, aten.clone.default, aten._to_copy.default), lambda x: x),
    aten.view.default: _view,
    aten._unsafe_view.default: _view,
    aten.t.default: _transpose,
    aten.transpose.int: _transpose,
    aten.permute.default: Arrangement.permuted,
    aten.unsqueeze.default: lambda x, dim: x.unsqueezed(_dim(x, dim, 1)),
    aten.squeeze.default: _squeeze,
    aten.squeeze.dims: _squeeze,
    aten.squeeze.dim: lambda x, dim: x.squeezed(_dim(x, dim)),
    aten.slice.Tensor: _slice,
    aten.select.int: _select,
    aten.index.Tensor: _index,
    aten.index_select.default: lambda x, dim, index: _index(x, [*[None] * _dim(x, dim), index]),
    aten.split.Tensor: _split,
    aten.split_with_sizes.default: _split_with_sizes,
    aten.unbind.int: lambda x, dim=0: [_select(x, dim, index) for index in range(x.shape[dim])],
    aten.cat.default: lambda xs, dim=0: joined(xs, _dim(xs[0], dim)),
    aten.stack.default: _stack,
    aten.new_zeros.default: lambda x, shape: Arrangement(tuple(shape), []),
}
