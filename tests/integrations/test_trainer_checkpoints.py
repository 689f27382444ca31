"""A `Trainer`'s checkpoints resume on another mesh, and open in transformers."""

import math
import os

import pytest
import torch
import transformers
from torch.testing import assert_close

from shardmesh import collectives
from shardmesh.checkpoint import CheckpointError
from shardmesh.integrations.sharding import whole
from tests.harness import long, on_mesh
from tests.integrations.support import (
    assert_same_run,
    assert_same_weights,
    collate,
    logs,
    ours,
    samples,
    stock,
    trained_alone,
)
from tests.parallel.context.support import causal
from tests.parallel.training.support import regrouped

SAVING = {"save_strategy": "steps", "save_steps": 1}


@pytest.mark.parametrize(
    ("first", "second", "step"),
    [
        ({"dp": 2, "tp": 2}, {"pp": 2, "dp": 2}, 4),
        long({"dp": 4}, {"cp": 2, "tp": 2}, 3),
        long({"pp": 2, "cp": 2}, {"dp": 4}, 1),
    ],
    ids=str,
)
@on_mesh(dp=4)
def test_a_run_goes_on_on_another_mesh(mesh, first, second, step, tmp_path):
    model, settings = causal("llama"), {"save_strategy": "steps", "save_steps": step}
    reference = trained_alone(mesh, model, tmp_path)
    ours(regrouped(mesh, **first), model, tmp_path / "a", settings).train()
    resumed = ours(regrouped(mesh, **second), model, tmp_path / "b")
    resumed.train(resume_from_checkpoint=tmp_path / f"a/checkpoint-{step}")
    assert_close(logs(resumed)[:-1], logs(reference)[:-1], rtol=1e-3, atol=1e-5)
    assert_same_weights(resumed.model, reference.model)
    resumed.save_model(tmp_path / "final")
    for folder in ("final", "a/checkpoint-6"):
        assert_same_weights(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / folder), reference.model)


@on_mesh(dp=2)
def test_dropout_goes_on_and_an_unfinished_checkpoint_is_passed_over(mesh, tmp_path):
    model = causal("llama", attention_dropout=0.3)
    (first := ours(mesh, model, tmp_path, SAVING | {"save_total_limit": 3})).train()
    assert sorted(os.listdir(tmp_path)) == ["checkpoint-4", "checkpoint-5", "checkpoint-6"]
    collectives.world().barrier()
    if mesh.get_rank() == 0:
        (tmp_path / "checkpoint-6/trainer_state.json").unlink()
        (tmp_path / "checkpoint-5/trainer_state.json").write_text('{"global_st')
    (second := ours(mesh, model, tmp_path)).train(resume_from_checkpoint=True)
    assert_close(whole(second.model.state_dict()), whole(first.model.state_dict()), rtol=0, atol=0)
    with pytest.raises(CheckpointError, match="no finished checkpoint"):
        ours(mesh, model, tmp_path / "empty").train(resume_from_checkpoint=True)
    with pytest.raises(CheckpointError, match="did not write it"):
        ours(mesh, model, tmp_path).train(resume_from_checkpoint=tmp_path)


@on_mesh(dp=2)
def test_steps_of_another_size_go_on_at_the_same_row(mesh, tmp_path):
    def rows_seen(folder, resumed=None, **settings):
        def noted(rows):
            seen.extend(row["input_ids"] for row in rows)
            return collate(rows)

        seen, given = [], {"train_dataset": samples(24), "data_collator": noted}
        trainer = ours(mesh, causal("llama"), tmp_path / folder, settings, **given)
        trainer.train(resumed)
        return seen[settings["rows"] :], trainer.state.global_step  # The first batch was the example.

    everything, _ = rows_seen("a", rows=4, **SAVING)
    assert rows_seen("b", tmp_path / "a/checkpoint-2", rows=2) == (everything[16:], 2 + 8)
    assert rows_seen("b", tmp_path / "a/checkpoint-2", rows=2, max_steps=5)[0][:12] == everything[16:28]
    with pytest.raises(CheckpointError, match="16 rows into its epoch, and a step now takes 12"):
        rows_seen("b", tmp_path / "a/checkpoint-2", rows=6)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:.*the optimizer starts anew")
@pytest.mark.parametrize("setting", ["ignore_data_skip", "save_only_model"])
@on_mesh(dp=2)
def test_a_resume_that_leaves_something_out_is_the_stock_one(mesh, setting, tmp_path):
    model, settings = causal("llama"), SAVING | {setting: True}
    first = trained_alone(mesh, model, tmp_path, settings)
    with stock(mesh, model, tmp_path / "b", settings) as reference:
        reference.train(f"{first.args.output_dir}/checkpoint-2")
    ours(mesh, model, tmp_path, settings).train()
    (trainer := ours(mesh, model, tmp_path / "b", settings)).train(tmp_path / "checkpoint-2")
    assert_same_run(trainer, reference)


@on_mesh(dp=2)
def test_the_best_model_is_kept_and_loaded(mesh, tmp_path):
    torch.set_default_device(None)  # With the CPU's first weights, the run stops early.
    model, given = causal("llama"), {"eval_dataset": samples(5), "callbacks": [transformers.EarlyStoppingCallback(2)]}
    settings = SAVING | {"eval_strategy": "steps", "load_best_model_at_end": True, "save_total_limit": 1}
    settings |= {"learning_rate": 0.05, "warmup_steps": 0}
    reference = trained_alone(mesh, model, tmp_path, settings, **given)
    given["callbacks"] = [transformers.EarlyStoppingCallback(2)]
    (trainer := ours(mesh, model, tmp_path / "ours", settings, **given)).train()
    best = trainer.state.best_global_step
    assert best == reference.state.best_global_step < trainer.state.global_step == reference.state.global_step < 6
    assert_same_weights(trainer.model, reference.model)
    collectives.world().barrier()
    assert os.listdir(tmp_path / "ours") == [f"checkpoint-{best}"]
    assert type(torch.load(tmp_path / f"ours/checkpoint-{best}/training_args.bin", weights_only=False)).__module__ == (
        "transformers.training_args"
    )


def overflowing_at_first(trainer):
    accelerator = trainer.accelerator
    assert (accelerator.scaler is None) == (accelerator.device.type == "cpu")  # There accelerate makes none.
    accelerator.scaler = torch.amp.GradScaler(accelerator.device.type, 2.0**40, backoff_factor=2.0**-32)
    accelerator.native_amp = True
    return trainer


@pytest.mark.parametrize("axes", [long({"dp": 2}), long({"tp": 2}), long({"pp": 2})], ids=str)
@on_mesh(dp=2)
def test_float16_skips_a_step_that_overflows_and_resumes_with_its_scale(mesh, axes, tmp_path):
    mesh, model, settings = regrouped(mesh, **axes), causal("llama"), {"fp16": True}
    with stock(mesh, model, tmp_path, settings) as reference:
        overflowing_at_first(reference).train()
    first, second = (overflowing_at_first(ours(mesh, model, tmp_path / x, settings | SAVING)) for x in "ab")
    first.train()
    assert not math.isfinite(logs(first)[0]["grad_norm"])
    assert_close(logs(first)[1:], logs(reference)[1:], rtol=1e-2, atol=1e-5)
    second.train(resume_from_checkpoint=tmp_path / "a/checkpoint-3")
    assert second.accelerator.scaler.get_scale() == reference.accelerator.scaler.get_scale() == 256
    assert_close(whole(second.model.state_dict()), whole(first.model.state_dict()))
