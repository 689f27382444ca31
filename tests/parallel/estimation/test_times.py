"""Estimated times, on devices and networks so simple that the right answer can be worked out by hand."""

import dataclasses
from functools import partial

import pytest
import torch
from torch import nn

from shardmesh.collectives import Network
from shardmesh.parallel import (
    MixedPrecisionPolicy,
    PipelineSchedule,
    capture,
    device_profile,
    estimate,
    forward_backward,
    parallelize,
)
from tests.parallel.estimation.jobs import mlps, trained

FREE = Network(within_node=1e30, between_nodes=1e30, latency=0)
RATES = [field.name for field in dataclasses.fields(device_profile("H100")) if field.type == "float"]
WIDTH, INNER, TOKENS = 256, 512, 128
# Of one block's forward.
FLOPS = 4 * TOKENS * WIDTH * INNER


def only(**rates):
    """A device on which nothing else takes time."""
    instant = {name: 1e-30 if name.endswith("_time") else 1e30 for name in RATES}
    return dataclasses.replace(device_profile("H100"), network=FREE, **instant | rates)


SLOW = only(float32_matmul=FLOPS, peak_flops=2 * FLOPS)  # A block's forward takes a second.


def stack(mesh, blocks=4, microbatches=1, wrap=lambda step: step, **options):
    shares = mesh.size() // (mesh.size("pp") if "pp" in mesh.mesh_dim_names else 1)
    x = torch.ones(shares * microbatches, TOKENS, WIDTH)
    model = parallelize(mlps(blocks, WIDTH, INNER), mesh, args=(x,), **options)
    model.to_empty(device=mesh.device)
    loss = lambda model, x: model(x).square().mean()  # noqa: E731
    return model, wrap(lambda: forward_backward(model, x, loss_fn=loss, microbatches=microbatches))


def test_a_step_is_its_matmuls_and_recomputation_is_no_useful_work():
    (plain,), (again,) = (estimate(partial(stack, recompute=x), {"dp": 2}, profile=SLOW) for x in ("none", "full"))
    # The input needs no gradient, and a recomputation stops at the last tensor that is saved.
    assert (plain.step, again.step) == pytest.approx((11.5, 13.5))
    assert (plain.utilization, again.utilization) == pytest.approx((0.5, 0.5 * 11.5 / 13.5))
    assert (plain.exposed, plain.idle) == pytest.approx((0, 0), abs=1e-9)


@pytest.mark.parametrize(("gather", "exposed"), [(0.1, 0.3), (10, None)], ids=["hidden", "not-hidden"])
def test_only_what_no_kernel_hides_is_exposed(gather, exposed):
    """Each block is gathered twice and reduced once. Nothing hides the first gather of each pass, or the last sum."""
    network = Network(within_node=WIDTH * INNER * 4 / gather, latency=0)
    (row,) = estimate(stack, {"dp": 2}, profile=SLOW, network=network)
    assert row.step == pytest.approx(11.5 + row.exposed)
    if exposed:
        assert row.exposed == pytest.approx(exposed, rel=0.01)
    else:
        assert 12 * gather < row.step < 12 * gather + 11.5


def test_ranks_on_other_nodes_take_the_slower_link():
    network = Network(ranks_per_node=2, within_node=1e30, between_nodes=1e3, latency=0)
    inside, across = estimate(stack, {"dp": 2}, {"dp": 4}, profile=only(), network=network)
    assert inside.step == pytest.approx(0, abs=1e-9)
    assert across.step == pytest.approx(across.sent["dp"] / 1e3)


@pytest.mark.parametrize("kind", ["1f1b", "interleaved", "zero_bubble"])
def test_a_pipeline_idles_as_its_schedule_says(kind):
    setup = partial(stack, blocks=8, microbatches=4, schedule=kind)
    first, last = estimate(setup, {"pp": 2}, ranks=[0, -1], profile=SLOW, steps=1)
    assert first.step == last.step
    assert last.step * (1 - last.idle) == pytest.approx(4 * 4 * 3)
    # It may be less by a block's weights' gradients, which a stage puts off, and by the gradient of the batch.
    in_theory = 4 * 4 * 3 / (1 - PipelineSchedule(kind, 2, 4).idle_share())
    assert -1e-9 < in_theory - last.step < 1.5 + 1e-9


def test_a_stage_waits_for_a_slower_one_and_for_the_wire():
    setup = partial(stack, blocks=4, microbatches=1, stages=[1, 3])
    (near,) = estimate(setup, {"pp": 2}, profile=SLOW, steps=1)
    network = Network(within_node=TOKENS * WIDTH * 4 / 5, latency=0)
    (far,) = estimate(setup, {"pp": 2}, profile=SLOW, network=network, steps=1)
    assert near.step * (1 - near.idle) == pytest.approx(2.5)
    assert near.step == pytest.approx(10.5)  # The second stage's first weights get their gradients meanwhile.
    assert far.step == pytest.approx(near.step + 2 * 5, rel=0.01)


def test_a_slow_host_is_the_limit_unless_the_step_is_captured():
    profile = only(op_time=1.0)
    (short,), (long,) = (estimate(partial(stack, blocks=n), {"dp": 2}, profile=profile) for n in (2, 4))
    (captured,) = estimate(partial(stack, wrap=capture), {"dp": 2}, profile=profile)
    assert captured.step < 0.01 * short.step < short.step < long.step < 2 * short.step


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = (nn.Linear(WIDTH, INNER, bias=False) for _ in range(2))
        self.down = nn.Linear(INNER, WIDTH, bias=False)

    def forward(self, x):
        return x + self.down(self.gate(x).sigmoid().square() * self.up(x))


def gated(mesh, tokens=1 << 12, blocks=3, **options):
    with torch.device("meta"):
        model = nn.Sequential(*(Gated() for _ in range(blocks)))
    x = torch.ones(1, tokens, WIDTH)
    parallelize(model, mesh, args=(x[:, :4],), **options)
    return trained(model, mesh, lambda: model(x).sum(), torch.optim.SGD)


def per_block(**options):
    few, many = (estimate(partial(gated, blocks=n, **options), {"dp": 1}, profile=only(bandwidth=1))[0] for n in (2, 3))
    return (many.activations - few.activations) / (4 << 12), many.step - few.step


def test_compiled_blocks_keep_only_what_matmuls_make_and_pass_over_less_memory():
    (eager, slow), (compiled, fast) = per_block(), per_block(compile=True)
    assert (eager, compiled) == (WIDTH + 4 * INNER, WIDTH + 2 * INNER)
    assert slow - fast >= 10 * INNER * (4 << 12)  # Of the 23 passes that the pointwise ops make.


def test_what_selective_recomputation_keeps_is_counted():
    assert per_block(recompute="selective", keep_matmuls=2)[0] == pytest.approx(WIDTH + 2 * INNER, abs=1)


def test_fp8_takes_the_rate_of_its_own():
    setup = partial(gated, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    profile = only(matmul=1e9, fp8_matmul=4e9)
    (wide,), (narrow,) = (estimate(partial(setup, fp8=x), {"dp": 1}, profile=profile) for x in (False, True))
    assert narrow.step == pytest.approx(wide.step / 4)


def test_free_memory_is_the_profiles_and_not_this_hosts():
    def recomputed_flops(memory):
        profile = dataclasses.replace(device_profile("H100"), memory=memory)
        return estimate(partial(gated, recompute="auto"), {"dp": 1}, profile=profile)[0].flops

    assert recomputed_flops(1 << 20) > recomputed_flops(1 << 40)
