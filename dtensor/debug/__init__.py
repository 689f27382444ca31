"""Shows what sharded code communicates, what it runs, and where its data lies."""

from shardmesh.dtensor.debug.communication import CommDebugMode

__all__ = ["CommDebugMode"]
