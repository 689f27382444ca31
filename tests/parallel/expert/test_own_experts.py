"""Experts that users have written, in each form, and those that cannot be split."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from shardmesh.parallel import (
    ExpertParallel,
    PlanError,
    expert_load,
    forward_backward,
    fully_shard,
    gathered,
    parallelize,
    parallelize_module,
    plan_of,
)
from shardmesh.parallel.expert.holding import Holding
from shardmesh.parallel.expert.trial import tried_form
from tests.dtensor.oracle import assert_own_parts_close
from tests.harness import long, on_mesh, seeded
from tests.parallel.context.support import trained
from tests.parallel.expert.support import KINDS, ByChoices, Listed, Mixture, gpt, mlp
from tests.parallel.training.support import WIDTH, accumulate, assert_same_gradients, pair, regrouped, text

MESHES = [({"dp": 4}, 4), ({"dp": 2, "tp": 2}, 2), ({"pp": 2, "dp": 2}, 2), ({"dp": 2, "cp": 2}, 4), ({"dp": 4}, 2)]
QUICK = {("choices", 1), ("counts", 2), ("batches", 0), ("list", 0), ("list that skips", 2), ("bare list", 4)}


@pytest.mark.parametrize(
    ("kind", "axes", "ep"),
    [(kind, *each) if (kind, at) in QUICK else long(kind, *each) for kind in KINDS for at, each in enumerate(MESHES)],
)
@on_mesh(dp=4)
def test_each_form_trains_as_on_one_device(mesh, kind, axes, ep):
    """AdamW's decay shows whether the expert that nothing chooses has no gradient, or one of zeros."""
    model, reference = pair(regrouped(mesh, **axes), gpt(kind), ep=ep)
    optimizers = [
        torch.optim.AdamW(each.parameters(), lr=0.01, eps=1e-3, weight_decay=1) for each in (model, reference)
    ]
    for batches in ([text(4, 8), text(4, 6, seed=1)], [text(3, 5, seed=2)]):
        assert_close(forward_backward(model, *batches), accumulate(reference, batches))
        assert_same_gradients(model, reference)
        got, want = (nn.utils.clip_grad_norm_(each.parameters(), 0.1) for each in (model, reference))
        assert_close(got.full_tensor(), want)
        for optimizer in optimizers:
            optimizer.step(), optimizer.zero_grad()
    assert_own_parts_close(model.state_dict(), reference.state_dict(), rtol=1e-4, atol=1e-5)
    assert ("take turns" in str(plan_of(model))) == (kind == "bare list")


@pytest.mark.parametrize("recompute", [None, "full"])
@on_mesh(dp=4)
def test_ranks_may_skip_different_experts_of_a_list(mesh, recompute):
    reference, batches = gpt("bare list", 8), [text(1, 2 + at, seed=at) for at in range(4)]
    model, _ = pair(mesh, reference, ep=4, local_batches=True, recompute=recompute)
    assert_close(forward_backward(model, batches[mesh.get_rank()]), accumulate(reference, batches))
    assert_same_gradients(model, reference)
    with gathered(model.eval()), torch.no_grad():
        for batch in batches[: mesh.get_rank()]:
            assert_close(model(**batch), reference(**batch))


@on_mesh(dp=4)
def test_a_made_up_row_gives_no_expert_a_gradient(mesh):
    """AdamW would step such an expert."""
    trained(mesh, gpt("bare list", 32, layers=1), text(2, 2), ep=2)


@pytest.mark.parametrize("kind", ["choices", "bare list"])
@on_mesh(dp=4)
def test_the_style_under_fully_shard(mesh, kind):
    reference, is_list = gpt(kind).blocks[0].mlp[1], kind == "bare list"
    grid = regrouped(mesh, rest=1, ep=4) if is_list else regrouped(mesh, rest=2, ep=2)
    model = parallelize_module(copy.deepcopy(reference), grid["ep"], {"" if is_list else "experts": ExpertParallel()})
    if not is_list:
        fully_shard(model.experts, mesh=grid["rest"])
    fully_shard(model, mesh=mesh, ignored_params=set(model.experts.parameters()))
    inputs = [seeded(2, 3 + at, WIDTH, seed=at) for at in range(4)]
    model(inputs[mesh.get_rank()]).square().sum().backward()
    (sum(reference(x).square().sum() for x in inputs) / 4).backward()
    assert [load.sum() for load in expert_load(model).values()] == [2 * sum(x[..., 0].numel() for x in inputs)]
    assert_same_gradients(model, reference)


