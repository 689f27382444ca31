"""Damaged files and mangled indexes are reported, and never give a wrong number."""

import collections
import copy
import json
import os
import random
import shutil

import pytest
import torch

from shardmesh.checkpoint import CheckpointError, DamagedCheckpointError, load, save
from shardmesh.checkpoint.format import values
from shardmesh.checkpoint.format.index import BLOCK_BYTES, INDEX_NAME, MAX_INDEX_BYTES
from shardmesh.checkpoint.tools.cli import main
from tests.checkpoint.common import FROZEN, assert_same, data_files, flip, index_of, rewrite_index
from tests.harness import seeded


def small(scale=1):
    return {"w": seeded(3, 2) * scale, "n": torch.arange(2) * scale, "step": 7 * scale}


def assert_reported(folder, file, unchanged):
    state = small(0)
    with pytest.raises(CheckpointError, match=file.name):
        load(state, checkpoint_id=folder)
    assert state["step"] == 0
    if unchanged:
        assert_same(state, small(0))


def test_every_flipped_byte_and_every_cut_is_reported_with_its_file(tmp_path):
    save(small(), checkpoint_id=tmp_path)
    for file in tmp_path.iterdir():
        data = file.read_bytes()
        for position in range(len(data)):
            flip(file, position)
            assert_reported(tmp_path, file, unchanged=file.name == INDEX_NAME)
            file.write_bytes(data[:position])
            assert_reported(tmp_path, file, unchanged=True)
            file.write_bytes(data)
        file.write_bytes(data + b" ")
        assert_reported(tmp_path, file, unchanged=True)
        file.unlink()
        assert_reported(tmp_path, file, unchanged=True)
        os.mkfifo(file)
        assert_reported(tmp_path, file, unchanged=True)
        file.unlink()
        file.write_bytes(data)


def test_a_file_from_another_save_is_reported_before_anything_changes(tmp_path):
    save(small(), checkpoint_id=tmp_path / "a")
    save(small() | {"w": seeded(3, 2, seed=1)}, checkpoint_id=tmp_path / "b")
    (file,) = data_files(tmp_path / "a")
    shutil.copy(data_files(tmp_path / "b")[0], file)
    assert_reported(tmp_path / "a", file, unchanged=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["direct", "staged"])
def test_each_block_of_a_large_tensor_is_checked(tmp_path, dtype):
    count = 40 * BLOCK_BYTES // 4 + 5
    save({"large": torch.zeros(count), "small": torch.ones(2).half()}, checkpoint_id=tmp_path)
    (file,) = data_files(tmp_path)
    start = 8 + int.from_bytes(file.read_bytes()[:8], "little")
    for position in (0, 4 * BLOCK_BYTES - 1, 32 * BLOCK_BYTES, 4 * count - 1):
        flip(file, start + position)
        with pytest.raises(DamagedCheckpointError, match=f"{file.name} is damaged where it holds 'large'"):
            load({"large": torch.zeros(count, dtype=dtype)}, checkpoint_id=tmp_path, strict=False)
        load({"small": torch.zeros(2)}, checkpoint_id=tmp_path, strict=False)
        flip(file, start + position)


@pytest.fixture
def frozen(tmp_path):
    return shutil.copytree(FROZEN, tmp_path / "frozen")


@pytest.mark.parametrize("name", ["../{}", "/{}", "sub/../{}", "file://{}", "{}\n"])
def test_an_index_cannot_point_outside_its_folder(frozen, name):
    index = index_of(frozen)
    shutil.copy(data_files(frozen)[0], frozen.parent)
    index["files"][0]["name"] = name.format(index["files"][0]["name"])
    rewrite_index(frozen, index)
    with pytest.raises(DamagedCheckpointError, match="not the name of a data file"):
        load({}, checkpoint_id=frozen, from_rank=0)


def test_limits_on_size_and_nesting_hold(frozen):
    index = index_of(frozen)
    index["grids"][0] = {"cuts": [[0, 1 << 40], [0, 1 << 20]], "files": [0]}
    index["entries"][0]["copies"][0]["shape"] = [1 << 40, 1 << 20]
    rewrite_index(frozen, index)
    with pytest.raises(DamagedCheckpointError, match="larger than the files"):
        load({}, checkpoint_id=frozen)
    index = index_of(FROZEN)
    index["entries"][0]["path"] = ["a"] * 65
    rewrite_index(frozen, index)
    with pytest.raises(DamagedCheckpointError, match="1 to 64 steps"):
        load({}, checkpoint_id=frozen)
    os.truncate(frozen / INDEX_NAME, MAX_INDEX_BYTES + 1)
    with pytest.raises(DamagedCheckpointError, match="at most"):
        load({}, checkpoint_id=frozen)


def test_a_newer_format_is_not_taken_for_damage(frozen):
    rewrite_index(frozen, index_of(frozen) | {"version": 2})
    with pytest.raises(CheckpointError, match=r"format version 2.*upgrade") as raised:
        load({}, checkpoint_id=frozen)
    assert not isinstance(raised.value, DamagedCheckpointError)


@pytest.mark.parametrize(
    "text",
    [
        "[" * 65 + "1" + "]" * 65,
        "[" * 10**5,
        '{"eval":"1"}',
        '{"numpy":["|O8",[1],"AAAAAAAAAAA="]}',
        "{}",
        '{"set":[[]]}',
    ],
    ids=["deep", "very-deep", "unknown-tag", "objects", "no-tag", "unhashable"],
)
def test_a_malformed_value_is_refused(text):
    with pytest.raises(ValueError):
        values.decode(text.encode())


def places(node):
    for step, child in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        yield node, step
        yield from places(child)


def loads_whole(folder):
    """Whether every rank's state can be read. None if its paths form no tree: that is no damage, but may hide some."""
    try:
        for rank in range(4):
            load({}, checkpoint_id=folder, from_rank=rank)
    except CheckpointError as error:
        return None if "with gaps" in str(error) or "both a value and a container" in str(error) else False
    return True


def test_a_mangled_index_with_a_right_checksum_is_refused_or_gives_the_saved_tensors(frozen, capsys):
    chance, original, want = random.Random(0), index_of(frozen), {}
    load(want, checkpoint_id=frozen, from_rank=0)
    junk = [None, -1, 0, 1, 2, 3, 1 << 70, 1.5, True, "", "int32", "model.embedding", [], [[]], {}, [0, 1]]
    refused, outcomes = 0, collections.Counter()
    for _ in range(500):
        index = copy.deepcopy(original)
        node, step = chance.choice([place for place in places(index) if place[1] != "version"])
        how = chance.random()
        if how < 0.2:
            del node[step]
        elif how < 0.3 and isinstance(node, list):
            node.append(node[step])
        else:
            node[step] = chance.choice(junk)
        rewrite_index(frozen, index)
        state = {"model": {key: torch.zeros_like(tensor) for key, tensor in want["model"].items()}}
        try:
            load(state, checkpoint_id=frozen)
        except CheckpointError as error:
            refused += 1
            assert INDEX_NAME in str(error) or ".safetensors" in str(error), json.dumps(index)
        else:
            assert_same(state["model"], want["model"])
        is_whole = loads_whole(frozen)
        outcomes[is_whole] += 1
        assert is_whole is None or main(["verify", str(frozen)]) == (0 if is_whole else 1), json.dumps(index)
        assert not is_whole or main(["inspect", str(frozen)]) == 0
    assert 300 < refused < 500
    assert outcomes[None] < 25 < outcomes[True] < outcomes[False], outcomes
