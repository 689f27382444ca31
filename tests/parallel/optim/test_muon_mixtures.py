"""Muon on a mixture of experts from transformers."""

import copy

import pytest

from shardmesh.parallel import Muon, forward_backward, parallelize
from tests.dtensor.oracle import whole
from tests.harness import long, on_mesh
from tests.parallel.optim.support import OneDevice
from tests.parallel.training.support import WORDS, regrouped, text

transformers = pytest.importorskip("transformers")


def mixtral():
    sizes = {"hidden_size": 16, "intermediate_size": 12, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(
        vocab_size=WORDS, num_hidden_layers=2, num_local_experts=5, use_cache=False, **sizes
    )
    return transformers.MixtralForCausalLM(config)


@pytest.mark.parametrize(
    ("axes", "ep"),
    [
        ({"dp": 4}, 2),
        long({"dp": 4}, 1),
        long({"dp": 4}, 4),
        long({"dp": 2, "tp": 2}, 2),
        long({"pp": 2, "dp": 2}, 2),
        long({"dp_replicate": 2, "dp": 2}, 2),
    ],
    ids=str,
)
@on_mesh(dp=4)
def test_each_expert_takes_one_devices_steps(mesh, axes, ep):
    twin = mixtral()
    matrices = {name: x for name, x in twin.named_parameters() if x.ndim > 1}
    others = {name: x for name, x in twin.named_parameters() if x.ndim == 1}
    assert sum(x.ndim == 3 for x in matrices.values()) == 4
    reference = OneDevice(matrices, others, {"lr": 0.01, "weight_decay": 0.1}, lr=0.01)
    model = parallelize(copy.deepcopy(twin), regrouped(mesh, **axes), kwargs=text(), ep=ep)
    optimizer = Muon(model.named_parameters(), lr=0.01)
    for seed in range(2):
        forward_backward(model, text(seed=seed))
        reference.step({name: whole(x.grad) for name, x in model.named_parameters()})
        optimizer.step()
        optimizer.zero_grad()
    reference.assert_matches(dict(model.named_parameters()))
