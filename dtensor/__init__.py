"""Device meshes and the tensors that are sharded over them."""

# `tensor` comes first: it and `boundary` import each other, and only this order resolves.
from shardmesh.dtensor.tensor import DTensor  # isort: skip
from shardmesh.dtensor import compiling, dispatch, emptied, profiling, rules  # noqa: F401  (for what they register)
from shardmesh.dtensor.distribute import distribute_module, distribute_tensor
from shardmesh.dtensor.factories import empty, full, ones, rand, randn, zeros
from shardmesh.dtensor.fallback import GatherError, GatherWarning, strict
from shardmesh.dtensor.generators import manual_seed
from shardmesh.dtensor.local_map import local_map
from shardmesh.dtensor.mesh import DeviceMesh, init_device_mesh
from shardmesh.dtensor.notation import Meta, factors
from shardmesh.dtensor.placements import LayoutError, Partial, Placement, Replicate, Shard
from shardmesh.dtensor.registry import rule

__all__ = [
    "DTensor",
    "DeviceMesh",
    "GatherError",
    "GatherWarning",
    "LayoutError",
    "Meta",
    "Partial",
    "Placement",
    "Replicate",
    "Shard",
    "distribute_module",
    "distribute_tensor",
    "empty",
    "factors",
    "full",
    "init_device_mesh",
    "local_map",
    "manual_seed",
    "ones",
    "rand",
    "randn",
    "rule",
    "strict",
    "zeros",
]
