"""Who gets which matrix and which boxes travel, without ranks."""

import itertools
import math
from collections import Counter

import pytest
import torch

from shardmesh import collectives
from shardmesh.dtensor import Replicate, Shard, init_device_mesh
from shardmesh.dtensor.layout import Layout
from shardmesh.parallel.optim.boxes import boxes_of, shape_of
from shardmesh.parallel.optim.dealing import Pile, deal
from shardmesh.parallel.optim.planning import plan_step
from shardmesh.parallel.optim.teams import Kind

BUCKET = 2**28
LLAMA_LAYER = {(4096, 4096): 2, (1024, 4096): 2, (14336, 4096): 2, (4096, 14336): 1}


def dry_mesh(*shape):
    collectives.init("dry", rank=0, world_size=math.prod(shape))
    return init_device_mesh("cpu", shape)


def kind_of(mesh, shape, *placements):
    layout = Layout.of(mesh, placements, shape, torch.float32)
    return Kind(layout, shape, len(shape) == 3, torch.float32, mesh.device, 0, 5)


def llama(mesh, layers, *placements):
    return tuple((kind_of(mesh, shape, *placements), layers * count) for shape, count in LLAMA_LAYER.items())


@pytest.mark.parametrize(("workers", "limit"), [(1, 50), (3, 0), (4, 35), (7, 1000), (64, 20)])
def test_a_deal_is_complete_balanced_after_each_round_and_bounded(workers, limit):
    piles = [Pile(9, 10, 5), Pile(5, 100, 30), Pile(0, 7, 7), Pile(40, 1, 2)]
    dealt, loads = Counter(), [0] * workers
    for hands in deal(piles, workers, limit):
        for worker, hand in hands.items():
            dealt += hand
            loads[worker] += sum(piles[index].flops * count for index, count in hand.items())
            assert hand.total() == 1 or sum(piles[index].nbytes * count for index, count in hand.items()) <= limit
        assert max(loads) - min(loads) <= 100
    assert dealt == Counter({index: pile.matrices for index, pile in enumerate(piles)})


@pytest.mark.parametrize(
    ("shape", "placements"),
    [
        ((13, 5), (Shard(0), Shard(1))),
        ((2, 5), (Shard(0), Shard(0))),
        ((36, 2), (Shard(0, order=1), Shard(0, groups=3))),
        ((32, 3), (Shard(0, order=1), Shard(0, block=(2, 1, 1), groups=2))),
        ((8, 10), (Shard(1, groups=2), Shard(0, groups=2))),
        ((4, 5, 3), (Shard(2), Shard(1))),
    ],
    ids=str,
)
def test_boxes_put_each_element_in_its_place(shape, placements):
    layout = Layout.of(dry_mesh(3, 2), placements, shape, torch.int64)
    whole = torch.arange(2 * math.prod(shape)).view(2, *shape)
    shards, messages = [layout.ranges(at) for at in itertools.product(range(3), range(2))], []
    for shard in shards:
        part = whole
        for dim, runs in enumerate(shard, 1):
            part = part.index_select(dim, torch.tensor([index for run in runs for index in run], dtype=torch.long))
        assert part.shape[1:] == shape_of(shard)
        messages.append(torch.cat([part.flatten(), torch.tensor([-1])]))
    boxes = boxes_of(shape, 2, shards, [0, *itertools.accumulate(map(len, messages[:-1]))])
    packed, joined = torch.cat(messages), torch.full_like(whole, -2)
    for box in boxes:
        source = packed.as_strided(box.size, box.packed_stride, box.packed_offset)
        joined.as_strided(box.size, box.whole_stride, box.whole_offset).copy_(source)
    assert torch.equal(joined, whole)
    assert sum(math.prod(box.size) for box in boxes) == whole.numel()


def test_llama_is_shared_evenly_in_a_few_bounded_rounds():
    counts = llama(dry_mesh(8), 32, Shard(0))
    plans = [plan_step(counts, rank, BUCKET)[0].rounds for rank in range(8)]
    assert len(plans[0]) == 8
    for rounds in zip(*plans, strict=True):
        assert [each.from_members for each in rounds] == [*map(list, zip(*(x.to_members for x in rounds), strict=True))]
        assert all(2 * sum(each.from_members) <= BUCKET for each in rounds)
        flops = {sum(batch.matrices * batch.kind.flops for batch in each.batches) for each in rounds}
        assert len(flops) == 1


def test_a_matrix_from_1024_ranks_is_joined_by_one_copy_and_the_plan_is_kept():
    counts = llama(dry_mesh(128, 8), 126, Shard(0, order=1), Shard(0))
    (plan,) = plan_step(counts, 5, BUCKET)
    assert [[len(batch.boxes) for batch in each.batches] for each in plan.rounds] == [[1]]
    assert plan_step(counts, 5, BUCKET)[0] is plan


def test_a_rank_plans_only_its_own_experts_and_in_runs():
    mesh = dry_mesh(2, 64, 8)
    kind = kind_of(mesh, (384, 256, 512), Replicate(), Shard(1), Shard(0))
    (plan,) = plan_step(((kind, 120),), 1000, BUCKET)
    assert (len(plan.team.members), len(plan.team.replicas)) == (64, 2)
    (only,) = plan.rounds
    assert [batch.matrices for batch in only.batches] == [384 * 120 // 1024]
    assert sum(piece.shape[0] for piece in only.applied[kind]) == 120 * 384 // 8
    assert len(only.applied[kind]) < 128 + 120
