"""The tensor that an output layer returns. It has no values until something needs them."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from shardmesh.dtensor import dynamo
from shardmesh.dtensor.torch_private import make_wrapper, pytree
from shardmesh.parallel import torch_private as private
from shardmesh.parallel.lazy_tensors import NEED_NO_VALUES
from shardmesh.parallel.logits.operations import OPERATIONS, VIEWS, Operation
from shardmesh.parallel.logits.recipe import Recipe

_IN_PLACE = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__")


class LazyLogits(Tensor):
    """Follows the functions in `operations` without computing the logits. Any other use computes them, once."""

    _recipe: Recipe
    # For a view: what it is a view of, and how to make it from that one's values.
    _viewed: tuple[LazyLogits, Callable[[Tensor], Tensor]] | None = None
    _result: Tensor | None = None
    _shares_values = False

    @staticmethod
    def of(recipe: Recipe) -> LazyLogits:
        recipe = recipe if torch.is_grad_enabled() else recipe.detached()
        return _Make.apply(recipe, recipe.hidden, recipe.weight, recipe.bias)

    def _is_lazy(self) -> bool:
        return self._result is None and (self._viewed is None or self._viewed[0]._is_lazy())

    def computed(self, to_write: bool = False) -> Tensor:
        """The values. A view computes only its own, unless its base has some already or must see a write."""
        with torch.inference_mode(self.is_inference()), torch.set_grad_enabled(self.requires_grad):
            if self._viewed is not None and not self._shares_values:
                base, view = self._viewed
                if to_write or not base._is_lazy():
                    self._result, self._shares_values = view(base.computed(to_write)), True
            if self._result is None:
                self._result = self._recipe.computed()
        return self._result

    def __getattr__(self, name: str) -> Any:
        if name in ("full_tensor", "to_local", "redistribute", "placements", "device_mesh"):
            return getattr(self.computed(), name)
        raise AttributeError(f"logits have no attribute {name!r}")

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        """It computes nothing, so that one rank alone can print it."""
        return f"LazyLogits(shape={tuple(self.shape)}, dtype={self.dtype})"

    @classmethod
    @dynamo.never_compile
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return _untraced(func, args, kwargs or {})
        return cls._call(func, args, kwargs or {})

    @classmethod
    def _call(cls, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func in NEED_NO_VALUES:
            with private.without_subclass_functions():
                return func(*args, **kwargs)
        if not args and "input" in kwargs:
            args, kwargs = (kwargs["input"],), {name: x for name, x in kwargs.items() if name != "input"}
        if args and isinstance(args[0], cls) and (result := args[0]._followed(func, args[1:], kwargs)) is not None:
            return result
        name = getattr(func, "__name__", "")
        writes = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace")
        if isinstance(written := args[0] if writes else kwargs.get("out"), cls):
            written.computed(to_write=True)
        args, kwargs = pytree.tree_map_only(cls, cls.computed, (args, kwargs))
        return func(*args, **kwargs)

    def _followed(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        operation = OPERATIONS.get(func)
        if operation is None or not self._is_lazy() or not _takes(operation, len(args), tuple(kwargs)):
            return None
        result = operation(func, self._recipe, *args, **kwargs)
        if result is self._recipe:
            return self
        if not isinstance(result, Recipe | tuple):
            return result
        made = [LazyLogits.of(recipe) for recipe in (result if isinstance(result, tuple) else [result])]
        for at, each in enumerate(made if func in VIEWS else ()):
            each._viewed = self, lambda x, at=at: _nth(func(x, *args, **kwargs), at)  # type: ignore[misc]
        return tuple(made) if isinstance(result, tuple) else made[0]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = pytree.tree_map_only(cls, lambda x: x.computed().detach(), (args, kwargs or {}))
        return func(*args, **kwargs)


_untraced = dynamo.disable(LazyLogits._call)


def _nth(result: Any, at: int) -> Tensor:
    return result if isinstance(result, Tensor) else result[at]


@cache
def _takes(operation: Operation, count: int, names: tuple[str, ...]) -> bool:
    try:
        inspect.signature(operation).bind(*[None] * (2 + count), **dict.fromkeys(names))
    except TypeError:
        return False
    return True


class _Make(torch.autograd.Function):
    """Only a custom autograd function, which takes its arguments as they are, sends a gradient this way."""

    @staticmethod
    def forward(ctx: Any, recipe: Recipe, *_: Tensor | None) -> LazyLogits:
        ctx.recipe = recipe
        logits = make_wrapper(LazyLogits, recipe.shape, dtype=recipe.dtype, device=recipe.weight.device)
        logits._recipe = recipe
        return logits

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        names = [name for name, wanted in zip(_INPUTS, ctx.needs_input_grad[1:], strict=True) if wanted]
        leaves = {name: getattr(ctx.recipe, name).detach().requires_grad_() for name in names}
        with torch.enable_grad():
            values = replace(ctx.recipe, **leaves).computed()
        found = dict(zip(names, torch.autograd.grad(values, list(leaves.values()), grad), strict=True))
        return None, *map(found.get, _INPUTS)


_INPUTS = ("hidden", "weight", "bias")
