"""Programs for PyTorch's checkpoints name writers, readers and planners."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

from shardmesh import checkpoint as dcp
from shardmesh.checkpoint.format_utils import dcp_to_torch_save, torch_save_to_dcp
from shardmesh.parallel import Muon, fully_shard
from tests.harness import on_mesh, seeded


def layers(mesh, seed):
    torch.manual_seed(seed)
    reference = nn.Sequential(nn.Linear(5, 3), nn.Linear(3, 7))
    return fully_shard(copy.deepcopy(reference), mesh=mesh), reference.state_dict()


def whole(model):
    return {name: x.full_tensor() for name, x in model.state_dict().items()}


@pytest.mark.parametrize("kind", ["FileSystem", "HuggingFaceStorage"])
@on_mesh(dp=2)
def test_writers_readers_and_partial_loads(mesh, kind, tmp_path):
    (model, want), (other, _) = layers(mesh, 0), layers(mesh, 1)
    dcp.save(model.state_dict(), storage_writer=getattr(dcp, f"{kind}Writer")(tmp_path, thread_count=2))
    state, reader = other.state_dict() | {"new": torch.ones(2)}, getattr(dcp, f"{kind}Reader")(tmp_path)
    with pytest.raises(dcp.CheckpointException, match="new"):
        dcp.load(state, storage_reader=reader)
    dcp.load(state, storage_reader=reader, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    assert_close((whole(other), state["new"]), (dict(want), torch.ones(2)))
    if kind != "FileSystem":
        assert_close(load_file(tmp_path / "model.safetensors"), dict(want), check_device=False)


def test_a_writer_that_may_not_overwrite(tmp_path):
    writer = dcp.FileSystemWriter(tmp_path / "new", overwrite=False)
    dcp.async_save({"step": 1}, storage_writer=writer).result()
    with pytest.raises(dcp.CheckpointException, match="overwrite=False"):
        dcp.save({"step": 2}, storage_writer=writer)
    dcp.load(state := {"step": 0}, checkpoint_id=tmp_path / "new")
    assert state == {"step": 1}


def test_to_and_from_a_file_of_torch_save(tmp_path):
    torch.save(state := {"model": {"0.weight": seeded(3, 2)}, "step": 7, "betas": (0.9, 0.99)}, tmp_path / "a.pt")
    torch_save_to_dcp(tmp_path / "a.pt", tmp_path / "sharded")
    dcp_to_torch_save(tmp_path / "sharded", tmp_path / "b.pt")
    assert_close(torch.load(tmp_path / "b.pt"), state)


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW, Muon])
@on_mesh(dp=2)
def test_making_an_optimizers_state_changes_no_step(mesh, kind):
    results = []
    for is_early in (False, True):
        model, _ = layers(mesh, 0)
        optimizer = kind(model.parameters(), lr=0.1, weight_decay=0.5)
        model(seeded(4, 5)).square().sum().backward()
        if is_early:
            dcp.init_optimizer_state(optimizer)
            assert len(optimizer.state) == 4
        optimizer.step()
        results.append(whole(model))
    assert_close(*results, rtol=0, atol=0)
