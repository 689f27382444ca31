"""Dynamo takes a second to import, and the integrations need extras. Only a program that uses them pays."""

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


WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["accelerate", "lightning", "peft", "transformers", "trl"]))
import shardmesh.integrations, shardmesh.launch.cli, torch
from shardmesh import checkpoint, parallel

model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
parallel.parallelize(model, args=(torch.ones(2, 4),))
parallel.forward_backward(model, torch.ones(2, 4), loss_fn=lambda model, x: model(x).sum())
checkpoint.export_pretrained(model, "exported")
"""


def test_the_rest_runs_without_the_integrations_libraries(tmp_path):
    with Job(tmp_path, sys.executable, "-c", WITHOUT_EXTRAS) as job:
        assert job.wait() == 0


def test_dynamo_is_imported_only_when_it_is_used_and_then_knows_the_styles(tmp_path):
    with Job(tmp_path, sys.executable, "-c", SCRIPT) as job:
        assert job.wait() == 0
