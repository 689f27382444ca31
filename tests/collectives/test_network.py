"""The modelled network of the `dry` back end, on a clock that moves only when the code sleeps."""

import pytest
import torch

from shardmesh import collectives
from shardmesh.collectives import Network
from shardmesh.collectives.backends import network

SLOW = Network(ranks_per_node=4, within_node=100, between_nodes=10, latency=1)


class Clock:
    now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(network, "time", clock := Clock())
    yield clock
    collectives.shutdown()


def buffer(nbytes):
    return torch.ones(nbytes, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("call", "nbytes"),
    [
        (lambda group: group.all_gather(buffer(400), buffer(100)), 300),
        (lambda group: group.all_gather_many([buffer(400), buffer(40)], [buffer(100), buffer(10)]), 330),
        (lambda group: group.reduce_scatter(buffer(100), buffer(400)), 300),
        (lambda group: group.reduce_scatter_many([buffer(100)], [buffer(400)]), 300),
        (lambda group: group.all_reduce(torch.ones(100)), 600),
        (lambda group: group.all_to_all(buffer(400), buffer(400)), 300),
        (lambda group: group.all_to_all(buffer(70), buffer(40), [10, 20, 20, 20], [10] * 4), 60),
        (lambda group: group.broadcast(buffer(400)), 400),
        (lambda group: group.scatter(buffer(100), buffer(400)), 300),
        (lambda group: group.gather(None, buffer(100), root=1), 300),
        (lambda group: group.barrier(), 0),
    ],
)
def test_a_collective_takes_a_rings_time_on_its_slowest_link(clock, call, nbytes):
    world = collectives.init("dry", rank=0, world_size=16, network=SLOW)
    for ranks, bandwidth in (([0, 1, 2, 3], 100), ([0, 4, 8, 12], 10), ([0, 1, 4, 5], 10)):
        start = clock.now
        call(world.subgroup(ranks))
        assert clock.now - start == pytest.approx(1 + nbytes / bandwidth)


def test_pytorchs_name_for_the_back_end_is_taken(clock):
    collectives.init("fake", rank=2, world_size=4, network=SLOW).broadcast(buffer(400))
    assert (collectives.world().rank, clock.now) == (2, pytest.approx(5))


def test_calls_queue_on_one_link_and_overlap_with_compute_and_other_links(clock):
    world = collectives.init("dry", rank=0, world_size=8, network=SLOW)
    first = world.subgroup([0, 1]).broadcast(buffer(400), async_op=True)
    second = world.send(buffer(200), 2, async_op=True)
    incoming = world.recv(buffer(300), 3, async_op=True)
    outside = world.subgroup([0, 4]).broadcast(buffer(60), async_op=True)
    clock.sleep(2)
    assert [(work.wait(), clock.now)[1] for work in (incoming, first, outside, second)] == [4, 5, 7, 8]


def test_one_rank_and_a_job_with_no_network_take_no_time(clock):
    collectives.init("dry", rank=0, world_size=8, network=SLOW).subgroup([0]).all_reduce(buffer(8))
    collectives.init("dry", rank=0, world_size=8).all_gather(whole := torch.zeros(8), torch.ones(1))
    assert clock.now == 0 and whole.eq(1).all()


def test_bad_input():
    for options in ({"ranks_per_node": 0}, {"within_node": 0}, {"between_nodes": "45e9"}, {"latency": -1}):
        with pytest.raises(ValueError, match=next(iter(options))):
            Network(**options)
    with pytest.raises(ValueError, match="only with the back end 'dry'"):
        collectives.init("gloo", network=Network())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_cuda_only_a_stream_that_waits_is_held_up(clock):
    world = collectives.init("dry", rank=0, world_size=2, network=Network(latency=1.0))
    x, stream = torch.ones(4, device="cuda"), torch.cuda.current_stream()
    start, end = stream.record_event(torch.cuda.Event(True)), torch.cuda.Event(True)
    work = world.all_reduce(x, async_op=True)
    stream.synchronize()
    work.wait()
    assert not stream.query() and clock.now == 0
    stream.record_event(end).synchronize()
    assert start.elapsed_time(end) >= 999