@on_mesh(dp=2, tp=2)
def test_dropout_in_experts_is_replayed_and_leaves_the_generators_alike(mesh):
    gradients = []
    for recompute in (None, "full"):
        model = gpt(lambda count: Listed(count, dropout=0.5))
        for block in model.blocks:
            block.dropout = 0.5
        model, _ = pair(mesh, model, ep=4, recompute=recompute)
        forward_backward(model, text())
        gradients.append([x.grad.to_local() for x in model.parameters()])
        assert len(set(mesh.group().exchange(torch.rand(()).item()))) == 1
    assert_close(*gradients)


class Renamed(nn.Module):
    def __init__(self, experts, count):
        super().__init__()
        self.router, self.ffns = nn.Linear(WIDTH, count), experts

    def forward(self, x):
        weights, choices = self.router(x).flatten(0, 1).topk(2)
        return self.ffns(x.flatten(0, 1), weights, choices).view_as(x)


class Normalizing(ByChoices):
    def forward(self, x, weights, choices):
        return super().forward(x, weights / weights.sum(1, keepdim=True), choices)


class Counting(ByChoices):
    def forward(self, x, weights, choices):
        return sum(self.one(at, x) * (weights * (choices == at)).sum(1, keepdim=True) for at in range(6))


class Capped(ByChoices):
    def forward(self, x, weights, choices):
        return super().forward(x, weights, with_capacity(choices, self.training))


def with_capacity(choices, is_training):
    """An expert takes its first 20 tokens."""
    place = (choices.flatten()[:, None] == choices.flatten()).tril().sum(1).view(choices.shape)
    return choices.masked_fill((place > 20) & is_training, -1)


class Tallying(ByChoices):
    calls = 0

    def forward(self, x, weights, choices):
        self.calls += 1
        return super().forward(x, weights, choices)


class Peeking(Mixture):
    def forward(self, x):
        return super().forward(x) + self.experts.bias.sum()


class Past(Mixture):
    is_broken = False

    def route(self, x):
        weights, choices = super().route(x)
        return weights, choices + 7 * self.is_broken


@on_mesh(dp=2)
def test_experts_by_name_and_a_list_that_does_more_than_sum(mesh):
    class Doubling(Listed):
        def forward(self, x, weights, choices):
            return super().forward(x, weights, choices).tanh()

    trained(mesh, gpt("choices", mixture=Renamed), text(), ep=2, experts="blocks.*.mlp.1.ffns")
    assert "take turns" in str(plan_of(trained(mesh, gpt(Doubling, layers=1), text(), ep=2)))


@pytest.mark.parametrize(
    "change",
    [
        lambda sum_of, x, weights, choices, on: sum_of(x, weights.detach(), choices) + 0 * weights.sum(1, True),
        lambda sum_of, x, weights, choices, on: sum_of(x, weights, with_capacity(choices, on)),
        lambda sum_of, x, weights, choices, on: nn.functional.dropout(sum_of(x, weights, choices), 0.5, on),
    ],
    ids=["gradient", "capacity in training", "dropout of the sum"],
)
def test_a_lists_own_forward_is_kept_if_it_does_anything_else(change):
    class Changed(Listed):
        def forward(self, x, weights, choices):
            return change(super().forward, x, weights, choices, self.training)

    given = {"x": torch.ones(3, WIDTH), "weights": torch.ones(3, 2), "choices": torch.zeros(3, 2, dtype=torch.long)}
    kinds = [
        tried_form(each, Holding.of(each, None), given, WIDTH).kind for each in (Listed(6, dropout=0.5), Changed(6))
    ]
    assert kinds == ["choices", "turns"]


