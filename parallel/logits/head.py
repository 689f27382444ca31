"""The forward of an output layer, which returns lazy logits."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardmesh.dtensor import DTensor, Replicate, Shard
from shardmesh.parallel import torch_private as private
from shardmesh.parallel.analysis.layers import Projection
from shardmesh.parallel.logits.lazy import LazyLogits
from shardmesh.parallel.logits.recipe import Recipe
from shardmesh.parallel.logits.slices import Vocabulary
from shardmesh.parallel.modes import OuterMode
from shardmesh.parallel.rows.forward import RowsForward, computed
from shardmesh.parallel.rows.scope import Program, scope


def make_lazy(module: nn.Module, program: Program, layer: Projection | None, weights: list[str]) -> None:
    """For a linear layer, or for a module whose own code multiplies by these weights of the model."""
    if layer is not None:
        _LayerForward(module, program, layer)
    else:
        _ProductForward(module, program, weights)


class _LayerForward(RowsForward):
    _is_on_own_rows = False

    def __init__(self, module: nn.Module, program: Program, layer: Projection) -> None:
        super().__init__(module, program)
        self.layer = layer

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        logits = None if self._is_on_own_rows else self._lazy(args, kwargs)
        return super().run(args, kwargs) if logits is None else logits

    def run_on_global(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._is_on_own_rows and (logits := self._lazy(args, kwargs)) is not None:
            return logits
        before, self._is_on_own_rows = self._is_on_own_rows, True
        try:
            return super().run_on_global(args, kwargs)
        finally:
            self._is_on_own_rows = before

    def _lazy(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        (x,) = computed(args or tuple(kwargs.values()))
        weight = getattr(self.module, self.layer.weight)
        bias = getattr(self.module, self.layer.bias) if self.layer.bias else None
        return lazy_linear(x, weight.t() if self.layer.out_dim else weight, bias, self.program)


class _ProductForward(RowsForward):
    def __init__(self, module: nn.Module, program: Program, weights: list[str]) -> None:
        super().__init__(module, program, is_outer=True)
        self.weights = weights

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        places = [name.rpartition(".") for name in self.weights]
        weights = [getattr(self.program.model.get_submodule(owner), name, None) for owner, _, name in places]
        mode, pipeline = _LazyProducts(weights, self.program), self.program.pipeline
        with mode if pipeline is None else pipeline.seeing_values(mode):
            return super().run(args, kwargs)


class _LazyProducts(OuterMode):
    """Catches `F.linear(x, weight)` and `x @ weight.T`, as a head that is tied by hand is written."""

    def __init__(self, weights: list[Any], program: Program) -> None:
        super().__init__()
        self.weights, self.program, self.axes = weights, program, scope.level.axes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _PRODUCTS and len(args) > 1 and kwargs.keys() <= {"bias"} and scope.level.axes is self.axes:
            x, matrix, bias = (*args, kwargs.get("bias"))[:3]
            is_plain = (
                not isinstance(matrix, DTensor) and not isinstance(bias, DTensor) and not isinstance(x, LazyLogits)
            )
            if is_plain and matrix.ndim == 2 and any(matrix is w or private.base_of(matrix) is w for w in self.weights):
                logits = lazy_linear(x, matrix if func is F.linear else matrix.t(), bias, self.program)
                if logits is not None:
                    return logits
        return func(*args, **kwargs)


_PRODUCTS = {F.linear, torch.matmul, Tensor.matmul, Tensor.__matmul__}


def lazy_linear(x: Tensor, weight: Tensor, bias: Tensor | None, program: Program) -> Tensor | None:
    """`F.linear`, put off. None where that saves nothing, as in generation, or where torch has an error to raise."""
    (classes, features), axes = weight.shape, scope.level.axes
    is_small = x.numel() <= features * features * (axes.shares if axes else 1)
    if x.ndim < 2 or x.shape[-1] != features or not x.numel() or (is_small and not torch.is_grad_enabled()):
        return None
    dtype, device = weight.dtype, weight.device.type
    if torch.is_autocast_enabled(device) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device)
    elif x.dtype != dtype or not dtype.is_floating_point:
        return None
    if axes is not None:
        x = axes.adopt(x)
        kept = [p if p.is_shard() and not p.is_shard(x.ndim - 1) else Replicate() for p in x.placements]
        wanted = tuple(kept if axes.tensor is None else [*kept[:-1], Replicate()])
        x = x if wanted == x.placements else x.redistribute(placements=wanted)
    elif isinstance(x, DTensor):
        x = x.full_tensor()
    mesh = weight.device_mesh if isinstance(weight, DTensor) else None
    words = Vocabulary(classes, 0, None, program.is_compiled, kept_copies=2 if program.saves_memory else 4)
    if mesh is not None:
        words = replace(words, first=Shard(0).span(classes, mesh.size(), mesh.get_local_rank())[0], group=mesh.group())
    own_bias = None if bias is None else _own_classes(bias, dtype)
    hidden = x.to(dtype, copy=True)  # The model may write to its own before the logits are computed.
    return LazyLogits.of(
        Recipe(hidden, _own_classes(weight, dtype), own_bias, words, axes or program.axes, mesh, dtype)
    )


def _own_classes(parameter: Tensor, dtype: torch.dtype) -> Tensor:
    if isinstance(parameter, DTensor):
        is_placed = parameter.placements == (Shard(0),)
        parameter = (parameter if is_placed else parameter.redistribute(placements=[Shard(0)])).to_local()
    return parameter.to(dtype, memory_format=torch.contiguous_format, copy=True)
