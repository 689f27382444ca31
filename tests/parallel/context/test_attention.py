"""`context_attention` against the formula on one device."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from shardmesh import collectives
from shardmesh.dtensor import DTensor, Replicate, Shard, distribute_tensor
from shardmesh.parallel import context_attention
from shardmesh.parallel.context.ring import calls
from tests.harness import long, on_mesh, seeded
from tests.parallel.context.support import dense_mask, formula, mask_functions
from tests.parallel.training.support import regrouped


def split(mesh, *tensors, placements=None):
    placements = placements or [Replicate()] * (mesh.ndim - 1) + [Shard(2)]
    return [distribute_tensor(x.detach(), mesh, placements, src_data_rank=None).requires_grad_() for x in tensors]


def results(out, inputs, weights):
    grads = torch.autograd.grad((out * weights.to(out.dtype)).sum(), inputs)
    return [(x.full_tensor() if isinstance(x, DTensor) else x).detach().double() for x in (out, *grads)]


def draw(rng, longest):
    """The inputs, a mask in the form that is passed and as a table, the options, and the mask's name."""
    rows, key_heads, group = rng.randint(1, 3), rng.choice([1, 2, 3, 4]), rng.choice([1, 2, 4])
    queries, width = rng.randint(1, longest), rng.choice([8, 16])
    keys = queries if rng.random() < 0.7 else rng.randint(1, longest)
    sizes = (
        (key_heads * group, queries, width),
        (key_heads, keys, width),
        (key_heads, keys, rng.choice([width] * 4 + [8])),
    )
    inputs = [seeded(rows, *size, seed=rng.getrandbits(30)).bfloat16().float() for size in sizes]
    functions, shape = mask_functions(rng, rows, queries, keys), (rows, key_heads * group, queries, keys)
    name = rng.choice([*functions, *["none", "is_causal", "learned"] * 2])
    options = {"softcap": rng.choice([None] * 5 + [1.5]), "scale": rng.choice([None, 0.2])}
    options["sinks"] = seeded(shape[1]).bfloat16().float().requires_grad_() if rng.random() < 0.2 else None
    if name == "learned":
        table = seeded(*(rng.choice([1, size]) for size in shape[:3]), keys).bfloat16().float().requires_grad_()
        return inputs, table, table, options, name
    table = None if name == "none" else dense_mask(functions.get(name, functions["causal"]), shape)
    return inputs, functions.get(name) if name == "is_causal" or rng.random() < 0.7 else table, table, options, name


