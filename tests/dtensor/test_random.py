import pytest
import torch
import torch.nn.functional as F
from torch import nn

from shardmesh import collectives as job
from shardmesh import dtensor
from shardmesh.dtensor import Partial, Replicate, Shard, strict
from shardmesh.dtensor.random import philox
from tests.dtensor.oracle import collectives, place, whole
from tests.harness import on_mesh, seeded

LAYOUTS = [
    (Shard(0), Shard(1)),
    (Shard(0, order=1), Shard(0, groups=3)),
    (Replicate(), Shard(1, block=(2, 1, 1))),
    (Partial(), Shard(0)),
]
LOCAL = {
    "uniform_": lambda x, **g: x.uniform_(-2, 3, **g),
    "normal_": lambda x, **g: x.normal_(1, 0.5, **g),
    "bernoulli_": lambda x, **g: x.bernoulli_(0.3, **g),
    "exponential_": lambda x, **g: x.exponential_(2, **g),
    "geometric_": lambda x, **g: x.geometric_(0.3, **g),
    "cauchy_": lambda x, **g: x.cauchy_(**g),
    "log_normal_": lambda x, **g: x.log_normal_(**g),
    "random_": lambda x, **g: x.random_(3, 9, **g),
    "rand_like": lambda x, **g: torch.rand_like(x, **g),
    "randn_like": lambda x, **g: torch.randn_like(x.T, dtype=torch.float64, **g),
    "randint_like": lambda x, **g: torch.randint_like(x, 7, **g),
    "dropout": lambda x, **g: F.dropout(x, 0.3),
    "native_dropout": lambda x, **g: torch.native_dropout(x.T, 0.1, True)[0],
    "alpha_dropout": lambda x, **g: F.alpha_dropout(x, 0.3, True),
    "kaiming_uniform_": nn.init.kaiming_uniform_,
    "kaiming_normal_": nn.init.kaiming_normal_,
    "xavier_uniform_": nn.init.xavier_uniform_,
    "xavier_normal_": nn.init.xavier_normal_,
}
COMMUNICATING = {
    "trunc_normal_": nn.init.trunc_normal_,
    "orthogonal_": nn.init.orthogonal_,
    "sparse_": lambda x, **g: nn.init.sparse_(x, 0.3, **g),
    "eye_": lambda x, **g: nn.init.eye_(x),
    "dirac_": lambda x, **g: nn.init.dirac_(x.view(9, 4, 3)),
    "a_slice": lambda x, **g: x[2:7, 1:].normal_(**g)._base,
    "bernoulli": lambda x, **g: torch.bernoulli(x.sigmoid(), **g),
    "normal": lambda x, **g: torch.normal(x, x.abs(), **g),
    "multinomial": lambda x, **g: torch.multinomial(x.abs(), 2, **g),
    "poisson": lambda x, **g: torch.poisson(x.abs(), **g),
    "dropout1d": lambda x, **g: F.dropout1d(x, 0.5),
    "rrelu": lambda x, **g: F.rrelu(x, training=True),
}


def check_draw(mesh, draw, placements, own_generator):
    sides = []
    for x in (place(seeded(9, 12), mesh, *placements), seeded(9, 12)):
        torch.manual_seed(5)
        given = {"generator": torch.Generator(mesh.device).manual_seed(6)} if own_generator else {}
        sides.append((whole(draw(x, **given)), torch.rand(3, **given)))
    exact = {} if Partial() in placements else {"rtol": 0, "atol": 0}  # Scaling a sum's terms rounds each of them.
    torch.testing.assert_close(*sides, **exact, msg=lambda text: f"{placements}: {text}")


@pytest.mark.filterwarnings("ignore::shardmesh.dtensor.GatherWarning")
@pytest.mark.parametrize("name", [*LOCAL, *COMMUNICATING])
@on_mesh(a=2, b=2)
def test_a_draw_has_one_devices_values_and_advances_the_generator_alike(mesh, name):
    for index, placements in enumerate(LAYOUTS):
        check_draw(mesh, (LOCAL | COMMUNICATING)[name], placements, own_generator=index % 2)
    if name in LOCAL:
        with strict(), collectives():
            LOCAL[name](place(seeded(9, 12), mesh, Shard(0), Shard(1)))


@on_mesh(tp=2)
def test_ranks_seeded_differently_are_told_so(mesh):
    x = dtensor.empty(4, device_mesh=mesh)
    torch.manual_seed(mesh.get_rank())
    with pytest.raises(RuntimeError, match=r"seeds are \[0, 1\].*manual_seed"):
        x.normal_()
    with pytest.raises(ValueError, match=r"they gave \[0, 1\]"):
        dtensor.manual_seed(mesh.get_rank(), mesh)
    dtensor.manual_seed(3, mesh)
    assert torch.equal(x.normal_().full_tensor(), torch.randn(4, generator=torch.Generator(mesh.device).manual_seed(3)))


@on_mesh(tp=2)
def test_ranks_that_nobody_seeded_agree_on_a_seed(mesh):
    torch.seed()
    assert (
        len({tuple(values) for values in mesh.group().exchange(dtensor.randn(4, device_mesh=mesh).to_local().tolist())})
        == 1
    )


needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DRAWS = {
    "uniform": lambda x: x.uniform_(-0.02, 0.07),
    "normal": lambda x: x.normal_(0.1, 0.02),
    "dropout": lambda x: F.dropout(x, 0.1),
}


def part_of(x, layout):
    for dim, runs in enumerate(layout.ranges()):
        x = torch.cat([x.narrow(dim, run.start, len(run)) for run in runs], dim)
    return x


def one_rank_of_six():
    job.init(backend="dry", rank=4, world_size=6)
    return dtensor.init_device_mesh("cuda", (2, 3))


def check_kernel(kind, sharded, stock):
    sides = []
    for tensor in (sharded, stock):
        torch.manual_seed(2**63 + 11)
        sides.append((DRAWS[kind](tensor), torch.rand(2, device="cuda")))
    assert torch.equal(sides[0][0].to_local(), part_of(sides[1][0], sharded._layout))
    assert torch.equal(sides[0][1], sides[1][1])


@needs_a_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("kind", DRAWS)
def test_the_cuda_kernel_is_bit_equal_to_torch(kind, dtype):
    mesh = one_rank_of_six()
    for shape in ((1536, 2048), (1533, 1021), (1533, 1022), (9, 12)):
        x = torch.randn(shape, dtype=dtype, device="cuda")
        assert philox._is_faithful(kind, dtype, philox._width(kind, dtype, x.numel()), x.device)
        for placements in ([Shard(0), Shard(1)], [Shard(0, order=1), Shard(0, groups=3)]):
            check_kernel(kind, place(x, mesh, *placements), x.clone())
            check_kernel(kind, place(x, mesh, *placements).T, x.clone().T)


@needs_a_gpu
@pytest.mark.parametrize("kind", DRAWS)
def test_the_cuda_kernel_needs_only_the_shards_memory_past_32_bit_offsets(kind):
    mesh = one_rank_of_six()
    DRAWS[kind](dtensor.ones(8, 12, device_mesh=mesh, placements=[Shard(0), Shard(1)]))
    sharded = dtensor.ones(40_000, 15_000, device_mesh=mesh, placements=[Shard(1), Shard(0)])
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    DRAWS[kind](sharded)
    extra = (torch.cuda.max_memory_allocated() - before) / sharded.to_local().nbytes
    assert extra < (1.3 if kind == "dropout" else 0.01)  # Dropout returns a new tensor and a mask.
    check_kernel(kind, sharded.fill_(1), torch.ones(sharded.shape, device="cuda"))
