"""Muon on models from `parallelize`: its steps, its checkpoints, a `GradScaler` and `estimate`."""

import json

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from benchmarks import muon as benchmark
from shardmesh import checkpoint
from shardmesh.dtensor import Shard
from shardmesh.parallel import CPUOffloadPolicy, Muon, estimate, forward_backward, fully_shard
from tests.dtensor.oracle import whole
from tests.harness import long, on_mesh
from tests.parallel.optim.support import OneDevice, draw_gradients, placed
from tests.parallel.training.support import pair, regrouped, text

ADAMW = {"lr": 0.01, "weight_decay": 0.1}


def one_device(model):
    parameters = {name: whole_of(x) for name, x in model.named_parameters()}
    matrices = {name: x for name, x in parameters.items() if x.ndim == 2}
    return OneDevice(matrices, {name: x for name, x in parameters.items() if x.ndim != 2}, ADAMW, lr=0.1)


def whole_of(x):
    return whole(x.detach()).to(torch.get_default_device())


@pytest.mark.parametrize(
    ("axes", "options"),
    [
        ({"dp": 2, "tp": 2}, {}),
        ({"pp": 2, "dp": 2}, {}),
        ({"dp_replicate": 2, "dp": 2}, {"offload_policy": CPUOffloadPolicy()}),
        long({"dp": 2, "cp": 2}, {}),
        long({"pp": 2, "tp": 2}, {}),
        long({"dp_replicate": 2, "tp": 2}, {}),
    ],
    ids=str,
)
@on_mesh(dp=4)
def test_a_model_takes_one_devices_steps(mesh, axes, options):
    model, twin = pair(regrouped(mesh, **axes), **options)
    optimizer, reference = Muon(model.named_parameters(), lr=0.1, adamw_lr=0.01), one_device(twin)
    for seed in range(2):
        twin.load_state_dict(reference.weights, strict=False)
        assert_close(forward_backward(model, text(seed=seed)), twin(**text(seed=seed)).detach(), rtol=1e-4, atol=1e-4)
        reference.step({name: whole_of(x.grad) for name, x in model.named_parameters()})
        optimizer.step()
        optimizer.zero_grad()
    reference.assert_matches(dict(model.named_parameters()))


def through_files(folder, saved, loaded):
    checkpoint.save(saved, checkpoint_id=folder)
    checkpoint.load(loaded, checkpoint_id=folder)


def through_state_dicts(folder, saved, loaded):
    given, taken = (dict(zip(each, checkpoint.get_state_dict(*each.values()), strict=True)) for each in (saved, loaded))
    through_files(folder, given, taken)
    checkpoint.set_state_dict(*loaded.values(), model_state_dict=taken["model"], optim_state_dict=taken["optimizer"])


def through_whole_tensors(folder, saved, loaded):
    options = checkpoint.StateDictOptions(full_state_dict=True)
    weights, state = checkpoint.get_state_dict(*saved.values(), options=options)
    checkpoint.set_state_dict(*loaded.values(), model_state_dict=weights, optim_state_dict=state, options=options)


def through_a_checkpointer(folder, saved, loaded):
    with checkpoint.Checkpointer(folder, saved, every=1) as saver:
        saver.step(saver.resume() + 1)
    with checkpoint.Checkpointer(folder, loaded, every=1) as saver:
        assert saver.resume() == 1


@pytest.mark.parametrize("carry", [through_files, through_state_dicts, through_whole_tensors, through_a_checkpointer])
@on_mesh(dp=4)
def test_a_fresh_optimizer_goes_on_on_another_mesh(mesh, carry, tmp_path):
    (first, twin), (second, _) = pair(regrouped(mesh, pp=2, dp=2)), pair(regrouped(mesh, dp=2, tp=2))
    saved = {"model": first, "optimizer": Muon(first.parameters(), lr=0.1, adamw_lr=0.01)}
    loaded, reference = {"model": second, "optimizer": Muon(second.parameters())}, one_device(twin)
    reference.step(draw_gradients(dict(first.named_parameters()), 0))
    saved["optimizer"].step()
    carry(tmp_path, saved, loaded)
    reference.step(draw_gradients(dict(second.named_parameters()), 1))
    loaded["optimizer"].step()
    reference.assert_matches(dict(second.named_parameters()))


@on_mesh(dp=4)
def test_the_state_of_one_device_loads_as_it_is(mesh):
    model, twin = pair(mesh)
    alone, optimizer = Muon(twin.parameters(), lr=0.1, adamw_lr=0.01), Muon(model.parameters())
    reference = one_device(twin)
    reference.step(draw_gradients(dict(twin.named_parameters()), 0))
    alone.step()
    checkpoint.set_model_state_dict(model, twin.state_dict(), options=checkpoint.StateDictOptions(full_state_dict=True))
    optimizer.load_state_dict(alone.state_dict())
    reference.step(draw_gradients(dict(model.named_parameters()), 1))
    optimizer.step()
    reference.assert_matches(dict(model.named_parameters()))


@on_mesh(dp=4)
def test_a_scaler_unscales_and_all_ranks_skip_an_overflow(mesh):
    matrices, others = placed(mesh, [((8, 6), Shard(0))]), placed(mesh, [((8,), Shard(0))])
    parameters, lr = matrices | others, torch.tensor(0.1)
    optimizer, reference = Muon(parameters.values(), lr, adamw_lr=0.01), OneDevice(matrices, others, ADAMW, lr=0.1)
    scaler = torch.amp.GradScaler(mesh.device_type, init_scale=256.0)
    for seed in range(3):
        gradients = draw_gradients(parameters, seed)
        for parameter in parameters.values():
            parameter.grad *= scaler.scale(torch.ones(()))
        if seed != 1:
            reference.step(gradients)
        elif mesh.get_rank() == 2:
            parameter.grad.to_local().fill_(torch.inf)
        scaler.step(optimizer)
        scaler.update()
    reference.assert_matches(parameters)


def test_an_estimate_has_its_state_arithmetic_and_traffic():
    def setup(optimizer_of, mesh):
        with torch.device("meta"):
            model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(8)))
        fully_shard(model, mesh=mesh).to_empty(device=mesh.device)
        optimizer = optimizer_of(model.parameters())

        def step():
            model(torch.ones(4, 512)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        return model, step

    (muon,), (sgd,) = (estimate(lambda mesh, x=x: setup(x, mesh), {"dp": 4}) for x in (Muon, torch.optim.SGD))
    assert muon.optimizer == pytest.approx(muon.parameters, rel=0.02)
    assert muon.flops - sgd.flops == 2 * 5 * 6 * 512**3
    assert muon.collectives["dp"]["all_to_all"] == 2
    assert muon.sent["dp"] - sgd.sent["dp"] == 2 * (2 * 512 * 512 * 2) * 3 // 4


def test_the_benchmark_takes_the_busiest_rank(tmp_path):
    benchmark.main(["--device=cpu", "--layers=1", "--repeats=1", f"--out={tmp_path}"])
    row = json.loads((tmp_path / "muon.json").read_text())
    assert row["flops_over_mean"] > 2
    assert row["collectives"] == 2
