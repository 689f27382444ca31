"""Routers' losses, the counts of tokens, and balancing biases."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch.testing import assert_close

from shardmesh.parallel import ExpertParallel, PlanError, balance_experts, expert_load, forward_backward, plan_of
from tests.harness import long, on_mesh
from tests.parallel.context.support import causal, tokens, trained
from tests.parallel.expert.support import Mixture, gpt, mixtral
from tests.parallel.training.support import (
    accumulate,
    assert_same_backward,
    assert_same_gradients,
    pair,
    regrouped,
    text,
)

MESHES = [
    {"dp": 4},
    {"pp": 2, "tp": 2},
    {"pp": 2, "dp": 2},
    {"dp": 2, "cp": 2},
    long({"dp_replicate": 2, "dp": 2}),
]


@pytest.mark.parametrize("axes", MESHES)
@on_mesh(dp=4)
def test_the_routers_loss_sees_the_whole_batch(mesh, axes):
    batches = tokens(4, 10, "padded"), tokens(3, 9, seed=1)
    model = trained(regrouped(mesh, **axes), mixtral(output_router_logits=True), *batches, ep=2)
    assert "tp" in axes or not plan_of(model).slow


@pytest.mark.parametrize(("recompute", "ep"), [(None, 2), long("selective", 2), long("own", 2), long("own", None)])
@on_mesh(dp=2)
def test_compiled_blocks_give_their_routers_logits(mesh, recompute, ep):
    """The first call compiles the blocks before transformers has added its hooks. All blocks share their code."""
    torch.compiler.reset(), counters.clear()
    reference, batch = mixtral(num_local_experts=4, num_hidden_layers=3), tokens(4, 12)
    if recompute == "own":
        reference.gradient_checkpointing_enable({"use_reentrant": False})
    model = trained(mesh, reference, batch, ep=ep, compile=True, recompute=None if recompute == "own" else recompute)
    graphs = counters["stats"]["unique_graphs"]
    for is_asked in (True, False, True):
        assert_same_backward(model, reference, lambda each, on=is_asked: each(**batch, output_router_logits=on).loss)
    assert not plan_of(model).slow
    assert recompute == "own" or graphs < counters["stats"]["unique_graphs"] < 3 * graphs


@on_mesh(dp=2)
def test_what_transformers_records_is_global_with_and_without_other_hooks(mesh):
    reference, batch = mixtral(attn_implementation="eager"), tokens(3, 6)
    model, _ = pair(mesh, reference, batch, ep=2)
    for is_hooked in (False, True):
        for each in (model, reference) if is_hooked else ():
            each.model.layers[0].mlp.gate.register_forward_hook(lambda _, __, out: (out[0] * 2, *out[1:]), prepend=True)
        asked = {f"output_{key}": True for key in ("router_logits", "attentions", "hidden_states")}
        got, want = model(**batch, **asked), reference(**batch, **asked)
        for key in ("router_logits", "attentions", "hidden_states"):
            assert_close([x.full_tensor() for x in got[key]], list(want[key]))
        assert ("model.layers.0" in plan_of(model).slow) == is_hooked


def counting(reference):
    """The loads as hooks see them on one device."""
    loads = {}
    for name, module in reference.named_modules():
        if name.endswith(".experts"):

            def count(module, args, name=name):
                choices = next(x for x in args if not x.is_floating_point())
                loads[name] = loads.get(name, 0) + choices.flatten().bincount(minlength=module.num_experts)

            module.register_forward_pre_hook(count)
    return loads


@pytest.mark.parametrize(("axes", "ep"), [({"dp": 4}, 1), ({"pp": 2, "tp": 2}, 2), long({"dp": 2, "cp": 2}, 4)])
@on_mesh(dp=4)
def test_the_bias_follows_the_whole_load_counted_once(mesh, axes, ep):
    sizes = {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
    reference, batch = causal("glm4_moe", moe_intermediate_size=16, num_hidden_layers=3, **sizes), tokens(3, 10)
    model, _ = pair(regrouped(mesh, **axes), reference, batch, ep=ep, experts=ExpertParallel(), recompute="full")
    wanted = counting(reference)
    for _ in range(2):
        wanted.clear()
        forward_backward(model, batch), reference(**batch).loss.backward()
        with torch.no_grad():
            model.eval()(**batch), model.train()
        assert_close(expert_load(model, reset=False), wanted)
        assert_close(balance_experts(model, 0.05), wanted)
        for name, load in wanted.items():
            bias = reference.get_buffer(name.replace("experts", "gate.e_score_correction_bias"))
            bias += 0.05 * (load.float().mean() - load).sign()
        assert_close(dict(model.named_buffers()), dict(reference.named_buffers()))
    assert_same_gradients(model, reference)


@on_mesh(dp=2)
def test_a_rank_with_fewer_batches_counts_only_its_own(mesh):
    batches = [text(seed=at) for at in range(3)]
    model, reference = pair(mesh, gpt("choices"), ep=2, local_batches=True)
    wanted = counting(reference)
    forward_backward(model, *batches[mesh.get_rank() :: 2]), accumulate(reference, batches)
    assert_close(expert_load(model), wanted)


class Balancing(Mixture):
    """It updates its own bias in each forward."""

    def route(self, x):
        weights, choices = super().route(x)
        with torch.no_grad():
            load = F.one_hot(choices, len(self.expert_bias)).sum((0, 1)).float()
            self.expert_bias += 0.02 * (load.mean() - load).sign()
        return weights, choices


@pytest.mark.parametrize("axes", [{"dp": 4}, long({"pp": 2, "dp": 2}), long({"dp": 2, "tp": 2})])
@on_mesh(dp=4)
def test_a_bias_that_the_forward_updates(mesh, axes):
    reference = gpt("choices", mixture=Balancing)
    model = trained(regrouped(mesh, **axes), reference, text(), text(3, seed=1), ep=2, recompute="full")
    assert_close(dict(model.named_buffers()), dict(reference.named_buffers()))


class Casting(Mixture):
    def route(self, x):
        self.router = self.router.to(torch.float32)
        return super().route(x)


@on_mesh(dp=2)
def test_a_router_that_casts_itself_on_a_rank_with_no_row(mesh):
    trained(mesh, gpt("choices", mixture=Casting, layers=1), text(), text(1), ep=2)


@on_mesh(dp=2)
def test_balancing_says_what_it_lacks(mesh):
    with pytest.raises(PlanError, match="experts=ExpertParallel"):
        expert_load(pair(mesh, mixtral(), tokens(2, 4))[0])
    model, name = pair(mesh, mixtral(), tokens(2, 4), ep=2)[0], "model.layers.0.mlp.experts"
    for biases, message in [
        (None, "no router of this"),
        ({name: torch.zeros(7)}, "an entry for each expert"),
        ({name: torch.zeros(8).bfloat16()}, "keep it in float32"),
    ]:
        with pytest.raises(PlanError, match=message):
            balance_experts(model, biases=biases)
