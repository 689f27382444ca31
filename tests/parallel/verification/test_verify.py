"""`verify` passes right plans, and names the place and the cause of planted faults."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from shardmesh.dtensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from shardmesh.parallel import (
    ColwiseParallel,
    MixedPrecisionPolicy,
    RowwiseParallel,
    SequenceParallel,
    fully_shard,
    parallelize_module,
    verify,
)
from tests.harness import on_mesh, seeded
from tests.parallel.tensor.support import Block, block_plan, mlp, mlp_plan, parallel_copy


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(8), nn.Linear(8, 24), nn.Linear(8, 8)

    def forward(self, x):
        q, k, v = (part.unflatten(-1, (-1, 2)).transpose(1, 2) for part in self.qkv(self.norm(x)).chunk(3, -1))
        return x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


def right_plan():
    plan = {f"{i}.qkv": ColwiseParallel(output_layouts=Shard(-1, block=2, groups=3)) for i in range(3)}
    return plan | {f"{i}.out": RowwiseParallel() for i in range(3)}


def unsummed_norm(model, mesh):
    """Sequence parallelism by hand, without the sum of the weight's gradient."""
    norm = model[1].norm

    def forward(x):
        shard = DTensor.from_local(x, mesh).redistribute(mesh, [Shard(1)]).to_local()
        return DTensor.from_local(type(norm).forward(norm, shard), mesh, [Shard(1)]).full_tensor()

    norm.forward = forward


def unsummed_input_gradient(model, _):
    layer = model[1].qkv
    layer.forward = lambda x: F.linear(x, layer.weight.to_local(), layer.bias.to_local())


def bias_on_every_rank(model, mesh):
    layer = model[1].out

    def forward(x):
        term = F.linear(x, layer.weight.to_local(), layer.bias.to_local())
        return DTensor.from_local(term, mesh, [Partial()]).full_tensor()

    layer.forward = forward


def drift(model, mesh):
    with torch.no_grad():
        model[1].out.bias.to_local().add_(1e-6 * mesh.get_local_rank())


# What to change in the plan or in the model; the kind, the place and the cause that must come first.
FAULTS = {
    "dropped-all-reduce": (
        {"1.out": RowwiseParallel(output_layouts=Partial())},
        "output",
        "1.out",
        "missing reduction",
    ),
    "qkv-split-down-the-middle": ({"1.qkv": ColwiseParallel()}, "output", "1", "groups=3"),
    "averaged-output": (
        lambda model, _: model[1].out.register_forward_hook(lambda _, __, y: y / 2),
        *("output", "1.out", "0.5 times the reference, as if a sum was averaged over the 2 ranks"),
    ),
    "bias-on-every-rank": (bias_on_every_rank, "output", "1.out", "its inputs are right"),
    "gradient-times-world-size": (
        lambda model, _: model[1].qkv.weight.register_hook(lambda grad: grad * 2),
        *("gradient", "1.qkv.weight", "2 times the reference"),
    ),
    "unsummed-norm-gradient": (unsummed_norm, "gradient", "1.norm.weight", "missing reduction"),
    "unsummed-input-gradient": (unsummed_input_gradient, "gradient", "1.norm.weight", "missing reduction"),
    "frozen-by-mistake": (
        lambda model, _: model[1].out.weight.requires_grad_(False),
        "gradient",
        "1.out.weight",
        "frozen",
    ),
    "drifted-replica": (drift, "replica", "1.out.bias", "drifted"),
    "other-weights": (lambda model, _: model[1].qkv.weight.detach().neg_(), "weight", "1.qkv.weight", "same weights"),
}


@pytest.mark.parametrize("fault", FAULTS)
@on_mesh(tp=2)
def test_a_planted_fault_is_located(mesh, fault):
    change, kind, name, cause = FAULTS[fault]
    for dtype in (torch.float32, torch.bfloat16) if fault != "drifted-replica" else (torch.float32,):
        reference = nn.Sequential(Layer(), Layer(), Layer()).to(dtype)
        model = parallel_copy(reference, mesh, right_plan() | (change if isinstance(change, dict) else {}))
        if callable(change):
            change(model, mesh)
        report = verify(reference, model, args=(seeded(2, 6, 8, dtype=dtype),))
        assert not report.ok
        first = report.differences[0]
        assert (first.kind, first.name) == (kind, name), report
        assert cause in str(report)
        assert len(set(mesh.group().exchange(str(report)))) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@on_mesh(tp=4)
