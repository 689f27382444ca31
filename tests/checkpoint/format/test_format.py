"""Format version 1 is promised for ever. Never regenerate `format-v1`: later releases must open those very bytes."""

import collections
import itertools
import json
import math

import numpy as np
import torch
import xxhash

from shardmesh.checkpoint import load, save
from shardmesh.dtensor import Replicate, Shard, distribute_tensor
from tests.checkpoint.common import FROZEN, assert_same, bits
from tests.harness import on_mesh


def frozen_state(rank):
    """What four ranks saved, as whole tensors."""
    embedding = torch.arange(35.0).view(7, 5)
    return {
        "model": {
            "embedding": embedding,
            "qkv.weight": torch.arange(48).view(12, 4).bfloat16(),
            "head": embedding,
            "phase": torch.tensor([1 + 2j, 3 - 4j], dtype=torch.complex128),
            "mask": torch.tensor([True, False]),
            "empty": torch.zeros(0, 3),
            "scale": torch.tensor(0.5),
        },
        "optim": {"state": {0: {"history": [torch.arange(3), (torch.ones(1), "x")]}}},
        "values": {
            "step": 1000,
            "best": math.inf,
            "betas": (0.9, 0.95),
            "name": "é",
            "raw": b"\x00\xff",
            "milestones": collections.Counter({30: 1}),
            "array": np.arange(3, dtype="<u2"),
            "nothing": None,
        },
        "own": {"position": 10 * rank, "counts": torch.full((2,), rank)},
    }


def sharded_state(mesh):
    state = frozen_state(mesh.get_rank())
    model = state["model"]
    model["head"] = model["embedding"] = distribute_tensor(model["embedding"], mesh, [Shard(0), Shard(1)])
    model["qkv.weight"] = distribute_tensor(model["qkv.weight"], mesh, [Replicate(), Shard(0, groups=3)])
    return state


def test_the_frozen_checkpoint_loads():
    for rank in range(4):
        state = {}
        load(state, checkpoint_id=FROZEN, from_rank=rank)
        assert_same(state, frozen_state(rank))


def read_piece(folder, index, number, name):
    """From here on, a reader written from docs/checkpoint-format.md, which shares no code with ours."""
    record = index["files"][number]
    data = (folder / record["name"]).read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    assert len(data) == record["size"] and xxhash.xxh3_64_hexdigest(data[:start]) == record["header"]
    header = {key: node["data_offsets"] for key, node in json.loads(data[8:start]).items() if key != "__metadata__"}
    pieces = {key: data[start + a : start + b] for key, (a, b) in sorted(header.items(), key=lambda item: item[1])}
    table, size = pieces.pop("checksums"), index["block_bytes"]
    assert xxhash.xxh3_64_hexdigest(table) == record["table"]
    blocks = [piece[at : at + size] for piece in pieces.values() for at in range(0, len(piece), size)]
    assert b"".join(map(xxhash.xxh3_64_digest, blocks)) == table
    return pieces[name]


def read_by_the_specification(folder, rank):
    data = (folder / "shardmesh.index.json").read_bytes()
    index, found = json.loads(data), {}
    assert (index["version"], index["checksum"]) == (1, xxhash.xxh3_64_hexdigest(data.partition(b"\n")[2]))
    for entry in index["entries"]:
        key = ".".join(str(step[1] if isinstance(step, list) else step) for step in entry["path"])
        if "same_as" in entry:
            found[key] = found[entry["same_as"]]
            continue
        (copy,) = [copy for copy in entry["copies"] if len(entry["copies"]) == 1 or rank in copy["ranks"]]
        if "value_file" in copy:
            found[key] = json.loads(read_piece(folder, index, copy["value_file"], f"{key}@"))
            continue
        grid = index["grids"][copy["grid"]]
        tensor = np.zeros([*copy["shape"], getattr(torch, copy["dtype"]).itemsize], np.uint8)
        for cell, file in zip(itertools.product(*map(itertools.pairwise, grid["cuts"])), grid["files"], strict=True):
            piece = read_piece(folder, index, file, f"{key}@{','.join(str(start) for start, _ in cell)}")
            place = tensor[tuple(slice(*side) for side in cell)]
            place[...] = np.frombuffer(piece, np.uint8).reshape(place.shape)
        found[key] = tensor.tobytes()
    return found


@on_mesh(dp=2, tp=2, backends=("gloo",))
def test_what_is_written_today_is_what_the_specification_says(mesh, tmp_path):
    large = torch.arange(300_000.0)
    save(sharded_state(mesh) | {"large": large}, checkpoint_id=tmp_path)
    rank = mesh.get_rank()
    found = read_by_the_specification(tmp_path, rank)
    assert found.pop("large") == bits(large)
    assert found == read_by_the_specification(FROZEN, rank)
    for key, tensor in frozen_state(rank)["model"].items():
        assert found[f"model.{key}"] == bits(tensor)
    assert (found["own.position"], found["values.betas"]) == (10 * rank, {"tuple": [0.9, 0.95]})
