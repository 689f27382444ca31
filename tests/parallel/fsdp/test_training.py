"""The arguments of fully_shard: each gives one device's numbers, with the collectives that it promises."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from shardmesh.collectives.observe import observe
from shardmesh.dtensor import DTensor, Replicate, Shard
from shardmesh.parallel import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, fully_shard
from shardmesh.parallel.fsdp.communication import entry, reduce
from tests.harness import on_mesh, seeded
from tests.parallel.fsdp.oracle import (
    assert_same_gradients,
    assert_trains_alike,
    counted,
    gathered_units,
    mean_square,
    sharded_copy,
    share,
    stack,
    whole,
)

BF16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32)


@pytest.mark.parametrize(("reshard", "gathers"), [(None, 7), (True, 8), (False, 4), (2, 8)])
@on_mesh(dp=4, backends=("gloo", "mpi", "nccl"))
def test_a_unit_takes_one_collective_each_time_it_moves(mesh, reshard, gathers):
    reference = stack()
    model = sharded_copy(reference, mesh, reshard_after_forward=reshard)
    assert isinstance(model, FSDPModule) and isinstance(model, nn.Sequential)
    assert {p.placements for p in model.parameters()} == {(Shard(0),)}
    assert_trains_alike(model, reference, mesh)
    with counted() as sent:
        mean_square(model, seeded(2, 6)).backward()
    assert sent == {"all_gather": gathers, "reduce_scatter": 4}


@on_mesh(dp=4)
def test_resharding_to_fewer_ranks_gathers_among_them_in_backward(mesh):
    loss, sizes = mean_square(sharded_copy(stack(), mesh, reshard_after_forward=2), seeded(2, 6)), set()
    with observe(lambda record: record.kind == "all_gather" and sizes.add(record.group.size)):
        loss.backward()
    assert sizes == {2}


@on_mesh(dp=1)
def test_one_rank(mesh):
    reference = stack()
    assert_trains_alike(sharded_copy(reference, mesh), reference, mesh)


@pytest.mark.parametrize("mixed", [False, True], ids=["same-dtype", "cast"])
@pytest.mark.parametrize("hidden", [8, 7, 2], ids=["even", "uneven", "empty-shard"])
@on_mesh(dp=4)
def test_large_parameters_travel_unpacked(mesh, hidden, mixed):
    reference = stack(width=8, hidden=hidden)
    reference[1].unused = nn.Parameter(torch.ones(8, 8))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(entry.Entry, "travels_alone", lambda self: len(self.shape) == 2)
        patch.setattr(reduce, "STAGING_BYTES", 600)
        model = sharded_copy(reference, mesh, mp_policy=MixedPrecisionPolicy(None, torch.float64 if mixed else None))
        assert_trains_alike(model, reference, mesh, width=8)
        patch.setattr(reduce, "STAGING_BYTES", 100)  # Now no even gradient fits.
        model = sharded_copy(reference, mesh, mp_policy=MixedPrecisionPolicy(None, torch.float64))
        assert_trains_alike(model, reference, mesh, width=8)
        model = sharded_copy(reference, mesh, mp_policy=MixedPrecisionPolicy(torch.float64))
        assert_trains_alike(model, reference, mesh, width=8)


@on_mesh(dp=2)
def test_megabytes_of_weights_over_many_steps(mesh):
    """Large enough for a missing wait between streams to show."""
    reference = stack(blocks=4, width=1024, hidden=1023)
    assert_trains_alike(sharded_copy(reference, mesh), reference, mesh, width=1024)


@on_mesh(dp=4)
def test_only_the_running_and_the_next_block_are_gathered(mesh):
    model, seen = sharded_copy(stack(blocks=4), mesh), []
    mean_square(model, seeded(2, 6)).backward()

    def watch(module, args, output):
        seen.append(gathered_units(model))
        output.register_hook(lambda gradient: seen.append(gathered_units(model)))

    for block in model[1:5]:
        block[1].register_forward_hook(watch)
    mean_square(model, seeded(2, 6)).backward()
    assert ["".join(names) for names in seen] == ["12", "23", "34", "4", "34", "23", "12", "1"]


@on_mesh(replicate=2, shard=2)
def test_hybrid_sharding(mesh):
    reference = stack()
    model = sharded_copy(reference, mesh)
    assert {p.placements for p in model.parameters()} == {(Replicate(), Shard(0))}
    assert_trains_alike(model, reference, mesh)
    with counted() as sent:
        mean_square(model, seeded(2, 6)).backward()
    assert sent == {"all_gather": 7, "reduce_scatter": 4, "all_reduce": 4}


@on_mesh(replicate=2, shard=2)
def test_replicas_start_equal_when_ranks_were_seeded_apart(mesh):
    torch.manual_seed(mesh.get_rank())
    model = nn.Linear(4, 4)
    model.scale = nn.Parameter(torch.randn(()))
    fully_shard(model, mesh=mesh)
    for parameter in model.parameters():
        values = mesh.group().exchange(whole(parameter).tolist())
        assert all(value == values[0] for value in values)


@on_mesh(dp=4)
def test_any_dim_can_be_split(mesh):
    reference = nn.Sequential(stack(), nn.Unflatten(1, (1, 2, 1)), nn.Conv2d(1, 3, (2, 1)))
    model = sharded_copy(reference, mesh, shard_placement_fn=lambda p: Shard(-2) if p.ndim == 4 else Shard(-1))
    assert model[0][0].weight.placements == (Shard(1),) and model[2].weight.placements == (Shard(2),)
    with torch.backends.cudnn.flags(allow_tf32=False):
        assert_trains_alike(model, reference, mesh)


@on_mesh(dp=4)
def test_mixed_precision_sums_bfloat16_gradients_in_float32(mesh):
    reference, x = stack(), seeded(8, 6)
    model = sharded_copy(reference, mesh, mp_policy=BF16)
    assert model(x).dtype == torch.bfloat16
    mean_square(model, share(x, mesh)).backward()
    low = copy.deepcopy(reference).bfloat16()
    parts = [torch.autograd.grad(mean_square(low, part.bfloat16()), list(low.parameters())) for part in x.chunk(4)]
    for parameter, gradients in zip(reference.parameters(), zip(*parts, strict=True), strict=True):
        parameter.grad = torch.stack(gradients).float().mean(0)
    assert_same_gradients(model, reference)


@on_mesh(dp=2)
def test_inputs_and_outputs_are_cast_wherever_they_are(mesh):
    class Net(nn.Linear):
        def forward(self, pair, *, extra):
            assert (pair[0].dtype, pair[1].dtype, extra["x"].dtype) == (torch.bfloat16, torch.int64, torch.bfloat16)
            assert pair[0] is extra["x"] and next(self.parameters()).dtype == torch.bfloat16
            return {"y": [super().forward(pair[0])], "ids": pair[1]}

    policy, x = MixedPrecisionPolicy(torch.bfloat16, output_dtype=torch.float64), seeded(2, 3)
    extra = {"x": x}
    out = fully_shard(Net(3, 3), mesh=mesh, mp_policy=policy)((x, torch.arange(2)), extra=extra)
    assert (out["y"][0].dtype, out["ids"].dtype, extra["x"].dtype) == (torch.float64, torch.int64, torch.float32)


@on_mesh(dp=4)
def test_parameters_of_several_dtypes_in_one_unit(mesh):
    class Adapted(nn.Module):
        def __init__(self):
            super().__init__()
            self.base, self.wide = nn.Linear(6, 5).bfloat16().requires_grad_(False), nn.Linear(6, 5).double()
            self.down, self.up = nn.Linear(6, 1), nn.Linear(1, 5)
            self.steps = nn.Parameter(torch.arange(5), requires_grad=False)
            self.phase, self.nothing = nn.Parameter(torch.randn(5, dtype=torch.cfloat)), nn.Parameter(torch.ones(0, 3))

        def forward(self, x):
            own = self.up(self.down(x)) * self.steps * self.phase.abs() + self.nothing.sum()
            return (x.bfloat16()[:, :5] * self.base.bias).float() + own + self.wide(x.double()).float()

    reference = Adapted()
    model, x = sharded_copy(reference, mesh), seeded(8, 6)
    mean_square(model, share(x, mesh)).backward()
    mean_square(reference, x).backward()
    assert_same_gradients(model, reference, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("pin_memory", [True, False])
@on_mesh(dp=2)
def test_cpu_offload(mesh, pin_memory):
    reference = stack(width=512, hidden=600)
    model = sharded_copy(reference, mesh, offload_policy=CPUOffloadPolicy(pin_memory))
    assert_trains_alike(model, reference, mesh, width=512)
    for _ in range(2):
        for m, x in ((model, share(seeded(8, 512), mesh)), (reference, seeded(8, 512))):
            mean_square(m, x).backward()
    assert_same_gradients(model, reference)
    for parameter in model.parameters():
        assert parameter.to_local().is_cpu and parameter.grad.to_local().is_cpu
        assert mesh.device_type == "cpu" or parameter._local_tensor.is_pinned() == pin_memory


@on_mesh(dp=2)
def test_ignored_parameters_stay_local(mesh):
    reference, x = stack(), share(seeded(8, 6), mesh)
    model = copy.deepcopy(reference)
    ignored = model[1][0].weight
    for module in (model[1], model):
        fully_shard(module, mesh=mesh, ignored_params={ignored})
    assert model[1][0].weight is ignored and isinstance(model[1][0].bias, DTensor)
    for m in (model, reference):
        mean_square(m, x).backward()
    assert_close(ignored.grad, reference[1][0].weight.grad)


@on_mesh(dp=4)
def test_a_list_of_modules_is_one_unit(mesh):
    reference = stack()
    model = copy.deepcopy(reference)
    fully_shard([model[1], model[2], model[3]], mesh=mesh)
    fully_shard(model, mesh=mesh)
    with counted() as sent:
        mean_square(model, seeded(2, 6)).backward()
    assert sent == {"all_gather": 3, "reduce_scatter": 2}
    model.zero_grad()
    assert_trains_alike(model, reference, mesh)


@on_mesh(dp=2)
def test_blocks_without_a_sharded_root(mesh):
    reference = stack()[1:4]
    model = copy.deepcopy(reference)
    for block in model:
        fully_shard(block, mesh=mesh, reshard_after_forward=True)
    assert_trains_alike(model, reference, mesh)


@pytest.mark.parametrize("fused", [False, True], ids=["foreach", "fused"])
@on_mesh(dp=4)
def test_adamw_with_clipping(mesh, fused):
    reference = stack()
    model, norms = sharded_copy(reference, mesh), []
    for m in (model, reference):
        optimizer = torch.optim.AdamW(m.parameters(), lr=0.01, eps=1e-4, fused=fused, foreach=not fused)
        for step in range(3):
            x = seeded(8, 6, seed=step)
            mean_square(m, share(x, mesh) if m is model else x).backward()
            norms.append(whole(nn.utils.clip_grad_norm_(m.parameters(), 0.1)))
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
    assert_close(norms[:3], norms[3:])
    assert_close([whole(p) for p in model.parameters()], list(reference.parameters()))


@on_mesh(dp=4)
def test_bad_arguments_raise_and_change_nothing(mesh):
    model = stack()
    for error, match, options in (
        (ValueError, "divisor of the 4 shards; got 3", {"reshard_after_forward": 3}),
        (ValueError, r"'0.bias', which has 1 dims", {"shard_placement_fn": lambda p: Shard(1)}),
        (ValueError, r"Shard\(dim\) or None", {"shard_placement_fn": lambda p: Replicate()}),
        (TypeError, "mp_policy", {"mp_policy": torch.bfloat16}),
        (TypeError, "dp_mesh_dims", {"dp_mesh_dims": "dp"}),
        (TypeError, "expected a mesh", {"mesh": 4}),
        (ValueError, "one axis, or two", {"mesh": mesh._unflatten(0, (2, 2, 1), ("a", "b", "c"))}),
    ):
        with pytest.raises(error, match=match):
            fully_shard(model, **{"mesh": mesh, **options})
    assert type(model) is nn.Sequential and not any(isinstance(p, DTensor) for p in model.parameters())
    with pytest.raises(ValueError, match="no forward"):
        fully_shard(nn.ModuleList([model]), mesh=mesh)
    with pytest.raises(ValueError, match="no shape yet"):
        fully_shard(nn.LazyLinear(3), mesh=mesh)
    fully_shard(model, mesh=mesh)
    with pytest.raises(ValueError, match="already applied"):
        fully_shard(model, mesh=mesh)
    with pytest.raises(ValueError, match="from the inside out"):
        fully_shard(model[1], mesh=mesh)


@on_mesh(dp=2, backends=("nccl",))
def test_collectives_run_on_their_own_streams_under_compute(mesh):
    model, x = sharded_copy(stack(width=2048, hidden=2048), mesh), seeded(8192, 2048)
    for _ in range(2):
        mean_square(model, x).backward()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        mean_square(model, x).backward()
        torch.cuda.synchronize()
    kernels = [event for event in profile.events() if event.device_type.name == "CUDA"]
    products = [kernel for kernel in kernels if "gemm" in kernel.name.lower() or "nvjet" in kernel.name]
    for name, count in (("AllGather", 7), ("ReduceScatter", 4)):
        sent = [kernel for kernel in kernels if "nccl" in kernel.name and name in kernel.name]
        assert len(sent) == count, [kernel.name for kernel in kernels]
        assert not {kernel.device_resource_id for kernel in sent} & {kernel.device_resource_id for kernel in products}
        assert any(a.time_range.start < b.time_range.end < a.time_range.end for a in sent for b in products), name
