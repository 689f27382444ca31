"""Files that `torch.save` wrote under the first release, on two ranks. They name modules, classes and attributes."""

from pathlib import Path

import torch
from torch import nn
from torch.testing import assert_close

from shardmesh.dtensor import Shard
from shardmesh.parallel import MixedPrecisionPolicy, parallelize_module
from tests.harness import on_mesh, seeded


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8), nn.LayerNorm(8))


@on_mesh(tp=2, backends=("gloo",))
def test_tensors_plans_and_policies_load_and_work(mesh):
    saved = torch.load(Path(__file__).with_name("torch-save-v1") / f"{mesh.get_rank()}.pt", weights_only=False)
    assert (saved["tensor"].device_mesh, saved["tensor"].placements) == (mesh, (Shard(0),))
    assert_close(saved["tensor"].full_tensor(), torch.arange(15.0).view(5, 3))
    assert saved["policy"] == MixedPrecisionPolicy(torch.bfloat16)
    assert len({type(style) for style in saved["styles"]}) == 8
    x, want = seeded(2, 4, 8), make_model()
    for plan in saved["plans"]:
        assert len(plan) >= 2
        assert_close(parallelize_module(make_model(), mesh, plan)(x), want(x))
