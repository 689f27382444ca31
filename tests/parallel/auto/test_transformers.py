"""Unmodified models from transformers under `auto_plan`, against one device."""

import copy
import functools
from collections import Counter

import pytest
import torch
from torch.testing import assert_close

from shardmesh import collectives
from shardmesh.dtensor import DTensor, init_device_mesh, strict
from shardmesh.parallel import auto_plan, fully_shard, parallelize_module
from shardmesh.parallel.analysis.example import Example
from shardmesh.parallel.analysis.model import ModelAnalysis
from shardmesh.parallel.auto.planner import plan_from
from tests.harness import long, on_mesh
from tests.parallel.auto.families import FAMILIES, NAMED, batch, build
from tests.parallel.tensor.support import CLOSE, assert_same_gradients, assert_same_weights

OTHERS = [name for name in FAMILIES if name not in NAMED]


def shard_by_blocks(model, mesh):
    for block in [module for module in model.modules() if type(module).__name__ in model._no_split_modules]:
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)


@functools.cache
def analysis_of(family, dropout):
    return ModelAnalysis(build(*FAMILIES[family], dropout=dropout), Example.of((), batch(FAMILIES[family][0])))


@functools.cache
def checked_plan(family, mesh, sequence_parallel, dropout):
    """Planning takes longer than training, so the tests share the plans."""
    plan = plan_from(analysis_of(family, dropout), mesh, sequence_parallel)
    assert "failed the check" not in repr(plan)
    return plan


@functools.cache
def plan_of_one_rank(family, size, sequence_parallel):
    collectives.init(backend="dry", rank=size - 1, world_size=size)
    mesh, example = init_device_mesh("cpu", (size,)), batch(FAMILIES[family][0])
    plan = auto_plan(build(*FAMILIES[family]), mesh, kwargs=example, sequence_parallel=sequence_parallel)
    collectives.shutdown()
    return plan


def planned(family, mesh, sequence_parallel, dropout=False, plan=None):
    plan = plan or checked_plan(family, mesh, sequence_parallel, dropout)
    reference = build(*FAMILIES[family], dropout=dropout)
    model = parallelize_module(copy.deepcopy(reference), mesh, plan)
    split = sum(p.numel() for p in model.parameters() if isinstance(p, DTensor) and p.placements[0].is_shard())
    assert split > 0.6 * sum(p.numel() for p in model.parameters())
    return model, reference


def assert_trains_alike(family, model, reference, share=lambda x: x, mean=lambda loss: loss):
    optimizers = [torch.optim.SGD(module.parameters(), 0.05, momentum=0.9) for module in (model, reference)]
    for step, length in enumerate((8, 7, 7)):
        example = batch(FAMILIES[family][0], 4, length, step)
        torch.manual_seed(step)
        with strict():
            got = model(**{name: share(x) for name, x in example.items()})
            got.loss.backward()
        torch.manual_seed(step)
        want = reference(**example)
        want.loss.backward()
        assert type(got.logits) is torch.Tensor
        assert_close(mean(got.loss.detach()), want.loss, **CLOSE)
        assert_same_gradients(model, reference)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(model, reference, **CLOSE)


def collectives_per_block(family, mesh, sequence_parallel):
    """What a step sends with one more layer, which leaves out the embeddings' and the head's collectives."""
    head, model_type, options = FAMILIES[family]
    depth, counts = next(name for name in options if "layer" in name), []
    for layers in (1, 2):
        model, sent = build(head, model_type, options | {depth: layers}), []
        plan = auto_plan(model, mesh, kwargs=batch(head), sequence_parallel=sequence_parallel)
        parallelize_module(model, mesh, plan, src_data_rank=None)
        with collectives.observe(sent.append):
            model(**batch(head)).loss.backward()
        counts.append(Counter(record.kind for record in sent))
    return dict(counts[1] - counts[0])


# The test under FSDP trains every family both ways, so here the second way is a repeat.
WAYS = [(family, index % 2 == 0) for index, family in enumerate(NAMED)]


@pytest.mark.parametrize(("family", "sequence_parallel"), WAYS + [long(family, not way) for family, way in WAYS])
@on_mesh(tp=4)
def test_training_under_tensor_parallelism(mesh, family, sequence_parallel):
    assert_trains_alike(family, *planned(family, mesh, sequence_parallel))


@pytest.fixture
def plan(family, sequence_parallel):
    """Made here for all the ranks."""
    return plan_of_one_rank(family, 2, sequence_parallel)


