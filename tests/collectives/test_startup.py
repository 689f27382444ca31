"""Finding a rank's place and device, and jobs that live in one process."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist

from shardmesh import collectives
from shardmesh.collectives.job.environment import RankInfo, find_rank_info, find_timeout
from shardmesh.collectives.names import name_of, parse_name, span

SLURM = {"SLURM_PROCID": "5", "SLURM_NTASKS": "8", "SLURM_LOCALID": "1"}
SRUN = {**SLURM, "SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_NUM_NODES": "2"}
TORCHRUN = {"RANK": "2", "WORLD_SIZE": "4", "LOCAL_RANK": "2", "LOCAL_WORLD_SIZE": "4"}
MPICH = {"PMI_RANK": "3", "PMI_SIZE": "4", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"}
OPEN_MPI = {
    f"OMPI_COMM_WORLD_{name}": "2" if "SIZE" in name else "1" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
}


@pytest.mark.parametrize(
    ("env", "place"),
    [
        ({}, RankInfo()),
        (SLURM, RankInfo()),
        (TORCHRUN, RankInfo(2, 4, 2, one_node=True, mpi=False)),
        (SRUN | TORCHRUN | {"PMIX_RANK": "5"}, RankInfo(2, 4, 2, one_node=True, mpi=False)),
        (SRUN, RankInfo(5, 8, 1, one_node=False, mpi=False)),
        (SRUN | {"SLURM_STEP_NUM_NODES": "1"}, RankInfo(5, 8, 1, one_node=True, mpi=False)),
        (SRUN | {"PMIX_RANK": "5"}, RankInfo(5, 8, 1, one_node=False, mpi=True)),
        (SRUN | {"PMI_RANK": "5", "PMI_SIZE": "8"}, RankInfo(5, 8, 1, one_node=False, mpi=True)),
        (SRUN | MPICH | {"SLURM_LOCALID": "0"}, RankInfo(3, 4, 1, one_node=False, mpi=True)),
        (OPEN_MPI, RankInfo(1, 2, 1, one_node=True, mpi=True)),
    ],
)
def test_the_innermost_launcher_gives_the_place(env, place):
    assert find_rank_info(env) == place


@pytest.mark.parametrize("env", [{"RANK": "4", "WORLD_SIZE": "4"}, {"RANK": "first", "WORLD_SIZE": "4"}])
def test_a_bad_variable_is_named(env):
    with pytest.raises(ValueError, match="RANK"):
        find_rank_info(env)


@pytest.mark.parametrize("text", ["soon", "0", "-1", "nan"])
def test_a_bad_timeout_is_named(text):
    with pytest.raises(ValueError, match="SHARDMESH_TIMEOUT"):
        find_timeout({"SHARDMESH_TIMEOUT": text})


@pytest.fixture
def chosen_gpus(monkeypatch):
    chosen = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    for name, value in {"RANK": "10", "WORLD_SIZE": "16", "LOCAL_RANK": "2"}.items():
        monkeypatch.setenv(name, value)
    return chosen


def test_local_rank_picks_the_gpu(chosen_gpus):
    assert collectives.local_device("cuda") == torch.device("cuda", 2)
    assert chosen_gpus == [2]


def test_more_ranks_than_gpus_is_an_error_unless_they_share(chosen_gpus, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "5")
    with pytest.raises(RuntimeError, match=r"local rank 5 has no GPU of its own: this node shows 4.*--share-gpu"):
        collectives.local_device("cuda")
    monkeypatch.setenv("SHARDMESH_SHARE_GPU", "1")
    assert collectives.local_device("cuda") == torch.device("cuda", 1)


def test_plain_python_is_a_job_of_one_rank():
    world = collectives.world()
    assert (world.ranks, dist.get_rank(), dist.get_world_size()) == ((0,), 0, 1)
    assert collectives.init() is world
    dist.all_reduce(x := torch.ones(2))
    assert x.tolist() == [1, 1]
    assert world.exchange((1, "a")) == [[1, "a"]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"backend": "ucc"}, "one of"), ({"rank": 2, "world_size": 2}, "rank=2"), ({"timeout": 0}, "positive")],
)
def test_bad_arguments_start_nothing(arguments, message):
    with pytest.raises(ValueError, match=message):
        collectives.init(**arguments)
    assert not collectives.is_initialized()


def test_a_rank_with_no_way_to_find_the_others_says_so():
    with pytest.raises(RuntimeError, match="MASTER_ADDR"):
        collectives.init(rank=1, world_size=2)


def test_a_dry_rank_writes_every_output_from_its_own_data():
    world = collectives.init("dry", rank=2, world_size=4)
    assert (world.backend_name("cuda"), dist.get_rank(), dist.get_world_size()) == ("dry", 2, 4)
    x = torch.arange(8.0)

    def result(count, call):
        call(out := torch.full((count,), torch.nan))
        return out.tolist()

    assert result(8, lambda out: world.all_gather(out, x[:2])) == [0, 1] * 4
    assert result(5, lambda out: world.all_gather(out, x[4:6], [1, 0, 2, 2])) == [4, 4, 5, 5, 4]
    assert result(2, lambda out: world.all_gather(out, x[:0], [1, 1, 0, 0])) == [0, 0]
    assert result(2, lambda out: world.reduce_scatter(out, x)) == [4, 5]
    assert result(2, lambda out: world.reduce_scatter_many([out], [x], "avg")) == [4, 5]
    assert result(8, lambda out: world.all_to_all(out, x)) == x.tolist()
    assert result(2, lambda out: world.scatter(out, None)) == result(2, lambda out: world.recv(out, 0)) == [0, 0]
    world.all_gather_many([x], [x[4:6]])
    assert x.tolist() == [4, 5] * 4


def test_groups_are_referred_to_by_name():
    world = collectives.init("dry", rank=5, world_size=4096)
    for ranks in (range(4096), range(5, 4096, 8), range(9, 0, -1), (5, 1, 3), (0, 1, 2, 3, 5)):
        for group in (world.subgroup(ranks), world.subgroup(ranks).channel("saving")):
            assert len(group.name) < 30
            assert pickle.loads(pickle.dumps(group)) is copy.deepcopy(group) is group
    assert parse_name(name_of((3, 1), "/a]b")) == ((3, 1), "/a]b")
    assert (span([4]), span([5, 0, 2, 1])) == ("rank 4", "ranks 0-2, 5")


def test_autograd_keeps_to_one_thread_until_the_job_is_left():
    collectives.init("dry", rank=0, world_size=2)
    collectives.init("dry", rank=0, world_size=4)
    assert not torch.autograd.is_multithreading_enabled()
    collectives.shutdown()
    assert torch.autograd.is_multithreading_enabled()
