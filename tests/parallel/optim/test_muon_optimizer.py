"""On one device, Muon is torch's Muon and torch's AdamW, and behaves as any optimizer."""

import copy
import inspect

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from shardmesh.parallel import Muon
from tests.harness import seeded
from tests.parallel.optim.support import OneDevice, assert_steps_as_one_device, draw_gradients


def plain(dtype=torch.float32, **shapes):
    return {
        name: nn.Parameter(seeded(shape, seed=index, dtype=dtype)) for index, (name, shape) in enumerate(shapes.items())
    }


def run(optimizer, reference, parameters, schedulers=(), steps=3):
    for seed in range(steps):
        reference.step(draw_gradients(parameters, seed))
        optimizer.step()
        for scheduler in schedulers:
            scheduler.step()
    reference.assert_matches(parameters)


def test_the_arguments_start_with_torchs():
    ours, theirs = (list(inspect.signature(kind).parameters.values()) for kind in (Muon, torch.optim.Muon))
    assert [(each.name, each.default) for each in ours[: len(theirs)]] == [(each.name, each.default) for each in theirs]


@pytest.mark.parametrize(
    "options",
    [
        {"nesterov": False, "momentum": 0.5},
        {"weight_decay": 0, "adjust_lr_fn": "match_rms_adamw"},
        {"ns_steps": 2, "ns_coefficients": (1.5, -0.5, 0.1), "eps": 100.0, "adjust_lr_fn": "original"},
        {"ns_steps": 0},
        {"lr": torch.tensor([0.05])},
    ],
    ids=str,
)
def test_each_setting_acts_as_in_torch(options):
    assert_steps_as_one_device(plain(wide=(5, 12), tall=(12, 5), stack=(2, 9, 4)), **options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64], ids=str)
def test_the_bits_are_torchs(dtype):
    """The rates are powers of two: whether torch rounds rate times update, in 16 bits, depends on the strides."""
    parameters = plain(dtype, wide=(24, 40), tall=(48, 12))
    parameters["transposed"] = nn.Parameter(seeded(8, 8, dtype=dtype).t())
    optimizer, reference = Muon(parameters.values(), lr=0.125), OneDevice(parameters, lr=0.125)
    run(optimizer, reference, parameters)
    assert all(torch.equal(x, reference.weights[name]) for name, x in parameters.items())


def test_shapes_and_names_say_what_is_a_matrix():
    matrices = plain(linear=(3, 5), experts=(2, 8, 9))
    others = plain(norm=(5,), scale=(), expert_bias=(4, 9), depthwise=(9, 1, 31), conv1d=(9, 9, 3), places=(1, 9, 9))
    others |= plain(conv2d=(9, 9, 8, 8)) | plain(torch.complex64, rotation=(3,))
    others["channels_last"] = nn.Parameter(seeded(2, 3, 4, 4).contiguous(memory_format=torch.channels_last))
    adamw = {"lr": 0.01, "betas": (0.8, 0.9), "eps": 0.1, "weight_decay": 0.3}
    optimizer = Muon((matrices | others).items(), lr=0.1, **{f"adamw_{name}": x for name, x in adamw.items()})
    run(optimizer, OneDevice(matrices, others, adamw, lr=0.1), matrices | others)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({}, {"lr": 0.01, "weight_decay": 0.2}),
        ({"lr": 0.03, "weight_decay": 0.0, "eps": 0.1, "betas": (0.5, 0.6)},) * 2,
        ({"adamw_lr": 0.04, "adamw_weight_decay": 0.5}, {"lr": 0.04, "weight_decay": 0.5}),
    ],
    ids=["defaults", "adamws-names", "muons-names"],
)
def test_a_group_can_opt_out(given, meant):
    matrices, others = plain(linear=(3, 5)), plain(embedding=(7, 5))
    groups = [{"params": matrices.values()}, {"params": others.values(), "use_muon": False, **given}]
    optimizer = Muon(groups, lr=0.1, adamw_lr=0.01, adamw_weight_decay=0.2)
    assert optimizer.param_groups[1]["lr"] == meant["lr"]
    run(optimizer, OneDevice(matrices, others, meant, lr=0.1), matrices | others)


