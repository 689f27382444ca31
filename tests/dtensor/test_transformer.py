import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from shardmesh.dtensor import DTensor, Partial, Replicate, Shard, distribute_module, distribute_tensor, strict
from tests.dtensor.oracle import assert_matches_one_device, collectives, place, whole
from tests.harness import on_mesh, seeded


class Block(nn.Module):
    def __init__(self, heads):
        super().__init__()
        self.embed, self.n1, self.n2 = nn.Embedding(11, 8), nn.RMSNorm(8), nn.LayerNorm(8)
        self.qkv, self.o = nn.Linear(8, 3 * heads * 8), nn.Linear(heads * 8, 8)
        self.up, self.down, self.head = nn.Linear(8, 20), nn.Linear(10, 8), nn.Linear(8, 11)

    def forward(self, tokens):
        x = self.embed(tokens)
        q, k, v = (t.unflatten(-1, (-1, 8)).transpose(1, 2) for t in self.qkv(self.n1(x)).chunk(3, -1))
        x = x + self.o(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        gate, up = self.up(self.n2(x)).chunk(2, -1)
        x = x + F.dropout(self.down(F.silu(gate) * up), 0.2)
        return F.cross_entropy(self.head(x).flatten(0, 1), tokens.roll(1, 1).flatten())


PLAN = {"embed": Shard(0), "qkv": Shard(0, groups=3, block=8), "o": Shard(1, block=8), "up": Shard(0, groups=2)}
PLAN |= {"down": Shard(1), "head": Shard(0)}


@pytest.mark.parametrize("heads", [4, 3])
@pytest.mark.parametrize("optimizer", [{}, {"foreach": True}, {"fused": True}], ids=["loop", "foreach", "fused"])
@on_mesh(dp=2, tp=2)
def test_a_transformer_trains_on_dtensors_alone(mesh, heads, optimizer):
    def partition(name, module, mesh):
        if name in PLAN:
            module.weight = nn.Parameter(distribute_tensor(module.weight, mesh, [Replicate(), PLAN[name]]))

    reference, tokens = Block(heads), seeded(3, 5, dtype=torch.int64)
    model = distribute_module(copy.deepcopy(reference), mesh, partition)
    for each, batch in ((reference, tokens), (model, place(tokens, mesh, Shard(0), Replicate()))):
        torch.manual_seed(1)
        adamw = torch.optim.AdamW(each.parameters(), 0.01, eps=1e-3, **optimizer)
        for _ in range(3):
            with strict():
                each(batch).backward()
                nn.utils.clip_grad_norm_(each.parameters(), 0.5)
                adamw.step()
                adamw.zero_grad()
    assert_close(whole(dict(model.state_dict())), dict(reference.state_dict()))


@pytest.mark.parametrize("inner", [12, 7, 2], ids=["even", "uneven", "empty-shard"])
@on_mesh(tp=4)
def test_mm_split_on_inner_postpones_the_sum(mesh, inner):
    a, b = place(seeded(5, inner), mesh, Shard(1)), place(seeded(inner, 4), mesh, Shard(0))
    with collectives():
        assert (a @ b).placements == (Partial(),)
    assert_matches_one_device(torch.mm, a, b, second_order=True)


@on_mesh(tp=4)
def test_pending_sum_to_shard_is_one_collective_each_way_with_no_division(mesh):
    terms = [seeded(8, 3, seed=rank) for rank in range(4)]
    x, upstream = terms[mesh.get_local_rank()].requires_grad_(), seeded(8, 3, seed=9)
    with collectives(reduce_scatter=1):
        out = DTensor.from_local(x, mesh, [Partial()]).redistribute(mesh, [Shard(0)]).to_local()
    with collectives(all_gather=1):
        out.backward(upstream.chunk(4)[mesh.get_local_rank()])
    assert_close(out, sum(terms).chunk(4)[mesh.get_local_rank()])
    assert torch.equal(x.grad, upstream)


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
@on_mesh(tp=2)
def test_code_that_handles_layouts_compiles_whole(mesh, compiler):
    def block(x, scale, up, down):
        x = DTensor.from_local(x, mesh, [Shard(1)]) * scale
        hidden = F.silu(x.redistribute(x.device_mesh, [Replicate()]) @ up)
        assert hidden.placements == (Shard(2),)
        return (hidden @ down).redistribute(placements=x.placements).to_local()

    x = seeded(2, 3, 4, seed=mesh.get_rank()).requires_grad_()
    weights = [
        place(seeded(*shape), mesh, p) for shape, p in (((4,), Replicate()), ((4, 6), Shard(1)), ((6, 4), Shard(0)))
    ]
    results = []
    for function in (block, torch.compile(block, fullgraph=True, backend=compiler)):
        with collectives(all_gather=2, reduce_scatter=2):
            out = function(x, *(weight.requires_grad_() for weight in weights))
            grads = torch.autograd.grad(out.square().sum(), [x, *weights])
        assert grads[1].placements == (Partial(),)
        results.append((out, whole(grads)))
    assert_close(*results)
