"""`parallelize_module`: names, shared and frozen weights, state dicts, and bad plans."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from shardmesh.dtensor import DTensor, Replicate, Shard
from shardmesh.dtensor.debug import CommDebugMode
from shardmesh.parallel import (
    ColwiseParallel,
    PlanError,
    PrepareModuleInput,
    PrepareModuleOutput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from tests.harness import on_mesh, seeded
from tests.parallel.tensor.support import (
    CLOSE,
    Block,
    Transposed,
    assert_matches,
    assert_matches_on_shards,
    assert_same_weights,
    block_plan,
    mlp,
    mlp_plan,
    parallel_copy,
    whole,
)


def tied_model():
    model = nn.Sequential(nn.Embedding(11, 6), nn.Tanh(), nn.Linear(6, 11, bias=False))
    model[2].weight = model[0].weight
    return model


@pytest.mark.parametrize("how", ["alike", "otherwise", "one-only", "two-calls"])
@on_mesh(tp=4)
def test_tied_weights_stay_one_parameter(mesh, how):
    reference = tied_model()
    model = copy.deepcopy(reference)
    table = (
        ColwiseParallel(output_layouts=Replicate())
        if how == "otherwise"
        else RowwiseParallel(input_layouts=Replicate())
    )
    plan = {"0": table} | ({} if how == "one-only" else {"2": ColwiseParallel(output_layouts=Replicate())})
    if how == "two-calls":
        for name, style in plan.items():
            parallelize_module(model.get_submodule(name), mesh, style)
    else:
        parallelize_module(model, mesh, plan)
    assert model[0].weight is model[2].weight
    assert_matches(model, reference, torch.randint(11, (2, 5)))


@on_mesh(tp=2)
def test_a_module_with_two_names_is_split_once(mesh):
    inner = mlp()
    reference = nn.Sequential(inner, inner)
    for plan in (mlp_plan("*."), mlp_plan("1."), mlp_plan("0.") | mlp_plan("1.")):
        reference.zero_grad()
        assert_matches(parallel_copy(reference, mesh, plan), reference, seeded(3, 6))


@on_mesh(tp=2)
def test_frozen_weights_stay_frozen_and_can_be_thawed(mesh):
    reference = Block()
    for part in (reference.n1, reference.attn.k, reference.mlp.down):
        part.requires_grad_(False)
    model = parallel_copy(reference, mesh, block_plan(True))
    assert [p.requires_grad for p in model.parameters()] == [p.requires_grad for p in reference.parameters()]
    assert_matches_on_shards(model, reference, seeded(2, 4, 16), mesh)
    for module in (model, reference):
        module.requires_grad_(True)
    assert_matches_on_shards(model, reference, seeded(2, 4, 16), mesh)
    assert model.n1.weight.grad.placements == (Replicate(),)


@on_mesh(tp=2)
def test_training_with_clipping_over_split_and_whole_layers(mesh):
    reference = nn.Sequential(mlp(hidden=7), nn.Linear(6, 3))
    model, norms = parallel_copy(reference, mesh, mlp_plan("0.")), []
    for module in (model, reference):
        optimizer = torch.optim.AdamW(module.parameters(), 0.05, eps=1e-4)
        for step in range(3):
            optimizer.zero_grad()
            module(seeded(5, 6, seed=step)).square().sum().backward()
            norms.append(whole(nn.utils.clip_grad_norm_(module.parameters(), 0.5)))
            optimizer.step()
    assert_close(norms[:3], norms[3:])
    assert_same_weights(model, reference, **CLOSE)


@pytest.mark.parametrize("source", [0, 1, None])
@on_mesh(tp=2)
def test_weights_come_from_the_source_rank(mesh, source):
    models = [nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)) for _ in range(2)]
    nn.init.normal_(models[1][1].weight)
    rank, plan = mesh.get_local_rank(), {"0": ColwiseParallel(), "1": SequenceParallel()}
    with mesh:
        model = parallelize_module(copy.deepcopy(models[rank]), parallelize_plan=plan, src_data_rank=source)
    origin = models[rank if source is None else source]
    assert_close(model[0].weight.to_local(), origin[0].weight.chunk(2)[rank])
    assert_close(model[1].weight.to_local(), origin[1].weight)


@on_mesh(tp=4)
def test_starting_on_meta_gives_one_devices_weights(mesh):
    with torch.device("meta"):
        reference, model = Block(hidden=10), Block(hidden=10)
    parallelize_module(model, mesh, block_plan(True))
    for module in (reference, model):
        module.to_empty(device=mesh.device)
        torch.manual_seed(0)
        for part in module.modules():
            getattr(part, "reset_parameters", lambda: None)()
        nn.init.normal_(module.n2.gain)
        module.double().float()
    assert_same_weights(model, reference, rtol=0, atol=0)
    _, backward = assert_matches_on_shards(model, reference, seeded(2, 8, 16), mesh)
    assert backward["all_reduce"] == 1


@on_mesh(tp=2)
def test_layers_on_meta_are_given_no_memory(mesh):
    with torch.device("meta"):  # Each is far larger than any machine's memory.
        model = nn.Sequential(nn.Embedding(2**26, 2**20), Transposed(2**26, 2**20))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        parallelize_module(model, mesh, {"0": RowwiseParallel(), "1": ColwiseParallel()})
    assert [event.name for event in profile.events() if "zero" in event.name] == []
    assert [p.to_local().shape[-2:] for p in model.parameters()][:2] == [(2**25, 2**20), (2**26, 2**19)]


@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize("assign", [False, True])
@on_mesh(tp=2)
def test_load_state_dict(mesh, assign, swap):
    reference = Block()
    source, model = (
        parallel_copy(reference, mesh, block_plan(True)),
        parallelize_module(Block(), mesh, block_plan(True)),
    )
    for module in (model, reference):
        module.attn.q.requires_grad_(False)
    state = source.state_dict()
    assert (list(state), state._metadata) == (list(reference.state_dict()), reference.state_dict()._metadata)
    torch.__future__.set_swap_module_params_on_conversion(swap)
    try:
        model.load_state_dict(state, assign=assign)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    _, backward = assert_matches_on_shards(model, reference, seeded(2, 4, 16), mesh)
    assert backward["all_reduce"] == 1


@pytest.mark.parametrize("assign", [False, True])
@on_mesh(tp=2)
def test_load_whole_weights(mesh, assign):
    reference, model = Block(), parallelize_module(Block(), mesh, block_plan(True))
    model.load_state_dict(copy.deepcopy(reference.state_dict()), assign=assign)
    assert model.attn.q.weight.placements == (Shard(0),)
    assert_matches_on_shards(model, reference, seeded(2, 4, 16), mesh)


@on_mesh(tp=2)
def test_a_parallel_module_pickles(mesh):
    reference = nn.Sequential(nn.Embedding(5, 6), nn.LayerNorm(6), mlp())
    plan = {"0": RowwiseParallel(input_layouts=Replicate()), "1": SequenceParallel(input_layouts=Replicate())}
    model = parallel_copy(reference, mesh, plan | mlp_plan("2."))
    assert_matches(pickle.loads(pickle.dumps(model)), reference, torch.randint(5, (2, 4)))


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ({"attn.qq": ColwiseParallel()}, r"'attn.qq' matches no submodule of Block; did you mean 'attn.q'"),
        ({"n1": ColwiseParallel()}, "n1: ColwiseParallel cannot split a LayerNorm"),
        ({"mlp": RowwiseParallel()}, "name the layers in it instead, such as 'gate'"),
        (
            {"attn.q": ColwiseParallel(output_layouts=Shard(-1, block=5))},
            "multiple of 5 features, but the layer has 16",
        ),
        ({"attn.*": ColwiseParallel(), "attn.o": RowwiseParallel()}, "give attn.o two styles"),
        (
            {
                "attn": PrepareModuleInput(
                    input_kwarg_layouts={"y": Shard(0)}, desired_input_kwarg_layouts={"y": Shard(0)}
                )
            },
            "no argument 'y'",
        ),
    ],
    ids=["name", "norm", "parent", "block", "twice", "keyword"],
)
@on_mesh(tp=2)
def test_a_bad_plan_changes_nothing(mesh, plan, message):
    model = Block()
    with pytest.raises(PlanError, match=message), CommDebugMode() as sent:
        parallelize_module(model, mesh, {"mlp.up": ColwiseParallel()} | plan)
    assert sent.get_total_counts() == 0
    assert not any(isinstance(p, DTensor) for p in model.parameters())


@on_mesh(dp=2, tp=2)
def test_bad_meshes_and_values(mesh):
    with pytest.raises(PlanError, match=r"mesh of one axis.*mesh\['tp'\]"):
        parallelize_module(mlp(), mesh, mlp_plan())
    tp, x = mesh["tp"], seeded(4, 6)
    with pytest.raises(PlanError, match="already has ColwiseParallel"):
        parallelize_module(parallelize_module(mlp(), tp, mlp_plan()), tp, mlp_plan())
    with pytest.raises(PlanError, match="holds 4 on this rank, but its input has 8"):
        parallelize_module(mlp(), tp, {"2": RowwiseParallel()})(x)
    with pytest.raises(PlanError, match="was given a DTensor on"):
        parallelize_module(mlp(), tp, mlp_plan())(DTensor.from_local(x, mesh["dp"]))
    with pytest.raises(ValueError, match="out of range for a tensor of 2 dims"):
        parallelize_module(nn.LayerNorm(6), tp, SequenceParallel(sequence_dim=2))(x)
    two = (Shard(0), Shard(0))
    with pytest.raises(PlanError, match="2 entries but Identity was called with 1"):
        parallelize_module(nn.Identity(), tp, PrepareModuleInput(input_layouts=two, desired_input_layouts=two))(x)
    with pytest.raises(PlanError, match="2 entries but Identity returned 1"):
        parallelize_module(nn.Identity(), tp, PrepareModuleOutput(output_layouts=two, desired_output_layouts=two))(x)
    with pytest.raises(PlanError, match="has 2 entries but desired_input_layouts has 1"):
        PrepareModuleInput(input_layouts=two, desired_input_layouts=Replicate())
    with pytest.raises(TypeError, match="takes one Shard"):
        ColwiseParallel(output_layouts=[Shard(0)])
    with pytest.raises(TypeError, match="styles such as"):
        parallelize_module(mlp(), tp, {"0": ColwiseParallel})


@on_mesh(tp=2)
def test_ranks_that_are_given_different_batches_are_told(mesh):
    table = parallelize_module(nn.Embedding(4, 4), mesh, RowwiseParallel(input_layouts=Replicate()))
    with pytest.warns(UserWarning, match="gave it different values") as caught:
        table(torch.tensor([mesh.get_local_rank()]))
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match="Linear under ColwiseParallel"):
        parallelize_module(mlp(), mesh, mlp_plan())(seeded(3, 6, seed=mesh.get_local_rank()))


@on_mesh(tp=2)
def test_the_watchdog_is_told_the_shape_of_a_plain_shard(mesh, monkeypatch):
    told = []
    monkeypatch.setattr(type(mesh.group()), "agree", lambda _, what, fingerprint, advice: told.append(fingerprint))
    wrap = PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Shard(1))
    for module, style in ((nn.LayerNorm(6), SequenceParallel()), (nn.Tanh(), SequenceParallel()), (nn.Tanh(), wrap)):
        told.clear()
        parallelize_module(module, mesh, style)(seeded(1, 2 + mesh.get_local_rank(), 6))
        first, second = mesh.group().exchange(told)
        assert first != second
