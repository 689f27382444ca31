"""`DistributedDataParallel` on one axis over tensor parallelism on the other."""

import contextlib
import copy
from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from shardmesh import collectives
from shardmesh.dtensor import Replicate
from shardmesh.parallel import PlanError, SequenceParallel, parallelize_module
from tests.harness import on_mesh, seeded
from tests.parallel.tensor.support import CLOSE, assert_same_gradients, assert_same_weights, mlp, mlp_plan


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp, self.spare = nn.LayerNorm(6), mlp(hidden=7), mlp()

    def forward(self, x, spare=True):
        x = x + checkpoint(self.mlp, self.norm(x), use_reentrant=False)
        return self.spare(x) if spare else x


def split(model, mesh, norm):
    plan = mlp_plan("mlp.") | mlp_plan("spare.")
    if norm:
        plan["norm"] = SequenceParallel(input_layouts=Replicate())
    return parallelize_module(model, mesh["tp"], plan)


@pytest.mark.parametrize(
    "options", [{}, {"gradient_as_bucket_view": True, "bucket_cap_mb": 1e-4}, {"static_graph": True}]
)
@pytest.mark.parametrize("norm", [False, True], ids=["some-plain", "all-split"])
@on_mesh(dp=2, tp=2)
def test_training_from_the_first_replicas_weights(mesh, norm, options):
    reference, rank = Net(), mesh.get_local_rank("dp")
    torch.manual_seed(rank)
    model = split(Net(), mesh, norm)
    wrapped = DistributedDataParallel(model, device_mesh=mesh["dp"], **options)
    assert [name for name, _ in model.named_parameters()] == [name for name, _ in reference.named_parameters()]
    optimizers = [torch.optim.SGD(module.parameters(), 0.1) for module in (wrapped, reference)]
    for step in range(3):
        x = seeded(4, 4, 6, seed=step)
        wrapped(x.chunk(2)[rank]).square().mean().backward()
        reference(x).square().mean().backward()
        assert_same_gradients(model, reference)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad(set_to_none=step == 0)
    assert_same_weights(model, reference, **CLOSE)


@on_mesh(dp=2, tp=2)
def test_accumulation_and_layers_that_only_one_replica_uses(mesh):
    reference, rank, sent = Net(), mesh.get_local_rank("dp"), []
    model = split(copy.deepcopy(reference), mesh, True)
    wrapped = DistributedDataParallel(model, process_group=mesh.get_group("dp"))
    for step, context in enumerate((wrapped.no_sync, contextlib.nullcontext)):
        halves = seeded(4, 4, 6, seed=step).chunk(2)
        with context():
            loss = wrapped(halves[rank], spare=rank == 0).square().mean()
            sum(reference(x, spare=i == 0).square().mean() / 2 for i, x in enumerate(halves)).backward()
            with collectives.observe(sent.append):
                loss.backward()
        across = Counter(record.kind for record in sent if record.group is mesh.group("dp"))
        assert across == ({"all_reduce": 1} if step else {})
    assert_same_gradients(model, reference)


@on_mesh(dp=2, tp=2)
def test_unused_plain_parameters(mesh):
    reference, x = Net(), seeded(4, 4, 6)
    model = parallelize_module(copy.deepcopy(reference), mesh["tp"], mlp_plan("mlp."))
    wrapped = DistributedDataParallel(model, device_mesh=mesh["dp"], find_unused_parameters=True)
    for _ in range(2):
        wrapped(x.chunk(2)[mesh.get_local_rank("dp")], spare=False).square().mean().backward()
        reference(x, spare=False).square().mean().backward()
    assert_same_gradients(model, reference)


@on_mesh(dp=2, tp=2)
def test_a_group_that_spans_the_tensor_parallel_axis_is_refused(mesh):
    with pytest.raises(PlanError, match=r"would average mlp\.0\.weight over ranks.*device_mesh=mesh\['dp'\]"):
        DistributedDataParallel(split(Net(), mesh, False), process_group=mesh._flatten().get_group())
