"""transformers' mixtures under `ep=`: the gradients of experts, routers and dense layers, beside one device's."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from shardmesh import collectives
from shardmesh.parallel import (
    CPUOffloadPolicy,
    ExpertParallel,
    MixedPrecisionPolicy,
    capture,
    forward_backward,
    gathered,
    parallelize,
    plan_of,
)
from shardmesh.parallel import torch_private as private
from shardmesh.parallel.expert.layer import _slice_length
from shardmesh.parallel.expert.travel import trip
from tests.harness import long, on_mesh
from tests.parallel.context.support import causal, tokens, trained
from tests.parallel.expert.support import gpt, mixtral, sent_to_experts
from tests.parallel.training.support import Work, accumulate, assert_same_gradients, pair, regrouped, targets, text

GEMMA = {"moe_intermediate_size": 16, "hidden_size_per_layer_input": 0}


def own_loss(model, batch):
    return model(**batch).loss


@pytest.mark.parametrize(
    ("axes", "ep"),
    [
        ({"dp": 4}, 1),
        ({"dp": 4}, 2),
        ({"dp": 4}, 4),
        ({"dp_replicate": 2, "dp": 2}, 2),
        ({"dp": 2, "tp": 2}, 4),
        long({"dp": 2, "tp": 2}, 2),
        long({"dp": 2, "tp": 2}, 1),
        long({"tp": 4}, 2),
        ({"dp": 2, "cp": 2}, 4),
        long({"cp": 2, "tp": 2}, 2),
        ({"pp": 2, "dp": 2}, 2),
        long({"pp": 2, "tp": 2}, 2),
    ],
)
@on_mesh(dp=4)
def test_gradients_and_their_norm_are_one_devices(mesh, axes, ep):
    """The second batch leaves a rank with no row, and 6 experts leave one of 4 ranks with none."""
    reference, batches = mixtral(num_local_experts=6), (tokens(4, 10, "padded"), tokens(3, 7, seed=1))
    model = trained(regrouped(mesh, **axes), reference, *batches, ep=ep, experts=ExpertParallel(slice_tokens=8))
    got, want = (nn.utils.clip_grad_norm_(each.parameters(), 0.1) for each in (model, reference))
    assert_close(got.full_tensor(), want)
    assert_same_gradients(model, reference)
    assert plan_of(model).experts == ["model.layers.0.mlp.experts", "model.layers.1.mlp.experts"]


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2, "output_router_logits": True}),
        (
            "qwen2_moe",
            {
                "num_experts": 8,
                "moe_intermediate_size": 16,
                "shared_expert_intermediate_size": 16,
                "mlp_only_layers": [0],
            },
        ),
        long("gemma4_text", {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2} | GEMMA),
        long("llama4_text", {"num_local_experts": 4, "intermediate_size_mlp": 48}),
    ],
)
@on_mesh(dp=4)
def test_biases_router_losses_shared_experts_and_dense_layers(mesh, kind, sizes):
    reference = causal(kind, **sizes)
    for name, x in reference.named_parameters():
        if name.endswith("_bias"):
            nn.init.normal_(x)
    assert not plan_of(trained(mesh, reference, tokens(4, 9), ep=2)).slow


@on_mesh(dp=4)
def test_a_rank_holds_and_computes_only_its_experts(mesh):
    reference, batch = mixtral(num_local_experts=16, intermediate_size=128), tokens(8, 16)
    model, _ = pair(mesh, reference, batch, ep=4)
    with Work() as mine, collectives.observe((records := []).append):
        forward_backward(model, batch)
    experts = model.model.layers[0].mlp.experts
    assert experts.gate_up_proj.to_local().shape == (4, 256, 32)
    assert mine.largest < experts.gate_up_proj.numel() / 2
    assert max(record.nbytes for record in records) < experts.down_proj.numel()
    assert not plan_of(model).slow


@on_mesh(dp=2)
def test_a_token_goes_once_to_a_rank_and_the_host_waits_once(mesh):
    """All tokens choose all 4 experts, so each rank has two of each token's."""
    batch = tokens(2, 12)
    model = trained(mesh, mixtral(num_local_experts=4, num_experts_per_tok=4, num_hidden_layers=1), batch, ep=2)
    with (
        sent_to_experts() as sent,
        mock.patch.object(trip.Routes, "read", autospec=True, side_effect=trip.Routes.read) as read,
    ):
        forward_backward(model, batch)
    rows, notes, weights = (2 * 12 * 4 * width for width in (32, 8, 4))
    assert [record.nbytes for record in sent[1:]] == [rows, notes, rows, rows, rows, weights]
    assert read.call_count == 1


@on_mesh(dp=4)
def test_all_tokens_may_go_to_one_expert(mesh):
    reference = mixtral(num_experts_per_tok=1)
    for layer in reference.model.layers:
        nn.init.zeros_(layer.mlp.gate.weight)
    trained(mesh, reference, tokens(4, 6), tokens(1, 2), ep=4)


