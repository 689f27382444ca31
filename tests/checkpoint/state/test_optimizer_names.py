"""An optimizer's state follows its parameters' names, and its settings come back whole."""

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler, swa_utils
from torch.testing import assert_close

from shardmesh.checkpoint import (
    CheckpointError,
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    load,
    save,
    set_optimizer_state_dict,
    set_state_dict,
)
from shardmesh.parallel import fully_shard
from tests.checkpoint.common import assert_same, train, whole
from tests.harness import on_mesh, seeded

WEIGHTS, BIASES = ["0.weight", "2.weight"], ["0.bias", "2.bias"]
RATES = dict.fromkeys(WEIGHTS, 0.1) | dict.fromkeys(BIASES, 0.02)
FLAT = StateDictOptions(flatten_optimizer_state_dict=True)


def square():
    """Both layers have one shape, so nothing but a name tells their states apart."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))


def adam(model, *groups, prefix=""):
    return torch.optim.Adam([{"params": [(prefix + n, model.get_parameter(n)) for n in names]} for names in groups])


def trained(model, tensor_rates=False):
    optimizer = adam(model, WEIGHTS, BIASES)
    for group in optimizer.param_groups:
        rate = RATES[group["param_names"][0]]
        group["lr"] = torch.tensor(rate) if tensor_rates else rate
    train(model, optimizer, seeded(2, 4, 4))
    return optimizer


def by_name(model, optimizer):
    """Each parameter's state and rate."""
    rates = {p: float(group["lr"]) for group in optimizer.param_groups for p in group["params"]}
    states = {p: {field: whole(value) for field, value in optimizer.state.get(p, {}).items()} for p in rates}
    return {name: (states[p], rates[p]) for name, p in model.named_parameters() if p in rates}


@on_mesh(dp=2)
def test_other_orders_and_groups_train_on_as_one_device_does(mesh, tmp_path):
    reference, first = square(), fully_shard(square(), mesh=mesh)
    train(reference, trained(reference), seeded(1, 4, 4, seed=1))
    save({"model": first, "optim": trained(first)}, checkpoint_id=tmp_path)
    for groups in ([WEIGHTS[::-1], BIASES], [BIASES, WEIGHTS], [["2.bias"], WEIGHTS[::-1], ["0.bias"]]):
        model = fully_shard(square(), mesh=mesh)
        load({"model": model, "optim": (optimizer := adam(model, *groups))}, checkpoint_id=tmp_path)
        assert [group["param_names"] for group in optimizer.param_groups] == groups
        train(model, optimizer, seeded(1, 4, 4, seed=1))
        assert_close([whole(p) for p in model.parameters()], list(reference.parameters()))


def as_itself(model, optimizer, folder):
    load({"optim": optimizer}, checkpoint_id=folder)


def as_its_state_dict(model, optimizer, folder):
    load(state := {"optim": optimizer.state_dict()}, checkpoint_id=folder)
    optimizer.load_state_dict(state["optim"])


def as_named(model, optimizer, folder):
    load(state := {"optim": get_optimizer_state_dict(model, optimizer)}, checkpoint_id=folder)
    set_optimizer_state_dict(model, optimizer, state["optim"])


def as_read_blindly(model, optimizer, folder):
    load(state := {}, checkpoint_id=folder)
    set_optimizer_state_dict(model, optimizer, state["optim"])


@pytest.mark.parametrize("way", [as_itself, as_its_state_dict, as_named, as_read_blindly])
@pytest.mark.parametrize("kind", ["fresh", "used", "saved-by-name", "tensor-rates"])
def test_names_are_followed_on_every_way_of_loading(tmp_path, way, kind):
    first, second = square(), square()
    saved, optimizer = trained(first, kind == "tensor-rates"), adam(second, BIASES[::-1], WEIGHTS[::-1])
    if kind == "used":
        train(second, optimizer, seeded(1, 4, 4, seed=3))
    save(
        {"optim": get_optimizer_state_dict(first, saved) if kind == "saved-by-name" else saved}, checkpoint_id=tmp_path
    )
    way(second, optimizer, tmp_path)
    assert_close(by_name(second, optimizer), by_name(first, saved), rtol=0, atol=0)


def test_names_may_come_from_the_model_or_have_a_wrapper_s_prefix(tmp_path):
    first, second = square(), square()
    save({"model": first, "optim": (saved := trained(first))}, checkpoint_id=tmp_path)
    unnamed = torch.optim.Adam([{"params": map(second.get_parameter, names[::-1])} for names in (WEIGHTS, BIASES)])
    for optimizer in (unnamed, adam(second, WEIGHTS[::-1], BIASES, prefix="_orig_mod.module.")):
        load({"model": second, "optim": optimizer}, checkpoint_id=tmp_path)
        assert_close(by_name(second, optimizer), by_name(first, saved), rtol=0, atol=0)


def test_other_parameters_need_a_lenient_load(tmp_path):
    first, second = square(), square().append(nn.Linear(4, 4))
    save({"optim": (saved := trained(first))}, checkpoint_id=tmp_path)
    fewer, others = adam(second, ["2.weight"]), adam(second, ["3.weight", "2.weight"], BIASES)
    for optimizer, message in ((fewer, "which the state lacks"), (others, r"lacks '3\.weight'")):
        with pytest.raises(CheckpointError, match=message):
            load({"optim": optimizer}, checkpoint_id=tmp_path)
        assert not optimizer.state
        load({"optim": optimizer}, checkpoint_id=tmp_path, strict=False)
        assert_close(by_name(second, optimizer)["2.weight"], by_name(first, saved)["2.weight"], rtol=0, atol=0)
    assert second[3].weight not in others.state


