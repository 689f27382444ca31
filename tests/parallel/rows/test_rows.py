"""Blocks that mix rows, leak tensors or draw numbers, under `parallelize`."""

import copy
import random
import threading
import time
import traceback
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from shardmesh.collectives.watchdog import state
from shardmesh.dtensor import Replicate, Shard
from shardmesh.parallel import parallelize, plan_of
from shardmesh.parallel.analysis.rows import Rows
from shardmesh.parallel.rows.axes import Axes
from shardmesh.parallel.rows.border import Border
from tests.dtensor.oracle import place
from tests.harness import on_mesh, seeded
from tests.parallel.tensor.support import CLOSE, whole
from tests.parallel.training.support import WIDTH, Block, Gpt, assert_same_backward, pair, regrouped, text


class Normed(Block):
    def __init__(self):
        super().__init__()
        self.batch_norm = nn.BatchNorm1d(WIDTH)

    def forward(self, x):
        return self.batch_norm(super().forward(x).mT).mT / len(x)


class Keeping(Block):
    def forward(self, x):
        self.kept = self.mlp[:3](x)
        return super().forward(x)


class Writing(Block):
    def forward(self, x):
        return super().forward(x.mul_(0.5))


class Dividing(Block):
    """A row of zeros gives NaN."""

    def forward(self, x):
        return super().forward(x / x.norm(dim=-1, keepdim=True))


class Checkpointing(Block):
    def forward(self, x):
        return x + checkpoint(self.mlp, super().forward(x), use_reentrant=True)


@pytest.mark.parametrize(
    ("block", "reason"),
    [
        (Normed, "statistics over the rows"),
        (Keeping, "keeps a value"),
        (Writing, ""),
        (Dividing, ""),
        (Checkpointing, ""),
    ],
)
@on_mesh(dp=3)
def test_odd_blocks_match_one_device(mesh, block, reason):
    """With two rows, a rank has none."""
    model, reference = pair(mesh, Gpt(block))
    if mesh.get_rank() == 1:
        assert (reason or "blocks.* (2) runs on each rank's own rows") in str(plan_of(model))
    for rows in (5, 2):

        def loss(each, given=text(rows)):  # noqa: B008
            return each(**given) + (each.blocks[0].kept[-1].mean() if block is Keeping else 0)

        assert_same_backward(model, reference, loss)
    assert_close(list(model.buffers()), list(reference.buffers()), **CLOSE)
    assert reason in plan_of(model).slow.get("blocks.1", "") and bool(reason) == bool(plan_of(model).slow)


class Counting(nn.Linear):
    def forward(self, x):
        return super().forward(x), x.shape


class Counted(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Counting(4, 4), Counting(4, 4)])

    def forward(self, x):
        for block in self.blocks:
            x, shape = block(x)
        return x.square().sum() / shape[0]


@on_mesh(dp=3)
def test_a_block_that_returns_its_size_gives_the_whole_batchs(mesh):
    reference = Counted()
    model = parallelize(copy.deepcopy(reference), mesh)
    assert_same_backward(model, reference, lambda each: each(seeded(6, 4)))
    assert "returns a number" in plan_of(model).slow["blocks.1"]


@on_mesh(dp=2, tp=2)
def test_hooks_see_and_change_global_tensors_for_as_long_as_they_are_there(mesh):
    model, reference = pair(mesh)

    def loss(each):
        seen = []
        with (
            each.blocks[0].mlp[2].register_forward_hook(lambda module, args, y: y - y.mean((0, 2), keepdim=True)),
            each.blocks[1].qkv.register_forward_hook(lambda module, args, y: seen.append(y)),
        ):
            return each(**text(3)) + (seen[0][0] * seen[0][2]).mean()

    assert_same_backward(model, reference, loss)
    assert "has a hook" in plan_of(model).slow["blocks.0"]
    assert_same_backward(model, reference, lambda each: each(**text(3)))
    assert "blocks.0" not in plan_of(model).slow


class Talking(nn.Module):
    """It takes a mask and a table that all ranks hold, and answers through a shared list."""

    def __init__(self):
        super().__init__()
        self.linear, self.table = nn.Linear(4, 4), nn.Parameter(torch.randn(5, 4))

    def forward(self, x, mask, table, notes):
        notes.append(x := self.linear(x + table).tanh() * mask + sum(notes))
        return x, table * self.table


class PositionsFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.start, self.blocks = nn.Parameter(torch.randn(5, 4)), nn.ModuleList([Talking(), Talking()])
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, 0.0), 2, enable_nested_tensor=False)

    def forward(self, x):
        notes, table, mask = [], self.start, torch.arange(len(x)).view(-1, 1, 1) % 2 + 1
        for block in self.blocks:
            x, table = block(x, mask, table, notes)
        return self.encoder(x.transpose(0, 1))[-1].prod(0).sum() + notes[0][-1].sum() + table.sum()


@on_mesh(dp=3)
def test_shared_arguments_lists_and_rows_in_another_dim(mesh):
    model, reference = pair(mesh, PositionsFirst(), (seeded(2, 5, 4),))
    assert len(plan_of(model).blocks) == 4
    for rows in (5, 2):
        given = [seeded(rows, 5, 4).requires_grad_() for _ in range(2)]
        assert_same_backward(model, reference, lambda each, given=given: each(given[each is model]))
        assert_close(given[0].grad, given[1].grad, **CLOSE)
        assert plan_of(model).slow == {}


