"""TRL's trainers on a mesh give the logs and weights of the stock ones in one process."""

import copy
import random

import datasets
import peft
import pytest
import tokenizers
import transformers
import trl

from shardmesh.checkpoint import export_pretrained
from shardmesh.integrations import trl as ours
from shardmesh.parallel import PlanError
from shardmesh.parallel.logits.recipe import Recipe
from tests.harness import long, on_mesh
from tests.integrations.support import arguments, assert_same_run, assert_same_weights, logs, one_process
from tests.parallel.context.support import WORDS, causal
from tests.parallel.expert.support import mixtral
from tests.parallel.training.support import regrouped

MESHES = [{"dp": 2, "tp": 2}, {"pp": 2, "dp": 2}, {"dp": 2, "cp": 2}]
SETTINGS = {"bf16": False, "pad_to_multiple_of": None, "num_train_epochs": 1}


def tokenizer():
    words = {"<pad>": 0, "<s>": 1, "</s>": 2} | {f"w{at}": at for at in range(3, WORDS)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<s>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<pad>", eos_token="</s>")


def texts(count, **lengths):
    draw = random.Random(0)

    def text(most):
        return "".join(f" w{draw.randrange(3, WORDS)}" for _ in range(draw.randint(2, most)))

    return datasets.Dataset.from_list([{key: text(most) for key, most in lengths.items()} for _ in range(count)])


def both(name, mesh, tmp_path, model, settings, resumed_on=None, **given):
    """Ours and the stock one, trained. They are given the model's folder."""
    export_pretrained(model, folder := str(tmp_path / "model"))
    config, given = getattr(trl, f"{name}Config"), given | {"processing_class": tokenizer()}

    def made(module, mesh, place, **options):
        args = arguments(mesh, tmp_path / place, kind=config, **SETTINGS | settings | options)
        sharding = {"mesh": mesh} if module is ours else {}
        return getattr(module, f"{name}Trainer")(folder, args=args, **copy.deepcopy(given), **sharding)

    with one_process():
        (reference := made(trl, mesh, f"stock-{mesh.get_rank()}", shares=1)).train()
    trainer = made(ours, mesh, "ours", **{"save_strategy": "steps", "save_steps": 2} if resumed_on else {})
    assert all(x.is_meta for name, x in trainer.model.named_parameters() if "lora" not in name)
    trainer.train()
    if resumed_on:
        (resumed := made(ours, regrouped(mesh, **resumed_on), "resumed")).train(tmp_path / "ours/checkpoint-2")
        assert_same_weights(resumed.model, reference.model)
    return trainer, reference


@pytest.mark.parametrize("axes", [MESHES[0], *map(long, MESHES[1:])], ids=str)
@on_mesh(dp=4)
def test_sft_with_packing(mesh, axes, tmp_path, monkeypatch):
    monkeypatch.setattr(Recipe, "computed", None)  # The logits are never whole.
    data, settings = texts(50, text=12), {"packing": True, "max_length": 20, "eval_strategy": "epoch"}
    given = {"train_dataset": data, "eval_dataset": data.select(range(9))}
    assert_same_run(*both("SFT", regrouped(mesh, **axes), tmp_path, causal("llama"), settings, **given))


@pytest.mark.long
@on_mesh(dp=4)
def test_sft_of_completions_with_a_routers_loss_and_a_resume(mesh, tmp_path):
    data, mesh = texts(28, prompt=5, completion=8), regrouped(mesh, dp=2, tp=2)
    assert_same_run(*both("SFT", mesh, tmp_path, mixtral(), {}, resumed_on={"pp": 2, "dp": 2}, train_dataset=data))


@pytest.mark.parametrize(
    ("axes", "lora"),
    [(MESHES[1], False), long(MESHES[0], False), long(MESHES[2], False), long(MESHES[0], True)],
    ids=str,
)
@on_mesh(dp=4)
def test_dpo(mesh, axes, lora, tmp_path):
    data, settings = texts(19, prompt=5, chosen=8, rejected=8), {"eval_strategy": "epoch", "use_weighting": True}
    given = {"train_dataset": data, "eval_dataset": data.select(range(5))}
    if lora:  # Its random start is the same on every mesh, and as on one device only with the same draws before it.
        given["peft_config"] = peft.LoraConfig(r=4, target_modules=["v_proj"], task_type="CAUSAL_LM")
    trainer, reference = both("DPO", regrouped(mesh, **axes), tmp_path, causal("llama"), settings, **given)
    if lora:
        assert logs(trainer)[0]["loss"] == pytest.approx(logs(reference)[0]["loss"]) != logs(trainer)[2]["loss"]
    else:
        assert_same_run(trainer, reference)


def by_sum(completion_ids, **_):
    return [sum(ids) % 7 / 7 for ids in completion_ids]


def fixed_rollouts(prompts, trainer):
    ids = trainer.processing_class(prompts)["input_ids"]
    completions = [[3 + (sum(x) + at * k) % (WORDS - 3) for k in range(2 + at % 4)] + [2] for at, x in enumerate(ids)]
    return {"prompt_ids": ids, "completion_ids": completions, "logprobs": None}


GRPO = {"num_generations": 4, "max_completion_length": 6, "beta": 0.05, "temperature": 0.8, "learning_rate": 3e-3}


@pytest.mark.parametrize(
    ("axes", "settings"),
    [(MESHES[0], {}), long(MESHES[1], {"num_iterations": 2}), long(MESHES[2], {"entropy_coef": 0.1})],
    ids=str,
)
@on_mesh(dp=4)
def test_grpo_on_fixed_completions(mesh, axes, settings, tmp_path, monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    given = {"train_dataset": texts(6, prompt=5), "reward_funcs": by_sum, "rollout_func": fixed_rollouts}
    assert_same_run(*both("GRPO", regrouped(mesh, **axes), tmp_path, causal("llama"), GRPO | settings, **given))


@pytest.mark.parametrize("axes", [MESHES[0], *map(long, MESHES[1:])], ids=str)
@on_mesh(dp=4)
def test_grpo_samples_each_completion_once(mesh, axes, tmp_path):
    def noting(completion_ids, **_):
        seen.append(completion_ids)
        return by_sum(completion_ids)

    mesh, model, seen, rows = regrouped(mesh, **axes), causal("llama"), [], []
    args = arguments(mesh, tmp_path, kind=trl.GRPOConfig, **SETTINGS | GRPO | {"beta": 0, "num_generations": 8})
    trainer = ours.GRPOTrainer(model, noting, args, texts(2, prompt=5), processing_class=tokenizer(), mesh=mesh)
    model.register_forward_pre_hook(lambda _, __, kw: rows.append(len(kw["input_ids"])), with_kwargs=True)
    trainer.train()
    assert [len({tuple(ids) for ids in group}) for group in seen] == [8, 8]
    assert all(theirs == seen for theirs in mesh.group().exchange(seen))
    assert set(rows[rows.index(4) :]) == {4} and 8 not in rows and logs(trainer)[0]["grad_norm"] > 0


@on_mesh(dp=2)
def test_grpo_takes_a_vocabulary_of_a_few_tokens(mesh, tmp_path):
    config = transformers.LlamaConfig(vocab_size=6, hidden_size=64, intermediate_size=8, num_hidden_layers=1)
    args = arguments(mesh, tmp_path, kind=trl.GRPOConfig, **SETTINGS | GRPO | {"beta": 0, "max_completion_length": 2})
    model, data = transformers.LlamaForCausalLM(config), datasets.Dataset.from_dict({"prompt": ["w3", "w4 w5"]})
    trainer = ours.GRPOTrainer(model, by_sum, args, data, processing_class=tokenizer(), mesh=mesh)
    assert trainer.train().global_step == 1


@on_mesh(dp=2)
def test_what_cannot_be_honoured_is_named(mesh, tmp_path):
    args = arguments(mesh, tmp_path, kind=trl.DPOConfig, precompute_ref_log_probs=True, bf16=False)
    with pytest.raises(PlanError, match="cannot honour precompute_ref_log_probs"):
        ours.DPOTrainer(causal("llama"), args=args, mesh=mesh)