@pytest.mark.parametrize(
    ("options", "sends_again"),
    [
        ({"recompute": "full"}, False),
        ({"recompute": "selective", "keep_matmuls": 9}, False),
        ({"recompute": "auto", "memory_limit": 1}, False),
        ({"recompute": "full", "experts": ExpertParallel(keep_tokens=False)}, True),
    ],
)
@on_mesh(dp=2)
def test_a_recomputation_does_not_send_the_tokens_again(mesh, options, sends_again):
    """A norm after the experts makes the recomputation need their result."""
    reference = causal("flex_olmo", num_experts=4, num_experts_per_tok=2, output_router_logits=True)
    with sent_to_experts() as sent:
        trained(mesh, reference, tokens(2, 9), ep=2, **options)
    assert len(sent) == 2 * (7 + sends_again)


@pytest.mark.parametrize("is_reentrant", [False, True])
@on_mesh(dp=4)
def test_the_models_own_checkpoints(mesh, is_reentrant):
    reference = causal("flex_olmo", num_experts=4, num_experts_per_tok=2)
    reference.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    trained(mesh, reference, tokens(3, 9), ep=4)


@pytest.mark.parametrize("schedule", [None, "interleaved", long("zero_bubble")])
@on_mesh(dp=4)
def test_each_ranks_own_batches(mesh, schedule):
    mesh = mesh if schedule is None else regrouped(mesh, pp=2, dp=2)
    reference, share = mixtral(num_hidden_layers=2 if schedule is None else 4), mesh.get_local_rank("dp")
    batches = [tokens(2, 5 + 6 * at, seed=at) for at in range(mesh.size("dp"))]
    options = {"ep": 2, "local_batches": True, "experts": ExpertParallel(slice_tokens=8), "schedule": schedule}
    model, _ = pair(mesh, reference, batches[share], **options)
    assert_close(
        forward_backward(model, batches[share], microbatches=2), accumulate(reference, batches, own_loss, targets)
    )
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("trains", ["experts", "gate"])
@on_mesh(dp=4)
def test_frozen_parts_and_a_second_backward_pass(mesh, trains):
    reference, batch = mixtral(num_local_experts=3), tokens(4, 6)
    for name, x in reference.named_parameters():
        x.requires_grad_(f".{trains}." in name)
    model, _ = pair(mesh, reference, batch, ep=4)
    for each in (reference, model):
        (loss := own_loss(each, batch)).backward(retain_graph=True)
        loss.backward()
    assert_same_gradients(model, reference)


@on_mesh(dp=4)
def test_the_divide_factor_and_offloading_reach_experts(mesh):
    reference, batch = mixtral(), tokens(4, 6)
    model, _ = pair(mesh, reference, batch, ep=2, offload_policy=CPUOffloadPolicy())
    for unit in (model, *model.model.layers):
        unit.set_gradient_divide_factor(1)
    own_loss(model, batch).backward(), (4 * own_loss(reference, batch)).backward()
    assert_same_gradients(model, reference, rtol=1e-4, atol=1e-5, check_device=False)


@pytest.mark.parametrize("axes", [{"dp": 4}, {"dp": 2, "tp": 2}, long({"pp": 2, "dp": 2})])
@on_mesh(dp=4)
def test_generation_and_rollouts_of_different_lengths(mesh, axes):
    mesh, reference = regrouped(mesh, **axes), mixtral().eval()
    model, _ = pair(mesh, reference, tokens(2, 5), ep=2)
    prompts, share = tokens(4, 5)["input_ids"], mesh.get_local_rank("dp")
    assert_close(*(each.generate(prompts, max_new_tokens=2, do_sample=False) for each in (model, reference)))
    with gathered(model), torch.no_grad():
        for calls in (1 + share, 1):
            with sent_to_experts() as sent:
                for _ in range(calls):
                    assert_close(model(prompts[share, None]).logits[:], reference(prompts[share, None]).logits)
            assert not sent
            for each in (model, reference):
                each.model.layers[1].mlp.experts.down_proj.mul_(30)


def errors_against(exact, model):
    """By kind of weight, the relative error of the gradients."""
    errors = {}
    for kind in (".experts.", ".self_attn.", ".router." if exact.config.model_type == "gpt_oss" else ".gate."):
        pairs = [(x.grad, exact.get_parameter(name).grad) for name, x in model.named_parameters() if kind in name]
        got, want = (
            torch.cat([getattr(x, "full_tensor", x.clone)().flatten().float() for x in side])
            for side in zip(*pairs, strict=True)
        )
        errors[kind] = ((got - want).norm() / want.norm()).item()
    return errors


