"""The harness must fail when a rank does, or no test that uses it means anything."""

import os
import time

import pytest

from shardmesh.dtensor import Shard
from tests.dtensor.oracle import assert_own_parts_close, place
from tests.harness import on_mesh, on_ranks, seeded


@on_ranks(2, timeout=5)
def misbehave(group, how):
    if group.rank == 1:
        assert how != "asserts"
        if how == "dies":
            os._exit(0)
        time.sleep(600)
    if how != "hangs":
        group.barrier()


@on_ranks(2)
def behave(group):
    assert group.exchange(group.rank) == [0, 1]


@pytest.mark.forks
@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("asserts", "rank 1: Traceback"),
        ("dies", "rank 1: the process died"),
        ("hangs", "(?s)1 had not finished.*misbehave"),
    ],
)
def test_a_bad_rank_fails_its_own_test_only(how, message):
    with pytest.raises(pytest.fail.Exception, match=message):
        misbehave(backend="gloo", how=how)
    behave(backend="gloo")


@on_mesh(x=2)
def test_comparing_own_parts_notices_a_wrong_value_shape_or_dtype(mesh):
    want = seeded(5, 3)
    got = {"w": place(want, mesh, Shard(0))}
    assert_own_parts_close(got, {"w": want})
    for wrong in (want.flip(0), want[:4], want.double(), None):
        with pytest.raises((AssertionError, TypeError)):
            assert_own_parts_close(got, {"w": wrong})
