"""A transformer block under tensor and sequence parallelism: its numbers and its collectives."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from shardmesh.collectives import observe
from shardmesh.dtensor import DTensor, Replicate, Shard, distribute_tensor
from shardmesh.dtensor.debug import CommDebugMode
from shardmesh.parallel import ColwiseParallel, PrepareModuleInput, RowwiseParallel, SequenceParallel
from tests.harness import on_mesh, seeded
from tests.parallel.tensor.support import (
    CLOSE,
    Attention,
    Block,
    assert_matches,
    assert_matches_on_shards,
    assert_same_gradients,
    block_plan,
    parallel_copy,
    whole,
)


@pytest.mark.parametrize("plain", [True, False], ids=["fastest", "default"])
@on_mesh(tp=4, backends=("gloo", "mpi", "nccl"))
def test_blocks_issue_the_collectives_of_hand_written_code(mesh, plain):
    reference = nn.Sequential(Block(), Block())
    model = parallel_copy(reference, mesh, block_plan(plain, "*."))
    for _ in range(2):  # The second pass adds to the first's gradients.
        forward, backward = assert_matches_on_shards(model, reference, seeded(2, 8, 16), mesh)
        assert forward == {"all_gather": 4, "reduce_scatter": 4}
        assert backward == {"all_gather": 4, "reduce_scatter": 4, "all_reduce": 1}
    assert model[0].n1.weight.grad.placements == (Replicate(),)


@on_mesh(tp=4)
def test_q_k_and_v_share_one_all_reduce(mesh):
    reference = Attention(16, 4)
    model = parallel_copy(reference, mesh, {"[qkv]": ColwiseParallel(), "o": RowwiseParallel()})
    assert_matches(model, reference, seeded(2, 5, 16))
    x = seeded(2, 5, 16).requires_grad_()
    for _ in range(2):
        with CommDebugMode() as sent:
            model(x).sum().backward()
        assert dict(sent.get_comm_counts()) == {"all_reduce": 2}


@on_mesh(tp=4)
def test_q_k_and_v_share_one_gather_and_see_a_refilled_buffer(mesh):
    reference = Attention(16, 4)
    plan = {"[qkv]": ColwiseParallel(input_layouts=Shard(1)), "o": RowwiseParallel(output_layouts=Shard(1))}
    model = parallel_copy(reference, mesh, plan)
    sent = assert_matches_on_shards(model, reference, seeded(2, 8, 16), mesh)
    assert sent == ({"all_gather": 1, "reduce_scatter": 1},) * 2
    buffer = torch.empty(2, 2, 16)
    for seed in range(2):
        x = seeded(2, 8, 16, seed=seed)
        buffer.data.copy_(x.chunk(4, 1)[mesh.get_local_rank()])
        assert_close(model(buffer), reference(x).chunk(4, 1)[mesh.get_local_rank()], **CLOSE)


class Meddling(nn.Module):
    """Uses its input beside the split layers in ways that a shared reduction must survive."""

    def __init__(self, how):
        super().__init__()
        self.how, self.seen = how, []
        self.a, self.b, self.out, self.side = nn.Linear(6, 8), nn.Linear(6, 8), nn.Linear(8, 6), nn.Linear(6, 6)

    def forward(self, x):
        if self.how == "hook":
            x.register_hook(self.seen.append)
        if self.how == "in-place":
            x = x * 1
            with torch.no_grad():
                self.a(x)
            x.mul_(2)
        a, b = self.a(x), self.b(x * 2 if self.how == "copy" else x)
        return self.out(a if self.how == "unused" else a * b.relu_()) + self.side(x)


@pytest.mark.parametrize("how", ["whole-layer", "copy", "unused", "in-place", "hook"])
@on_mesh(tp=2)
def test_other_uses_of_a_gathered_input_get_their_gradient(mesh, how):
    reference, x = Meddling(how), seeded(2, 4, 6)
    gather = PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate(), use_local_output=True)
    model = parallel_copy(reference, mesh, {"": gather, "[ab]": ColwiseParallel(), "out": RowwiseParallel()})
    split = distribute_tensor(x, mesh, [Shard(1)]).requires_grad_()
    x.requires_grad_()
    for module, given in ((reference, x), (model, split)):
        module(given).square().sum().backward()
    assert_close(whole(split.grad), x.grad, **CLOSE)
    assert_close(model.seen, reference.seen, **CLOSE)
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("length", [7, 2], ids=["uneven", "empty-shard"])
@pytest.mark.parametrize("plain", [True, False], ids=["fastest", "default"])
@on_mesh(tp=4)
def test_uneven_sequences_heads_and_widths(mesh, length, plain):
    reference = nn.Sequential(nn.Embedding(11, 12), Block(12, 2, 10), nn.RMSNorm(12), nn.Linear(12, 11))
    plan = block_plan(plain, "1.", head=2) | {
        "0": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "2": SequenceParallel(use_local_output=plain),
        "3": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
    }
    model = parallel_copy(reference, mesh, plan)
    tokens = torch.randint(11, (2, length))
    assert_matches(model, reference, tokens)
    with CommDebugMode() as sent:
        assert not isinstance(model(tokens), DTensor)
    assert dict(sent.get_comm_counts()) == {"all_gather": 4, "reduce_scatter": 3}


@pytest.mark.parametrize("reentrant", [False, True])
@on_mesh(tp=2)
def test_activation_checkpointing(mesh, reentrant):
    reference = Block()
    model = parallel_copy(reference, mesh, block_plan(True))
    _, backward = assert_matches_on_shards(
        model, reference, seeded(2, 8, 16), mesh, lambda module, x: checkpoint(module, x, use_reentrant=reentrant)
    )
    assert backward["all_reduce"] == 1


@pytest.mark.parametrize("plain", [True, False], ids=["fastest", "default"])
@on_mesh(tp=2)
def test_second_order_gradients(mesh, plain):
    reference, x = Block().double(), seeded(2, 4, 16, dtype=torch.float64)
    model = parallel_copy(reference, mesh, block_plan(plain))
    shard = x.chunk(2, 1)[mesh.get_local_rank()].clone()
    for module, given in ((reference, x), (model, shard)):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            y = module(given.requires_grad_())
        of_input, *of_weights = torch.autograd.grad(y.pow(3).sum(), [given, *module.parameters()], create_graph=True)
        (of_input.square().sum() + sum(whole(g).square().sum() for g in of_weights)).backward()
    assert_same_gradients(model, reference, rtol=1e-7, atol=1e-6)


@on_mesh(tp=2)
def test_a_partial_backward_pass_leaves_nothing_behind(mesh):
    reference, x = Attention(16, 4), seeded(2, 5, 16)
    model = parallel_copy(reference, mesh, {"[qkv]": ColwiseParallel(), "o": RowwiseParallel()})
    results = []
    for module in (model, reference):
        given = x.clone().requires_grad_()
        loss = module(given).square().sum()
        (first,) = torch.autograd.grad(loss, module.v.weight, retain_graph=True)
        results.append((whole(first), torch.autograd.grad(loss, given)))
    assert_close(*results, **CLOSE)


@on_mesh(tp=2)
def test_autocast(mesh):
    reference, x = Block(), seeded(2, 8, 16)
    model = parallel_copy(reference, mesh, block_plan(True))
    for module, given in ((reference, x), (model, x.chunk(2, 1)[mesh.get_local_rank()])):
        with torch.autocast(mesh.device_type, torch.bfloat16):
            y = module(given)
        y.square().sum().backward()
    for got, want in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(whole(got.grad), want.grad, rtol=0, atol=0.05 * max(want.grad.abs().max().item(), 1))


@on_mesh(tp=2)
def test_the_input_gradient_is_sent_before_the_last_weight_gradient_is_computed(mesh):
    model = parallel_copy(Attention(16, 4), mesh, {"[qkv]": ColwiseParallel(), "o": RowwiseParallel()})
    events = []
    model.q.weight.register_hook(lambda _: events.append("weight gradient"))
    loss = model(seeded(2, 5, 16).requires_grad_()).sum()
    with observe(lambda record: events.append(record.kind)):
        loss.backward()
    assert events == ["all_reduce", "weight gradient"]


@on_mesh(tp=2)
def test_a_deep_copy_has_its_own_weights(mesh):
    reference = Block()
    model = parallel_copy(reference, mesh, block_plan(True))
    twin = copy.deepcopy(model)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
    assert_matches_on_shards(twin, reference, seeded(2, 8, 16), mesh)


@on_mesh(tp=2)
def test_weight_gradients_go_where_autograd_would_send_them(mesh):
    reference, x = Attention(16, 4), seeded(2, 5, 16)
    model = parallel_copy(reference, mesh, {"[qkv]": ColwiseParallel(), "o": RowwiseParallel()})
    stored = []
    for module in (model, reference):
        module.q.weight.register_hook(lambda grad: grad * 2)
        module.k.weight.register_post_accumulate_grad_hook(lambda p: stored.append(whole(p.grad)))
        module(x).square().sum().backward(inputs=[module.v.weight])
        assert [name for name, p in module.named_parameters() if p.grad is not None] == ["v.weight"]
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
            module(x).square().sum().backward()
    assert_close(*stored, **CLOSE)
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("reentrant", [False, True])
@on_mesh(tp=2)
def test_one_of_the_layers_that_share_an_input_is_recomputed(mesh, reentrant):
    reference, results = Meddling(None), []
    model = parallel_copy(reference, mesh, {"[ab]": ColwiseParallel(), "out": RowwiseParallel()})
    for module in (model, reference):
        x, scale = seeded(3, 6).requires_grad_(), torch.ones((), requires_grad=True)
        a = checkpoint(lambda s, module=module, x=x: module.a(x) * s, scale, use_reentrant=reentrant)
        module.out(a * module.b(x)).square().sum().backward()
        results.append(x.grad)
    assert_close(*results, **CLOSE)
    assert_same_gradients(model, reference)
