"""The styles that split a layer's weights, and the base class of all styles."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from shardmesh.dtensor import DeviceMesh, Partial, Placement, Replicate, Shard, distribute_module
from shardmesh.parallel.analysis.layers import Projection, projection
from shardmesh.parallel.errors import PlanError
from shardmesh.parallel.tensor.forward import forward_between, is_styled, replace_forward
from shardmesh.parallel.tensor.overrides import Place, forward_through, overrides
from shardmesh.parallel.tensor.parameters import distribute
from shardmesh.parallel.tensor.runtime.embedding import Lookup, look_up, only_looks_up
from shardmesh.parallel.tensor.runtime.linear import Columns, Rows
from shardmesh.parallel.tensor.runtime.moves import WHOLE, is_even
from shardmesh.parallel.tensor.runtime.region_input import Convert
from shardmesh.parallel.tensor.runtime.step import Step
from shardmesh.parallel.tensor.safeguards.hooks import Membership, Side
from shardmesh.parallel.torch_private import table_of

Placements = Sequence[Placement]
_PYTORCHS_METHODS = ("_prepare_input_fn", "_prepare_output_fn", "_partition_linear_fn", "_partition_embedding_fn")


class ParallelStyle(ABC):
    """How to parallelize one module. A style of your own implements `_apply`.

    Example:
        >>> class ByChannel(ParallelStyle):
        ...     def _apply(self, module, device_mesh):
        ...         module.weight = nn.Parameter(distribute_tensor(module.weight, device_mesh, [Shard(0)]))
        ...         return module
        >>> norm = parallelize_module(nn.RMSNorm(8), mesh, ByChannel())
        >>> print(norm.weight.to_local().shape, norm(torch.ones(2, 8)).shape)
        torch.Size([4]) torch.Size([2, 8])
    """

    src_data_rank: int | None = 0
    _replaces_forward = False  # A module can have only one style that does.
    _membership: Membership | None = None  # Set by `auto_plan`, for the layers of a region on plain tensors.

    @abstractmethod
    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        """Change the module in place and return it."""

    def _check(self, module: nn.Module, device_mesh: DeviceMesh) -> None:  # noqa: B027
        """Raise if the style does not fit. A whole plan is checked before any of it is applied."""

    def _sides(self: Any, module: nn.Module, device_mesh: DeviceMesh) -> tuple[Side, Side]:
        """For a style that replaces the forward: how its plain input and output are placed."""
        return Side(device_mesh, self.input_layouts[0]), Side(device_mesh, self.output_layouts[0])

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
        if hasattr(module, "_parallel_matmul"):
            return module._parallel_matmul(module, step, x)  # type: ignore[operator]
        return step(x, getattr(module, weight), getattr(module, bias) if bias else None, None)
    if (matmul := module.__dict__.get("_parallel_matmul")) is not None:
        return matmul(module, step, x)
    table = table_of(module, weight)
    try:
        parameters = table[weight], table[bias] if bias else None
    except KeyError:  # It has been pruned or parametrized since.
        parameters = getattr(module, weight), getattr(module, bias) if bias else None
    return step.run(x, *parameters, id(module))


class _SplitLayer(ParallelStyle):
    """What the column- and row-parallel styles share."""

    _replaces_forward = True
    _splits_output: bool

    def __init__(self, input_layouts: Placement, output_layouts: Placement, use_local_output: bool) -> None:
        self.input_layouts = (checked_placement(input_layouts, "input_layouts"),)
        self.output_layouts = (checked_placement(output_layouts, "output_layouts"),)
        self.use_local_output = use_local_output
        self.desired_input_layouts: Placements = (WHOLE if self._splits_output else self._features,)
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

    def _cut(self, module: nn.Module, device_mesh: DeviceMesh) -> Shard:
        """The features in the form that layouts hold, so that a call finds at a glance that nothing has to move."""
        return self._features.simplest([self._size(module)], device_mesh.size())

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        self._check(module, device_mesh)
        is_table = isinstance(module, nn.Embedding)
        partition = self._partition_embedding_fn if is_table else self._partition_linear_fn
        if not overrides(self, *_PYTORCHS_METHODS):
            forward = self._forward(module, device_mesh)
            partition("", module, device_mesh)
            replace_forward(module, self, device_mesh, forward)
            return module
        desired = (WHOLE,) if is_table else self.desired_input_layouts
        prepare_input = partial(self._prepare_input_fn, self.input_layouts, desired)
        prepare_output = partial(self._prepare_output_fn, self.output_layouts, self.use_local_output)
        distribute_module(module, device_mesh, partition)
        forward = partial(forward_through, module.forward, prepare_input, prepare_output, module, device_mesh)
        replace_forward(module, self, device_mesh, forward, is_overridden=True)
        return module

    def _sides(self, module: nn.Module, device_mesh: DeviceMesh) -> tuple[Side, Side]:
        inputs, outputs = super()._sides(module, device_mesh)
        if self._splits_output or isinstance(module, nn.Embedding) or inputs.placement != self._features:
            return inputs, outputs
        size = self._size(module)
        width = sum(map(len, self._features.ranges(size, device_mesh.size(), device_mesh.get_local_rank())))
        return replace(inputs, size=size, width=width), outputs

    def _forward(self, module: nn.Module, device_mesh: DeviceMesh) -> Callable[..., Any]:
        layer, by_columns, features = self._layer(module), self._splits_output, self._cut(module, device_mesh)
        (given,), (wanted,), plain = self.input_layouts, self.output_layouts, self.use_local_output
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
        return forward

    def _partition_linear_fn(self, name: str, module: nn.Module, device_mesh: DeviceMesh) -> None:
        """Split the layer's parameters. Of a layer's children, only those that are layers themselves have any."""
        if name and not isinstance(module, nn.Linear | nn.Embedding):
            return
        layer, features, source = self._layer(module), self._cut(module, device_mesh), self.src_data_rank
        distribute(module, layer.weight, device_mesh, replace(features, dim=self._split_dim(layer)), source)
        if layer.bias:
            placement = replace(features, dim=0) if self._splits_output else WHOLE
            distribute(module, layer.bias, device_mesh, placement, source)

    _partition_embedding_fn = _partition_linear_fn

    @staticmethod
    def _prepare_input_fn(
        input_layouts: Placements, desired_input_layouts: Placements, mod: nn.Module, inputs: Any, device_mesh: Any
    ) -> Any:
        """The first input, as a DTensor."""
        return Place(device_mesh, input_layouts[0], desired_input_layouts[0], False)(inputs[0])

    @staticmethod
    def _prepare_output_fn(
        output_layouts: Placements, use_local_output: bool, mod: nn.Module, outputs: Any, device_mesh: Any
    ) -> Any:
        return Place(device_mesh, WHOLE, output_layouts[0], use_local_output)(outputs)


class ColwiseParallel(_SplitLayer):
    """Split a linear layer or an embedding by its output features.

    Layers that read the same input share one gather of it, and one reduction of its gradient.

    Args:
        input_layouts: How a plain input is placed; `Replicate()` by default. A DTensor knows its own placement.
        output_layouts: How to place the output; `Shard(-1)` by default. The `block` and `groups` of a `Shard(-1)`
            cut the weight too: `Shard(-1, block=head_dim, groups=3)` keeps whole heads of a fused QKV weight.
        use_local_output: Return a plain tensor. Uneven shards are returned as DTensors all the same.

    Example:
        >>> layer = parallelize_module(nn.Linear(4, 6), mesh, ColwiseParallel())
        >>> print(layer.weight.to_local().shape)
        torch.Size([3, 4])
        >>> print(layer(torch.ones(5, 4)).shape)  # This rank's 3 of the 6 features.
        torch.Size([5, 3])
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

    Example:
        >>> layer = parallelize_module(nn.Linear(6, 4), mesh, RowwiseParallel())
        >>> print(layer.weight.to_local().shape)
        torch.Size([4, 3])
        >>> print(layer(torch.ones(5, 3)).shape)  # From this rank's 3 of the 6 features, the whole sum.
        torch.Size([5, 4])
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
