"""The kernels behind common layers, which differ between CPU and CUDA: right, and without needless communication."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

from shardmesh.dtensor import Partial, Replicate, Shard, distribute_module, strict
from shardmesh.dtensor.debug import CommDebugMode
from shardmesh.dtensor.propagation.piece import Piece
from tests.dtensor.oracle import assert_matches_one_device, collectives, place, whole
from tests.harness import on_mesh, seeded

KERNELS = {
    "math": SDPBackend.MATH,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}


def check_attention(mesh, kernel, dtype, **tolerances):
    grouped = kernel != "efficient"
    cases = [
        (4, 4, Shard(1)),
        (3, 3, Shard(1)),
        (2, 2, Shard(0)),
        *[(6, 3, Shard(1, block=2)), (4, 1, Shard(1))] * grouped,
    ]
    for heads, kv_heads, split in cases:
        for masked in {False, kernel != "flash" or mesh.device_type == "cpu"}:
            q = place(seeded(3, heads, 24, 16, dtype=dtype).requires_grad_(), mesh, split)
            kv_split = Replicate() if kv_heads == 1 else Shard(split.dim)
            k, v = (place(seeded(3, kv_heads, 24, 16, seed=n, dtype=dtype), mesh, kv_split) for n in (1, 2))
            mask = seeded(3, 1, 24, 24, dtype=dtype) if masked else None

            def attend(q, k, v, mask=mask):
                return F.scaled_dot_product_attention(
                    q, k, v, mask, is_causal=mask is None, enable_gqa=q.shape != k.shape
                )

            with sdpa_kernel(KERNELS[kernel]), strict():
                assert_matches_one_device(attend, q, k, v, **tolerances)
                if kernel != "math" or heads == kv_heads:
                    attend(q, k, v)  # The first call compares the ranks' masks.
                    with collectives():
                        out = attend(q, k, v)
                        out.backward(torch.ones_like(out))


@pytest.mark.parametrize("kernel", ["math", "flash"])
@on_mesh(tp=4, backends=["gloo"])
def test_attention_splits_by_heads_or_batch_with_empty_shards(mesh, kernel):
    check_attention(mesh, kernel, torch.float32)


@pytest.mark.parametrize("kernel", KERNELS)
@on_mesh(tp=4, backends=["nccl"])
def test_cuda_attention_splits_by_heads_or_batch_with_empty_shards(mesh, kernel):
    # The gradients reach 4 in size, where float16 has steps of 2**-8, and the kernels add in no fixed order.
    check_attention(mesh, kernel, torch.float16, rtol=2**-9, atol=2**-7)


@on_mesh(tp=2, backends=["nccl"])
def test_dropout_inside_attention_leaves_uneven_ranks_generators_in_step(mesh):
    q = place(seeded(1, 3, 32, 16, dtype=torch.float16), mesh, Shard(1))
    F.scaled_dot_product_attention(q, q, q, dropout_p=0.5)
    assert len(set(mesh.group().exchange(torch.rand(1).item()))) == 1


class ComplexPairs(nn.Module):
    def forward(self, x):
        return torch.view_as_real(torch.view_as_complex(x) * 1j)


LAYERS = {
    "layer_norm": (lambda: nn.LayerNorm(6), (5, 3, 6), [0, 1]),
    "rms_norm": (lambda: nn.RMSNorm(6), (5, 3, 6), [0, 1]),
    "group_norm": (lambda: nn.GroupNorm(3, 6), (5, 6, 3), [0, 1]),
    "batch_norm": (lambda: nn.BatchNorm2d(4), (5, 4, 3, 2), []),
    "batch_norm_eval": (lambda: nn.BatchNorm1d(4).eval(), (5, 4, 3), [0, 1, 2]),
    "instance_norm": (lambda: nn.InstanceNorm1d(4, affine=True), (4, 4, 5), [0]),
    "conv": (lambda: nn.Conv2d(4, 6, 3, padding=1), (5, 4, 4, 4), [0, 1]),
    "depthwise": (lambda: nn.Conv1d(4, 8, 3, groups=4), (2, 4, 6), [0, 1]),
    "transposed": (lambda: nn.ConvTranspose2d(4, 2, 2, stride=2), (3, 4, 4, 4), [0, 1]),
    "max_pool": (lambda: nn.MaxPool2d(2), (5, 2, 4, 4), [0, 1]),
    "avg_pool": (lambda: nn.AdaptiveAvgPool2d(3), (4, 4, 5, 5), [0, 1]),
    "upsample": (lambda: nn.Upsample(scale_factor=2, mode="bilinear"), (4, 4, 4, 4), [0, 1]),
    "silu": (nn.SiLU, (5, 3), [0, 1]),
    "log_sigmoid": (nn.LogSigmoid, (5, 3), [0, 1]),
    "complex_pairs": (ComplexPairs, (2, 3, 2), [0, 1]),
    "softmax": (lambda: nn.Softmax(1), (5, 7), [0]),
}


@pytest.mark.parametrize("name", LAYERS)
@on_mesh(tp=4)
def test_a_layer_on_any_split_input_matches_and_where_it_can_is_silent(mesh, name):
    make, shape, free = LAYERS[name]
    layer = make().double()
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    for split in [*map(Shard, range(len(shape))), Partial()]:
        reference, model = copy.deepcopy(layer), distribute_module(copy.deepcopy(layer), mesh)
        x = seeded(shape, dtype=torch.float64).requires_grad_()
        sharded = place(x, mesh, split)
        with strict(), CommDebugMode() as sent:
            got = model(sharded)
        if split.is_shard() and split.dim in free:
            assert sent.get_total_counts() == 0, split
        want = reference(x)
        with strict():
            (got * seeded(want.shape)).sum().backward()
        (want * seeded(want.shape)).sum().backward()
        sides = ((got, sharded, model), (want, x, reference))
        assert_close(*(whole([y, x.grad, dict(m.state_dict()), [p.grad for p in m.parameters()]]) for y, x, m in sides))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@on_mesh(dp=2, tp=2)
def test_cross_entropy_over_a_split_batch_and_vocabulary_never_gathers(mesh, reduction):
    target, weight = torch.tensor([0, 6, -100, 3, 3]), seeded(7).abs()

    def loss(logits):
        return F.cross_entropy(logits, target, weight, reduction=reduction, label_smoothing=0.1)

    logits = place(seeded(5, 7).requires_grad_(), mesh, Shard(0), Shard(1))
    assert_matches_one_device(loss, logits)
    with CommDebugMode() as sent:
        loss(logits).sum().backward()
    assert set(sent.get_comm_counts()) <= {"all_reduce", "reduce_scatter"}


@pytest.mark.parametrize("split", [Shard(0), Shard(0, groups=2), Shard(1)], ids=str)
@on_mesh(tp=4)
def test_an_embedding_is_looked_up_where_its_rows_are(mesh, split):
    table, tokens = place(seeded(10, 7), mesh, split), torch.tensor([[0, 9, 4], [4, 1, 7]])
    assert_matches_one_device(lambda table: F.embedding(tokens, table, padding_idx=4), table)
    with collectives():
        F.embedding(place(tokens, mesh, Replicate()), table)
    for token in (10, -1) if mesh.device_type == "cpu" else ():
        with pytest.raises(IndexError):
            F.embedding(torch.tensor([token]), table)


@pytest.mark.parametrize("rowwise", [False, True])
@on_mesh(tp=2, backends=["nccl"])
def test_scaled_mm_splits_rows_columns_and_the_sum(mesh, rowwise):
    a, b = (seeded(n, 64, seed=n, dtype=torch.int64).remainder(3).to(torch.float8_e4m3fn) for n in (32, 96))
    scales = (torch.ones(32, 1) / 2, torch.ones(1, 96) / 4) if rowwise else (torch.tensor(0.5), torch.tensor(0.25))
    want = torch._scaled_mm(a, b.T, *scales, out_dtype=torch.bfloat16)
    for left, right, out in (
        (Shard(0), Replicate(), Shard(0)),
        (Replicate(), Shard(0), Shard(1)),
        (Shard(1), Shard(1), Partial()),
    ):
        with collectives():
            got = torch._scaled_mm(place(a, mesh, left), place(b, mesh, right).T, *scales, out_dtype=torch.bfloat16)
        assert got.placements == (out,)
        assert torch.equal(got.full_tensor(), want)


@on_mesh(tp=2)
def test_fused_kernels_stay_fused(mesh):
    x, weight = place(seeded(2, 4, 8).requires_grad_(), mesh, Shard(1)), place(seeded(8), mesh, Replicate())
    F.silu(F.rms_norm(x, [8], weight)).sum().backward()  # Planning runs meta kernels, which are not fused.
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        F.silu(F.rms_norm(x, [8], weight)).sum().backward()
    names = {event.name for event in profile.events()}
    assert "aten::silu_backward" in names
    assert "aten::sigmoid" not in names
    assert mesh.device_type == "cpu" or ("aten::_fused_rms_norm_backward" in names and "aten::rsqrt" not in names)


GROUPED = {
    "rows": ((16, 24), (3, 24, 40)),
    "columns": ((3, 40, 24), (24, 16)),
    "inner": ((24, 16), (16, 40)),
    "batch": ((3, 16, 24), (3, 24, 40)),
}


@pytest.mark.parametrize("form", GROUPED)
@on_mesh(tp=4, backends=("gloo",))
def test_shards_reach_a_grouped_matmul_as_cudas_kernel_needs_them(mesh, form, monkeypatch):
    """The CPU's kernel checks less, so this checks in its place. `test_experts.py` runs the real one."""
    a, b = (seeded(shape, seed=seed).mul(2).round().bfloat16() for seed, shape in enumerate(GROUPED[form]))
    offsets = None if form == "batch" else torch.tensor([3, 3, 16], dtype=torch.int32)
    counted = {"rows": (0, None), "columns": (None, 1), "inner": (1, 0), "batch": (None, None)}[form]
    call, calls = Piece.call, []

    def checked(piece, *operands):
        for x, dim in zip(operands, counted, strict=True):
            assert x.data_ptr() % 16 == 0 and sorted(step % 8 for step in x.stride()) == [*[0] * (x.ndim - 1), 1]
            assert dim is None or x.stride(dim) != 1
        calls.append(piece)
        return call(piece, *operands)

    monkeypatch.setattr(Piece, "call", checked)
    want = F.grouped_mm(a.float(), b.float(), offs=offsets)
    for dim_a, dim_b in itertools.product(range(a.ndim), range(b.ndim)):
        got = F.grouped_mm(place(a, mesh, Shard(dim_a)), place(b, mesh, Shard(dim_b)), offs=offsets)
        assert_close(whole(got).float(), want, rtol=0, atol=0)  # Small integers, which bf16 holds exactly.
    assert calls


@pytest.mark.parametrize("training", [False, True])
@on_mesh(tp=2)
def test_batch_norm_returns_the_statistics_that_its_kernel_does(mesh, training):
    def norm(x, weight, bias, mean, variance):
        return torch.native_batch_norm(x, weight, bias, mean, variance, training, 0.1, 1e-5)

    vectors = [place(seeded(3, seed=seed).abs(), mesh, Replicate()) for seed in range(4)]
    for dim in range(3):
        assert_matches_one_device(norm, place(seeded(5, 3, 2), mesh, Shard(dim)), *vectors, gradients=False)
