"""`async_save`: the snapshot, its memory, and where its errors go."""

import errno
import sys
import threading

import pytest
import torch

from shardmesh.checkpoint import CheckpointError, async_save, load, save
from shardmesh.checkpoint.io import storage
from shardmesh.checkpoint.saving import background
from shardmesh.collectives import observe
from shardmesh.dtensor import Shard, distribute_tensor
from tests.checkpoint.common import assert_same
from tests.harness import on_mesh, seeded
from tests.harness.jobs import Job


@on_mesh(all=4, backends=("gloo", "mpi", "nccl"))
def test_training_goes_on_and_changes_everything_while_the_writer_waits(mesh, tmp_path, monkeypatch):
    def state():
        return {"w": distribute_tensor(seeded(10, 3), mesh, [Shard(0)]), "plain": seeded(70, 3).t(), "list": [1]}

    go, create = threading.Event(), storage.LocalFolder.create
    monkeypatch.setattr(storage.LocalFolder, "create", lambda *args: go.wait() and create(*args))
    live, records = state(), []
    pending = async_save(live, checkpoint_id=tmp_path)
    live["list"].append(2)
    for _ in range(5):
        live["w"].add_(1)
        live["plain"].add_(live["w"].sum().full_tensor())
        mesh.group().exchange("training")
    assert not pending.done()
    with observe(records.append):
        go.set()
        assert pending.result() is None
    assert not records
    load(live, checkpoint_id=tmp_path)
    assert_same(live, state())


@on_mesh(all=1)
def test_saves_queue_up_and_reuse_one_buffer(mesh, tmp_path):
    weight, buffers = torch.zeros(1 << 20), set()
    for step in range(4):
        async_save({"w": weight[: len(weight) - step]}, checkpoint_id=tmp_path / str(step))
        weight += 1
        buffers.add(background.snapshots._memory.data.data_ptr())
    for step in reversed(range(4)):
        back = {}
        load(back, checkpoint_id=tmp_path / str(step))
        assert (back["w"] == step).all()
    assert len(buffers) == 1
    if weight.is_cuda:
        assert background.snapshots._memory.data.is_pinned()
    larger = {"w": torch.arange(len(background.snapshots._memory.data))}
    async_save(larger, checkpoint_id=tmp_path)
    back = {}
    load(back, checkpoint_id=tmp_path)
    assert_same(back, larger)


@on_mesh(all=4)
def test_an_error_that_nobody_asked_for_is_raised_by_the_next_call_once(mesh, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(storage.LocalFolder, "create", full)
        pending = async_save({"a": 1}, checkpoint_id=tmp_path)
        if mesh.get_rank() == 0:
            assert "No space left" in str(pending.exception())
        with pytest.raises(CheckpointError, match=r"the earlier async_save to .* failed: .*No space left"):
            save({"a": 2}, checkpoint_id=tmp_path)
    save({"a": 3}, checkpoint_id=tmp_path)


SCRIPT = """
import sys, time
from shardmesh.checkpoint import async_save
from shardmesh.checkpoint.io import storage
make = storage.LocalFolder.make
storage.LocalFolder.make = lambda folder: (time.sleep(0.5), make(folder))
async_save({"a": 1}, checkpoint_id=sys.argv[1])
"""


def test_a_script_that_ends_waits_for_its_save_and_fails_with_it(tmp_path):
    (tmp_path / "file").touch()
    with Job(tmp_path, sys.executable, "-c", SCRIPT, "good") as good:
        with Job(tmp_path, sys.executable, "-c", SCRIPT, "file/bad") as bad:
            assert bad.wait() == 1 and "async_save to" in bad.stderr and "Not a directory" in bad.stderr
        assert good.wait() == 0
    back = {}
    load(back, checkpoint_id=tmp_path / "good")
    assert back == {"a": 1}