@pytest.mark.parametrize("number", [float, torch.tensor])
def test_a_scheduler_moves_both_rates(number):
    matrices, others = plain(linear=(3, 5)), plain(norm=(5,))
    optimizer = Muon((matrices | others).values(), lr=number(0.1), adamw_lr=0.01)
    reference = OneDevice(matrices, others, {"lr": 0.01, "weight_decay": 0.1}, lr=0.1)
    schedulers = [lr_scheduler.LambdaLR(each, lambda step: step / 2) for each in (optimizer, *reference.optimizers)]
    run(optimizer, reference, matrices | others, schedulers, steps=4)


def test_a_closure_runs_with_gradients():
    model = nn.Linear(4, 3)
    before, losses = model.weight.detach().clone(), []

    def closure():
        losses.append(model(seeded(2, 4)).square().sum())
        losses[0].backward()
        return losses[0]

    assert Muon(model.parameters()).step(closure) is losses[0]
    assert not torch.equal(model.weight, before)


def test_a_copy_and_an_optimizer_without_names_go_on_alike():
    parameters = plain(weight=(3, 5), expert_bias=(4, 5))
    optimizer = Muon(parameters.items(), lr=0.1, adamw_lr=0.01)
    draw_gradients(parameters, 0)
    optimizer.step()
    copied, twins = copy.deepcopy(optimizer), copy.deepcopy(parameters)
    unnamed, state = Muon(twins.values()), copy.deepcopy(optimizer.state_dict())
    del state["param_groups"][0]["param_names"]
    unnamed.load_state_dict(state)
    for each in (optimizer, copied, unnamed):
        draw_gradients(dict(enumerate(each.param_groups[0]["params"])), 1)
        each.step()
        assert all(map(torch.equal, each.param_groups[0]["params"], parameters.values()))


def test_it_continues_from_a_state_of_torchs_muon():
    parameters = plain(weight=(3, 5))
    reference = OneDevice(parameters, lr=0.1, momentum=0.5)
    reference.step(draw_gradients(parameters, 7))
    parameters["weight"].data.copy_(reference.weights["weight"])
    optimizer = Muon(parameters.values())
    optimizer.load_state_dict(copy.deepcopy(reference.optimizers[0].state_dict()))
    run(optimizer, reference, parameters)


@pytest.mark.parametrize("in_group", [False, True])
@pytest.mark.parametrize(
    "bad",
    [
        {"lr": -1},
        {"lr": torch.ones(2)},
        {"lr": 0.0, "adamw_lr": 0.1},
        {"momentum": float("nan")},
        {"weight_decay": "0.1"},
        {"ns_steps": 100},
        {"ns_steps": 2.0},
        {"ns_coefficients": (1, 2)},
        {"adjust_lr_fn": "rms"},
        {"adamw_betas": (0.9, 1.0)},
        {"adamw_eps": -1.0},
    ],
    ids=str,
)
def test_a_bad_setting_is_named(bad, in_group):
    weights = [nn.Parameter(seeded(2, 2))]
    with pytest.raises(ValueError, match=f"Muon's {list(bad)[-1]} "):
        Muon([{"params": weights, **bad}]) if in_group else Muon(weights, **bad)


@pytest.mark.parametrize(
    ("weight", "use_muon", "message"),
    [
        (seeded(3), True, r"'w' of shape \(3,\) is no matrix"),
        (seeded(2, 2, 2, 2), True, "flatten=True"),
        (seeded(2, 2, dtype=torch.complex64), None, "is complex"),
        (seeded(2, 2), "no", "use_muon must be one of"),
    ],
    ids=["vector", "kernel", "complex", "text"],
)
def test_a_group_that_is_refused_is_not_added(weight, use_muon, message):
    optimizer = Muon(plain(first=(2, 2)).items())
    with pytest.raises(ValueError, match=message):
        optimizer.add_param_group({"params": [("w", nn.Parameter(weight))], "use_muon": use_muon})
    assert len(optimizer.param_groups) == 1


def test_a_sparse_gradient_is_refused_before_anything_changes():
    parameters, table = plain(norm=(3,)), nn.Embedding(5, 3, sparse=True)
    draw_gradients(parameters, 0)
    table(torch.tensor([1])).sum().backward()
    with pytest.raises(RuntimeError, match="sparse=False"):
        Muon([{"params": parameters.values()}, {"params": table.parameters()}]).step()
    assert torch.equal(parameters["norm"], seeded(3))
