"""TRL's trainers on any mesh."""

from shardmesh.integrations.trl.trainers import DPOTrainer, GRPOTrainer, SFTTrainer

__all__ = ["DPOTrainer", "GRPOTrainer", "SFTTrainer"]
