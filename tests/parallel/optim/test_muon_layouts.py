"""On real ranks, Muon's update is torch's on one device, in every layout, and little is sent."""

import random
from collections import Counter

import pytest
import torch
from torch import nn

from shardmesh import collectives
from shardmesh.dtensor import Owner, Partial, Replicate, Shard
from shardmesh.parallel import Muon
from shardmesh.parallel.optim import newton_schulz, rounds
from tests.dtensor.oracle import layouts, place
from tests.harness import on_mesh, seeded
from tests.parallel.optim.support import OneDevice, assert_steps_as_one_device, draw_gradients, placed
from tests.parallel.training.support import regrouped

R = Replicate()
MATRICES = [
    ((13, 6), Shard(0, order=1), Shard(0)),
    ((16, 6), Shard(0, order=1), Shard(0, block=4)),
    ((24, 5), Shard(0, order=1), Shard(0, groups=3)),
    ((24, 7), Shard(0, order=1), Shard(0, block=(4, 2, 2))),
    ((7, 20), Shard(0), Shard(1, groups=2, block=2)),
    ((2, 9), Shard(0), Shard(0)),
    ((1, 9), Shard(0), Shard(0)),
    ((1, 9), Shard(0), R),
    ((9, 1), R, Shard(1)),
    ((6, 9), Owner(1), Shard(0)),
    ((9, 6), Owner((0, 1)), Shard(0)),
    ((5, 5), R, Owner(0)),
]
STACKS = [
    ((5, 6, 9), Shard(0, order=1), Shard(0)),
    ((1, 6, 9), Shard(0, order=1), Shard(0)),
    ((3, 9, 6), Shard(1), Shard(0)),
    ((1, 9, 6), Shard(1), Shard(0)),
    ((3, 6, 8), R, Shard(0)),
    ((3, 7, 8), Shard(0), Shard(2, groups=2)),
    ((3, 6, 7), Owner(1), Shard(1)),
]


def sent_in_a_step(optimizer):
    records = []
    with collectives.observe(records.append):
        optimizer.step()
    return records


def count_matrices(monkeypatch):
    """The shapes of the matrices that this rank orthogonalises from now on."""
    shapes, real = [], rounds.orthogonalise_

    def counting(stack, *args):
        shapes.extend([tuple(stack.shape[1:])] * len(stack))
        real(stack, *args)

    monkeypatch.setattr(rounds, "orthogonalise_", counting)
    return shapes


@pytest.mark.parametrize("bucket", [2**20, 100], ids=["one-round", "many-rounds"])
@on_mesh(dp=2, tp=2)
def test_every_layout_gets_one_devices_update(mesh, bucket, monkeypatch):
    monkeypatch.setattr(rounds, "BUCKET_BYTES", bucket)
    plain = [(shape, *each) for shape in ((7, 10), (10, 7)) for each in layouts(mesh, 2, pending=False)]
    parameters = placed(mesh, [*MATRICES * 3, *STACKS, *plain])
    parameters |= placed(mesh["tp"], [((6, 11), Shard(1)), ((6, 11), R)])
    parameters |= placed(mesh["dp", "tp"]._flatten(), [((11, 6), Shard(0))])
    parameters["plain"] = nn.Parameter(seeded(4, 6))
    assert_steps_as_one_device(parameters)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(3))
@on_mesh(pp=2, dp=2, tp=2, backends=["gloo"])
def test_random_layouts_on_three_axes(mesh, seed, monkeypatch):
    draw = random.Random(seed)
    monkeypatch.setattr(rounds, "BUCKET_BYTES", draw.choice([1, 300, 2000]))
    cases = []
    for _ in range(60):
        shape = tuple(draw.randint(1, size) for size in draw.choice([(11, 11), (3, 9, 9)]))
        shards = [Shard(dim, order=order) for dim in range(len(shape)) for order in range(2)]
        placements = [draw.choice([R, R, *shards]) for _ in range(3)]
        if draw.random() < 0.4:
            placements[draw.randrange(3)] = Owner(draw.choice([0, 1, (0, 1)]))
        cases.append((shape, *placements))
    assert_steps_as_one_device(placed(mesh, cases))


