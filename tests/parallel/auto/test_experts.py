"""`auto_plan` on mixtures of experts. The plans are made on meta, where no check can make up for the analysis."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from shardmesh.dtensor import DTensor, Replicate, Shard
from shardmesh.dtensor.debug import CommDebugMode
from shardmesh.parallel import ParameterParallel, PlanError, auto_plan, parallelize_module, verify
from tests.harness import on_mesh, seeded
from tests.parallel.tensor.support import assert_matches, mlp, parallel_copy


class Stacked(nn.Module):
    """Three experts, for rows that come sorted by expert."""

    def __init__(self, product, gate, hidden):
        super().__init__()
        self.product, self.gate = product, gate
        self.up, self.down = nn.Parameter(torch.randn(3, 2 * hidden, 8) / 3), nn.Parameter(torch.randn(3, hidden, 8))

    def forward(self, x):
        return self.product(self.gate(self.product(x, self.up.transpose(1, 2))), self.down)


def grouped(x, matrices):
    return F.grouped_mm(x, matrices, offs=torch.tensor([4, 4, len(x)], dtype=torch.int32, device=x.device))


def looped(x, matrices):
    return torch.cat([rows @ matrices[expert] for expert, rows in enumerate(x.chunk(3))])


def picked(x, matrices):
    return torch.bmm(matrices[torch.arange(len(x), device=x.device) % 3].mT, x.unsqueeze(-1)).squeeze(-1)


def halves(x):
    return torch.mul(*x.chunk(2, -1))


def interleaved(x):
    return x[:, ::2] * x[:, 1::2]


def planned_on_meta(reference, mesh, x):
    return auto_plan(copy.deepcopy(reference).to("meta"), mesh, args=(x,))


@pytest.mark.parametrize(
    ("product", "gate", "hidden", "cut"),
    [
        (grouped, halves, 12, Shard(1, groups=2)),  # The shards' rows are not aligned as the kernel needs.
        (grouped, interleaved, 4, Shard(1, block=2)),
        (looped, halves, 3, Shard(1, groups=2)),  # One rank holds nothing.
        (picked, interleaved, 7, Shard(1, block=2)),
    ],
)
@on_mesh(tp=4)
def test_stacked_experts_are_split_by_their_hidden_features(mesh, product, gate, hidden, cut):
    reference = Stacked(product, gate, hidden)
    plan = planned_on_meta(reference, mesh, seeded(6, 8))
    assert repr(plan[""]) == f"ParameterParallel(placements={ {'down': Shard(1), 'up': cut} })"
    model = parallel_copy(reference, mesh, plan)
    assert_matches(model, reference, seeded(9, 8))
    with CommDebugMode() as sent:
        model(seeded(9, 8).requires_grad_()).sum().backward()
    assert dict(sent.get_comm_counts()) == {"all_reduce": 2}


@pytest.mark.parametrize("hidden", [32, 24], ids=["aligned", "unaligned"])
@on_mesh(tp=4)
def test_grouped_kernels_in_bfloat16(mesh, hidden):
    reference, x = Stacked(grouped, halves, hidden).bfloat16(), seeded(16, 8, dtype=torch.bfloat16)
    style = ParameterParallel(placements={"up": Shard(1, groups=2), "down": Shard(1)})
    report = verify(reference, parallel_copy(reference, mesh, style), args=(x,))
    assert report.ok, report


@pytest.mark.parametrize("placements", [{"up": Shard(0), "down": Shard(-1)}, {"up": Shard(2)}, {"down": Shard(0)}])
@on_mesh(tp=4)
def test_any_split_of_the_parameters_is_right(mesh, placements):
    reference = Stacked(looped, halves, 5)
    assert_matches(parallel_copy(reference, mesh, ParameterParallel(placements=placements)), reference, seeded(9, 8))


@pytest.mark.parametrize(
    ("placements", "error", "message"),
    [
        ({"gate": Shard(0)}, PlanError, r"no parameter 'gate' of its own, only \['up', 'down'\]"),
        ({"down": Shard(3)}, PlanError, r"does not fit Stacked.down, of shape \(3, 5, 8\)"),
        ({"down": Shard(1, groups=2)}, PlanError, "does not fit Stacked.down"),
        ({"down": Replicate()}, TypeError, "names to Shards"),
    ],
)
@on_mesh(tp=4)
def test_placements_that_do_not_fit_change_nothing(mesh, placements, error, message):
    model = Stacked(looped, halves, 5)
    with pytest.raises(error, match=message):
        parallelize_module(model, mesh, ParameterParallel(placements={"up": Shard(1), **placements}))
    assert not isinstance(model.up, DTensor)


@on_mesh(tp=4)
def test_experts_whose_hidden_features_mix_stay_whole(mesh):
    plan = planned_on_meta(Stacked(looped, lambda x: halves(x).softmax(-1), 4), mesh, seeded(6, 8))
    assert not plan
    assert list(plan.whole) == [""]


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(6, 3), nn.ModuleList(mlp() for _ in range(3))

    def forward(self, x):
        weights, choices = self.router(x).softmax(-1).max(-1)
        y = torch.zeros_like(x)
        for (expert,) in F.one_hot(choices, 3).sum(0).nonzero():
            (rows,) = torch.where(choices == expert)
            y.index_add_(0, rows, self.experts[expert](x[rows]) * weights[rows, None])
        return y


@on_mesh(tp=4)
def test_a_router_on_meta_reaches_all_its_experts(mesh):
    reference = Routed()
    plan = planned_on_meta(reference, mesh, seeded(4, 6))
    assert list(plan) == [f"experts.{expert}.{layer}" for expert in range(3) for layer in (0, 2)]
    assert_matches(parallel_copy(reference, mesh, plan), reference, seeded(9, 6))
