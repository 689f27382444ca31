"""Each style on its own, against one device."""

import collections
import copy
import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from shardmesh.dtensor import DTensor, Partial, Replicate, Shard, distribute_module, distribute_tensor
from shardmesh.dtensor.debug import CommDebugMode
from shardmesh.parallel import (
    ColwiseParallel,
    MultiheadAttentionParallel,
    ParallelStyle,
    PrepareModuleInput,
    PrepareModuleInputOutput,
    PrepareModuleOutput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from tests.harness import on_mesh, seeded
from tests.parallel.tensor.support import (
    CLOSE,
    OwnNorm,
    Transposed,
    assert_matches,
    assert_same_gradients,
    mlp,
    mlp_plan,
    parallel_copy,
    whole,
)


@pytest.mark.parametrize("hidden", [8, 10, 3], ids=["even", "uneven", "empty-shard"])
@on_mesh(tp=4)
def test_columns_then_rows(mesh, hidden):
    reference = mlp(hidden=hidden)
    model = parallel_copy(reference, mesh, mlp_plan())
    assert [p.placements for p in model.parameters()] == [(Shard(0),), (Shard(0),), (Shard(1),), (Replicate(),)]
    for shape in ((6,), (3, 6), (2, 3, 6), (0, 6)):
        assert_matches(model, reference, seeded(*shape))
    assert isinstance(model[0](seeded(3, 6)), DTensor) == (hidden != 8)
    with CommDebugMode() as sent:
        model(seeded(3, 6).requires_grad_()).sum().backward()
    assert dict(sent.get_comm_counts()) == {"all_reduce": 2}


@on_mesh(tp=1)
def test_a_mesh_of_one_rank(mesh):
    reference = mlp()
    assert_matches(parallel_copy(reference, mesh, mlp_plan()), reference, seeded(3, 6))


@pytest.mark.parametrize("style", [ColwiseParallel, RowwiseParallel])
@on_mesh(tp=3)
def test_every_pair_of_input_and_output_placements(mesh, style):
    placements = [Replicate(), Shard(0), Shard(1), Shard(-1), Partial()]
    for given in placements:
        for wanted in placements:
            reference, x = nn.Linear(7, 5), seeded(3, 4, 7)
            model = parallel_copy(reference, mesh, style(output_layouts=wanted, use_local_output=False))
            model.register_forward_pre_hook(
                lambda _, args, given=given: DTensor.from_local(args[0], mesh).redistribute(mesh, [given])
            )
            assert model(x).placements == (Shard(2) if wanted == Shard(-1) else wanted,)
            assert_matches(model, reference, x)


@on_mesh(tp=2)
def test_complex_weights(mesh):
    reference = nn.Sequential(*(nn.Linear(*size, dtype=torch.complex64) for size in ((3, 4), (4, 3))))
    model = parallel_copy(reference, mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})
    for module in (reference, model):
        module(seeded(2, 3, dtype=torch.complex64)).abs().sum().backward()
    assert_same_gradients(model, reference)


class Joined(nn.Module):
    def __init__(self):
        super().__init__()
        self.even, self.uneven, self.out = nn.Linear(6, 8), nn.Linear(6, 6), nn.Linear(14, 6)

    def forward(self, x):
        return self.out(torch.cat([self.even(x), self.uneven(x)], -1))


@on_mesh(tp=4)
def test_one_uneven_layer_puts_its_region_and_no_other_on_dtensors(mesh):
    reference = nn.Sequential(Joined(), mlp(), nn.Linear(6, 7))
    plan = {"0.*even": ColwiseParallel(), "0.out": RowwiseParallel(), **mlp_plan("1."), "2": ColwiseParallel()}
    model, x = parallel_copy(reference, mesh, plan), seeded(3, 6)
    assert [isinstance(m(x), DTensor) for m in (model[0].even, model[1][0], model[2])] == [True, False, True]
    assert_matches(model, reference, x)


