"""Forwards that depend on more than their arguments, or leave more behind than their results."""

import gc
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from shardmesh.collectives import CommunicationError
from shardmesh.parallel import PlanError, forward_backward, parallelize, plan_of
from tests.harness import on_mesh
from tests.parallel.pipeline.support import Layer, Stack, assert_same_step, batches, pipelined
from tests.parallel.tensor.support import CLOSE
from tests.parallel.training.support import WIDTH, accumulate, assert_same_gradients, text

REFUSED = (PlanError, CommunicationError)


class Keeping(Layer):
    def __init__(self):
        super().__init__()
        self.settings, self.rate, self.seen = SimpleNamespace(is_on=False), 0.1, torch.zeros(WIDTH)
        self.register_buffer("mean", torch.ones(WIDTH))
        self.register_buffer("is_set", torch.tensor(False))
        self.register_buffer("table", None)

    def advance(self):
        self.settings.is_on, self.rate = True, 0.9


def stack_of(forward, through=Stack.through):
    return type("Model", (Stack,), {"layer": type("Block", (Keeping,), {"forward": forward}), "through": through})()


def is_switched_on(self, x):
    return Layer.forward(self, x) if self.settings.is_on else x


def is_drawn_in_python(self, x):
    return x if random.random() < 0.3 else Layer.forward(self, x) * np.random.rand()


def is_set_once(self, x):
    if not self.is_set:
        self.mean.copy_(x.detach().mean((0, 1)))
        self.is_set.fill_(True)
    return Layer.forward(self, x - self.mean)


def writes_an_attribute(self, x):
    return Layer.forward(self, x + self.seen.add_(x.detach().mean((0, 1))))


def assigns_a_buffer(self, x):
    self.mean = 0.9 * self.mean + 0.1 * x.detach().mean((0, 1))
    return Layer.forward(self, x * self.mean)


def overwrites_what_it_saves(self, x):
    self.mean.data.lerp_(x.detach().mean((0, 1)), 0.1)
    return Layer.forward(self, x * self.mean)


def notes_its_input(self, x):
    self.mean.copy_(x.detach().mean((0, 1)))
    return Layer.forward(self, x)


def reads_a_blocks_buffer(self, x):
    return Stack.through(self, x)[0] * self.blocks[0].mean, 0


def returns_its_rate(self, x):
    return Layer.forward(self, x), self.rate


def scales_by_rates(self, x):
    for block in self.blocks:
        x, rate = block(x)
        x = x * rate
    return x, 0


def writes_at_an_index(self, x):
    first, gate = self.blocks[0](x) + 1, torch.ones(WIDTH, device=x.device)
    x = Stack.through(SimpleNamespace(blocks=self.blocks[1:]), first + 0)[0]
    best = x.mean((0, 1)).argmax()
    gate[best] = 0
    self.blocks[3].mean[best] += 1
    first[..., : best + 1].zero_()
    return x * gate + first, 0


def keeps_a_ramp(self, x):
    self.ramp = torch.linspace(0.5, 1, x.shape[1])[:, None]
    return Layer.forward(self, x)


def reads_a_blocks_ramp(self, x):
    return Stack.through(self, x)[0] * self.blocks[0].ramp, 0


def fills_a_buffer(self, x):
    if self.table is None or len(self.table) < x.shape[1]:
        self.table = torch.arange(x.shape[1]).cos()[:, None]
    return Layer.forward(self, x + self.table[: x.shape[1]])


def returns_its_rows(self, x):
    return Layer.forward(self, x), len(x) // 4


class SharesANorm(Stack):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH)

    def through(self, x):
        for block in self.blocks:
            x = self.norm(block(x).mT).mT
        return x, 0


ANY_SCHEDULE = {
    "switch": lambda: stack_of(is_switched_on),
    "once": lambda: stack_of(is_set_once),
    "attribute": lambda: stack_of(writes_an_attribute),
    "assigned": lambda: stack_of(assigns_a_buffer),
    "float": lambda: stack_of(returns_its_rate, scales_by_rates),
    "ramp": lambda: stack_of(keeps_a_ramp, reads_a_blocks_ramp),
    "table": lambda: stack_of(fills_a_buffer),
    "rows": lambda: stack_of(returns_its_rows, scales_by_rates),
    "index": lambda: stack_of(Layer.forward, writes_at_an_index),
}
ONE_STAGE_A_RANK = {
    "saved": lambda: stack_of(overwrites_what_it_saves),
    "read": lambda: stack_of(notes_its_input, reads_a_blocks_buffer),
    "shared": SharesANorm,
}


