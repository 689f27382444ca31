"""`compile=True`, with Inductor. On a CPU each case compiles C++ for a minute, so those are `long`."""

import pytest
import torch
from torch._dynamo.utils import counters
from torch.testing import assert_close

from shardmesh.parallel import MixedPrecisionPolicy, forward_backward
from shardmesh.parallel.matmul.fp8 import cast
from tests.harness import long, on_mesh
from tests.parallel.auto.families import FAMILIES, batch, build
from tests.parallel.matmul.support import Block, Decoder, as_if_large, relative_errors, trained
from tests.parallel.tensor.support import assert_same_weights
from tests.parallel.training.support import assert_same_backward, pair, regrouped, text

BF16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
INDUCTOR = {"backends": (long("gloo"), "nccl"), "timeout": 600}


def compilations(kind):
    return len(torch._dynamo.eval_frame._debug_get_cache_entry_list(kind.forward.__code__))


@pytest.mark.parametrize(
    ("axes", "options"),
    [
        ({"dp": 4}, {"fp8": True}),
        ({"dp_replicate": 2, "dp": 2}, {"recompute": "full"}),
        ({"dp": 2, "tp": 2}, {"recompute": "selective"}),
        ({"dp": 2, "tp": 2}, {"fp8": "tensor"}),
    ],
    ids=["dp-fp8", "hybrid-full", "dp-tp-selective", "dp-tp-fp8"],
)
@on_mesh(dp=4, **INDUCTOR)
@as_if_large()
def test_blocks_compile_once_for_all_lengths(mesh, axes, options):
    mesh, reference = regrouped(mesh, **axes), Decoder()
    model, eager = (pair(mesh, reference, mp_policy=BF16, compile=is_on, **options)[0] for is_on in (True, False))
    torch.compiler.reset(), counters.clear()
    for rows, length in ((8, 16), (12, 12), (8, 22)):
        for each in (model, eager):
            each.zero_grad()
            forward_backward(each, text(rows, length))
        assert max(relative_errors(model, eager).values()) < (0.1 if "fp8" in options else 0.02)
    assert (compilations(Block), dict(counters["graph_break"])) == (1, {})


@pytest.mark.parametrize("axes", [{"dp": 4}, {"tp": 4}, {"dp": 2, "tp": 2}], ids=lambda axes: "-".join(axes))
@on_mesh(dp=4, **INDUCTOR)
@as_if_large()
def test_twenty_compiled_and_overlapped_steps_of_llama_match_one_eager_device(mesh, axes):
    torch.compiler.reset(), counters.clear()
    reference = build(*FAMILIES["llama-even"])
    model, _ = pair(regrouped(mesh, **axes), reference, batch("CausalLM"), compile=True)
    batches = [batch("CausalLM", 8, 16 + 4 * (seed % 3), seed % 5) for seed in range(20)]
    got = trained(model, batches, lambda given: forward_backward(model, given))
    want = trained(reference, batches, lambda given: (loss := reference(**given).loss, loss.backward())[0])
    assert_close(got, want, rtol=1e-4, atol=0)
    assert_same_weights(model, reference, rtol=1e-3, atol=1e-4)
    assert want[-1] < want[4] - 0.1
    assert (compilations(type(reference.model.layers[0])), dict(counters["graph_break"])) == (1, {})


@on_mesh(dp=1, backends=("nccl",))
@torch.no_grad()
def test_a_row_is_cast_under_the_scale_that_is_kept_for_it(mesh):
    """Rounded to 16 bits, the largest entry of each row asks for half the scale that it does unrounded."""
    x, factor = torch.full((64, 256), 1.7421875, dtype=torch.bfloat16), 1.006
    for operand in torch.compile(lambda x: [cast([x * factor], True), cast([(x * factor).flip(1)], True)])(x):
        assert_close(operand.data.float() * operand.scale, (x * factor).float(), rtol=0.07, atol=0)


@on_mesh(tp=2, **INDUCTOR)
@as_if_large()
def test_lengths_that_do_not_divide_take_one_more_compilation(mesh):
    model, reference = pair(mesh, Decoder(), compile=True)
    torch.compiler.reset(), counters.clear()
    for length in (16, 11, 12, 15, 9):
        assert_same_backward(model, reference, lambda each: each(**text(4, length)))  # noqa: B023
    assert (compilations(Block), dict(counters["graph_break"])) == (2, {})


@on_mesh(tp=2, **INDUCTOR)
def test_a_bias_on_attention_that_is_split_by_heads(mesh):
    """Its strides hold the square of the length."""
    reference = build(*FAMILIES["t5"])
    model, _ = pair(mesh, reference, batch("Seq2SeqLM"), compile=True)
    for length in (16, 12):
        assert_same_backward(model, reference, lambda each: each(**batch("Seq2SeqLM", 4, length)).loss)  # noqa: B023