class AlsoTheFirst(Mixture):
    def forward(self, x):
        return super().forward(x) + self.experts[0](x)


@pytest.mark.parametrize(("kind", "mixture"), [("list", Mixture), ("bare list", Mixture), ("list", AlsoTheFirst)])
@on_mesh(dp=2)
def test_a_hook_on_an_expert_runs_once(mesh, kind, mixture):
    reference = gpt(kind, mixture=mixture, layers=1)
    for expert in reference.blocks[0].mlp[1].experts:
        expert.register_forward_hook(lambda _, __, y: y * 2)
    trained(mesh, reference, text(), ep=2)


@on_mesh(dp=2)
def test_a_loss_on_what_a_hook_kept_from_an_expert_is_refused(mesh):
    (model, _), kept = pair(mesh, gpt("list", layers=1), ep=2), []
    for expert in model.blocks[0].mlp[1].experts:
        expert[1].register_forward_hook(lambda _, __, y: kept.append(y.sum()))
    model(**text())
    with pytest.raises(RuntimeError, match="a tensor from inside split experts"):
        sum(kept).backward()


@on_mesh(dp=2)
def test_only_one_ranks_experts_of_a_block_may_train(mesh):
    reference = gpt("list")
    for name, x in reference.named_parameters():
        x.requires_grad_(name.startswith(("blocks.0.mlp.1.experts.0", "blocks.1.mlp.1.experts.3")))
    trained(mesh, reference, text(), text(seed=1), ep=2)


@on_mesh(dp=4)
def test_what_cannot_be_split_is_refused_and_changes_nothing(mesh):
    tied = gpt("list")
    tied.blocks[0].mlp[1].experts[0][0].weight = tied.blocks[0].mlp[1].shared_expert[0].weight
    shared = gpt("choices")
    shared.blocks[1].mlp[1].experts = shared.blocks[0].mlp[1].experts
    normed = gpt(lambda count: nn.ModuleList(nn.Sequential(mlp(), nn.Softmax(0)) for _ in range(count)))
    for model, options, message in [
        (gpt("choices"), {"ep": 3}, r"use one of \[1, 2, 4\]"),
        (gpt("choices"), {"ep": 2 + 2 * (mesh.get_rank() == 1)}, "different values of ep"),
        (gpt("choices"), {"experts": 2}, "experts is a name"),
        (gpt("choices"), {"experts": "blocks.*.moe"}, "matches no submodule"),
        (gpt("choices"), {"experts": "blocks.*.qkv"}, "found no experts in this Linear"),
        (gpt("choices", mixture=Renamed), {}, "Name them"),
        (gpt(Normalizing), {}, "does not give, for each token, the sum"),
        (gpt(Capped), {}, "such as a capacity"),
        (gpt(Tallying), {}, "changes calls in each call"),
        (shared, {}, "several layers share"),
        (gpt(Counting), {}, "must take their number from its weights"),
        (gpt("choices", mixture=Peeking), {}, "reads blocks.0.mlp.1.experts.bias outside"),
        (tied, {}, "tied to one outside"),
        (normed, {}, "does not treat each token by itself"),
    ]:
        with pytest.raises(PlanError, match=message):
            parallelize(model, mesh, kwargs=text(), **{"ep": 2} | options)
        assert all(type(x) is nn.Parameter for x in model.parameters())


@on_mesh(dp=2)
def test_faults_of_a_call_raise_on_every_rank(mesh):
    model, reference = pair(mesh, gpt("list", mixture=Past), ep=2, local_batches=True)
    model.blocks[1].mlp[1].is_broken = mesh.get_rank() == 1
    with pytest.raises(PlanError, match="has 6 experts, and a token chose a number outside those"):
        forward_backward(model, text())
    model.blocks[1].mlp[1].is_broken = False
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(model(**text()), model.places, create_graph=True)
    forward_backward(model, text()), reference(**text()).backward()
    assert_same_gradients(model, reference)
    for expert in model.blocks[0].mlp[1].experts:
        expert.append(nn.LayerNorm(WIDTH))
    with pytest.raises(PlanError, match="was added after its experts were split"):
        model(**text())
