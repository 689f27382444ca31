"""Our `Trainer` on a mesh gives the logs, predictions and weights of the stock one in one process."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.testing import assert_close

from shardmesh import collectives
from shardmesh.checkpoint import export_pretrained
from shardmesh.integrations.transformers import Trainer
from shardmesh.parallel import Muon, PlanError, parallelize, plan_of
from tests.harness import long, on_mesh
from tests.integrations.support import (
    arguments,
    assert_same_run,
    assert_same_weights,
    collate,
    logs,
    ours,
    samples,
    stock,
    trained_alone,
)
from tests.parallel.context.support import SIZES, WORDS, causal
from tests.parallel.expert.support import mixtral
from tests.parallel.training.support import regrouped


def accuracy(given):
    guesses, targets = given.predictions[:, :-1], given.label_ids[:, 1:]
    return {"accuracy": (guesses == targets)[targets != -100].mean(), "rows": len(targets)}


@pytest.mark.parametrize(
    "axes",
    [
        {"dp": 2, "tp": 2},
        {"pp": 2, "dp": 2},
        long({"dp": 4}),
        long({"dp_replicate": 2, "cp": 2}),
        long({"tp": 2, "pp": 2}),
    ],
    ids=str,
)
@on_mesh(dp=4)
def test_shuffled_epochs_with_short_last_batches_and_evaluation(mesh, axes, tmp_path):
    mesh, model = regrouped(mesh, **axes), causal("llama")
    settings = {"eval_strategy": "epoch", "include_num_input_tokens_seen": "non_padding"}
    given = {"eval_dataset": samples(7), "compute_metrics": accuracy}
    given["preprocess_logits_for_metrics"] = lambda logits, _: logits.argmax(-1)
    reference = trained_alone(mesh, model, tmp_path, settings, **given)
    (trainer := ours(mesh, model, tmp_path, settings, **given)).train()
    assert_same_run(trainer, reference)
    assert trainer.state.global_step == 6 and logs(trainer)[3]["eval_rows"] == 7 and not plan_of(trainer.model).slow


@on_mesh(dp=2)
def test_a_step_reduces_each_unit_once(mesh, tmp_path):
    trainer, records = ours(mesh, causal("llama"), tmp_path, {"max_steps": 1, "gradient_accumulation_steps": 3}), []
    with collectives.observe(records.append):
        trainer.train()
    assert sum(record.kind == "reduce_scatter" for record in records) == len(plan_of(trainer.model).blocks) + 1


@pytest.mark.parametrize("axes", [{"dp": 2}, long({"tp": 2}), long({"pp": 2}), long({"cp": 2})], ids=str)
@on_mesh(dp=2)
def test_predictions_of_a_classifier(mesh, axes, tmp_path):
    torch.manual_seed(0)
    sizes = {key: SIZES[key] for key in ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")}
    config = transformers.BertConfig(**sizes, num_labels=3, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    model, mesh = transformers.BertForSequenceClassification(config), regrouped(mesh, **axes)
    data = [{"input_ids": [5 + at, 9, 3 + at % 4, 7], "label": at % 3} for at in range(9)]
    given, settings = {"train_dataset": data, "data_collator": None}, {"label_smoothing_factor": 0.1}
    with stock(mesh, model, tmp_path, settings, **given) as reference:
        reference.train()
        want = reference.predict(data)
    (trainer := ours(mesh, model, tmp_path, settings, **given)).train()
    got = trainer.predict(data)
    assert_same_run(trainer, reference)
    assert_close((*got[:2], got.metrics["test_loss"]), (*want[:2], want.metrics["test_loss"]), rtol=1e-3, atol=1e-4)


class WeightedRows:
    """It takes a key that the model does not."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        weights, labels = inputs.pop("weights"), inputs.pop("labels")
        losses = F.cross_entropy(model(**inputs).logits[:, :-1].mT, labels[:, 1:], reduction="none")
        return (losses.sum(1) * weights).sum() / num_items_in_batch


@pytest.mark.parametrize("axes", [{"dp": 2}, long({"pp": 2})], ids=str)
@on_mesh(dp=2)
def test_a_subclass_with_its_own_loss_and_optimizer(mesh, axes, tmp_path):
    def weighted(rows):
        return collate(rows) | {"weights": torch.arange(1.0, len(rows) + 1)}

    def trained(base, shares, **options):
        model = causal("llama")
        optimizers = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), None
        args, kind = arguments(mesh, tmp_path, shares=shares), type("Own", (WeightedRows, base), {})
        (trainer := kind(model, args, weighted, samples(19), optimizers=optimizers, **options)).train()
        return trainer

    mesh = regrouped(mesh, **axes)
    with stock(mesh, causal("llama"), tmp_path):
        reference = trained(transformers.Trainer, 1)
    assert_same_run(trained(Trainer, None, mesh=mesh), reference)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(samples(12))


def masked_at_random(rows):
    batch = collate(rows)
    return batch | {"labels": batch["labels"].masked_fill(torch.rand(batch["labels"].shape) < 0.2, -100)}