def state_of(model):
    return dict(model.named_buffers()), [getattr(block, "seen", None) for block in model.blocks]


@pytest.mark.parametrize("name", [*ANY_SCHEDULE, *ONE_STAGE_A_RANK])
@pytest.mark.parametrize(("axes", "schedule"), [({"pp": 4}, "1f1b"), ({"pp": 2, "dp": 2}, "interleaved")], ids=str)
@on_mesh(ranks=4)
def test_state_and_settings_are_as_on_one_device(mesh, axes, schedule, name):
    stages = {"stages": [1] * 4, "blocks": [f"blocks.{at}" for at in range(4)]}
    model, reference = pipelined(mesh, axes, (ANY_SCHEDULE | ONE_STAGE_A_RANK)[name](), schedule=schedule, **stages)
    if name in ONE_STAGE_A_RANK and schedule == "interleaved":
        with pytest.raises(REFUSED, match="use one stage for each rank"):
            forward_backward(model, *batches(3))
        return
    for _ in range(2):
        assert_same_step(model, reference, batches(3))
        assert_close(state_of(model), state_of(reference), **CLOSE)
        for block in (*model.blocks, *reference.blocks):
            getattr(block, "advance", int)()


def seed(number):
    random.seed(number), np.random.seed(number)


@on_mesh(pp=4)
def test_pythons_generators_draw_as_on_one_device(mesh):
    seed(mesh.get_rank())
    model, reference = pipelined(mesh, {"pp": 4}, stack_of(is_drawn_in_python), stages=[1] * 4)
    assert len({tuple(each) for each in mesh.group().exchange([random.random(), np.random.rand()])}) == 1

    def loss_fn(each, batch):
        return each(**batch) * random.random()

    seed(1)
    got = forward_backward(model, *batches(6), loss_fn=loss_fn)
    seed(1)
    assert_close(got, accumulate(reference, batches(6), loss_fn), **CLOSE)
    assert_same_gradients(model, reference)
    model, _ = pipelined(mesh, {"pp": 4}, Stack())
    seed(mesh.get_rank())
    with pytest.raises(REFUSED, match="Seed them alike"):
        forward_backward(model, text(), loss_fn=loss_fn)


@on_mesh(pp=2, dp=2)
def test_a_seeded_generator_is_left_alone_and_a_backward_pass_may_draw(mesh):
    random.seed(mesh.get_rank()), np.random.seed(0)
    model, reference = pipelined(mesh, {"pp": 2, "dp": 2}, Stack())
    assert np.random.rand() == np.random.RandomState(0).rand()
    seed(mesh.get_rank())
    for block in model.blocks:
        block.up.weight.register_hook(lambda grad: grad * (random.random() < 2))
    assert_same_step(model, reference, batches())


@on_mesh(pp=2, dp=2)
def test_a_hook_for_one_forward_works_unless_forwards_take_turns(mesh):
    def loss_fn(each, batch):
        with each.blocks[0].register_forward_hook(lambda _, __, y: 2 * y):
            return each(**batch)

    assert_same_step(*pipelined(mesh, {"pp": 2, "dp": 2}, Stack()), batches(), loss_fn)
    model, _ = pipelined(mesh, {"pp": 2, "dp": 2}, Stack(), schedule="interleaved")
    with pytest.raises(REFUSED, match="meant for one forward"):
        forward_backward(model, *batches(), loss_fn=loss_fn)


@on_mesh(pp=2, dp=2)
def test_forwards_that_take_turns_draw_anew_in_each_step(mesh):
    (model, _), drawn = pipelined(mesh, {"pp": 2, "dp": 2}, Stack(), schedule="interleaved"), []

    def loss_fn(model, batch):
        drawn.extend([torch.rand(()).item()] if batch["labels"].shape[1] == 8 else [])
        return model(**batch)

    for _ in range(3):
        forward_backward(model, *batches(2), loss_fn=loss_fn)
    assert len(set(drawn)) == 3


def passes_a_mask_until_it_is_switched_on(self, x, mask):
    return Layer.forward(self, x * mask), mask / 2 if self.settings.is_on else mask


def with_a_mask(self, x):
    mask = x.new_ones(WIDTH)
    for block in self.blocks:
        x, mask = block(x, mask)
    return x, 0


