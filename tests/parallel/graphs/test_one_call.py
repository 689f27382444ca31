"""`capture` around `forward_backward`."""

import functools
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from shardmesh.parallel import capture, forward_backward, torch_private
from tests.harness import on_mesh
from tests.parallel.auto.families import FAMILIES, batch, build
from tests.parallel.matmul.support import Decoder, as_if_large
from tests.parallel.tensor.support import assert_same_weights
from tests.parallel.training.support import Block, Gpt, pair, regrouped, text

GPU = {"backends": ("nccl",)}


def trainer(model, **options):
    optimizer = torch.optim.AdamW(model.parameters(), lr=torch.tensor(0.01), eps=1e-4, fused=True, capturable=True)

    def step(given):
        loss = forward_backward(model, given, **options)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def assert_captured_alike(mesh, reference, batches, options, **accumulation):
    model, eager = (pair(mesh, reference, batches[0], **options)[0] for _ in range(2))
    steps = capture(trainer(model, **accumulation)), trainer(eager, **accumulation)
    assert_close(*([step(given) for given in batches] for step in steps), rtol=1e-5, atol=0)
    assert_same_weights(model, eager, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("is_padded", [False, True], ids=["whole", "padded"])
@pytest.mark.parametrize("axes", [{"dp": 2}, {"tp": 2}], ids=["dp", "tp"])
@on_mesh(dp=2, **GPU)
@as_if_large()
def test_llama(mesh, axes, is_padded):
    batches = [batch("CausalLM", 4, 16, seed) for seed in range(8)]
    for at, given in enumerate(batches if is_padded else ()):
        given["attention_mask"] = (torch.arange(16) < 16 - (at % 3) * torch.arange(4)[:, None]).long()
    assert_captured_alike(regrouped(mesh, **axes), build(*FAMILIES["llama-even"]), batches, {})


@on_mesh(dp=2, **GPU)
def test_rows_that_are_packed_only_after_the_recording(mesh):
    batches = [batch("CausalLM", 4, 16, seed) | {"use_cache": False} for seed in range(8)]
    for at, given in enumerate(batches):
        given["position_ids"] = torch.arange(16).repeat(4, 1) % (16 if at < 5 else at)
    assert_captured_alike(mesh, build(*FAMILIES["llama-even"]), batches, {})


@on_mesh(dp=2, **GPU)
def test_a_replay_with_a_weight_of_zero_fails_its_assertion(mesh):
    """The real assertion would end the process's use of the GPU, so its condition is kept."""
    model, _ = pair(mesh)
    step = capture(trainer(model, loss_fn=lambda m, given: (m(**given), (given["labels"] != -100).sum())))
    with mock.patch.object(torch_private, "assert_on_device") as asserted:
        for _ in range(4):
            step(text())
    condition = asserted.call_args.args[0]
    assert condition.item()
    step(text() | {"labels": torch.full((4, 8), -100)})
    assert not condition.item()


@pytest.mark.parametrize("options", [{"fp8": True}, {"recompute": "selective"}, {"local_batches": True}], ids=str)
@on_mesh(dp=2, tp=2, **GPU)
@as_if_large()
def test_micro_batches_with_a_loss_of_ones_own(mesh, options):
    batches = [text(4, 16, seed) for seed in range(8)]
    assert_captured_alike(mesh, Decoder(), batches, options, microbatches=2, loss_fn=lambda m, given: 2 * m(**given))


@pytest.mark.parametrize("local_batches", [False, True])
@on_mesh(dp=2, **GPU)
def test_dropout_in_shares_of_the_batch_is_refused(mesh, local_batches):
    model, _ = pair(mesh, Gpt(functools.partial(Block, dropout=0.1)), local_batches=local_batches)
    step = capture(trainer(model), warmup=2)
    step(text()), step(text())
    with pytest.raises(RuntimeError, match="random numbers of its own"):
        step(text())
    assert forward_backward(model, text()).isfinite()
