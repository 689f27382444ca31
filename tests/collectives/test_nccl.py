"""What only the NCCL back end has to get right: streams, and CUDA graphs."""

import time

import pytest
import torch

from shardmesh import collectives
from shardmesh.collectives import functional as fn
from tests.harness import on_ranks

NCCL = ("nccl",)


def delayed(value, count=1000):
    """A tensor that the current stream fills only after a while."""
    x = torch.zeros(count)
    torch.cuda._sleep(200_000_000)
    return x.add_(value)


@pytest.mark.parametrize("async_op", [False, True])
@on_ranks(2, backends=NCCL)
def test_work_is_ordered_on_the_current_stream_and_the_host_goes_on(group, async_op):
    group.all_reduce(delayed(0))
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        x = delayed(group.rank + 1)
        group.all_reduce(x, async_op=async_op).wait()
        assert not stream.query()
        assert x.unique().tolist() == [3]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_dry_stand_in_for_nccl_fills_large_outputs():
    world = collectives.init("dry", rank=1, world_size=4)
    whole = torch.randn(4, 2**10, 2**9, dtype=torch.bfloat16, device="cuda")
    own = whole[1].clone()
    world.reduce_scatter_many([part := torch.empty_like(own)], [whole])
    world.all_gather_many([whole, other := torch.empty_like(whole)], [whole[1], part])
    assert (whole == own).all()
    assert (other == own).all()


@on_ranks(2, backends=NCCL)
def test_an_async_call_keeps_its_input_from_being_reused(group):
    out = torch.empty(2000)
    group.all_gather(out, torch.zeros(1000))
    time.sleep(0.2 * group.rank)
    work = group.all_gather(out, torch.full((1000,), 1.0 + group.rank), async_op=True)
    litter = [torch.full((1000,), -1.0) for _ in range(10)]
    work.wait()
    assert out.view(2, -1).unique(dim=1).tolist() == [[1], [2]]
    assert litter


@on_ranks(2, backends=NCCL)
def test_collectives_replay_in_a_graph_while_the_watchdog_polls(group):
    x, graph = torch.ones(4), torch.cuda.CUDAGraph()

    def step():
        y = fn.all_reduce(x, group)
        group.all_gather(out := torch.empty(8), y, async_op=True).wait()
        return fn.all_reduce(out, group, "max")

    step()
    other = group.channel("busy")
    other.all_reduce(torch.ones(1))
    with torch.cuda.graph(graph):
        out = step()
        time.sleep(1.2)
    for value in (2, 5):
        x.fill_(value)
        graph.replay()
        group.note_replay("step", x.device)
        assert out.tolist() == [2 * value] * 8


@on_ranks(2, backends=NCCL)
def test_calls_keep_their_order_after_the_last_graph_is_dropped(group):
    """NCCL notices the drop after its eleventh call. On a busy GPU, it starts late one that first has to connect."""
    for busy in range(group.size):
        fresh = group.channel(f"dropped {busy}")
        for _ in range(9):
            fresh.all_reduce(x := torch.ones(4))
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            fresh.all_reduce(x)
        graph.replay(), torch.cuda.synchronize()
        del graph
        parts = [[torch.full([size + 9 * at], float(at + group.rank)) for size in (80, 80, 5)] for at in range(3)]
        outs = [[x.repeat(2) for x in each] for each in parts]
        time.sleep(0.05)
        if group.rank == busy:
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.cuda._sleep(1_000_000_000)
        for out, each in zip(outs, parts, strict=True):
            fresh.all_gather_many(out, each)
        for at, out in enumerate(outs):
            assert all(x.view(2, -1).T.eq(torch.tensor([at, at + 1])).all() for x in out)
