"""LoRA and DoRA on a mesh, beside the same adapters on one device."""

import copy

import peft
import pytest
import torch
import transformers
from torch.testing import assert_close

from shardmesh.checkpoint import CheckpointError, export_pretrained
from shardmesh.integrations.peft import export_adapter, load_base
from shardmesh.integrations.sharding import whole
from shardmesh.parallel import PlanError, forward_backward, parallelize, plan_of
from tests.harness import long, on_mesh
from tests.integrations.support import assert_same_run, assert_same_weights, ours, trained_alone
from tests.parallel.context.support import causal, tokens
from tests.parallel.training.support import regrouped

MESHES = [{"dp": 2, "tp": 2}, {"pp": 2, "dp": 2}, {"dp": 4}, {"dp_replicate": 2, "cp": 2}, {"pp": 2, "tp": 2}]
CLOSE = {"rtol": 1e-4, "atol": 1e-5, "check_device": False}


def adapted(base, **options):
    torch.manual_seed(1)
    options = {"r": 4, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | options
    return peft.get_peft_model(base, peft.LoraConfig(**options))


def assert_same_logits(model, reference):
    ids = tokens(4, 8)["input_ids"]
    with torch.no_grad():
        assert_close(*(whole(x(input_ids=ids.to(x.device)).logits) for x in (model, reference)), **CLOSE)


def train(model, batch, backward):
    optimizer = torch.optim.SGD([x for x in model.parameters() if x.requires_grad], 1.0)
    for _ in range(2):
        backward(model, batch)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.2)
        optimizer.step(), optimizer.zero_grad()


def cases(quick):
    every = [(axes, dora, when) for axes in MESHES for dora in (False, True) for when in ("before", "after")]
    return [case if (MESHES.index(case[0]), *case[1:]) in quick else long(*case) for case in every]


@pytest.mark.parametrize(("axes", "dora", "when"), cases({(0, False, "after"), (1, False, "before")}), ids=str)
@on_mesh(dp=4)
def test_an_adapter_trains_is_exported_switched_off_and_merged(mesh, axes, dora, when, tmp_path):
    mesh, base, batch = regrouped(mesh, **axes), causal("llama", tie_word_embeddings=True), tokens(4, 8)
    reference = adapted(copy.deepcopy(base), use_dora=dora)
    if when == "before":
        model = parallelize(copy.deepcopy(reference), mesh, kwargs=batch)
    else:
        model = adapted(parallelize(copy.deepcopy(base), mesh, kwargs=batch), use_dora=dora)
    train(model, batch, forward_backward)
    train(reference, batch, lambda each, batch: each(**batch).loss.backward())
    assert_same_weights(model, reference)

    export_adapter(model, tmp_path / "adapter")
    assert_same_logits(peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / "adapter"), reference)
    with model.disable_adapter():
        assert_same_logits(model, base)
    assert_same_logits(model, reference)
    merged = model.merge_and_unload()
    assert_same_logits(merged, reference)
    export_pretrained(merged, tmp_path / "merged")
    assert_same_logits(
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged").to(mesh.device), reference
    )


@pytest.mark.parametrize("axes", [{"pp": 2, "dp": 2}, long({"pp": 2, "tp": 2}), long({"dp": 2, "tp": 2})], ids=str)
@on_mesh(dp=4)
def test_late_adapters_from_other_seeds_with_a_penalty_and_a_hook(mesh, axes):
    """The penalty and the hooked block reach them on all stages, and the other block on its own."""
    mesh, batch = regrouped(mesh, **axes), tokens(4, 8)
    reference = adapted(causal("llama"), init_lora_weights=False, target_modules=["v_proj", "down_proj", "lm_head"])
    sharded = parallelize(causal("llama"), mesh, kwargs=batch)
    torch.manual_seed(1 + mesh.get_rank())
    model = peft.get_peft_model(sharded, copy.deepcopy(reference.peft_config["default"]))
    torch.manual_seed(0)

    def loss_of(each, batch):
        return each(**batch).loss + 0.01 * sum(x.square().sum() for x in each.parameters() if x.requires_grad)

    for each in (model, reference):
        each.get_base_model().model.layers[1].mlp.register_forward_hook(lambda *_: None)
        loss_of(each, batch).backward()
    forward_backward(model, batch, loss_fn=lambda each, part: (loss_of(each, part), 1), microbatches=2)
    loss_of(reference, batch).backward()
    got, want = ({name: x.grad for name, x in each.named_parameters()} for each in (model, reference))
    assert_close(got, want, **CLOSE)


@pytest.mark.parametrize("axes", [MESHES[0], *map(long, MESHES[1:])], ids=str)
@on_mesh(dp=4)
def test_a_saved_adapter_loads(mesh, axes, tmp_path):
    mesh, base, batch = regrouped(mesh, **axes), causal("llama"), tokens(4, 8)
    export_adapter(reference := adapted(copy.deepcopy(base), init_lora_weights=False), tmp_path)
    model = parallelize(adapted(copy.deepcopy(base)), mesh, kwargs=batch)
    model.load_adapter(tmp_path, "default")
    assert_same_logits(model, reference)
    sharded = parallelize(copy.deepcopy(base), mesh, kwargs=batch)
    assert_same_logits(peft.PeftModel.from_pretrained(sharded, tmp_path), reference)


