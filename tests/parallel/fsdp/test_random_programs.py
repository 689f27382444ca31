"""Random trees of units, called in random orders with random settings, against one device."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from shardmesh.dtensor import Shard
from shardmesh.parallel import MixedPrecisionPolicy, fully_shard
from tests.harness import on_mesh, seeded
from tests.parallel.fsdp.oracle import assert_same_gradients, gathered_units, share

WAYS = {
    "chain": lambda part, x: part(x),
    "residual": lambda part, x: x + part(x),
    "branches": lambda part, x: part(x) * part(x.sin()),
    "detached-input": lambda part, x: x + part(x.detach()),
    "dropped-output": lambda part, x: [part(x), x][1],
    "no-grad": lambda part, x: x + torch.no_grad()(part)(x),
    "checkpoint": lambda part, x: checkpoint(part, x, use_reentrant=False),
    "reentrant": lambda part, x: checkpoint(part, x, use_reentrant=True) if x.requires_grad else part(x),
}


class Tree(nn.Module):
    def __init__(self, rng, depth):
        super().__init__()
        self.own = nn.Linear(3, 3, dtype=torch.float64).requires_grad_(rng.random() > 0.2)
        self.parts = nn.ModuleList(Tree(rng, depth - 1) for _ in range(rng.randint(1, 3) if depth else 0))
        self.program = []

    def rewrite(self, rng):
        for tree in self.modules():
            if isinstance(tree, Tree):
                names = ["own", *(f"parts.{index}" for index in range(len(tree.parts)))]
                tree.program = [(rng.choice(list(WAYS)), rng.choice(names)) for _ in range(rng.randint(1, len(names)))]

    def forward(self, x):
        for way, name in self.program:
            x = WAYS[way](self.get_submodule(name), x).tanh()
        return x


def shard_randomly(model, mesh, rng):
    for module in reversed(list(model.modules())):
        if module is model or (not isinstance(module, nn.ModuleList) and rng.random() < 0.6):
            placement = Shard(rng.choice([0, -1]))
            fully_shard(
                module,
                mesh=mesh,
                reshard_after_forward=rng.choice([None, True, False]),
                shard_placement_fn=lambda _, placement=placement: placement,
                mp_policy=MixedPrecisionPolicy(rng.choice([None, torch.float64])),
            )


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("first_seed", [0, 100, 200])
@on_mesh(dp=2)
def test_random_programs(mesh, first_seed):
    for seed in range(first_seed, first_seed + 10):
        rng = random.Random(seed)
        reference = Tree(rng, depth=2)
        layers = [module for module in reference.modules() if isinstance(module, nn.Linear)]
        rng.choice(layers).weight = rng.choice(layers).weight
        model = copy.deepcopy(reference)
        shard_randomly(model, mesh, rng)
        for step in range(6):
            x, syncs = seeded(4, 3, seed=step, dtype=torch.float64), step == 5 or rng.random() < 0.6
            model.set_requires_gradient_sync(syncs)
            for m, batch in ((model, share(x, mesh)), (reference, x)):
                m.rewrite(random.Random(seed * 10 + step // 2))
                m(batch.clone().requires_grad_()).square().mean().backward()
            if syncs:
                assert_same_gradients(model, reference, msg=lambda text, at=(seed, step): f"seed, step {at}: {text}")
            assert gathered_units(model) == [], seed