@on_mesh(dp=2)
def test_a_gradient_penalty(mesh):
    stack = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2)))

    def penalty(each):
        x = seeded(3, 4).requires_grad_()
        (slope,) = torch.autograd.grad(each(x).sum(), x, create_graph=True)
        return slope.square().sum()

    assert_same_backward(*pair(mesh, stack, (seeded(3, 4),)), penalty)


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(64, 64)

    def forward(self, x):
        return F.dropout(self.linear(x), 0.5, self.training)


@pytest.mark.parametrize("local_batches", [False, True])
@on_mesh(dp=2, tp=2)
def test_dropout_differs_between_shares_and_calls_and_leaves_the_generators_alike(mesh, local_batches):
    x = torch.ones(3 - mesh.get_local_rank("dp") * local_batches, 2, 64)
    model, _ = pair(mesh, nn.Sequential(Dropping(), Dropping()), (x,), local_batches=local_batches)
    first, second = ((y if local_batches else y.to_local())[0].eq(0).tolist() for y in (model(x), model(x)))
    masks = mesh.group().exchange(first)
    assert masks[0] == masks[1] != masks[2] == masks[3] and first != second
    assert len(set(mesh.group().exchange(torch.rand(1).item()))) == 1
    before = torch.get_rng_state()
    assert whole(model.eval()(x)).ne(0).all() and torch.get_rng_state().equal(before)


class Routing(nn.Module):
    """Only a row of zeros would pick the last expert."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def forward(self, x, lengths):
        chosen, result = (x[..., 0] > 0).long() + 2 * (x[..., 0] == 0), torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            if (mask := chosen == index).any():
                result[mask] = expert(x[mask])
        return result.gather(1, (lengths - 1).view(-1, 1, 1).expand(-1, 1, 4))


@on_mesh(dp=3)
def test_a_rank_with_no_row_has_valid_indices_and_uses_no_weight(mesh):
    given = seeded(2, 5, 4), torch.tensor([5, 2])
    model, reference = pair(mesh, Routing(), given)
    assert_same_backward(model, reference, lambda each: each(*given).square().sum())
    assert model.experts[2].weight.grad is None and plan_of(model).slow == {}


@on_mesh(dp=2, tp=2)
def test_planning_leaves_no_mark_on_a_list_outside_the_model_or_pythons_generator(mesh):
    losses = []

    class Logging(Block):
        def forward(self, x):
            losses.append(x.square().mean())
            return super().forward(x) if random.random() < 2 else x

    def loss(each):
        total = each(**text()) + sum(losses) / len(losses)
        losses.clear()
        return whole(total)

    before = random.getstate()
    model, reference = pair(mesh, Gpt(Logging))
    assert "Blocks" in str(plan_of(model)) and random.getstate() == before
    assert_same_backward(model, reference, loss)


@pytest.mark.parametrize(
    ("axes", "rows"), [({"dp": 2, "cp": 2}, 3), ({"dp": 2, "tp": 2}, 3), ({"dp": 2, "tp": 2}, 5)], ids=str
)
@on_mesh(dp=4)
def test_a_flat_list_of_tokens_crosses_the_border_of_unequal_shares(mesh, axes, rows):
    """Each row's positions are split, so a flat list has a group for each row, and the shares differ in those."""
    axes, x = Axes.of(regrouped(mesh, **axes)), seeded(rows, 5, 2)
    border, flat = Border.of(axes, rows), x.flatten(0, 1)
    mine = axes.rows_of_all(rows)[axes.share]

    by_positions = place(x, axes.joint, Replicate(), Shard(1)).flatten(0, 1)
    assert_close(whole(border.enter(by_positions, Rows(0))), x[mine].flatten(0, 1))

    own = place(x[mine].requires_grad_(), axes.rest, Shard(1))
    left = border.leave(own.flatten(0, 1), Rows(0))
    assert_close(left.full_tensor(), flat)
    left.backward(by_positions)
    assert_close(own.grad.full_tensor(), x[mine] * axes.shares)


@on_mesh(dp=2)
def test_a_trace_is_not_misled_while_the_watchdog_reads_the_stack(mesh, monkeypatch):
    """It does so when another rank has waited for some seconds, and the frames hold the forward's tensors."""
    is_reading, extract_stack = threading.Event(), traceback.extract_stack

    def slowly(frame):
        is_reading.set()
        time.sleep(0.2)
        return extract_stack(frame)

    class Inquired(Block):
        def forward(self, x):
            y = super().forward(x)
            if y.is_meta and mesh.get_rank() == 1 and not is_reading.is_set():
                threading.Thread(target=state.answer, args=([], [])).start()
                is_reading.wait()
            return y

    model, reference = pair(mesh, Gpt(Inquired))
    monkeypatch.setattr(state, "traceback", mock.Mock(wraps=traceback, extract_stack=slowly))
    assert_same_backward(model, reference, lambda model: model(**text()))
    assert is_reading.is_set() == (mesh.get_rank() == 1)
    assert not plan_of(model).slow
