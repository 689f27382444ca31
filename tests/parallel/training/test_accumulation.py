"""`forward_backward`: the whole batch's gradient, however its targets are spread."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from shardmesh.dtensor.debug import CommDebugMode
from shardmesh.parallel import PlanError, forward_backward
from tests.harness import on_mesh, seeded
from tests.parallel.tensor.support import CLOSE, assert_same_weights, whole
from tests.parallel.training.support import WORDS, accumulate, assert_same_gradients, pair, regrouped, text


@dataclasses.dataclass
class Batch:
    input_ids: torch.Tensor
    labels: torch.Tensor


@pytest.mark.parametrize("lazy_logits", [True, False])
@on_mesh(dp=2, tp=2)
def test_micro_batches_add_the_whole_batchs_gradient_to_what_is_there(mesh, lazy_logits):
    """The last rows have no target."""
    model, reference = pair(mesh, lazy_logits=lazy_logits)
    given = text(7)
    for form, count in ((given, 4), (Batch(**given), 2), (tuple(given.values()), 9)):
        assert_close(forward_backward(model, form, microbatches=count), accumulate(reference, [given]), **CLOSE)
        assert_same_gradients(model, reference)
    empty = {name: x[5:] for name, x in given.items()}
    for batches in ([empty], [empty, empty]):
        assert forward_backward(model, *batches) == 0
        assert_same_gradients(model, reference)


@on_mesh(dp=2)
def test_the_weight_of_a_micro_batch(mesh):
    model, reference = pair(mesh)
    classes, batches = seeded(WORDS).abs(), [text(2, 5), text(3, 9, seed=1)]

    def entropy(model, batch, **options):
        return F.cross_entropy(model(batch["input_ids"]).transpose(1, 2), batch["labels"], **options)

    def logged_too(model, batch):
        F.cross_entropy(model(batch["input_ids"])[:, 0], batch["input_ids"][:, 0])
        return entropy(model, batch)

    def rows(batch):
        return len(batch["labels"])

    def counted(batch):
        return batch["labels"][batch["labels"] >= 0]

    for loss_fn, weight in [
        (lambda *given: entropy(*given, weight=classes), lambda batch: classes[counted(batch)].sum()),
        (logged_too, lambda batch: len(counted(batch))),
        (lambda *given: entropy(*given) + entropy(*given, label_smoothing=0.1), rows),
        (lambda model, batch: model(batch["input_ids"]).square().mean(), rows),
    ]:
        got = forward_backward(model, *batches, loss_fn=loss_fn)
        assert_close(got, accumulate(reference, batches, loss_fn, weight), **CLOSE)
    got = forward_backward(model, *batches, loss_fn=lambda *given: (entropy(*given), 7 - rows(given[1])))
    assert_close(got, accumulate(reference, batches, entropy, lambda batch: 7 - rows(batch)), **CLOSE)
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("local_batches", [False, True])
@on_mesh(dp=2)
def test_a_mean_over_no_targets_adds_zero(mesh, local_batches):
    def loss_fn(model, batch):
        mask = batch["labels"] >= 0
        penalty = whole(model.places.square().mean())
        return (model(batch["input_ids"]).logsumexp(-1) * mask / mask.sum()).sum() + penalty, mask.sum()

    model, reference = pair(mesh, local_batches=local_batches)
    given = text(8)
    mine = {name: x.chunk(2)[mesh.get_rank()] for name, x in given.items()} if local_batches else given
    (want := loss_fn(reference, given)[0]).backward()
    assert_close(forward_backward(model, mine, loss_fn=loss_fn, microbatches=2), want.detach(), **CLOSE)
    assert_same_gradients(model, reference)


@on_mesh(dp=2)
def test_parameters_outside_the_model_get_their_gradients(mesh):
    (model, reference), others = pair(mesh), pair(mesh)
    scales, batches = [torch.tensor(0.5, requires_grad=True) for _ in range(2)], [text(2), text(4, seed=1)]

    def loss_fn(each, batch):
        side = each is reference
        return scales[side] * each(**batch) + whole(others[side](batch["input_ids"]).mean())

    for _ in range(2):
        forward_backward(model, *batches, loss_fn=loss_fn), accumulate(reference, batches, loss_fn)
    assert_close(scales[0].grad, scales[1].grad, **CLOSE)
    assert_same_gradients(*others)


@pytest.mark.parametrize("axes", [{"dp": 4}, {"dp": 2, "tp": 2}], ids=["dp", "dp-tp"])
@on_mesh(dp=4)
def test_ranks_own_batches_differ_in_size_length_and_number(mesh, axes):
    mesh = regrouped(mesh, **axes)
    batches = [text(1 + share, 5 + share, seed=share) for share in range(mesh.size("dp"))]
    mine = batches[mesh.get_local_rank("dp")]
    model, reference = pair(mesh, example=mine, local_batches=True)
    for count in (1, 3):
        assert_close(forward_backward(model, mine, microbatches=count), accumulate(reference, batches), **CLOSE)
        assert_same_gradients(model, reference)


@on_mesh(dp_replicate=2, dp=2)
def test_weights_are_gathered_once_for_all_micro_batches_where_memory_allows(mesh):
    def counts(model, microbatches):
        with CommDebugMode() as sent:
            forward_backward(model, text(16), microbatches=microbatches)
        large = [record.kind for record in sent.records if record.nbytes > 100]
        return [large.count(kind) for kind in ("all_gather", "reduce_scatter")]

    (roomy, _), (tight, _) = pair(mesh), pair(mesh, memory_limit=1)
    assert counts(roomy, 4) == counts(roomy, 1) == [5, 3]
    assert counts(tight, 4) == [20, 12]
    assert all(not module._fsdp_unit.is_gathered for module in (roomy, *roomy.blocks))


@on_mesh(dp=2, tp=2)
def test_autocast_with_a_scaler_skips_a_step_on_all_ranks(mesh):
    model, reference = pair(mesh)
    scaler = torch.amp.GradScaler(mesh.device_type, init_scale=2.0**40, backoff_factor=2.0**-32)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for is_skipped in (True, False):
        with torch.autocast(mesh.device_type, torch.float16):
            loss = forward_backward(model, text(), microbatches=2, scaler=scaler)
        assert_close(loss, reference(**text()).detach(), rtol=5e-3, atol=0)
        scaler.step(optimizer), scaler.update()
        if is_skipped:
            assert_same_weights(model, reference)
            optimizer.zero_grad()
    accumulate(reference, [text()])
    assert_same_gradients(model, reference, rtol=0.02, atol=2e-3)


@on_mesh(dp=2)
def test_a_failure_leaves_the_gradients_as_they_were(mesh):
    model, reference = pair(mesh)
    forward_backward(model, text()), accumulate(reference, [text()])
    for batches, options, message in [
        ([text(), text(), {"input_ids": text()["input_ids"]}], {}, "a loss is a scalar"),
        ([text() | {"extra": torch.ones(3)}], {"microbatches": 2}, "cannot be cut with the batch's 4 rows"),
        ([text()], {"microbatches": 0}, "whole number above 0"),
        ([text(0)], {}, "no rows"),
        ([], {}, "needs a batch"),
    ]:
        with pytest.raises(PlanError, match=message):
            forward_backward(model, *batches, **options)
        assert_same_gradients(model, reference)
    forward_backward(model, text(), microbatches=2), accumulate(reference, [text()])
    assert_same_gradients(model, reference)
