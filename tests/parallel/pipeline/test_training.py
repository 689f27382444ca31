"""Steps under each schedule, beside one device."""

import copy
import gc
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from shardmesh import checkpoint
from shardmesh.collectives import observe
from shardmesh.dtensor import Owner
from shardmesh.parallel import (
    CPUOffloadPolicy,
    DataLoader,
    MixedPrecisionPolicy,
    PlanError,
    forward_backward,
    parallelize,
    plan_of,
    verify,
)
from shardmesh.parallel.matmul import node
from tests.harness import long, on_mesh
from tests.parallel.pipeline.support import SCHEDULES, Stack, assert_same_step, batches, pipelined
from tests.parallel.tensor.support import CLOSE, assert_same_weights, whole
from tests.parallel.training.support import (
    Block,
    Gpt,
    Work,
    accumulate,
    assert_same_backward,
    assert_same_gradients,
    regrouped,
    text,
)

MESHES = [{"pp": 4}, {"pp": 2, "dp": 2}, {"tp": 2, "pp": 2}, long({"dp_replicate": 2, "pp": 2})]


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("axes", MESHES, ids=str)
@on_mesh(ranks=4)
def test_training_is_that_of_one_device(mesh, axes, schedule):
    """With tied weights, five blocks, lengths that change, and fewer micro-batches than stages or more."""
    model, reference = pipelined(mesh, axes, Gpt(layers=5), schedule=schedule)
    optimizers = [torch.optim.AdamW(each.parameters(), eps=1e-3) for each in (model, reference)]
    for count in (5, 1, 2):
        assert_same_step(model, reference, batches(count))
        norms = [whole(nn.utils.clip_grad_norm_(each.parameters(), 0.1)) for each in (model, reference)]
        assert_close(*norms, **CLOSE)
        for optimizer in optimizers:
            optimizer.step()
    assert_same_weights(model, reference)


@pytest.mark.parametrize("schedule", SCHEDULES)
@on_mesh(pp=4)
def test_each_rank_holds_and_computes_only_its_stages(mesh, schedule):
    model, reference = pipelined(mesh, {"pp": 4}, Gpt(layers=8), schedule=schedule)
    rank, stages = mesh.get_local_rank(), plan_of(model).stages
    for name, stage in stages.items():
        assert all(bool(x.to_local().numel()) == (stage % 4 == rank) for x in model.get_submodule(name).parameters())
    assert model.head.weight.placements[-1] == Owner([0, 3])
    with Work() as alone:
        accumulate(reference, batches(4))
    sent = []
    with Work() as mine, observe(sent.append):
        forward_backward(model, *batches(4))
    assert sum(mesh.group().exchange(mine.products)) <= 1.05 * alone.products
    ends = 2 * (max(stages.values()) + 1) // 4 - (rank in (0, 3))
    kinds = sorted(record.kind for record in sent)
    assert kinds == sorted(["send", "recv"] * 4 * ends + ["broadcast"] + ["all_reduce"] * (rank in (0, 3)))


@pytest.mark.parametrize("schedule", SCHEDULES)
@on_mesh(pp=2, dp=2)
def test_a_unit_is_gathered_and_reduced_once_where_memory_allows(mesh, schedule):
    for limit in (None, 1):
        model, reference = pipelined(
            mesh,
            {"pp": 2, "dp": 2},
            Stack(),
            schedule=schedule,
            memory_limit=limit,
            stages=[1] * 4 if schedule == "interleaved" else [2, 2],
        )
        assert_same_step(model, reference, batches(4))
        sent = []
        with observe(sent.append):
            assert_same_step(model, reference, batches(4))
        large = [record.kind for record in sent if record.nbytes > 2000 and record.group is mesh.group("dp")]
        if limit is None:
            assert sorted(large) == ["all_gather"] * 3 + ["reduce_scatter"] * 3
        else:
            assert large.count("reduce_scatter") >= 4 * 3


@on_mesh(pp=2, dp=2)
def test_zero_bubble_computes_the_weights_gradients_in_actions_of_their_own(mesh):
    model, reference = pipelined(mesh, {"pp": 2, "dp": 2}, Stack(), schedule="zero_bubble", stages=[2, 2])
    doing, compute = [], node._weight_gradients
    with mock.patch.object(
        node, "_weight_gradients", lambda *args: (doing.append(mesh.group()._job.doing), compute(*args))[1]
    ):
        assert_same_step(model, reference, batches(3))
    assert len(doing) == 3 * 4
    assert all("in the weights' gradients" in text for text in doing)