def returns_a_count(self, x):
    return Layer.forward(self, x), 1 + self.settings.is_on


def writes_once_it_is_switched_on(self, x):
    return notes_its_input(self, x) if self.settings.is_on else Layer.forward(self, x)


@pytest.mark.parametrize(
    "parts",
    [
        (passes_a_mask_until_it_is_switched_on, with_a_mask),
        (returns_a_count, scales_by_rates),
        (writes_once_it_is_switched_on,),
    ],
    ids=lambda parts: parts[0].__name__,
)
@on_mesh(pp=4)
def test_a_block_that_departs_from_its_rehearsal_raises(mesh, parts):
    model, reference = pipelined(mesh, {"pp": 4}, stack_of(*parts))
    assert_same_step(model, reference, batches(2))
    model.blocks[2].advance()
    with pytest.raises(REFUSED, match="in a run without values"):
        forward_backward(model, *batches(2))


def counts_twice(self, x):
    self.calls = getattr(self, "calls", 0) + 1
    x = Stack.through(self, x)[0]
    self.calls += 1
    return x, 0


def counts_in_a_buffer(self, x):
    self.blocks[0].mean += 1
    return Stack.through(self, x)[0] + self.blocks[0].mean, 0


@pytest.mark.parametrize("through", [counts_twice, counts_in_a_buffer])
@on_mesh(pp=2, dp=2)
def test_a_count_across_stages_works_unless_forwards_take_turns(mesh, through):
    assert_same_step(*pipelined(mesh, {"pp": 2, "dp": 2}, stack_of(Layer.forward, through)), batches())
    model, _ = pipelined(mesh, {"pp": 2, "dp": 2}, stack_of(Layer.forward, through), schedule="interleaved")
    with pytest.raises(REFUSED, match="use one stage for each rank"):
        forward_backward(model, *batches())


def assigns_data(self, x):
    self.mean.data = x.detach().mean((0, 1))
    return Layer.forward(self, x)


class WritesByValue(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, counts):
        counts[0] += len(x.nonzero())
        return x.clone()


def writes_by_value(self, x):
    return WritesByValue.apply(Stack.through(self, x)[0], self.blocks[0].mean), 0


@on_mesh(pp=4)
def test_what_the_stages_cannot_share_is_refused(mesh):
    for parts, message in (
        ((assigns_data,), "incompatible tensor type"),
        ((Layer.forward, writes_by_value), "writes in place"),
    ):
        with pytest.raises((*REFUSED, RuntimeError), match=message):
            forward_backward(pipelined(mesh, {"pp": 4}, stack_of(*parts))[0], text())
    tied = Stack()
    tied.head.weight = tied.words.weight
    model, _ = pipelined(mesh, {"pp": 4}, tied)
    model.head.weight.register_post_accumulate_grad_hook(print)
    for step in (lambda: forward_backward(model, text()), lambda: model(**text()).backward()):
        with pytest.raises(PlanError, match=r"words\.weight is on several stages"):
            step()
    with pytest.raises(PlanError, match="different values of schedule"):
        parallelize(Stack(), mesh, kwargs=text(), schedule="zero_bubble" if mesh.get_rank() else "1f1b")


def counts_choices(self, x):
    x = Stack.through(self, x)[0]
    return x, (torch.bincount(x.argmax(-1).flatten(), minlength=WIDTH) * x.mean((0, 1))).sum() / 50


@on_mesh(pp=4)
def test_a_count_of_choices_does_not_make_the_stages_wait(mesh):
    model, reference = pipelined(mesh, {"pp": 4}, stack_of(Layer.forward, counts_choices))
    assert_same_step(model, reference, batches())
    assert "all stages waited" not in str(plan_of(model))


def skips(self, x):
    first = self.blocks[0](x)
    return Stack.through(SimpleNamespace(blocks=self.blocks[1:]), first)[0] + first, 0


@on_mesh(pp=4)
def test_no_activation_waits_for_the_garbage_collector(mesh):
    (model, _), parts = pipelined(mesh, {"pp": 4}, stack_of(Layer.forward, skips)), batches(3, length=11)
    forward_backward(model, *parts)
    gc.collect(), gc.disable()
    try:
        forward_backward(model, *parts)
        assert not [x.shape for x in gc.get_objects() if type(x) is torch.Tensor and x.shape[1:] == (11, WIDTH)]
    finally:
        gc.enable()
