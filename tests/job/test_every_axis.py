"""A mixture of experts trains on all axes at once on 16 ranks, and resumes on 3, with the numbers of one device."""

import math
import pickle
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from torch.testing import assert_close
from transformers import MixtralConfig, MixtralForCausalLM
from transformers.models.mixtral import modeling_mixtral

from shardmesh import checkpoint, collectives
from shardmesh.dtensor import init_device_mesh
from shardmesh.dtensor.torch_private import in_backward
from shardmesh.parallel import forward_backward, parallelize
from shardmesh.parallel.auto.planner import plan_from
from shardmesh.parallel.context import methods
from shardmesh.parallel.context.ring.attention import RingAttention
from shardmesh.parallel.training import planning
from tests.dtensor.oracle import assert_own_parts_close
from tests.harness import long, on_ranks
from tests.harness.pool import pool_of

pytestmark = pytest.mark.forks

# Neither 2 nor 3 divides any of these, so shards, shares and runs of positions are all uneven.
WORDS, EXPERTS, ROWS, LENGTH = 37, 7, 7, 11
WIDTH, MICROBATCHES, MAX_NORM = 16, 2, 0.5
STEPS, SAVED_AT = 3, 2
# Relative for losses and norms, and absolute for gradients and weights.
TOLERANCES = {torch.float64: (1e-13, 1e-13), torch.float32: (5e-7, 2e-7)}


class Step(NamedTuple):
    """What one device gets."""

    loss: float
    norm: float
    gradients: dict
    weights: dict


class Case(NamedTuple):
    """The axes and the options of `parallelize` for 16 ranks and for 3, and the model's settings.

    The weights are float64. `casts` is the dtype of the model's norms, routing weights and losses.
    """

    first: tuple[dict, dict]
    second: tuple[dict, dict]
    settings: dict = {}  # noqa: RUF012
    casts: torch.dtype = torch.float64


class _WideTorch:
    def __getattr__(self, name):
        return torch.float64 if name == "float32" else getattr(torch, name)


@contextmanager
def casting_to(dtype):
    """transformers casts "up" to float32 even from float64, and that rounding would hide a small error."""
    with ExitStack() as stack:
        if dtype == torch.float64:
            stack.enter_context(mock.patch.object(modeling_mixtral, "torch", _WideTorch()))
            stack.enter_context(mock.patch.object(torch.Tensor, "float", lambda x: x.double(), create=True))
        yield


def mixtral(seed=0, **settings):
    torch.manual_seed(seed)
    sizes = {"vocab_size": WORDS, "hidden_size": WIDTH, "intermediate_size": 11, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": EXPERTS}
    routers = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
    # torch's grouped matmul, which is transformers' default, takes no float64.
    config = MixtralConfig(**sizes | routers | settings, initializer_range=0.2, experts_implementation="eager")
    return MixtralForCausalLM(config).double()


def adamw(model):
    """With the usual `eps`, a gradient that is only rounding would move its weight by a whole step."""
    return torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3, weight_decay=0.1)


def batch_at(step):
    """Padded rows, of which some are all padding on the last rank along `cp`. Prompts have no labels."""
    tokens = torch.randint(WORDS, (ROWS, LENGTH), generator=torch.Generator().manual_seed(step))
    places, lengths = torch.arange(LENGTH), torch.tensor([11, 9, 4, 11, 7, 10, 5]).roll(step)[:, None]
    mask = places < lengths
    labels = tokens.masked_fill(~mask | (places < lengths // 3), -100)
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}


def on_one_device(settings):
    model, steps = mixtral(**settings), []
    optimizer = adamw(model)
    for step in range(STEPS):
        batch, loss = batch_at(step), 0.0
        is_target = batch["labels"][:, 1:] != -100
        for rows in torch.arange(ROWS).tensor_split(MICROBATCHES):
            share = int(is_target[rows].sum()) / int(is_target.sum())
            term = model(**{name: x[rows] for name, x in batch.items()}).loss.double() * share
            term.backward()
            loss += term.item()
        gradients = {name: x.grad.clone() for name, x in model.named_parameters()}
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM).item()
        assert norm > MAX_NORM
        optimizer.step()
        optimizer.zero_grad()
        steps.append(Step(loss, norm, gradients, {name: x.detach().clone() for name, x in model.named_parameters()}))
    return steps


