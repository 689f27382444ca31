"""Blocks under `torch.compile(fullgraph=True)`."""

import warnings

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from shardmesh.dtensor import DTensor, Partial, Replicate, Shard
from shardmesh.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel
from tests.harness import on_mesh, seeded
from tests.parallel.tensor.support import (
    CLOSE,
    Block,
    assert_matches_on_shards,
    assert_same_gradients,
    block_plan,
    parallel_copy,
    whole,
)


def compiled_blocks(mesh, plain, backend="aot_eager", **options):
    torch.compiler.reset()
    reference, counter = nn.Sequential(Block(), Block()), CompileCounterWithBackend(backend)
    model = parallel_copy(reference, mesh, block_plan(plain, "*."))
    for block in model:
        block.compile(backend=counter, fullgraph=True, **options)
    return model, reference, counter


@pytest.mark.parametrize(("plain", "compiler"), [(True, "inductor"), (False, "aot_eager")])
@on_mesh(tp=2, timeout=400)
def test_compiled_blocks_share_one_graph_and_the_same_collectives(mesh, plain, compiler):
    model, reference, counter = compiled_blocks(mesh, plain, compiler)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(3):
            forward, backward = assert_matches_on_shards(model, reference, seeded(2, 8, 16, seed=step), mesh)
            assert forward == {"all_gather": 4, "reduce_scatter": 4}
            assert backward == {"all_gather": 4, "reduce_scatter": 4, "all_reduce": 1}
    assert counter.frame_count == 1
    assert [str(w.message) for w in caught if "site-packages/torch" not in w.filename] == []


@on_mesh(tp=2, timeout=400)
def test_aot_eager_is_bit_equal_to_eager(mesh):
    model, reference, _ = compiled_blocks(mesh, True)
    eager, results = parallel_copy(reference, mesh, block_plan(True, "*.")), []
    for module in (model, eager):
        x = seeded(2, 4, 16, seed=mesh.get_local_rank()).requires_grad_()
        y = module(x)
        y.square().sum().backward()
        results.append([y, x.grad, *(p.grad.to_local() for p in module.parameters())])
    assert_close(*results, rtol=0, atol=0)


@on_mesh(tp=2, timeout=400)
def test_a_gradient_that_arrives_as_a_pending_sum(mesh):
    torch.compiler.reset()
    reference, x, rank = Block(), seeded(2, 8, 16), mesh.get_local_rank()
    model = parallel_copy(reference, mesh, block_plan(False))

    @torch.compile(backend="aot_eager", fullgraph=True)
    def gathered(shard):
        return DTensor.from_local(model(shard), mesh, [Shard(1)]).redistribute(mesh, [Replicate()])

    terms = seeded(2, *x.shape, seed=1)
    y = gathered(x.chunk(2, 1)[rank])
    y.to_local(grad_placements=[Partial()]).backward(terms[rank])
    want = reference(x)
    want.backward(terms.sum(0))
    assert_close(whole(y), want, **CLOSE)
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("plain", [True, False], ids=["fastest", "default"])
@on_mesh(tp=2, timeout=400)
def test_one_graph_serves_every_length_with_activation_checkpointing(mesh, plain):
    torch.compiler.reset()
    reference, counter = Block(), CompileCounterWithBackend("aot_eager")
    model = parallel_copy(reference, mesh, block_plan(plain))
    compiled = torch.compile(lambda x: checkpoint(model, x, use_reentrant=False), backend=counter, fullgraph=True)

    def forward(_, x):
        torch._dynamo.mark_dynamic(x, 1)
        return compiled(x)

    for length in (10, 6, 14):
        assert_matches_on_shards(model, reference, seeded(2, length, 16), mesh, forward)
    assert counter.frame_count == 1


@on_mesh(tp=2, timeout=400)
def test_compiled_autograd(mesh):
    model, reference, _ = compiled_blocks(mesh, True)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager", fullgraph=True)):
        model(seeded(2, 8, 16).chunk(2, 1)[mesh.get_local_rank()]).square().sum().backward()
    reference(seeded(2, 8, 16)).square().sum().backward()
    assert_same_gradients(model, reference)


@on_mesh(tp=2, timeout=400)
def test_compiled_autograd_after_an_eager_forward(mesh):
    torch.compiler.reset()
    reference = nn.Sequential(nn.RMSNorm(16), nn.Linear(16, 8), nn.Linear(8, 16))
    plan = {
        "0": SequenceParallel(use_local_output=True),
        "1": ColwiseParallel(input_layouts=Shard(1)),
        "2": RowwiseParallel(output_layouts=Shard(1)),
    }
    model = parallel_copy(reference, mesh, plan)
    loss = model(seeded(2, 8, 16).chunk(2, 1)[mesh.get_local_rank()]).square().sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        loss.backward()
    reference(seeded(2, 8, 16)).square().sum().backward()
    assert_same_gradients(model, reference)
