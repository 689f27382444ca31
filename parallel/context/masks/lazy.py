"""Masks that have no values until something other than attention needs them.

A mask is born where a column of positions meets a row of them, as in `keys[None, :] <= queries[:, None]`, or as a
square of ones that is then cut to a triangle. Pointwise ops and views keep it lazy.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardmesh.dtensor import DTensor, dynamo
from shardmesh.dtensor.torch_private import make_wrapper, pytree
from shardmesh.parallel import torch_private as private
from shardmesh.parallel.context.masks.terms import Term, block_of, evaluated, unexpanded, with_leaves
from shardmesh.parallel.lazy_tensors import NEED_NO_VALUES, functions_named

_PAIRING = functions_named(
    """lt le gt ge eq ne __lt__ __le__ __gt__ __ge__ __eq__ __ne__ sub __sub__ add __add__ mul __mul__ __and__ __or__
    logical_and logical_or bitwise_and bitwise_or"""
)
_CASTS = functions_named("to type_as bool float double half bfloat16 long int contiguous detach")
_POINTWISE = _PAIRING | _CASTS
_POINTWISE |= functions_named(
    """__rsub__ __radd__ __rmul__ __rand__ __ror__ __xor__ __invert__ logical_not bitwise_not neg __neg__ abs __abs__
    div __truediv__ __floordiv__ floor_divide __mod__ remainder
    where masked_fill clamp minimum maximum clone"""
)
_RESHAPES = functions_named("view reshape")
_VIEWS = _RESHAPES | functions_named("__getitem__ narrow unsqueeze squeeze expand expand_as transpose permute t")
_WRITTEN = "tril triu masked_fill logical_not logical_and logical_or bitwise_and bitwise_or mul add"
_TRIANGLES, _QUESTIONS = functions_named("tril triu"), functions_named("all any")
_VIEWS |= {Tensor.T.__get__, Tensor.mT.__get__}  # type: ignore[attr-defined]
_FILLS = functions_named("ones zeros full new_ones new_zeros new_full")
_IN_PLACE = {getattr(Tensor, f"{name}_"): getattr(Tensor, name) for name in _WRITTEN.split()}
_IN_PLACE |= {getattr(Tensor, f"__i{name}__"): getattr(Tensor, f"__{name}__") for name in ("and", "or", "mul", "add")}
_ENTRIES_AT_ONCE = 1 << 18


class LazyMask(Tensor):
    """It stands for a plain tensor, equal on all ranks.

    Attributes:
        notes: What has been worked out from it, for the next layer that is given it.
    """

    term: Any
    notes: dict[Any, Any]
    # For a view: what it is a view of, and how to make it from that one's values.
    _viewed: tuple[LazyMask, Callable[[Tensor], Tensor]] | None = None
    _result: Tensor | None = None
    _has_views = False

    @staticmethod
    def of(term: Any, shape: tuple[int, ...], like: Tensor, stride: tuple[int, ...] | None = None) -> LazyMask:
        mask = make_wrapper(LazyMask, shape, stride, dtype=like.dtype, device=like.device)
        mask.term, mask.notes = term, {}
        return mask

    def is_lazy(self) -> bool:
        """Once it has values, they may be written to."""
        return self._result is None and (self._viewed is None or self._viewed[0].is_lazy())

    def dense(self) -> Tensor:
        if self._result is None and self._viewed is not None:
            self._result = self._viewed[1](self._viewed[0].dense())
        elif self._result is None:
            with private.without_functions(), torch.inference_mode(self.is_inference()):
                self._result = torch.empty(self.shape, dtype=self.dtype, device=self.device).copy_(evaluated(self.term))
        return self._result

    def part(self, dim: int, run: range) -> Tensor:
        """As `narrow`, but the same object each time."""
        if (dim, run) not in self.notes:
            self.notes[dim, run] = self.narrow(dim, run.start, len(run))
        return self.notes[dim, run]

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"LazyMask(shape={tuple(self.shape)}, dtype={self.dtype})"

    @classmethod
    @dynamo.never_compile
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_untraced if torch.compiler.is_dynamo_compiling() else _call)(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:
            return _view(func, args[0], (), {})
        args, kwargs = pytree.tree_map_only(cls, cls.dense, (args, kwargs or {}))
        return func(*args, **kwargs)


def dense(x: Any) -> Any:
    return x.dense() if isinstance(x, LazyMask) else x


def is_lazy(x: Any) -> bool:
    return isinstance(x, LazyMask) and x.is_lazy()


def _call(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if func in NEED_NO_VALUES or func in (Tensor.stride, Tensor.is_contiguous):
        with private.without_subclass_functions():
            is_asked_of_values = func is not Tensor.__hash__ and getattr(args[0], "_result", None) is not None
            return func(args[0]._result if is_asked_of_values else args[0], *args[1:], **kwargs)
    if (result := _followed(func, args, kwargs)) is not None:
        return result
    args, kwargs = pytree.tree_map_only(LazyMask, _values, (args, kwargs))
    return func(*args, **kwargs)


def _values(mask: LazyMask) -> Tensor:
    if (values := mask.dense()).requires_grad and private.is_in_custom_forward():
        raise RuntimeError(
            "with the axis cp, a square of ones or zeros is taken for a mask. One to which gradients were then written "
            "cannot be given to a custom autograd function as it is; pass its clone()"
        )
    return values


def _followed(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """None if the call needs the values."""
    if func in _POINTWISE and "out" not in kwargs:
        return _pointwise(func, args, kwargs)
    if not args or not is_lazy(args[0]) or "out" in kwargs:
        return None
    if func in _VIEWS:
        return _view(func, args[0], args[1:], kwargs)
    if func in _IN_PLACE:
        return _written(func, args[0], args[1:], kwargs)
    if func in _TRIANGLES:
        return _triangle(func.__name__, *args, **kwargs)
    if func is Tensor.repeat and not kwargs:
        return _repeated(*args)
    return _reduced(func, *args) if func in _QUESTIONS and len(args) == 1 and not kwargs else None


_untraced = dynamo.disable(_call)


def born(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """The lazy result of a call on ordinary tensors, if it starts a mask."""
    if func in _FILLS:  # What a custom autograd function returns must be able to have a gradient.
        return None if private.is_in_custom_forward() else _square(func, args, kwargs)
    if func not in _PAIRING or len(args) != 2 or kwargs or not all(type(x) in (Tensor, DTensor) for x in args):
        return None
    sizes = sorted((1, 1, *x.shape)[-2:] for x in args)
    is_outer = sizes[0][0] == sizes[1][1] == 1 and min(sizes[0][1], sizes[1][0]) > 1
    has_positions = max(x.ndim for x in args) > 2 or sizes[0][1] == sizes[1][0]
    is_exact = not any(x.is_floating_point() or x.is_complex() for x in args)
    return _pointwise(func, args, kwargs) if is_outer and has_positions and is_exact else None


def _square(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    if func.__name__.startswith("new_"):
        if type(args[0]) not in (Tensor, DTensor):
            return None
        like = {"dtype": args[0].dtype, "device": args[0].device}
        return _square(getattr(torch, func.__name__.removeprefix("new_")), args[1:], like | kwargs)
    if "size" in kwargs:
        args, kwargs = (kwargs["size"], *args), {name: x for name, x in kwargs.items() if name != "size"}
    has_list = bool(args) and isinstance(args[0], tuple | list)
    shape, rest = (args[0], args[1:]) if has_list else (args, ())
    is_square = len(shape) > 1 and all(type(size) is int for size in shape) and shape[-1] == shape[-2] > 1
    if not is_square or any(size != 1 for size in shape[:-2]) or not kwargs.keys() <= {"dtype", "device", "fill_value"}:
        return None
    one = func((1,), *rest, **kwargs)
    return None if one.is_meta else LazyMask.of(one, tuple(shape), one)


def _pointwise(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    if func in _CASTS:
        return _cast(func, args, kwargs)
    tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
    if not all(map(_can_be_leaf, tensors)) or (func is torch.where and len(args) + len(kwargs) == 1):
        return None
    shape = torch.broadcast_shapes(*(x.shape for x in tensors))
    sample = func(*map(_sample, args), **{name: _sample(x) for name, x in kwargs.items()})
    term = Term(func, tuple(map(_operand, args)), {name: _operand(x) for name, x in kwargs.items()})
    return LazyMask.of(term, shape, sample)


def _can_be_leaf(x: Tensor) -> bool:
    if isinstance(x, LazyMask):
        return x.is_lazy()
    return type(x) in (Tensor, DTensor) and not (x.requires_grad or x.is_meta) and 1 in (1, 1, *x.shape)[-2:]


def _sample(x: Any) -> Any:
    return torch.ones((1,) * x.ndim, dtype=x.dtype, device=x.device) if isinstance(x, Tensor) else x


def _operand(x: Any) -> Any:
    """Its owner may write to a tensor later. One that is split is small, and takes one all-gather."""
    if isinstance(x, LazyMask):
        return x.term
    return (x.full_tensor() if isinstance(x, DTensor) else x).clone() if isinstance(x, Tensor) else x


def _cast(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    mask, before = args[0], _sample(args[0])
    if not is_lazy(mask):
        return None
    after = func(before, *map(_sample, args[1:]), **{name: _sample(x) for name, x in kwargs.items()})
    if after.device != before.device:
        return None
    if func.__name__ == "detach" or (after is before and (func.__name__ != "contiguous" or mask.is_contiguous())):
        return mask
    return LazyMask.of(Term(Tensor.to, (mask.term, after.dtype), {}), mask.shape, after)


def _view(func: Any, mask: LazyMask, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """The same view of each leaf."""
    if func is Tensor.expand_as:
        func, args = Tensor.expand, (args[0].shape,)
    if not all(isinstance(x, int | slice | None) or x is ... for x in pytree.tree_leaves(_as_lists((args, kwargs)))):
        return None

    def view(x: Tensor) -> Tensor:
        return func(x, *args, **kwargs)

    shape = (on_meta := view(torch.empty_strided(mask.shape, mask.stride(), device="meta"))).shape
    if len(shape) < 2 or 0 in shape or (func in _RESHAPES and shape[-2:] != mask.shape[-2:]):
        return None

    def of_leaf(x: Tensor) -> Tensor:
        if func not in _RESHAPES:
            return unexpanded(view(x.expand(mask.shape)))
        pair = (1, 1, *x.shape)[-2:]
        return unexpanded(x.expand(*mask.shape[:-2], *pair).reshape(*shape[:-2], *pair))

    term = with_leaves(of_leaf, mask.term)
    result = LazyMask.of(term, shape, mask, on_meta.stride())
    result._viewed, mask._has_views = (mask, view), True
    return result


def _as_lists(value: Any) -> Any:
    """A `torch.Size` is a leaf to pytrees. A list as an index picks entries, and is no view."""
    if isinstance(value, tuple):
        return [_as_lists(part) for part in value]
    return object() if isinstance(value, list) else value


def _written(func: Any, mask: LazyMask, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """An op in place, on a mask that shares its values with no other."""
    is_alone = mask._viewed is None and not mask._has_views
    new = _followed(_IN_PLACE[func], (mask, *args), kwargs) if is_alone else None
    if not isinstance(new, LazyMask) or (new.shape, new.dtype) != (mask.shape, mask.dtype):
        return None
    mask.term, mask.notes = new.term, {}
    return mask


def _repeated(mask: LazyMask, *times: Any) -> Tensor | None:
    times = times[0] if len(times) == 1 and not isinstance(times[0], int) else times
    if len(times) < mask.ndim or tuple(times[-2:]) != (1, 1) or min(times) < 1:
        return None
    sizes = (1,) * (len(times) - mask.ndim) + tuple(mask.shape)

    def of_leaf(x: Tensor) -> Tensor:
        x = x[(None,) * (len(times) - x.ndim)]
        return x.repeat([1 if size == 1 else count for size, count in zip(x.shape, times, strict=True)])

    return LazyMask.of(with_leaves(of_leaf, mask.term), tuple(map(operator.mul, sizes, times)), mask)


def _reduced(func: Any, mask: LazyMask) -> Tensor:
    """`all` or `any`, as in the check that a mask is the causal one."""
    step, leading = max(_ENTRIES_AT_ONCE // mask.shape[-1], 1), (slice(None),) * (mask.ndim - 2)
    indices = ((*leading, slice(first, first + step), slice(None)) for first in range(0, mask.shape[-2], step))
    return func(torch.stack([func(evaluated(with_leaves(partial(block_of, index=at), mask.term))) for at in indices]))


def _triangle(name: str, mask: LazyMask, diagonal: int = 0) -> Tensor | None:
    queries, keys = (torch.arange(size, device=mask.device) for size in mask.shape[-2:])
    is_kept = Term(torch.le if name == "tril" else torch.ge, (keys[None], queries[:, None] + diagonal), {})
    zero = torch.zeros((), dtype=mask.dtype, device=mask.device)
    return LazyMask.of(Term(torch.where, (is_kept, mask.term, zero), {}), mask.shape, mask)
