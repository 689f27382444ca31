"""Jobs that go wrong with no launcher to help: the ranks must find the cause, report it once, and exit."""

import gc
import os
import re
import signal
import sys
import time

import pytest
import torch
import torch.distributed as dist

from shardmesh.collectives import local_device
from shardmesh.collectives.backends.dry import Dry
from shardmesh.collectives.journal import KEPT
from tests.harness import on_ranks
from tests.harness.forked import run_forked

pytestmark = pytest.mark.forks


def other_dtype(world):
    world.all_reduce(torch.ones(4, dtype=torch.int32 if world.rank == 2 else torch.float32))
    print("survived")


def other_collective(world):
    world.broadcast(torch.ones(4)) if world.rank == 0 else world.all_reduce(torch.ones(4))
    print("survived" * bool(world.rank))


def skips_one_in_a_pair(world):
    """One against one: the rank that left the pattern of earlier steps is to blame."""
    pair = world.subgroup([0, 1] if world.rank < 2 else [2, 3])
    for step in range(4):
        if (step, world.rank) != (2, 0):
            pair.all_reduce(torch.ones(1))
        pair.all_reduce(torch.ones(2))


def other_fingerprint_and_no_collective(world):
    world.agree("a generator", 7 + (world.rank == 3), "Seed all ranks alike.")


def other_fingerprint_then_settles(world):
    world.subgroup([world.rank % 2, world.rank % 2 + 2]).agree("a plan", 7 + (world.rank == 3), "")
    world.channel("saving").settle()
    print("survived")


def exits_early(world):
    for _ in range(3 if world.rank == 1 else 4):
        world.all_reduce(torch.ones(4))


def sends_to_nobody(world):
    if world.rank == 3:
        world.send(torch.ones(2), 1)


def hides_an_exception(world):
    try:
        if world.rank == 0:
            raise OSError("disk full")
        world.all_reduce(torch.ones(4))
    finally:
        world.barrier()


def raises(world):
    world.barrier()
    if world.rank == 2:
        raise KeyError("step")
    world.barrier()


def is_killed(world):
    world.barrier()
    if world.rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    world.barrier()


def sleeps_behind_another(world):
    """Rank 0 waits for rank 1, which waits for rank 3."""
    if world.rank == 3:
        time.sleep(600)
    if world.rank % 2:
        world.subgroup([1, 3]).barrier()
    world.subgroup([0, 1] if world.rank < 2 else [2, 3]).barrier()


def store_host_freezes(world):
    world.barrier()
    if world.rank == 0:
        os.kill(os.getpid(), signal.SIGSTOP)
    world.barrier()


def swaps_two_groups(world):
    groups = [world, world.subgroup([0, 1] if world.rank < 2 else [2, 3])]
    for group in groups[:: -1 if world.rank == 3 else 1]:
        group.barrier()


def expects_other_sizes(world):
    out_sizes = [1, 1, 1, 2 if world.rank == 1 else 1]
    world.all_to_all(torch.empty(sum(out_sizes)), torch.ones(4), out_sizes, [1] * 4)


def unequal_pair_that_completes(world):
    """As on NCCL, where a receive of the wrong size need not block."""
    world._backends[torch.device("cpu")] = Dry(world.rank, world.size)
    expects_other_sizes(world)


def unequal_pair_then_settles(world):
    unequal_pair_that_completes(world)
    world.channel("saving").settle()
    print("survived")


def sleeps_before_torchs_own_barrier(world):
    group = dist.new_group(backend="gloo")
    time.sleep(600 * (world.rank == 2))
    dist.barrier(group)