CASES = {
    "smoothing": ({"label_smoothing_factor": 0.1}, {}),
    "checkpointing": ({"gradient_checkpointing": True}, {}),
    "a stream": ({"max_steps": 4}, {"train_dataset": Stream()}),
    "by length": ({"train_sampling_strategy": "group_by_length"}, {}),
    "no clipping": ({"max_grad_norm": 0.0, "optim": "sgd"}, {}),
    "adafactor": ({"optim": "adafactor"}, {}),
    "adagrad": ({"optim": "adagrad", "learning_rate": 1e-4}, {}),
    "rmsprop": ({"optim": "rmsprop", "learning_rate": 1e-5}, {}),
    "workers that draw": ({"dataloader_num_workers": 1}, {"data_collator": masked_at_random}),
    "packed": ({}, {"data_collator": transformers.DataCollatorWithFlattening()}),
    "noise": ({"neftune_noise_alpha": 5.0}, {}),
    "plateau": ({"lr_scheduler_type": "reduce_lr_on_plateau", "eval_strategy": "epoch"}, {"eval_dataset": samples(5)}),
}


@pytest.mark.parametrize("case", [name if name in ("a stream", "smoothing") else long(name) for name in CASES])
@on_mesh(dp=2)
def test_arguments(mesh, case, tmp_path):
    model, (settings, given) = causal("llama"), CASES[case]
    reference = trained_alone(mesh, model, tmp_path, settings, **given)
    (trainer := ours(mesh, model, tmp_path, settings, **given)).train()
    assert_same_run(trainer, reference)


@pytest.mark.parametrize("settings", [{"bf16": True}, long({"bf16": True, "torch_compile": True})], ids=str)
@on_mesh(dp=2)
def test_bfloat16_keeps_float32_weights(mesh, settings, tmp_path):
    model = causal("llama")
    exact = [log["loss"] for log in logs(trained_alone(mesh, model, tmp_path))[:-1]]
    (trainer := ours(mesh, model, tmp_path, settings)).train()
    errors = [abs(log["loss"] - loss) for log, loss in zip(logs(trainer), exact, strict=False)]
    assert 1e-5 < max(errors) < 0.02 and {x.dtype for x in trainer.model.parameters()} == {torch.float32}
    assert plan_of(trainer.model)._options.compile == ("torch_compile" in settings)
    assert trainer.predict(samples(3)).predictions.shape == (3, 8, WORDS)
    assert trainer.prediction_step(trainer.model, collate(samples(4)), False)[1].dtype == torch.float32


@on_mesh(dp=2)
def test_experts_with_their_routers_loss(mesh, tmp_path):
    model = mixtral(output_router_logits=True)
    reference = trained_alone(mesh, model, tmp_path)
    (trainer := ours(mesh, model, tmp_path, parallel_options={"ep": 2})).train()
    assert_same_run(trainer, reference)
    assert plan_of(trainer.model).experts


@on_mesh(dp=2)
def test_no_mesh_a_sharded_model_and_an_optimizers_class(mesh, tmp_path):
    model, given = causal("llama"), {"optimizer_cls_and_kwargs": (Muon, {"lr": 0.01})}
    first = Trainer(copy.deepcopy(model), arguments(mesh, tmp_path), collate, samples(16), **given)
    sharded = parallelize(copy.deepcopy(model), mesh, kwargs=collate(samples(2)))
    second = Trainer(sharded, arguments(mesh, tmp_path), collate, samples(16), mesh=mesh, **given)
    first.train(), second.train()
    assert logs(first) == logs(second) and logs(first)[-2]["loss"] < logs(first)[0]["loss"]
    assert type(pickle.loads(pickle.dumps(first.args))) is transformers.TrainingArguments


class ReadOnce(torch.utils.data.IterableDataset):
    def __init__(self):
        self.rows = iter(samples(12))

    def __iter__(self):
        return self.rows


@on_mesh(dp=2)
def test_a_stream_that_does_not_start_again_needs_an_example(mesh, tmp_path):
    with pytest.raises(PlanError, match="does not start again"):
        ours(mesh, causal("llama"), tmp_path).predict(ReadOnce())
    trainer = ours(mesh, causal("llama"), tmp_path, parallel_options={"kwargs": collate(samples(2))})
    assert len(trainer.predict(ReadOnce()).label_ids) == 12


@on_mesh(dp=2)
def test_what_cannot_be_honoured_is_named(mesh, tmp_path):
    model = causal("llama")
    for name, value in (("auto_find_batch_size", True), ("optim", "adamw_8bit"), ("save_on_each_node", True)):
        with pytest.raises(PlanError, match=f"cannot honour {name}"):
            ours(mesh, model, tmp_path, {name: value})
    with pytest.raises(PlanError, match="local_batches"):
        ours(mesh, model, tmp_path, parallel_options={"local_batches": True})
    with pytest.raises(PlanError, match="has its weights"):
        ours(mesh, model, tmp_path, pretrained="elsewhere")


@pytest.mark.parametrize("axes", [{"dp": 2}, long({"tp": 2}), long({"pp": 2})], ids=str)
@on_mesh(dp=2)
def test_a_model_by_name_or_on_meta(mesh, axes, tmp_path):
    mesh, model = regrouped(mesh, **axes), causal("llama", tie_word_embeddings=True)
    export_pretrained(model, folder := tmp_path / "model")
    reference = trained_alone(mesh, model, tmp_path)
    trainer = ours(mesh, folder, tmp_path)
    assert all(x.is_meta for x in trainer.model.parameters())
    trainer.train()
    assert_same_run(trainer, reference)

    with torch.device("meta"):
        blank = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    with pytest.raises(PlanError, match=r"pretrained=True .* or False"):
        ours(mesh, blank, tmp_path)
    (loaded := ours(mesh, blank, tmp_path, pretrained=True)).evaluate(samples(2))
    assert_same_weights(loaded.model, model)
    (new := ours(mesh, blank, tmp_path, pretrained=False)).evaluate(samples(2))
    assert_close(new.model.lm_head.weight.full_tensor().std().item(), model.config.initializer_range, rtol=0.1, atol=0)
