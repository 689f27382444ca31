"""The contract of `parallelize`: the program of one device, on any mesh."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from shardmesh.checkpoint import load, save
from shardmesh.dtensor import DTensor, Shard, distribute_tensor
from shardmesh.dtensor.debug import CommDebugMode
from shardmesh.parallel import (
    CPUOffloadPolicy,
    Meter,
    MixedPrecisionPolicy,
    PlanError,
    forward_backward,
    fully_shard,
    gathered,
    parallelize,
    parallelize_module,
    plan_of,
)
from tests.harness import long, on_mesh, on_ranks
from tests.parallel.auto.families import FAMILIES, NAMED, batch, build
from tests.parallel.tensor.support import CLOSE, assert_same_weights, whole
from tests.parallel.training.support import (
    WIDTH,
    WORDS,
    Gpt,
    Work,
    accumulate,
    assert_same_backward,
    assert_same_gradients,
    pair,
    regrouped,
    text,
)

MESHES = [{"dp": 4}, {"tp": 4}, {"dp": 2, "tp": 2}, {"dp_replicate": 2, "dp": 2}, {"tp": 2, "dp_replicate": 2, "pp": 1}]


@pytest.mark.parametrize("axes", MESHES, ids=lambda axes: "-".join(axes))
@on_mesh(dp=4)
def test_training_matches_one_device_with_any_number_of_rows(mesh, axes):
    model, reference = pair(regrouped(mesh, **axes))
    settings = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1, "foreach": True}
    optimizers = [torch.optim.SGD(each.parameters(), **settings) for each in (model, reference)]
    for seed, (rows, length) in enumerate([(4, 8), (5, 7), (1, 9), (2, 3)]):
        given = text(rows, length, seed)
        assert_close(forward_backward(model, given), accumulate(reference, [given]), **CLOSE)
        assert_same_gradients(model, reference)
        assert_close(*(whole(nn.utils.clip_grad_norm_(each.parameters(), 0.5)) for each in (model, reference)), **CLOSE)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(model, reference)


@on_ranks(1)
def test_one_rank_and_no_mesh(group):
    reference = Gpt()
    model = parallelize(copy.deepcopy(reference), recompute="full")
    assert plan_of(model).blocks == ["blocks.0", "blocks.1"]
    assert_same_backward(model, reference, lambda each: each(**text()))


@on_mesh(dp=2, tp=2)
def test_each_rank_does_its_share_of_the_work(mesh):
    model, reference = pair(mesh)
    with Work() as mine:
        forward_backward(model, text())
    with Work() as alone:
        reference(**text()).backward()
    assert mine.products <= 0.3 * alone.products
    assert plan_of(model).slow == {}
    assert "blocks.* (2) runs on each rank's own rows" in str(plan_of(model))


@pytest.mark.parametrize("family", [name if name == "llama" else long(name) for name in NAMED])
@on_mesh(dp=2, tp=2)
def test_families_of_transformers(mesh, family):
    head = FAMILIES[family][0]
    model, reference = pair(mesh, build(*FAMILIES[family]), batch(head))
    given = batch(head, 3, 7, seed=1)
    if "input_ids" in given:
        given["attention_mask"] = (torch.arange(7) < 7 - torch.arange(3)[:, None]).long()
    assert_same_backward(model, reference, lambda each: each(**given).loss)
    assert len(plan_of(model).blocks) == (4 if family == "t5" else 2)
    assert not plan_of(model).slow.keys() & plan_of(model).blocks
    if family in ("llama", "t5"):
        model.eval(), reference.eval()
        options = {"attention_mask": given["attention_mask"].flip(1), "max_new_tokens": 3, "num_beams": 2}
        assert_close(*(each.generate(given["input_ids"], **options) for each in (model, reference)))


@on_mesh(dp=4)
def test_a_routers_loss_sees_all_the_tokens(mesh):
    options = FAMILIES["llama"][2] | {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 1.0}
    options |= {"intermediate_size": 32, "num_hidden_layers": 1}
    model, reference = pair(mesh, build("CausalLM", "mixtral", options), batch("CausalLM"))
    assert_same_backward(model, reference, lambda each: each(**batch("CausalLM", 4)).loss)
    assert not [name for name in plan_of(model).slow if name.endswith("experts")]


@on_mesh(dp=2, tp=2)
def test_a_step_takes_few_more_collectives_than_wrapping_by_hand(mesh):
    reference, given = build(*FAMILIES["llama-even"]), batch("CausalLM", 4)
    given["attention_mask"] = (torch.arange(8) < 8 - torch.arange(4)[:, None]).long()
    model, by_hand = pair(mesh, reference, given)
    parallelize_module(by_hand, mesh["tp"], plan_of(model).tensor)
    for module in (*by_hand.model.layers, by_hand):
        fully_shard(module, mesh=mesh["dp"])
    with CommDebugMode() as ours:
        forward_backward(model, given)
    with CommDebugMode() as theirs:
        by_hand(**{name: x.chunk(2)[mesh.get_local_rank("dp")] for name, x in given.items()}).loss.backward()
    regions = 4  # Each keeps only a shard of its input, and gathers it again in the backward pass.
    assert ours.get_total_counts() <= theirs.get_total_counts() + 4 + regions


@on_mesh(dp=2, tp=2)
def test_parts_of_the_model_and_its_weights_can_be_used_from_outside(mesh):
    def loss(each):
        hidden = each.blocks[0](each.words(text()["input_ids"]) + each.places[:8])
        penalty = sum(parameter.square().sum() for parameter in each.parameters())
        return whole(each.head(hidden).square().mean()) + 0.01 * penalty + each(**text())

    assert_same_backward(*pair(mesh), loss)


@on_mesh(dp=2, tp=2)
def test_a_batch_of_dtensors_is_taken_as_it_is(mesh):
    model, reference = pair(mesh)
    given = {name: distribute_tensor(x, mesh["dp"], [Shard(0)]) for name, x in text(5).items()}
    parts = [{name: x[rows] for name, x in text(5).items()} for rows in (slice(3), slice(3, 5))]
    assert_close(forward_backward(model, given, microbatches=2), accumulate(reference, parts), **CLOSE)
    assert_same_gradients(model, reference)


@on_mesh(dp=4)
def test_a_model_on_meta_starts_alike_on_every_mesh_and_loads(mesh, tmp_path):
    def started(axes, seed):
        with torch.device("meta"):
            model = Gpt()
        parallelize(model, regrouped(mesh, **axes), kwargs=text()).to_empty(device=mesh.device)
        torch.manual_seed(seed)
        for parameter in model.parameters():
            nn.init.normal_(parameter, std=0.2)
        return model

    first, second, third = started({"dp": 4}, 1), started({"dp": 2, "tp": 2}, 1), started({"tp": 4}, 2)
    save({"model": second}, checkpoint_id=tmp_path / "saved")
    load({"model": third}, checkpoint_id=tmp_path / "saved")
    weights = [[x.full_tensor() for x in model.parameters()] for model in (first, second, third)]
    assert_close(weights[1:], weights[:1] * 2, rtol=0, atol=0)
    assert_close(first(**text()), third(**text()), **CLOSE)


@on_mesh(dp=2, tp=2)
def test_unseeded_ranks_train_the_first_ranks_model_and_keep_their_generators(mesh):
    reference = Gpt()
    torch.manual_seed(mesh.get_rank())
    model, before = Gpt(), torch.get_rng_state()
    parallelize(model, mesh, kwargs=text())
    assert torch.get_rng_state().equal(before)
    assert_same_weights(model, reference)


@on_mesh(dp=2, tp=2)
def test_a_copy_is_a_model_of_its_own(mesh):
    model, reference = pair(mesh, recompute="auto")
    forward_backward(model, text())
    twin = copy.deepcopy(model)
    nn.init.zeros_(model.places)
    assert_same_backward(twin, reference, lambda each: each(**text(3)))


@on_mesh(dp=2, tp=2)
def test_mixed_precision_and_offloading(mesh):
    policies = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32), "offload_policy": CPUOffloadPolicy()}
    model, reference = pair(mesh, **policies)
    assert model(text()["input_ids"]).dtype == torch.bfloat16
    assert_close(forward_backward(model, text(), microbatches=2), accumulate(reference, [text()]), rtol=0.02, atol=0)
    for got, want in zip(model.parameters(), reference.parameters(), strict=True):
        assert (got.grad.dtype, got.grad.device.type) == (torch.float32, "cpu")
        assert (got.grad.to(mesh.device).full_tensor() - want.grad).norm() <= 0.05 * want.grad.norm()


@on_mesh(dp=2, tp=2)
def test_gathered_ranks_run_by_themselves(mesh):
    model, reference = pair(mesh)
    share = mesh.get_local_rank("dp")
    with torch.no_grad(), gathered(model), CommDebugMode() as sent:
        for step in range(1 + 2 * share):
            ids = text(2 + share, 3 + step, seed=share)["input_ids"]
            assert_close(model(ids), reference(ids), **CLOSE)
            torch.rand(1)
    assert {record.ranks for record in sent.records} == {mesh.group("tp").ranks}
    assert len(set(mesh.group().exchange(torch.rand(1).item()))) == 1
    assert all(isinstance(x, DTensor) and x.placements[0].is_shard() for x in model.parameters())
    assert_same_backward(model, reference, lambda each: each(**text()))


@on_mesh(dp=2)
def test_the_meter_counts_tokens_and_flops(mesh):
    model, _ = pair(mesh)
    forward_backward(model, text())
    meter = Meter(model, peak_flops=1e9)
    forward_backward(model, text(6, 10), microbatches=2)
    reading = meter.read()
    weights = 2 * (4 * WIDTH * WIDTH + 2 * WIDTH * 24) + WIDTH * WORDS
    assert reading.tokens_per_second * reading.seconds == pytest.approx(60)
    assert reading.utilization * 2e9 * reading.seconds == pytest.approx(60 * (6 * weights + 2 * 6 * WIDTH * 10))
    assert "tokens/s  MFU" in str(reading) and reading.peak_memory > 0
    assert meter.read().tokens_per_second == 0


@on_mesh(dp=2, tp=2)
def test_bad_input_raises_on_every_rank_and_changes_nothing(mesh):
    model, rank = Gpt(), mesh.get_rank()
    for axes, options, message in [
        ({"dp": 2, "tensor": 2}, {}, "unknown axis 'tensor'"),
        ({"dp": 2, "pp": 2}, {"stages": 3}, "must be a multiple of pp=2"),
        ({"dp": 2, "pp": 2}, {"stages": 4}, 'give schedule="interleaved"'),
        ({"dp": 2, "pp": 2}, {"stages": [1, 2], "kwargs": text()}, "deals out 3 blocks, but this model has 2"),
        ({"dp": 2, "pp": 2}, {"stages": [1, -1]}, "stages is their number"),
        ({"dp": 4}, {"ep": 2}, "found no experts"),
        ({"dp": 4}, {"fp8": True}, "needs an example"),
        ({"dp": 4}, {"recompute": "all"}, "recompute is one of"),
        ({"dp": 4}, {"schedule": "gpipe"}, "schedule is one of"),
        ({"dp": 4}, {"keep_matmuls": 2}, "selective"),
        ({"dp": 4}, {"blocks": ["blocks"]}, "has no forward"),
        ({"dp": 4}, {"blocks": ["blocks.0", "blocks.0.mlp"]}, "which holds it"),
        ({"dp": 4}, {"kwargs": text() | ({"mask": 1} if rank == 3 else {})}, "could not run Gpt on the example"),
        ({"tp": 4}, {}, "needs an example"),
    ]:
        with pytest.raises(PlanError, match=message):
            parallelize(model, regrouped(mesh, **axes), **options)
    optimizer = torch.optim.SGD(model.parameters(), 0.1) if rank == 1 else None
    with pytest.raises(PlanError, match="make the optimizer afterwards"):
        parallelize(model, mesh, kwargs=text())
    with pytest.raises(PlanError, match="has not been given to parallelize"):
        forward_backward(model, text())
    del optimizer
    assert type(model) is Gpt and not any(isinstance(x, DTensor) for x in model.parameters())
    parallelize(model, mesh, kwargs=text())
    with pytest.raises(PlanError, match="already called"):
        parallelize(model, mesh, kwargs=text())
    for call in (lambda given: forward_backward(model, given), lambda given: model(**given)):
        with pytest.raises(PlanError, match=r"input_ids.*differs between ranks 0 and 3.*local_batches"):
            call(text(seed=int(rank == 3)))
    assert all(x.grad is None for x in model.parameters())
