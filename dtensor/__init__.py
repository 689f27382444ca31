"""Device meshes and the tensors that are sharded over them.

The modules that are imported and not exported register themselves with torch or with `DTensor`.
"""

from shardmesh.dtensor import compile_constants, rules  # noqa: F401
from shardmesh.dtensor.autograd import boundary  # noqa: F401
from shardmesh.dtensor.debug import profiling  # noqa: F401
from shardmesh.dtensor.dispatch import dispatcher  # noqa: F401
from shardmesh.dtensor.dispatch.fallback import GatherError, GatherWarning, strict
from shardmesh.dtensor.distribute import distribute_module, distribute_tensor
from shardmesh.dtensor.factories import empty, full, ones, rand, randn, zeros
from shardmesh.dtensor.local_map import local_map
from shardmesh.dtensor.mesh import DeviceMesh, init_device_mesh
from shardmesh.dtensor.parameters import unset_buffers  # noqa: F401
from shardmesh.dtensor.placements import LayoutError, Owner, Partial, Placement, Replicate, Shard
from shardmesh.dtensor.propagation.notation import Meta, factors
from shardmesh.dtensor.propagation.registry import rule
from shardmesh.dtensor.random.generators import manual_seed
from shardmesh.dtensor.strategies import implicit_replication, register_sharding
from shardmesh.dtensor.tensor import DTensor

__all__ = [
    "DTensor",
    "DeviceMesh",
    "GatherError",
    "GatherWarning",
    "LayoutError",
    "Meta",
    "Owner",
    "Partial",
    "Placement",
    "Replicate",
    "Shard",
    "distribute_module",
    "distribute_tensor",
    "empty",
    "factors",
    "full",
    "implicit_replication",
    "init_device_mesh",
    "local_map",
    "manual_seed",
    "ones",
    "rand",
    "randn",
    "register_sharding",
    "rule",
    "strict",
    "zeros",
]
