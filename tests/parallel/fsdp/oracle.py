"""Comparing a sharded model with the same model on one device."""

import collections
import contextlib
import copy

import torch
from torch import nn

from shardmesh.collectives.observe import observe
from shardmesh.dtensor import DTensor
from shardmesh.parallel import fully_shard
from tests.dtensor.oracle import assert_own_parts_close
from tests.harness import seeded


def stack(blocks=3, width=6, hidden=7):
    """Blocks whose rows four ranks split unevenly, between two layers of the root's own."""
    body = [nn.Sequential(nn.Linear(width, hidden), nn.Tanh(), nn.Linear(hidden, width)) for _ in range(blocks)]
    return nn.Sequential(nn.Linear(width, width), *body, nn.Linear(width, 2))


def sharded_copy(reference, mesh, units=None, **options):
    """`units` names the inner units; by default they are the children that have children."""
    model = copy.deepcopy(reference)
    if units is None:
        units = [name for name, child in model.named_children() if list(child.children())]
    for name in units:
        fully_shard(model.get_submodule(name), mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def share(batch, mesh):
    return batch.chunk(mesh.size())[mesh.group().rank]


def whole(value):
    return value.full_tensor() if isinstance(value, DTensor) else value


def mean_square(model, x):
    return model(x).float().square().mean()


def assert_same_weights(model, reference, **tolerance):
    got, want = (module.named_parameters(remove_duplicate=False) for module in (model, reference))
    assert_own_parts_close(got, want, check_device=False, **tolerance)


def assert_same_gradients(model, reference, **tolerance):
    got, want = ({name: p.grad for name, p in module.named_parameters()} for module in (model, reference))
    assert_own_parts_close(got, want, check_device=False, **tolerance)


def assert_trains_alike(model, reference, mesh, loss=mean_square, steps=3, width=6):
    """Later steps prefetch by the order of the first, so it takes several to try everything."""
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.2, weight_decay=0.1) for m in (model, reference)]
    for step in range(steps):
        x = seeded(8, width, seed=step)
        loss(model, share(x, mesh)).backward()
        loss(reference, x).backward()
        assert_same_gradients(model, reference)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(model, reference)
    assert gathered_units(model) == []


def gathered_units(model):
    """The names of the sharded modules whose gathered parameters take up memory now."""
    units = {name: module._fsdp_unit for name, module in model.named_modules() if hasattr(module, "_fsdp_unit")}
    return [name for name, unit in units.items() if any(gatherer.storage.size() for gatherer in unit.gatherers)]


@contextlib.contextmanager
def counted():
    counts = collections.Counter()
    with observe(lambda record: counts.update([record.kind])):
        yield counts
