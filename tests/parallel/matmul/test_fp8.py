import copy
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from shardmesh import collectives
from shardmesh.dtensor import DeviceMesh
from shardmesh.parallel import PlanError, forward_backward, gathered, plan_of
from shardmesh.parallel.matmul.fp8 import Fp8Product, cast
from tests.harness import on_mesh, seeded
from tests.parallel.matmul.support import WIDTH, Decoder, as_if_large, relative_errors
from tests.parallel.tensor.support import whole
from tests.parallel.training.support import pair, regrouped, text


def values(operand):
    return operand.data.float() * operand.scale


@pytest.mark.parametrize("by_rows", [True, False])
def test_a_part_is_rounded_as_it_is_in_the_whole(by_rows):
    x = seeded(12, 32) * torch.logspace(-1, 0.5, 32)
    whole, part = values(cast([x], by_rows))[3:7, :8], values(cast([x[3:7, :8]], by_rows))
    is_in_range = x[3:7, :8].abs() > x.abs().max() * 2**-14
    assert is_in_range.sum() > 28 and torch.equal(whole[is_in_range], part[is_in_range])
    assert 0.005 < torch.dist(part, x[3:7, :8]) / part.norm() < 0.05


@pytest.mark.parametrize("by_rows", [True, False])
@on_mesh(dp=2)
@torch.no_grad()
def test_the_three_matmuls_take_any_sizes_zeros_and_no_rows(mesh, by_rows):
    product = Fp8Product(by_rows)
    for rows, ins, outs, size in ((150, 272, 48, 1), (1, 24, 8, 1e-6), (0, 32, 16, 1), (5, 32, 0, 1), (7, 16, 16, 0)):
        x, weight, grad = seeded(rows, ins) * size, seeded(outs, ins), seeded(rows, outs) * size
        x8, weight8, grad8 = product.of_input(x), product.of_weight(weight), product.of_gradient([grad])
        pairs = [
            (product.output(x8, weight8, None, x.dtype), values(x8) @ values(weight8).t()),
            (product.input_gradient(grad8, [weight8], x.dtype), values(grad8) @ values(weight8)),
            (product.weight_gradient(grad8, x8, x.dtype), values(grad8).t() @ values(x8)),
        ]
        for got, want in pairs:
            assert got.shape == want.shape and torch.dist(got, want) <= 0.005 * want.norm()


@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_an_overflow_is_not_hidden(bad):
    x = torch.ones(2, 16).index_fill(1, torch.tensor([3]), bad)
    assert not values(cast([x], True)).isfinite().all(1).any()


@pytest.mark.parametrize("scales", ["row", "tensor"])
@on_mesh(dp=4)
@as_if_large()
def test_every_mesh_gives_the_numbers_of_one_device(mesh, scales):
    """Another order of summation turns a few roundings, so they differ by a small part of what fp8 itself changes."""
    alone = DeviceMesh(mesh.device_type, [mesh.get_rank()], mesh_dim_names=("dp",))
    one, exact = pair(alone, Decoder(bias=True), fp8=scales)
    for model in (one, exact):
        model(**text(6, 12)).backward()
    assert 0.02 < max(relative_errors(one, exact).values()) < 0.25
    for axes in ({"dp": 4}, {"tp": 4}, {"dp_replicate": 2, "dp": 2}, {"dp": 2, "tp": 2}):
        for splits_positions in {True, "tp" not in axes}:
            model, _ = pair(regrouped(mesh, **axes), exact, fp8=scales, sequence_parallel=splits_positions)
            model.zero_grad()
            model(**text(6, 12)).backward()
            assert max(relative_errors(model, one).values()) < (0.01 if mesh.device_type == "cpu" else 0.06), axes


