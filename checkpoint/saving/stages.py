"""The stages of a save: plan, write new files, and commit by replacing the index.

Until the index is replaced nothing refers to the new files, and after it nothing refers to the old ones, so a save
that stops anywhere leaves one whole checkpoint.
"""

import contextlib
import functools
import logging
import secrets
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import xxhash

from shardmesh.checkpoint.errors import CheckpointError, explained
from shardmesh.checkpoint.format.boxes import Box, shape_of
from shardmesh.checkpoint.format.datafile import Piece, Staging, piece_name, widest_first, write_data_file
from shardmesh.checkpoint.format.dtypes import NAMES
from shardmesh.checkpoint.format.index import (
    INDEX_NAME,
    MAX_INDEX_BYTES,
    Entry,
    FileRecord,
    Index,
    Path,
    data_name,
    decode_index,
    draft_name,
    encode_index,
    written_by_a_save,
)
from shardmesh.checkpoint.io.storage import Folder
from shardmesh.checkpoint.ranks import CheckpointRanks
from shardmesh.checkpoint.saving.plan import Outline, Planner, Spec
from shardmesh.checkpoint.state.shards import Local, position_of, tiling_of

logger = logging.getLogger("shardmesh.checkpoint")

#: What one rank saves: for each key, its path and its local data or its encoded value.
Items = dict[str, tuple[Path, Local | bytes]]


def outline_of(items: Items) -> Outline:
    outline = Outline({}, {}, [])
    meshes: dict[Any, int] = {}
    first_keys: dict[Any, str] = {}
    for key, (path, item) in items.items():
        if isinstance(item, bytes):
            outline.specs[key] = Spec(path)
            continue
        name = number = None
        if item.layout is not None:
            name, tiling = tiling_of(item.layout)
            outline.tilings[name] = tiling
            number = meshes.setdefault(item.layout.mesh, len(meshes))
        first = first_keys.setdefault(item.identity(), key)
        outline.specs[key] = Spec(
            path, NAMES[item.data.dtype], item.shape, name, number, None if first == key else first
        )
    outline.positions = [position_of(mesh) for mesh in meshes]
    return outline


class _Save:
    """One rank's side of one save. Each method is a stage."""

    def __init__(self, items: Items, folder: Folder, rank: int) -> None:
        self._items, self._folder, self._rank = items, folder, rank
        self._staging = Staging()

    def describe(self) -> Any:
        self._outline = outline_of(self._items)
        if self._rank:
            return None
        with explained(f"make the folder {self._folder}"):
            self._folder.make()
        return {"id": secrets.token_hex(8), "folder": self._folder.location, "outline": self._outline.to_json()}

    def report(self, first: dict[str, Any]) -> Any:
        if first["folder"] != self._folder.location:
            raise CheckpointError(f"saves to {self._folder}, but the first rank to {first['folder']}; all must agree")
        self.id, self._base = first["id"], Outline.from_json(first["outline"])
        return self._outline.report(self._base)

    def fingerprint(self, reports: Sequence[dict[str, Any]]) -> Any:
        """Plain tensors and values may or may not be equal across ranks, and only their bytes can tell."""
        self._planner = Planner(self._base, reports, self._rank)
        self._references = self._planner.comparisons()
        self._digests = {key: self._digest(key) for key in self._references}
        return {key: found for key, found in self._digests.items() if self._references[key] == self._rank}

    def compare(self, digests: Sequence[dict[str, str]]) -> Any:
        return [key for key, rank in self._references.items() if digests[rank][key] != self._digests[key]]

    def write(self, differing: Sequence[list[str]]) -> Any:
        self.entries, mine = self._planner.assign({key for keys in differing for key in keys})
        pieces = widest_first(self._piece(key, cell) for key, cell in mine)
        return write_data_file(self._folder, data_name(self.id, self._rank), pieces) if pieces else None

    def _digest(self, key: str) -> str:
        item, hasher = self._items[key][1], xxhash.xxh3_128()
        for data in [memoryview(item)] if isinstance(item, bytes) else self._staging.stream(item.data):
            hasher.update(data)
        return hasher.hexdigest()

    def _piece(self, key: str, cell: Box) -> Piece:
        item = self._items[key][1]
        if isinstance(item, bytes):
            return value_piece(key, item)
        return Piece(
            piece_name(key, cell), item.data.dtype, shape_of(cell), lambda: self._staging.stream(item.view(cell))
        )


