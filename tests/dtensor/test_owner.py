"""Tensors that only some ranks of an axis hold."""

import io
import itertools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from shardmesh import checkpoint
from shardmesh.dtensor import DTensor, LayoutError, Owner, Partial, Replicate, Shard
from tests.dtensor.oracle import assert_matches_one_device, collectives, place, whole
from tests.harness import on_mesh, seeded


@on_mesh(dp=2, pp=2)
def test_only_the_owners_hold_anything(mesh):
    x = place(seeded(6, 3), mesh, Shard(0), Owner(1))
    assert x.to_local().shape == ((3, 3) if mesh.get_local_rank("pp") else (0, 0))
    with collectives(broadcast=1, all_gather=1):
        assert_close(x.full_tensor(), seeded(6, 3))
    torch.save(x, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue())).placements == (Shard(0), Owner(1))


@on_mesh(dp=2, pp=2)
def test_every_move_keeps_values_and_gradients(mesh):
    along = [Owner(0), Owner(1), Owner([0, 1]), Replicate(), Shard(1), Partial()]
    for old, new, inner in itertools.product(along, along[:-1], [Shard(0), Replicate()]):
        x = place(seeded(5, 3), mesh, Shard(1) if old.is_replicate() else Shard(0), old)
        assert_matches_one_device(
            lambda x, to=(inner, new): x.redistribute(placements=to) if isinstance(x, DTensor) else x, x
        )
    with collectives(**{"recv" if mesh.get_local_rank("pp") else "send": 1}):
        place(seeded(4), mesh, Shard(0), Owner(0)).redistribute(placements=[Shard(0), Owner(1)])


@on_mesh(dp=2, pp=2)
def test_ops_run_among_the_owners(mesh):
    a, b = (place(seeded(4, 4, seed=seed), mesh, Shard(0), Owner(1)) for seed in (1, 2))
    with collectives():
        assert (a * b).t().tanh().placements == (Shard(1), Owner(1))
    other, everywhere = place(seeded(4, 4), mesh, Shard(0), Owner(0)), place(seeded(4, 4), mesh, Shard(0), Shard(1))
    for function in (torch.mm, lambda x, y: (x + y).softmax(0)[1:3].sum(), lambda x, y: torch.stack([x, y])):
        for second in (b, other, everywhere, seeded(4, 4)):
            assert_matches_one_device(function, a, second)
    assert a.sum().item() == pytest.approx(seeded(4, 4, seed=1).sum().item())
    assert_close(whole(a[a > 0]), whole(a)[whole(a) > 0])


@on_mesh(dp=2, pp=2)
def test_writes_and_draws_are_those_of_one_device(mesh):
    results = []
    for x in (place(seeded(6, 3), mesh, Shard(0), Owner(1)), seeded(6, 3)):
        torch.manual_seed(0)
        nn.init.trunc_normal_(x)
        x[4].zero_()
        x.add_(torch.randn_like(x)).mul_(seeded(3))
        results.append([x, seeded(6, 3).add_(x), torch.rand(2)])
    assert_close(whole(results[0]), results[1])


@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str)
@on_mesh(dp=2, pp=2)
def test_clipping_and_a_step(mesh, options):
    homes = [(Shard(0), Owner(0)), (Shard(0), Owner(1)), (Shard(0), Owner([0, 1])), (Replicate(), Owner(1))]
    values = [seeded(shape, seed=at) for at, shape in enumerate([(5, 3), (4,), (3, 2), ()])]
    results = []
    for placed in (lambda x, home: place(x, mesh, *home), lambda x, _: x.clone()):
        parameters = [nn.Parameter(placed(x, home)) for x, home in zip(values, homes, strict=True)]
        for parameter, x, home in zip(parameters, values, homes, strict=True):
            parameter.grad = placed(x.cos(), home)
        norm = nn.utils.clip_grad_norm_(parameters, 0.5, foreach=options.get("foreach"))
        with collectives():
            torch.optim.AdamW(parameters, **options).step()
        with torch.no_grad():
            torch._foreach_lerp_(parameters, values, 0.5)
        results.append([norm, *parameters])
    assert_close(whole(results[0]), results[1])


@on_mesh(dp=2, pp=2)
def test_a_checkpoint_moves_between_owners(mesh, tmp_path):
    values = {"matrix": seeded(5, 3), "scalar": seeded(()), "tied": seeded(4)}
    saved = [(Shard(0), Owner(1)), (Replicate(), Owner(1)), (Shard(0), Owner([0, 1]))]
    loaded = [(Shard(1), Owner(0)), (Replicate(), Owner(0)), (Replicate(), Shard(0))]
    state = {name: place(x, mesh, *home) for (name, x), home in zip(values.items(), saved, strict=True)}
    checkpoint.save(state, checkpoint_id=tmp_path)
    state = {name: place(x * 0, mesh, *home) for (name, x), home in zip(values.items(), loaded, strict=True)}
    checkpoint.load(state, checkpoint_id=tmp_path)
    assert_close(whole(state), values)


@on_mesh(dp=2, pp=2)
def test_owners_that_do_not_fit_are_refused(mesh):
    for placements in ([Replicate(), Owner(2)], [Owner(0), Owner(0)]):
        with pytest.raises(LayoutError, match="one axis may have an Owner"):
            place(seeded(4), mesh, *placements)
    with pytest.raises(LayoutError, match="needs the global shape"):
        DTensor.from_local(seeded(4), mesh, [Replicate(), Owner(0)])
    with pytest.raises(LayoutError, match="Owner takes a place"):
        Owner([])