def take_step(model, optimizer, step, want, tolerances):
    """Compares it with one device's. Returns the collectives and the attention of its forward and backward passes."""
    scalars, tensors, records = {"rtol": tolerances[0], "atol": 0}, {"rtol": 0, "atol": tolerances[1]}, []
    with collectives.observe(records.append), queries_along_cp() as queries:
        loss = forward_backward(model, batch_at(step), microbatches=MICROBATCHES)
    assert_close(loss.item(), want.loss, **scalars)
    assert_own_parts_close({name: x.grad for name, x in model.named_parameters()}, want.gradients, **tensors)
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
    assert_close(norm.item(), want.norm, **scalars)
    optimizer.step()
    optimizer.zero_grad()
    assert_own_parts_close(dict(model.named_parameters()), want.weights, **tensors)
    return records, queries


@contextmanager
def queries_along_cp():
    """The number of entries in each of this rank's, without those of traces and recomputations."""
    counts = []

    def attend(query, *rest):
        if not (query.is_meta or in_backward()):
            counts.append(query.numel())
        return RingAttention.apply(query, *rest)

    with mock.patch.object(methods, "RingAttention", mock.Mock(apply=attend)):
        yield counts


def assert_attention_is_split(model, queries, axes):
    """Every rank has queries, and no two have the same: they differ in the layer, the row, the position or the head."""
    counts = collectives.world().exchange(sum(queries))
    assert min(counts) > 0
    # A share with no row of a micro-batch computes on a made-up one.
    shares = axes.get("dp_replicate", 1) * axes.get("dp", 1)
    rows = sum(max(len(part), shares) for part in torch.arange(ROWS).tensor_split(MICROBATCHES))
    assert sum(counts) == model.config.num_hidden_layers * rows * LENGTH * WIDTH


def assert_weights_are_split(model, optimizer, axes, ep):
    """Only replicas hold an entry twice, and `tp` for norms and routers, and `pp` for a tied weight."""
    pp, replicas, tp = (axes.get(name, 1) for name in ("pp", "dp_replicate", "tp"))
    weights, holders = dict(model.named_parameters()), math.prod(axes.values()) // (pp * replicas)
    held = torch.tensor(collectives.world().exchange([x.to_local().numel() for x in weights.values()]))
    assert held.any(1).all()
    for (name, x), counts in zip(weights.items(), held.t(), strict=True):
        stages = min(pp, 2) if "embed_tokens" in name and model.config.tie_word_embeddings else 1
        in_a_stage = x.numel() * (tp if name.endswith(("norm.weight", "gate.weight")) else 1)
        assert counts.sum() == in_a_stage * stages * replicas, name
        assert counts.max() < 2 * in_a_stage / holders, name
        assert optimizer.state[x]["exp_avg"].to_local().shape == x.to_local().shape, name
        assert ".experts." not in name or len(x.to_local()) <= math.ceil(EXPERTS / ep), name


def assert_each_axis_communicates(records, mesh):
    def kinds(*axes):
        """Of the collectives among exactly the ranks that differ from this one along these axes."""
        places = zip(mesh.mesh_dim_names, mesh.get_coordinate(), strict=True)
        ranks = mesh.mesh[tuple(slice(None) if name in axes else at for name, at in places)].flatten().tolist()
        return {x.kind for x in records if sorted(x.group.ranks) == ranks and "experts" not in x.group.name}

    communicates = {
        "pp": kinds("pp") >= {"send", "recv"},
        "dp_replicate": "all_reduce" in kinds("dp_replicate"),
        "dp": kinds("dp", "cp") >= {"all_gather", "reduce_scatter"},
        "cp": kinds("cp") >= {"send", "recv"} or "all_to_all" in kinds("cp"),
        "tp": kinds("tp") >= {"all_gather", "reduce_scatter"},
    }
    assert [axis for axis in mesh.mesh_dim_names if not communicates[axis]] == []


