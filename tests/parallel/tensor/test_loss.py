"""Cross entropy over a split vocabulary."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from shardmesh.collectives import observe
from shardmesh.dtensor import Shard, distribute_tensor
from shardmesh.parallel import loss_parallel
from tests.harness import on_mesh, seeded
from tests.parallel.tensor.support import CLOSE, whole


def assert_same_loss_without_a_gather(mesh, logits, loss, dim=1):
    split, logits = distribute_tensor(logits, mesh, [Shard(dim)]).requires_grad_(), logits.clone().requires_grad_()
    want, sent = loss(logits), []
    direction = torch.rand(want.shape) + 0.5
    want.backward(direction)
    with loss_parallel(), observe(sent.append):
        got = whole(loss(split))
        got.backward(direction)
    assert {record.kind for record in sent} == {"all_reduce"}
    assert max(record.nbytes for record in sent) <= 4 * 2 * logits.numel() // logits.shape[dim]
    assert split.grad.placements == (Shard(dim),)
    assert_close((got, whole(split.grad)), (want, logits.grad), **CLOSE)


@pytest.mark.parametrize("classes", [12, 11, 5], ids=["even", "uneven", "empty-shard"])
@on_mesh(tp=4)
def test_every_option_of_cross_entropy(mesh, classes):
    labels, weight = torch.arange(9) * 2 % classes, torch.rand(classes) + 0.1
    for reduction, weighed, smoothing, ignored in itertools.product(
        ("mean", "sum", "none"), (None, weight), (0.0, 0.2), (-100, 2)
    ):
        options = {"weight": weighed, "ignore_index": ignored, "reduction": reduction, "label_smoothing": smoothing}
        target = labels.masked_fill(torch.arange(9) == 4, ignored)
        assert_same_loss_without_a_gather(
            mesh,
            3 * seeded(9, classes),
            lambda x, target=target, options=options: F.cross_entropy(x, target, **options),
        )


@on_mesh(tp=4)
def test_sequences_and_soft_targets(mesh):
    logits, labels, soft = seeded(2, 5, 11), torch.randint(11, (2, 5)), seeded(2, 5, 11, seed=1).softmax(-1)
    for loss in (
        lambda x: F.cross_entropy(x.flatten(0, 1), labels.flatten()),
        lambda x: F.cross_entropy(x.transpose(1, 2), labels, label_smoothing=0.1),
        lambda x: F.cross_entropy(x.flatten(0, 1), soft.flatten(0, 1)),
        lambda x: F.kl_div(x.log_softmax(-1), soft, reduction="batchmean"),
    ):
        assert_same_loss_without_a_gather(mesh, logits, loss, dim=2)
