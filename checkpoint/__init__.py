"""Sharded checkpoints that load on any mesh."""

from shardmesh.checkpoint.api import async_save, load, save
from shardmesh.checkpoint.checkpointer import Checkpointer
from shardmesh.checkpoint.errors import CheckpointError, DamagedCheckpointError
from shardmesh.checkpoint.huggingface.exporting import export_pretrained
from shardmesh.checkpoint.huggingface.importing import load_pretrained
from shardmesh.checkpoint.state.tree import Stateful
from shardmesh.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)

__all__ = [
    "CheckpointError",
    "Checkpointer",
    "DamagedCheckpointError",
    "StateDictOptions",
    "Stateful",
    "async_save",
    "export_pretrained",
    "get_model_state_dict",
    "get_optimizer_state_dict",
    "get_state_dict",
    "load",
    "load_pretrained",
    "save",
    "set_model_state_dict",
    "set_optimizer_state_dict",
    "set_state_dict",
]
