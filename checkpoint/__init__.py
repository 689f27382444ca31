"""Sharded checkpoints that load on any mesh."""

from shardmesh.checkpoint import format_utils  # noqa: F401
from shardmesh.checkpoint.api import async_save, load, save
from shardmesh.checkpoint.checkpointer import Checkpointer
from shardmesh.checkpoint.errors import CheckpointError, DamagedCheckpointError
from shardmesh.checkpoint.huggingface.exporting import export_pretrained
from shardmesh.checkpoint.huggingface.importing import load_pretrained
from shardmesh.checkpoint.state.optimizers import init_optimizer_state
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
from shardmesh.checkpoint.storages import (
    DefaultLoadPlanner,
    FileSystemReader,
    FileSystemWriter,
    HuggingFaceStorageReader,
    HuggingFaceStorageWriter,
)

# PyTorch's names.
CheckpointException, _init_optim_state = CheckpointError, init_optimizer_state

__all__ = [
    "CheckpointError",
    "CheckpointException",
    "Checkpointer",
    "DamagedCheckpointError",
    "DefaultLoadPlanner",
    "FileSystemReader",
    "FileSystemWriter",
    "HuggingFaceStorageReader",
    "HuggingFaceStorageWriter",
    "StateDictOptions",
    "Stateful",
    "async_save",
    "export_pretrained",
    "get_model_state_dict",
    "get_optimizer_state_dict",
    "get_state_dict",
    "init_optimizer_state",
    "load",
    "load_pretrained",
    "save",
    "set_model_state_dict",
    "set_optimizer_state_dict",
    "set_state_dict",
]
