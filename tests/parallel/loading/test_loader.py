"""The loader gives the same batches on any mesh, and resumes on another."""

import random

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close
from torch.utils.data import IterableDataset

from shardmesh.checkpoint import load, save
from shardmesh.dtensor import DeviceMesh
from shardmesh.dtensor.nested import mapped
from shardmesh.parallel import DataLoader, PlanError, forward_backward
from tests.harness import on_mesh
from tests.parallel.tensor.support import CLOSE, whole
from tests.parallel.training.support import accumulate, assert_same_gradients, pair, regrouped


class Noisy:
    def __init__(self, length=23):
        self.length, self.read = length, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.read.append(index)
        noise = torch.rand((), device="cpu") + random.random() + np.random.rand()
        return {"index": index, "noise": noise, "name": f"sample {index}"}


class Stream(IterableDataset):
    def __iter__(self):
        return map(Noisy().__getitem__, random.sample(range(23), 23))


def alone(mesh):
    return DeviceMesh(mesh.device_type, [mesh.get_rank()], mesh_dim_names=("dp",))


def samples(batches):
    batches = [mapped(whole, batch) for batch in batches]
    return [row for b in batches for row in zip(b["index"].tolist(), b["noise"].tolist(), b["name"], strict=True)]


@pytest.mark.parametrize("kind", [Noisy, Stream])
@on_mesh(dp=2, tp=2)
def test_a_job_resumes_on_another_mesh_with_no_sample_repeated_or_lost(mesh, kind, tmp_path):
    options = {"shuffle": kind is Noisy, "seed": 3}
    one = DataLoader(kind(), alone(mesh), 5, **options)
    want = [samples(one), samples(one)]
    assert sorted(index for index, _, _ in want[1]) == list(range(23)) and want[0] != want[1]
    torch.manual_seed(mesh.get_rank())
    states = random.getstate(), torch.get_rng_state().tolist()
    first = DataLoader(kind(), mesh, 6, num_workers=2 * (mesh.device_type == "cpu"), **options)
    got = samples(batch for _, batch in zip(range(2), first, strict=False))
    save({"loader": first}, checkpoint_id=tmp_path / "saved")
    second = DataLoader(kind(), regrouped(mesh, dp_replicate=2, dp=2), 5, **options)
    load({"loader": second}, checkpoint_id=tmp_path / "saved")
    next(iter(second))
    assert [got + samples(second), samples(second)] == want
    assert (random.getstate(), torch.get_rng_state().tolist()) == states


@on_mesh(dp=2, tp=2)
def test_a_rank_reads_only_its_rows(mesh):
    data = Noisy(10)
    loader = DataLoader(data, mesh, 4, drop_last=True)
    assert len(list(loader)) == len(loader) == 2
    assert data.read == [[0, 1, 4, 5], [2, 3, 6, 7]][mesh.get_local_rank("dp")]
    for _ in zip(range(2), loader, strict=False):
        assert loader.epoch == 1
    assert next(iter(loader)) and loader.epoch == 2


def left_padded(rows):
    ids = pad_sequence(rows, batch_first=True, padding_side="left")
    return {"input_ids": ids, "labels": ids.masked_fill(ids == 0, -100)}


@pytest.mark.parametrize("local_batches", [False, True])
@on_mesh(dp=4)
def test_uneven_padded_batches_count_each_sample_once(mesh, local_batches):
    """The last batch has fewer rows than there are ranks."""
    data = [torch.arange(1, 3 + 7 * index % 11, device="cpu") for index in range(14)]
    loader = DataLoader(data, mesh, 6, collate_fn=left_padded, local_batches=local_batches)
    model, reference = pair(mesh, local_batches=local_batches)
    runs = [data[:6], data[6:]] if local_batches else [data[:6], data[6:12], data[12:]]
    assert len(loader) == len(runs)
    for given, run in zip(loader, runs, strict=True):
        shares = [run[len(run) * at // 4 : len(run) * (at + 1) // 4] for at in range(4)] if local_batches else [run]
        batches = [mapped(lambda x: x.to(mesh.device), left_padded(share)) for share in shares]
        assert_close(mapped(whole, given), batches[mesh.get_rank() * local_batches])
        assert_close(forward_backward(model, given), accumulate(reference, batches), **CLOSE)
    assert_same_gradients(model, reference)


@on_mesh(dp=4)
def test_a_collator_that_sorts_or_shuffles_loses_no_sample(mesh):
    data = [torch.full((length,), length, device="cpu") for length in (2, 3, 9, 4, 5, 1, 6)]
    for reorder in (lambda rows: sorted(rows, key=len, reverse=True), lambda rows: random.sample(rows, len(rows))):
        (given,) = DataLoader(data, mesh, 7, collate_fn=lambda rows, reorder=reorder: left_padded(reorder(rows)))
        assert sorted(whole(given["input_ids"])[:, -1].tolist()) == sorted(map(len, data))


@on_mesh(dp=2)
def test_bad_input_raises_on_every_rank(mesh):
    with pytest.raises(PlanError, match="the whole data set"):
        DataLoader(Noisy(5 + mesh.get_rank()), mesh, 2)
    with pytest.raises(PlanError, match="must shuffle itself"):
        DataLoader(Stream(), mesh, 2, shuffle=True)
    with pytest.raises(TypeError, match="takes no sampler"):
        DataLoader(Noisy(), mesh, 2, sampler=[])
    with pytest.raises(PlanError, match="saved with length 23 and now has 9"):
        DataLoader(Noisy(9), mesh, 2).load_state_dict(DataLoader(Noisy(), mesh, 2).state_dict())
    with pytest.raises(PlanError, match=r"batch is no tensor or list with a row for each sample.*local_batches"):
        next(iter(DataLoader([torch.ones(3)] * 4, mesh, 4, collate_fn=torch.cat)))
