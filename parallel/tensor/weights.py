"""A style for modules that multiply by their own weights, as stacked experts do, and so have no layers to style."""

from __future__ import annotations

from functools import partial

from torch import nn

from shardmesh.dtensor import DeviceMesh, Replicate, Shard
from shardmesh.parallel.tensor.carry import WHOLE
from shardmesh.parallel.tensor.entry import Convert
from shardmesh.parallel.tensor.forward import forward_between, replace_forward
from shardmesh.parallel.tensor.parameters import distribute
from shardmesh.parallel.tensor.styles import ParallelStyle, check_unstyled


class _SplitWeights(ParallelStyle):
    """Cut the named parameters, and run the module's own forward on DTensors. It takes and returns whole tensors.

    Any cut is right. Where it follows the hidden features, there is one all-reduce in each direction.
    """

    _replaces_forward = True
    input_layouts = (Replicate(),)

    def __init__(self, *, placements: dict[str, Shard]) -> None:
        self.placements = placements

    def _check(self, module: nn.Module, device_mesh: DeviceMesh) -> None:
        check_unstyled(module, device_mesh)

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        self._check(module, device_mesh)
        for name, placement in self.placements.items():
            distribute(module, name, device_mesh, placement, self.src_data_rank)
        enter, leave = (Convert(device_mesh, WHOLE, WHOLE, plain) for plain in (False, True))
        replace_forward(module, self, device_mesh, partial(forward_between, module.forward, enter, leave))
        return module