def test_right_plans_pass(mesh, dtype):
    reference = nn.Sequential(Layer(), Layer(), Layer()).to(dtype)
    report = verify(reference, parallel_copy(reference, mesh, right_plan()), args=(seeded(2, 6, 8, dtype=dtype),))
    assert report.ok, report
    reference = nn.Sequential(Block(), Block()).to(dtype)
    x = distribute_tensor(seeded(2, 7, 16, dtype=dtype), mesh, [Shard(1)]).requires_grad_()
    report = verify(reference, parallel_copy(reference, mesh, block_plan(True, "*.")), args=(x,))
    assert report.ok, report


@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=str)
@on_mesh(dp=2, tp=2)
def test_fsdp_over_tp_with_a_batch_for_each_rank(mesh, dtype):
    reference = nn.Sequential(Layer(), Layer(), Layer())
    model = parallel_copy(reference, mesh["tp"], right_plan())
    for module in (*model, model):
        fully_shard(module, mesh=mesh["dp"], mp_policy=MixedPrecisionPolicy(dtype, output_dtype=torch.float32))
    x = seeded(2, 6, 8, seed=mesh.get_local_rank("dp"))
    with torch.no_grad():
        model(x)
    report = verify(reference, model, args=(x,))
    assert report.ok, report
    assert all(p.grad is None for p in model.parameters())
    model[1].set_gradient_divide_factor(1.0)
    report = verify(reference, model, args=(x,))
    assert report.differences[0].name.startswith("1."), report
    assert "a mean was not divided" in str(report)


@on_mesh(tp=2)
def test_it_leaves_everything_as_it_found_it(mesh):
    reference, x = nn.Sequential(mlp(), nn.BatchNorm1d(6), nn.Dropout(), nn.LayerNorm(6)), seeded(4, 6)
    norm = SequenceParallel(sequence_dim=0, input_layouts=Replicate())
    model = parallel_copy(reference, mesh, mlp_plan("0.") | {"3": norm})
    model(x).square().sum().backward()

    def state():
        tensors = [t for m in (model, reference) for t in (*m.state_dict().values(), *(p.grad for p in m.parameters()))]
        generator = torch.get_device_module(mesh.device_type) if mesh.device_type == "cuda" else torch
        return copy.deepcopy(
            [t.to_local() if isinstance(t, DTensor) else t for t in tensors]
        ), generator.get_rng_state()

    before = state()
    assert verify(reference, model, args=(x,)).ok
    assert_close(state(), before, rtol=0, atol=0)


@on_mesh(tp=2)
def test_bad_input(mesh):
    model, x = parallelize_module(mlp(), mesh, mlp_plan()), seeded(3, 6)
    with pytest.raises(ValueError, match="the reference has sharded parameters"):
        verify(model, mlp(), args=(x,))
    with pytest.raises(ValueError, match="needs real weights"):
        verify(mlp().to("meta"), model, args=(x,))
    assert "only one of the models has it" in str(verify(nn.Linear(6, 6), model, args=(x,)))


class Cancelling(nn.Module):
    """Its output is the small difference of two large numbers, so rounding is a large part of it."""

    def __init__(self):
        super().__init__()
        self.inner = mlp(8, 64, 8)

    def forward(self, x):
        y = self.inner(x).float()
        return y - y.detach().mean(0)


@on_mesh(tp=4)
def test_a_right_plan_passes_on_a_model_that_magnifies_rounding(mesh):
    reference, x = Cancelling().bfloat16(), (seeded(1, 8) + 0.01 * seeded(32, 8, seed=1)).bfloat16()
    model = parallel_copy(reference, mesh, mlp_plan("inner."))
    assert (model(x) - reference(x)).norm() > 0.1 * reference(x).norm()
    report = verify(reference, model, args=(x,))
    assert report.ok, report
