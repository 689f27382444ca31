"""What goes wrong on one stage ends the step on all, and is named."""

import re
import sys
import time

import pytest
import torch
from torch.testing import assert_close

from shardmesh.collectives import CommunicationError, startup
from shardmesh.dtensor import init_device_mesh
from shardmesh.parallel import PlanError, forward_backward, parallelize, verify
from tests.harness import on_mesh
from tests.harness.forked import run_forked
from tests.parallel.pipeline.support import SCHEDULES, Layer, Stack, assert_same_step, batches, pipelined
from tests.parallel.tensor.support import whole
from tests.parallel.training.support import Work, text


class Failing(Work):
    """At the third real call of an op, on the ranks where it is entered."""

    def __init__(self, name, fail):
        super().__init__()
        self.name, self.fail, self.calls = name, fail, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls += (is_it := op.overloadpacket.__name__ == self.name)
        return self.fail() if is_it and self.calls == 3 else super().__torch_dispatch__(op, types, args, kwargs)


def overflow():
    raise OverflowError("too large")


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("name", ["tanh", "tanh_backward"])
@on_mesh(pp=4)
def test_an_error_on_one_stage_is_raised_on_all_and_loses_nothing(mesh, schedule, name):
    model, reference = pipelined(mesh, {"pp": 4}, Stack(8), schedule=schedule)
    assert_same_step(model, reference, batches(5))
    before, is_guilty = whole([x.grad.clone() for x in model.parameters()]), mesh.get_local_rank() == 2
    kind, text = (
        (OverflowError, "In stage [26]")
        if is_guilty
        else (CommunicationError, "In stage [26].*rank 2 raised OverflowError")
    )
    with pytest.raises(kind, match=text), Failing(name if is_guilty else "", overflow):
        forward_backward(model, *batches(5))
    assert_close(whole([x.grad for x in model.parameters()]), before)
    assert_same_step(model, reference, batches(5))


LOSSES = []


class SharesAList(Stack):
    class layer(Layer):
        def forward(self, x):
            LOSSES.append(x.square().mean())
            return super().forward(x)

    def through(self, x):
        LOSSES.clear()
        return super().through(x)[0], sum(LOSSES)


@on_mesh(pp=2, dp=2)
def test_a_global_list_works_unless_forwards_take_turns(mesh, monkeypatch):
    monkeypatch.setitem(globals(), "LOSSES", [])  # The ranks have frozen older objects, which hides them from `gc`.
    assert_same_step(*pipelined(mesh, {"pp": 2, "dp": 2}, SharesAList()), batches())
    model, _ = pipelined(mesh, {"pp": 2, "dp": 2}, SharesAList(), schedule="interleaved")
    with pytest.raises(PlanError, match="used a tensor of another"):
        forward_backward(model, *batches())


@on_mesh(pp=2, dp=2)
def test_programs_that_cannot_be_pipelined_are_refused(mesh):
    model, reference = pipelined(mesh, {"pp": 2, "dp": 2}, Stack())
    other, _ = pipelined(mesh, {"pp": 2, "dp": 2}, Stack())
    stage = mesh.get_local_rank("pp")
    with pytest.raises(PlanError, match="local_batches"):
        forward_backward(model, text(seed=stage))
    with pytest.raises(PlanError, match="second pipelined model"):
        forward_backward(model, text(), loss_fn=lambda model, batch: model(**batch) + other(**batch))
    with pytest.raises((PlanError, CommunicationError), match="must run the same code"):
        forward_backward(model, text(), loss_fn=lambda model, batch: (x := model(**batch)) * (x.item() if stage else 1))
    with pytest.raises(PlanError, match="backward hook"), model.blocks[1].register_full_backward_hook(print):
        forward_backward(model, text())
    assert_same_step(model, reference, batches())
    with pytest.raises(PlanError, match="example call to plan the axis pp"):
        parallelize(Stack(), mesh)


@on_mesh(pp=2, dp=2)
def test_verify_finds_the_module_that_differs(mesh):
    model, reference = pipelined(mesh, {"pp": 2, "dp": 2}, Stack())
    reference.blocks[2].up.register_forward_hook(lambda _, __, y: 2 * y)
    assert verify(reference, model, kwargs=text()).differences[0].name == "blocks.2.up"


def _trains(world, fail):
    torch.manual_seed(0)
    model = parallelize(Stack(8), init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp")), kwargs=text())
    forward_backward(model, *batches())
    with Failing("tanh" if world.rank == 3 else "", fail):
        forward_backward(model, *batches())
    print("survived")


def one_rank_raises(world):
    _trains(world, overflow)


def one_rank_is_slow_to_show_its_error(world):
    if world.rank == 3:
        startup._watchdog.previous_hook = lambda *_: (time.sleep(3), sys.exit(1))
    one_rank_raises(world)


def one_rank_sleeps(world):
    _trains(world, lambda: time.sleep(100))


@pytest.mark.parametrize(
    ("program", "timeout", "pattern"),
    [
        (one_rank_raises, 600, "raised OverflowError: too large.*In stage 1 of the pipeline"),
        (one_rank_is_slow_to_show_its_error, 600, "raised OverflowError: too large"),
        (
            one_rank_sleeps,
            8,
            r"[^\n]*stage 1 of the pipeline, in the forward of micro-batch 0.*"
            "stage 0 of the pipeline, in the backward of micro-batch 0, waiting for a gradient of stage 1 from rank 3",
        ),
    ],
    ids=["raises", "slow-hook", "sleeps"],
)
def test_the_jobs_report_names_the_stage(tmp_path, program, timeout, pattern):
    codes, output = run_forked(tmp_path, program, 4, SHARDMESH_TIMEOUT=str(timeout))
    assert "hung" not in codes
    assert "survived\n" not in output
    assert re.search(f"^shardmesh: rank 3 {pattern}", output, re.MULTILINE | re.DOTALL), output
