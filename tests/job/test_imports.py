"""Dynamo takes a second to import, so only a program that uses it pays."""

import sys

from tests.harness.jobs import Job

SCRIPT = """
import sys, torch
import shardmesh.checkpoint, shardmesh.dtensor.debug
from shardmesh import collectives, dtensor, parallel

collectives.init(backend="dry", rank=0, world_size=2)
model = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Linear(6, 4))
plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
parallel.parallelize_module(model, dtensor.init_device_mesh("cpu", (2,)), plan)
x = torch.randn(3, 4)
model(x), parallel.fully_shard(torch.nn.Linear(4, 4))(x)
assert "torch._dynamo" not in sys.modules
torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="eager")(x), model(x))
"""


def test_dynamo_is_imported_only_when_it_is_used_and_then_knows_the_styles(tmp_path):
    with Job(tmp_path, sys.executable, "-c", SCRIPT) as job:
        assert job.wait() == 0
