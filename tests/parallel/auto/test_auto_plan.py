"""`auto_plan` on small models that each hold one difficulty."""

import collections
import copy
import dataclasses
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import shardmesh.parallel
from shardmesh import collectives, dtensor
from shardmesh.dtensor import Shard, init_device_mesh
from shardmesh.dtensor.debug import CommDebugMode
from shardmesh.parallel import ColwiseParallel, PlanError, RowwiseParallel, auto_plan, parallelize_module
from tests.harness import on_mesh, seeded
from tests.parallel.tensor.support import Block, OwnNorm, assert_matches, mlp, parallel_copy


class Between(nn.Module):
    """Two linear layers with some code between them. The names give nothing away."""

    def __init__(self, code, made=16, taken=16):
        super().__init__()
        self.code, self.b, self.a = code, nn.Linear(taken, 6), nn.Linear(6, made)
        self.extra = nn.Parameter(torch.rand(4) + 0.5)

    def forward(self, x):
        return self.b(self.code(self, self.a(x)))


def attend(q, k, v):
    q, k, v = (x.unflatten(-1, (-1, 2)).transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(1, 2).flatten(2)


def fused_grouped(_, x):
    return attend(*x.split([x.shape[-1] // 2, x.shape[-1] // 4, x.shape[-1] // 4], -1))


def through_a_buffer(_, x):
    a, b = (part.unflatten(-1, (-1, 2)) for part in x.chunk(2, -1))
    buffer = a.new_empty(*a.shape[:-1], 4)
    buffer[..., :2], buffer[..., 2:] = a, b
    return buffer.softmax(-1)[..., 1:3].flatten(2)


# The code, the two widths, how the first layer must be cut, and whether plain shards are safe.
SPLITTABLE = {
    "pointwise": (lambda m, x: F.gelu(x), 16, 16, Shard(-1), True),
    "gate-and-up": (lambda m, x: torch.mul(*x.chunk(2, -1)), 16, 8, Shard(-1, groups=2), True),
    "interleaved-gate": (lambda m, x: x[..., ::2] * x[..., 1::2], 16, 8, Shard(-1, block=2), True),
    "uneven-interleaved": (lambda m, x: x[..., ::2] * x[..., 1::2], 14, 7, Shard(-1, block=2), False),
    "buffer-for-heads": (through_a_buffer, 24, 12, Shard(-1, block=2, groups=2), False),
    "fused-qkv": (lambda m, x: attend(*x.chunk(3, -1)), 24, 8, Shard(-1, block=2, groups=3), True),
    "fused-grouped-qkv": (fused_grouped, 32, 16, Shard(-1, block=(4, 2, 2)), True),
    "uneven-heads": (lambda m, x: attend(*x.chunk(3, -1)), 36, 12, Shard(-1, block=2, groups=3), False),
    "fixed-head-count": (lambda m, x: x.view(2, 5, 4, -1).softmax(-1).flatten(2), 16, 16, Shard(-1, block=4), False),
    "reads-the-width": (lambda m, x: x / x.shape[-1], 16, 16, Shard(-1), False),
    "width-in-a-tensor": (lambda m, x: x / torch.tensor(x.shape[-1]), 16, 16, Shard(-1), False),
    "shared-weight": (
        lambda m, x: (x.unflatten(-1, (-1, 4)) * m.extra).softmax(-1).flatten(2),
        16,
        16,
        Shard(-1, block=4),
        False,
    ),
    "dropout": (lambda m, x: F.dropout(x, 0.5, m.training), 16, 16, Shard(-1), False),
    "mean-of-all": (lambda m, x: x - x.mean(-1, keepdim=True), 16, 16, Shard(-1), False),
}


@pytest.mark.parametrize("case", SPLITTABLE)
@on_mesh(tp=4)
def test_the_cut_follows_from_the_code_between_two_layers(mesh, case):
    code, made, taken, cut, plain = SPLITTABLE[case]
    reference, x = Between(code, made, taken).eval(), seeded(2, 5, 6)
    # On meta no check against the unsplit model can make up for the analysis.
    plan = auto_plan(copy.deepcopy(reference).to("meta"), mesh, args=(x,))
    assert (type(plan["a"]), type(plan["b"])) == (ColwiseParallel, RowwiseParallel)
    assert (plan["a"].output_layouts, plan["a"].use_local_output) == ((cut,), plain)
    assert repr(auto_plan(reference, mesh, args=(x,))) == repr(plan)
    assert_matches(parallel_copy(reference.train(), mesh, plan), reference, x)


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        (lambda m, x: x.softmax(-1), "combined with all the others"),
        (lambda m, x: torch.fft.fft(x).real, "needs all the features"),
        (lambda m, x: x + m.a.weight.sum(), "its weight is also read by"),
        (lambda m, x: torch.zeros(x.shape).copy_(x), "writes the features into a whole tensor"),
    ],
    ids=["softmax", "fft", "weight", "buffer"],
)
@on_mesh(tp=4)
def test_what_cannot_be_split_stays_whole_with_a_reason(mesh, code, reason):
    reference, x = Between(code), seeded(2, 5, 6)
    plan = auto_plan(reference, mesh, args=(x,))
    assert "a" not in plan
    assert reason in plan.whole["a"]
    assert f"# a stays whole: {plan.whole['a']}" in repr(plan)
    assert_matches(parallel_copy(reference, mesh, plan), reference, x)


@on_mesh(tp=2)
def test_the_check_catches_what_the_trace_cannot_see(mesh):
    def by_type(_, x):
        return x * 2 if isinstance(x, dtensor.DTensor) else x

    reference, x = nn.Sequential(Between(by_type, 15, 15), mlp()), seeded(2, 5, 6)
    plan = auto_plan(reference, mesh, args=(x,))
    assert list(plan) == ["1.0", "1.2"]
    assert "failed the check" in plan.whole["0.a"]
    assert_matches(parallel_copy(reference, mesh, plan), reference, x)


class Skipping(Between):
    chance = 1.0

    def forward(self, x):
        return x if self.training and torch.rand(()) < self.chance else super().forward(x)


@on_mesh(tp=2)
def test_a_layer_that_the_example_happens_to_skip_keeps_one_devices_dropout(mesh):
    reference, x = Skipping(SPLITTABLE["dropout"][0]), seeded(2, 5, 6)
    plan = auto_plan(reference, mesh, args=(x,))
    assert list(plan) == ["b", "a"]
    reference.chance = 0.0
    assert_matches(parallel_copy(reference, mesh, plan), reference, x)


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down, self.up = nn.Linear(base.in_features, 2, False), nn.Linear(2, base.out_features, False)

    def forward(self, x):
        return self.base(x) + 0.5 * self.up(self.down(x))


@pytest.mark.parametrize("sequence_parallel", [False, True])
@on_mesh(tp=4)
def test_lora_adapters(mesh, sequence_parallel):
    reference, x = nn.Sequential(Block(), Block()), seeded(2, 8, 16)
    for block in reference:
        block.attn.q, block.attn.o = Adapted(block.attn.q), Adapted(block.attn.o)
    plan = auto_plan(reference, mesh, args=(x,), sequence_parallel=sequence_parallel)
    kinds = {name: type(plan.get(f"1.attn.{name}")) for name in ("q.base", "q.up", "o.base", "o.down")}
    assert list(kinds.values()) == [ColwiseParallel, ColwiseParallel, RowwiseParallel, RowwiseParallel]
    assert "failed the check" not in repr(plan)
    assert_matches(parallel_copy(reference, mesh, plan), reference, x)


class AdaptedLinear(nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.down, self.up = nn.Parameter(torch.randn(inputs, 2)), nn.Parameter(torch.randn(2, outputs))
        self.drop = nn.Dropout()

    def forward(self, x):
        return super().forward(x) + self.drop(x) @ self.down @ self.up


@on_mesh(tp=4)
def test_adapters_that_are_parameters_of_a_linear_layer(mesh):
    reference, x = nn.Sequential(AdaptedLinear(6, 8), nn.Tanh(), AdaptedLinear(8, 6)), seeded(2, 5, 6)
    plan = auto_plan(copy.deepcopy(reference).to("meta"), mesh, args=(x,))
    assert list(map(type, plan.values())) == [ColwiseParallel, RowwiseParallel]
    assert_matches(parallel_copy(reference, mesh, plan), reference, x)


class Merging(AdaptedLinear):
    """In eval mode, the adapter is folded into the weight."""

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data += (-1 if mode else 1) * (self.down @ self.up).t().detach()
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) if self.training else F.linear(x, self.weight, self.bias)


@on_mesh(tp=2)
def test_a_layer_that_rewrites_its_weight_for_eval_mode_is_left_as_it_was(mesh):
    reference, x = nn.Sequential(Merging(6, 8), nn.Tanh(), Merging(8, 6)), seeded(2, 5, 6)
    before = copy.deepcopy(reference.state_dict())
    plan = auto_plan(reference, mesh, args=(x,))
    assert_close(reference.state_dict(), before, rtol=0, atol=0)
    assert list(plan) == ["0", "2"]
    assert_matches(parallel_copy(reference, mesh, plan).eval(), reference.eval(), x)


class Biased(nn.Module):
    """Attention whose bias for each head comes from a wide network of its own."""

    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(8, 8) for _ in range(4))
        self.bias = mlp(1, 64, 4)

    def forward(self, x):
        q, k, v = (layer(x).unflatten(-1, (4, 2)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        bias = self.bias(torch.arange(x.shape[1], dtype=x.dtype, device=x.device)[:, None]).t()[:, None]
        return self.o(((q @ k.mT + bias).softmax(-1) @ v).transpose(1, 2).flatten(2))


@on_mesh(tp=4)
def test_attention_is_split_before_the_network_that_makes_its_bias(mesh):
    reference, x = Biased(), seeded(2, 5, 8)
    plan = auto_plan(reference, mesh, args=(x,))
    assert list(plan) == ["q", "k", "v", "o", "bias.2"]
    assert_matches(parallel_copy(reference, mesh, plan), reference, x)


@pytest.mark.parametrize("batch_first", [True, False])
@on_mesh(tp=4)
def test_torchs_own_transformer_layers(mesh, batch_first):
    layer = nn.TransformerEncoderLayer(12, 6, 20, dropout=0.0, batch_first=batch_first)
    reference, x = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), seeded(4, 4, 12)
    plan = auto_plan(reference, mesh, args=(x,), sequence_parallel=True)
    assert not plan.whole
    assert plan["layers.0.norm1"].output_layouts == (Shard(int(batch_first)),)
    assert_matches(parallel_copy(reference, mesh, plan), reference, x)


class Smoothed(nn.Module):
    def forward(self, x):
        return x + x.roll(1, 1)


@on_mesh(tp=4)
def test_the_sequence_is_gathered_where_positions_meet_and_at_the_end(mesh):
    reference, x = nn.Sequential(Block(), Smoothed(), Block(), OwnNorm(16)), seeded(2, 8, 16)
    plan = auto_plan(reference, mesh, args=(x,), sequence_parallel=True)
    assert (type(plan["0"]).__name__, plan["3"].use_local_output) == ("PrepareModuleOutput", True)
    model = parallel_copy(reference, mesh, plan)
    for length in (8, 5, 1):
        assert type(model(seeded(2, length, 16))) is torch.Tensor
        assert_matches(model, reference, seeded(2, length, 16))


@on_mesh(tp=2)
def test_planning_leaves_no_mark_and_prints_as_code(mesh):
    model, x = nn.Sequential(mlp(), nn.BatchNorm1d(6), nn.Dropout(), mlp(hidden=7)).eval(), seeded(4, 6)
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    plan = auto_plan(model, mesh, args=(x,))
    assert_close((model.state_dict(), torch.get_rng_state()), (before, state), rtol=0, atol=0)
    assert not model.training
    assert all(p.grad is None and type(p) is nn.Parameter for p in model.parameters())
    retyped = eval(repr(plan), vars(shardmesh.parallel) | vars(dtensor))
    assert repr(retyped) == repr(dict(plan))
    with CommDebugMode() as sent:
        parallelize_module(model, mesh, retyped, src_data_rank=None)(x)
    assert dict(sent.get_comm_counts()) == {"all_reduce": 2}


Box = dataclasses.make_dataclass("Box", ["x"])


class Unboxing(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = mlp()

    def forward(self, box):
        self.last = Box(types.SimpleNamespace(result=self.mlp(box.x)))
        return self.last.x.result


class Unreadable(collections.UserDict):
    def __getitem__(self, key):
        raise AssertionError("a mapping that loads on demand was read")


@on_mesh(tp=2)
def test_what_a_module_keeps_is_not_in_the_way(mesh):
    model, box = Unboxing(), Box(seeded(3, 6))
    model.samples = Unreadable(first=None)
    model(box)
    assert len(auto_plan(model, mesh, args=(box,))) == 2


@on_mesh(tp=2)
def test_bad_input(mesh):
    x, rank = seeded(3, 6), mesh.get_local_rank()
    with pytest.raises(PlanError, match="could not run Sequential on the example"):
        auto_plan(mlp(), mesh, args=(seeded(3, 5),))
    with pytest.raises(PlanError, match="example tensor 0 differs between ranks 0 and 1"):
        auto_plan(mlp(), mesh, args=(x + rank,))
    with pytest.raises(PlanError, match="example tensor 0 differs between ranks 0 and 1"):
        auto_plan(Unboxing(), mesh, args=(Box(x + rank),))
    with pytest.raises(PlanError, match="before parallelizing"):
        auto_plan(parallelize_module(mlp(), mesh, {"0": ColwiseParallel()}), mesh, args=(x,))
    torch.manual_seed(rank)
    with pytest.raises(PlanError, match=r"parameter 0\.weight differs.*manual_seed"):
        auto_plan(mlp(), mesh, args=(x,))


def test_a_large_model_on_meta_is_planned_for_a_job_that_is_not_there():
    collectives.init(backend="dry", rank=5, world_size=8)
    with torch.device("meta"):
        model, x = nn.Sequential(Block(8192, 128, 28672), Block(8192, 128, 28672)), torch.empty(1, 4096, 8192)
    plan = auto_plan(model, init_device_mesh("cpu", (8,)), args=(x,), sequence_parallel=True)
    assert plan["1.attn.k"].output_layouts == (Shard(-1, block=128),)
    assert not plan.notes


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(6, 8), nn.Linear(8, 6)

    def forward(self, x):
        self.kept = self.b(self.a(x) * x[..., :1])
        return self.kept


@pytest.mark.parametrize("ranks", [1, 2])
@on_mesh(tp=2)
def test_an_input_used_inside_a_region_gets_its_gradient_though_the_example_has_none(mesh, ranks):
    mesh = init_device_mesh(mesh.device_type, (2 // ranks, ranks), mesh_dim_names=("dp", "tp"))["tp"]
    reference, x = Gate(), seeded(3, 6)
    model = copy.deepcopy(reference)
    model(x)
    assert_matches(parallelize_module(model, mesh, auto_plan(model, mesh, args=(x,))), reference, x)


@on_mesh(tp=2, backends=("nccl",))
def test_weights_on_the_cpu_are_checked_there(mesh):
    with torch.device("cpu"):
        assert list(auto_plan(mlp(), mesh, args=(seeded(3, 6),))) == ["0", "2"]
