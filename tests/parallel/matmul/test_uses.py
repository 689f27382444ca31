"""What else users do with a model whose matmuls are replaced."""

import copy

import pytest
import torch
from torch.testing import assert_close

from shardmesh import collectives
from shardmesh.parallel import estimate, forward_backward, parallelize, plan_of
from tests.harness import on_mesh
from tests.parallel.matmul.support import Decoder, Mlp, as_if_large
from tests.parallel.tensor.support import whole
from tests.parallel.training.support import Block, Gpt, assert_same_backward, pair, text


class WithoutAttention(Block):
    """Fused attention has no second derivative."""

    def forward(self, x):
        return x + self.mlp(x)


@on_mesh(dp=2, tp=2)
@as_if_large()
def test_a_penalty_on_gradients(mesh):
    def loss(each):
        x = each.words(text()["input_ids"])
        y = each.blocks[1](each.blocks[0](x))
        (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return whole(slope.square().mean())

    assert_same_backward(*pair(mesh, Gpt(WithoutAttention)), loss)


@on_mesh(dp=2, tp=2)
@as_if_large()
def test_frozen_layers(mesh):
    reference = Decoder(bias=True)
    for layer in (reference.words, reference.blocks[0].attention, reference.blocks[1].attention.k):
        layer.requires_grad_(False)
    assert_same_backward(*pair(mesh, reference), lambda each: each(**text(4, 16)))


class WithDetachedGate(Mlp):
    def forward(self, x):
        return self.down(self.gate(x).detach() * self.up(x))


@on_mesh(tp=2)
def test_a_layer_that_the_loss_does_not_use_gets_no_gradient(mesh):
    model, reference = pair(mesh, Decoder(bias=True, mlp=WithDetachedGate))
    assert_same_backward(model, reference, lambda each: each(**text()))
    assert [x.grad for x in model.blocks[0].mlp.gate.parameters()] == [None, None]


@on_mesh(dp=2, tp=2)
def test_layers_share_their_collectives_again_after_a_slow_path(mesh):
    def collectives_of_a_forward():
        records = []
        with collectives.observe(records.append):
            model(**text())
        return len(records)

    model, _ = pair(mesh, Decoder())
    model(**text())
    before = collectives_of_a_forward()
    with model.blocks[0].attention.o.register_forward_hook(lambda *_: None):
        model(**text())
        assert "blocks.0.attention" in plan_of(model).slow
    model(**text())
    assert collectives_of_a_forward() == before


@on_mesh(dp=2, tp=2)
def test_a_copy_of_a_trained_model_in_fp8_has_its_own_weights(mesh):
    model, _ = pair(mesh, Decoder(), fp8=True)
    before = forward_backward(model, text())
    twin = copy.deepcopy(model)
    torch.nn.init.zeros_(model.blocks[0].mlp.down.weight)
    assert_close(forward_backward(twin, text()), before)
    assert forward_backward(model, text()) != before


@pytest.mark.parametrize("fp8", [False, True])
def test_an_estimate_counts_the_replaced_matmuls(fp8):
    def setup(mesh):
        with torch.device("meta"):
            model = Decoder()
        parallelize(model, mesh, kwargs=text(), fp8=fp8).to_empty(device=mesh.device)
        return model, lambda: model(**text(4, 16)).backward()

    alone, split = estimate(setup, {"dp": 1}, {"dp": 2, "tp": 2})
    assert split.flops == pytest.approx(alone.flops / 4, rel=0.05)
