"""The methods of FSDPModule."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from shardmesh.dtensor import DTensor
from shardmesh.parallel import MixedPrecisionPolicy, fully_shard
from tests.harness import on_mesh, seeded
from tests.parallel.fsdp.oracle import (
    assert_same_gradients,
    assert_same_weights,
    assert_trains_alike,
    counted,
    gathered_units,
    mean_square,
    sharded_copy,
    share,
    stack,
)


class Optional(nn.Module):
    """A parameter of the root and a whole block that a call may leave out."""

    def __init__(self):
        super().__init__()
        self.body, self.extra, self.shift = stack(), stack(blocks=1), nn.Parameter(torch.randn(2))

    def forward(self, x, use_all):
        return self.body(x) + self.extra(x) + self.shift if use_all else self.body(x)


@pytest.mark.parametrize("uses", [(True, False, False), (False, False, True)], ids=["used-first", "used-last"])
@pytest.mark.parametrize("reduce_dtype", [None, torch.float64])
@pytest.mark.parametrize("method", ["set_requires_gradient_sync", "set_requires_all_reduce", "set_is_last_backward"])
@on_mesh(replicate=2, shard=2)
def test_accumulation(mesh, method, reduce_dtype, uses):
    reference = Optional()
    model = sharded_copy(reference, mesh, mp_policy=MixedPrecisionPolicy(reduce_dtype=reduce_dtype))
    held_back = {
        "set_requires_gradient_sync": {"reduce_scatter", "all_reduce"},
        "set_requires_all_reduce": {"all_reduce"},
    }
    for _ in range(2):
        for index, (x, use_all) in enumerate(zip(seeded(3, 8, 6), uses, strict=True)):
            getattr(model, method)(index == 2)
            with counted() as sent:
                model(share(x, mesh), use_all).square().mean().backward()
            reference(x, use_all).square().mean().backward()
            assert {"reduce_scatter", "all_reduce"} - set(sent) == (
                held_back.get(method, set()) if index < 2 else set()
            )
        assert_same_gradients(model, reference)


@on_mesh(dp=2)
def test_accumulation_without_sync_adds_in_the_reduce_dtype(mesh):
    model = fully_shard(nn.Linear(1, 2), mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    for value in (1024.0, 1.0, 1.0):
        model.set_requires_gradient_sync(False)
        model(torch.tensor([value])).sum().backward()
    model.set_requires_gradient_sync(True)
    model(torch.tensor([1.0])).sum().backward()
    assert model.weight.grad.full_tensor().tolist() == [[1027.0]] * 2


@on_mesh(dp=2)
def test_parameters_kept_after_backward_last_until_the_optimizer_steps(mesh):
    reference, x = stack(), seeded(8, 6)
    model = sharded_copy(reference, mesh, reshard_after_forward=False)
    model.set_reshard_after_backward(False)
    mean_square(model, x).backward()
    with counted() as sent:
        mean_square(model, x).backward()
    assert sent == {"reduce_scatter": 4}
    model.zero_grad()
    assert_trains_alike(model, reference, mesh)


@pytest.mark.parametrize("async_op", [False, True])
@on_mesh(dp=4)
def test_unshard_and_reshard(mesh, async_op):
    reference = stack()
    model = sharded_copy(reference, mesh)
    handle = model[1].unshard(async_op=async_op)
    if async_op:
        handle.wait()
    assert not any(isinstance(p, DTensor) for p in model[1].parameters()) and isinstance(model[0].weight, DTensor)
    assert_same_weights(model, reference)
    model[1].reshard()
    assert all(isinstance(p, DTensor) for p in model.parameters()) and gathered_units(model) == []
    with counted() as sent:
        model.unshard(async_op=async_op)
        assert_close(model(seeded(2, 6)), reference(seeded(2, 6)))
    assert sent == {"all_gather": 4}
    model.unshard()
    assert all(isinstance(value, DTensor) for value in model.state_dict().values())
    assert_trains_alike(model, reference, mesh)


@on_mesh(dp=2)
def test_chosen_prefetch(mesh):
    reference = stack(blocks=4)
    model, seen = sharded_copy(reference, mesh), []
    model[1].set_modules_to_forward_prefetch([model[2], model[3]])
    model[4].set_modules_to_backward_prefetch([model[3], model[2], model[1]])
    model[1][1].register_forward_hook(lambda *_: seen.append(gathered_units(model)))
    model[4][1].register_full_backward_hook(lambda *_: seen.append(gathered_units(model)))
    with counted() as sent:
        mean_square(model, seeded(2, 6)).backward()
    assert seen == [["", "1", "2", "3"], ["", "1", "2", "3", "4"]] and sent["all_gather"] == 9
    model.zero_grad()
    assert_trains_alike(model, reference, mesh)
    with pytest.raises(ValueError, match="got a Linear"):
        model[1].set_modules_to_forward_prefetch([model[0]])


@on_mesh(dp=2)
def test_skipping_gathers(mesh):
    reference = stack()
    model = sharded_copy(reference, mesh, units=["0", "1", "2"])
    model[0].set_unshard_in_backward(False)
    model[1].set_reshard_after_forward(False)
    assert_trains_alike(model, reference, mesh)
    with counted() as sent:
        mean_square(model, seeded(2, 6)).backward()
    assert sent["all_gather"] == 5


@pytest.mark.parametrize("only_sums", [False, True])
@pytest.mark.parametrize("factor", [None, 1.0, 3.0])
@on_mesh(replicate=2, shard=2)
def test_divide_factor(mesh, factor, only_sums):
    reference, x = stack(), seeded(8, 6)
    model = sharded_copy(reference, mesh, units=[])
    model.set_force_sum_reduction_for_comms(only_sums)
    if factor:
        model.set_gradient_divide_factor(factor)
    model(share(x, mesh)).sum().backward()
    (reference(x).sum() / (factor or 4)).backward()
    assert_same_gradients(model, reference)


@on_mesh(replicate=2, shard=2)
def test_an_all_reduce_hook_can_do_hybrid_sharding(mesh):
    reference = stack()
    model = sharded_copy(reference, mesh["shard"], units=[])
    stream = torch.cuda.Stream() if mesh.device_type == "cuda" else None
    model.set_all_reduce_hook(lambda shards: mesh.group("replicate").all_reduce(shards, "avg"), stream=stream)
    assert_trains_alike(model, reference, mesh)


@on_mesh(dp=2)
def test_custom_collectives(mesh):
    class Custom:
        def __init__(self, collective):
            self.collective, self.calls = collective, 0

        def allocate(self, size, *, dtype, device):
            return torch.empty(size, dtype=dtype, device=device)

        def __call__(self, output_tensor, input_tensor, **options):
            self.calls += 1
            return self.collective(output_tensor, input_tensor, **options)

    reference = stack()
    model, gather, scatter = (
        sharded_copy(reference, mesh),
        Custom(dist.all_gather_into_tensor),
        Custom(dist.reduce_scatter_tensor),
    )
    model[1].set_custom_all_gather(gather)
    model[1].set_custom_reduce_scatter(scatter)
    assert_trains_alike(model, reference, mesh)
    assert (gather.calls, scatter.calls) == (6, 3)


@on_mesh(dp=2)
def test_more_reductions_in_flight_on_their_own_group(mesh):
    reference = stack()
    model = sharded_copy(reference, mesh)
    model.set_reduce_scatter_max_input_buffers(3)
    model.set_separate_reduce_scatter_group()
    assert_trains_alike(model, reference, mesh)
    with pytest.raises(NotImplementedError, match="set_symm_mem_for_comm"):
        model.set_symm_mem_for_comm()


@on_mesh(dp=2)
def test_reset_drops_unsynced_gradients(mesh):
    reference = stack()
    model = sharded_copy(reference, mesh)
    model.set_requires_gradient_sync(False)
    mean_square(model, seeded(2, 6)).backward()
    model.reset_iter_state()
    model.set_requires_gradient_sync(True)
    assert_trains_alike(model, reference, mesh)


@on_mesh(dp=2)
def test_hooks_on_the_shards(mesh):
    def step(parameter):
        parameter.data.sub_(parameter.grad)
        parameter.grad = None

    reference, x = stack(), seeded(8, 6)
    model = sharded_copy(reference, mesh)
    for m, batch in ((model, share(x, mesh)), (reference, x)):
        for parameter in m.parameters():
            parameter.register_hook(lambda gradient: gradient * 0.1)
            parameter.register_post_accumulate_grad_hook(step)
        for _ in range(2):
            mean_square(m, batch).backward()
    assert_same_weights(model, reference)


@on_mesh(dp=2)
def test_a_deep_copy_trains_on_its_own(mesh):
    reference = stack()
    model = sharded_copy(reference, mesh)
    model(seeded(2, 6))
    twin = copy.deepcopy(model)
    assert_trains_alike(twin, copy.deepcopy(reference), mesh)
    assert_trains_alike(model, reference, mesh)


@on_mesh(dp=2)
def test_the_profiler_names_each_units_collectives(mesh):
    model = sharded_copy(stack(), mesh)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        mean_square(model, seeded(2, 6)).backward()
    assert {"FSDP::all_gather (2)", "FSDP::reduce_scatter (2)"} <= {event.name for event in profile.events()}
