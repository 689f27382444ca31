"""Shows what sharded code communicates, what it runs, and where its data lies."""

from shardmesh.dtensor.debug.communication import CommDebugMode
from shardmesh.dtensor.debug.drawing import visualize_sharding
from shardmesh.dtensor.debug.tree import DebugMode

__all__ = ["CommDebugMode", "DebugMode", "visualize_sharding"]