@on_mesh(dp=2)
def test_weights_are_cast_once_a_step_and_travel_as_bytes_but_are_saved_as_they_are(mesh):
    model, reference = pair(mesh, Decoder(), fp8=True, memory_limit=1)
    block = sum(x.numel() for x in reference.blocks[0].parameters() if x.ndim == 2)
    scales = 4 * sum(len(x) for x in reference.blocks[0].parameters() if x.ndim == 2)
    for _ in range(2):
        records = []
        with collectives.observe(records.append):
            forward_backward(model, text(4), microbatches=2)
        gathers = [record.nbytes for record in records if record.kind == "all_gather"]
        assert (gathers.count(block + scales), gathers.count(block)) == (2, 2 * 4 - 2)
    with torch.no_grad():
        before = model(**text())
        model.blocks[0].mlp.down.weight.data.mul_(30)
        assert abs(model(**text()) - before) > 0.01
        reference.blocks[0].mlp.down.weight.mul_(30)
        with gathered(model):
            for name, x in model.named_parameters():
                assert torch.equal(whole(x), reference.get_parameter(name))
            model(**text())
        assert_close(model(**text()), reference(**text()), rtol=0.02, atol=0)
        assert not vars(model.blocks[0].mlp.up.weight).keys() & {"cast", "scale"}
        model.blocks[0].unshard()
        assert torch.equal(model.blocks[0].mlp.up.weight, reference.blocks[0].mlp.up.weight)
    for name, x in model.state_dict().items():
        assert torch.equal(x.full_tensor(), reference.state_dict()[name])


@on_mesh(dp=3)
def test_gradients_are_rounded_alike_on_three_ranks(mesh):
    one, exact = pair(DeviceMesh(mesh.device_type, [mesh.get_rank()], mesh_dim_names=("dp",)), Decoder(), fp8=True)
    model, _ = pair(mesh, exact, fp8=True)
    for each in (one, model):
        each(**text(6, 12)).backward()
    assert max(relative_errors(model, one).values()) < (0.01 if mesh.device_type == "cpu" else 0.06)


@on_mesh(dp=2)
def test_a_block_that_the_first_micro_batch_skips_has_its_new_weights(mesh):
    model, _ = pair(mesh, Decoder(layers=3), fp8=True)  # The second is prefetched all the same.
    batches = [text() | {"depth": 1}, text()]
    before = forward_backward(model, *batches)
    model.blocks[2].mlp.down.weight.data.mul_(30)
    after = forward_backward(model, *batches)
    assert_close(after, sum(forward_backward(model, each) for each in batches) / 2)
    assert abs(after - before) > 0.01


@pytest.mark.parametrize("recompute", ["none", "auto"])
@on_mesh(dp=2)
def test_two_forwards_share_one_backward(mesh, recompute):
    (model, _), (apart, _) = (pair(mesh, each, fp8=True, recompute=recompute) for each in [Decoder()] * 2)
    (model(**text()) - model(**text(seed=1))).backward()
    apart(**text()).backward(), (-apart(**text(seed=1))).backward()
    assert max(relative_errors(model, apart).values()) < 1e-4


class Routed(nn.Module):
    def __init__(self, bias):
        super().__init__()
        self.router, self.experts, self.odd = nn.Linear(WIDTH, 16), nn.Linear(WIDTH, 16 * WIDTH), nn.Linear(WIDTH, 1)

    def forward(self, x):
        share, chosen = self.router(x).softmax(-1).topk(1)
        outputs = self.experts(x).unflatten(-1, (16, WIDTH))
        return outputs.take_along_dim(chosen[..., None], -2)[..., 0, :] * share + self.odd(x)


@on_mesh(dp=2)
def test_routers_heads_and_odd_sizes_are_left_out(mesh):
    model, reference = pair(mesh, Decoder(mlp=Routed), fp8=True)
    lines = str(plan_of(model)).partition("In fp8:")[2].partition("Lazy")[0]
    assert "router (2) is not: it chooses experts" in lines and "odd (2) is not: its sizes" in lines
    assert "experts (2) with scales by row" in lines and "head" not in lines
    with pytest.raises(PlanError, match='"row" or "tensor"'):
        pair(mesh, copy.deepcopy(reference), fp8="block")
