import math
import random

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from shardmesh import dtensor
from shardmesh.dtensor import DTensor, LayoutError, Partial, Replicate, Shard, distribute_module, distribute_tensor
from tests.dtensor.oracle import assert_matches_one_device, collectives, place, random_placements, whole
from tests.harness import on_mesh, seeded


def my_part(x, layout):
    for dim, runs in enumerate(layout.ranges()):
        x = x.index_select(dim, torch.tensor([index for run in runs for index in run], dtype=torch.int64))
    return x


def check_random_pairs(mesh, count):
    rng = random.Random(0)
    for _ in range(count):
        x = seeded(rng.choice([(12, 8), (5, 24), (1, 3), (0, 4), (6, 2, 4)])).transpose(0, rng.randrange(2))
        source, target = (random_placements(mesh, x.shape, rng) for _ in range(2))

        def there(x, target=target):
            return (x.redistribute(mesh, target) if isinstance(x, DTensor) else x).sin()

        moved = place(x, mesh, *source).redistribute(mesh, target)
        assert moved.placements == moved._layout.with_placements(target).placements
        assert torch.equal(moved.full_tensor(), x)
        assert Partial() in target or torch.equal(moved.to_local(), my_part(x, moved._layout))
        assert_matches_one_device(there, place(x, mesh, *source), second_order=True)


@on_mesh(a=2, b=2)
def test_any_layout_reaches_any_other_on_a_grid(mesh):
    check_random_pairs(mesh, 12 if mesh.device_type == "cuda" else 60)


@on_mesh(a=3, backends=["gloo", "mpi"])
def test_any_layout_reaches_any_other_on_a_line(mesh):
    check_random_pairs(mesh, 40)


@pytest.mark.parametrize(
    ("source", "target", "forward", "backward"),
    [
        (Shard(0), Replicate(), {"all_gather": 1}, {}),
        (Replicate(), Shard(1), {}, {"all_gather": 1}),
        (Shard(0), Shard(1), {"all_to_all": 1}, {"all_to_all": 1}),
        (Partial(), Replicate(), {"all_reduce": 1}, {}),
        (Partial(), Shard(1, groups=2), {"reduce_scatter": 1}, {"all_gather": 1}),
        (Replicate(), Partial(), {}, {}),
    ],
    ids=str,
)
@on_mesh(tp=4)
def test_each_change_is_the_collective_that_one_would_write(mesh, source, target, forward, backward):
    x = place(seeded(5, 6).requires_grad_(), mesh, source)
    with collectives(**forward):
        out = x.redistribute(mesh, [target]).to_local()
    with collectives(**backward):
        out.sum().backward()
    assert torch.equal(x.grad.full_tensor(), torch.ones(5, 6))


@pytest.mark.parametrize(
    ("op", "reduce"),
    [("sum", torch.sum), ("avg", torch.mean), ("max", torch.amax), ("min", torch.amin), ("product", torch.prod)],
)
@on_mesh(a=2, b=2)
def test_every_pending_reduction_has_its_value_and_its_gradient(mesh, op, reduce):
    terms = seeded(4, 3, 5).requires_grad_()
    mine = terms[mesh.get_rank()].detach().requires_grad_()
    got, want = DTensor.from_local(mine, mesh, [Partial(op)] * 2), reduce(terms, 0)
    assert got.placements == (Partial(op),) * 2
    assert_close(got.redistribute(mesh, [Shard(1), Partial()]).full_tensor(), want)
    got.full_tensor().square().sum().backward()
    want.square().sum().backward()
    assert_close(mine.grad, terms.grad[mesh.get_rank()])
    assert torch.equal(distribute_tensor(want.detach(), mesh, [Partial(op)] * 2).full_tensor(), want)


@on_mesh(tp=4)
def test_a_nan_on_one_rank_survives_a_max(mesh):
    for rank in range(4):
        x = torch.arange(8.0).index_fill(0, torch.tensor([2 * rank]), math.nan)
        assert place(x, mesh, Shard(0)).max().full_tensor().isnan()
        assert place(x, mesh, Shard(0)).argmin().item() == 2 * rank


@on_mesh(tp=4)
def test_a_replica_used_differently_on_each_rank_has_a_pending_gradient(mesh):
    weight, batch = seeded(3).requires_grad_(), seeded(4, 3, seed=1)
    sharded = place(weight, mesh, Replicate())
    (sharded.to_local(grad_placements=[Partial()]) * batch[mesh.get_rank()]).sum().backward()
    assert_close(sharded.grad.full_tensor(), batch.sum(0))
    sharded = place(weight, mesh, Shard(0))
    (sharded.full_tensor(grad_placements=[Partial()]) * batch[mesh.get_rank()]).sum().backward()
    assert sharded.grad.placements == (Shard(0),)
    assert_close(sharded.grad.full_tensor(), batch.sum(0))


@on_mesh(tp=2)
def test_a_redistribution_can_communicate_in_other_dtypes(mesh):
    x = place(seeded(4, 3).requires_grad_(), mesh, Shard(0))
    out = x.redistribute(mesh, [Replicate()], forward_dtype=torch.bfloat16, backward_dtype=torch.float16)
    out.to_local().sum().backward()
    assert torch.equal(out.to_local(), seeded(4, 3).bfloat16())
    assert torch.equal(x.grad.full_tensor(), torch.ones(4, 3))


