"""`save`, `async_save` and `load`."""

import concurrent.futures
from collections.abc import Callable, Mapping
from typing import Any

import torch

from shardmesh.checkpoint.errors import CheckpointError
from shardmesh.checkpoint.io.storage import Folder, Location, open_folder
from shardmesh.checkpoint.loading.stages import read_checkpoint
from shardmesh.checkpoint.ranks import AnyGroup, CheckpointRanks
from shardmesh.checkpoint.saving import background
from shardmesh.checkpoint.saving.items import Items
from shardmesh.checkpoint.saving.stages import write_checkpoint
from shardmesh.checkpoint.state.generation_config import settings_to_save
from shardmesh.checkpoint.state.shards import is_final, needs_settling, settled
from shardmesh.checkpoint.state.stateful import StatefulCalls
from shardmesh.checkpoint.state.tree import Leaves, Stateful, checked_root, flatten
from shardmesh.checkpoint.storages import (
    DefaultLoadPlanner,
    FileSystemReader,
    FileSystemWriter,
    HuggingFaceStorageReader,
    HuggingFaceStorageWriter,
)

State = Mapping[str, Any] | Stateful
AnyWriter = FileSystemWriter | HuggingFaceStorageWriter
Writer = Callable[[Items, Folder, CheckpointRanks], None]


def save(
    state_dict: State,
    *,
    checkpoint_id: Location | None = None,
    storage_writer: AnyWriter | None = None,
    planner: None = None,
    process_group: AnyGroup | None = None,
    no_dist: bool = False,
    use_collectives: bool = True,
) -> None:
    """Save a state, all or nothing, also over an existing checkpoint. Every rank must call this.

    Args:
        state_dict: Nested dicts, lists and dataclasses of tensors, DTensors, generators, plain values and
            `Stateful` objects.
        checkpoint_id: A folder that all ranks can reach, or an fsspec URL such as `s3://bucket/run/step-100`.
        storage_writer: Another way to name the folder, or with `HuggingFaceStorageWriter` another format.
        process_group: The ranks that save together; by default the whole job.
        no_dist: Save from this process alone.

    Raises:
        CheckpointError: On every rank. The folder then holds the checkpoint that it held before, or the new one.

    Example:
        >>> model = fully_shard(nn.Linear(4, 6), mesh=mesh)
        >>> optimizer = torch.optim.AdamW(model.parameters())
        >>> checkpoint.save({"model": model, "optimizer": optimizer, "step": 100}, checkpoint_id="run")
        >>> saved = {}
        >>> checkpoint.load(saved, checkpoint_id="run", no_dist=True)  # All of it, whole, in this process.
        >>> print(sorted(saved), saved["model"]["weight"].shape)
        ['model', 'optimizer', 'step'] torch.Size([6, 4])
    """
    _refuse(planner=planner, use_collectives=None if use_collectives else False)
    if isinstance(storage_writer, HuggingFaceStorageWriter):
        path = checkpoint_id or storage_writer.path
        return storage_writer._write(state_dict, path, process_group=process_group, no_dist=no_dist)
    ranks = CheckpointRanks.of(process_group, no_dist)
    return write_now(state_dict, _target(checkpoint_id, storage_writer, ranks), ranks, write_checkpoint)


def async_save(
    state_dict: State,
    *,
    checkpoint_id: Location | None = None,
    storage_writer: AnyWriter | None = None,
    planner: None = None,
    process_group: AnyGroup | None = None,
    async_checkpointer_type: Any = "thread",
    async_stager: None = None,
    no_dist: bool = False,
    use_collectives: bool = True,
) -> concurrent.futures.Future[None]:
    """Copy the state to host memory, and return while a thread saves it. The state may be changed at once.

    The arguments are those of `save`. One save runs at a time: the next save or load waits for this one. The
    future's `result()` raises this save's error; if nobody asks, the next save or load does, or the process's exit.

    Example:
        >>> weight = ones(4, device_mesh=mesh, placements=[Shard(0)])
        >>> pending = checkpoint.async_save({"weight": weight}, checkpoint_id="run")
        >>> weight += 1  # Training goes on.
        >>> pending.result()
        >>> checkpoint.load({"weight": weight}, checkpoint_id="run")
        >>> print(weight.full_tensor())
        tensor([1., 1., 1., 1.])
    """
    threaded = getattr(async_checkpointer_type, "value", async_checkpointer_type) == "thread"
    _refuse(planner=planner, use_collectives=None if use_collectives else False)
    _refuse(async_stager=async_stager, async_checkpointer_type=None if threaded else async_checkpointer_type)
    ranks = CheckpointRanks.of(process_group, no_dist)
    return start_save(state_dict, _target(checkpoint_id, storage_writer, ranks), ranks, write_checkpoint)


