"""Sequence parallelism: a module with replicated parameters runs on each rank's part of the sequence."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from shardmesh.dtensor import DeviceMesh, DTensor, Placement, Shard
from shardmesh.dtensor.parameters.replacement import adopting_replacements
from shardmesh.parallel import torch_private as private
from shardmesh.parallel.analysis.layers import works_on_shards
from shardmesh.parallel.errors import PlanError
from shardmesh.parallel.tensor.forward import forward_between, replace_forward
from shardmesh.parallel.tensor.overrides import Place, forward_through, overrides
from shardmesh.parallel.tensor.parameters import distribute
from shardmesh.parallel.tensor.runtime.moves import WHOLE, Move, move_of
from shardmesh.parallel.tensor.runtime.region_input import hand_over
from shardmesh.parallel.tensor.runtime.replicas import local_replica, sum_gradients_together
from shardmesh.parallel.tensor.runtime.step import Step
from shardmesh.parallel.tensor.styles import ParallelStyle, Placements, check_unstyled, checked_placement


class SequenceParallel(ParallelStyle):
    """Run a norm, a dropout or any other module on an input that is split along the sequence.

    The parameters are replicated. Their gradients are summed when the backward pass ends, all in one all-reduce.
    Dropout draws the mask that one device would.

    Args:
        sequence_dim: The dim to split.
        use_local_output: Return a plain tensor. Uneven shards are returned as DTensors all the same.
        input_layouts: How a plain input is placed; split along the sequence by default.
        output_layouts: How to place the output; split along the sequence by default.

    Example:
        >>> norm = parallelize_module(nn.LayerNorm(4), mesh, SequenceParallel())
        >>> y = norm(torch.randn(1, 3, 4))  # This rank's 3 of the 6 positions.
        >>> print(y.shape, y.placements)
        torch.Size([1, 6, 4]) (Shard(dim=1),)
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
        self.sequence_dim, self.use_local_output = sequence_dim, use_local_output
        self.input_layouts = (checked_placement(input_layouts or Shard(sequence_dim), "input_layouts"),)
        self.output_layouts = (checked_placement(output_layouts or Shard(sequence_dim), "output_layouts"),)
        if self.input_layouts[0].is_partial() or self.output_layouts[0].is_partial():
            raise PlanError("SequenceParallel takes and gives Shard or Replicate; pass a pending sum as a DTensor")

    @cached_property  # Not set in `__init__`, since a pickled style may lack it.
    def sequence_sharding(self) -> tuple[Shard]:
        return (Shard(self.sequence_dim),)

    def _check(self, module: nn.Module, device_mesh: DeviceMesh) -> None:
        check_unstyled(module, device_mesh)

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        self._check(module, device_mesh)
        is_overridden = overrides(self, "_prepare_input_fn", "_prepare_output_fn", "_replicate_module_fn")
        forward = (self._overridden_forward if is_overridden else self._forward)(module, device_mesh)
        with adopting_replacements(module):
            for name, owner in module.named_modules():
                self._replicate_module_fn(name, owner, device_mesh)
        sum_gradients_together(module)
        replace_forward(module, self, device_mesh, forward, is_overridden)
        return module

    def _forward(self, module: nn.Module, device_mesh: DeviceMesh) -> Callable[..., Any]:
        (given,), (wanted,) = self.input_layouts, self.output_layouts
        settings = device_mesh, given, wanted, self.use_local_output, self.sequence_sharding[0]
        enter, leave = _Enter(*settings), _Leave(*settings)
        forward = partial(forward_between, module.forward, enter, leave)
        if "forward" not in vars(module) and next(module.children(), None) is None:
            if type(module).forward in (nn.LayerNorm.forward, nn.RMSNorm.forward):
                forward = partial(_torch_norm, module, _Norm(*settings))
            elif works_on_shards(module):
                forward = partial(_own_norm, module, enter, forward)
        return forward

    def _overridden_forward(self, module: nn.Module, device_mesh: DeviceMesh) -> Callable[..., Any]:
        """PyTorch's functions take and give a split sequence; other layouts are converted around them."""
        (given,), (wanted,), plain = self.input_layouts, self.output_layouts, self.use_local_output
        moves_output = wanted != Shard(self.sequence_dim)
        prepare_input = partial(self._prepare_input_fn, self.sequence_sharding)
        prepare_output = partial(self._prepare_output_fn, plain and not moves_output)
        forward = partial(forward_through, module.forward, prepare_input, prepare_output, module, device_mesh)
        enter = Place(device_mesh, given, None, False) if given != Shard(self.sequence_dim) else _unchanged
        leave = Place(device_mesh, self.sequence_sharding[0], wanted, plain) if moves_output else _unchanged
        return partial(forward_between, forward, enter, leave)

    def _replicate_module_fn(self, name: str, module: nn.Module, device_mesh: DeviceMesh) -> None:
        for own, _ in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            distribute(module, own, device_mesh, WHOLE, self.src_data_rank)

    @staticmethod
    def _prepare_input_fn(sequence_sharding: Placements, mod: nn.Module, inputs: Any, device_mesh: Any) -> Any:
        """The first input, as a DTensor."""
        return Place(device_mesh, sequence_sharding[0], sequence_sharding[0], False)(inputs[0])

    @staticmethod
    def _prepare_output_fn(use_local_output: bool, mod: nn.Module, outputs: Any, device_mesh: Any) -> Any:
        return Place(device_mesh, WHOLE, None, use_local_output)(outputs)


