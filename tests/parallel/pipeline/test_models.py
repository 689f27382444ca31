"""Forwards that do more than pass one tensor on."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from shardmesh.collectives import observe
from shardmesh.parallel import forward_backward, plan_of
from tests.harness import long, on_mesh
from tests.parallel.pipeline.support import SCHEDULES, Layer, Stack, assert_same_step, batches, pipelined
from tests.parallel.tensor.support import CLOSE
from tests.parallel.training.support import WIDTH, Work, assert_same_backward, text


class Tuples(Stack):
    """Blocks take a mask and a table, and return a loss, something without a gradient, and their own argument."""

    class layer(Layer):
        def forward(self, x, mask, *, table):
            y = super().forward(x * table[0] + table[1]).masked_fill(mask[..., None], 0)
            return y, {"loss": y.square().mean(1), "best": y.argmax(-1), "mask": mask}, None

    def through(self, x):
        angles, total = torch.arange(x.shape[1], device=x.device)[:, None] * x.new_ones(WIDTH), 0
        mask = torch.arange(x.shape[1], device=x.device).expand(len(x), -1) == 3
        for block in self.blocks:
            x, more, _ = block(x, mask, table=(angles.cos(), angles.sin()))
            total, mask = total + more["loss"].mean() + more["best"].float().mean(), more["mask"]
        return x, total


class Skips(Stack):
    def through(self, x):
        first = self.blocks[0](x)
        for block in self.blocks[1:]:
            x = block(x + first)
        return x * first, 0


class KeepsItsLoss(Stack):
    class layer(Layer):
        def forward(self, x):
            self.loss = self.up(x).square().mean()
            return super().forward(x)

    def through(self, x):
        self.scale = x.shape[1] / 8
        return super().through(x)[0] * self.scale, sum(block.loss for block in self.blocks)


class Hooked(Stack):
    def __init__(self):
        super().__init__()
        for block in self.blocks[1:]:
            block.up.register_forward_hook(self.record)

    def record(self, module, args, y):
        self.seen.append(y)

    def through(self, x):
        self.seen = []
        return super().through(x)[0], torch.stack(self.seen).square().mean()


class FillsAList(Stack):
    class layer(Layer):
        def forward(self, x, losses):
            losses.append(x.mean())
            return super().forward(x)

    def through(self, x):
        losses = []
        for block in self.blocks:
            x = block(x, losses)
        return x, sum(losses)


class WritesInPlace(Stack):
    class layer(Layer):
        def forward(self, x):
            x += self.down(self.up(x.clone()))
            return x

    def through(self, x):
        for block in self.blocks:
            block(x)
        return x, 0


class WritesThroughAView(WritesInPlace):
    def through(self, x):
        for block in self.blocks:
            block(x[:, 2:])
        return x, 0


class AddsToZeros(Stack):
    def through(self, x):
        total = torch.zeros((), device=x.device)
        for block in self.blocks:
            total += (x := block(x)).square().mean()
        return x, total


class ReadsValues(Stack):
    def through(self, x):
        for block in self.blocks:
            x = block(x)
            x = x / max(x.abs().max().item(), 1) if x.isfinite().all() else x * 0
        return x, x[x > 0].mean() + x.detach().mean((0, 2)).tolist()[1]


class Loops(Stack):
    def through(self, x):
        return super().through(super().through(x)[0])


class ReadsWeights(Stack):
    def through(self, x):
        x = super().through(x + self.blocks[3].down.bias)[0]
        return x + self.blocks[0].down.bias, (x @ self.words.weight.T).logsumexp(-1).mean()


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


class HasAFunction(Stack):
    def through(self, x):
        for block in self.blocks:
            x = Doubled.apply(block(x))
        return x, 0


class Checkpoints(Stack):
    def through(self, x):
        for at, block in enumerate(self.blocks):
            x = checkpoint(block, x, use_reentrant=bool(at % 2))
        return x, 0


class Routes(Stack):
    """Which layers run, and on how many tokens, depends on values."""

    class layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.experts = nn.Linear(WIDTH, 2), nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))

        def forward(self, x):
            tokens = x.flatten(0, 1)
            (weights, chosen), y = self.gate(tokens).softmax(-1).max(-1), torch.zeros_like(tokens)
            for at, expert in enumerate(self.experts):
                (rows,) = torch.where(chosen == at)
                y.index_add_(0, rows, expert(tokens[rows]) * weights[rows, None])
            return x + y.view_as(x)


class CallsParts(Stack):
    def through(self, x):
        for block in self.blocks[:3]:
            x = block.forward(x)
        return self.blocks[3].down(self.blocks[3].up(x)), 0


class Frozen(Stack):
    def __init__(self):
        super().__init__()
        for module in (self.words, self.blocks[0], self.blocks[2], self.head):
            module.requires_grad_(False)


class DropsABranch(Stack):
    def through(self, x):
        self.blocks[1](self.blocks[0](x))
        return self.blocks[3](self.blocks[2](x).detach() + x), 0


class Normalizes(Stack):
    class layer(Layer):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(WIDTH)

        def forward(self, x):
            return super().forward(self.norm(x.mT).mT)


REGULAR = [Tuples, Skips, KeepsItsLoss, Hooked, FillsAList, WritesInPlace, ReadsWeights, HasAFunction, Checkpoints]
REGULAR += [Routes, CallsParts, Frozen, DropsABranch, Normalizes]
WAITING = [WritesThroughAView, AddsToZeros, ReadsValues, Loops]
SETTINGS = [({"pp": 4}, "interleaved"), ({"pp": 2, "dp": 2}, "zero_bubble")]
SETTINGS += [long({"pp": 4}, "1f1b"), long({"pp": 2, "dp": 2}, "interleaved"), long({"pp": 2, "tp": 2}, "1f1b")]


@pytest.mark.parametrize(("axes", "schedule"), SETTINGS, ids=str)
@pytest.mark.parametrize("kind", REGULAR + WAITING)
@on_mesh(ranks=4)
def test_a_model_trains_as_on_one_device(mesh, kind, axes, schedule):
    model, reference = pipelined(mesh, axes, kind(), schedule=schedule, blocks=[f"blocks.{at}" for at in range(4)])
    assert_same_step(model, reference, batches(5))
    assert ("all stages waited" in str(plan_of(model))) == (kind in WAITING)
    assert_same_backward(model, reference, lambda each: each(**text()))
    assert_close(dict(model.named_buffers()), dict(reference.named_buffers()), **CLOSE)


@pytest.mark.parametrize("schedule", SCHEDULES)
@on_mesh(pp=2, dp=2)
def test_losses_that_call_twice_read_values_or_ask_a_teacher(mesh, schedule):
    model, reference = pipelined(mesh, {"pp": 2, "dp": 2}, Stack(), schedule=schedule)
    teachers, logged = dict(zip((model, reference), pipelined(mesh, {"pp": 2, "dp": 2}, Stack()), strict=True)), []

    def loss_fn(each, batch):
        with torch.no_grad():
            target = teachers[each](**batch)
        loss = (each(**batch) - target).square() + each(**{name: x.flip(1) for name, x in batch.items()})
        logged.append(loss.item())
        return loss + 0.01 * sum(x.square().sum() for x in each.parameters())

    assert_same_step(model, reference, batches(3), loss_fn, weight=lambda batch: 4)
    assert logged[:3] == pytest.approx(logged[3:], rel=1e-4)


@on_mesh(pp=4)
def test_a_frozen_first_stage_is_sent_no_gradient(mesh):
    model, _ = pipelined(mesh, {"pp": 4}, Frozen(), stages=[1] * 4)
    sent = []
    with observe(sent.append):
        forward_backward(model, *batches(3))
    assert [record.kind for record in sent].count("recv") == [0, 6, 6, 3][mesh.get_local_rank()]


@pytest.mark.parametrize("kind", [Checkpoints, KeepsItsLoss])
@on_mesh(pp=2, dp=2)
def test_recomputation_reaches_what_the_stages_follow(mesh, kind):
    class Deep(kind):
        class layer(kind.layer):
            def __init__(self):
                super().__init__()
                self.down = nn.Sequential(nn.Linear(24, 24), nn.Tanh(), nn.Linear(24, WIDTH))

    options, tanhs = {"recompute": "full"} if kind is KeepsItsLoss else {}, []

    class Seeing(Work):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            tanhs.extend([op] * (op is torch.ops.aten.tanh.default and type(args[0]) is torch.Tensor))
            return super().__torch_dispatch__(op, types, args, kwargs)

    model, reference = pipelined(mesh, {"pp": 2, "dp": 2}, Deep(), stages=[2, 2], **options)
    assert_same_step(model, reference, batches(1))
    with Seeing():
        forward_backward(model, *batches(1))
    assert len(tanhs) == 2 * (3 if kind is KeepsItsLoss else 4)


@on_mesh(pp=2, dp=2)
def test_a_head_that_is_tied_by_hand_keeps_its_logits_lazy(mesh):
    class Tied(Stack):
        def __init__(self):
            super().__init__()
            self.words, self.head = nn.Embedding(1 << 14, WIDTH), None

        def forward(self, input_ids, labels):
            logits = self.through(self.words(input_ids))[0] @ self.words.weight.T
            return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())

    model, reference = pipelined(mesh, {"pp": 2, "dp": 2}, Tied())
    parts = batches(2, length=256)
    assert_same_step(model, reference, parts)
    with Work() as mine:
        forward_backward(model, *parts)
    assert mine.largest <= 2 * 256 * (1 << 14) / 4


class Pair(Layer):
    def twice(self, x):
        return self.down(self.up(x).tanh()) * 2


class CallsMethods(Stack):
    """Code that all stages follow calls layers, and never the forward of the module that holds them."""

    class layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.pair = Pair()

        def forward(self, x):
            self.last = x
            return x + self.pair.twice(x)

    def through(self, x):
        x = super().through(x)[0]
        return x + self.blocks[3].pair.twice(x), 0


@pytest.mark.parametrize("schedule", ["1f1b", "zero_bubble"])
@pytest.mark.parametrize("axes", [{"pp": 2, "dp": 2}, {"pp": 2, "tp": 2}], ids=str)
@on_mesh(ranks=4)
def test_layers_with_our_forward_are_called_from_any_method(mesh, axes, schedule):
    assert_same_step(*pipelined(mesh, axes, CallsMethods(), schedule=schedule, stages=[3, 1]), batches())


class IgnoresATower(Stack):
    class layer(Layer):
        def forward(self, x, memory=None):
            return super().forward(x)

    def __init__(self):
        super().__init__()
        self.other_words = nn.Embedding(*self.words.weight.shape)

    def forward(self, input_ids, labels):
        memory, x = self.blocks[1](self.blocks[0](self.other_words(input_ids))), self.words(input_ids)
        for block in self.blocks[2:]:
            x = block(x, memory)
        return F.cross_entropy(self.head(x)[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


@pytest.mark.parametrize("axes", [{"pp": 4}, {"pp": 2, "dp": 2}, {"pp": 2, "tp": 2}], ids=str)
@on_mesh(ranks=4)
def test_a_tensor_that_is_passed_on_and_never_used_has_no_gradient(mesh, axes):
    model, reference = pipelined(mesh, axes, IgnoresATower(), schedule="zero_bubble")
    assert_same_step(model, reference, batches())
    assert [x.grad is None for x in model.parameters()] == [x.grad is None for x in reference.parameters()]
    model(**text()).backward()
    assert all(x.grad is None or not x.grad.full_tensor().any() for x in model.blocks[:2].parameters())
