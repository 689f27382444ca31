"""Split experts in checkpoints, in starts from `meta`, in copies and in estimates."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

from shardmesh.checkpoint import export_pretrained, load, save
from shardmesh.parallel import PlanError, estimate, forward_backward, parallelize
from tests.dtensor.oracle import assert_own_parts_close
from tests.harness import long, on_mesh
from tests.parallel.context.support import tokens
from tests.parallel.expert.support import gpt, mixtral
from tests.parallel.training.support import accumulate, assert_same_gradients, pair, regrouped, text

LAYOUTS = [({"dp": 4}, 4), ({"dp": 4}, None), ({"pp": 2, "dp": 2}, 2), ({"dp": 4}, 2)]


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)


@pytest.mark.parametrize("kind", ["choices", "list that skips", long("counts")])
@on_mesh(dp=4)
def test_a_run_goes_on_under_any_other_ep(mesh, kind, tmp_path):
    reference = gpt(kind)
    alone = adamw(reference)
    for step, (axes, ep) in enumerate(LAYOUTS):
        with torch.device("meta" if step else mesh.device):
            model = gpt(kind)
        state = {"model": parallelize(model, regrouped(mesh, **axes), kwargs=text(), ep=ep), "optim": adamw(model)}
        if step:
            model.to_empty(device=mesh.device)
            load(state, checkpoint_id=tmp_path / str(step - 1))
        assert_close(forward_backward(model, text(seed=step)), accumulate(reference, [text(seed=step)]))
        for optimizer in (state["optim"], alone):
            optimizer.step(), optimizer.zero_grad()
        save(state, checkpoint_id=tmp_path / str(step))
    assert_own_parts_close(model.state_dict(), reference.state_dict(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kind", ["choices", "list"])
@on_mesh(dp=4)
def test_a_start_from_meta_draws_the_same_experts_for_each_ep(mesh, kind):
    def started(ep):
        with torch.device("meta"):
            model = gpt(kind, layers=1)
        parallelize(model, mesh, kwargs=text(), ep=ep).to_empty(device=mesh.device)
        torch.manual_seed(1)
        return [nn.init.normal_(x).full_tensor() for x in model.parameters()]

    assert_close([started(2), started(4)], [started(None)] * 2, rtol=0, atol=0)


@pytest.mark.parametrize(("ep", "matrices"), [(2, 3 * 8), (None, 2)])
@on_mesh(dp=2)
def test_split_experts_are_exported_one_by_one(mesh, ep, matrices, tmp_path):
    export_pretrained(pair(mesh, mixtral(num_hidden_layers=1), tokens(2, 4), ep=ep)[0], tmp_path)
    assert sum(".experts." in name for name in load_file(tmp_path / "model.safetensors")) == matrices


@on_mesh(dp=4)
def test_a_copy_trains_its_own_experts(mesh):
    model, reference = pair(mesh, gpt("choices"), ep=2)
    twin = copy.deepcopy(model)
    for x in model.parameters():
        nn.init.zeros_(x)
    assert_close(forward_backward(twin, text()), accumulate(reference, [text()]))
    assert_same_gradients(twin, reference)
    assert all(x.grad is None for x in model.parameters())


@on_mesh(dp=2)
def test_an_adapter_that_is_added_to_split_experts_is_refused(mesh):
    model, _ = pair(mesh, gpt("list"), ep=2)
    for expert in model.blocks[0].mlp[1].experts:
        expert.append(nn.Linear(16, 16))
    with pytest.raises(PlanError, match="add adapters before"):
        forward_backward(model, text())


def test_an_estimate_takes_the_load_as_even():
    def setup(mesh, ep):
        with torch.device("meta"):
            model = mixtral(num_local_experts=16, intermediate_size=512)
        batch = tokens(8, 32)
        parallelize(model, mesh, kwargs=batch, ep=ep).to_empty(device=mesh.device)
        return model, lambda: forward_backward(model, batch)

    (half,), (whole,) = (estimate(lambda mesh, ep=ep: setup(mesh, ep), {"dp": 4}) for ep in (2, 4))
    experts = 6 * 2 * 64 * 2 * 3 * 32 * 512  # For 2 layers, a rank's 64 tokens and their 2 choices.
    assert experts < whole.flops == half.flops < 1.1 * experts
    assert whole.parameters == half.parameters and whole.peak < half.peak
    assert sum(whole.sent.values()) < sum(half.sent.values()) / 4