@on_mesh(dp=2, tp=2)
def test_each_matrix_is_orthogonalised_once_in_the_job(mesh, monkeypatch):
    parameters = placed(mesh, [*MATRICES, *STACKS, ((4, 6), R, R)])
    shapes = count_matrices(monkeypatch)
    draw_gradients(parameters, 0)
    Muon([{"params": parameters.values(), "use_muon": True}]).step()
    done = Counter(tuple(shape) for each in mesh.group().exchange(shapes) for shape in each)
    assert done == Counter(x.shape[-2:] for x in parameters.values() for _ in range(len(x) if x.ndim == 3 else 1))


@pytest.mark.parametrize(
    ("placements", "kinds"),
    [
        ((Shard(0), Shard(1)), ["all_to_all"] * 2),
        ((R, Shard(0)), ["all_to_all", "all_to_all", "all_gather"]),
        ((R, R), ["all_gather"]),
    ],
    ids=["split", "split-and-replicated", "replicated"],
)
@on_mesh(dp=2, tp=2)
def test_many_matrices_share_their_exchanges_and_their_work(mesh, placements, kinds, monkeypatch):
    parameters = placed(mesh, [((8, 12), *placements)] * 8 + [((4, 4), *placements)] * 4)
    optimizer, shapes = assert_steps_as_one_device(parameters), count_matrices(monkeypatch)
    records = sent_in_a_step(optimizer)
    assert [record.kind for record in records] == kinds
    assert shapes == [(8, 12), (8, 12), (4, 4)]
    if kinds[0] == "all_to_all":
        assert records[0].nbytes == 2 * sum(x.numel() for x in parameters.values()) // 4


@on_mesh(dp=4)
def test_the_next_round_travels_while_one_is_computed(mesh, monkeypatch):
    monkeypatch.setattr(rounds, "BUCKET_BYTES", 2 * 8 * 12)
    optimizer = assert_steps_as_one_device(placed(mesh, [((8, 12), Shard(0))] * 12))
    events = count_matrices(monkeypatch)
    with collectives.observe(lambda record: events.append(record.nbytes)):
        optimizer.step()
    sent, computed = 2 * 8 * 12, (8, 12)
    assert events == [sent, sent, computed, sent, sent, computed, sent, computed, sent]


@on_mesh(ep_shard=2, ep=2)
def test_a_matrix_that_one_rank_has_whole_does_not_travel(mesh):
    stacks = [((experts, 8, 12), Shard(0, order=1), Shard(0)) for experts in (8, 5, 2)]
    lone = [((4, 6), Shard(0, block=4), Owner(1)), ((1, 6), Shard(0), Shard(0))]
    assert sent_in_a_step(assert_steps_as_one_device(placed(mesh, stacks + lone))) == []


@on_mesh(pp=2, dp=2)
def test_stages_do_not_talk_to_each_other(mesh):
    cases = [((6, 8), Owner(stage), Shard(0)) for stage in (0, 1, 1, 0, 1)]
    records = sent_in_a_step(assert_steps_as_one_device(placed(mesh, cases)))
    assert [record.group for record in records] == [mesh.group("dp")] * 2


@on_mesh(pp=4)
def test_a_tied_weight_is_shared_by_its_owners_alone(mesh):
    records = sent_in_a_step(assert_steps_as_one_device(placed(mesh, [((6, 8), Owner((0, 3)))])))
    assert [record.group.ranks for record in records] == [(0, 3)] * (mesh.get_rank() in (0, 3))


