"""The torch functions that lazy logits follow. Each returns new recipes or a result, or None to have them computed."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from shardmesh.dtensor import DTensor
from shardmesh.parallel.lazy_tensors import functions_named
from shardmesh.parallel.logits.moments import moments
from shardmesh.parallel.logits.recipe import Recipe
from shardmesh.parallel.logits.slices import Step

Operation = Callable[..., Any]
OPERATIONS: dict[Any, Operation] = {}
# Those whose result shares memory with the logits.
VIEWS: set[Any] = set()
# The ATen ops, other than views, that they and the losses run on plain logits. A step's model knows them by these.
FOLLOWED_OPS = frozenset(
    {"_to_copy", "clone", "mul", "div", "add", "sub", "tanh", "sigmoid", "_log_softmax", "nll_loss_forward"}
    | {"gather", "logsumexp", "argmax", "sum"}
)


def _follows(names: str, is_view: bool = False) -> Callable[[Operation], Operation]:
    """Register `operation(function, recipe, *args, **kwargs)` for the functions and methods of these names."""

    def register(operation: Operation) -> Operation:
        functions = functions_named(names)
        OPERATIONS.update(dict.fromkeys(functions, operation))
        VIEWS.update(functions if is_view else ())
        return operation

    return register


def _is_class_dim(recipe: Recipe, dim: Any) -> bool:
    return isinstance(dim, int) and dim in (recipe.class_dim, recipe.hidden.ndim + recipe.class_dim)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)


@_follows("to type_as float double half bfloat16 contiguous clone")
def _convert(function: Any, recipe: Recipe, *args: Any, **kwargs: Any) -> Any:
    before = recipe.weight.new_empty(0, dtype=recipe.dtype)
    after = function(before, *(_without_values(x) for x in args), **kwargs)
    if after.device != before.device or not after.is_floating_point():
        return None
    if after.dtype == before.dtype:
        return recipe if after is before else replace(recipe)
    return recipe.then(Step("to", after.dtype))


def _without_values(x: Any) -> Any:
    return torch.empty(0, dtype=x.dtype, device=x.device) if isinstance(x, Tensor) else x


@_follows("detach", is_view=True)
def _detach(function: Any, recipe: Recipe) -> Any:
    return recipe.detached()


@_follows("tanh sigmoid")
def _squash(function: Any, recipe: Recipe) -> Any:
    return None if recipe.is_normalized else recipe.then(Step(function.__name__))


@_follows("mul __mul__ __rmul__ div true_divide __truediv__ add __add__ __radd__ sub __sub__")
def _arithmetic(function: Any, recipe: Recipe, other: Any) -> Any:
    name = next(name for name in ("mul", "div", "add", "sub") if name in function.__name__)
    is_scalar = _is_number(other) or (type(other) is Tensor and not (other.ndim or other.requires_grad))
    if recipe.is_normalized or (name == "div" and _is_number(other) and not other):
        return None
    if is_scalar:
        other = other if _is_number(other) else other.clone()
        return recipe.then(Step("add", -other) if name == "sub" else Step(name, other))
    is_vector = isinstance(other, Tensor) and other.shape[-1:] == (other.numel(),) == (recipe.words.size,)
    if name == "add" and is_vector and not (isinstance(other, DTensor) or recipe.words.steps):
        fits = recipe.class_dim == -1 and other.ndim <= recipe.hidden.ndim and other.dtype == recipe.dtype
        return recipe.plus(other.reshape(-1)) if fits else None
    return None


@_follows("view reshape flatten unflatten squeeze unsqueeze", is_view=True)
def _reshape(function: Any, recipe: Recipe, *args: Any, **kwargs: Any) -> Any:
    result = function(torch.empty(recipe.shape, dtype=recipe.dtype, device="meta"), *args, **kwargs)
    if recipe.class_dim != -1 or result.shape[-1:] != recipe.shape[-1:] or result.dtype != recipe.dtype:
        return None
    return replace(recipe, hidden=recipe.hidden.reshape(*result.shape[:-1], recipe.hidden.shape[-1]))


@_follows("transpose swapaxes swapdims permute movedim moveaxis t", is_view=True)
def _permute(function: Any, recipe: Recipe, *args: Any, **kwargs: Any) -> Any:
    ndim = recipe.hidden.ndim
    order = [size - 2 for size in function(torch.empty(*range(2, ndim + 2), device="meta"), *args, **kwargs).shape]
    classes = ndim + recipe.class_dim
    positions = [dim - (dim > classes) for dim in order if dim != classes]
    return replace(recipe, hidden=recipe.hidden.permute(*positions, ndim - 1), class_dim=order.index(classes) - ndim)


@_follows("__getitem__", is_view=True)
def _index(function: Any, recipe: Recipe, index: Any) -> Any:
    items = index if isinstance(index, tuple) else (index,)

    def dims_read(item: Any) -> int:
        if isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8):
            return item.ndim
        return 0 if item is None or item is ... or isinstance(item, bool) else 1

    reaches_classes = any(item is ... for item in items) or sum(map(dims_read, items)) >= recipe.hidden.ndim
    keeps_classes = (
        not reaches_classes or items[-1] is ... or (isinstance(items[-1], slice) and items[-1] == slice(None))
    )
    if recipe.class_dim != -1 or not keeps_classes or any(isinstance(item, list) for item in items):
        return None
    return replace(recipe, hidden=recipe.hidden[index])


@_follows("chunk split tensor_split", is_view=True)
def _split(function: Any, recipe: Recipe, parts: Any, dim: int = 0) -> Any:
    if recipe.class_dim != -1 or _is_class_dim(recipe, dim):
        return None
    return tuple(replace(recipe, hidden=part) for part in function(recipe.hidden, parts, dim=dim))


@_follows("unbind select narrow", is_view=True)
def _take(function: Any, recipe: Recipe, dim: int = 0, *args: Any, **kwargs: Any) -> Any:
    if recipe.class_dim != -1 or _is_class_dim(recipe, dim):
        return None
    taken = function(recipe.hidden, dim, *args, **kwargs)
    return (
        replace(recipe, hidden=taken) if isinstance(taken, Tensor) else tuple(replace(recipe, hidden=x) for x in taken)
    )


@_follows("log_softmax")
def _log_softmax(function: Any, recipe: Recipe, dim: int, dtype: Any = None, _stacklevel: int = 0) -> Any:
    if not _is_class_dim(recipe, dim) or recipe.is_normalized:
        return None
    dtype = recipe.weight.new_empty(0, dtype=recipe.dtype).log_softmax(0, dtype=dtype).dtype  # Autocast may widen it.
    return replace(recipe.then(Step("to", dtype)), is_normalized=True)


@_follows("gather")
def _gather(function: Any, recipe: Recipe, dim: int, index: Tensor) -> Any:
    if not _is_class_dim(recipe, dim) or index.ndim != recipe.hidden.ndim or index.dtype != torch.int64:
        return None
    if (index := index.movedim(dim, -1)).shape[:-1] != recipe.hidden.shape[:-1]:
        return None
    own = recipe.own()
    normalizer, _, picked = own.statistics(own.enter(index))
    picked = picked - normalizer[..., None] if recipe.is_normalized else picked
    return own.leave(picked.to(recipe.dtype)).movedim(-1, dim)


@_follows("take_along_dim")
def _take_along(function: Any, recipe: Recipe, indices: Tensor, dim: int) -> Any:
    return _gather(function, recipe, dim, indices)


@_follows("logsumexp")
def _logsumexp(function: Any, recipe: Recipe, dim: int, keepdim: bool = False) -> Any:
    if not _is_class_dim(recipe, dim) or recipe.is_normalized:
        return None
    own = recipe.own()
    dtype = recipe.weight.new_empty(1, dtype=recipe.dtype).logsumexp(0).dtype
    result = own.leave(own.statistics(None)[0].to(dtype))
    return result.unsqueeze(dim) if keepdim else result


@_follows("argmax")
def _argmax(function: Any, recipe: Recipe, dim: int, keepdim: bool = False) -> Any:
    if not _is_class_dim(recipe, dim):
        return None
    with torch.no_grad():
        own = recipe.own()
        result = own.leave(own.best_classes())
    return result.unsqueeze(dim) if keepdim else result


def _moments(function: Any, recipe: Recipe) -> Any:
    if recipe.class_dim != -1 or recipe.is_normalized:
        return None
    with torch.no_grad():
        own = recipe.own()
        return [own.leave(x) for x in own.moments()]


OPERATIONS[moments] = _moments


@_follows("nll_loss")
def _nll_loss(function: Any, recipe: Recipe, *args: Any, **kwargs: Any) -> Any:
    return _cross_entropy(function, recipe, *args, **kwargs) if recipe.is_normalized else None


@_follows("cross_entropy")
def _cross_entropy(
    function: Any,
    recipe: Recipe,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: None = None,
    ignore_index: int = -100,
    reduce: None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    """One all-gather along `tp`, and for a global batch one all-reduce of the sum and its denominator."""
    is_usual = size_average is None and reduce is None and reduction in ("mean", "sum", "none")
    fits = _is_class_dim(recipe, 1) and target.shape == recipe.hidden.shape[:-1] and target.dtype == torch.int64
    if not (is_usual and fits and 0 <= label_smoothing <= 1):
        return None
    if weight is not None and (weight.shape != (recipe.words.size,) or weight.requires_grad):
        return None
    weight = weight.full_tensor() if isinstance(weight, DTensor) else weight
    own = recipe.own()
    counts = (target := own.enter(target)) != ignore_index
    classes, size = torch.where(counts, target, 0), recipe.words.size
    mix = None if not label_smoothing else recipe.weight.new_ones(size) if weight is None else weight
    normalizer, mixed, picked = own.statistics(classes[..., None], mix)
    shares = counts.to(picked.dtype) if weight is None else torch.where(counts, weight[classes], 0).to(picked.dtype)
    losses = (normalizer - picked[..., 0]) * shares
    if mix is not None:
        spread = normalizer * mix.sum(dtype=picked.dtype) - mixed
        losses = losses * (1 - label_smoothing) + spread * (label_smoothing / size)
    losses = torch.where(counts, losses, 0)
    widens = torch.is_autocast_enabled(recipe.weight.device.type) and recipe.dtype != torch.float64
    dtype = torch.float32 if widens else recipe.dtype
    if reduction == "none":
        return own.leave(losses.to(dtype))
    totals = own.leave(torch.stack([losses, shares], -1)).sum(tuple(range(losses.ndim)))
    total, denominator = totals.full_tensor() if isinstance(totals, DTensor) else totals
    loss = (total / denominator.detach() if reduction == "mean" else total.clone()).to(dtype)
    loss._denominator = denominator.detach()  # type: ignore[attr-defined]
    return loss
