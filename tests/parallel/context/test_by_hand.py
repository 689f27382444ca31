"""Models that are written by hand, with the axis `cp`, and PyTorch's `context_parallel`."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention as imported_attention
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from shardmesh import collectives
from shardmesh.parallel import PlanError, context_parallel, context_parallel_unshard, forward_backward, plan_of
from tests.harness import long, on_mesh, seeded
from tests.parallel.context.support import trained
from tests.parallel.training.support import WIDTH, WORDS, Block, Work, pair, regrouped, text


def attention(x, *args, function=None, **options):
    heads = x.unflatten(-1, (2, -1)).transpose(1, 2)
    return (
        (function or F.scaled_dot_product_attention)(heads, heads, heads, *args, **options).transpose(1, 2).flatten(2)
    )


class OwnCheckpoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return attention(x, is_causal=True)

    @staticmethod
    @torch.enable_grad()
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        attention(x, is_causal=True).backward(grad)
        return x.grad


def by_views(x):
    heads = x.unflatten(-1, (4, -1)).transpose(1, 2)
    first = F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).view(x.shape)
    second = F.scaled_dot_product_attention(*[heads.contiguous()] * 3)
    if second.is_cuda:  # In float32, its kernel has one order for all queries.
        second = second.contiguous()
    return first + second.view(-1, *heads.shape[2:]).view(heads.shape).transpose(1, 2).flatten(2)


def across_features(x):
    return F.scaled_dot_product_attention(*[x.unflatten(-1, (4, -1))] * 3).flatten(2)


def by_head_convolution(x):
    heads = x.unflatten(-1, (4, -1)).transpose(1, 2)
    kernel = heads.mean() * torch.linspace(0, 1, 4 * 65).view(4, 1, 65, 1)
    return F.conv2d(heads, kernel, padding=(32, 0), groups=4).transpose(1, 2).flatten(2)


def by_softmax(x):
    hidden = ~torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril()
    return (x @ x.transpose(1, 2)).masked_fill(hidden, -torch.inf).softmax(-1) @ x


# Whether a block with it runs on each rank's own positions.
MIXERS = {
    "given mask": (lambda x, mask: attention(x, mask), True),
    "views": (lambda x, mask: by_views(x), True),
    "scratch": (
        lambda x, mask: torch.baddbmm(torch.empty(len(x), WIDTH, WIDTH), x.mT, x, beta=0)[:, :1] / 9 + x,
        False,
    ),
    "no heads": (lambda x, mask: F.scaled_dot_product_attention(x, x, x, is_causal=True), True),
    "imported by name": (lambda x, mask: attention(x, mask, function=imported_attention), False),
    "own mask": (lambda x, mask: attention(x, torch.ones(x.shape[1], x.shape[1]).tril().bool()), False),
    "own positions": (lambda x, mask: attention(x * torch.arange(x.shape[1])[:, None].cos()), False),
    "scale by length": (lambda x, mask: attention(x, scale=x.shape[1] ** -0.5), False),
    "causal if long": (lambda x, mask: attention(x, is_causal=x.shape[1] > 12), False),
    "mask if it fits": (lambda x, mask: attention(x, mask if mask.shape[-1] == x.shape[1] else None), False),
    "causal unless one": (lambda x, mask: attention(x, is_causal=x.shape[1] > 1), False),
    "checkpoint": (lambda x, mask: checkpoint(attention, x, mask, use_reentrant=False), True),
    "reentrant": (lambda x, mask: checkpoint(partial(attention, is_causal=True), x, use_reentrant=True), True),
    "own checkpoint": (lambda x, mask: OwnCheckpoint.apply(x), False),
    "across features": (lambda x, mask: across_features(x), False),
    "softmax": (lambda x, mask: by_softmax(x), False),
    "shift": (lambda x, mask: F.pad(x, (0, 0, 1, -1)), False),
    "linear attention": (lambda x, mask: (x[..., None] * x[..., None, :]).cumsum(1).mean(-1), False),
    "long kernel": (lambda x, mask: by_head_convolution(x), False),
    "pooling": (lambda x, mask: F.avg_pool1d(x.mT.contiguous(), 3, 1, 1).transpose(1, 2) + x.mean(1, True), False),
}


class Mixing(nn.Module):
    def __init__(self, mixer):
        super().__init__()
        self.first, self.second, self.mixer = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), mixer

    def forward(self, x, mask):
        return x + self.second(MIXERS[self.mixer][0](self.first(x), mask))


class Model(nn.Module):
    def __init__(self, block, takes_mask=True):
        super().__init__()
        self.words, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.blocks, self.takes_mask = nn.ModuleList(block() for _ in range(2)), takes_mask

    def forward(self, input_ids, labels):
        x, places = self.words(input_ids), torch.arange(input_ids.shape[1])
        documents = (input_ids == 3).cumsum(1)
        mask = (documents[:, :, None] == documents[:, None]) & (places <= places[:, None])
        for block in self.blocks:
            x = block.forward(x, mask[:, None]) if self.takes_mask else block(x)
        return F.cross_entropy(self.head(x)[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


@pytest.mark.parametrize("mixer", MIXERS)
@on_mesh(cp=4)
def test_whatever_mixes_positions_is_right(mesh, mixer):
    model = trained(mesh, Model(partial(Mixing, mixer)), text(3, 22), text(1, 13))
    assert ("blocks.0" not in plan_of(model).slow) == MIXERS[mixer][1]


@pytest.mark.parametrize("mixer", ["given mask", "imported by name", "own mask"])
@on_mesh(cp=2)
def test_masks_made_by_hand_are_never_whole(mesh, mixer):
    model, _ = pair(mesh, Model(partial(Mixing, mixer)))
    with Work() as work:
        forward_backward(model, text(1, 1024))
    assert work.largest < 1024**2 / 16


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 24, 0.0)

    def forward(self, x):
        return self.layer(x.transpose(0, 1)).transpose(0, 1)


@on_mesh(cp=2)
def test_torchs_own_layer(mesh):
    assert not plan_of(trained(mesh, Model(Layer, takes_mask=False), text(3, 11), text(1, 8))).slow


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 24, 0.0, batch_first=True)
        self.words, self.encoder = nn.Embedding(WORDS, WIDTH), nn.TransformerEncoder(layer, 2)

    def forward(self, input_ids, labels, is_causal=False):
        mask = nn.Transformer.generate_square_subsequent_mask(input_ids.shape[1], input_ids.device)
        return self.encoder(self.words(input_ids), mask if is_causal else None)


@on_mesh(cp=2)
def test_torchs_encoder_in_evaluation(mesh):
    model, reference = pair(mesh, Encoder().eval())
    for is_causal in (False, True):
        with torch.no_grad(), Work() as work:
            got = model(**text(1, 2048), is_causal=is_causal).full_tensor()
        assert_close(got, reference(**text(1, 2048), is_causal=is_causal), rtol=1e-3, atol=1e-4)
        assert work.largest <= 2048**2 / 16


@on_mesh(cp=2)
def test_attention_that_escapes_on_the_device_is_refused(mesh, monkeypatch):
    monkeypatch.setitem(MIXERS, "by device", (lambda x, mask: attention(x) if x.is_meta else by_softmax(x), True))
    with pytest.raises(PlanError, match="on every device"):
        forward_backward(pair(mesh, Model(partial(Mixing, "by device")))[0], text(1))


@on_mesh(cp=2)
def test_a_setting_that_starts_to_mix_positions_is_noticed(mesh):
    model, reference = pair(mesh, Model(Rolling, takes_mask=False))
    for shift in (0, 1):
        for block in (*model.blocks, *reference.blocks):
            block.shift = shift
        assert_close(model(**text(1)), reference(**text(1)))


class Rolling(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.shift = nn.Linear(WIDTH, WIDTH), 0

    def forward(self, x):
        return self.layer(x.roll(self.shift, 1) if self.shift else x)


class Flattening(nn.Module):
    def __init__(self, has_state):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 24), nn.Linear(24, WIDTH)
        self.register_buffer("steps", torch.ones(()) if has_state else None)

    def forward(self, x):
        scale = 1 if self.steps is None else self.steps.add_(1).clone()
        return self.down(self.up(x.view(-1, WIDTH)).tanh() * scale).view(x.shape)


@pytest.mark.parametrize("has_state", [False, True])
@on_mesh(cp=2)
def test_slices_keep_a_layers_views_and_state(mesh, has_state):
    model = Model(lambda: nn.Sequential(Flattening(has_state)), takes_mask=False)
    trained(mesh, model, text(2, 40), recompute="full", slice_positions=8, blocks=["blocks.0", "blocks.1"])


@on_mesh(cp=2)
def test_compiled_code_is_caught_and_flex_attention_is_refused(mesh):
    layer, x = nn.TransformerEncoderLayer(WIDTH, 2, 24, 0.0, batch_first=True), seeded(1, 8, WIDTH)
    for function in (layer, partial(attention, function=imported_attention)):
        wanted = function(x)
        with context_parallel(mesh, buffers=[x], buffer_seq_dims=[1]):
            out = torch.compile(function, backend="aot_eager")(x)
        assert_close(context_parallel_unshard(mesh, [out], [1]), [wanted], rtol=1e-4, atol=1e-5)
    with context_parallel(mesh), pytest.raises(PlanError, match="flex_attention cannot"):
        attention(x, function=flex_attention)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = OfOneTensor("no heads")

    def forward(self, x):
        return self.inner(x)


class OfOneTensor(Mixing):
    def forward(self, x):
        return super().forward(x, None)


@on_mesh(cp=2)
def test_attention_is_never_sliced(mesh):
    trained(mesh, Model(Attending, takes_mask=False), text(12, 7), text(1, 41), recompute="full", slice_positions=8)


@on_mesh(cp=2)
def test_dropout_differs_between_runs_of_positions_and_is_replayed(mesh):
    model, _ = pair(mesh, reference := Model(partial(Block, 0.5), takes_mask=False))
    again, _ = pair(mesh, reference, recompute="full", slice_positions=1 << 10)
    seen = []
    model.blocks[0].register_forward_hook(lambda module, args, out: seen.append(out.full_tensor()))
    for each in (model, again):
        torch.manual_seed(1)
        forward_backward(each, dict.fromkeys(["input_ids", "labels"], torch.full((1, 8), 5)))
    assert not torch.allclose(*seen[0].chunk(2, 1))
    assert_close(*([x.grad.to_local() for x in each.parameters()] for each in (model, again)))


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 256), nn.GELU(), nn.Linear(256, WIDTH))

    def forward(self, x):
        return x + self.mlp(self.norm(x))


@pytest.mark.parametrize("axes", [{"cp": 4}, {"cp": 2, "tp": 2}, long({"dp": 4})], ids=str)
@on_mesh(cp=4)
def test_feed_forward_layers_run_in_slices(mesh, axes):
    batch, options = text(axes.get("dp", 1), 1023), {"recompute": "full", "slice_positions": 64}
    model = trained(regrouped(mesh, **axes), Model(Wide, takes_mask=False), text(), batch, **options)
    sizes = []
    model.blocks[0].mlp[1].forward = lambda x: (x.is_meta or sizes.append(x.shape[:-1].numel()), F.gelu(x))[1]
    forward_backward(model, batch)
    assert max(sizes) in (64, 65)


@on_mesh(cp=2)
def test_selective_recomputation_sends_nothing_again(mesh):
    counts = []
    for options in ({}, {"recompute": "selective"}, {"recompute": "full"}):
        model, records = trained(mesh, Model(Block, takes_mask=False), text(1), attention="ring", **options), []
        with collectives.observe(records.append):
            forward_backward(model, text(1))
        counts.append(sum(record.kind == "send" for record in records))
    assert counts[0] == counts[1] < counts[2]


@on_mesh(cp=2)
def test_pytorchs_context_parallel(mesh):
    block, x = Block(), seeded(2, 12, WIDTH)
    (wanted := block(x)).square().sum().backward()
    gradients, before = [parameter.grad for parameter in block.parameters()], x.clone()
    block.zero_grad()
    with context_parallel(mesh, buffers=[x], buffer_seq_dims=[1]):
        assert x.shape == (2, 6, WIDTH)
        (out := checkpoint(block, x, use_reentrant=False)).square().sum().backward()
        with pytest.raises(ValueError, match="does not fit the scores of the whole rows"):
            attention(x, torch.ones(6, 6))
    assert torch.equal(x, before)
    assert F.scaled_dot_product_attention is imported_attention
    assert_close(context_parallel_unshard(mesh, [out], [1]), [wanted])
    for parameter in block.parameters():
        mesh.group().all_reduce(parameter.grad)
    assert_close([parameter.grad for parameter in block.parameters()], gradients, rtol=1e-4, atol=1e-4)
    with (
        pytest.raises(ValueError, match="multiple of 2"),
        context_parallel(mesh, buffers=[x[:, 1:]], buffer_seq_dims=[1]),
    ):
        pass
