"""Estimates beside real runs: the CPU allocator's peak, and the collectives of real ranks."""

import collections
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from shardmesh import collectives
from shardmesh.dtensor import Shard, init_device_mesh
from shardmesh.parallel import (
    ColwiseParallel,
    MixedPrecisionPolicy,
    RowwiseParallel,
    estimate,
    fully_shard,
    parallelize_module,
)
from tests.harness import on_ranks
from tests.parallel.estimation.jobs import measured_peak, mlps, trained


def setup(mesh, tokens=256, width=128, inner=512, reentrant=None, microbatches=1, tie=False, **sharding):
    model = mlps(3, width, inner)
    if tie:
        model[2][0].weight = model[0][0].weight
    if "tp" in mesh.mesh_dim_names:
        plan = {"*.0": ColwiseParallel(input_layouts=Shard(0)), "*.2": RowwiseParallel(output_layouts=Shard(0))}
        parallelize_module(model, mesh["tp"], plan)
    if axes := tuple(name for name in mesh.mesh_dim_names if name != "tp"):
        for module in (*model, model):
            fully_shard(module, mesh=mesh[axes], **sharding)
    if reentrant is not None:
        for block in model:
            block.forward = partial(checkpoint, block.forward, use_reentrant=reentrant)
    x = torch.ones(tokens, width, device=mesh.device, requires_grad=bool(reentrant))

    def loss():
        for _ in range(microbatches - 1):
            model.set_requires_gradient_sync(False)
            model(x).square().mean().backward()
            model.set_requires_gradient_sync(True)
        return model(x).square().mean()

    return trained(model, mesh, loss, foreach=True)


HALF = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
CASES = {
    "activations": ({"dp": 4}, {"tokens": 1024}),
    "optimizer": ({"dp": 1}, {"tokens": 8}),
    "unpacked": ({"dp": 8}, {"tokens": 8, "width": 512}),
    "uneven": ({"dp": 7}, {"tokens": 8, "width": 512, "inner": 520}),
    "mixed-precision": ({"dp": 8}, {"tokens": 8, "width": 512, "inner": 1024, "mp_policy": HALF}),
    "kept-gathered": ({"dp": 4}, {"reshard_after_forward": False}),
    "hybrid": ({"replicas": 2, "dp": 4}, {"reshard_after_forward": 2}),
    "accumulated": ({"dp": 4}, {"microbatches": 2}),
    "tied": ({"dp": 4}, {"tokens": 8, "tie": True}),
    "recomputed": ({"dp": 4}, {"tokens": 1024, "reentrant": False}),
    "recomputed-reentrant": ({"dp": 4}, {"tokens": 1024, "reentrant": True}),
    "sequence-parallel": ({"tp": 4}, {}),
    "both": ({"dp": 2, "tp": 4}, {"reentrant": False}),
}


@pytest.mark.parametrize(("mesh", "options"), CASES.values(), ids=CASES)
def test_peak_is_the_real_one(mesh, options):
    job = partial(setup, **options)
    (found,) = estimate(job, mesh)
    assert found.peak - found.at_peak["workspace"] == pytest.approx(measured_peak(job, mesh), rel=0.01)
    assert sum(found.at_peak.values()) == found.peak == max(found.peaks.values())


def small(mesh):
    return setup(mesh, tokens=6, width=8, inner=16)


@on_ranks(4, backends=("gloo",))
def test_collectives_are_those_of_real_ranks(group):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    _, step = small(mesh)
    step()
    records = []
    with collectives.observe(records.append):
        step()
    for axis, expected in EXPECTED.items():
        mine = [record for record in records if record.group.ranks == mesh.group(axis).ranks]
        # Between two ranks, each sends half of what is gathered or scattered.
        assert (collections.Counter(r.kind for r in mine), sum(r.nbytes for r in mine) // 2) == expected


# Each of 3 blocks has 8 x 16 float32 weights on a rank of "tp", and two flags in each row of its reduce-scatter.
# The first block's input needs no gradient. The whole sequence is 12 x 8.
EXPECTED = {
    "dp": ({"all_gather": 6, "reduce_scatter": 3}, (9 * 8 * 16 + 3 * 2 * 2) * 4 // 2),
    "tp": ({"all_gather": 6, "reduce_scatter": 5}, 11 * 12 * 8 * 4 // 2),
}


def test_collectives_are_estimated_as_real_ranks_make_them():
    (found,) = estimate(small, {"dp": 2, "tp": 2})
    assert {axis: (found.collectives[axis], found.sent[axis]) for axis in found.sent} == EXPECTED
