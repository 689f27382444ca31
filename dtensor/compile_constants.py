"""Lets `torch.compile` treat meshes and placements as constants, so that it can trace code that handles them.

Dynamo records a DTensor's methods as single nodes. AOTAutograd then runs them and our dispatch on fake local tensors,
so the graph that Inductor sees holds only local ops and collectives.
"""

from __future__ import annotations

from typing import Any

from shardmesh.dtensor.dynamo import compile_as_constant
from shardmesh.dtensor.mesh import DeviceMesh, mesh_with_key
from shardmesh.dtensor.placements import Partial, Replicate, Shard

_PLACEMENT = "is_shard is_replicate is_partial __eq__ __ne__"


def _placement_source(placement: Any) -> tuple[str, dict[str, Any]]:
    # PyTorch's classes of the same names may be in the same graph.
    name = f"shardmesh_{type(placement).__name__}"
    return f"shardmesh_{placement!r}", {name: type(placement)}


def _mesh_source(mesh: DeviceMesh) -> tuple[str, dict[str, Any]]:
    return f"shardmesh_mesh({mesh._key!r})", {"shardmesh_mesh": mesh_with_key}


compile_as_constant(Shard, _placement_source, f"{_PLACEMENT} dim block groups order blocks unit local_size")
compile_as_constant(Replicate, _placement_source, _PLACEMENT)
compile_as_constant(Partial, _placement_source, f"{_PLACEMENT} reduce_op")
compile_as_constant(
    DeviceMesh,
    _mesh_source,
    "device_type device mesh_dim_names shape ndim size get_rank get_local_rank get_coordinate "
    "__getitem__ __eq__ __ne__",
)