def _unchanged(x: torch.Tensor) -> torch.Tensor:
    return x


@dataclass(frozen=True)
class _Positions(Step):
    """From an input placed as `given`, through a split by position, to an output placed as `wanted`."""

    given: Placement
    wanted: Placement
    plain: bool
    split: Shard

    @cached_property
    def stays_plain(self) -> bool:
        return self.plain and self.given == self.split == self.wanted

    def way_in(self, x: torch.Tensor) -> Move:
        """A tensor that is split along the right dim already stays as it is, even if it is cut in blocks of heads."""
        way = move_of(x, self.mesh, self.given, self.split)
        same_dim = way.send is not None and way.held.is_shard(way.wanted.dim)  # type: ignore[attr-defined]
        return move_of(x, self.mesh, self.given, None) if same_dim else way

    def on_shards(
        self, x: torch.Tensor, features: int, function: Callable[..., torch.Tensor], parameters: Iterable[Any]
    ) -> torch.Tensor:
        """`function(shard, *whole parameters)` on plain tensors, if it combines only `features` last dims."""
        dim, ndim = self.split.dim, x.ndim
        is_by_position = 0 <= (dim if dim >= 0 else dim + ndim) < ndim - features
        local = [p if p is None else local_replica(p, self.mesh) for p in parameters] if is_by_position else []
        if is_by_position and self.stays_plain and not isinstance(x, DTensor):
            return function(x, *local)
        way = self.way_in(x)
        way.confirm_even(x)
        if not is_by_position:
            return self.leave(function(way(x, False), *parameters))
        split: Any = way.wanted
        y = function(way(x, True), *local)
        wanted = None if self.wanted == self.split else self.wanted
        return hand_over(y, move_of(y, self.mesh, split, wanted, way.target.shape[split.dim]), self.plain)

    def leave(self, y: torch.Tensor) -> torch.Tensor:
        stays = isinstance(y, DTensor) and self.wanted == self.split
        return hand_over(y, self.way_in(y) if stays else move_of(y, self.mesh, WHOLE, self.wanted), self.plain)


class _Enter(_Positions):
    def run(self, x: torch.Tensor) -> torch.Tensor:
        way = self.way_in(x)
        way.confirm_even(x)
        return way(x, False)


class _Leave(_Positions):
    run = _Positions.leave


class _Norm(_Positions):
    def run(self, x: torch.Tensor, centred: bool, shape: Sequence[int], eps: Any, *parameters: Any) -> torch.Tensor:
        norm: Any = F.layer_norm if centred else F.rms_norm
        return self.on_shards(x, len(shape), lambda x, *weights: norm(x, shape, *weights, eps), parameters)


def _torch_norm(module: Any, step: _Norm, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    (x,) = args or kwargs.values()
    if (weight := private.table_of(module, "weight").get("weight")) is None:
        weight = module.weight  # It is parametrized, or there is none.
    if isinstance(module, nn.LayerNorm):
        return step(x, True, module.normalized_shape, module.eps, weight, module.bias)
    return step(x, False, module.normalized_shape, module.eps, weight)


def _own_norm(
    module: nn.Module, step: _Positions, on_dtensors: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """The module's forward on plain tensors, which saves dispatching each of its ops. The compiler saves that too."""
    if torch.compiler.is_compiling() or kwargs or len(args) != 1:
        return on_dtensors(*args, **kwargs)
    names = [name for name, parameter in module._parameters.items() if parameter is not None]
    table = private.table_of(module, names[0])
    sharded = {name: table[name] for name in names}

    def forward(x: torch.Tensor, *parameters: Any) -> torch.Tensor:
        table.update(zip(sharded, parameters, strict=True))
        try:
            # With a node of its own, the input's gradient is summed in the order of compiled code.
            return type(module).forward(module, x.view_as(x) if x is args[0] else x)
        finally:
            table.update(sharded)

    return step.on_shards(args[0], 1, forward, sharded.values())
