"""A whole training step as one CUDA graph: `replay` records and runs it, `conditions` says when that is right."""

from shardmesh.parallel.graphs.replay import capture

__all__ = ["capture"]