def load(
    state_dict: State,
    *,
    checkpoint_id: Location | None = None,
    storage_reader: FileSystemReader | HuggingFaceStorageReader | None = None,
    planner: DefaultLoadPlanner | None = None,
    process_group: AnyGroup | None = None,
    no_dist: bool = False,
    strict: bool = True,
    from_rank: int | None = None,
) -> None:
    """Load a checkpoint in place, whatever mesh saved it. Every rank must call this.

    Tensors are filled, plain values are replaced in their containers, and `Stateful` objects get `load_state_dict`.
    An empty dict or a plain value takes whatever was saved in its place, so `load({}, ...)` reads everything.
    A saved DTensor can be read in that way only with `no_dist=True`, and then comes back whole.

    Args:
        state_dict: As given to `save`, with the layouts wanted now. Whole top-level parts may be left out.
        checkpoint_id: The folder or fsspec URL.
        storage_reader: Another way to name the folder, or with `HuggingFaceStorageReader` another format.
        planner: Another way to give `strict`.
        process_group: The ranks that load together; by default the whole job.
        no_dist: Load in this process alone.
        strict: If false, keys that are only in the state or only in the checkpoint are passed over.
        from_rank: Of state that differed by rank, take this rank's. By default each rank takes its own, which
            needs as many ranks as saved it.

    Raises:
        CheckpointError: On every rank. If keys, shapes or whole files are at fault, nothing has changed; after a
            damaged block, tensors hold a mixture and must be loaded again.

    Example:
        >>> by_rows = distribute_tensor(torch.tensor([[1, 2], [3, 4]]), mesh, [Shard(0)])
        >>> checkpoint.save({"weight": by_rows, "step": 100}, checkpoint_id="run")
        >>> by_columns = zeros(2, 2, dtype=torch.long, device_mesh=mesh, placements=[Shard(1)])
        >>> state = {"weight": by_columns, "step": 0}
        >>> checkpoint.load(state, checkpoint_id="run")
        >>> print(by_columns.to_local().tolist(), state["step"])
        [[1], [3]] 100
    """
    if not isinstance(planner, DefaultLoadPlanner):
        _refuse(planner=planner)
    if not isinstance(storage_reader, FileSystemReader | HuggingFaceStorageReader):
        _refuse(storage_reader=storage_reader)
    strict = strict and not (planner and planner.allow_partial_load)
    location = checkpoint_id or (storage_reader.path if storage_reader else checkpoint_id)
    if isinstance(storage_reader, HuggingFaceStorageReader) and location is not None:
        return storage_reader._read(state_dict, location, strict, process_group=process_group, no_dist=no_dist)
    ranks = CheckpointRanks.of(process_group, no_dist)
    ranks.stage(lambda: _begin(location))
    read_checkpoint(state_dict, _folder(location), ranks, strict, from_rank)


def _target(location: Location | None, writer: object, ranks: CheckpointRanks) -> Location | None:
    if not isinstance(writer, FileSystemWriter):
        _refuse(storage_writer=writer)
        return location
    path = location or writer.path
    ranks.stage(lambda: _begin(path))
    ranks.on_first(lambda: writer._require_room(path))
    return path


def write_now(state: State, location: Location | None, ranks: CheckpointRanks, write: Writer) -> None:
    folder, items = _prepare(state, location, ranks, lambda items: items)
    write(items, folder, ranks)


def start_save(
    state: State, location: Location | None, ranks: CheckpointRanks, write: Writer
) -> background.PendingSave:
    folder, items = _prepare(state, location, ranks, background.snapshots.take)
    return background.start(lambda: write(items, folder, ranks.in_background()), folder)


def _prepare(
    state: State, location: Location | None, ranks: CheckpointRanks, keep: Callable[[Items], Items]
) -> tuple[Folder, Items]:
    """The part of a save that needs the caller's thread: each rank's local data, passed through `keep`."""
    leaves: Leaves = {}
    items: Items = {}
    calls = StatefulCalls(ranks)

    def begin() -> Any:
        _begin(location)
        ranks.require_real_ranks()
        return checked_root(state)

    def collect() -> bool:
        leaves.update(flatten(state, lambda _, path: calls.take(path).state))
        leaves.update(flatten(settings_to_save(calls.modules())))
        if any(isinstance(leaf, torch.Tensor) and needs_settling(leaf) for _, leaf in leaves.values()):
            return True
        items.update(keep(_settle(leaves)))
        return False

    calls.ask_all(begin)
    # Pending sums are reduced only once no rank can fail to take part.
    if any(ranks.stage(collect)):
        reduced = _settle(leaves)
        ranks.stage(lambda: items.update(keep(reduced)))
    return _folder(location), items


def _settle(leaves: Leaves) -> Items:
    items: Items = dict(leaves)
    tensors = ((key, leaf) for key, (_, leaf) in leaves.items() if isinstance(leaf, torch.Tensor))
    unsettled = {key: tensor for key, tensor in tensors if not is_final(tensor)}
    # By key, since this may communicate, and the ranks' dicts may be in different orders.
    for key in sorted(unsettled):
        items[key] = leaves[key][0], settled(unsettled[key])
    return items


def _begin(location: Location | None) -> None:
    """What may fail on one rank before a save or a load has started."""
    background.finish()
    _folder(location)


def _folder(location: Location | None) -> Folder:
    if location is None:
        raise CheckpointError("checkpoint_id is needed: a folder, or a URL such as s3://bucket/run")
    return open_folder(location)


def _refuse(**arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise NotImplementedError(
                f"{name}={value!r} is not supported: there is one format and one way to write it. "
                "Leave the argument out, and give the folder or fsspec URL as checkpoint_id"
            )
