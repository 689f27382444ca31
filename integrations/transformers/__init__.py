"""transformers' `Trainer` on any mesh."""

from shardmesh.integrations.transformers.trainer import Trainer

__all__ = ["Trainer"]
