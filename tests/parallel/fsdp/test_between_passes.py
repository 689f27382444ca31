"""However a user reaches a parameter between passes, it is the parameter, with its attributes and hooks."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from shardmesh.dtensor import DTensor, LayoutError, distribute_tensor
from shardmesh.parallel import fully_shard
from tests.harness import on_mesh, seeded
from tests.parallel.fsdp.oracle import (
    assert_same_gradients,
    assert_same_weights,
    assert_trains_alike,
    mean_square,
    sharded_copy,
    share,
    stack,
    whole,
)


def merge(layer):
    layer.weight.data += seeded(*layer.weight.shape)


def replace(layer):
    layer.weight.data = layer.weight.data * 0.5 + seeded(*layer.weight.shape)


def assign(layer):
    layer.weight.data = seeded(*layer.weight.shape, dtype=layer.weight.dtype)


EDITS = [
    merge,
    replace,
    assign,
    lambda layer: layer.weight.data.clamp_(-0.1, 0.1),
    torch.no_grad()(lambda layer: layer.weight.lerp_(seeded(*layer.weight.shape).double(), 0.5)),
    lambda layer: nn.init.constant_(layer.bias, 0.25),
    lambda layer: layer.weight.requires_grad_(not layer.weight.requires_grad),
]
PASSES = {
    "no-grad": lambda m, x: torch.no_grad()(m)(x),
    "inference": lambda m, x: torch.inference_mode()(m)(x),
    "no-backward": lambda m, x: m(x),
}


@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.parametrize("reshard", [None, False])
@on_mesh(dp=2)
def test_edits_by_attribute_after_a_pass(mesh, reshard, kind):
    for edit in EDITS:
        reference = stack(blocks=1).double()
        model = sharded_copy(reference, mesh, reshard_after_forward=reshard)
        for m in (model, reference):
            PASSES[kind](m, seeded(4, 6).double())
            edit(m[2])
            edit(m[1][0])
        assert model[2].weight is dict(model.named_parameters())["2.weight"]
        assert_same_weights(model, reference)
        assert_trains_alike(model, reference, mesh, loss=lambda m, x: m(x.double()).square().mean(), steps=1)


@on_mesh(dp=2)
def test_an_optimizer_made_by_attribute_steps_after_a_pass_for_a_metric(mesh):
    reference, x = stack(blocks=1), seeded(8, 6)
    model = sharded_copy(reference, mesh)
    for m, batch in ((model, share(x, mesh)), (reference, x)):
        PASSES["no-grad"](m, batch)
        optimizer = torch.optim.SGD([m[2].weight, m[0].bias], lr=0.5)
        for _ in range(2):
            mean_square(m, batch).backward()
            PASSES["no-grad"](m, batch)
            optimizer.step()
            m[2].weight.data.clamp_(-100, 100)
    assert_same_weights(model, reference)


@on_mesh(dp=2)
def test_edits_between_unshard_and_reshard_reach_the_shards(mesh):
    reference = stack(blocks=1)
    model = sharded_copy(reference, mesh)
    model.unshard()
    assert not isinstance(model[2].weight, DTensor)
    for m in (model, reference):
        merge(m[2])
        m[0].bias.requires_grad_(False)
    model.reshard()
    assert_trains_alike(model, reference, mesh, steps=1)


@pytest.mark.parametrize("compiled", [False, True])
@on_mesh(dp=2)
def test_a_forward_that_clips_its_weight_through_data(mesh, compiled):
    class Clipped(nn.Linear):
        def forward(self, x):
            self.weight.data.clamp_(-0.1, 0.1)
            return super().forward(x) * self.bias.data.new_ones(())

    reference = nn.Sequential(nn.Linear(6, 6), Clipped(6, 2))
    model = sharded_copy(reference, mesh, ["1"])
    if compiled:
        model[1].compile(backend="aot_eager", fullgraph=True)
    calls = 1 if compiled else 2
    assert_trains_alike(model, reference, mesh, loss=lambda m, x: sum(mean_square(m, x + i) for i in range(calls)))


@on_mesh(dp=2)
def test_a_weight_changed_in_place_before_backward_raises_as_on_one_device(mesh):
    reference = stack(blocks=1)
    for m in (sharded_copy(reference, mesh), reference):
        loss = mean_square(m, seeded(4, 6))
        with torch.no_grad():
            m[1][2].weight.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("when", ["before", "after"])
@on_mesh(dp=2)
def test_hooks_see_each_backwards_whole_gradient_once(mesh, when):
    def add_hooks(m, log):
        m[1][0].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        m[0].weight.register_hook(lambda gradient: log.append(whole(gradient).clone()))
        m[0].bias.register_post_accumulate_grad_hook(lambda p: log.append(whole(p.grad).clone()))

    reference, logs = stack(blocks=2), ([], [])
    reference[2][0].weight = reference[1][0].weight
    model = copy.deepcopy(reference)
    add_hooks(reference, logs[1])
    if when == "before":
        add_hooks(model, logs[0])
    for module in (model[1], model[2], model):
        fully_shard(module, mesh=mesh)
    if when == "after":
        add_hooks(model, logs[0])
    model.double(), reference.double()
    for step in range(2):
        x = seeded(8, 6, seed=step, dtype=torch.float64)
        model.set_requires_gradient_sync(step == 1)
        mean_square(model, share(x, mesh)).backward()
        mean_square(reference, x).backward()
    assert_same_gradients(model, reference)
    assert_close(*(sorted(log, key=lambda tensor: tensor.ndim) for log in logs))


@on_mesh(dp=2)
def test_attributes_of_parameters_last_and_are_seen_in_forward(mesh):
    class Scaled(nn.Linear):
        def forward(self, x):
            return super().forward(x) * self.weight.scale

    with torch.device("meta"):
        model = Scaled(6, 4)
    model.weight.scale, model.bias.no_decay = 3.0, True
    fully_shard(model, mesh=mesh).to_empty(device=mesh.device)
    nn.init.ones_(model.weight), nn.init.zeros_(model.bias)
    assert model.bias.no_decay
    assert model(torch.ones(6)).tolist() == [18.0] * 4
    model.weight.scale = 1.0
    assert model(torch.ones(6)).tolist() == [6.0] * 4


@on_mesh(dp=2)
def test_one_ranks_torch_save_is_refused_by_all(mesh, tmp_path):
    reference = stack(blocks=1)
    model, rank = sharded_copy(reference, mesh), mesh.get_rank()
    torch.save(model.state_dict(), tmp_path / f"{rank}.pt")
    torch.save(distribute_tensor(seeded(3), mesh), tmp_path / f"whole{rank}.pt")
    mesh.group().barrier()
    other = sharded_copy(stack(blocks=1), mesh)
    with pytest.raises(LayoutError, match="rank 1 loaded a DTensor that holds rank 0's part"):
        other.load_state_dict(torch.load(tmp_path / "0.pt"))
    with pytest.raises(LayoutError, match="not its own"):
        torch.load(tmp_path / f"{1 - rank}.pt")["0.weight"] * 2
    other.load_state_dict(torch.load(tmp_path / f"{rank}.pt"))
    assert_same_weights(other, reference)
    assert torch.equal(torch.load(tmp_path / "whole0.pt").full_tensor(), seeded(3))


@on_mesh(dp=2)
def test_a_pickle_that_does_not_name_its_rank_loads_as_it_is(mesh, tmp_path, monkeypatch):
    from shardmesh.dtensor.tensor import _rebuild

    reference, path = stack(blocks=1), tmp_path / f"{mesh.get_rank()}.pt"
    with monkeypatch.context() as patch:
        patch.setattr(DTensor, "__reduce_ex__", lambda x, _: (_rebuild, (x.to_local(), x._layout, False, {})))
        torch.save(sharded_copy(reference, mesh).state_dict(), path)
    model = sharded_copy(stack(blocks=1), mesh)
    model.load_state_dict(torch.load(path))
    assert_same_weights(model, reference)