@pytest.mark.parametrize("how", ["policy", "autocast", long("compiled")])
@on_mesh(dp=2)
def test_bfloat16_is_as_close_as_on_one_device(mesh, how):
    """All experts are chosen, so that rounding cannot change a choice. On a GPU this runs the grouped kernel."""
    exact = causal("gpt_oss", num_local_experts=4, num_experts_per_tok=4, intermediate_size=64)
    batch, alone = tokens(4, 24), copy.deepcopy(exact).bfloat16()
    policy = None if how == "autocast" else MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    options = {"experts": ExpertParallel(slice_tokens=20), "mp_policy": policy, "compile": how == "compiled"}
    model, _ = pair(mesh, exact, batch, ep=2, **options)
    own_loss(exact, batch).backward(), own_loss(alone, batch).backward()
    with torch.autocast(mesh.device_type, torch.bfloat16, enabled=how == "autocast"):
        forward_backward(model, batch)
    mine, theirs = errors_against(exact, model), errors_against(exact, alone)
    assert all(0 < mine[kind] < 1.5 * theirs[kind] for kind in mine), (mine, theirs)


@on_mesh(dp=2)
def test_an_expert_with_no_token_gets_zeros_from_the_grouped_kernel(mesh):
    reference, batch = mixtral(num_experts_per_tok=1, num_local_experts=32, num_hidden_layers=1), tokens(2, 8)
    model, _ = pair(mesh, reference, batch, ep=2, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    torch.full((1 << 18,), torch.nan)  # What the allocator hands out next.
    forward_backward(model, batch)
    sizes = model.model.layers[0].mlp.experts.down_proj.grad.full_tensor().flatten(1).norm(dim=1)
    assert sizes.isfinite().all() and 2 <= sizes.count_nonzero() <= 14


@on_mesh(dp=2)
def test_experts_in_fp8(mesh):
    """Only the experts' sizes are multiples of 16, so all the difference is theirs."""
    exact, batch = mixtral(num_local_experts=4, num_experts_per_tok=4, head_dim=6), tokens(4, 24)
    model = parallelize(copy.deepcopy(exact), mesh, kwargs=batch, ep=2, fp8=True)
    own_loss(exact, batch).backward(), forward_backward(model, batch)
    assert 0.01 < errors_against(exact, model)[".experts."] < 0.1
    assert "in grouped matmuls in fp8" in str(plan_of(model))


@pytest.mark.parametrize("recompute", [None, long("selective")])
@on_mesh(dp=2)
def test_compiled_blocks_do_not_recompile_as_the_counts_change(mesh, recompute):
    torch.compiler.reset()
    reference = mixtral(num_local_experts=4)
    model = trained(mesh, reference, tokens(4, 12), ep=2, compile=True, recompute=recompute)
    with torch.compiler.set_stance("fail_on_recompile"):
        for seed in range(1, 4):
            model.zero_grad(), reference.zero_grad()
            forward_backward(model, batch := tokens(4, 12, seed=seed)), own_loss(reference, batch).backward()
            assert_same_gradients(model, reference)


@on_mesh(dp=2)
def test_a_router_and_a_last_sum_are_too_short_to_compile(mesh):
    torch.compiler.reset()
    with mock.patch.object(private, "inductor", side_effect=lambda graph, *_: graph.forward) as inductor:
        trained(mesh, mixtral(num_local_experts=4), tokens(4, 12), ep=2, compile=True)
        (graph,) = (str(call.args[0].graph) for call in inductor.call_args_list)
        assert "scaled_dot_product_attention" in graph and "topk" not in graph
        trained(mesh, gpt("choices"), text(), ep=2, compile=True)  # Its attention and its shared expert have few ops.
    graphs = "".join(str(call.args[0].graph) for call in inductor.call_args_list[1:])
    assert "scaled_dot_product_attention" in graphs and "gelu" in graphs


@on_mesh(dp=2, backends=("nccl",))
def test_a_captured_step_is_refused_and_training_goes_on(mesh):
    reference, batch = mixtral(), tokens(4, 12)
    model = trained(mesh, reference, batch, ep=2)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True, capturable=True)

    def train(batch):
        forward_backward(model, batch)
        optimizer.step()
        optimizer.zero_grad()

    step = capture(train, warmup=2)
    with pytest.raises(RuntimeError, match="cannot replay ep="):
        for _ in range(3):
            step(batch)
    model.zero_grad()
    forward_backward(model, batch)
    assert_same_gradients(model, reference)


@pytest.mark.parametrize(
    ("count", "width", "chosen", "in_a_node", "length"),
    [(8192, 2048, 8, 8, 8192), (8192, 2048, 8, 4, 2048), (40000, 4096, 1, 8, 13334), (3000, 7168, 8, 1, 3000)],
)
def test_slices_are_shorter_where_the_wire_is_slower(count, width, chosen, in_a_node, length):
    x = torch.empty(count, width, dtype=torch.bfloat16, device="meta")
    with mock.patch("shardmesh.parallel.expert.layer.ranks_in_a_node", return_value=in_a_node):
        assert _slice_length(x, chosen, mock.Mock(size=8)) == length
