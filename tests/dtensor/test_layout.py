"""Layouts, routes and the notation are pure, so a dry job of one process can stand for any mesh."""

import itertools
import pickle
import random

import pytest
import torch

from shardmesh import collectives
from shardmesh.dtensor import LayoutError, Partial, Replicate, Shard, factors, init_device_mesh
from shardmesh.dtensor.layout import Layout, cuts_by_dim, held_ranges
from shardmesh.dtensor.movement.route import route
from shardmesh.dtensor.propagation.notation import Mismatch, bind
from shardmesh.dtensor.random.philox import boxes, launches
from shardmesh.dtensor.rules.views import common_factors
from tests.dtensor.oracle import random_placements


def dry_mesh(*shape, rank=0):
    collectives.init(backend="dry", rank=rank, world_size=torch.Size(shape).numel())
    return init_device_mesh("cpu", shape)


def flat(runs):
    return [index for run in runs for index in run]


@pytest.mark.parametrize("parts", [1, 2, 3, 4, 7])
def test_a_plain_shard_is_torch_chunk(parts):
    for size in range(1, 16):
        chunks = [chunk.tolist() for chunk in torch.arange(size).chunk(parts)]
        assert [flat(Shard(0).ranges(size, parts, index)) for index in range(parts)] == (chunks + [[]] * parts)[:parts]


def test_blocks_keep_heads_whole_and_sections_split_alike():
    assert [flat(Shard(0, block=2).ranges(6, 2, index)) for index in range(2)] == [[0, 1, 2, 3], [4, 5]]
    assert flat(Shard(0, groups=3).ranges(6, 2, 1)) == [1, 3, 5]
    assert flat(Shard(0, block=(2, 1, 1)).ranges(8, 2, 1)) == [2, 3, 5, 7]


def test_order_says_which_axis_splits_first():
    mesh = dry_mesh(2, 2)
    assert Layout.of(mesh, [Shard(0), Shard(0)], [8], torch.int8).ranges((0, 1)) == ((range(2, 4),),)
    assert Layout.of(mesh, [Shard(0, order=1), Shard(0)], [8], torch.int8).ranges((0, 1)) == ((range(4, 6),),)


def test_shards_tile_the_tensor_and_the_plainest_form_moves_nothing():
    mesh, rng = dry_mesh(2, 3, 2), random.Random(0)
    for _ in range(300):
        shape = (rng.choice([0, 1, 5, 12, 24, 36]), rng.choice([2, 7, 48]))
        placements = random_placements(mesh, shape, rng, pending=False)
        layout, seen = Layout.of(mesh, placements, shape, torch.int8), torch.zeros(shape)
        for at in itertools.product(*map(range, mesh.shape)):
            rows, cols = held = [flat(runs) for runs in layout.ranges(at)]
            as_given = zip(shape, cuts_by_dim(placements, 2), strict=True)
            assert held == [flat(held_ranges(size, cuts, mesh.shape, at)) for size, cuts in as_given]
            assert (len(rows), len(cols)) == layout.local_shape_at(at)
            seen[torch.tensor(rows, dtype=int)[:, None], torch.tensor(cols, dtype=int)] += 1
        copies = torch.Size(n for n, p in zip(mesh.shape, placements, strict=True) if p.is_replicate()).numel()
        assert (seen == copies).all()


def test_layouts_are_hashable_and_picklable():
    mesh = dry_mesh(2, 2)
    layout = Layout.of(mesh, [Shard(-1, groups=3), Partial("max")], [2, 12], torch.float16)
    assert {layout: 1}[pickle.loads(pickle.dumps(layout))] == 1
    assert layout.placements == (Shard(1, groups=3), Partial("max"))
    assert Layout.of(mesh, [Shard(0, block=2), Replicate()], [8], torch.int8).placements[0] == Shard(0)