@pytest.mark.parametrize("axes", [{"ep_shard": 2, "ep": 2}, {"replicas": 2, "ep": 2}, {"ep": 4}], ids=str)
@on_mesh(dp=4)
def test_many_experts_are_batched(mesh, axes, monkeypatch):
    experts = regrouped(mesh, **{"replicas": 1, "ep_shard": 1} | axes)
    stacks = [((19, 8, 12), R, Shard(0, order=1), Shard(0)), ((19, 12, 8), R, Shard(1), Shard(0))] * 2
    modules = [((8, 10), R, Shard(0), Owner(index % axes["ep"])) for index in range(18)]
    parameters = placed(experts, stacks + modules) | placed(mesh, [((6, 8), Shard(0))])
    optimizer = assert_steps_as_one_device(parameters, adjust_lr_fn="match_rms_adamw")
    monkeypatch.setattr(newton_schulz, "_batches_exactly", lambda stack: True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        optimizer.step()
    calls = Counter(event.name for event in profile.events())
    assert calls["aten::baddbmm"] == 3 * 2 * 5


@on_mesh(dp=2)
def test_batched_matmuls_that_round_otherwise_are_not_used(mesh, monkeypatch):
    monkeypatch.setattr(newton_schulz, "_verdicts", {})
    monkeypatch.setattr(torch, "baddbmm", lambda x, a, b, beta, alpha=1: beta * x + alpha * (a @ b))
    assert_steps_as_one_device(placed(mesh, [((8, 16, 24), Shard(0))]))
    assert list(newton_schulz._verdicts.values()) == [False]


@on_mesh(dp=2, tp=2)
def test_a_flattened_kernel_is_one_matrix(mesh):
    cases = [((6, 5, 3, 3), Shard(0), Shard(1)), ((20, 2, 3), Shard(0), Shard(2)), ((5, 4, 2, 2), R, Shard(0))]
    assert_steps_as_one_device(placed(mesh, cases), group={"flatten": True, "use_muon": None}, nesterov=False)


@on_mesh(dp=2, tp=2)
def test_gradients_may_be_missing_or_laid_out_otherwise(mesh):
    matrices = placed(mesh, [((7, 10), Shard(0), Shard(1))] * 6 + [((7, 10), Owner(1), Shard(0))])
    others = placed(mesh, [((7,), Shard(0), R)] * 6 + [((7,), Owner(1), Shard(0))])
    parameters = matrices | others
    optimizer = Muon(parameters.values(), lr=0.1)
    reference = OneDevice(matrices, others, {"lr": 0.1, "weight_decay": 0.1}, lr=0.1)
    forms = [
        lambda x: None,
        lambda x: x.clone(),
        lambda x: place(x, mesh, Partial(), Partial()),
        lambda x: place(x, mesh, Shard(0), Partial()),
        lambda x: place(x, mesh, R, Shard(0)),
        lambda x: place(x, mesh["tp"], Shard(0)),
        lambda x: place(x.t().contiguous(), mesh, R, R).t(),
    ]
    for step in range(3):
        gradients = draw_gradients(parameters, step)
        for index, (name, parameter) in enumerate(parameters.items()):
            parameter.grad = forms[(index + 2 * step) % len(forms)](gradients[name])
            gradients[name] = None if parameter.grad is None else gradients[name]
        reference.step(gradients)
        optimizer.step()
    reference.assert_matches(parameters)


@on_mesh(dp=4)
def test_a_step_counts_as_a_write(mesh):
    (weight,) = placed(mesh, [((6, 8), Shard(1))]).values()
    flat, loss = weight.detach().view(-1), (weight * weight).sum()
    before = flat.full_tensor()
    draw_gradients({"weight": weight}, 0)
    Muon([weight]).step()
    assert torch.equal(flat.full_tensor(), weight.full_tensor().flatten())
    assert not torch.equal(flat.full_tensor(), before)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@on_mesh(dp=4)
def test_the_watchdog_is_told_which_matrices_are_stepped(mesh, monkeypatch):
    parameters, stated = placed(mesh, [((4, 4), Shard(0))] * 2), []
    optimizer = Muon(parameters.values())
    for name in parameters:
        optimizer.zero_grad()
        draw_gradients({name: parameters[name]}, 0)
        with monkeypatch.context() as patch:
            patch.setattr(collectives.Group, "agree", lambda group, what, fingerprint, _: stated.append(fingerprint))
            optimizer.step()
    assert len(stated) == len(set(stated)) == 2


@on_mesh(dp=4)
def test_a_pending_parameter_is_refused(mesh):
    with pytest.raises(ValueError, match=r"'w' of shape \(4, 4\) is placed as \(Partial"):
        Muon([("w", nn.Parameter(place(seeded(4, 4), mesh, Partial())))])
