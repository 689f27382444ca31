"""Losses on logits that are never whole, and other uses that compute them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from shardmesh.parallel import forward_backward, plan_of
from shardmesh.parallel.logits import slices
from shardmesh.parallel.logits.recipe import Recipe
from tests.harness import on_mesh, seeded
from tests.parallel.tensor.support import CLOSE, whole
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


def entropy(z, y, **options):
    return F.cross_entropy(z.reshape(-1, WORDS), y.reshape(-1), **options)


def picked(z, y):
    return z.gather(-1, y.clamp(min=0)[..., None])[..., 0]


def preference(z, y):
    scores = picked(z[:, :-1].float().log_softmax(-1), y[:, 1:]).sum(1)
    return -F.logsigmoid(0.1 * (scores[0] - scores[2]))


def policy(z, y):
    with torch.no_grad():
        old = z.log_softmax(-1)
    return (picked(z.log_softmax(-1), y) - picked(old, y)).exp().mean()


class Squares(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        ctx.save_for_backward(z)
        return z.square().mean()

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0] / ctx.saved_tensors[0].numel()


def writes_through_a_view(z, y):
    doubled = 2 * z
    z[:, 1:].mul_(0.5)
    return entropy(z, y) + entropy(doubled, y)


LAZY = [
    entropy,
    lambda z, y: entropy(z, y.clamp(min=3), ignore_index=3, reduction="sum"),
    lambda z, y: entropy(z, y, weight=seeded(WORDS).abs(), label_smoothing=0.2),
    lambda z, y: entropy(z, y, label_smoothing=0.1, reduction="none").cumsum(0).mean(),
    lambda z, y: entropy(torch.tanh((z + seeded(1, WORDS)) / 3.0) * 3.0, y),
    lambda z, y: F.cross_entropy(z[..., :-1, :].contiguous().permute(0, 2, 1), y[:, 1:]),
    lambda z, y: F.nll_loss(F.log_softmax(z.double(), dim=2).flatten(0, 1), y.flatten()),
    lambda z, y: F.cross_entropy(z[y >= 0], y[y >= 0]),
    lambda z, y: sum((picked(row, labels) - row.logsumexp(-1)).mean() for row, labels in zip(z, y, strict=True)),
    lambda z, y: sum(entropy(*part, reduction="sum") for part in zip(z.chunk(2, 1), y.chunk(2, 1), strict=True)),
    lambda z, y: picked(z, z.detach().argmax(-1)).mean(),
    preference,
    policy,
]
COMPUTED = [
    lambda z, y: (z.softmax(-1) * z.log_softmax(-1)).sum(-1).mean(),
    lambda z, y: entropy(z, y) + z[..., :5].mean(),
    lambda z, y: F.cross_entropy(z.flatten(0, 1), seeded(y.numel(), WORDS).softmax(1)),
    lambda z, y: Squares.apply(z),
    writes_through_a_view,
]


@pytest.mark.parametrize("axes", [{"dp": 2, "tp": 2}, {"tp": 4}, {"dp": 4}], ids=["dp-tp", "tp", "dp"])
@on_mesh(dp=4)
def test_losses_match_one_device(mesh, axes, monkeypatch):
    model, reference = pair(regrouped(mesh, **axes), Gpt(layers=0))
    ids, labels = text(3).values()
    monkeypatch.setattr(slices, "_LEAST", 64)
    for loss in COMPUTED:
        assert_same_backward(model, reference, lambda each, loss=loss: loss(each(ids), labels))
    monkeypatch.setattr(Recipe, "computed", lambda recipe: pytest.fail("the logits were computed"))
    for loss in LAZY:
        assert_same_backward(model, reference, lambda each, loss=loss: loss(each(ids), labels))


@on_mesh(dp=2)
def test_logits_keep_their_values_after_a_step(mesh):
    model, reference = pair(mesh)
    ids, labels = text().values()
    logits, want = model(ids), reference(ids)
    entropy(logits, labels).backward()
    torch.optim.SGD(model.parameters(), 1.0).step()
    assert repr(logits) == f"LazyLogits(shape=(4, 8, {WORDS}), dtype=torch.float32)"
    assert whole(logits.argmax(-1)).equal(want.argmax(-1))
    assert_close(logits.full_tensor(), want, **CLOSE)


@on_mesh(dp=2)
def test_logits_keep_their_values_when_the_model_writes_to_their_input(mesh):
    model, reference = pair(mesh)
    seen, ids = [], text(8, 12)["input_ids"]
    with torch.no_grad(), model.head.register_forward_hook(lambda module, args, y: seen.append(args[0])):
        logits = model(ids)
        seen[0].zero_()
        assert "LazyLogits" in repr(logits)
        assert_close(logits.full_tensor(), reference(ids), **CLOSE)


@on_mesh(dp=2)
def test_logits_go_into_another_model_and_a_compiled_loss(mesh):
    model, reference = pair(mesh)
    layers = nn.Sequential(*(nn.Sequential(nn.Linear(WORDS, WORDS), nn.Tanh()) for _ in range(2)))
    judges = pair(mesh, layers, (seeded(4, 8, WORDS),))
    compiled = torch.compile(entropy, backend="aot_eager")

    def loss(each):
        ids, labels = text().values()
        return whole(judges[each is reference](each(ids)).square().mean()) + compiled(each(ids), labels)

    assert_same_backward(model, reference, loss)


@on_mesh(dp=1, backends=("gloo",))
def test_a_class_out_of_range_raises(mesh):
    model, _ = pair(mesh)
    with pytest.raises(RuntimeError, match="out of bounds"):
        model(text()["input_ids"], torch.full((4, 8), WORDS))


class TiedByHand(nn.Module):
    def __init__(self, product, words):
        super().__init__()
        self.words, self.mix, self.product = nn.Embedding(words, WIDTH), nn.Linear(WIDTH, WIDTH), product

    def forward(self, input_ids, labels):
        logits = self.product(0.1 * self.mix(self.words(input_ids)), self.words.weight)
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


@pytest.mark.parametrize("product", [None, F.linear, lambda x, weight: x @ weight.T], ids=["layer", "linear", "matmul"])
@on_mesh(dp=2)
def test_no_rank_makes_more_than_a_slice_of_its_logits(mesh, product):
    words = 4096
    given = text(96, 16, words=words) | {"labels": text(96, 16, seed=1, words=words)["input_ids"]}
    model, reference = pair(mesh, Gpt(layers=1, words=words) if product is None else TiedByHand(product, words))
    with Work() as mine:
        loss = forward_backward(model, given)
    assert plan_of(model).heads == ["head" if product is None else ""]
    assert mine.largest <= 48 * 16 * words / 8
    assert_close(loss, accumulate(reference, [given]), **CLOSE)
    assert_same_gradients(model, reference)


@pytest.mark.parametrize(
    ("rows", "recompute", "matmuls"), [(8, None, 3), (10, None, 4), (4, "full", 3), (8, "full", 4)]
)
@on_mesh(dp=2)
def test_logits_are_computed_again_only_if_they_are_large(mesh, rows, recompute, matmuls):
    words, given = 4096, text(rows, WIDTH)
    model, reference = pair(mesh, Gpt(layers=1, words=words), recompute=recompute)
    with Work() as mine:
        forward_backward(model, given)
    in_place = 1  # `Work` does not see the matmul that adds to the input's gradient.
    assert round(mine.products / (rows // 2 * WIDTH * WIDTH * words)) + in_place == matmuls
    accumulate(reference, [given])
    assert_same_gradients(model, reference)


def test_slices_cover_the_vocabulary_in_few_widths():
    words, widths = slices.Vocabulary(128256, 0, None, True), set()
    for positions in range(100, 66000, 499):
        parts = list(words.slices(positions, words.size))
        assert [part.start for part in parts] + [words.size] == [0] + [part.stop for part in parts]
        assert positions * parts[0].stop < 1.05 * 2**27
        widths |= {part.stop - part.start for part in parts}
    assert len(widths) <= 8
