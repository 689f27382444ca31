"""Saving under one layout and loading under another, on real ranks."""

import math
import random

import pytest
import safetensors.torch
import torch

from shardmesh.checkpoint import CheckpointError, async_save, load, save
from shardmesh.dtensor import DeviceMesh, DTensor, Partial, Replicate, Shard, distribute_tensor
from shardmesh.dtensor.layout import Layout
from shardmesh.dtensor.placements import LayoutError
from shardmesh.dtensor.tensor import wrap
from tests.checkpoint.common import assert_same, contents, data_files, flip_data
from tests.harness import on_mesh, seeded

MESHES = [[0, 1, 2, 3], [3, 1, 0, 2], [[0, 1], [2, 3]], [[0, 2], [1, 3]], [[[0], [1]], [[2], [3]]]]


def random_layout(chance, device_type, shape, dtype):
    while True:
        mesh = DeviceMesh(device_type, chance.choice(MESHES), mesh_dim_names=None)
        placements = [
            Shard(
                chance.randrange(len(shape)),
                block=chance.choice([1, 1, 2, 3]),
                groups=chance.choice([1, 1, 2, 3]),
                order=chance.randrange(2),
            )
            if shape and chance.random() < 0.75
            else Replicate()
            for _ in range(mesh.ndim)
        ]
        try:
            return Layout.of(mesh, placements, shape, dtype)
        except LayoutError:
            continue


def part_of(tensor, layout):
    for dim, runs in enumerate(layout.ranges()):
        tensor = tensor.index_select(dim, torch.cat([torch.arange(run.start, run.stop) for run in (range(0), *runs)]))
    return tensor.clone()


@pytest.mark.parametrize("seed", range(3))
@on_mesh(all=4)
def test_any_layout_loads_as_any_other_and_whole(mesh, tmp_path, seed):
    chance = random.Random(seed)
    wholes, saved, back = {}, {}, {}
    for number in range(120):
        shape = [chance.choice([0, 1, 2, 5, 6, 12, 18]) for _ in range(chance.randrange(4))]
        if number % 40 == 0:
            # Rows of many checksum blocks, so that reads start and stop inside blocks and skip whole ones.
            shape = chance.choice([[6, 300_006], [300_006, 6], [2, 6, 120_000]])
        dtype = chance.choice([torch.float32, torch.bfloat16, torch.int64, torch.complex128])
        key = f"t{number}"
        wholes[key] = seeded(shape, seed=number, dtype=dtype)
        source, target = (random_layout(chance, mesh.device_type, shape, dtype) for _ in range(2))
        saved[key] = wrap(part_of(wholes[key], source), source)
        back[key] = wrap(torch.zeros(target.local_shape, dtype=dtype), target)
    if seed:
        save(saved, checkpoint_id=tmp_path)
    else:
        async_save(saved, checkpoint_id=tmp_path).result()
    load(back, checkpoint_id=tmp_path)
    for key, tensor in back.items():
        assert_same(tensor._local_tensor, part_of(wholes[key], tensor._layout), key)
    alone = {}
    load(alone, checkpoint_id=tmp_path, no_dist=True)
    assert_same(alone, wholes)


@on_mesh(dp=2, tp=2, backends=("gloo", "mpi", "nccl"))
def test_a_fused_grouped_query_weight_comes_back_as_the_original(mesh, tmp_path):
    weight = seeded(3 * (4 + 2 + 2), 5)
    fused = distribute_tensor(weight, mesh, [Shard(0, order=1), Shard(0, block=(4, 2, 2))])
    save({"qkv": fused, "tied": fused.detach()}, checkpoint_id=tmp_path)
    back = {"qkv": torch.zeros_like(weight), "tied": distribute_tensor(weight * 0, mesh["tp"], [Shard(1)])}
    load(back, checkpoint_id=tmp_path)
    assert_same(back, {"qkv": weight, "tied": weight})
    assert sum(stored_elements(tmp_path)) == weight.numel()


