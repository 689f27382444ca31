"""Starting from the meta device, converting a sharded model, and loading into it."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from shardmesh.dtensor import DTensor, Shard, manual_seed
from shardmesh.parallel import CPUOffloadPolicy, fully_shard
from tests.harness import on_mesh, seeded
from tests.parallel.fsdp.oracle import assert_same_weights, assert_trains_alike, mean_square, sharded_copy, stack


def tied_stack():
    model = stack()
    model[3][0].weight = model[1][0].weight
    model[2].requires_grad_(False)
    model.register_buffer("count", torch.ones(3))
    return model


def initialize(model):
    for module in model.modules():
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()


@on_mesh(dp=2)
def test_a_sharded_weight_makes_new_tensors_as_trunc_normal_needs(mesh):
    reference = nn.Linear(6, 5)
    model = sharded_copy(reference, mesh)
    for m in (model, reference):
        manual_seed(3, mesh)
        nn.init.trunc_normal_(m.weight)
    assert_same_weights(model, reference)
    assert model.weight.new([1, 2]).equal(model.weight.new_tensor([1, 2]))


@on_mesh(dp=4)
def test_a_start_from_meta_draws_one_devices_weights(mesh):
    reference = tied_stack()
    with torch.device("meta"):
        model = sharded_copy(tied_stack(), mesh)
    assert all(p.is_meta for p in model.parameters())
    with pytest.raises(RuntimeError, match="to_empty"):
        model(seeded(2, 6))
    model.to_empty(device=mesh.device)
    for m in (model, reference):
        manual_seed(3, mesh)
        initialize(m)
    assert model[3][0].weight is model[1][0].weight
    assert_same_weights(model, reference, rtol=0, atol=0)
    assert_trains_alike(model, reference, mesh)


@on_mesh(dp=2)
def test_an_offloaded_start_from_meta(mesh):
    reference = stack()
    with torch.device("meta"):
        model = sharded_copy(stack(), mesh, offload_policy=CPUOffloadPolicy())
    model.to_empty(device="cpu")
    model.load_state_dict(reference.state_dict())
    assert mesh.device_type == "cpu" or model[0].weight._local_tensor.is_pinned()
    assert_trains_alike(model, reference, mesh)


@on_mesh(dp=4)
def test_a_shard_owns_only_its_memory(mesh):
    model = nn.Linear(8, 8)
    model.weight.no_decay, original = True, weakref.ref(model.weight)
    fully_shard(model, mesh=mesh)
    assert model.weight._local_tensor.untyped_storage().nbytes() == 2 * 8 * 4
    assert original() is None and model.weight.no_decay


@on_mesh(dp=2)
def test_nothing_keeps_a_model_or_its_graph_alive(mesh):
    model = sharded_copy(stack(), mesh)
    mean_square(model, seeded(2, 6)).backward()
    x = seeded(2, 6)
    model(x)
    saved, module = weakref.ref(x.untyped_storage()), weakref.ref(model[1][0])
    del x
    assert saved() is None
    del model
    gc.collect()
    assert module() is None


@on_mesh(dp=4)
def test_converting_the_dtype_after_training_has_begun(mesh):
    reference = tied_stack()
    model = sharded_copy(reference, mesh)
    assert_trains_alike(model, reference, mesh)
    model(seeded(2, 6))
    for m in (model, reference):
        m.to(torch.float64)
    assert_trains_alike(model, reference, mesh, loss=lambda m, x: m(x.double()).square().mean(), steps=1)


@on_mesh(dp=2)
def test_channels_last_weights(mesh):
    reference = nn.Sequential(nn.Unflatten(1, (3, 2, 1)), nn.Conv2d(3, 5, (2, 1)))
    model = sharded_copy(reference, mesh).to(memory_format=torch.channels_last)
    with torch.backends.cudnn.flags(allow_tf32=False):
        assert_trains_alike(model, reference, mesh)


@pytest.mark.parametrize("swap", [False, True], ids=["set", "swap"])
@pytest.mark.parametrize("assign", [False, True], ids=["copy", "assign"])
@pytest.mark.parametrize("source", ["shards", "other-shards", "whole"])
@on_mesh(dp=4)
def test_load_state_dict(mesh, source, assign, swap):
    reference, model = tied_stack(), sharded_copy(tied_stack(), mesh, reshard_after_forward=False)
    model(seeded(2, 6))
    if source == "whole":
        state = copy.deepcopy(reference).state_dict()
    else:
        state = sharded_copy(reference, mesh, shard_placement_fn=lambda p: Shard(-(source != "shards"))).state_dict()
    torch.__future__.set_swap_module_params_on_conversion(swap)
    try:
        model.load_state_dict(state, assign=assign)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert list(model.state_dict()) == list(reference.state_dict())
    assert model.state_dict()._metadata == reference.state_dict()._metadata
    assert [p.requires_grad for p in model.parameters()] == [p.requires_grad for p in reference.parameters()]
    assert all(isinstance(p, nn.Parameter) and p.placements == (Shard(0),) for p in model.parameters())
    assert_trains_alike(model, reference, mesh, steps=2)


@on_mesh(dp=4)
def test_assigning_whole_weights_to_a_meta_model(mesh):
    reference = tied_stack()
    with torch.device("meta"):
        model = sharded_copy(tied_stack(), mesh)
    state = copy.deepcopy(reference).state_dict()
    model.load_state_dict(state, assign=True)
    assert not any(isinstance(value, DTensor) for value in state.values())
    assert_trains_alike(model, reference, mesh)


@on_mesh(dp=2)
def test_replacing_a_parameter_is_an_error(mesh):
    model, x = sharded_copy(stack(), mesh), seeded(2, 6)
    model[1][0].bias = nn.Parameter(torch.zeros(7))
    with pytest.raises(RuntimeError, match=r"'0\.bias' of 1 was replaced after fully_shard"):
        model(x)
    model = sharded_copy(stack(), mesh)
    loss = mean_square(model, x)
    model.load_state_dict(stack().state_dict(), assign=True)
    assert_close(model(x), model(x))
    with pytest.raises(RuntimeError, match="between this forward and its backward"):
        loss.backward()
    model.reset_iter_state()