def assert_tokens_go_to_the_experts(records, model, ep):
    """And no rank gathers a layer's experts."""
    assert {(x.kind, x.group.size) for x in records if "experts" in x.group.name} == {("all_to_all", ep)}
    experts = sum(x.numel() * x.itemsize for x in model.model.layers[0].mlp.experts.parameters())
    assert max(x.nbytes for x in records) < experts


def plan_of_first_ranks(analysis, mesh, sequence_parallel):
    """Planning `tp` takes as long as a step, so only one of its groups does it."""
    own = pickle.dumps(plan_from(analysis, mesh, sequence_parallel)).hex() if 0 in mesh.group().ranks else None
    return pickle.loads(bytes.fromhex(collectives.world().exchange(own)[0]))


def train(axes, options, case, steps, folder, want):
    """After step 0 it starts from the checkpoint in `folder`, in a model that was made with other weights."""
    mesh = init_device_mesh("cpu", tuple(axes.values()), mesh_dim_names=tuple(axes))
    with mock.patch.object(planning, "plan_from", plan_of_first_ranks):
        model = parallelize(mixtral(seed=steps.start, **case.settings), mesh, kwargs=batch_at(0), **options)
    optimizer, ep = adamw(model), options.get("ep", 1)
    state = {"model": model, "optim": optimizer}
    if steps.start:
        checkpoint.load(state, checkpoint_id=folder)
    for step in steps:
        records, queries = take_step(model, optimizer, step, want[step], TOLERANCES[case.casts])
        assert_each_axis_communicates(records, mesh)
        if "cp" in axes:
            assert_attention_is_split(model, queries, axes)
        if ep > 1:
            assert_tokens_go_to_the_experts(records, model, ep)
    assert_weights_are_split(model, optimizer, axes, ep)
    return state


@on_ranks(16, timeout=600)
def start_and_save(world, case, folder, want):
    with casting_to(case.casts):
        state = train(*case.first, case, range(SAVED_AT), folder, want)
    checkpoint.save(state, checkpoint_id=folder)


@on_ranks(3)
def resume(world, case, folder, want):
    with casting_to(case.casts):
        train(*case.second, case, range(SAVED_AT, STEPS), folder, want)


def all_but(axis, **options):
    return {name: 2 for name in ("pp", "dp_replicate", "dp", "cp", "tp") if name != axis}, options


def every_axis(**options):
    return all_but("dp_replicate", **options)


def three(axis, **options):
    return {axis: 3}, options


DEEP, TIED = {"num_hidden_layers": 3}, {"tie_word_embeddings": True}
CASES = {
    "1f1b": Case(every_axis(ep=4), three("dp", ep=3)),
    "interleaved": Case(every_axis(ep=8, schedule="interleaved"), three("pp"), {"num_hidden_layers": 5}),
    "zero-bubble-tied": Case(every_axis(ep=2, schedule="zero_bubble"), three("cp", ep=3), TIED),
    "full-recomputation": Case(every_axis(ep=8, recompute="full", attention="all_to_all"), three("cp")),
    "selective-recomputation": Case(every_axis(ep=2, recompute="selective"), three("dp", recompute="full")),
    "replicas-for-pp": Case(all_but("pp", ep=8), three("pp", schedule="zero_bubble"), DEEP),
    "replicas-for-dp": Case(all_but("dp", ep=4), three("dp", ep=3)),
    "replicas-for-cp": Case(all_but("cp", ep=2), three("cp", ep=3, recompute="selective")),
    "replicas-for-tp": Case(all_but("tp", ep=4, recompute="full"), three("pp"), DEEP | TIED),
    "float32-casts": Case(every_axis(ep=4), three("dp", ep=3), casts=torch.float32),
}


@pytest.mark.parametrize("name", [name if name == "1f1b" else long(name) for name in CASES])
def test_16_ranks_train_and_3_resume_as_one_device(tmp_path, name):
    case = CASES[name]
    with casting_to(case.casts):
        given = {"backend": "gloo", "case": case, "folder": tmp_path, "want": on_one_device(case.settings)}
    start_and_save(**given)
    # The 16 ranks hold 2 GB. After a failure they are gone already.
    pool_of("gloo", 16).close()
    resume(**given)
