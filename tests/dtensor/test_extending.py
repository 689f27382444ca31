"""Ops without a rule, users' own rules, `local_map`, and the plan cache."""

import gc
import warnings
import weakref

import pytest
import torch
from torch.testing import assert_close

from shardmesh import collectives as job
from shardmesh.dtensor import (
    GatherError,
    GatherWarning,
    LayoutError,
    Partial,
    Replicate,
    Shard,
    factors,
    init_device_mesh,
    layout,
    local_map,
    rule,
    strict,
)
from shardmesh.dtensor.dispatch import dispatcher
from shardmesh.dtensor.movement import route
from shardmesh.dtensor.propagation import registry
from tests.dtensor.oracle import assert_matches_one_device, collectives, layouts, place, whole
from tests.harness import on_mesh, seeded


@torch.library.custom_op("shardmesh_tests::without_a_rule", mutates_args=())
def without_a_rule(x: torch.Tensor) -> torch.Tensor:
    return x.cumsum(0)


@torch.library.custom_op("shardmesh_tests::scaled_row_sums", mutates_args=())
def scaled_row_sums(x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return (x * scale).sum(-1)


@rule(scaled_row_sums)
def _():
    return factors("*rows cols, cols -> *rows", summed="cols", linear=[0, 1])


@torch.library.custom_op("shardmesh_tests::with_a_wrong_rule", mutates_args=())
def with_a_wrong_rule(x: torch.Tensor) -> torch.Tensor:
    return x.repeat(2)


rule(with_a_wrong_rule)(lambda: factors("n -> n"))


@on_mesh(tp=2)
def test_an_op_without_a_rule_is_right_and_warns_once(mesh):
    x = place(seeded(4, 3), mesh, Shard(0))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_close(whole(without_a_rule(x)), seeded(4, 3).cumsum(0))
        without_a_rule(place(seeded(4, 3), mesh, Replicate()))
    (warning,) = caught
    assert (warning.category, warning.filename) == (GatherWarning, __file__)
    assert all(
        words in str(warning.message) for words in ("without_a_rule", "24 bytes", f"{__file__}:{warning.lineno}")
    )
    with strict(), collectives(), pytest.raises(GatherError, match="without_a_rule"):
        without_a_rule(x)


@on_mesh(a=2, b=2)
def test_a_custom_op_takes_a_rule_in_the_same_notation(mesh):
    with strict():
        for placements in layouts(mesh, 2):
            assert_matches_one_device(
                scaled_row_sums, place(seeded(3, 5), mesh, *placements), seeded(5), gradients=False
            )
    with collectives():
        assert scaled_row_sums(place(seeded(3, 5), mesh, Shard(0), Shard(1)), seeded(5)).placements == (
            Shard(0),
            Partial(),
        )


@on_mesh(tp=2)
def test_a_rule_that_does_not_fit_its_op_is_reported(mesh):
    with pytest.raises(RuntimeError, match=r"a rule expects \(2,\)"):
        with_a_wrong_rule(place(seeded(4), mesh, Shard(0)))
    with pytest.raises(TypeError, match="takes ops"):
        rule(torch.mm)


@pytest.mark.parametrize("rows", [8, 5])
@on_mesh(tp=4)
def test_local_map_runs_on_parts_and_sums_a_replicas_gradient(mesh, rows):
    @local_map(
        out_placements=([Shard(0)], [Partial()], None), in_placements=([Shard(0)], None, None), redistribute_inputs=True
    )
    def function(x, weight, power):
        return x @ weight, (x @ weight).pow(power).sum(), "note"

    x, weight = place(seeded(rows, 3), mesh, Shard(1)), place(seeded(3, 2), mesh, Replicate())
    assert_matches_one_device(lambda x, weight: function(x, weight, 2)[:2], x, weight)
    assert function(x, weight, 2)[2] == "note"


@on_mesh(tp=2)
def test_local_map_refuses_what_it_would_get_wrong(mesh):
    x = place(seeded(4, 2).requires_grad_(), mesh, Replicate())
    for mapped, words in (
        (local_map(torch.neg, [Shard(0)], ([Shard(0)],)), "redistribute_inputs=True"),
        (local_map(torch.neg, ([Replicate()], [Replicate()])), "2 out_placements for 1 outputs"),
        (local_map(torch.neg, None), "out_placements=None for an output of type Tensor"),
        (local_map(lambda x: (x, x), ([Replicate()], [Partial()])), "give in_grad_placements"),
    ):
        with pytest.raises(LayoutError, match=words):
            mapped(x)


def test_the_plan_cache_is_bounded_and_holds_no_tensor(monkeypatch):
    job.init(backend="dry", rank=0, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    monkeypatch.setattr(dispatcher, "MOST_PLANS", 64)
    registry.plans.clear()
    x = place(seeded(4, 3), mesh, Shard(0))
    for step in range(50):
        torch._foreach_addcdiv_([x.mul_(1 / (step + 1)).add(step, alpha=0.1 * step)], [x], [x], [0.5**step])
    assert len(registry.plans) == 3
    before = len(layout._interned)
    for size in range(1, 400):
        x = place(seeded(size, 2), mesh, Shard(1))
        (x.softmax(1) + torch.ones(2)).norm(1 + size / 7)
        assert len(registry.plans) <= 64
    alive = weakref.ref(x._local_tensor)
    del x
    route._remembered.cache_clear()  # It has a bound of its own.
    gc.collect()
    assert alive() is None
    assert len(layout._interned) < before + 3 * 64
