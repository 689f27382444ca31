"""Sharded checkpoints that load on any mesh."""

from shardmesh.checkpoint.api import async_save, load, save
from shardmesh.checkpoint.errors import CheckpointError, DamagedCheckpointError
from shardmesh.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from shardmesh.checkpoint.tree import Stateful

__all__ = [
    "CheckpointError",
    "DamagedCheckpointError",
    "StateDictOptions",
    "Stateful",
    "async_save",
    "get_model_state_dict",
    "get_optimizer_state_dict",
    "get_state_dict",
    "load",
    "save",
    "set_model_state_dict",
    "set_optimizer_state_dict",
    "set_state_dict",
]