@pytest.mark.parametrize("schedule", SCHEDULES)
@on_mesh(pp=4)
def test_activations_are_held_only_for_the_microbatches_in_flight(mesh, schedule):
    model, _ = pipelined(
        mesh, {"pp": 4}, Stack(8), schedule=schedule, stages=[1] * 8 if schedule == "interleaved" else [2] * 4
    )
    alive, most = [], 0

    class Counting(Work):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            nonlocal most
            result = super().__torch_dispatch__(op, types, args, kwargs)
            if op is torch.ops.aten.tanh.default and result is not NotImplemented and not result.is_meta:
                alive.append(weakref.ref(result.untyped_storage()))
                most = max(most, sum(ref() is not None for ref in alive))
            return result

    gc.disable()
    try:
        with Counting():
            forward_backward(model, text(rows=24), microbatches=24)
    finally:
        gc.enable()
    blocks = 1 if schedule == "interleaved" else 2
    assert most == blocks * plan_of(model).schedule(24).in_flight(mesh.get_local_rank())
    assert not any(ref() for ref in alive)


@pytest.mark.parametrize(
    ("axes", "options"),
    [
        ({"pp": 2, "dp": 2}, {"recompute": "full", "offload_inputs": True, "schedule": "zero_bubble"}),
        ({"pp": 2, "tp": 2}, {"recompute": "selective", "schedule": "interleaved"}),
        ({"pp": 2, "dp": 2}, {"recompute": "auto", "schedule": "zero_bubble", "stages": 4}),
        ({"pp": 2, "tp": 2}, {"sequence_parallel": False, "schedule": "zero_bubble"}),
        ({"pp": 2, "dp": 2}, {"offload_policy": CPUOffloadPolicy(), "lazy_logits": False}),
        ({"pp": 4}, {"stages": [0, 3, 0, 1]}),
        long({"pp": 2, "dp": 2}, {"compile": True, "schedule": "zero_bubble"}),
    ],
    ids=str,
)
@on_mesh(ranks=4)
def test_options_compose(mesh, axes, options):
    model, reference = pipelined(mesh, axes, Gpt(layers=4), **options)
    for _ in range(2):
        model.zero_grad(), reference.zero_grad()
        assert_close(forward_backward(model, *batches()), accumulate(reference, batches()), **CLOSE)
        got, want = ({name: x.grad for name, x in each.named_parameters()} for each in (model, reference))
        assert_close({name: x.to(mesh.device).full_tensor() for name, x in got.items()}, want, **CLOSE)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("how", ["policy", "autocast", "fp8"])
@on_mesh(pp=2, dp=2)
def test_low_precision_gives_what_it_does_without_a_pipeline(mesh, schedule, how):
    policy = None if how == "autocast" else MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    options, plain = {"mp_policy": policy, "fp8": how == "fp8"}, Gpt(layers=4)
    model, _ = pipelined(mesh, {"pp": 2, "dp": 2}, plain, schedule=schedule, **options)
    other = parallelize(copy.deepcopy(plain), mesh["dp"], kwargs=text(), **options)

    def loss_fn(model, batch):
        with torch.autocast(mesh.device_type, torch.bfloat16, enabled=how == "autocast"):
            return model(**batch)

    assert_close(*(forward_backward(each, *batches(), loss_fn=loss_fn) for each in (model, other)), **CLOSE)
    for got, want in zip(model.parameters(), other.parameters(), strict=True):
        assert (whole(got.grad) - whole(want.grad)).norm() <= 0.01 * whole(want.grad).norm()


@pytest.mark.parametrize("schedule", SCHEDULES)
@on_mesh(pp=2, dp=2)
def test_own_batches_with_a_scaler_add_to_what_is_there(mesh, schedule):
    model, reference = pipelined(mesh, {"pp": 2, "dp": 2}, Gpt(layers=4), schedule=schedule, local_batches=True)
    parts, scaler = batches(3), torch.amp.GradScaler(mesh.device_type, init_scale=4.0)
    for _ in range(2):
        loss = forward_backward(model, *(parts[:1], parts[1:])[mesh.get_local_rank("dp")], scaler=scaler)
        assert_close(loss, accumulate(reference, parts), **CLOSE)
    scaler.unscale_(torch.optim.SGD(model.parameters()))
    assert_same_gradients(model, reference)


