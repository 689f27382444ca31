"""Each example trains a real model from the hub, is killed half way, and goes on on another mesh."""

import os
import signal
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers

from tests.harness.jobs import Job
from tests.harness.waiting import wait_until

EXAMPLES, MODEL = Path(__file__).parents[2] / "examples/integrations", "distilbert/distilgpt2"
LAUNCH = (sys.executable, "-m", "shardmesh.launch", "run", "--standalone", "--nproc-per-node=4")


@pytest.mark.long
@pytest.mark.parametrize("name", ["trainer", "peft", "sft", "dpo", "grpo", "lightning"])
def test_an_example_is_stopped_and_resumed(name, tmp_path):
    out, start = tmp_path / "out", transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    command = (*LAUNCH, str(EXAMPLES / f"with_{name}.py"), f"--model={MODEL}", f"--out={out}", "--steps=4")
    ending = "*.ckpt/shardmesh.index.json" if name == "lightning" else "checkpoint-*/trainer_state.json"

    def saved():
        return {path: path.stat().st_mtime_ns for path in out.glob(ending)}

    with Job(tmp_path, *command, "--tp=2") as job:
        wait_until(lambda: saved() or job.process.poll() is not None, "the first checkpoint", 600)
        for pid in job.pids():
            os.kill(pid, signal.SIGKILL)
        half = saved()
        assert len(half) == 1 and not list(out.glob("*.safetensors"))
    (tmp_path / "second").mkdir()
    with Job(tmp_path / "second", *command, "--pp=2") as job:
        assert job.process.wait(600) == 0
    assert len(saved()) == 2 and half.items() < saved().items(), "it started anew"

    kind = peft.AutoPeftModelForCausalLM if name == "peft" else transformers.AutoModelForCausalLM
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)("The statement is used for", return_tensors="pt")[
        "input_ids"
    ]
    with torch.no_grad():
        before, after = (model(ids, labels=ids).loss for model in (start, kind.from_pretrained(out)))
    assert 1e-4 < (after - before).abs() < 1
