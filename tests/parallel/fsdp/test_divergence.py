"""Ranks that run different units end the job, even when those units have the same shapes."""

import pytest
import torch
from torch import nn

from shardmesh.dtensor import init_device_mesh
from shardmesh.parallel import fully_shard
from tests.harness.forked import run_forked

pytestmark = pytest.mark.forks


def each_rank_runs_its_own_expert(world):
    mesh = init_device_mesh("cpu", (world.size,))
    experts = [fully_shard(nn.Linear(4, 4), mesh=mesh) for _ in range(2)]
    experts[world.rank](torch.ones(4)).sum().backward()


def test_units_mixed_up_between_ranks(tmp_path):
    codes, output = run_forked(tmp_path, each_rank_runs_its_own_expert, 2)
    assert all(codes) and "must call the same fully sharded modules" in output
