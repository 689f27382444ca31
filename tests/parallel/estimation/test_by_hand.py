"""Estimates beside sizes and FLOPs that are worked out by hand, mostly for models that no test could allocate."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from shardmesh.dtensor import Shard, zeros
from shardmesh.parallel import CPUOffloadPolicy, MixedPrecisionPolicy, estimate, fully_shard
from tests.parallel.estimation.jobs import mlps, of_function, trained

MIB = 2**20
WIDTH, INNER, TOKENS = 2**16, 2**18, 1024
WEIGHTS = 2 * 2 * WIDTH * INNER


def sharded(mesh, sharding=None, **options):
    model = mlps(2, WIDTH, INNER)
    for module in (*model, model):
        fully_shard(module, mesh=mesh, **sharding or {})
    x = torch.randn(TOKENS, WIDTH, device=mesh.device)
    return trained(model, mesh, lambda: model(x).sum(), **options)


def test_a_model_of_256_gib_on_several_meshes():
    table = estimate(sharded, {"dp": 1}, {"dp": 512}, {"replicas": 4, "dp": 8})
    for found, ranks in zip(table, (1, 512, 8), strict=True):
        assert found.parameters == 4 * WEIGHTS // ranks
        assert found.gradients == found.parameters + 2 * 512  # Each unit's flags.
        assert found.optimizer == 2 * found.parameters
        # Each ReLU's output, the first block's output and the loss.
        assert found.activations == 4 * TOKENS * (2 * INNER + WIDTH) + 512
        # Three products for each weight, but the input needs no gradient.
        assert found.flops == 2 * TOKENS * (3 * WEIGHTS - WIDTH * INNER)
        assert found.sent["dp"] == pytest.approx(3 * 4 * WEIGHTS * (ranks - 1) / ranks, rel=1e-7)
    assert table[2].sent["replicas"] == pytest.approx(2 * table[2].parameters * 3 / 4, rel=1e-7)
    header, one, many, hybrid = str(table).splitlines()
    assert " ".join(header.split()).startswith("mesh rank parameters gradients optimizer activations peak FLOPs sent")
    assert one.split()[:4] == ["dp=1", "0", "256.00", "GiB"]
    assert many.split()[2:4] == ["512.00", "MiB"] and many.split()[-6] == "-"
    assert hybrid.startswith("replicas=4 dp=8") and hybrid.split()[-7:-5] == ["48.00", "GiB"]
    assert header.split()[-3:] == ["step", "exposed", "MFU"]


def test_mixed_precision_gathers_half_the_bytes():
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    (found,) = estimate(partial(sharded, sharding={"mp_policy": policy}), {"dp": 64})
    assert found.parameters == 4 * WEIGHTS // 64
    assert found.sent["dp"] == pytest.approx((2 + 2 + 4) * WEIGHTS * 63 / 64, rel=1e-7)


def test_the_second_step_has_prefetching():
    first, second = (estimate(sharded, {"dp": 512}, steps=steps)[0] for steps in (1, 2))
    block = 4 * WEIGHTS // 2
    assert (first.peaks["forward"] // block, second.peaks["forward"] // block) == (1, 2)


@pytest.mark.parametrize(("options", "copies"), [({}, 5), ({"fused": True}, 4), ({"foreach": False}, 4.75)])
def test_optimizers_default_to_foreach(options, copies):
    """Foreach makes a denominator for all four weights at once. The loop makes two for one, beside the last one's."""
    (found,) = estimate(partial(sharded, **options), {"dp": 8})
    others = 4 * TOKENS * WIDTH + 32 * MIB
    assert found.peaks["optimizer"] == pytest.approx(copies * found.parameters + others, rel=1e-6)


@pytest.mark.parametrize("pinned", [True, False])
def test_offloading_moves_shards_gradients_and_state_to_the_host(pinned):
    job = partial(sharded, sharding={"offload_policy": CPUOffloadPolicy(pinned)}, fused=True)
    (found,) = estimate(job, {"dp": 8})
    assert (found.parameters, found.gradients, found.optimizer) == (0, 0, 0)
    assert found.host == pytest.approx(4 * 4 * WEIGHTS / 8, rel=1e-6)
    assert found.peaks["optimizer"] == 4 * TOKENS * WIDTH + 32 * MIB
    assert found.activations == 4 * TOKENS * (2 * INNER + WIDTH) + 512