def compare(mesh, seed, dtype, longest):
    rng = random.Random(seed)
    ranks = rng.choice([size for size in (2, 3, 4, 4) if mesh.size() % size == 0])
    mesh = regrouped(mesh, other=mesh.size() // ranks, cp=ranks)
    inputs, mask, table, options, name = draw(rng, longest)
    method, other = rng.choice(["auto", "ring", "ring", "all_to_all"]), rng.choice([Replicate(), Shard(0), Shard(1)])
    learned = [x for x in (options["sinks"], table) if x is not None and x.requires_grad]
    weights = seeded(*inputs[0].shape[:3], inputs[2].shape[3]).bfloat16()

    def alone(dtype):
        given = [x.to(dtype).requires_grad_() for x in inputs]
        sinks = options["sinks"] if options["sinks"] is None else options["sinks"].to(dtype)
        if dtype == torch.bfloat16 and name in ("none", "is_causal") and options["softcap"] is sinks is None:
            out = F.scaled_dot_product_attention(
                *given, None, 0, name != "none", scale=options["scale"], enable_gqa=True
            )
        else:
            out = formula(*given, table, **options | {"sinks": sinks})
        return results(out, given + learned, weights)

    given = split(mesh, *(x.to(dtype) for x in inputs), placements=[other, Shard(2)])
    out = context_attention(*given, mask, is_causal=name == "is_causal", method=method, **options)
    got, exact = results(out, given + learned, weights), alone(torch.float64)
    case = f"seed {seed}: {name} by {method} on {ranks} ranks, {[tuple(x.shape) for x in inputs]}"
    for at, (ours, truth, theirs) in enumerate(zip(got, exact, alone(dtype), strict=True)):
        if dtype == torch.float32:
            assert_close(ours, truth, rtol=1e-4, atol=5e-5, msg=lambda text, at=at: f"{case}, result {at}: {text}")
        elif at < 4 and name != "additive" and truth.norm() > 1:
            error, usual = (ours - truth).norm() / truth.norm(), (theirs - truth).norm() / truth.norm()
            assert error <= 1.5 * max(usual, 2**-9), f"{case}, result {at}: off by {error}, and one device by {usual}"


@pytest.mark.parametrize("first", [0, *(long(first) for first in range(100, 1000, 100))])
@on_mesh(cp=4)
def test_random_attention_equals_one_device(mesh, first):
    for seed in range(first, first + 100):
        compare(mesh, seed, torch.float32, longest=40)


@on_mesh(cp=3)
def test_random_attention_in_small_blocks(mesh, monkeypatch):
    monkeypatch.setattr(calls, "_MOST_ENTRIES", 300)
    monkeypatch.setattr(calls, "_LEAST_BAND", 3)
    for seed in range(1000, 1040):
        compare(mesh, seed, torch.float32, longest=40)


@pytest.mark.parametrize("first", [2000, long(2100)])
@on_mesh(cp=4)
def test_bf16_is_as_close_to_exact_as_one_device(mesh, monkeypatch, first):
    for seed in range(first, first + (100 if mesh.device_type == "cuda" else 25)):
        for name in ("_LARGE", "_HUGE"):  # Some cases go to cuDNN.
            monkeypatch.setattr(calls, name, 1 << 30 if seed % 10 else 1 << 10)
        compare(mesh, seed, torch.bfloat16, longest=300 if mesh.device_type == "cuda" else 100)


@on_mesh(cp=2, backends=["nccl"], timeout=600)
def test_soft_capping_on_long_rows_is_fused(mesh, monkeypatch):
    monkeypatch.setattr(calls, "_LEAST_FOR_FLEX", 1)
    monkeypatch.setattr(calls, "MATMULS", None)
    inputs = [seeded(1, heads, 1500, 64, seed=seed).bfloat16() for seed, heads in enumerate([4, 2, 2])]
    weights, exact = seeded(1, 4, 1500, 64).bfloat16(), [x.double().requires_grad_() for x in inputs]
    for window in (1500, 500):

        def mask(b, h, q, k, window=window):
            return (k <= q) & (q - k < window)

        given = split(mesh, *inputs)
        got = results(context_attention(*given, mask, softcap=2.0, method="ring"), given, weights)
        want = results(formula(*exact, dense_mask(mask, (1, 1, 1500, 1500)), softcap=2.0), exact, weights)
        assert max((a - b).norm() / b.norm() for a, b in zip(got, want, strict=True)) < 2**-7


@on_mesh(cp=2)
def test_a_float32_bias_is_not_rounded_to_bf16(mesh):
    inputs, weights = [seeded(1, 2, 600, 16, seed=seed).bfloat16() for seed in range(3)], seeded(1, 2, 600, 16)
    bias = (0.3 * torch.arange(600)).masked_fill(torch.ones(600, 600).triu(1).bool(), -torch.inf)
    given, exact = split(mesh, *inputs), [x.double().requires_grad_() for x in inputs]
    got = results(context_attention(*given, bias, method="ring"), given, weights)
    want = results(formula(*exact, bias), exact, weights)
    assert max((a - b).norm() / b.norm() for a, b in zip(got, want, strict=True)) < 2**-7


def traffic(mesh, length=64, heads=(8, 4), **options):
    """The bytes of each kind of collective in a forward pass."""
    inputs = split(mesh, *(seeded(1, count, length, 8) for count in (heads[0], heads[1], heads[1])))
    records, sent = [], {}
    with collectives.observe(records.append):
        context_attention(*inputs, **options)
    for record in records:
        sent[record.kind] = sent.get(record.kind, 0) + record.nbytes
    return sent


@on_mesh(cp=4)
def test_the_method_follows_the_heads_and_the_mask(mesh):
    assert traffic(mesh, is_causal=True).keys() == {"all_to_all"}
    assert traffic(mesh, heads=(8, 1)).keys() == {"send", "recv"}
    assert traffic(mesh, heads=(8, 2)).keys() == {"all_to_all", "send", "recv"}
    assert traffic(mesh, heads=(8, 1), method="all_to_all").keys() == {"all_to_all"}
    assert traffic(mesh, mask=lambda b, h, q, k: (q // 4 == k // 4) & (k <= q)) == {}
    of_three_keys = 3 * 2 * 4 * 8 * 4
    wanted = {"recv": of_three_keys * (mesh.get_rank() > 0), "send": of_three_keys * (mesh.get_rank() < 3)}
    assert traffic(mesh, mask=lambda b, h, q, k: (k <= q) & (k > q - 4)) == {k: n for k, n in wanted.items() if n}


@pytest.mark.parametrize("method", ["ring", "all_to_all"])
@on_mesh(cp=2)
def test_dropout_is_replayed_in_the_backward_pass(mesh, method):
    dtype, length = torch.bfloat16 if mesh.device_type == "cuda" else torch.float32, 32
    query, key = (seeded(2, 4, length, length, seed=seed).to(dtype) * 0.3 for seed in (0, 1))
    inputs, weights = (query, key, torch.eye(length, dtype=dtype).repeat(2, 4, 1, 1)), seeded(2, 4, length, length)
    given = split(mesh, *inputs)
    got = results(context_attention(*given, dropout_p=0.5, is_causal=True, method=method), given, weights)
    kept, lower = got[0] != 0, torch.ones(length, length, dtype=torch.bool).tril()
    assert 0.45 < kept.sum() / (8 * lower.sum()) < 0.55
    assert len({tuple(x.flatten().tolist()) for x in kept.flatten(0, 1)}) == 8
    exact = [x.double().requires_grad_() for x in inputs]
    out = (2 * kept * formula(*exact[:2], inputs[2].double(), lower)) @ exact[2]
    assert_close(got, results(out, exact, weights), rtol=0.03, atol=0.03 if mesh.device_type == "cuda" else 1e-5)


@on_mesh(cp=2)
def test_bad_calls_are_refused(mesh):
    query, key, three = split(mesh, seeded(1, 4, 6, 8), seeded(1, 2, 6, 8), seeded(1, 3, 6, 8))
    for error, text, args, options in [
        (TypeError, "takes DTensors", (query, key.to_local(), key), {}),
        (ValueError, "do not fit", (query, three, three), {}),
        (ValueError, "one floating dtype", (query, key.double(), key), {}),
        (ValueError, r"\(3, 3\) does not fit", (query, key, key, torch.ones(3, 3)), {}),
        (ValueError, "place of is_causal", (query, key, key, torch.ones(6, 6)), {"is_causal": True}),
        (ValueError, "each of the 4 heads", (query, key, key), {"sinks": torch.ones(2)}),
        (ValueError, "method is one of", (query, key, key), {"method": "ulysses"}),
    ]:
        with pytest.raises(error, match=text):
            context_attention(*args, **options)
