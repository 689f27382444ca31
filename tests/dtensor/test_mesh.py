import copy
import pickle

import pytest
import torch
import torch.distributed as dist

from shardmesh import collectives
from shardmesh.dtensor import DeviceMesh, LayoutError, Shard, distribute_tensor, init_device_mesh, ones
from tests.harness import on_mesh, on_ranks


@pytest.fixture
def cube():
    collectives.init(backend="dry", rank=17, world_size=24)
    return init_device_mesh("cpu", (2, 3, 4), mesh_dim_names=("pp", "dp", "tp"))


def test_a_slice_is_the_part_that_holds_this_rank(cube):
    assert cube.get_coordinate() == (1, 1, 1)
    assert cube["tp"].mesh.tolist() == [16, 17, 18, 19]
    assert cube["pp", "dp"].mesh.tolist() == [[1, 5, 9], [13, 17, 21]]
    assert cube["dp", "tp"]["dp"] == cube["dp"] != cube["tp"]
    assert cube.group("dp").ranks == (13, 17, 21)
    assert (cube.size(), cube.size(1), cube.get_local_rank("tp"), cube["dp"].get_local_rank()) == (24, 3, 1, 1)


def test_flattening_names_a_new_axis_of_the_root(cube):
    flat = cube["pp", "tp"]._flatten()
    assert flat.mesh.tolist() == [4, 5, 6, 7, 16, 17, 18, 19]
    assert cube["pp_tp"] == flat
    assert cube["dp", "pp_tp"].shape == (3, 8)
    assert flat._unflatten(0, (2, 4), ("pp", "tp")) == cube["pp", "tp"]
    assert DeviceMesh._concatenate([cube["dp"], cube["tp"]]) == cube["dp", "tp"]


def test_a_mesh_can_be_hashed_copied_and_pickled(cube):
    assert {cube["tp"]: 1}[pickle.loads(pickle.dumps(cube["tp"]))] == 1
    assert copy.deepcopy(cube) == cube


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda cube: cube["ep"], KeyError, r"no axis 'ep'.*\['pp', 'dp', 'tp'\]"),
        (lambda cube: cube["tp", "tp"], LayoutError, "overlap"),
        (lambda cube: cube.get_group(), LayoutError, "say which with mesh_dim"),
        (lambda cube: cube["dp", "tp"]._flatten("pp"), LayoutError, "already has another axis"),
        (lambda cube: init_device_mesh("cuda:0", (24,)), LayoutError, "without an index"),
        (lambda cube: init_device_mesh("cpu", 24), LayoutError, r"such as \(24,\)"),
        (lambda cube: init_device_mesh("cpu", (4, 6), mesh_dim_names=("a",)), LayoutError, "2 different names"),
        (lambda cube: init_device_mesh("cpu", (24,), backend_override={0: "gloo"}), LayoutError, "backend_override"),
        (lambda cube: DeviceMesh("cpu", [0, 24]), LayoutError, "outside this job's 0 to 23"),
        (lambda cube: DeviceMesh("cpu", [1, 1]), LayoutError, "each given once"),
        (lambda cube: ones(2, device_mesh=DeviceMesh("cpu", [0, 1])), LayoutError, "rank 17 is not in the mesh"),
        (lambda cube: ones(2), LayoutError, "no mesh was given"),
    ],
)
def test_bad_meshes_say_what_would_work(cube, make, error, words):
    with pytest.raises(error, match=words):
        make(cube)


@on_ranks(4, backends=["gloo"])
def test_a_mesh_that_does_not_match_the_job_raises_on_every_rank(group):
    with pytest.raises(LayoutError, match=r"needs 6 ranks, but this job has 4.*--nproc-per-node 6"):
        init_device_mesh("cpu", (2, 3))


@on_ranks(4, backends=["gloo"])
def test_ranks_may_come_in_any_order(group):
    with DeviceMesh("cpu", [[3, 0], [1, 2]]):
        x = distribute_tensor(torch.arange(4.0) + 10 * group.rank, placements=[Shard(0), Shard(0)])
    assert x.to_local().item() == 30 + [3, 0, 1, 2].index(group.rank)
    assert x.full_tensor().tolist() == [30, 31, 32, 33]


@on_mesh(dp=2, tp=2)
def test_torch_distributed_works_on_the_meshs_groups(mesh):
    x = torch.tensor([float(dist.get_rank())])
    dist.all_reduce(x, group=mesh.get_group("dp"))
    assert x.item() == mesh["dp"].mesh.sum().item()
    assert DeviceMesh.from_group(mesh["tp"].get_group(), mesh.device_type).mesh.tolist() == mesh["tp"].mesh.tolist()


@on_mesh(dp=2, tp=2)
def test_from_group_keeps_its_groups_and_holds_the_mesh_to_them(mesh):
    groups = [dist.new_subgroups_by_enumeration(lines)[0] for lines in ([[0, 2], [1, 3]], [[0, 1], [2, 3]])]
    made = DeviceMesh.from_group(groups, mesh.device_type, [[0, 1], [2, 3]], mesh_dim_names=("dp", "tp"))
    assert made == mesh
    assert made.get_group("dp") is groups[0]
    assert made["tp"].get_group() is groups[1]
    assert DeviceMesh.from_group(groups[0], mesh.device_type).get_group() is groups[0]
    for given, table in ((groups[::-1], [[0, 1], [2, 3]]), (groups[1], [0, 1, 2, 3]), (groups[0], [[0, 1], [2, 3]])):
        with pytest.raises(LayoutError, match=r"group for (axis 0 has the ranks|each of the 2 axes)"):
            DeviceMesh.from_group(given, mesh.device_type, table)