def value_piece(key: str, data: bytes) -> Piece:
    return Piece(piece_name(key, ()), torch.uint8, (len(data),), lambda: [memoryview(data)])


def write_checkpoint(items: Items, folder: Folder, ranks: CheckpointRanks) -> None:
    """Save what each rank gives. Uses only the exchanges of `ranks`, so it can run on any thread."""
    save = _Save(items, folder, ranks.rank)
    answers = ranks.stage(save.describe)[0]
    for stage in (save.report, save.fingerprint, save.compare):
        answers = ranks.stage(functools.partial(stage, answers))
    try:
        records = ranks.stage(functools.partial(save.write, answers))
    except CheckpointError:
        # Every rank has been told, so none will commit. After any other error we cannot be sure of that.
        discard(folder, [data_name(save.id, ranks.rank)])
        raise
    ranks.settle()
    files = [record and FileRecord(*record) for record in records]
    ranks.on_first(lambda: commit(folder, save.id, ranks.size, files, save.entries))


def commit(
    folder: Folder, save_id: str, ranks: int, files: Sequence[FileRecord | None], entries: dict[str, Entry]
) -> None:
    """Make the written files the folder's checkpoint, then remove those of earlier saves."""
    new = {file.name: file.size for file in files if file}
    draft = draft_name(save_id)
    with explained(f"commit {folder.path(INDEX_NAME)}"), folder.locked():
        try:
            data = _readable_index(Index(ranks, files, entries), folder)
            present = folder.files()
            _check_visible(folder, new, present)
        except Exception:
            discard(folder, new)
            raise
        try:
            folder.replace(INDEX_NAME, data, draft)
        except Exception:
            # The new index may stand all the same, and then needs its files. A failed PUT may even land later.
            with contextlib.suppress(OSError):
                if not folder.remote and not _has_index(folder, data):
                    discard(folder, [draft, *new])
            raise
        discard(folder, [name for name in present if written_by_a_save(name) and name not in new])


def _has_index(folder: Folder, data: bytes) -> bool:
    return folder.files().get(INDEX_NAME) == len(data) and folder.read(INDEX_NAME, 0, len(data)) == data


def _readable_index(index: Index, folder: Folder) -> bytes:
    """Never trade a checkpoint that loads for one that a reader would refuse."""
    data = encode_index(index)
    if len(data) > MAX_INDEX_BYTES:
        raise CheckpointError(f"the index would take {len(data)} bytes, and the limit is {MAX_INDEX_BYTES}")
    decode_index(data, folder.path(INDEX_NAME))
    return data


def _check_visible(folder: Folder, sizes: dict[str, int], listed: dict[str, int]) -> None:
    for name, size in sizes.items():
        # A network file system's listing may lag behind its files.
        with contextlib.suppress(FileNotFoundError):
            if listed.get(name) == size or folder.size(name) == size:
                continue
        raise CheckpointError(
            f"{folder.path(name)} was written, but the first rank does not see it whole; the folder must be on storage "
            "that all ranks share, and only one job at a time may save to it"
        )


def discard(folder: Folder, names: Iterable[str]) -> None:
    """Remove files that no index refers to. One that stays costs only space, so it does not fail a save."""
    for name in names:
        try:
            folder.remove(name)
        except Exception as error:
            logger.warning("could not remove the unused file %s: %s", folder.path(name), error)
