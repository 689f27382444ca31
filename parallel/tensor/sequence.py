"""Sequence parallelism: a module with replicated parameters runs on each rank's part of the sequence."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from shardmesh.dtensor import DeviceMesh, DTensor, Placement, Shard
from shardmesh.dtensor.layout import Layout
from shardmesh.parallel.tensor import private
from shardmesh.parallel.tensor.carry import WHOLE, carry, layout_of, placed
from shardmesh.parallel.tensor.entry import Convert, hand_over
from shardmesh.parallel.tensor.errors import PlanError
from shardmesh.parallel.tensor.layers import works_on_shards
from shardmesh.parallel.tensor.parameters import distribute, sum_gradients_together
from shardmesh.parallel.tensor.step import Step
from shardmesh.parallel.tensor.styles import (
    ParallelStyle,
    check_unstyled,
    checked_placement,
    forward_between,
    replace_forward,
)


class SequenceParallel(ParallelStyle):
    """Run a norm, a dropout or any other module on an input that is split along the sequence.

    The parameters are replicated. Their gradients are summed when the backward pass ends, all in one all-reduce.
    Dropout draws the mask that one device would.

    Args:
        sequence_dim: The dim to split.
        use_local_output: Return a plain tensor. Uneven shards are returned as DTensors all the same.
        input_layouts: How a plain input is placed; split along the sequence by default.
        output_layouts: How to place the output; split along the sequence by default.
    """

    _replaces_forward = True

    def __init__(
        self,
        *,
        sequence_dim: int = 1,
        use_local_output: bool = False,
        input_layouts: Placement | None = None,
        output_layouts: Placement | None = None,
    ) -> None:
        self._split = Shard(sequence_dim)
        self.sequence_dim, self.use_local_output = sequence_dim, use_local_output
        self.input_layouts = (checked_placement(input_layouts or self._split, "input_layouts"),)
        self.output_layouts = (checked_placement(output_layouts or self._split, "output_layouts"),)
        if self.input_layouts[0].is_partial() or self.output_layouts[0].is_partial():
            raise PlanError("SequenceParallel takes and gives Shard or Replicate; pass a pending sum as a DTensor")

    def _check(self, module: nn.Module, device_mesh: DeviceMesh) -> None:
        check_unstyled(module, device_mesh)

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        self._check(module, device_mesh)
        (given,), (wanted,) = self.input_layouts, self.output_layouts
        enter = _Split(device_mesh, given, self._split)
        leave = (
            _Split(device_mesh, WHOLE, self._split, self.use_local_output)
            if wanted == self._split
            else Convert(device_mesh, WHOLE, wanted, self.use_local_output)
        )
        forward = partial(forward_between, module.forward, enter, leave)
        shards = _OnShards(device_mesh, given, wanted, self.use_local_output, self._split)
        features = _features_if_local(module)
        if features:
            forward = partial(_forward_on_shards, module, shards, features, forward)
        for owner in module.modules():
            for name, _ in list(owner.named_parameters(recurse=False, remove_duplicate=False)):
                distribute(owner, name, device_mesh, WHOLE, self.src_data_rank)
        sum_gradients_together(module)
        replace_forward(module, self, forward)
        return module


def _features_if_local(module: nn.Module) -> int:
    """How many last dims a norm combines, or 0 for a module that needs to see the global tensor."""
    if "forward" in vars(module) or next(module.children(), None) is not None:
        return 0
    if type(module).forward in (nn.LayerNorm.forward, nn.RMSNorm.forward):
        return len(module.normalized_shape)  # type: ignore[arg-type]
    weight = next(module.parameters(), None)
    return 1 if weight is not None and weight.ndim and works_on_shards(module, weight.shape[-1], weight.dtype) else 0


def _split_like(source: Layout, split: Shard) -> Placement:
    """A tensor that is split along the right dim already stays as it is, even if it is cut in blocks of heads."""
    held = source.placements[0]
    return held if isinstance(held, Shard) and split.dim in (held.dim, held.dim - len(source.shape)) else split


@dataclass(frozen=True)
class _Split(Step):
    given: Placement
    split: Shard
    plain: bool = False

    def run(self, x: torch.Tensor) -> torch.Tensor:
        source = layout_of(x, self.mesh, self.given)
        return hand_over(x, source, _split_like(source, self.split), self.plain)


@dataclass(frozen=True)
class _OnShards:
    mesh: DeviceMesh
    given: Placement
    wanted: Placement
    plain: bool
    split: Shard


def _forward_on_shards(
    module: nn.Module, how: _OnShards, features: int, on_dtensors: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """The module's forward on plain tensors, which saves dispatching each of its ops. The compiler saves that too."""
    if torch.compiler.is_compiling() or kwargs or len(args) != 1:
        return on_dtensors(*args, **kwargs)
    (x,) = args
    if not -x.ndim <= how.split.dim < x.ndim or how.split.dim % x.ndim >= x.ndim - features:
        return on_dtensors(x)
    stays = how.plain and how.given is how.split is how.wanted and not isinstance(x, DTensor)
    if not stays:
        source = layout_of(x, how.mesh, how.given)
        split = placed(source, _split_like(source, how.split))
        x = carry(x, source, split, plain=True)
    table = private.own_parameters(module)
    sharded = dict(table)
    try:
        for name, parameter in sharded.items():
            if parameter is not None:
                layout = layout_of(parameter, how.mesh, WHOLE)
                table[name] = carry(parameter, layout, placed(layout, WHOLE), plain=True, pending=True)
        y = type(module).forward(module, x)
    finally:
        table.update(sharded)
    if stays:
        return y
    wanted = split.placements[0] if how.wanted is how.split else how.wanted
    return hand_over(y, Layout.of(how.mesh, split.placements, split.shape, y.dtype), wanted, how.plain)