@pytest.mark.parametrize("axes", [MESHES[0], *map(long, MESHES[1:])], ids=str)
@on_mesh(dp=4)
def test_a_base_on_meta(mesh, axes, tmp_path):
    mesh, base, batch = regrouped(mesh, **axes), causal("llama"), tokens(4, 8)
    export_pretrained(base, tmp_path)
    options = {"use_dora": True, "modules_to_save": ["lm_head"]}
    model = parallelize(adapted(copy.deepcopy(base).to("meta"), **options), mesh, kwargs=batch)
    load_base(model, tmp_path)
    assert_same_logits(model, base)
    state, reference = whole(model.state_dict()), adapted(base, **options)
    for name, x in reference.state_dict().items():
        if "lora_A" in name:
            assert_close(state[name].std(), x.std(), rtol=0.3, atol=0)
        else:
            assert_close(state[name], x, **CLOSE)
    assert [x.requires_grad for x in model.parameters()] == [x.requires_grad for x in reference.parameters()]


@on_mesh(dp=2)
def test_a_base_that_the_folder_does_not_fill_is_told(mesh, tmp_path):
    export_pretrained((base := causal("llama")).model, tmp_path)
    with pytest.warns(UserWarning, match="has no weights for 'lm_head.weight'"):
        load_base(parallelize(adapted(base.to("meta")), mesh), tmp_path)


def with_two_adapters():
    model = adapted(causal("llama"), init_lora_weights=False)
    model.add_adapter("other", copy.deepcopy(model.peft_config["default"]))
    return model


@pytest.mark.parametrize("axes", [{"tp": 2}, long({"pp": 2})], ids=str)
@on_mesh(dp=2)
def test_an_adapter_that_the_example_did_not_use(mesh, axes):
    reference, batch = with_two_adapters(), tokens(4, 8)
    model = parallelize(copy.deepcopy(reference), regrouped(mesh, **axes), kwargs=batch)
    assert_same_logits(model, reference)
    for each in (model, reference):
        each.set_adapter("other")
    train(model, batch, forward_backward), train(reference, batch, lambda net, given: net(**given).loss.backward())
    assert_same_weights(model, reference)


@on_mesh(dp=2)
def test_a_checkpoint_keeps_the_adapters_that_are_switched_off(mesh, tmp_path):
    saved, resumed = with_two_adapters(), with_two_adapters()
    torch.nn.init.ones_(next(x for name, x in saved.named_parameters() if ".other." in name))
    (first := ours(mesh, saved, tmp_path, {"max_steps": 2, "save_strategy": "steps", "save_steps": 1})).train()
    (second := ours(mesh, resumed, tmp_path / "b", {"max_steps": 2})).train(tmp_path / "checkpoint-1")
    assert_close(whole(second.model.state_dict()), whole(first.model.state_dict()))


@pytest.mark.long
@on_mesh(dp=2)
def test_a_learnt_prompt_is_exported(mesh, tmp_path):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    reference = peft.get_peft_model(causal("llama"), config)
    export_adapter(parallelize(copy.deepcopy(reference), mesh), tmp_path)
    assert_same_logits(peft.PeftModel.from_pretrained(causal("llama"), tmp_path), reference)


@on_mesh(dp=2)
def test_the_trainer_saves_only_the_adapter(mesh, tmp_path):
    model = adapted(copy.deepcopy(base := causal("llama")), modules_to_save=["lm_head"])
    reference = trained_alone(mesh, model, tmp_path)
    (trainer := ours(mesh, model, tmp_path, {"save_strategy": "steps", "save_steps": 4})).train()
    assert_same_run(trainer, reference)
    (resumed := ours(mesh, model, tmp_path / "other")).train(tmp_path / "checkpoint-4")
    assert_same_weights(resumed.model, reference.model)
    assert_same_logits(peft.PeftModel.from_pretrained(base, tmp_path / "checkpoint-6"), reference.model)
    assert b"base_layer" not in b"".join(x.read_bytes() for x in (tmp_path / "checkpoint-6").rglob("*") if x.is_file())


@on_mesh(dp=2)
def test_saving_otherwise_says_what_to_call(mesh, tmp_path):
    batch = tokens(2, 8)
    before = parallelize(adapted(causal("llama")), mesh, kwargs=batch)
    plain = parallelize(causal("llama"), mesh, kwargs=batch)
    with pytest.raises(CheckpointError, match="export_adapter"):
        export_pretrained(before, tmp_path)
    with pytest.raises(RuntimeError, match="export_adapter"):
        before.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="export_pretrained"):
        plain.save_pretrained(tmp_path)


@pytest.mark.parametrize(("axes", "bits"), [({"dp": 2}, 4), long({"cp": 2}, 4), long({"dp": 2}, 8)], ids=str)
@on_mesh(dp=2)
def test_a_quantised_base_stays_whole(mesh, axes, bits, tmp_path):
    def quantised():
        config = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, bnb_4bit_quant_type="nf4")
        options = {"quantization_config": config, "device_map": mesh.device}
        return adapted(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base", **options)).train()

    export_pretrained(causal("llama", hidden_size=64), tmp_path / "base")
    batch, reference = tokens(4, 8), quantised()
    for axis in ("tp", "pp"):
        with pytest.raises(PlanError, match=f"q_proj.base_layer is quantised.* the axis {axis}"):
            parallelize(quantised(), regrouped(mesh, **{axis: 2}), kwargs=batch)
    model = parallelize(quantised(), regrouped(mesh, **axes), kwargs=batch)
    train(model, batch, forward_backward)
    train(reference, batch, lambda each, batch: each(**batch).loss.backward())
    got, want = (
        {name: x.detach() for name, x in each.named_parameters() if x.requires_grad} for each in (model, reference)
    )
    assert_close(whole(got), want, rtol=1e-3, atol=1e-5)
    assert not plan_of(model).slow
    export_adapter(model, tmp_path / "adapter")
    assert_close(
        peft.load_peft_weights(tmp_path / "adapter"), peft.get_peft_model_state_dict(reference), rtol=1e-3, atol=1e-5
    )