def test_what_names_cannot_settle_is_refused_before_anything_changes(tmp_path):
    first, second = square(), square()
    saved = trained(first)
    save({"model": first, "optim": saved, "lr": lr_scheduler.StepLR(saved, 1)}, checkpoint_id=tmp_path)
    moved = adam(second, BIASES, WEIGHTS)
    twice = torch.optim.Adam([*second[0].named_parameters(), *second[2].named_parameters()])
    for parts, message in (
        ({"optim": adam(second, WEIGHTS + BIASES)}, "were saved with different settings"),
        ({"optim": adam(second, WEIGHTS, BIASES, prefix="x")}, "has none of 'x0.weight'"),
        ({"optim": twice}, "several are named 'weight'"),
        ({"optim": moved, "lr": lr_scheduler.StepLR(moved, 1)}, "StepLR goes by their positions"),
    ):
        with pytest.raises(CheckpointError, match=message):
            load({"model": second, **parts}, checkpoint_id=tmp_path)
    assert_same(second.state_dict(), square().state_dict())


@on_mesh(dp=2)
def test_groups_that_a_scheduler_treats_alike_may_change_places(mesh, tmp_path):
    def start(model, *groups):
        optimizer = adam(model, *groups)
        optimizer.param_groups[groups.index(WEIGHTS)]["weight_decay"] = 0.5
        phases = [lr_scheduler.LinearLR(optimizer), lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)]
        return {"model": model, "optim": optimizer, "rate": lr_scheduler.SequentialLR(optimizer, phases, [2])}

    reference, first = start(square(), WEIGHTS, BIASES), start(fully_shard(square(), mesh=mesh), WEIGHTS, BIASES)
    second = start(fully_shard(square(), mesh=mesh), BIASES, WEIGHTS)
    scheduled(*reference.values(), range(4))
    scheduled(*first.values(), range(1))
    save(first, checkpoint_id=tmp_path)
    load(second, checkpoint_id=tmp_path)
    scheduled(*second.values(), range(1, 4))
    assert_close([whole(p) for p in second["model"].parameters()], list(reference["model"].parameters()))


def scheduled(model, optimizer, scheduler, steps):
    for step in steps:
        train(model, optimizer, seeded(1, 4, 4, seed=step))
        scheduler.step()


@on_mesh(dp=2)
def test_a_scheduler_made_after_a_flattened_load_goes_on_as_on_one_device(mesh, tmp_path):
    def run(model, steps):
        optimizer = adam(model, WEIGHTS, BIASES)
        if steps.start:
            weights, moments = get_state_dict(model, optimizer, options=FLAT)
            load({"model": weights, "optim": moments}, checkpoint_id=tmp_path)
            set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments, options=FLAT)
        scheduler = lr_scheduler.OneCycleLR(optimizer, [0.1, 0.02], total_steps=9, last_epoch=steps.start - 1)
        scheduled(model, optimizer, scheduler, steps)
        return get_state_dict(model, optimizer, options=FLAT)

    weights, moments = run(fully_shard(square(), mesh=mesh), range(2))
    save({"model": weights, "optim": moments}, checkpoint_id=tmp_path)
    resumed, _ = run(fully_shard(square(), mesh=mesh), range(2, 4))
    assert_close({name: whole(tensor) for name, tensor in resumed.items()}, run(square(), range(4))[0])


SCHEDULERS = {
    "step": lambda optimizer: lr_scheduler.StepLR(optimizer, 1),
    "one-cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9),
    "swa": lambda optimizer: swa_utils.SWALR(optimizer, 0.05),
    "none": lambda optimizer: None,
}


@pytest.mark.parametrize(
    ("before", "after"), [("step", "none"), ("one-cycle", "none"), ("swa", "step"), ("none", "swa")]
)
def test_a_flattened_state_brings_back_just_the_settings_that_were_saved(tmp_path, before, after):
    first, second = square(), square()
    saved, optimizer = trained(first), adam(second, WEIGHTS, BIASES)
    SCHEDULERS[before](saved), SCHEDULERS[after](optimizer)
    save({"optim": get_optimizer_state_dict(first, saved, options=FLAT)}, checkpoint_id=tmp_path)
    flat = get_optimizer_state_dict(second, optimizer, options=FLAT)
    load({"optim": flat}, checkpoint_id=tmp_path)
    set_optimizer_state_dict(second, optimizer, flat, options=FLAT)
    assert optimizer.state_dict()["param_groups"] == saved.state_dict()["param_groups"]


@on_mesh(dp=2)
def test_an_empty_model_state_sets_the_optimizer_alone(mesh):
    first = square()
    weights, moments = get_state_dict(first, saved := trained(first))
    broadcast = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    for options, given in ((None, moments), (broadcast, {} if mesh.get_rank() else moments)):
        model = fully_shard(square(), mesh=mesh)
        optimizer = adam(model, WEIGHTS, BIASES)
        found = set_state_dict(model, optimizer, model_state_dict={}, optim_state_dict=given, options=options)
        assert found == ([], [])
        # Adam keeps `step` on the host, but for one that it makes while CUDA is the default device.
        assert_close(by_name(model, optimizer), by_name(first, saved), rtol=0, atol=0, check_device=False)
    for optimizers, given, message in ((optimizer, weights, "optim_state_dict is empty"), ([], {}, "it lacks")):
        with pytest.raises(CheckpointError, match=message):
            set_state_dict(model, optimizers, model_state_dict=given, optim_state_dict={})
    assert_same([whole(p.detach()) for p in model.parameters()], list(square().parameters()))
    set_state_dict(model, [], model_state_dict=weights, optim_state_dict={})
    assert_same([whole(p.detach()) for p in model.parameters()], list(first.parameters()))
