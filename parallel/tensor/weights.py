"""A style for modules that multiply by their own weights, as stacked experts do, and so have no layers to style."""

from __future__ import annotations

from functools import partial

from torch import nn

from shardmesh.dtensor import DeviceMesh, Replicate, Shard
from shardmesh.parallel.errors import PlanError
from shardmesh.parallel.tensor.forward import forward_between, replace_forward
from shardmesh.parallel.tensor.parameters import distribute
from shardmesh.parallel.tensor.runtime.moves import WHOLE
from shardmesh.parallel.tensor.runtime.region_input import Convert
from shardmesh.parallel.tensor.styles import ParallelStyle, check_unstyled


class ParameterParallel(ParallelStyle):
    """Split the named parameters, and run the module's own forward on DTensors. It takes and returns whole tensors.

    Any split is right. Where it follows the hidden features of an MLP, there is one all-reduce in each direction.

    Args:
        placements: A `Shard` for each parameter to split, by its name in the module.

    Example:
        >>> conv = parallelize_module(nn.Conv1d(2, 6, 3), mesh, ParameterParallel(placements={"weight": Shard(0)}))
        >>> print(conv.weight.to_local().shape, conv(torch.ones(1, 2, 5)).shape)
        torch.Size([3, 2, 3]) torch.Size([1, 6, 3])
    """

    _replaces_forward = True
    input_layouts = output_layouts = (Replicate(),)
    use_local_output = True

    def __init__(self, *, placements: dict[str, Shard]) -> None:
        if not isinstance(placements, dict) or not all(isinstance(each, Shard) for each in placements.values()):
            raise TypeError(f"placements takes a dict from parameters' names to Shards; got {placements!r}")
        self.placements = dict(placements)

    def _check(self, module: nn.Module, device_mesh: DeviceMesh) -> None:
        check_unstyled(module, device_mesh)
        own = dict(module.named_parameters(recurse=False, remove_duplicate=False))
        for name, placement in self.placements.items():
            if name not in own:
                raise PlanError(f"{type(module).__name__} has no parameter {name!r} of its own, only {list(own)}")
            shape = tuple(own[name].shape)
            if not -len(shape) <= placement.dim < len(shape) or shape[placement.dim] % placement.unit:
                raise PlanError(f"{placement!r} does not fit {type(module).__name__}.{name}, of shape {shape}")

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        self._check(module, device_mesh)
        for name, placement in self.placements.items():
            distribute(module, name, device_mesh, placement, self.src_data_rank)
        enter, leave = (Convert(device_mesh, WHOLE, WHOLE, plain) for plain in (False, True))
        replace_forward(module, self, device_mesh, partial(forward_between, module.forward, enter, leave))
        return module