@on_mesh(pp=2, dp=2)
def test_the_loaders_batches_and_a_microbatch_with_no_target(mesh):
    model, reference = pipelined(mesh, {"pp": 2, "dp": 2}, Gpt(layers=3))
    batch = text(rows=7)
    rows = [{name: x[at].cpu() for name, x in batch.items()} for at in range(7)]
    with torch.device("cpu"):
        (loaded,) = DataLoader(rows, regrouped(mesh, pp=2, dp=2), 7)
    assert_close(forward_backward(model, loaded, microbatches=3), accumulate(reference, [batch]), **CLOSE)
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("axes", MESHES[:3], ids=str)
@on_mesh(ranks=4)
def test_the_plain_loop_accumulates_and_takes_a_penalty(mesh, axes):
    model, reference = pipelined(mesh, axes, Gpt(layers=4), schedule="interleaved")
    first, second = batches(2)

    def twice(each):
        penalty = each.head.weight.square().sum() + each.blocks[2].out.bias.sum()
        (each(**first) + whole(penalty)).backward()
        return each(**second) + each(second["input_ids"]).logsumexp(-1).mean()

    assert_same_backward(model, reference, twice)
    with pytest.raises(PlanError, match="takes neither inputs="):
        torch.autograd.grad(model(**first), [model.places])
    assert verify(reference, model, kwargs=first)


@pytest.mark.parametrize("schedule", SCHEDULES)
@on_mesh(pp=2, dp=2)
def test_dropout_differs_between_stages_and_leaves_the_generators_alike(mesh, schedule):
    masks = []

    class Dropping(Block):
        def forward(self, x):
            return x + self.out(torch.nn.functional.dropout(x * 0 + 1, 0.5))

    class Seeing(Work):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.overloadpacket.__name__ == "addmm" and type(args[1]) is torch.Tensor and not args[1].is_meta:
                masks.extend([str(args[1].tolist())] * (set(args[1].unique().tolist()) == {0, 2}))
            return super().__torch_dispatch__(op, types, args, kwargs)

    model, _ = pipelined(mesh, {"pp": 2, "dp": 2}, Gpt(Dropping, layers=4), schedule=schedule)
    with Seeing():
        for _ in range(2):
            forward_backward(model, *batches(3, length=8))
    drawn = [mask for told in mesh.group().exchange(masks) for mask in told]
    assert len(set(drawn)) == len(drawn) == 2 * 3 * 4 * 2
    assert (
        len(set(map(str, mesh.group().exchange([torch.rand(2).tolist(), torch.rand(2, device="cpu").tolist()])))) == 1
    )


@on_mesh(ranks=4)
def test_a_model_on_meta_is_initialized_and_resumes_on_any_mesh(mesh, tmp_path):
    def built(axes, **options):
        with torch.device("meta"):
            model = Stack()
        parallelize(model, regrouped(mesh, **axes), kwargs=text(), **options).to_empty(device=mesh.device)
        torch.manual_seed(0)
        model.apply(lambda module: getattr(module, "reset_parameters", int)())
        return model, torch.optim.AdamW(model.parameters(), eps=1e-3)

    def step(model, optimizer):
        forward_backward(model, *batches())
        optimizer.step()
        optimizer.zero_grad()

    reference, meshes = built({"dp": 4}), [{"pp": 4}, {"pp": 2, "tp": 2}, {"dp": 4}, {"pp": 2, "dp": 2}]
    for at, axes in enumerate(meshes):
        model, optimizer = built(axes, schedule="interleaved")
        if at:
            state = dict(zip(("model", "optimizer"), checkpoint.get_state_dict(model, optimizer), strict=True))
            checkpoint.load(state, checkpoint_id=tmp_path)
            checkpoint.set_state_dict(
                model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
            )
        step(model, optimizer), step(*reference)
        assert_close(whole(model.state_dict()), whole(reference[0].state_dict()), **CLOSE)
        state = dict(zip(("model", "optimizer"), checkpoint.get_state_dict(model, optimizer), strict=True))
        checkpoint.save(state, checkpoint_id=tmp_path)