@on_mesh(tp=4)
def test_from_local_finds_or_checks_uneven_shapes(mesh):
    x, rank = seeded(5, 3), mesh.get_rank()
    mine = x[2 * rank : 2 * rank + 2]
    assert torch.equal(DTensor.from_local(mine, mesh, [Shard(0)], run_check=True).full_tensor(), x)
    assert torch.equal(DTensor.from_local(mine, mesh, [Shard(0)], shape=(5, 3), stride=(3, 1)).full_tensor(), x)
    assert torch.equal(DTensor.from_local(x + rank, mesh, run_check=True).to_local(), x)
    with pytest.raises(LayoutError, match=r"splits \(6, 3\) into .* but the ranks hold"):
        DTensor.from_local(x[:rank], mesh, [Shard(0)], run_check=True)
    with pytest.raises(LayoutError, match=r"holds \(1, 3\) of a tensor of shape \(4, 3\)"):
        DTensor.from_local(x, mesh, [Shard(0)], shape=(4, 3))


@on_mesh(tp=2)
def test_from_local_keeps_the_strides_and_the_memory_of_its_input(mesh):
    x = seeded(4, 6, 2)
    for view in (lambda x: x.transpose(0, 2), lambda x: x[:, :, :1], lambda x: x[:1].expand(3, -1, -1)):
        mine = view(x.chunk(2, 1)[mesh.get_rank()].contiguous())
        sharded = DTensor.from_local(mine, mesh, [Shard(1)])
        assert sharded.to_local().data_ptr() == mine.data_ptr()
        assert torch.equal(sharded.flatten().full_tensor(), view(x).flatten())


@on_mesh(a=2, b=2)
def test_distribute_tensor_takes_one_ranks_values_into_its_own_memory(mesh):
    mine = seeded(3, 4, seed=mesh.get_rank())
    for source, rank in ((0, 0), (1, 3)):
        sharded = distribute_tensor(mine, mesh, [Replicate(), Shard(0)], src_data_rank=source)
        assert torch.equal(sharded.full_tensor(), seeded(3, 4, seed=rank))
    with collectives():
        distribute_tensor(mine, mesh, src_data_rank=None).zero_()
    assert torch.equal(mine, seeded(3, 4, seed=mesh.get_rank()))
    with pytest.raises(LayoutError, match="out of range"):
        distribute_tensor(mine, mesh, [Shard(2), Replicate()])
    with pytest.raises(LayoutError, match="already a DTensor"):
        distribute_tensor(sharded, mesh)
    with pytest.raises(LayoutError, match="different meshes"):
        place(mine, mesh["a"], Shard(0)) + place(mine, mesh["b"], Shard(0))
    with pytest.raises(LayoutError, match="counts as replicated"):
        DTensor.from_local(mine, mesh["a"], [Shard(0)]) + place(seeded(6, 4), mesh, Shard(0), Shard(1))


@on_mesh(a=2, b=2)
def test_a_tensor_on_a_slice_of_the_mesh_joins_an_op(mesh):
    x, y = seeded(5, 3).requires_grad_(), seeded(3, 7, seed=1).requires_grad_()
    small = place(x.detach(), mesh["a"], Shard(0)).requires_grad_()
    large = place(y.detach(), mesh, Shard(1), Shard(0)).requires_grad_()
    torch.testing.assert_close((small @ large).full_tensor(), x @ y)
    (small @ large).square().sum().backward(), (x @ y).square().sum().backward()
    torch.testing.assert_close([small.grad.full_tensor(), large.grad.full_tensor()], [x.grad, y.grad])
    assert small.grad.device_mesh == mesh["a"]
    written = place(torch.zeros(3, 7), mesh["b"], Shard(1)).copy_(large.detach())
    assert written.device_mesh == mesh["b"] and torch.equal(written.full_tensor(), y)


@on_mesh(tp=2)
def test_distribute_module_keeps_ties_and_frozen_weights(mesh):
    def partition(name, module, mesh):
        if name == "0":
            module.weight = nn.Parameter(distribute_tensor(module.weight, mesh, [Shard(0)]))

    model, x = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3).requires_grad_(False), nn.Linear(3, 3)), seeded(5, 3)
    model[2].weight = model[0].weight
    want = model(x)
    distribute_module(
        model, mesh, partition, lambda _, args, mesh: place(args[0], mesh, Shard(0)), lambda _, out, __: whole(out)
    )
    assert model[2].weight is model[0].weight
    assert not model[1].weight.requires_grad
    assert all(isinstance(value, DTensor) for value in model.state_dict().values())
    assert_close(model(x), want)


@pytest.mark.parametrize("name", ["zeros", "ones", "rand", "randn", "full"])
@on_mesh(a=2, b=2)
def test_factories_give_what_torchs_give(mesh, name):
    for placements in ([Shard(0), Shard(1)], [Partial(), Shard(0)], None):
        args = ((5, 7), 3) if name == "full" else (5, 7)
        torch.manual_seed(3)
        with collectives():
            got = getattr(dtensor, name)(*args, device_mesh=mesh, placements=placements)
        torch.manual_seed(3)
        assert_close(got.full_tensor(), getattr(torch, name)(*args), rtol=0, atol=0)
    assert dtensor.empty([5, 7], device_mesh=mesh, dtype=torch.float64, requires_grad=True).requires_grad