@pytest.mark.parametrize(
    ("placements", "words"),
    [
        ([Shard(2), Replicate()], r"out of range for a tensor of 2 dims; use a dim from -2 to 1"),
        ([Shard(0)], "needs a list of 2 placements"),
        ([Shard(0, block=4), Replicate()], "needs a multiple of 4, but splits a size of 6"),
        ([Shard(1), Shard(1, block=3)], "splits a size of 3 or 2"),
        ([Partial(), Partial("max")], "which axis is reduced first"),
    ],
)
def test_bad_placements_say_what_would_work(placements, words):
    with pytest.raises(LayoutError, match=words):
        Layout.of(dry_mesh(2, 2), placements, [6, 5], torch.int8)


@pytest.mark.parametrize(
    ("source", "target", "steps"),
    [
        ([Partial(), Replicate()], [Replicate(), Shard(0)], [None, "all_reduce"]),
        ([Partial(), Shard(1)], [Shard(0), Replicate()], ["reduce_scatter", "all_gather"]),
        ([Shard(0), Replicate()], [Shard(1), Replicate()], ["all_to_all"]),
        ([Shard(0, order=1), Shard(0)], [Replicate(), Shard(0)], ["all_gather"]),
        ([Shard(0), Shard(0)], [Replicate(), Shard(0)], ["all_gather", "all_gather", None]),
    ],
)
def test_routes_shrink_first_and_undo_splits_from_the_inside(source, target, steps):
    layout = Layout.of(dry_mesh(2, 2), source, [8, 8], torch.int8)
    assert [step.collective for step in route(layout, layout.with_placements(target))] == steps


def test_an_axis_of_one_rank_costs_nothing():
    layout = Layout.of(dry_mesh(1, 4), [Shard(0), Shard(0)], [8], torch.int8)
    assert route(layout, layout.with_placements([Partial(), Shard(0)])) == ()


def test_a_reshape_keeps_the_factors_that_both_shapes_have():
    assert common_factors((6, 4), (2, 12)) == (
        [["f0", "f1"], ["f2"]],
        [["f0"], ["f1", "f2"]],
        {"f0": 2, "f1": 3, "f2": 4},
    )
    before, after, sizes = common_factors((20, 8), (16, 10))
    assert [sizes[name] for name in before[0] if name in after[0]] == [4]


def test_the_notation_broadcasts_and_places_factors():
    bound = bind(factors("*pre n *post, n -> *pre *post", at={"n": -2}), [(2, 3, 4), (1,)])
    assert bound.inputs == [((("pre.0",),), (("n",),), (("post.0",),)), ((),)]
    assert bound.sizes == {"pre.0": 2, "n": 3, "post.0": 4}
    with pytest.raises(Mismatch):
        bind(factors("a, a -> a"), [(2,), (3,)])
    for text, words in [
        ("a b", "a rule reads like"),
        ("*a n *b -> n", "needs at="),
        ("(a b) -> a", "must give sizes="),
    ]:
        with pytest.raises(ValueError, match=words):
            bind(factors(text), [(4,)])


def test_the_random_kernel_is_given_each_local_elements_place_in_the_whole():
    mesh, rng = dry_mesh(2, 3, rank=4), random.Random(1)
    for _ in range(100):
        places = torch.arange(24 * 12 * 5).view(24, 12, 5).permute(rng.sample(range(3), 3))
        layout = Layout.of(
            mesh, random_placements(mesh, places.shape, rng, False), places.shape, int_ := torch.int64, places.stride()
        )
        got = torch.full(layout.local_shape, -1, dtype=int_)
        for index, box in boxes(layout):
            counts, steps = zip(*box.levels, strict=True)
            view = got[index].permute(sorted(range(3), key=lambda dim: -places.stride(dim)))
            view.copy_(torch.arange(places.numel()).as_strided(counts, steps, box.start).reshape(view.shape))
        for dim, runs in enumerate(layout.ranges()):
            places = places.index_select(dim, torch.tensor(flat(runs), dtype=int_))
        assert torch.equal(got, places)


def test_a_draw_too_large_for_32_bit_offsets_is_halved():
    todo, offset = launches(0, 2**30, torch.float32, "normal", 2**18, 0)
    assert [(launch.start, launch.stop, launch.offset) for launch in todo] == [(0, 2**29, 4096), (2**29, 2**30, 6144)]
    assert offset == 8192
