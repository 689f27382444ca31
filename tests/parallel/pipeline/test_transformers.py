"""Unedited models of transformers."""

import copy

import pytest
import torch
import transformers
from torch.testing import assert_close

from shardmesh import checkpoint
from shardmesh.checkpoint.huggingface import importing
from shardmesh.parallel import gathered, parallelize, plan_of
from tests.harness import long, on_mesh
from tests.parallel.pipeline.support import assert_same_step, batches, pipelined
from tests.parallel.tensor.support import CLOSE, whole
from tests.parallel.training.support import WORDS, regrouped, text

SIZES = {"vocab_size": WORDS, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 4}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def causal(kind, **options):
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **SIZES | options))


def own_loss(model, batch):
    return model(**batch).loss


@pytest.mark.parametrize("axes", [{"pp": 2, "dp": 2}, {"pp": 2, "tp": 2}, long({"pp": 4})], ids=str)
@on_mesh(ranks=4)
def test_evaluation_and_generation_between_steps(mesh, axes):
    model, reference = pipelined(mesh, axes, causal("llama", tie_word_embeddings=True), schedule="interleaved")
    prompts = text(rows=3, length=5)["input_ids"]
    for _ in range(2):
        assert_same_step(model.train(), reference.train(), batches(2), own_loss)
        assert "slow" not in str(plan_of(model))
        model.eval(), reference.eval()
        with torch.inference_mode():
            assert_close(whole(model(prompts).logits), reference(prompts).logits, **CLOSE)
        for options in ({"do_sample": False, "num_beams": 2}, {"do_sample": True}):
            results = [
                (torch.manual_seed(0), each.generate(prompts, max_new_tokens=3, **options))[1]
                for each in (model, reference)
            ]
            assert_close(*results)
    with gathered(model):
        own = prompts[model.model.norm.weight.device_mesh.get_local_rank("dp") :]
        assert_close(*(each.generate(own, max_new_tokens=2, do_sample=False) for each in (model, reference)))


@pytest.mark.parametrize("axes", [{"pp": 2, "dp": 2}, long({"pp": 2, "tp": 2})], ids=str)
@on_mesh(ranks=4)
def test_the_routers_of_every_stage_are_in_the_loss(mesh, axes):
    reference = causal("mixtral", num_local_experts=4, output_router_logits=True, router_aux_loss_coef=1.0)
    model, _ = pipelined(mesh, axes, reference, schedule="interleaved", recompute="full")
    assert_same_step(model, reference, batches(3), own_loss)
    assert "all stages waited" not in (plan := str(plan_of(model))), plan


@on_mesh(pp=4)
def test_an_encoders_output_reaches_every_stage_of_the_decoder(mesh):
    config = transformers.T5Config(
        vocab_size=WORDS,
        d_model=16,
        d_kv=4,
        d_ff=24,
        num_layers=3,
        num_heads=4,
        dropout_rate=0.0,
        decoder_start_token_id=0,
    )
    model, reference = pipelined(
        mesh, {"pp": 4}, transformers.T5ForConditionalGeneration(config), schedule="zero_bubble"
    )
    assert_same_step(model, reference, batches(3), own_loss, weight=lambda batch: int((batch["labels"] != -100).sum()))
    assert "all stages waited" not in (plan := str(plan_of(model))), plan
    prompts = text(rows=2)["input_ids"]
    assert_close(*(each.eval().generate(prompts, max_new_tokens=3) for each in (model, reference)))


@on_mesh(pp=2, dp=2)
def test_its_own_gradient_checkpointing(mesh):
    reference = causal("llama")
    reference.gradient_checkpointing_enable()
    assert_same_step(*pipelined(mesh, {"pp": 2, "dp": 2}, reference, schedule="interleaved"), batches(2), own_loss)


@on_mesh(pp=2, dp=2)
def test_a_folder_is_read_stage_by_stage_and_written_whole(mesh, tmp_path, monkeypatch):
    reference = causal("llama", tie_word_embeddings=True)
    checkpoint.export_pretrained(reference, tmp_path / "before")
    with torch.device("meta"):
        model = causal("llama", tie_word_embeddings=True)
    parallelize(model, regrouped(mesh, pp=2, dp=2), kwargs=text())
    reads, fill = [], importing.fill
    monkeypatch.setattr(importing, "fill", lambda folder, some, *rest: (reads.extend(some), fill(folder, some, *rest)))
    checkpoint.load_pretrained(model, tmp_path / "before")
    own = {name for name, stage in plan_of(model).stages.items() if stage == mesh.get_local_rank("pp")}
    assert {".".join(read[0].split(".")[:3]) for read in reads if ".layers." in read[0]} == own
    assert_same_step(copy.deepcopy(model), reference, batches(2), own_loss)
    checkpoint.export_pretrained(model, tmp_path / "after")
    with torch.device("cpu"):
        again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "after")
    assert_close(again.state_dict(), reference.state_dict(), check_device=False)