class Squashed(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


@pytest.mark.parametrize("layer", [Transposed, Squashed])
@on_mesh(tp=2)
def test_layers_with_their_own_forward(mesh, layer):
    reference = nn.Sequential(layer(6, 6), nn.Tanh(), layer(6, 6))
    model = parallel_copy(reference, mesh, mlp_plan())
    assert next(model.parameters()).placements == (Shard(1 if layer is Transposed else 0),)
    assert_matches(model, reference, seeded(2, 3, 6))


@pytest.mark.parametrize("hidden", [8, 5], ids=["even", "uneven"])
@on_mesh(tp=4)
def test_a_fused_gate_and_up_weight(mesh, hidden):
    reference = nn.Sequential(nn.Linear(6, 2 * hidden), Swiglu(), nn.Linear(hidden, 6))
    plan = {"0": ColwiseParallel(output_layouts=Shard(-1, groups=2)), "2": RowwiseParallel()}
    model = parallel_copy(reference, mesh, plan)
    assert_matches(model, reference, seeded(3, 6))
    with CommDebugMode() as sent:
        model(seeded(3, 6).requires_grad_()).sum().backward()
    assert dict(sent.get_comm_counts()) == {"all_reduce": 2}


class Swiglu(nn.Module):
    def forward(self, x):
        gate, up = x.chunk(2, -1)
        return F.silu(gate) * up


@pytest.mark.parametrize("rows", [12, 11, 3], ids=["even", "uneven", "empty-shard"])
@on_mesh(tp=4)
def test_embeddings_with_a_padding_row(mesh, rows):
    for padding in (None, 1, rows - 1):
        for style in (RowwiseParallel(input_layouts=Replicate()), ColwiseParallel(output_layouts=Replicate())):
            reference = nn.Embedding(rows, 6, padding_idx=padding)
            assert_matches(parallel_copy(reference, mesh, style), reference, torch.arange(24).view(2, 12) % rows)


@on_mesh(tp=2, backends=("gloo",))
def test_a_split_vocabulary_has_a_split_gradient_and_refuses_other_indices(mesh):
    reference = nn.Embedding(7, 3, padding_idx=5)
    model = parallel_copy(reference, mesh, RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)))
    indices = torch.arange(10).view(2, 5) % 7
    torch.compiler.reset()
    for forward in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
        forward(indices).full_tensor().square().sum().backward()
        reference(indices).square().sum().backward()
        assert_same_gradients(model, reference)
        assert model.weight.grad.placements == (Shard(0),)
    for index in (-1, 7):
        with pytest.raises(IndexError):
            model(torch.tensor([[0, index]]))


class Centred(OwnNorm):
    def forward(self, x):
        return self.gain * (x - x.mean(1, keepdim=True))


class ByLength(OwnNorm):
    def forward(self, x):
        return self.gain * x / x.shape[1]


class Noisy(OwnNorm):
    def forward(self, x):
        return F.dropout(self.gain * x, 0.5, self.training)


@pytest.mark.parametrize("length", [8, 5], ids=["even", "uneven"])
@on_mesh(tp=4)
def test_sequence_parallel_modules_give_one_devices_values(mesh, length):
    local = [nn.LayerNorm(6), nn.RMSNorm(6), OwnNorm(6), nn.LayerNorm(6, elementwise_affine=False)]
    needs_more = [nn.Dropout(0.5), Noisy(6), Centred(6), ByLength(6), nn.LayerNorm((length, 6)), mlp()]
    for reference in local + needs_more:
        style = SequenceParallel(input_layouts=Replicate())
        model, x = parallel_copy(reference, mesh, style), seeded(2, length, 6)
        assert_matches(model, reference, x)
        with CommDebugMode() as sent:
            assert model(x).placements == (Shard(1),)
        assert reference in needs_more or sent.get_total_counts() == 0


@on_mesh(tp=2)
def test_dropout_on_plain_shards_draws_one_devices_mask(mesh):
    model = parallelize_module(nn.Dropout(0.5), mesh, SequenceParallel(sequence_dim=0, use_local_output=True))
    x, rank = seeded(4, 3, 6), mesh.get_local_rank()
    torch.manual_seed(3)
    want = [F.dropout(x, 0.5).chunk(2)[rank] for _ in range(2)]
    torch.manual_seed(3)
    assert_close([model(x.chunk(2)[rank]) for _ in range(2)], want)


Pair = collections.namedtuple("Pair", ["first", "second"])
Box = dataclasses.make_dataclass("Box", ["x", "label"])


class Echo(nn.Module):
    def forward(self, a, b=None, *, c=None):
        return Pair(a, b if c is None else c)


class Boxing(nn.Module):
    def forward(self, x):
        return Box(2 * x, 3 * x), collections.deque([4 * x])


@on_mesh(tp=2)
def test_outputs_are_converted_inside_containers(mesh):
    x, style = seeded(2, 4, 6), SequenceParallel(output_layouts=Replicate(), use_local_output=True)
    box, queue = parallelize_module(Boxing(), mesh, style)(x.chunk(2, 1)[mesh.get_local_rank()])
    assert {type(y) for y in (box.x, box.label, *queue)} == {torch.Tensor}
    assert_close((box.x, box.label, *queue), (2 * x, 3 * x, 4 * x))


@on_mesh(tp=2)
def test_inputs_are_prepared_by_position_by_keyword_and_inside_containers(mesh):
    x = seeded(4, 6)
    mine = x.chunk(2)[mesh.get_local_rank()]
    style = PrepareModuleInput(
        input_layouts=(Shard(0), None),
        desired_input_layouts=(Replicate(), None),
        input_kwarg_layouts={"c": Replicate()},
        desired_input_kwarg_layouts={"c": Shard(0)},
        use_local_output=True,
    )
    model = parallelize_module(Echo(), mesh, style)
    assert_close(model(mine, mine), Pair(x, mine))
    assert_close(model(a=mine, b=None, c=x), Pair(x, mine))
    nested = model({"list": [mine], "box": Box(mine, "kept")}, 3)
    assert_close((nested.first["list"], nested.first["box"].x), ([x], x))
    assert (nested.first["box"].label, nested.second) == ("kept", 3)


