"""`parallelize` with no mesh, on real ranks."""

import contextlib
import copy
import dataclasses
import io
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from shardmesh.collectives import Network
from shardmesh.dtensor import DTensor
from shardmesh.parallel import PlanError, device_profile, forward_backward, parallelize, plan_of
from tests.harness import long, on_ranks, seeded
from tests.parallel.expert.support import mixtral
from tests.parallel.training.support import Gpt, assert_same_gradients, text

# Even a tiny model then waits for its kernels, and not for the host.
SLOW = dataclasses.replace(
    device_profile("H100"), op_time=1e-12, kernel_time=1e-12, float32_matmul=1e6, network=Network(latency=0)
)
# With no mesh, ranks take GPUs if there are any.
on_own_devices = partial(on_ranks, backends=["nccl"]) if torch.cuda.is_available() else on_ranks


def said(call):
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        call()
    return printed.getvalue()


def trained(group, reference, batch, loss=lambda model, batch: model(**batch), **options):
    """The plan, once it has given one device's numbers."""
    model = copy.deepcopy(reference)
    printed = said(lambda: parallelize(model, kwargs=batch, **options))
    plan = plan_of(model)
    assert len(set(group.exchange(repr((plan.mesh.shape, plan.microbatches, plan.reasons))))) == 1
    assert (plan.reasons.splitlines()[0] in printed) == (group.rank == 0) and len(printed.splitlines()) <= 4
    (wanted := loss(reference, batch)).backward()
    assert_close(forward_backward(model, batch, loss_fn=loss), wanted.detach())
    assert_same_gradients(model, reference)
    return plan


def axes_of(plan):
    return {name: size for name, size in zip(plan.mesh.mesh_dim_names, plan.mesh.shape, strict=True) if size > 1}


@on_own_devices(4)
def test_a_small_model_takes_the_data_axes(group):
    plan = trained(group, Gpt(), text(rows=8))
    assert axes_of(plan).keys() <= {"dp", "dp_replicate"} and plan.microbatches == 1
    assert "limited by the host" in plan.reasons and "Choice:\n  Chose " in repr(plan)


@on_own_devices(4)
def test_one_row_is_shared_by_all_ranks(group):
    assert axes_of(trained(group, Gpt(), text(rows=1), profile=SLOW)) == {"tp": 4}


@on_own_devices(2)
def test_a_slow_link_takes_a_pipeline_and_its_microbatches(group):
    network = Network(ranks_per_node=1, between_nodes=3e3, latency=0)
    plan = trained(group, Gpt(layers=8), text(rows=4, length=8), profile=SLOW, network=network)
    assert axes_of(plan) == {"pp": 2} and plan.microbatches == 4
    assert "cuts each batch into 4, so a loss_fn of your own must be a mean" in plan.reasons


@on_own_devices(2)
def test_ranks_agree_whatever_they_were_told_of_the_hardware(group):
    trained(group, Gpt(), text(rows=1), profile=SLOW if group.rank else "H100")


@pytest.mark.parametrize("ep", [None, long(1)])
@on_own_devices(2)
def test_experts_never_see_other_shares_rows(group, ep):
    reference, batch = mixtral(), text(rows=4)
    plan = trained(group, reference, batch, lambda model, batch: model(**batch).loss, ep=ep, microbatches=1)
    assert len(plan.experts) == len(plan.blocks) and not plan.slow


@on_own_devices(2)
def test_what_does_not_fit_is_refused_on_all_ranks_and_the_model_is_unchanged(group):
    model = Gpt(layers=6)
    states = torch.get_rng_state().tolist(), random.getstate()
    with pytest.raises(PlanError, match=r"no layout fits in 100.00 KiB .* \d+ GPUs would do"):
        parallelize(model, kwargs=text(), memory_limit=100 << 10)
    assert not any(isinstance(x, DTensor) for x in model.parameters())
    assert (torch.get_rng_state().tolist(), random.getstate()) == states
    trained(group, model, text())


@pytest.mark.parametrize(
    ("options", "error"),
    [
        (lambda rank: {"profile": "H101" if rank else "H100"}, "'H101' is no file"),
        (lambda rank: {"network": 45e9}, "network is a Network"),
        (lambda rank: {"microbatches": 0}, "microbatches is a whole number"),
        (lambda rank: {"microbatches": 1 + rank}, "different values of microbatches"),
        (lambda rank: {"kwargs": text() if rank else None}, "some ranks gave parallelize an example"),
        (lambda rank: {"kwargs": {"tokens": 1}}, "could not run Gpt on the example"),
        (lambda rank: {"ep": 2}, "found no experts"),
    ],
)
@on_own_devices(2)
def test_bad_arguments_raise_on_all_ranks(group, options, error):
    with pytest.raises(PlanError, match=error):
        parallelize(Gpt(), **{"kwargs": text()} | options(group.rank))


class Reading(nn.Module):
    """It reads values, and loops over what it finds."""

    def __init__(self, fails=False):
        super().__init__()
        self.router, self.layers, self.fails = nn.Linear(8, 3), nn.ModuleList(nn.Linear(8, 8) for _ in range(3)), fails

    def forward(self, x):
        choices, y = self.router(x).argmax(-1), x * self.router(x).mean()
        if self.fails:
            x.detach().to_sparse()
        for at, layer in enumerate(self.layers):
            y = y + layer(x) * (choices == at)[:, None] * (x.abs().max().item() > 0)
        return y.square().mean()


@on_own_devices(1)
def test_a_model_that_reads_values_is_modelled(group):
    assert trained(group, Reading(), {"x": seeded(6, 8)}).reasons.startswith("Chose dp=1 ")


@on_own_devices(1)
def test_one_that_cannot_be_modelled_takes_dp_and_says_so(group):
    plan = trained(group, Reading(fails=True), {"x": seeded(6, 8)})
    assert plan.reasons.startswith("Took dp=1 without weighing other layouts") and "sparse" in plan.reasons


@on_own_devices(1)
def test_microbatches_given_once_hold_until_a_call_says_otherwise(group):
    model, rows = parallelize(Gpt(), microbatches=2), []

    def loss(model, batch):
        rows.append(len(batch["input_ids"]))
        return model(**batch)

    forward_backward(model, text(), loss_fn=loss)
    forward_backward(model, text(), loss_fn=loss, microbatches=1)
    assert rows == [2, 2, 4]


class Scored(Gpt):
    def __init__(self, loss):
        super().__init__(layers=8)
        self.loss = loss

    def forward(self, input_ids, labels):
        return self.loss(super().forward(input_ids), labels)


def summed(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")


def paired(logits, labels):
    rows = logits.sum(1)
    return F.cross_entropy(rows @ rows.t() / 1e4, torch.arange(len(rows)))


@pytest.mark.parametrize("loss", [summed, long(paired)])
@on_own_devices(2)
def test_a_batch_is_not_cut_if_that_would_change_the_loss(group, loss):
    """On this link a plain mean takes a pipeline, with micro-batches."""
    network = Network(ranks_per_node=1, between_nodes=3e3, latency=0)
    assert trained(group, Scored(loss), text(rows=4), profile=SLOW, network=network).microbatches == 1


@on_own_devices(2)
def test_of_ranks_own_batches_the_largest_counts(group):
    model = parallelize(Gpt(), kwargs=text(rows=1 + 3 * group.rank), local_batches=True)
    assert "4 rows of 8 tokens on each rank" in plan_of(model).reasons
