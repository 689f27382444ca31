"""Turning parameters into DTensors, so that tied ones stay tied."""

from __future__ import annotations

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from shardmesh.dtensor import DeviceMesh, DTensor, Placement, distribute_tensor
from shardmesh.dtensor.parameters.replacement import adopt_replacement
from shardmesh.parallel.errors import PlanError

# What each original parameter became. An entry lasts while some module still holds the original, which is how
# a tied weight stays tied even if its modules are parallelized by separate calls.
_successors = WeakIdKeyDictionary()


def distribute(module: nn.Module, name: str, mesh: DeviceMesh, placement: Placement, source: int | None) -> None:
    """Replace one parameter by a DTensor. A tied parameter keeps the placement that it was given first."""
    original = getattr(module, name)
    if isinstance(original, DTensor):
        if original.device_mesh != mesh:
            raise PlanError(
                f"{type(module).__name__}.{name} is already sharded on {original.device_mesh}; "
                "call parallelize_module before fully_shard, and with one mesh"
            )
        return
    successor = _successors.get(original)
    if successor is None or successor.device_mesh != mesh:
        data = distribute_tensor(original.detach(), mesh, [placement], src_data_rank=source)
        successor = _successors[original] = nn.Parameter(data, requires_grad=original.requires_grad)
    setattr(module, name, successor)
    adopt_replacement(module, successor, original)
