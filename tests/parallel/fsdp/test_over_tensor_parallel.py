"""FSDP over tensor and sequence parallelism."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from shardmesh.collectives.observe import observe
from shardmesh.dtensor import Replicate, Shard, manual_seed
from shardmesh.parallel import (
    ColwiseParallel,
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    SequenceParallel,
    fully_shard,
    parallelize_module,
)
from tests.harness import on_mesh, seeded
from tests.parallel.fsdp.models import Model, next_token_loss, split, split_copy, tokens_at
from tests.parallel.fsdp.oracle import assert_same_gradients, assert_same_weights, whole
from tests.parallel.tensor.support import OwnNorm, parallel_copy

OPTIONS = {
    "default": {},
    "kept": {"reshard_after_forward": False},
    "last-dim": {"shard_placement_fn": lambda parameter: Shard(-1)},
    "mixed": {"mp_policy": MixedPrecisionPolicy(torch.float64)},
    "offloaded": {"offload_policy": CPUOffloadPolicy()},
}


def assert_trains_alike(model, reference, mesh, microbatches=1):
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.2) for m in (model, reference)]
    for step in range(3):
        for part in range(microbatches):
            model.set_requires_gradient_sync(part == microbatches - 1)
            next_token_loss(model, tokens_at(10 * step + part, mesh)).backward()
            next_token_loss(reference, tokens_at(10 * step + part)).backward()
        assert_same_gradients(model, reference)
        assert all(p.grad.placements == p.placements for p in model.parameters())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(model, reference)


@pytest.mark.parametrize("options", OPTIONS)
@on_mesh(dp=2, tp=2)
def test_training(mesh, options):
    reference = Model()
    assert_trains_alike(split_copy(reference, mesh, **OPTIONS[options]), reference, mesh)


@on_mesh(replicate=2, shard=1, tp=2)
def test_hybrid_sharding(mesh):
    reference = Model()
    assert_trains_alike(split_copy(reference, mesh), reference, mesh)


@pytest.mark.parametrize("reduce_dtype", [None, torch.float64])
@on_mesh(dp=2, tp=2)
def test_accumulation_without_sync(mesh, reduce_dtype):
    reference = Model()
    model = split_copy(reference, mesh, mp_policy=MixedPrecisionPolicy(reduce_dtype=reduce_dtype))
    assert_trains_alike(model, reference, mesh, microbatches=2)


@on_mesh(dp=2, tp=2)
def test_layouts_and_collectives(mesh):
    model, sent = split_copy(Model(), mesh), []
    assert model.blocks[0].mixer.up.weight.placements == (Shard(0, order=1), Shard(0))
    assert model.blocks[0].mixer.down.weight.placements == (Shard(0), Shard(1))
    assert model.blocks[0].norm.weight.placements == (Shard(0), Replicate())
    next_token_loss(model, tokens_at(0, mesh)).backward()
    with observe(sent.append):
        next_token_loss(model, tokens_at(1, mesh)).backward()
    on_dp = [record.kind for record in sent if record.group is mesh.group("dp")]
    assert (on_dp.count("all_gather"), on_dp.count("reduce_scatter"), len(on_dp)) == (5, 3, 8)
    # A block's norm weight, norm bias and row-parallel bias are summed together.
    assert sum(record.kind == "all_reduce" for record in sent) == 2


@on_mesh(dp=2, tp=2)
def test_a_start_from_meta(mesh):
    reference = Model()
    with torch.device("meta"):
        model = split(Model(), mesh)
    model.to_empty(device=mesh.device)
    for m in (model, reference):
        manual_seed(1, mesh)
        for module in m.modules():
            if hasattr(module, "reset_parameters"):
                module.reset_parameters()
    assert_same_weights(model, reference, rtol=0, atol=0)
    assert_trains_alike(model, reference, mesh)


@pytest.mark.parametrize("assign", [False, True], ids=["copy", "assign"])
@on_mesh(dp=2, tp=2)
def test_loading_whole_weights_then_converting(mesh, assign):
    reference, model = Model(), split(Model(), mesh)
    model.load_state_dict(reference.state_dict(), assign=assign)
    assert_trains_alike(model.double(), reference.double(), mesh)


@on_mesh(dp=2, tp=2)
def test_compiled_blocks(mesh):
    torch.compiler.reset()
    reference = Model()
    model = split_copy(reference, mesh)
    for block in model.blocks:
        block.compile(fullgraph=True, backend="inductor" if mesh.device_type == "cuda" else "aot_eager")
    next_token_loss(model, tokens_at(0, mesh)).backward()
    model.zero_grad()
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_trains_alike(model, reference, mesh)


@on_mesh(dp=2, tp=2)
def test_an_output_that_is_a_dtensor(mesh):
    reference, model = nn.Linear(3, 5), nn.Linear(3, 5)
    model.load_state_dict(reference.state_dict())
    parallelize_module(model, mesh["tp"], ColwiseParallel(use_local_output=False))
    with pytest.raises(ValueError, match="needs other axes of the same mesh"):
        fully_shard(model, mesh=mesh["tp"])
    fully_shard(model, mesh=mesh["dp"], reshard_after_forward=True)
    got, want = whole(model(tokens_at(0, mesh)[:, :3].float())), reference(tokens_at(0)[:, :3].float())
    assert_close(got, want.chunk(2)[mesh.get_local_rank("dp")])
    got.mean().backward()
    want.mean().backward()
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("norm", [nn.LayerNorm, OwnNorm])
@on_mesh(dp=2, tp=2)
def test_styled_layers_of_the_root_may_be_called_after_its_forward(mesh, norm):
    class Body(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.norm, self.head = nn.Linear(4, 4), norm(4), nn.Linear(4, 6)

        def forward(self, x):
            return self.first(x)

    reference, x = Body(), seeded(2, 6, 4)
    plan = {"norm": SequenceParallel(input_layouts=Replicate()), "head": ColwiseParallel(output_layouts=Replicate())}
    model = fully_shard(parallel_copy(reference, mesh["tp"], plan), mesh=mesh["dp"])
    for module in (model, reference):
        module.head(module.norm(module(x))).square().sum().backward()
    assert_same_gradients(model, reference)
