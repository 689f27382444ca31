"""Strategies that put Lightning's `Trainer` and `Fabric` on any mesh."""

from shardmesh.integrations.lightning.fabric import FabricStrategy
from shardmesh.integrations.lightning.trainer import TrainerStrategy

__all__ = ["FabricStrategy", "TrainerStrategy"]
