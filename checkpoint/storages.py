"""PyTorch's writers, readers and planners. Here each only says where a checkpoint is, or how strict a load is.

Their arguments that tune PyTorch's own format have no effect.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from shardmesh.checkpoint.errors import CheckpointError, listing
from shardmesh.checkpoint.format.index import INDEX_NAME
from shardmesh.checkpoint.huggingface.exporting import export_pretrained
from shardmesh.checkpoint.huggingface.importing import load_pretrained
from shardmesh.checkpoint.io.storage import Location, open_folder
from shardmesh.checkpoint.state.tree import Stateful


@dataclass
class FileSystemWriter:
    """PyTorch's way to name the folder to save in. As `save`'s `storage_writer`, it is `checkpoint_id=path`.

    With `overwrite=False`, a save raises if the folder has a checkpoint.

    Example:
        >>> writer = checkpoint.FileSystemWriter("run", overwrite=False)
        >>> checkpoint.save({"step": 100}, storage_writer=writer)
        >>> try:
        ...     checkpoint.save({"step": 200}, storage_writer=writer)
        ... except checkpoint.CheckpointError as error:
        ...     print(error)
        rank 0: run has a checkpoint already, and the writer has overwrite=False
    """

    path: Location
    single_file_per_rank: bool = True
    sync_files: bool = True
    thread_count: int = 1
    per_thread_copy_ahead: int = 10_000_000
    cache_staged_state_dict: bool = False
    overwrite: bool = True

    def _require_room(self, path: Location) -> None:
        if not self.overwrite and open_folder(path).has(INDEX_NAME):
            raise CheckpointError(f"{path} has a checkpoint already, and the writer has overwrite=False")


@dataclass
class FileSystemReader:
    """PyTorch's way to name the folder to load. As `load`'s `storage_reader`, it is `checkpoint_id=path`.

    Example:
        >>> checkpoint.save({"step": 100}, checkpoint_id="run")
        >>> state = {"step": 0}
        >>> checkpoint.load(state, storage_reader=checkpoint.FileSystemReader("run"))
        >>> print(state)
        {'step': 100}
    """

    path: Location


@dataclass
class HuggingFaceStorageWriter:
    """Makes `save` write the state's tensors whole, to safetensors files like those of `export_pretrained`.

    Example:
        >>> from safetensors.torch import load_file
        >>> state = {"weight": distribute_tensor(torch.arange(4), mesh, [Shard(0)])}
        >>> checkpoint.save(state, storage_writer=checkpoint.HuggingFaceStorageWriter("export"))
        >>> print(load_file("export/model.safetensors"))
        {'weight': tensor([0, 1, 2, 3])}
    """

    path: Location
    fqn_to_index_mapping: dict[str, int] | None = None
    thread_count: int = 1
    save_distributed: bool = False
    enable_consolidation: bool = False
    thread_count_consolidation: int = 1

    def _write(self, state: Any, path: Location, **ranks: Any) -> None:
        export_pretrained(_Tensors(state), path, **ranks)


@dataclass
class HuggingFaceStorageReader:
    """Makes `load` fill the state's tensors from a folder of safetensors, which may have other tensors too.

    Example:
        >>> checkpoint.export_pretrained(nn.LayerNorm(4), "base")
        >>> state = {"weight": zeros(4, device_mesh=mesh, placements=[Shard(0)])}  # The folder has a bias too.
        >>> checkpoint.load(state, storage_reader=checkpoint.HuggingFaceStorageReader("base"))
        >>> print(state["weight"].to_local())
        tensor([1., 1.])
    """

    path: Location
    thread_count: int = 1

    def _read(self, state: Any, path: Location, strict: bool, **ranks: Any) -> None:
        if (missing := load_pretrained(_Tensors(state), path, strict=False, **ranks).missing_keys) and strict:
            raise CheckpointError(f"{path} lacks {listing(missing)}; the other tensors have been loaded")


@dataclass
class DefaultLoadPlanner:
    """PyTorch's way to allow a partial load. As `load`'s `planner`, `allow_partial_load=True` is `strict=False`.

    Example:
        >>> checkpoint.save({"old": torch.ones(2)}, checkpoint_id="run")
        >>> state = {"old": torch.zeros(2), "new": torch.zeros(2)}
        >>> checkpoint.load(state, checkpoint_id="run", planner=checkpoint.DefaultLoadPlanner(allow_partial_load=True))
        >>> print(state)
        {'old': tensor([1., 1.]), 'new': tensor([0., 0.])}
    """

    flatten_state_dict: bool = True
    flatten_sharded_tensors: bool = True
    allow_partial_load: bool = False


class _Tensors(nn.Module):
    """A state's tensors, by their keys joined with dots, as a model's."""

    def __init__(self, state: Any) -> None:
        super().__init__()
        self.tensors = dict(_flattened(state, ""))

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:  # type: ignore[override]
        return dict(self.tensors)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> None:  # type: ignore[override]
        """They are filled in place."""


def _flattened(value: Any, key: str) -> Iterator[tuple[str, Tensor]]:
    value = value.state_dict() if isinstance(value, Stateful) else value
    if isinstance(value, Tensor):
        yield key, value
    elif isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _flattened(inner, f"{key}.{name}" if key else str(name))
    else:
        raise CheckpointError(f"{key!r} is a {type(value).__name__}, and a Hugging Face folder holds only tensors")
