"""Unedited models of transformers with the axis `cp`. Most have one row, so that only the positions can be split."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.testing import assert_close

from shardmesh import collectives
from shardmesh.parallel import MixedPrecisionPolicy, PlanError, forward_backward, gathered, parallelize, plan_of
from shardmesh.parallel.context.masks.lazy import LazyMask
from shardmesh.parallel.verification.measure import whole
from tests.harness import long, on_mesh
from tests.parallel.auto import families
from tests.parallel.context.support import causal, tokens, trained
from tests.parallel.training.support import (
    Work,
    accumulate,
    assert_same_backward,
    assert_same_gradients,
    pair,
    regrouped,
    targets,
)

WINDOW = {"sliding_window": 5}
MAMBA = {"num_heads": 8, "n_groups": 1, "state_size": 4, "chunk_size": 4}
LINEAR = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 8}
LINEAR |= {"linear_num_key_heads": 4, "linear_num_value_heads": 4}
MODELS = {
    "llama": {},
    "mistral": WINDOW,
    "gemma2": WINDOW | {"attn_logit_softcapping": 0.02, "query_pre_attn_scalar": 1, "attn_implementation": "eager"},
    "gpt_oss": WINDOW | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "mixtral": {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5},
    "mamba2": MAMBA,
    "qwen3_5_text": LINEAR,
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "bloom": {},
}


def model_of(kind, **sizes):
    return causal(kind, **MODELS[kind] | sizes)


@pytest.mark.parametrize(
    ("kind", "attention"),
    [
        ("llama", "auto"),
        ("gemma2", "ring"),
        ("gpt_oss", "all_to_all"),
        long("mistral", "ring"),
        long("gpt_oss", "ring"),
    ],
)
@on_mesh(cp=4)
def test_blocks_run_on_their_own_positions(mesh, kind, attention):
    batches = [tokens(2, 21, "left"), tokens(1, 13), tokens(2, 23, "packed"), tokens(1, 18, "right")]
    model = trained(mesh, model_of(kind), *batches, attention=attention)
    assert not plan_of(model).slow
    assert "model.layers.* (2) runs on each rank's own positions" in str(plan_of(model))


@on_mesh(cp=4)
def test_any_length_will_do(mesh):
    trained(mesh, model_of("mistral"), *(tokens(1, length) for length in (12, 2, 3, 4, 5, 7, 9)), attention="ring")


@pytest.mark.parametrize("kind", ["llama", "gemma2", long("gpt_oss")])
@on_mesh(cp=4)
def test_no_tensor_is_of_length_squared(mesh, kind):
    length, model = 2048, model_of(kind, num_hidden_layers=2, max_position_embeddings=2048)
    model, _ = pair(mesh, model, tokens())
    for form in ("packed", "right")[: 2 if kind == "llama" else 1]:
        with Work() as work:
            forward_backward(model, tokens(1, length, form))
        assert work.largest < length**2 / 16


@pytest.mark.parametrize("kind", ["mamba2", "lfm2", long("qwen3_5_text"), long("bloom")])
@on_mesh(cp=4)
def test_other_layers_that_mix_positions_share_the_work(mesh, kind):
    reference, batch = model_of(kind), tokens(1, 64, "right")
    model = trained(mesh, reference, tokens(1, 21), batch)
    with Work() as alone:
        reference(**batch).loss.backward()
    with Work() as mine:
        forward_backward(model, batch)
    assert sum(mesh.group().exchange(mine.products)) <= 1.25 * alone.products


@pytest.mark.parametrize("family", ["t5", "bert", long("vit"), long("gpt2"), long("opt")])
@on_mesh(cp=2)
def test_bidirectional_and_cross_attention_and_position_biases(mesh, family):
    head, *_ = families.FAMILIES[family]
    torch.manual_seed(0)
    batch = families.batch(head, 1, 13)
    if head != "ImageClassification":
        batch["attention_mask"] = (torch.arange(13) < 11).long()[None]
    if head == "Seq2SeqLM":
        batch["labels"] = batch["labels"][:, :9].contiguous()
    trained(mesh, families.build(*families.FAMILIES[family]), batch)


@pytest.mark.parametrize(
    ("kind", "axes", "options"),
    [
        ("mistral", {"dp": 2, "cp": 2}, {"recompute": "selective", "attention": "ring"}),
        ("llama", {"cp": 2, "tp": 2}, {"recompute": "full", "offload_inputs": True, "slice_positions": 8}),
        ("mixtral", {"pp": 2, "cp": 2}, {}),
        ("gpt_oss", {"cp": 2, "tp": 2}, {}),
        long("mixtral", {"dp": 2, "cp": 2}, {"recompute": "full"}),
        long("mistral", {"dp": 2, "cp": 2}, {"recompute": "auto"}),
        long("mixtral", {"cp": 2, "tp": 2}, {"recompute": "full", "slice_positions": 8}),
        long("gemma2", {"pp": 2, "cp": 2}, {"schedule": "zero_bubble", "recompute": "full", "slice_positions": 8}),
        long("mistral", {"dp_replicate": 2, "cp": 2}, {"lazy_logits": False}),
        long("mamba2", {"cp": 2, "dp": 2}, {"recompute": "full"}),
    ],
    ids=str,
)
@on_mesh(cp=4)
def test_it_composes(mesh, kind, axes, options, monkeypatch):
    if kind != "mamba2":
        monkeypatch.setattr(LazyMask, "dense", None)
    batches = tokens(3, 23, "left"), tokens(2, 16, "packed"), tokens(1, 26)
    trained(regrouped(mesh, **axes), model_of(kind), *batches, **options)


@pytest.mark.parametrize("axis", ["cp", "pp"])
@on_mesh(cp=2)
def test_a_default_cache_is_dropped_only_where_it_changes_no_number(mesh, axis):
    model = trained(
        regrouped(mesh, **{axis: 2}), model_of("mistral", use_cache=True), tokens(1, 20, "packed"), tokens()
    )
    assert model(**tokens()).past_key_values is None


@pytest.mark.long
@pytest.mark.parametrize("axes", [{"dp": 2, "cp": 2, "tp": 2}, {"pp": 2, "cp": 2, "tp": 2}], ids=str)
@on_mesh(cp=8)
def test_three_axes(mesh, axes):
    reference = model_of("mistral", use_cache=True)
    trained(regrouped(mesh, **axes), reference, tokens(3, 23, "left"), tokens(2, 16, "packed"), tokens(1, 26))


@pytest.mark.parametrize("schedule", ["interleaved", long("1f1b")])
@on_mesh(pp=2, cp=2)
def test_micro_batches_in_a_pipeline(mesh, schedule):
    batch = tokens(4, 17, "packed")
    model, reference = pair(mesh, model_of("mistral", num_hidden_layers=4), batch, schedule=schedule)
    assert_close(
        forward_backward(model, batch, microbatches=4), accumulate(reference, [batch], lambda m, b: m(**b).loss)
    )
    assert_same_gradients(model, reference)


@on_mesh(dp=2, cp=2)
def test_local_batches_are_split_too(mesh):
    batches = [tokens(1, 15, "right"), tokens(2, 22, "packed", seed=1)]
    model, reference = pair(mesh, model_of("llama"), batches[0], local_batches=True)
    loss = forward_backward(model, batches[mesh.get_local_rank("dp")])
    assert_close(loss, accumulate(reference, batches, lambda model, batch: model(**batch).loss, targets))
    assert_same_gradients(model, reference)
    assert "own positions" in str(plan_of(model))


@pytest.mark.parametrize(
    "axes", [{"dp": 2, "cp": 2}, long({"cp": 4}), long({"cp": 2, "tp": 2}), long({"pp": 2, "cp": 2})], ids=str
)
@on_mesh(cp=4)
def test_evaluation_and_generation(mesh, axes):
    model, reference = pair(regrouped(mesh, **axes), model_of("mistral", use_cache=True).eval(), tokens(2))
    batch = tokens(2, 18, "left")
    with torch.inference_mode():
        assert_close(whole(model(**batch).logits), reference(**batch).logits, rtol=1e-4, atol=1e-5)
    del batch["labels"]
    wanted = reference.generate(**batch, max_new_tokens=4)
    assert_close(model.generate(**batch, max_new_tokens=4), wanted)
    with gathered(model):
        assert_close(model.generate(**batch, max_new_tokens=4), wanted)


@on_mesh(cp=2)
def test_a_step_sends_only_weights_and_attentions_tensors(mesh):
    model = trained(mesh, model_of("llama"), batch := tokens(1, 32, "packed"), attention="all_to_all")
    assert sum(x.to_local().numel() for x in model.parameters()) < 0.51 * sum(x.numel() for x in model.parameters())
    records = []
    with collectives.observe(records.append):
        forward_backward(model, batch)
    kinds = [record.kind for record in records]
    assert kinds.count("all_to_all") == 2 * 8
    assert kinds.count("reduce_scatter") == 3
    assert kinds.count("all_gather") <= 5


@pytest.mark.parametrize("is_reentrant", [False, True])
@on_mesh(cp=2)
def test_transformers_own_checkpointing_repeats_each_forward_as_it_ran(mesh, is_reentrant):
    reference = model_of("llama")
    reference.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    model = trained(mesh, reference, tokens(1, 15, "right"))
    assert not plan_of(model).slow

    def losses(model):
        total = model(**tokens(2, 8)).loss + model(**tokens(1, 13, "packed")).loss
        with torch.no_grad():
            model(**tokens(3, 1))
        return total

    assert_same_backward(model, reference, losses)


@on_mesh(cp=2)
def test_a_registered_function_runs_itself(mesh):
    def causal_if_square(module, query, key, value, mask, **options):
        options = {"is_causal": query.shape[2] == key.shape[2] and module.layer_idx > 0, "enable_gqa": True}
        return F.scaled_dot_product_attention(query, key, value, **options).transpose(1, 2), None

    transformers.AttentionInterface.register("causal_if_square", causal_if_square)
    assert not plan_of(trained(mesh, model_of("llama", attn_implementation="causal_if_square"), tokens())).slow


@on_mesh(cp=2)
def test_hidden_states_and_attentions_are_whole(mesh):
    reference, batch = model_of("gemma2"), tokens(1, 15, "right")
    model = trained(mesh, reference, batch)
    got, want = (each(**batch, output_hidden_states=True, output_attentions=True) for each in (model, reference))
    assert_close([*map(whole, got.hidden_states + got.attentions)], [*want.hidden_states, *want.attentions])


@pytest.mark.parametrize("attention", ["ring", long("all_to_all")])
@on_mesh(cp=2)
def test_bf16_is_as_close_to_float32_as_one_devices(mesh, attention):
    batch, policy = tokens(2, 200, "packed"), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    model, exact = pair(mesh, model_of("mistral"), tokens(), mp_policy=policy, attention=attention)
    alone = model_of("mistral")
    for parameter in alone.parameters():
        parameter.data = parameter.data.bfloat16()
    for each in (model, exact, alone):
        each(**batch).loss.backward()
    ours, truth, theirs = (
        torch.cat([whole(x.grad).flatten() for x in each.parameters()]) for each in (model, exact, alone)
    )
    assert (ours - truth).norm() <= 1.2 * (theirs - truth).norm()


@on_mesh(cp=2)
def test_an_eager_function_that_does_more_is_not_replaced(mesh, monkeypatch):
    code = transformers.models.gemma2.modeling_gemma2
    usual = code.eager_attention_forward

    def with_sharper_scores(module, query, *args, **kwargs):
        return usual(module, (1 + 30 * module.layer_idx) * query, *args, **kwargs)

    monkeypatch.setattr(code, "eager_attention_forward", with_sharper_scores)
    slow = plan_of(trained(mesh, model_of("gemma2"), tokens())).slow
    assert list(slow) == ["model.layers.1", "model.layers.1.self_attn"]


@on_mesh(cp=2)
def test_what_cannot_be_split_is_refused(mesh):
    with pytest.raises(PlanError, match="attention is one of"):
        parallelize(model_of("llama"), mesh, attention="ulysses")
    with pytest.raises(PlanError, match="different values of attention"):
        parallelize(model_of("llama"), mesh, attention=["ring", "auto"][mesh.get_rank()])
    with pytest.raises(PlanError, match="slice_positions is a number"):
        parallelize(model_of("llama"), mesh, slice_positions=0)
    with pytest.raises(PlanError, match='attn_implementation="sdpa"'):
        parallelize(model_of("llama", attn_implementation="flex_attention"), mesh)
    with pytest.raises(PlanError, match="differs between ranks"):
        forward_backward(parallelize(model_of("llama"), mesh), tokens(seed=mesh.get_rank()))
