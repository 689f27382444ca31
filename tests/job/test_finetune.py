"""The Hugging Face example tunes a model as one device would, and writes a folder that transformers opens."""

import sys

import tokenizers
import torch
import torch.nn.functional as F
import transformers
from torch.testing import assert_close

from tests.harness import on_ranks
from tests.job.one_device import example
from tests.parallel.auto.families import FAMILIES, VOCABULARY, build

WORDS = [f"w{index}" for index in range(VOCABULARY)]


def save_a_model_and_a_text(folder):
    build(*FAMILIES["gpt2"]).save_pretrained(folder / "model")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder / "model")
    (folder / "text").write_text(" ".join(WORDS))


@on_ranks(4, backends=("gloo",))
def test_fine_tuning_gives_one_devices_model(group, tmp_path, monkeypatch):
    if group.rank == 0:
        save_a_model_and_a_text(tmp_path)
    group.barrier()
    paths = [f"--{name}={tmp_path / name}" for name in ("model", "text", "out")]
    options = ["--tp=2", "--steps=3", "--length=8", "--lr=1e-3", "--device=cpu"]
    monkeypatch.setattr(sys, "argv", ["finetune.py", *paths, *options])
    example("finetune").main()
    if group.rank != 0:
        return
    start, reference, tuned = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("model", "model", "out")
    )
    tokens = torch.arange(VOCABULARY)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out")("w5 w7")["input_ids"] == [5, 7]
    optimizer = torch.optim.AdamW(reference.parameters(), lr=1e-3)
    for step in (1, 2, 3):
        inputs, targets = example("corpus").batch_at(tokens, step, 4, 8)
        F.cross_entropy(reference(inputs).logits.flatten(0, 1), targets.flatten()).backward()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    before, want, got = (model(tokens[None, :16]).logits for model in (start, reference, tuned))
    assert (want - before).abs().max() > 0.05
    assert_close(got, want, rtol=0, atol=1e-4)
