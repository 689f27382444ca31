"""A sharded weight that each rank uses in its own loss is gathered, and its gradient averaged."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from shardmesh.dtensor import DTensor
from shardmesh.parallel import CPUOffloadPolicy, MixedPrecisionPolicy
from tests.fsdp.oracle import assert_same_gradients, assert_trains_alike, counted, sharded_copy, share, stack, whole
from tests.harness import on_mesh, seeded


class Lm(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = stack(blocks=1)[:2], nn.Linear(6, 5)

    def forward(self, x):
        return self.body(x)


class Fused(torch.autograd.Function):
    """Like a fused loss: it makes its gradients in forward, in buffers that are shaped like its inputs."""

    @staticmethod
    def forward(ctx, hidden, weight):
        assert not isinstance(weight, DTensor)
        scores = hidden @ weight.T
        slope = 2 * scores / scores.numel()
        ctx.gradients = slope @ weight, torch.zeros_like(weight).addmm_(slope.T, hidden)
        return scores.square().mean()

    @staticmethod
    def backward(ctx, grad):
        return tuple(grad * gradient for gradient in ctx.gradients)


def scored(hidden, weight):
    return F.linear(hidden, weight).square().mean()


def accumulated_in_place(m, x):
    loss = m(x).square().mean()
    for parameter in m.parameters():
        loss += 0.1 * parameter.norm()
    return loss


LOSSES = {
    "linear": lambda m, x: scored(m(x), m.head.weight),
    "transposed": lambda m, x: (m(x) @ m.head.weight.T + m.head.bias).square().mean(),
    "normalized": lambda m, x: scored(m(x), F.normalize(m.head.weight)),
    "full-tensor": lambda m, x: scored(m(x), whole(m.head.weight).to(x.device)),
    "function": lambda m, x: Fused.apply(m(x), m.head.weight),
    "layer": lambda m, x: m.body[0](m(x)).square().mean(),
    "rows": lambda m, x: (m(x) * m.head.weight[x.argmax(1) % 5]).mean(),
    "recomputed": lambda m, x: checkpoint(scored, m(x), m.head.weight, use_reentrant=False),
    "penalty": lambda m, x: m(x).square().mean() + 0.1 * sum(p.square().sum() for p in m.parameters()),
    "penalty-in-place": accumulated_in_place,
    "penalty-alone": lambda m, x: sum(p.abs().sum() for p in m.parameters()),
    "anchor": lambda m, x: m(x).mean() + (m.head.weight - seeded(5, 6)).square().sum(),
}


@pytest.mark.parametrize("name", LOSSES)
@on_mesh(dp=2)
def test_losses(mesh, name):
    for units in (["body.1", "head"], ["body.1"]):
        reference = Lm()
        assert_trains_alike(sharded_copy(reference, mesh, units), reference, mesh, loss=LOSSES[name], steps=2)


@pytest.mark.parametrize("name", ["linear", "function", "penalty", "full-tensor"])
@on_mesh(replicate=2, shard=2)
def test_losses_under_hybrid_sharding(mesh, name):
    reference = Lm()
    assert_trains_alike(sharded_copy(reference, mesh, ["head"]), reference, mesh, loss=LOSSES[name], steps=2)


@pytest.mark.parametrize("name", ["linear", "function", "penalty", "full-tensor"])
@on_mesh(dp=2)
def test_losses_with_offloaded_shards(mesh, name):
    reference, x = Lm(), seeded(8, 6)
    model = sharded_copy(reference, mesh, ["head"], offload_policy=CPUOffloadPolicy())
    LOSSES[name](model, share(x, mesh)).backward()
    LOSSES[name](reference, x).backward()
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("inner", [scored, lambda hidden, weight: scored(hidden, whole(weight))], ids=["op", "whole"])
@on_mesh(dp=2)
def test_a_compiled_loss(mesh, inner):
    torch.compiler.reset()
    reference, compiled = Lm(), torch.compile(inner, backend="aot_eager", fullgraph=True)
    model = sharded_copy(reference, mesh, ["head"])
    assert_trains_alike(model, reference, mesh, loss=lambda m, x: compiled(m(x), m.head.weight), steps=2)


@on_mesh(dp=2)
def test_the_weight_takes_the_dtype_of_its_module(mesh):
    reference, x = Lm().double(), seeded(8, 6, dtype=torch.float64)
    model = sharded_copy(reference, mesh, ["head"], mp_policy=MixedPrecisionPolicy(torch.float32))
    loss = LOSSES["linear"](model, share(x, mesh))
    assert loss.dtype == torch.float32
    loss.backward()
    LOSSES["linear"](reference, x).backward()
    assert_same_gradients(model, reference, atol=1e-5, rtol=1e-5)


@on_mesh(dp=2)
def test_a_loss_in_slices_gathers_once_and_a_penalty_gathers_no_weight(mesh):
    model = sharded_copy(Lm(), mesh, ["head"])
    hidden = model(seeded(6, 6, seed=mesh.get_rank())).detach().requires_grad_()
    with counted() as counts:
        sum(scored(part, model.head.weight) for part in hidden.chunk(3)).backward()
    assert counts == {"all_gather": 1, "reduce_scatter": 1}
    with counted() as counts:
        (hidden.mean() + model.head.weight.square().sum()).backward()
    assert set(counts) == {"all_reduce"}


@on_mesh(dp=2)
def test_a_weight_and_a_mask_that_all_ranks_share_stay_sharded(mesh):
    reference, mask = Lm(), seeded(5, 6) > 0
    model = sharded_copy(reference, mesh)
    with counted() as counts:
        masked = model.head.weight * mask
    assert (masked.placements, counts) == (model.head.weight.placements, {})
    assert_close(masked.full_tensor(), reference.head.weight * mask)