CASES = [
    (sleeps_before_torchs_own_barrier, 3, r"2 has not reached a call of torch.distributed in which ranks 0-1, 3"),
    (unequal_pair_that_completes, 600, r"3 sends 1 elements to rank 1"),
    (unequal_pair_then_settles, 600, r"3 sends 1 elements to rank 1"),
    (other_dtype, 600, r"2 called all_reduce\(int32\[4\].*ranks 0-1, 3 called all_reduce\(float32\[4\]"),
    (other_collective, 600, r"0 called broadcast.*ranks 1-3 called all_reduce"),
    (skips_one_in_a_pair, 600, r"0 called all_reduce\(float32\[2\].*rank 1 called all_reduce\(float32\[1\]"),
    (other_fingerprint_and_no_collective, 600, r"3 has a generator with fingerprint 0x8.*Seed all ranks alike"),
    (other_fingerprint_then_settles, 600, r"3 has a plan with fingerprint 0x8"),
    (exits_early, 600, r"1 exited early"),
    (sends_to_nobody, 600, r"1 exited early: rank 3 then called send"),
    (hides_an_exception, 600, r"0 called barrier.*while handling an exception.*disk full"),
    (raises, 600, r"2 raised KeyError: 'step'"),
    (is_killed, 600, r"2 is frozen or lost"),
    (sleeps_behind_another, 3, r"3 has not reached a collective.*time\.sleep\(600\)"),
    (store_host_freezes, 3, r"0 is frozen or lost"),
    (swaps_two_groups, 600, r"3 is in a deadlock with rank 2"),
    (expects_other_sizes, 600, r"3 sends 1 elements to rank 1 in an all_to_all, where rank 1 expects 2"),
]


@pytest.mark.parametrize(("program", "timeout", "pattern"), CASES, ids=[case[0].__name__ for case in CASES])
def test_the_job_ends_with_one_report(tmp_path, program, timeout, pattern):
    codes, output = run_forked(tmp_path, program, 4, SHARDMESH_TIMEOUT=str(timeout))
    assert "hung" not in codes
    assert 1 in codes
    assert "survived\n" not in output
    assert re.search(f"^shardmesh: rank {pattern}", output, re.MULTILINE | re.DOTALL)
    # With the store gone, the ranks cannot agree on who reports.
    assert output.count("shardmesh: rank") == 1 or program is store_host_freezes


def is_killed_under_a_stuck_stream(world):
    x = torch.ones(4, device=local_device("cuda"))
    for _ in range(3):
        world.all_reduce(x)
        x.tolist()
        world.barrier()
    if world.rank == 1:
        time.sleep(1)
        os.kill(os.getpid(), signal.SIGKILL)
    world.all_reduce(x)
    x.tolist()
    print("survived")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_an_asynchronous_nccl_error_ends_the_job(tmp_path):
    codes, output = run_forked(tmp_path, is_killed_under_a_stuck_stream, 2, SHARDMESH_SHARE_GPU="1")
    assert codes == [1, -signal.SIGKILL]
    assert "shardmesh: rank 1 is frozen or lost" in output
    assert "NCCL failed on group [0,1]" in output
    assert "survived\n" not in output


def slow_but_alive(world):
    """A wait long enough for an inquiry; then one rank works on alone, for longer than the timeout."""
    time.sleep(9 if world.rank == 1 else 0)
    world.all_reduce(torch.ones(1))
    if world.rank == 2:
        world._job.timeout = 2
        time.sleep(5)
        print("done alone")


def test_a_slow_job_is_left_alone(tmp_path):
    assert run_forked(tmp_path, slow_but_alive, 3, SHARDMESH_TIMEOUT="60") == ([0, 0, 0], "done alone\n")


@pytest.mark.long
@on_ranks(2, backends=("gloo",))
def test_a_long_run_raises_no_alarm_and_keeps_its_memory_flat(group):
    def run(steps):
        for step in steps:
            group.agree("a step", step, "")
            group.all_reduce(x := torch.ones(step % 7 + 1), async_op=bool(step % 2)).wait()
            if step % 100 == 0:
                assert group.exchange(x[0].item()) == [2, 2]
        group.barrier()
        gc.collect()
        return sys.getallocatedblocks()

    before, keys = run(range(KEPT)), group._job.store.num_keys()
    # One object kept for each step would be 8,000.
    assert run(range(KEPT, 10_000)) - before < 1000
    assert group._job.store.num_keys() - keys < 10