def stored_elements(folder):
    files = [safetensors.torch.load_file(file) for file in data_files(folder)]
    return [sum(t.numel() for t in file.values() if t.is_floating_point()) for file in files]


@pytest.mark.parametrize("shapes", [[(20, 10)] * 8, [(1024, 4096)]], ids=["many", "one-large"])
@pytest.mark.parametrize("kind", ["plain", "replicated", "hybrid", "sliced-mesh"])
@on_mesh(dp=2, tp=2)
def test_a_replica_is_written_once_and_the_ranks_share_the_work(mesh, tmp_path, kind, shapes):
    place = {
        "plain": lambda t: t,
        "replicated": lambda t: DTensor.from_local(t, mesh, [Replicate(), Replicate()]),
        "hybrid": lambda t: distribute_tensor(t, mesh, [Replicate(), Shard(0)], src_data_rank=None),
        "sliced-mesh": lambda t: distribute_tensor(t, mesh["tp"], [Shard(1)], src_data_rank=None),
    }[kind]
    wholes = {str(n): torch.arange(math.prod(shape)).view(shape).float() + n for n, shape in enumerate(shapes)}
    save({key: place(tensor) for key, tensor in wholes.items()}, checkpoint_id=tmp_path)
    assert stored_elements(tmp_path) == [sum(map(math.prod, shapes)) // 4] * 4
    back = {}
    load(back, checkpoint_id=tmp_path, no_dist=True)
    assert_same(back, wholes)


@pytest.mark.parametrize("op", ["sum", "avg", "max", "product"])
@on_mesh(all=4)
def test_a_pending_reduction_is_saved_and_loaded_by_its_value(mesh, tmp_path, op):
    terms = torch.arange(1.0, 9.0).view(4, 2)
    want = {"sum": terms.sum(0), "avg": terms.mean(0), "max": terms.amax(0), "product": terms.prod(0)}[op]
    pending = DTensor.from_local(terms[mesh.get_rank()].clone(), mesh, [Partial(op)])
    async_save({"x": pending}, checkpoint_id=tmp_path).result()
    back = {"x": DTensor.from_local(torch.full((2,), 7.0), mesh, [Partial(op)])}
    load(back, checkpoint_id=tmp_path)
    assert_same(back, {"x": want})
    assert torch.equal(pending.to_local(), terms[mesh.get_rank()])


@on_mesh(dp=2, tp=2)
def test_state_that_differs_by_rank_is_kept_by_rank(mesh, tmp_path):
    def state(rank, scale):
        return {
            "same": {"step": 5 * scale, "counts": torch.ones(3) * scale},
            "own": {
                "position": rank * scale,
                "last_differs": torch.tensor([1.0, rank == 3]) * scale,
                "ragged": torch.ones(rank) * scale,
                "expert": DTensor.from_local(torch.full((2,), rank * scale), mesh["tp"], [Shard(0)]),
                "buffer": [torch.ones(2).cpu() for _ in range(rank % 3 * scale)],
            },
        }

    rank = mesh.get_rank()
    save(state(rank, 1), checkpoint_id=tmp_path)
    back = state(rank, 0)
    load(back, checkpoint_id=tmp_path)
    assert_same(back, state(rank, 1))

    fewer = mesh.group("tp")
    same = {"same": state(rank, 0)["same"]}
    load(same, checkpoint_id=tmp_path, process_group=fewer)
    assert_same(same["same"], state(rank, 1)["same"])
    for key, value in [("position", 0), ("last_differs", torch.zeros(2)), ("expert", torch.zeros(4).long())]:
        with pytest.raises(CheckpointError, match=f"'own.{key}' differed between the 4 ranks"):
            load({"own": {key: value}}, checkpoint_id=tmp_path, process_group=fewer, strict=False)
    chosen = {"own": {"position": 0, "expert": torch.zeros(4).long()}}
    load(chosen, checkpoint_id=tmp_path, process_group=fewer, strict=False, from_rank=2)
    assert_same(chosen, {"own": {"position": 2, "expert": torch.tensor([2, 2, 3, 3])}})


@on_mesh(pp=2, tp=2)
def test_ranks_may_hold_different_keys(mesh, tmp_path):
    def stage(number, scale):
        return {
            "model": {f"layer{number}": distribute_tensor(seeded(5, 3, seed=number) * scale, mesh["tp"], [Shard(0)])}
        }

    mine = mesh.get_local_rank("pp")
    save(stage(mine, 1), checkpoint_id=tmp_path)
    other = stage(1 - mine, 0)
    load(other, checkpoint_id=tmp_path)
    assert_same(other, stage(1 - mine, 1))
    with pytest.raises(CheckpointError, match=r"it has 'model\.layer1', which the state lacks"):
        load(stage(0, 0), checkpoint_id=tmp_path)


@on_mesh(dp=2, tp=2)
def test_two_ranks_save_and_four_load(mesh, tmp_path):
    weight = seeded(7, 3)
    if mesh.get_local_rank("dp") == 1:
        half = distribute_tensor(weight, mesh["tp"], [Shard(1)])
        save({"w": half, "step": 4}, checkpoint_id=tmp_path, process_group=mesh.get_group("tp"))
    mesh.group().barrier()
    back = {"w": distribute_tensor(weight * 0, mesh, [Shard(0), Shard(0)]), "step": 0}
    load(back, checkpoint_id=tmp_path)
    assert_same(back, {"w": weight, "step": 4})


@on_mesh(all=4)
def test_one_rank_s_mistake_is_raised_on_all_and_loses_nothing(mesh, tmp_path):
    odd = mesh.get_rank() == 2
    weight = distribute_tensor(seeded(8, 3), mesh, [Shard(0)])
    pending = DTensor.from_local(torch.ones(2), mesh, [Partial()])
    save({"w": weight}, checkpoint_id=tmp_path)
    before = contents(tmp_path)
    for saver in (save, lambda *args, **named: async_save(*args, **named).result()):
        with pytest.raises(CheckpointError, match="rank 2: cannot save 'bad'"):
            saver({"w": weight, "sum": pending, "bad": object() if odd else 1}, checkpoint_id=tmp_path)
        with pytest.raises(CheckpointError, match="'w' is on a mesh of 4 ranks, but only ranks 0, 1, 3 save it"):
            saver({} if odd else {"w": weight}, checkpoint_id=tmp_path)
        with pytest.raises(CheckpointError, match=r"rank 2: saves to .*elsewhere"):
            saver({"w": weight}, checkpoint_id=tmp_path / "elsewhere" if odd else tmp_path)
    with pytest.raises(CheckpointError, match="only ranks 0 save it"):
        save({"w": weight}, checkpoint_id=tmp_path, no_dist=True)
    assert contents(tmp_path) == before

    back = {"w": torch.zeros(8, 4 if odd else 3)}
    with pytest.raises(CheckpointError, match=r"rank 2: .*'w' has shape \(8, 4\) here"):
        load(back, checkpoint_id=tmp_path)
    assert not back["w"].any()
    save({"w": weight}, checkpoint_id=tmp_path / "other")
    with pytest.raises(CheckpointError, match=r"rank 2: .*other is not the checkpoint that the first rank sees"):
        load({"w": weight}, checkpoint_id=tmp_path / "other" if odd else tmp_path)


@on_mesh(all=4)
def test_damage_that_one_rank_reads_is_raised_on_all(mesh, tmp_path):
    state = {"w": distribute_tensor(seeded(8, 3), mesh, [Shard(0)])}
    save(state, checkpoint_id=tmp_path)
    file = data_files(tmp_path)[3]
    if mesh.get_rank() == 0:
        flip_data(file)
    mesh.group().barrier()
    with pytest.raises(CheckpointError, match=f"rank 3: .*{file.name} is damaged where it holds 'w'"):
        load(state, checkpoint_id=tmp_path)
