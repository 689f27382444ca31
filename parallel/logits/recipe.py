"""Logits as what they are computed from: the output layer's input, its weights, and the pointwise ops since."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from shardmesh.dtensor import DeviceMesh, DTensor, Shard
from shardmesh.parallel.analysis.rows import Rows
from shardmesh.parallel.logits.moments import moments_in_slices
from shardmesh.parallel.logits.slices import Statistics, Step, Vocabulary, best_classes
from shardmesh.parallel.rows.axes import Axes
from shardmesh.parallel.rows.border import Border
from shardmesh.parallel.rows.guesses import guesses
from shardmesh.parallel.tensor.runtime.moves import WHOLE, move_of


@dataclass(frozen=True)
class Recipe:
    """Views of the logits are the same views of `hidden`, whose last dim stands for the classes.

    Attributes:
        hidden: A DTensor if the batch is a global one, and whole along `tp`.
        weight: This rank's classes by features. It is a copy, since FSDP frees its own and optimizers change it.
        tensor: The mesh that splits the classes, if one does.
        class_dim: Where the logits have their classes, counted from the end.
        is_normalized: Whether `log_softmax` follows the steps.
    """

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    words: Vocabulary
    axes: Axes
    tensor: DeviceMesh | None
    dtype: torch.dtype
    class_dim: int = -1
    is_normalized: bool = False

    @property
    def shape(self) -> torch.Size:
        sizes = list(self.hidden.shape[:-1])
        sizes.insert(self.hidden.ndim + self.class_dim, self.words.size)
        return torch.Size(sizes)

    @property
    def levels(self) -> list[Axes]:
        """Those along which `hidden` is global, the outermost first."""
        return list(filter(None, (self.axes, self.axes.context))) if isinstance(self.hidden, DTensor) else []

    def then(self, step: Step) -> Recipe:
        dtype = step.operand if step.name == "to" else self.dtype
        steps = self.words.steps if self.is_normalized else (*self.words.steps, step)
        return replace(self, words=replace(self.words, steps=steps), dtype=dtype)

    def plus(self, vector: Tensor) -> Recipe:
        """With a number added to each class, before any step."""
        for axes in self.levels:
            vector = Border.of(axes, axes.shares).enter(vector, None)
        if self.tensor is not None:
            vector = move_of(vector, self.tensor, WHOLE, _BY_CLASS)(vector, True)
        return replace(self, bias=vector.clone() if self.bias is None else self.bias + vector)

    def detached(self) -> Recipe:
        bias = None if self.bias is None else self.bias.detach()
        return replace(self, hidden=self.hidden.detach(), weight=self.weight.detach(), bias=bias)

    def own(self) -> OwnRows:
        return OwnRows(self)

    def computed(self) -> Tensor:
        """A global batch's logits stay split as they were computed."""
        own = self.own()
        z = self.words.logits(own.hidden, self.weight, self.bias)
        if self.tensor is not None:
            shape = (*z.shape[:-1], self.words.size)
            z = DTensor.from_local(z, self.tensor, [Shard(-1)], shape=shape)
            z = z if isinstance(self.hidden, DTensor) else z.full_tensor()
        z = own.leave(z)
        if self.is_normalized:
            z = z.log_softmax(-1, dtype=torch.promote_types(z.dtype, self.dtype)).to(self.dtype)
        return z if self.class_dim == -1 else z.movedim(-1, self.class_dim)


_BY_CLASS = Shard(0)


class OwnRows:
    """This rank's positions of a recipe. Backward: one all-reduce along `tp`, of the gradient of `hidden`."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, hidden = recipe, recipe.hidden
        self.borders: list[tuple[Border, Rows | None]] = []
        for axes in recipe.levels:
            usable = (g for g in guesses([hidden], axes, False) if g.rows[0].dim < hidden.ndim - 1)  # type: ignore[union-attr]
            guess = next(usable, None)
            border, rows = Border.of(axes, guess.count if guess else None), guess.rows[0] if guess else None
            self.borders.append((border, rows))
            hidden = border.enter(hidden, rows)
        self.hidden = hidden.full_tensor() if isinstance(hidden, DTensor) else hidden
        if recipe.tensor is not None:
            self.hidden = move_of(self.hidden, recipe.tensor, WHOLE, WHOLE)(self.hidden, True, pending=True)

    def enter(self, x: Tensor) -> Tensor:
        """For a tensor whose leading dims are the positions."""
        for border, rows in self.borders:
            x = border.enter(x, rows)
        return x.full_tensor() if isinstance(x, DTensor) else x

    def leave(self, x: Tensor) -> Tensor:
        for border, rows in reversed(self.borders):
            x = border.leave(x, rows)
        return x

    def statistics(self, index: Tensor | None, mix: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """See `Statistics`. `index` has a last dim of classes for each of this rank's positions."""
        positions = self.hidden.shape[:-1]
        index = self.hidden.new_empty(*positions, 0, dtype=torch.long) if index is None else index
        flat = index.reshape(positions.numel(), index.shape[-1])
        normalizer, mixed, picked = self._on_matrix(Statistics.apply, flat, mix)
        return normalizer.view(positions), mixed.view(positions), picked.view(index.shape)

    def best_classes(self) -> Tensor:
        return self._on_matrix(best_classes).view(self.hidden.shape[:-1])

    def moments(self) -> list[Tensor]:
        return [x.view(self.hidden.shape[:-1]) for x in self._on_matrix(moments_in_slices)]

    def _on_matrix(self, function: Callable[..., Any], *more: Any) -> Any:
        matrix = self.hidden.reshape(-1, self.hidden.shape[-1])
        return function(matrix, self.recipe.weight, self.recipe.bias, *more, self.recipe.words)
