"""Models and optimizers: out of one wrapping and into another, against the same training on one device."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close

from shardmesh.checkpoint import (
    CheckpointError,
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
    get_state_dict,
    load,
    save,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from shardmesh.dtensor import DTensor
from shardmesh.parallel import ColwiseParallel, RowwiseParallel, fully_shard, parallelize_module
from tests.checkpoint.common import assert_same, mlp, train, whole
from tests.harness import on_mesh, seeded

OPTIMIZERS = ["Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop"]
OPTIMIZERS += ["Rprop", "SGD"]
FULL = StateDictOptions(full_state_dict=True)


def optimizer_of(name, model):
    return getattr(torch.optim, name)(model.parameters(), lr=0.02, **({"momentum": 0.9} if name == "SGD" else {}))


def over_grid(model, mesh):
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return fully_shard(model, mesh=mesh["dp"])


def weights(model):
    return {name: whole(value) for name, value in model.state_dict().items()}


def save_both(model, optimizer, folder, options=None):
    save(
        dict(zip(("model", "optim"), get_state_dict(model, optimizer, options=options), strict=True)),
        checkpoint_id=folder,
    )


def load_both(model, optimizer, folder, options=None, **named):
    state = dict(zip(("model", "optim"), get_state_dict(model, optimizer, options=options), strict=True))
    load(state, checkpoint_id=folder, **named)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"], options=options)


@on_mesh(dp=2, tp=2)
def test_every_optimizer_resumes_exactly_on_its_mesh_and_closely_on_others(mesh, tmp_path):
    batches = seeded(4, 8, 6)
    for name in OPTIMIZERS:
        first = over_grid(mlp(), mesh)
        optimizer = optimizer_of(name, first)
        train(first, optimizer, batches[:2])
        save_both(first, optimizer, tmp_path)
        train(first, optimizer, batches[2:])
        wrappings = {"same": over_grid, "other": lambda m, mesh: fully_shard(m, mesh=mesh._flatten()), "none": None}
        for kind, wrapping in wrappings.items():
            second = wrapping(mlp(seed=1), mesh) if wrapping else mlp(seed=1)
            fresh = optimizer_of(name, second)
            load_both(second, fresh, tmp_path, no_dist=wrapping is None)
            train(second, fresh, batches[2:])
            if kind == "same":
                assert_same(weights(second), weights(first), name)
            else:
                assert_close(weights(second), weights(first), msg=lambda text: f"{name}, {kind}: {text}")  # noqa: B023


@on_mesh(dp=2, tp=2)
def test_modules_optimizers_and_schedulers_go_in_the_state_as_they_are(mesh, tmp_path):
    def run(model):
        optimizer = torch.optim.AdamW(model.parameters(), 0.05, fused=True)
        return {"model": model, "optim": optimizer, "lr": torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])}

    def advance(state, batches):
        for batch in batches:
            train(state["model"], state["optim"], [batch])
            state["lr"].step()

    batches, reference, first = seeded(5, 8, 6), run(mlp()), run(over_grid(mlp(), mesh))
    advance(reference, batches)
    advance(first, batches[:2])
    save(first, checkpoint_id=tmp_path)
    second = run(fully_shard(mlp(seed=1), mesh=mesh._flatten()))
    with pytest.raises(CheckpointError, match="pass the optimizer itself"):
        load({"optim": second["optim"].state_dict()}, checkpoint_id=tmp_path)
    load(second, checkpoint_id=tmp_path)
    for parameter in second["model"].parameters():
        assert second["optim"].state[parameter]["exp_avg"].placements == parameter.placements
    advance(second, batches[2:])
    assert_close(weights(second["model"]), weights(reference["model"]))


@on_mesh(dp=4)
def test_loading_into_a_state_dict_reaches_parameters_that_fsdp_has_gathered(mesh, tmp_path):
    reference, model, batch = mlp(), fully_shard(mlp(seed=1), mesh=mesh, reshard_after_forward=False), seeded(4, 6)
    save(reference.state_dict(), checkpoint_id=tmp_path)
    with torch.no_grad():
        model(batch)
        load(model.state_dict(), checkpoint_id=tmp_path)
        assert_close(model(batch), reference(batch))


class Odd(nn.Module):
    """A scalar parameter, one that gets no gradient, and a frozen one."""

    def __init__(self, seed=0):
        super().__init__()
        self.body, self.scale = mlp(seed=seed), nn.Parameter(torch.tensor(0.7 + seed))
        self.unused, self.frozen = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(3), requires_grad=False)

    def forward(self, x):
        return self.body(x) * self.scale


@pytest.mark.parametrize("flat", [False, True], ids=["nested", "flat"])
@on_mesh(dp=4)
def test_only_the_parameters_that_had_state_get_it(mesh, tmp_path, flat):
    options, batches = StateDictOptions(flatten_optimizer_state_dict=flat), seeded(3, 4, 6)
    reference = Odd()
    optimizer = optimizer_of("NAdam", reference)
    train(reference, optimizer, batches[:2])
    save_both(reference, optimizer, tmp_path, options)
    model = fully_shard(Odd(seed=1), mesh=mesh)
    fresh = optimizer_of("NAdam", model)
    load_both(model, fresh, tmp_path, options)
    assert model.unused not in fresh.state and len(fresh.state) == 5
    kinds = {name: isinstance(value, DTensor) for name, value in fresh.state[model.scale].items()}
    assert kinds == {"step": False, "mu_product": False, "exp_avg": True, "exp_avg_sq": True}
    train(reference, optimizer, batches[2:])
    train(model, fresh, batches[2:])
    assert_close(weights(model), weights(reference))


def test_asking_for_a_fresh_optimizer_s_state_changes_nothing_and_loading_it_resets_a_used_one(tmp_path):
    model = mlp()
    optimizer, before = optimizer_of("AdamW", model), copy.deepcopy(model.state_dict())
    save_both(model, optimizer, tmp_path)
    assert not optimizer.state and all(parameter.grad is None for parameter in model.parameters())
    train(model, optimizer, seeded(2, 4, 6))
    load_both(model, optimizer, tmp_path)
    assert not optimizer.state
    assert_same(model.state_dict(), before)


def test_loading_keeps_the_optimizer_s_kernels_tensors_and_counters(tmp_path):
    first, second = mlp().bfloat16(), mlp().bfloat16()
    saved = torch.optim.NAdam(first.parameters(), lr=0.25, foreach=True)
    train(first, saved, seeded(2, 4, 6).bfloat16())
    save_both(first, saved, tmp_path)
    rate = torch.tensor(1.0)
    loaded = torch.optim.NAdam(second.parameters(), lr=rate, foreach=False)
    load_both(second, loaded, tmp_path)
    assert loaded.param_groups[0]["lr"] is rate and rate == 0.25 and loaded.param_groups[0]["foreach"] is False
    assert_same(loaded.state_dict()["state"], saved.state_dict()["state"])
    moment = loaded.state[second[0].weight]["exp_avg"]
    load_both(second, loaded, tmp_path)
    assert loaded.state[second[0].weight]["exp_avg"] is moment


def test_optimizers_take_their_own_parameters_in_any_order_and_grouping():
    first, second = mlp(), mlp()
    saved = [torch.optim.Adam(first[0].parameters(), 0.1), torch.optim.Adam(first[2].parameters(), 0.2)]
    for optimizer in saved:
        train(first, optimizer, seeded(1, 4, 6))
    state = get_optimizer_state_dict(first, saved)
    joint = torch.optim.Adam([{"params": [second[2].bias, second[2].weight]}, {"params": second[0].parameters()}])
    set_optimizer_state_dict(second, joint, state)
    assert [group["lr"] for group in joint.param_groups] == [0.2, 0.1]
    assert_same(joint.state[second[2].bias], saved[1].state[first[2].bias])
    with pytest.raises(CheckpointError, match="are one group here, but were saved with different settings"):
        set_optimizer_state_dict(second, torch.optim.Adam(second.parameters()), state)
    with pytest.raises(CheckpointError, match="not a SGD: it has no 'dampening'"):
        set_optimizer_state_dict(second, torch.optim.SGD(second[0].parameters()), state)
    with pytest.raises(CheckpointError, match=r"lacks '2\.bias', '2\.weight'"):
        set_optimizer_state_dict(second, joint, get_optimizer_state_dict(first, saved[0]))
    with pytest.raises(CheckpointError, match="that the model does not"):
        get_optimizer_state_dict(second, saved)


@pytest.mark.parametrize("kind", ["plain-sgd", "never-stepped", "only-numbers"])
def test_an_optimizer_without_tensors_loads(tmp_path, kind):
    first, second = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    make = torch.optim.Adam if kind == "never-stepped" else torch.optim.SGD
    saved, used = make(first.parameters(), lr=0.5), make(second.parameters())
    if kind == "only-numbers":
        saved.state[first.bias]["calls"] = 3
    second(torch.ones(2)).sum().backward()
    used.step()
    save({"optim": saved}, checkpoint_id=tmp_path)
    load({"optim": used}, checkpoint_id=tmp_path)
    assert used.state_dict() == saved.state_dict()


def test_state_of_another_shape_does_not_load_into_a_fresh_optimizer(tmp_path):
    first, second = mlp(), mlp(hidden=7)
    optimizer, fresh = optimizer_of("Adam", first), optimizer_of("Adam", second)
    train(first, optimizer, seeded(1, 4, 6))
    save({"optim": optimizer}, checkpoint_id=tmp_path)
    with pytest.raises(CheckpointError, match=r"exp_avg' has shape \(10, 6\), and its parameter has \(7, 6\)"):
        load({"optim": fresh}, checkpoint_id=tmp_path)
    with pytest.raises(CheckpointError, match=r"exp_avg' has shape \(10, 6\), and its parameter has \(7, 6\)"):
        set_optimizer_state_dict(second, fresh, get_optimizer_state_dict(first, optimizer))
    assert not fresh.state


def test_an_optimizer_that_keeps_lists_of_tensors_resumes(tmp_path):
    def step(model, optimizer):
        def closure():
            optimizer.zero_grad()
            loss = (model(seeded(4, 6)) - 1).square().mean()
            loss.backward()
            return loss

        optimizer.step(closure)

    first, second = mlp(), mlp(seed=1)
    saved, fresh = (torch.optim.LBFGS(model.parameters(), max_iter=3) for model in (first, second))
    step(first, saved)
    save_both(first, saved, tmp_path)
    load_both(second, fresh, tmp_path)
    step(first, saved)
    step(second, fresh)
    assert_same(second.state_dict(), first.state_dict())


@on_mesh(dp=2, tp=2)
def test_full_state_is_gathered_and_set_from_every_rank_or_from_rank_0(mesh):
    batches, reference, model = seeded(3, 8, 6), mlp(hidden=5), over_grid(mlp(hidden=5), mesh)
    optimizers = [optimizer_of("Adam", each) for each in (reference, model)]
    train(reference, optimizers[0], batches[:2])
    train(model, optimizers[1], batches[:2])
    everywhere = copy.deepcopy(get_state_dict(model, optimizers[1], options=FULL))
    assert_close(everywhere[0], dict(reference.state_dict()))
    assert_close(everywhere[1]["state"], get_optimizer_state_dict(reference, optimizers[0])["state"])
    on_first = copy.deepcopy(get_state_dict(model, optimizers[1], options=StateDictOptions(True, cpu_offload=True)))
    if mesh.get_rank():
        assert on_first == ({}, {})
    else:
        torch.save(on_first, stream := io.BytesIO())
        on_first = torch.load(io.BytesIO(stream.getvalue()), weights_only=True)
        assert on_first[0]["0.weight"].is_cpu
    train(reference, optimizers[0], batches[2:])
    broadcast = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    sharded = copy.deepcopy(get_state_dict(model, optimizers[1], options=StateDictOptions(cpu_offload=True)))
    for (model_state, optim_state), options in ((everywhere, FULL), (on_first, broadcast), (sharded, None)):
        second = fully_shard(mlp(hidden=5, seed=1), mesh=mesh._flatten())
        fresh = optimizer_of("Adam", second)
        set_state_dict(second, fresh, model_state_dict=model_state, optim_state_dict=optim_state, options=options)
        train(second, fresh, batches[2:])
        assert_close(weights(second), weights(reference))
    with pytest.raises(CheckpointError, match=r"it lacks '2\.bias'"):
        set_model_state_dict(model, {k: v for k, v in on_first[0].items() if k != "2.bias"}, options=broadcast)


def test_a_full_state_dict_does_not_change_with_the_model():
    class Counting(nn.Linear):
        def get_extra_state(self):
            return self.kept

    model = Counting(2, 2)
    model.kept = {"seen": [1]}
    state, _ = get_state_dict(model, [], options=FULL)
    model.kept["seen"].append(2)
    assert state["_extra_state"] == {"seen": [1]}


@on_mesh(dp=4)
def test_a_full_state_fills_a_model_on_meta_and_keeps_its_ties(mesh):
    def tied():
        model = nn.Sequential(nn.Embedding(11, 4), nn.Linear(4, 11, bias=False))
        model[1].weight = model[0].weight
        return model

    reference, tokens = tied(), torch.arange(8)
    for wrap in (lambda model: fully_shard(model, mesh=mesh), lambda model: model):
        with torch.device("meta"):
            model = tied()
        set_model_state_dict(wrap(model), reference.state_dict(), options=FULL)
        assert model[0].weight is model[1].weight and model[0].weight.requires_grad
        assert_close(model(tokens), reference(tokens))


def test_names_are_those_of_the_unwrapped_model():
    plain, inner = mlp(), mlp(seed=1)
    inner[0], inner[2] = checkpoint_wrapper(inner[0]), torch.compile(inner[2])
    wrapped = torch.compile(inner)
    model_state, optim_state = get_state_dict(wrapped, optimizer_of("SGD", wrapped))
    assert list(model_state) == list(plain.state_dict()) == optim_state["param_groups"][0]["params"]
    assert set_model_state_dict(wrapped, plain.state_dict()) == ([], [])
    assert_same(list(wrapped.parameters()), list(plain.parameters()))


def test_options_select_parts_of_a_model():
    model, other = Odd(), Odd(seed=1)
    trained = StateDictOptions(ignore_frozen_params=True)
    assert set(model.state_dict()) - set(get_model_state_dict(model, options=trained)) == {"frozen"}
    assert set_model_state_dict(other, get_model_state_dict(model, options=trained), options=trained) == ([], [])
    assert list(get_model_state_dict(model, submodules={model.body[2]})) == ["body.2.weight", "body.2.bias"]
    short = StateDictOptions(keep_submodule_prefixes=False, strict=False)
    part = get_model_state_dict(model, submodules={model.body[2]}, options=short)
    assert list(part) == ["weight", "bias"]
    other = Odd(seed=1)
    found = set_model_state_dict(other, {other.body[2]: part, "extra": torch.ones(1)}, options=short)
    assert found.unexpected_keys == ["extra"] and "body.0.weight" in found.missing_keys
    assert_same(other.body[2].state_dict(), model.body[2].state_dict())


def test_a_state_dict_that_does_not_fit_changes_nothing():
    model = mlp()
    with pytest.raises(CheckpointError, match=r"'2\.bias' is \(4,\) in it, and \(3,\) in the model"):
        set_model_state_dict(model, mlp(seed=1).state_dict() | {"2.bias": torch.ones(4)})
    assert_same(model.state_dict(), mlp().state_dict())
