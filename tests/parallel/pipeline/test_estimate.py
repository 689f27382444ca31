"""`estimate` describes each stage."""

import pytest
import torch

from shardmesh.parallel import estimate, forward_backward, parallelize
from tests.harness import long
from tests.parallel.pipeline.support import SCHEDULES, Stack
from tests.parallel.training.support import WIDTH

LENGTH = 64


def stages(schedule, microbatches):
    def setup(mesh):
        with torch.device("meta"):
            model = Stack(layers=8)
        batch = dict.fromkeys(["input_ids", "labels"], torch.zeros(microbatches, LENGTH, dtype=torch.long))
        parallelize(model, mesh, kwargs=batch, schedule=schedule, stages=[1] * 8 if schedule == "interleaved" else None)
        model.to_empty(device=mesh.device)
        return model, lambda: forward_backward(model, batch, microbatches=microbatches)

    return estimate(setup, {"pp": 4}, ranks=[1, 2], steps=1)


@pytest.mark.parametrize("schedule", [SCHEDULES[0], *map(long, SCHEDULES[1:])])
def test_traffic_follows_the_microbatches_and_activations_do_not(schedule):
    few, many = stages(schedule, 8), stages(schedule, 16)
    crossings = 4 if schedule == "interleaved" else 2
    more = [second.sent["pp"] - first.sent["pp"] for first, second in zip(few, many, strict=True)]
    assert more == [8 * crossings * LENGTH * WIDTH * 4] * 2
    assert [row.activations for row in many] == pytest.approx([row.activations for row in few], rel=0.05)
    assert many[0].activations > 0
