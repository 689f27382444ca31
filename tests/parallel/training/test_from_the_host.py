"""As in a user's script, the default device is the CPU: the model and its batches start there, whatever the mesh."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from shardmesh.parallel import CPUOffloadPolicy, DataLoader, forward_backward, gathered
from tests.harness import long, on_mesh
from tests.parallel.auto.families import FAMILIES, batch, build
from tests.parallel.tensor.support import CLOSE, whole
from tests.parallel.training.support import accumulate, pair

OPTIONS = {
    "recomputed": {"recompute": "auto", "offload_inputs": True, "memory_limit": 1},
    "offloaded": {"offload_policy": CPUOffloadPolicy()},
    "local": {"local_batches": True},
}


@pytest.mark.parametrize("options", [long("recomputed"), long("offloaded"), "local"])
@on_mesh(dp=2, tp=2)
def test_training_and_generating(mesh, options):
    torch.set_default_device(None)
    given = batch("CausalLM", 6)
    given["attention_mask"] = (torch.arange(8) < 8 - torch.arange(6)[:, None]).long()
    given["labels"] = given["labels"].masked_fill(given["attention_mask"] == 0, -100)
    model, reference = pair(mesh, build(*FAMILIES["llama-even"]), given, **OPTIONS[options])
    rows = [{name: x[at] for name, x in given.items()} for at in range(6)]
    (loaded,) = DataLoader(rows, mesh, 6, local_batches=options == "local")
    optimizers = [torch.optim.SGD(each.parameters(), 0.1, momentum=0.9) for each in (model, reference)]
    for ours in (loaded, loaded if options == "local" else given):
        want = accumulate(reference, [given], lambda each, part: each(**part).loss)
        assert_close(forward_backward(model, ours, microbatches=2).cpu(), want, **CLOSE)
        for each, optimizer in zip((model, reference), optimizers, strict=True):
            nn.utils.clip_grad_norm_(each.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
    weights = [whole(x.detach().to(mesh.device)).cpu() for x in model.parameters()]
    assert_close(weights, list(reference.parameters()), **CLOSE)
    model.eval(), reference.eval()
    with gathered(model):
        got, want = (each.generate(given["input_ids"][:2], max_new_tokens=3) for each in (model, reference))
    assert_close(got.cpu(), want)