def test_each_rank_has_its_own_share_of_uneven_shards():
    def setup(mesh):
        model = fully_shard(nn.Linear(128, 5, bias=False, device="meta"), mesh=mesh)
        return trained(model, mesh, lambda: model(torch.ones(3, 128)).sum())

    table = estimate(setup, {"dp": 4}, ranks=[0, 1, 2, -1])
    assert [(found.rank, found.parameters // 512) for found in table] == [(0, 2), (1, 2), (2, 1), (3, 0)]


def test_frozen_and_unused_parameters_get_no_state():
    def setup(mesh):
        model = nn.Linear(128, 128, bias=False, device="meta")
        model.frozen = nn.Parameter(torch.empty(256, 128, device="meta"), requires_grad=False)
        model.unused = nn.Parameter(torch.empty(512, 128, device="meta"))
        return trained(fully_shard(model, mesh=mesh), mesh, lambda: model(torch.ones(3, 128)).sum())

    (found,) = estimate(setup, {"dp": 2})
    assert (found.parameters, found.optimizer) == ((128 + 256 + 512) * 256, 2 * 128 * 256)


def test_collectives_by_hand_are_put_to_their_axes():
    def setup(mesh):
        x = torch.empty(2**20)

        def step():
            dist.all_reduce(x)
            mesh.group("b").all_to_all(torch.empty_like(x), x)
            mesh.group("a").send(x, 1)
            mesh.group("a").recv(x, 1)

        return nn.Identity(), step

    (found,) = estimate(setup, {"a": 2, "b": 4})
    assert found.sent == {"a": 4 * MIB, "b": 3 * MIB, "a+b": 7 * MIB}


HEADS, LENGTH, HEAD = 8, 4096, 64
ROWS = HEADS * LENGTH


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("causal", [False, True])
def test_attention_keeps_no_scores_even_with_dropout(dtype, causal):
    attention = partial(F.scaled_dot_product_attention, dropout_p=0.1, is_causal=causal)
    found = of_function(attention, *[(1, HEADS, LENGTH, HEAD)] * 3, dtype=dtype)
    assert found.activations == pytest.approx(ROWS * (HEAD * dtype.itemsize + 4), abs=2048)
    assert found.flops == (2 + 5) * 2 * ROWS * HEAD * ((LENGTH + 1) / 2 if causal else LENGTH)


@pytest.mark.parametrize(("dtype", "masked", "is_fused"), [
    (torch.bfloat16, False, True), (torch.bfloat16, True, True), (torch.float32, False, False)
])  # fmt: skip
def test_grouped_queries_are_fused_only_in_half_precision(dtype, masked, is_fused):
    def attention(*inputs):
        mask = torch.ones(LENGTH, LENGTH, dtype=torch.bool) if masked else None
        return F.scaled_dot_product_attention(*inputs, mask, enable_gqa=True)

    found = of_function(attention, (1, HEADS, LENGTH, HEAD), *[(1, 2, LENGTH, HEAD)] * 2, dtype=dtype)
    assert (found.activations < ROWS * LENGTH * dtype.itemsize) == is_fused
    assert found.gradients == found.parameters


@pytest.mark.parametrize(
    ("function", "kept"),
    [
        (lambda x: F.dropout(x, 0.1), 1024),  # The mask.
        (lambda x: F.rms_norm(x, (1024,)), 4),  # A float32 statistic.
        (torch.autocast("cpu", torch.bfloat16)(lambda x: x.exp()), 4 * 1024),
        (lambda x: torch.autocast("cuda", torch.bfloat16)(torch.softmax)(x, -1), 4 * 1024),
    ],
    ids=["dropout", "rms_norm", "autocast", "autocast-cuda"],
)
def test_what_cuda_kernels_keep_for_each_row(function, kept):
    assert of_function(function, (4096, 1024), dtype=torch.bfloat16).activations == 4096 * kept + 512


def test_dropout_on_a_dtensor_draws_only_its_shard():
    def setup(mesh):
        x = zeros(64 * MIB, device_mesh=mesh, placements=[Shard(0)])
        return nn.Identity(), lambda: F.dropout(x, 0.5)

    assert estimate(setup, {"tp": 64})[0].peak == (4 + 4 + 1) * MIB


def test_flops_of_convolutions_and_batched_products():
    assert of_function(F.conv2d, (2, 3, 34, 34), (5, 3, 3, 3)).flops == 3 * 2 * (2 * 5 * 32 * 32) * (3 * 3 * 3)
    assert of_function(torch.baddbmm, (7,), (2, 3, 5), (2, 5, 7)).flops == 3 * 2 * (2 * 3 * 5 * 7)


def test_flops_of_experts_do_not_depend_on_the_routing():
    def experts(tokens, weights):
        ends = tokens[:, 0].cumsum(0)[:4].int()
        return F.grouped_mm(tokens, weights, offs=ends).exp()

    assert of_function(experts, (64, 16), (4, 16, 32)).flops == 3 * 2 * 64 * 16 * 32


def test_flops_of_a_recurrent_layer():
    def setup(mesh):
        model = nn.LSTM(16, 32)
        return model, lambda: model(torch.ones(5, 3, 16).pin_memory())

    assert estimate(setup, {"dp": 1})[0].flops == 2 * 5 * 3 * (16 + 32) * 4 * 32
