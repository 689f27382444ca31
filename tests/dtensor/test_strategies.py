"""`register_sharding`, as programs for PyTorch use it."""

import pytest
import torch
from torch.testing import assert_close

from shardmesh import collectives
from shardmesh.dtensor import (
    LayoutError,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
    implicit_replication,
    register_sharding,
    strict,
)
from tests.harness import on_mesh, seeded


@torch.library.custom_op("strategies::product", mutates_args=())
def product(a: torch.Tensor, scale: float, b: torch.Tensor) -> torch.Tensor:
    return a @ b * scale


product.register_fake(lambda a, scale, b: a.new_empty(len(a), b.shape[1]))


@register_sharding(torch.ops.strategies.product.default)
def strategies(a, scale, b):
    assert a.ndim == len(b.shape) == 2
    if scale < 0:
        return [([Shard(1)], [Shard(0), None, Replicate()])]
    return [([Shard(0)], [Shard(0), None, Replicate()]), ([Partial()], [Shard(1), None, Shard(0)])]


@on_mesh(x=2, y=2)
def test_each_axis_takes_the_strategy_that_sends_nothing(mesh):
    a, b, sent = seeded(5, 7), seeded(7, 3, seed=1), []
    left, right = distribute_tensor(a, mesh, [Shard(0), Shard(1)]), distribute_tensor(b, mesh, [Replicate(), Shard(0)])
    with strict(), collectives.observe(sent.append):
        out = product(left, 2.0, right)
    assert not sent and out.placements == (Shard(0), Partial())
    assert_close(out.full_tensor(), a @ b * 2)
    with implicit_replication():
        assert_close(product(left, 2.0, b).full_tensor(), a @ b * 2)
    assert_close(product(a, 2.0, distribute_tensor(b, mesh, [Shard(1), Shard(1)])).full_tensor(), a @ b * 2)


@on_mesh(x=2)
def test_a_wrong_strategy_raises(mesh):
    with pytest.raises(LayoutError, match=r"gives this rank \(4, 2\), not \(2, 4\)"):
        product(distribute_tensor(seeded(4, 6), mesh, [Shard(0)]), -1.0, seeded(6, 4))
    with pytest.raises(LayoutError, match="writes to an input"):
        register_sharding(torch.ops.aten.add_.Tensor)(strategies)
