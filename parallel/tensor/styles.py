"""The styles that split a layer's weights, and the base class of all styles."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from shardmesh.dtensor import DeviceMesh, Partial, Placement, Replicate, Shard
from shardmesh.parallel.tensor.carry import WHOLE, is_even
from shardmesh.parallel.tensor.entry import Convert
from shardmesh.parallel.tensor.errors import PlanError
from shardmesh.parallel.tensor.forward import forward_between, is_styled, replace_forward
from shardmesh.parallel.tensor.layers import Projection, projection
from shardmesh.parallel.tensor.linear import Columns, Rows
from shardmesh.parallel.tensor.lookup import Lookup, look_up, only_looks_up
from shardmesh.parallel.tensor.parameters import distribute
from shardmesh.parallel.tensor.step import Step
from shardmesh.parallel.torch_private import table_of


class ParallelStyle(ABC):
    """How to parallelize one module. A style of your own implements `_apply`."""

    src_data_rank: int | None = 0
    _replaces_forward = False  # A module can have only one style that does.

    @abstractmethod
    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        """Change the module in place and return it."""

    def _check(self, module: nn.Module, device_mesh: DeviceMesh) -> None:  # noqa: B027
        """Raise if the style does not fit. A whole plan is checked before any of it is applied."""

    def __repr__(self) -> str:
        """The call that would make this style, if its attributes are named as its arguments are."""
        shown = []
        for name, parameter in inspect.signature(type(self)).parameters.items():
            value = getattr(self, name, parameter.default)
            value = value[0] if isinstance(value, tuple) and len(value) == 1 and value[0] is not None else value
            if value is not parameter.default and value not in ((), {}):
                shown.append(f"{name}={value!r}")
        return f"{type(self).__name__}({', '.join(shown)})"


def checked_placement(placement: Any, argument: str) -> Placement:
    if not isinstance(placement, Shard | Replicate | Partial):
        raise TypeError(f"{argument} takes one Shard, Replicate or Partial of shardmesh.dtensor; got {placement!r}")
    return placement


def check_mesh(mesh: DeviceMesh) -> None:
    if mesh.ndim != 1:
        example = (mesh.mesh_dim_names or ("tp",))[-1]
        raise PlanError(f"a style needs a mesh of one axis, but got {mesh}; pass a slice such as mesh[{example!r}]")


def check_unstyled(module: nn.Module, mesh: DeviceMesh) -> None:
    check_mesh(mesh)
    if is_styled(module):
        raise PlanError(f"this {type(module).__name__} already has {module._parallel_style}; give it one such style")


def _project(module: nn.Module, step: Step, weight: str, bias: str | None, /, *args: Any, **kwargs: Any) -> Any:
    (x,) = args or kwargs.values()
    # Read at each call: `fully_shard` and `load_state_dict` put other parameters in the module.
    if torch.compiler.is_dynamo_compiling():
        return step(x, getattr(module, weight), getattr(module, bias) if bias else None, None)
    table = table_of(module, weight)
    return step.run(x, table[weight], table[bias] if bias else None, id(module))


class _SplitLayer(ParallelStyle):
    """What the column- and row-parallel styles share."""

    _replaces_forward = True
    _splits_output: bool

    def __init__(self, input_layouts: Placement, output_layouts: Placement, use_local_output: bool) -> None:
        self.input_layouts = (checked_placement(input_layouts, "input_layouts"),)
        self.output_layouts = (checked_placement(output_layouts, "output_layouts"),)
        self.use_local_output = use_local_output
        for placement in (input_layouts, output_layouts):
            if placement.is_partial() and not placement.is_partial("sum"):
                raise PlanError(f"{type(self).__name__} cannot take or give {placement!r}; use Partial('sum')")

    @property
    def _features(self) -> Shard:
        """How the features are cut. The style's own placement says so if it has blocks or groups."""
        (placement,) = self.output_layouts if self._splits_output else self.input_layouts
        if isinstance(placement, Shard) and placement.dim == -1:
            return placement
        return Shard(-1)

    @property
    def _keeps_features_split(self) -> bool:
        """Whether the output is the shard that each rank computed. Shard(2) may be that too, for all that is known."""
        return self._splits_output and self.output_layouts[0].is_shard()

    def _layer(self, module: nn.Module) -> Projection:
        found = projection(module)
        if found is not None:
            return found
        if isinstance(module, nn.Linear | nn.Embedding) and "weight" in dict(module.named_parameters(recurse=False)):
            bias = "bias" if isinstance(getattr(module, "bias", None), nn.Parameter) else None
            return Projection("weight", bias, int(isinstance(module, nn.Embedding)))
        inner = [name for name, child in module.named_modules() if name and isinstance(child, nn.Linear)]
        advice = f"; name the layers in it instead, such as {inner[0]!r}" if inner else ""
        raise PlanError(
            f"{type(self).__name__} cannot split a {type(module).__name__}: it takes nn.Linear, nn.Embedding and "
            f"modules that only compute x @ weight + bias, with the weight as a parameter of their own{advice}"
        )

    def _split_dim(self, layer: Projection) -> int:
        return layer.out_dim if self._splits_output else 1 - layer.out_dim

    def _size(self, module: nn.Module) -> int:
        layer = self._layer(module)
        return getattr(module, layer.weight).shape[self._split_dim(layer)]

    def _check(self, module: nn.Module, device_mesh: DeviceMesh) -> None:
        check_unstyled(module, device_mesh)
        size, features = self._size(module), self._features
        if size % features.unit:
            raise PlanError(f"{features!r} needs a multiple of {features.unit} features, but the layer has {size}")

    def _is_uneven(self, module: nn.Module, device_mesh: DeviceMesh) -> bool:
        return not is_even(self._features, self._size(module), device_mesh.size())

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        self._check(module, device_mesh)
        layer, by_columns = self._layer(module), self._splits_output
        (given,), (wanted,), plain = self.input_layouts, self.output_layouts, self.use_local_output
        # In the form that layouts hold it, so that a call finds at a glance that there is nothing to move.
        features = self._features.simplest([self._size(module)], device_mesh.size())
        if by_columns and wanted == self._features:
            wanted, plain = features, plain and not self._is_uneven(module, device_mesh)
        elif not by_columns and given == self._features:
            given = features
        if projection(module) is not None:
            kind = Columns if by_columns else Rows
            step = kind(device_mesh, given, wanted, plain, features, layer.out_dim)
            forward = partial(_project, module, step, layer.weight, layer.bias)
        else:  # An embedding, or a subclass with a forward of its own: it runs on DTensors.
            is_split = not by_columns and not isinstance(module, nn.Embedding)
            enter = Convert(device_mesh, given, features if is_split else WHOLE, False)
            forward = partial(forward_between, module.forward, enter, Convert(device_mesh, WHOLE, wanted, plain))
            if not by_columns and only_looks_up(module) and features == Shard(-1):
                forward = partial(look_up, module, Lookup(device_mesh, given, wanted, plain), forward)
        source = self.src_data_rank
        distribute(module, layer.weight, device_mesh, replace(features, dim=self._split_dim(layer)), source)
        if layer.bias:
            distribute(module, layer.bias, device_mesh, replace(features, dim=0) if by_columns else WHOLE, source)
        replace_forward(module, self, device_mesh, forward)
        return module