@on_mesh(tp=2)
def test_outputs_are_prepared_with_their_gradients(mesh):
    style = PrepareModuleInputOutput(
        input_layouts=(Replicate(), Replicate()),
        desired_input_layouts=(Shard(0), Shard(1)),
        output_layouts=(Shard(0), None),
        desired_output_layouts=(Replicate(), None),
    )
    a, b = seeded(3, 6).requires_grad_(), seeded(3, 6, seed=1)
    out = parallelize_module(Echo(), mesh, style)(a, b)
    assert (type(out), type(out.first), out.second.placements) == (Pair, torch.Tensor, (Shard(1),))
    out.first.backward(b)
    assert_close((out.first, a.grad), (a, b))


@pytest.mark.parametrize(("op", "factor"), [("sum", 1), ("avg", 0.5)])
@on_mesh(tp=2)
def test_a_pending_output_is_reduced(mesh, op, factor):
    style = PrepareModuleOutput(output_layouts=Partial(op), desired_output_layouts=Replicate())
    terms = seeded(2, 3, 6)
    assert_close(parallelize_module(nn.Identity(), mesh, style)(terms[mesh.get_local_rank()]), terms.sum(0) * factor)


class ByChannel(ParallelStyle):
    def _apply(self, module, device_mesh):
        def split(_, layer, mesh):
            layer.weight = nn.Parameter(distribute_tensor(layer.weight, mesh, [Shard(0)]))

        return distribute_module(module, device_mesh, split)


@on_mesh(tp=2)
def test_a_users_own_style(mesh):
    reference = nn.Sequential(nn.Linear(6, 8), nn.RMSNorm(8), nn.Linear(8, 6))
    plan = {"0": ColwiseParallel(use_local_output=False), "1": ByChannel(), "2": RowwiseParallel()}
    assert_matches(parallel_copy(reference, mesh, plan), reference, seeded(3, 6))


@pytest.mark.parametrize("batch_first", [True, False])
@on_mesh(tp=4)
def test_multihead_attention(mesh, batch_first):
    padding, pairs = torch.tensor([[False] * 4 + [True], [False] * 5]), seeded(2 * 6, 3, 5)
    cases = [
        ({}, {"need_weights": False}),
        ({"bias": False}, {"key_padding_mask": padding}),
        ({"kdim": 12, "vdim": 10}, {"attn_mask": pairs, "average_attn_weights": False}),
        ({"dropout": 0.3}, {"attn_mask": pairs[0] > 1, "key_padding_mask": padding}),
    ]
    for options, arguments in cases:
        reference = nn.MultiheadAttention(12, 6, batch_first=batch_first, **options)
        model = parallel_copy(reference, mesh, MultiheadAttentionParallel())
        inputs = [seeded(2, 3, 12), seeded(2, 5, 12, seed=1), seeded(2, 5, reference.vdim, seed=2)]
        inputs = inputs if batch_first else [x.transpose(0, 1) for x in inputs]
        results = []
        for module in (model, reference):
            torch.manual_seed(1)
            given = [x.clone().requires_grad_() for x in inputs]
            y, weights = module(*given, **arguments)
            (F.dropout(y, 0.2).square().sum() + (0 if weights is None else weights.square().sum())).backward()
            results.append((y, weights, [x.grad for x in given]))
        assert_close(*results, **CLOSE)
        assert_same_gradients(model, reference)


@on_mesh(tp=2)
def test_torchs_encoder_keeps_its_styles_in_inference(mesh):
    reference = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    plan = {"self_attn": MultiheadAttentionParallel(), "linear1": ColwiseParallel(), "linear2": RowwiseParallel()}
    model = parallelize_module(copy.deepcopy(reference), mesh, {f"layers.*.{k}": v for k, v in plan.items()})
    x = seeded(2, 5, 8)
    with torch.inference_mode(), CommDebugMode() as sent:
        assert_close(whole(model(x)), reference(x), **CLOSE)
    assert dict(sent.get_comm_counts()) == {"all_reduce": 2}


class TwoGains(OwnNorm):
    def __init__(self, width):
        super().__init__(width)
        self.other = nn.Parameter(torch.rand(width))

    def forward(self, x):
        return (self.gain + self.other) * x


@on_mesh(tp=2)
def test_parameters_with_equal_gradients_do_not_share_them(mesh):
    reference = TwoGains(6)
    model = parallel_copy(reference, mesh, SequenceParallel(input_layouts=Replicate()))
    for _ in range(2):
        assert_matches(model, reference, seeded(2, 4, 6))