@pytest.mark.parametrize("sequence_parallel", [False, True], ids=["tp", "sp"])
@pytest.mark.parametrize("family", NAMED)
@on_mesh(dp=2, tp=2)
def test_training_under_fsdp_over_tensor_parallelism(mesh, family, sequence_parallel, plan):
    model, reference = planned(family, mesh["tp"], sequence_parallel, plan=plan)
    shard_by_blocks(model, mesh["dp"])

    def mean(loss):
        mesh.group("dp").all_reduce(loss, "avg")
        return loss

    assert_trains_alike(family, model, reference, lambda x: x.chunk(2)[mesh.get_local_rank("dp")], mean)


@pytest.mark.parametrize("family", NAMED)
def test_a_block_sends_what_a_hand_written_plan_would(family):
    collectives.init(backend="dry", rank=3, world_size=4)  # The rank that gets none of the 6 heads.
    mesh = init_device_mesh("cpu", (4,))
    # Two regions in a block. A T5 layer is an encoder's two and a decoder's three, one of which has two inputs.
    regions, inputs = (5, 6) if family == "t5" else (2, 2)
    sent = collectives_per_block(family, mesh, False)
    assert set(sent) == {"all_reduce"}
    assert 2 * regions <= sent["all_reduce"] <= regions + inputs
    sent = collectives_per_block(family, mesh, True)
    assert set(sent) <= {"all_gather", "reduce_scatter", "all_reduce"}
    assert sent["all_gather"] + sent["reduce_scatter"] + 2 * sent.get("all_reduce", 0) <= 2 * (regions + inputs)


@pytest.mark.long
@pytest.mark.parametrize("family", OTHERS)
@on_mesh(tp=2)
def test_other_families(mesh, family):
    assert_trains_alike(family, *planned(family, mesh, True))


@pytest.mark.parametrize("family", ["gpt2", "bert"])
@on_mesh(tp=2, backends=("gloo",))  # On CUDA, fused attention draws its own masks.
def test_dropout_gives_one_devices_values(mesh, family):
    assert_trains_alike(family, *planned(family, mesh, True, dropout=True))


@pytest.mark.parametrize(
    ("family", "how"),
    [("llama", "sp"), ("llama-even", "tp"), ("gpt2", "tp"), ("t5", "sp"), ("llama", "fsdp"), ("t5", "fsdp")],
)
@on_mesh(tp=4)
def test_greedy_generation_with_a_cache(mesh, family, how):
    if how == "fsdp":
        reference = build(*FAMILIES[family])
        model = copy.deepcopy(reference)
        shard_by_blocks(model, mesh)
    else:
        model, reference = planned(family, mesh, how == "sp")
    prompt = batch("CausalLM", length=5)["input_ids"]
    mask = torch.ones_like(prompt)
    mask[0, :2] = 0
    options = {"do_sample": False, "use_cache": True, "return_dict_in_generate": True, "output_logits": True}
    got, want = (
        module.eval().generate(prompt, attention_mask=mask, min_new_tokens=4, max_new_tokens=4, **options)
        for module in (model, reference)
    )
    assert_close((got.sequences, got.logits), (want.sequences, want.logits), **CLOSE)


@pytest.mark.parametrize("family", ["llama-even", "gpt2", "t5"])
def test_the_plan_for_a_model_on_meta_is_that_for_real_weights(family):
    real = plan_of_one_rank(family, 2, True)
    collectives.init(backend="dry", rank=0, world_size=2)
    mesh, example = init_device_mesh("cpu", (2,)), batch(FAMILIES[family][0])
    with torch.device("meta"):
        model, example = build(*FAMILIES[family]), {name: x.to("meta") for name, x in example.items()}
    assert repr(dict(auto_plan(model, mesh, kwargs=example, sequence_parallel=True))) == repr(dict(real))


@on_mesh(tp=2)
def test_attention_weights_that_the_example_did_not_ask_for_have_all_the_heads(mesh):
    reference = build(*FAMILIES["llama-even"])
    reference.set_attn_implementation("eager")
    model, example = copy.deepcopy(reference), batch("CausalLM")
    parallelize_module(model, mesh, auto_plan(model, mesh, kwargs=example))
    got, want = (module(**example, output_attentions=True).attentions[0] for module in (model, reference))
    assert_close(got.full_tensor(), want, **CLOSE)


@on_mesh(tp=2, timeout=400)
def test_planned_blocks_compile_and_recompute(mesh):
    torch.compiler.reset()
    model, reference = planned("llama-even", mesh, True)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    for block in model.model.layers:
        block.mlp.compile(backend="aot_eager", fullgraph=True)
    for module in (model, reference):
        module(**batch("CausalLM"), use_cache=False).loss.backward()
    assert_same_gradients(model, reference)
