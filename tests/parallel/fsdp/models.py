"""A small transformer with a tensor- and sequence-parallel plan."""

import copy

import torch.nn.functional as F
from torch import nn

from shardmesh.dtensor import Replicate, Shard
from shardmesh.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    fully_shard,
    parallelize_module,
)
from tests.harness import seeded
from tests.parallel.fsdp.oracle import share

VOCABULARY = 10


class Mixer(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x):
        return self.down(self.up(x).tanh().cumsum(1) / 4)


class Block(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.norm, self.mixer = nn.LayerNorm(width), Mixer(width, hidden)

    def forward(self, x):
        return x + self.mixer(self.norm(x))


class Model(nn.Module):
    def __init__(self, width=7, hidden=6):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.Sequential(Block(width, hidden), Block(width, hidden))
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, tokens):
        return self.head(self.blocks(self.embedding(tokens)))


def split(model, mesh, **options):
    """Apply TP and FSDP in place, each if the mesh has axes for it."""
    if "tp" in mesh.mesh_dim_names:
        plan = {
            "embedding": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
            "blocks.*.norm": SequenceParallel(use_local_output=True),
            "blocks.*.mixer": PrepareModuleInput(
                input_layouts=Shard(1), desired_input_layouts=Replicate(), use_local_output=True
            ),
            "blocks.*.mixer.up": ColwiseParallel(),
            "blocks.*.mixer.down": RowwiseParallel(output_layouts=Shard(1)),
            "head": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
        }
        parallelize_module(model, mesh["tp"], plan)
    if data_axes(mesh):
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh[data_axes(mesh)], **options)
    return model


def split_copy(reference, mesh, **options):
    return split(copy.deepcopy(reference), mesh, **options)


def data_axes(mesh):
    return tuple(name for name in mesh.mesh_dim_names if name != "tp")


def tokens_at(step, mesh=None):
    """A step's batch, or with a mesh this rank's share of it."""
    tokens = (seeded(4, 5, seed=step) * 100).long() % VOCABULARY
    return share(tokens, mesh[data_axes(mesh)]) if mesh and data_axes(mesh) else tokens


def next_token_loss(model, tokens):
    return F.cross_entropy(model(tokens[:, :-1]).float().flatten(0, 1), tokens[:, 1:].flatten())
