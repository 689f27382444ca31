"""The example job as a program for one device, with no shardmesh in it."""

import importlib
import json
import sys
from pathlib import Path

import torch
import torch.nn.functional as F

ROOT = Path(__file__).parents[2]
SMALL = ["--width=32", "--length=16", "--save-every=5"]


def example(name):
    """Import a file of examples/, as running one of them would."""
    sys.path.insert(0, str(ROOT / "examples"))
    try:
        return importlib.import_module(name)
    finally:
        sys.path.pop(0)


def expected_losses(steps, device):
    corpus = example("corpus")
    tokens = corpus.byte_tokens(corpus.read_text(None))
    torch.manual_seed(0)
    with torch.device(device):
        model = example("llama").Llama(256, width=32, layers=2, heads=4)
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=3e-3), []
    for step in range(1, steps + 1):
        inputs, targets = (part.to(device) for part in corpus.batch_at(tokens, step, rows=8, length=16))
        loss = F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def assert_losses_of_one_device(log, steps, device):
    records, want = [json.loads(line) for line in log.read_text().splitlines()], expected_losses(steps, device)
    assert [record["step"] for record in records] == list(range(1, steps + 1))
    torch.testing.assert_close([record["loss"] for record in records], want, rtol=2e-6, atol=0)
    assert want[-1] < want[0] - 1
