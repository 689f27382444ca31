"""Unmodified Hugging Face models under FSDP."""

import copy

import pytest
import torch
from torch.testing import assert_close

from shardmesh.parallel import fully_shard
from tests.harness import on_mesh
from tests.parallel.fsdp.oracle import assert_same_gradients, share

transformers = pytest.importorskip("transformers")


def llama():
    sizes = {"hidden_size": 12, "intermediate_size": 10, "num_hidden_layers": 2, "num_attention_heads": 3}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=13, tie_word_embeddings=True, **sizes))


def t5():
    sizes = {"d_model": 12, "d_kv": 4, "d_ff": 10, "num_layers": 2, "num_heads": 3}
    config = transformers.T5Config(vocab_size=13, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


def sharded_copy(reference, mesh):
    model = copy.deepcopy(reference)
    for module in model.modules():
        if isinstance(module, transformers.GradientCheckpointingLayer):
            fully_shard(module, mesh=mesh)
    return fully_shard(model, mesh=mesh)


@pytest.mark.parametrize("reentrant", [None, False, True], ids=["plain", "checkpointed", "reentrant"])
@pytest.mark.parametrize("build", [llama, t5])
@on_mesh(dp=2)
def test_gradients_and_hidden_states(mesh, build, reentrant):
    reference, tokens = build(), torch.randint(13, (4, 5))
    model = sharded_copy(reference, mesh)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for _ in range(2):
        got, want = (
            m(x, labels=x, output_hidden_states=True) for m, x in ((model, share(tokens, mesh)), (reference, tokens))
        )
        assert type(got) is type(want) and got["loss"] is got.loss
        states = "hidden_states" if build is llama else "decoder_hidden_states"
        assert_close(got[states], [share(state, mesh) for state in want[states]])
        got.loss.backward()
        want.loss.backward()
    assert_same_gradients(model, reference)


@on_mesh(dp=2)
def test_ranks_that_stop_generating_at_different_times(mesh):
    reference, prompt = llama().eval(), share(torch.randint(3, 13, (2, 4)), mesh)
    options = {"do_sample": False, "max_new_tokens": 2 + 3 * mesh.get_rank(), "eos_token_id": None}
    assert_close(sharded_copy(reference, mesh).generate(prompt, **options), reference.generate(prompt, **options))
