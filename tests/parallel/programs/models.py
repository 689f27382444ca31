"""A small model with random traits, and random ways to spread it over a mesh."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from shardmesh.dtensor import Replicate, Shard
from shardmesh.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, fully_shard, parallelize_module

WIDTH = 5


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 6), nn.Linear(6, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Model(nn.Module):
    hookable = ("", "first", "blocks.0", "blocks.1", "blocks.0.norm", "blocks.0.up", "blocks.1.up", "blocks.1.down")

    def __init__(self, rng):
        super().__init__()
        self.first, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.order, self.recomputes = rng.choice([(0, 1), (0, 1), (1, 0, 1)]), rng.random() < 0.2
        if rng.random() < 0.3:
            self.blocks[1].up.weight = self.blocks[0].up.weight
        self.to(torch.float64)

    def forward(self, x):
        x = self.first(x)
        for index in self.order:
            block = self.blocks[index]
            x = checkpoint(block, x, use_reentrant=False) if self.recomputes else block(x)
        return self.head(x)


def split_layers(model, mesh, rng):
    plan = {"blocks.*.up": ColwiseParallel(), "blocks.*.down": RowwiseParallel()}
    if rng.random() < 0.5:
        plan["head"] = ColwiseParallel(output_layouts=Replicate())
    if rng.random() < 0.3:
        whole = {"input_layouts": Replicate(), "output_layouts": Replicate()}
        plan["blocks.*.norm"] = SequenceParallel(**whole, use_local_output=True)
    parallelize_module(model, mesh, plan)


def shard_weights(model, mesh, rng):
    parts = [model.first, model.head, model.blocks[0].down, *model.blocks]
    for module in (*(part for part in parts if rng.random() < 0.6), model):
        placement = Shard(rng.choice([0, 0, -1]))
        fully_shard(
            module,
            mesh=mesh,
            reshard_after_forward=rng.choice([None, None, True, False]),
            shard_placement_fn=lambda _, placement=placement: placement,
        )
