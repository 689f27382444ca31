"""A model from `from_pretrained` trains although transformers has given it kernels that work on raw memory."""

import ctypes

import kernels
import pytest
import torch
import transformers
from transformers.integrations import hub_kernels

from shardmesh.checkpoint import export_pretrained
from shardmesh.parallel import forward_backward, parallelize, plan_of
from tests.harness import on_mesh
from tests.harness.decorators import DEFAULT_BACKENDS
from tests.parallel.context.support import causal, tokens
from tests.parallel.training.support import assert_same_gradients


class RawNorm(torch.nn.Module):
    can_torch_compile = True

    def forward(self, hidden_states):
        assert type(hidden_states) is torch.Tensor and ctypes.string_at(hidden_states.data_ptr(), 1)
        return torch.nn.functional.rms_norm(hidden_states, self.weight.shape, self.weight, self.variance_epsilon)


class Repository:
    def load(self):
        return RawNorm


@on_mesh(dp=2, backends=DEFAULT_BACKENDS[:1])
def test_they_are_switched_off_for_good(mesh, tmp_path, monkeypatch):
    monkeypatch.setenv("USE_HUB_KERNELS", "YES")
    monkeypatch.setattr(hub_kernels, "get_kernel_mapping_transformers", lambda: {"RMSNorm": {"cpu": Repository()}})
    export_pretrained(causal("llama"), tmp_path)
    with kernels.use_kernel_mapping({}):
        model, reference = (transformers.AutoModelForCausalLM.from_pretrained(tmp_path).train() for _ in range(2))
        with pytest.raises(RuntimeError, match="example"):
            parallelize(model, mesh, args=("no tokens",))
        assert model.model.norm.forward.__func__ is RawNorm.forward
        parallelize(model, mesh, kwargs=(batch := tokens(4, 8))).eval().train()
    forward_backward(model, batch), reference(**batch).loss.backward()
    assert_same_gradients(model, reference)
    assert not plan_of(model).slow
