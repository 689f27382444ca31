"""Gives linear layers the replaceable matmul. Layers that read one input are computed together, by the first."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardmesh.dtensor import DeviceMesh, DTensor, Shard
from shardmesh.dtensor.torch_private import version_of
from shardmesh.parallel import torch_private as private
from shardmesh.parallel.analysis.layers import Projection
from shardmesh.parallel.matmul.node import Linears
from shardmesh.parallel.matmul.products import Product
from shardmesh.parallel.tensor.forward import install_forward, is_styled
from shardmesh.parallel.tensor.runtime.linear import Columns, Rows
from shardmesh.parallel.tensor.runtime.moves import PENDING, WHOLE, Move, can_be_plain, move_of
from shardmesh.parallel.tensor.runtime.region_input import twin_of
from shardmesh.parallel.tensor.runtime.replicas import local_replica
from shardmesh.parallel.tensor.runtime.step import Step, step_of
from shardmesh.parallel.tensor.safeguards.hooks import has_users_hooks

Waits = Literal["block", "action"] | None


def replace_matmuls(
    layers: Sequence[tuple[nn.Module, Projection]],
    mesh: DeviceMesh,
    product: Product,
    gradient: torch.dtype | None,
    waits: Waits = None,
) -> None:
    """For like layers that read one input, in the order of their calls. Their weights get gradients of this dtype.

    `waits` says what those are to wait for, if anything: the end of the block, or an action of a pipeline's schedule.
    """
    step = _Multiply(mesh, product, layers[0][1].out_dim, gradient, waits)
    for at, (module, _) in enumerate(layers):
        vars(module)["_parallel_matmul"] = _Matmul(step, layers[at][1], tuple(layers[at + 1 :]))
        if not is_styled(module):
            install_forward(module, _forward)


def _forward(module: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    (x,) = args or kwargs.values()
    return module._parallel_matmul(module, None, x)


@dataclass
class _Matmul:
    step: _Multiply
    layer: Projection
    later: tuple[tuple[nn.Module, Projection], ...]

    def __call__(self, module: nn.Module, style: Any, x: Tensor) -> Tensor:
        parameters = []
        for each, layer in ((module, self.layer), *self.later):
            # A hook, or a border of its own, may give a layer another input.
            if each is module or not (_stands_apart(module) or _stands_apart(each)):
                parameters += [getattr(each, layer.weight), getattr(each, layer.bias) if layer.bias else None]
        return self.step(None if style is None else style.key, x, *parameters)


def _stands_apart(module: nn.Module) -> bool:
    return has_users_hooks(private.hook_tables(module).values()) or hasattr(module, "_parallel_has_border")


class _Ahead:
    """The outputs that a layer has computed for later ones. They are kept no longer than their input lives."""

    def __init__(self, x: Tensor, parameters: Sequence[Any], outputs: Sequence[Tensor]) -> None:
        pairs = list(zip(parameters[::2], parameters[1::2], strict=True))
        held = self.held = {id(pair[0]): (pair, _facts(x, *pair), y) for pair, y in zip(pairs, outputs, strict=True)}
        self.input = weakref.ref(x, lambda _: held.clear())

    def take(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        if self.input() is not x or id(weight) not in self.held:
            return None
        _, facts, y = self.held.pop(id(weight))
        return y if facts == _facts(x, weight, bias) else None


def _facts(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Any, ...]:
    versions = [version_of(each) for each in (x, weight, bias) if each is not None]
    return id(bias), versions, torch.is_grad_enabled(), _autocast_dtype(x), private.backward_pass()


def _autocast_dtype(x: Tensor) -> torch.dtype | None:
    device = x.device.type
    is_cast = device != "meta" and torch.is_autocast_enabled(device) and x.dtype != torch.float64
    return torch.get_autocast_dtype(device) if is_cast else None


_ahead: list[_Ahead] = []


@dataclass(frozen=True)
class _Multiply(Step):
    product: Product
    out_dim: int
    gradient: torch.dtype | None
    waits: Waits = None

    def run(self, key: str | None, x: Tensor, *parameters: Any) -> Tensor:
        """`key` is that of the layer's style. `parameters` are its weight and bias, then those of later layers."""
        style: Any = key and step_of(key)
        weight, bias = parameters[:2]
        y = _ahead[0].take(x, weight, bias) if _ahead else None
        if y is None:
            parameters = parameters[:2] if x.is_inference() else parameters  # Nothing would tell of a write.
            outputs = self._outputs(style, x, parameters[::2], parameters[1::2])
            if outputs is None and style:
                return style.run(x, weight, bias, None)
            if outputs is None:
                return F.linear(x, weight.t() if self.out_dim else weight, bias)
            y, *later = outputs
            if later:
                _ahead[:] = [_Ahead(x, parameters[2:], later)]
        return style.leave(y, weight) if isinstance(style, Columns) else y

    def _outputs(self, style: Any, x: Tensor, weights: Sequence[Any], biases: Sequence[Any]) -> Sequence[Tensor] | None:
        """None where the ordinary way is as good, or has an error to raise."""
        dtype = _autocast_dtype(x) or x.dtype
        is_usual = x.ndim > 1 and x.is_floating_point() and x.layout is torch.strided and not x.is_nested
        if not is_usual or any((_autocast_dtype(weight) or weight.dtype) != dtype for weight in weights):
            return None
        if not all(weight.ndim == 2 and isinstance(weight, DTensor) == bool(style) for weight in weights):
            return None
        if style is not None and not style.fits(weights[0]):
            return None
        if isinstance(style, Rows):
            return self._rows(style, x, weights[0], biases[0], dtype)
        if x.shape[-1] != weights[0].shape[1 - self.out_dim]:
            return None
        if isinstance(style, Columns):
            return self._columns(style, x, weights, biases, dtype)
        return None if isinstance(x, DTensor) else self._alone(x, weights, biases, dtype)

    def _apply(
        self, x: Tensor, weights: Any, biases: Any, dtype: torch.dtype, exchange: Any = None
    ) -> Sequence[Tensor]:
        group, goes_last = self.mesh.group(0) if exchange else None, self.waits == "block" and not exchange
        call = Linears(self.product, weights, self.out_dim, self.gradient, exchange, group, goes_last)
        matrix = x.to(dtype).reshape(math.prod(x.shape[:-1]), x.shape[-1])
        return call(matrix, [None if bias is None else bias.to(dtype) for bias in biases])

    def _alone(self, x: Tensor, weights: Any, biases: Any, dtype: torch.dtype) -> list[Tensor]:
        return [private.unsafe_view(y, (*x.shape[:-1], y.shape[1])) for y in self._apply(x, weights, biases, dtype)]

    def _columns(self, style: Columns, x: Tensor, weights: Any, biases: Any, dtype: torch.dtype) -> list[Tensor] | None:
        way, ranks = move_of(x, self.mesh, style.given, WHOLE), self.mesh.size()
        dim = _split_positions(way, way.source)
        if dim is None and type(self.product) is Product and self.waits != "action":
            return None
        biases = [None if bias is None else move_of(bias, self.mesh, WHOLE, None)(bias, True) for bias in biases]
        if dim is None:
            return self._alone(twin_of(x, self.mesh, style.given, id(weights[0]))[0], weights, biases, dtype)
        own = move_of(x, self.mesh, style.given, None)(x, True)
        outputs = self._apply(own, weights, biases, dtype, "gather")
        by_rank = [y.view(ranks, *own.shape[:-1], y.shape[1]).movedim(0, dim) for y in outputs]
        return [y.contiguous().flatten(dim, dim + 1) for y in by_rank]

    def _rows(self, style: Rows, x: Tensor, weight: Any, bias: Any, dtype: torch.dtype) -> list[Tensor] | None:
        shape = (*x.shape[:-1], weight.shape[self.out_dim])
        way, ranks = style.way_out(shape, dtype), self.mesh.size()
        dim = _split_positions(way, way.target)
        if dim is None and type(self.product) is Product and self.waits != "action":
            return None
        x, plain = style.enter(x, weight), style.plain and way.can_be_plain
        if dim is None:
            (term,) = self._alone(x, [weight], [None], dtype)
            if bias is not None:  # One rank adds it, so that the sum holds it once.
                term = term + (local_replica(bias, self.mesh) * (self.mesh.get_local_rank() == 0)).to(dtype)
            return [move_of(term, self.mesh, PENDING, style.wanted)(term, plain)]
        by_rank = x.unflatten(dim, (ranks, x.shape[dim] // ranks)).movedim(dim, 0)
        (y,) = self._apply(
            by_rank, [weight], [None if bias is None else local_replica(bias, self.mesh)], dtype, "scatter"
        )
        return [way.stay(private.unsafe_view(y, way.target.local_shape), plain)]


def _split_positions(way: Move, layout: Any) -> int | None:
    """The dim of positions that the layout gives the ranks in equal runs, if it does."""
    placement = layout.placements[0]
    if not (isinstance(placement, Shard) and placement.is_contiguous and can_be_plain(layout)):
        return None
    return placement.dim if placement.dim < len(layout.shape) - 1 and 0 not in layout.shape else None
