"""`dp_mesh_dims`: parameters and batches that are DTensors on the whole mesh."""

import copy

import pytest
from torch import nn
from torch.testing import assert_close

from shardmesh.dtensor import Replicate, Shard, distribute_tensor
from shardmesh.parallel import DataParallelMeshDims, fully_shard
from tests.harness import on_mesh, seeded


@pytest.mark.parametrize("dims", [("a", None), (("a", "b"), None), ("b", "a"), (None, "a")], ids=str)
@on_mesh(a=2, b=2)
def test_gradients_are_the_whole_batchs(mesh, dims):
    dims, reference, x = (
        DataParallelMeshDims(*dims),
        nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 4)),
        seeded(8, 5),
    )
    model, is_data = copy.deepcopy(reference), "b" in (*dims.shard_names, *dims.replicate_names)
    for layer, dim in ((model[0], 0), (model[2], 1)):
        along_b = Replicate() if is_data else Shard(dim)
        layer.weight = nn.Parameter(distribute_tensor(layer.weight, mesh, [Replicate(), along_b]))
        layer.bias = nn.Parameter(distribute_tensor(layer.bias, mesh, [Replicate(), Replicate()]))
    for module in (model[0], model):
        fully_shard(module, mesh=mesh, dp_mesh_dims=dims)
    assert model[0].weight.to_local().numel() <= 30 // 2
    batch = distribute_tensor(x, mesh, [Shard(0), Shard(0) if is_data else Replicate()])
    model(batch).square().mean().backward(), reference(x).square().mean().backward()
    assert_close(
        [each.grad.full_tensor() for each in model.parameters()], [each.grad for each in reference.parameters()]
    )


@on_mesh(a=2, b=2)
def test_a_parameter_that_is_split_along_them_is_refused(mesh):
    layer = nn.Linear(4, 4, bias=False)
    layer.weight = nn.Parameter(distribute_tensor(layer.weight, mesh, [Shard(0), Replicate()]))
    with pytest.raises(ValueError, match="must be replicated along"):
        fully_shard(layer, mesh=mesh, dp_mesh_dims=DataParallelMeshDims("a"))