class ColwiseParallel(_SplitLayer):
    """Split a linear layer or an embedding by its output features.

    Layers that read the same input share one gather of it, and one reduction of its gradient.

    Args:
        input_layouts: How a plain input is placed; `Replicate()` by default. A DTensor knows its own placement.
        output_layouts: How to place the output; `Shard(-1)` by default. The `block` and `groups` of a `Shard(-1)`
            cut the weight too: `Shard(-1, block=head_dim, groups=3)` keeps whole heads of a fused QKV weight.
        use_local_output: Return a plain tensor. Uneven shards are returned as DTensors all the same.
    """

    _splits_output = True

    def __init__(
        self,
        *,
        input_layouts: Placement | None = None,
        output_layouts: Placement | None = None,
        use_local_output: bool = True,
    ) -> None:
        super().__init__(input_layouts or Replicate(), output_layouts or Shard(-1), use_local_output)


class RowwiseParallel(_SplitLayer):
    """Split a linear layer by its input features, or an embedding by its vocabulary, and sum the ranks' outputs.

    Args:
        input_layouts: How a plain input is placed; `Shard(-1)` by default, whose `block` and `groups` cut the weight
            too. An embedding that is given all the indices needs `Replicate()`.
        output_layouts: How to place the output; `Replicate()` by default, `Shard(1)` for sequence parallelism.
        use_local_output: Return a plain tensor. Uneven shards are returned as DTensors all the same.
    """

    _splits_output = False

    def __init__(
        self,
        *,
        input_layouts: Placement | None = None,
        output_layouts: Placement | None = None,
        use_local_output: bool = True,
    ) -> None:
        super().__init__(input_layouts or Shard(-1), output_layouts or Replicate(), use_local_output)
