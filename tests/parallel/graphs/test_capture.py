"""A captured step trains as the step itself does, or says why it cannot."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from shardmesh.checkpoint import get_state_dict, load, save, set_state_dict
from shardmesh.checkpoint.state.optimizers import load_indexed_state
from shardmesh.parallel import MixedPrecisionPolicy, capture, fully_shard
from shardmesh.parallel.fsdp.communication import entry
from shardmesh.parallel.graphs import conditions
from tests.harness import on_mesh, seeded
from tests.parallel.fsdp.models import Model, data_axes, next_token_loss, split_copy, tokens_at
from tests.parallel.fsdp.oracle import assert_same_weights, stack

GPU = {"backends": ("nccl",)}


def trainer(model, loss=next_token_loss, **options):
    options = {"lr": torch.tensor(0.01), "eps": 1e-4, "fused": True, "capturable": True, **options}
    optimizer = torch.optim.AdamW(model.parameters(), **options)

    def step(*batch):
        value = loss(model, *batch)
        value.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        return {"loss": value}

    return step, optimizer


def assert_captured_like_one_device(mesh, compiled, **options):
    reference = Model(width=16, hidden=24)
    reference.blocks[0].unused = nn.Parameter(torch.ones(3))
    model, losses = split_copy(reference, mesh, **options), []
    if compiled:
        torch.compiler.reset()
        for block in model.blocks:
            block.compile(fullgraph=True)
    for m in (model, reference):
        step, optimizer = trainer(m)
        step, scheduler = capture(step) if m is model else step, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        for index in range(20):
            losses.append(step(tokens_at(index, mesh if m is model else None))["loss"].detach())
            scheduler.step()
            if index == 10:
                with torch.no_grad():
                    m(tokens_at(0)[:, 1:])
    got, want = torch.stack(losses).chunk(2)
    if data_axes(mesh):
        mesh[data_axes(mesh)].group().all_reduce(got, "avg")
    assert_close(got, want, rtol=1e-4, atol=1e-5)
    assert_same_weights(model, reference, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@on_mesh(tp=2, **GPU)
def test_tensor_parallel(mesh, compiled):
    assert_captured_like_one_device(mesh, compiled)


@pytest.mark.parametrize("reduce_dtype", [None, torch.float64])
@on_mesh(dp=2, **GPU)
def test_fully_sharded(mesh, reduce_dtype, monkeypatch):
    monkeypatch.setattr(entry, "LARGE_BYTES", 500)
    assert_captured_like_one_device(mesh, False, mp_policy=MixedPrecisionPolicy(reduce_dtype=reduce_dtype))


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@on_mesh(dp=2, tp=2, **GPU)
def test_both(mesh, compiled):
    assert_captured_like_one_device(mesh, compiled)


def square(model, x, scale=1):
    return model(x).square().mean() * scale


def recorded(mesh, loss=square, **options):
    model = fully_shard(stack(), mesh=mesh)
    step, optimizer = trainer(model, loss, **options)
    step = capture(step, warmup=2)
    for _ in range(3):
        step(seeded(2, 6), 1)
    return model, optimizer, step


@on_mesh(dp=2, **GPU)
def test_other_arguments_are_refused_and_nothing_is_lost(mesh):
    _, _, step = recorded(mesh)
    for args, reason in (
        ((seeded(3, 6), 1), r"args\[0\] changed from \(\(2, 6\).* to \(\(3, 6\)"),
        ((seeded(2, 6), 2), r"args\[1\] changed from 1 to 2"),
        ((seeded(2, 6),), "no longer laid out"),
        ((seeded(2, 6).cpu(), 1), "move it to the GPU"),
        ((seeded(2, 6), object()), "whose changes a graph would miss"),
    ):
        with pytest.raises(RuntimeError, match=reason):
            step(*args)
    assert step(seeded(2, 6), 1)["loss"] > step(seeded(2, 6), 1)["loss"]


CHANGES = {
    "lr of AdamW's group 0 changed": lambda model, optimizer: optimizer.param_groups[0].update(lr=0.5),
    "switched to eval mode": lambda model, optimizer: model.eval(),
    "frozen or thawed": lambda model, optimizer: model[0].requires_grad_(False),
    "was replaced": lambda model, optimizer: model.load_state_dict(model.state_dict(), assign=True),
    "not cleared": lambda model, optimizer: square(model, seeded(2, 6)).backward(),
}


@pytest.mark.parametrize("reason", CHANGES)
@on_mesh(dp=2, **GPU)
def test_changes_after_the_recording_are_refused(mesh, reason):
    model, optimizer, step = recorded(mesh)
    CHANGES[reason](model, optimizer)
    with pytest.raises(RuntimeError, match=reason):
        step(seeded(2, 6), 1)


@on_mesh(dp=2, **GPU)
def test_steps_that_a_graph_cannot_replay_are_refused(mesh):
    with pytest.raises(RuntimeError, match="capturable=True"):
        recorded(mesh, capturable=False, lr=0.1)
    with pytest.raises(RuntimeError, match="waits for the GPU"):
        recorded(mesh, lambda model, x, _: square(model, x, x.sum().item()))
    with pytest.raises(RuntimeError, match="stepped no optimizer"):
        capture(lambda: None)()
    recorded(mesh)


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("from_call", [1, 2], ids=["in-warm-up", "in-the-recording"])
@on_mesh(dp=2, **GPU)
def test_parameters_used_only_in_some_steps_are_refused(mesh, from_call, sharded):
    class Net(nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x) if self.calls <= from_call else x @ self.weight.T

    model = fully_shard(Net(6, 2), mesh=mesh) if sharded else Net(6, 2)
    eager, _ = trainer(model, square)
    step = capture(eager, warmup=2)
    for _ in range(from_call):
        step(seeded(2, 6))
    with pytest.raises(RuntimeError, match="used only in some steps"):
        step(seeded(2, 6))
    assert eager(seeded(2, 6))["loss"].isfinite()


@on_mesh(dp=1, **GPU)
def test_dropout_draws_anew_and_writes_to_inputs_come_back(mesh):
    def loss(model, x, seen):
        seen += 1
        return nn.functional.dropout(model(x), 0.5).sum()

    step, seen = capture(trainer(stack(), loss, lr=0.0)[0]), torch.zeros(())
    assert len({step(seeded(64, 6), seen)["loss"].item() for _ in range(6)}) == 6
    assert seen == 6


def test_counters_and_schedules_on_the_host_are_noticed():
    model = nn.Linear(2, 2)
    optimizer = torch.optim.Adagrad(model.parameters(), lr=torch.tensor(0.1))
    model(torch.ones(2)).sum().backward()
    before = conditions.host_state_of([optimizer])
    assert conditions.first_change(before, conditions.host_state_of([optimizer])) is None
    optimizer.step()
    assert "state 'step' changed from 0.0 to 1.0" in conditions.first_change(
        before, conditions.host_state_of([optimizer])
    )
    optimizer.param_groups[0]["lr"].fill_(0.2)
    assert "lr of Adagrad's group 0" in conditions.first_change(before, conditions.host_state_of([optimizer]))


def test_bad_arguments(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ValueError, match="warmup is at least 2"):
        capture(print, warmup=0)
    with pytest.raises(RuntimeError, match="need a GPU"):
        capture(print)


@pytest.mark.parametrize("by_name", [False, True])
@on_mesh(dp=2)
def test_loading_a_checkpoint_keeps_what_a_graph_refers_to(mesh, tmp_path, by_name):
    model = fully_shard(stack(), mesh=mesh)
    step, optimizer = trainer(model, square, capturable=mesh.device_type == "cuda")
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    step(seeded(2, 6), 1)
    training = conditions.CapturedState([optimizer])

    state = {"model": model, "optim": optimizer, "schedule": schedule}
    if by_name:
        state["model"], state["optim"] = get_state_dict(model, optimizer)
    save(state, checkpoint_id=tmp_path)
    load(state, checkpoint_id=tmp_path)
    if by_name:
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"])
    assert training.change() is None

    load_indexed_state(optimizer, copy.deepcopy(optimizer.state_dict()))
    assert training.change() == "the optimizer's state was replaced"
    optimizer.param_groups[0]["added"] = 1
    assert "gained or lost an entry" in training.change()
