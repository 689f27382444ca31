"""Gradients are kept, and dropped, exactly where one device keeps and drops them."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.testing import assert_close

from shardmesh.parallel import MixedPrecisionPolicy
from tests.harness import on_mesh, seeded
from tests.parallel.fsdp.oracle import (
    assert_same_gradients,
    assert_same_weights,
    assert_trains_alike,
    counted,
    mean_square,
    sharded_copy,
    share,
    stack,
    whole,
)


@on_mesh(dp=2)
def test_a_frozen_forward_between_a_forward_and_its_backward(mesh):
    def preference(m, x):
        policy = m(x)
        m.requires_grad_(False)
        baseline = m(x.flip(1))
        m.requires_grad_(True)
        return (policy - baseline).square().mean()

    reference = stack()
    assert_trains_alike(sharded_copy(reference, mesh), reference, mesh, loss=preference)


def clear_one(m, optimizer):
    m[1][0].weight.grad = None


BETWEEN = {
    "optimizer.zero_grad": lambda m, optimizer: optimizer.zero_grad(),
    "in-place": lambda m, optimizer: optimizer.zero_grad(set_to_none=False),
    "model.zero_grad": lambda m, optimizer: m.zero_grad(),
    "layer.zero_grad": lambda m, optimizer: m[1][2].zero_grad(),
    "one": clear_one,
    "freeze": lambda m, optimizer: m[1][0].requires_grad_(False),
    "freeze-a-unit": lambda m, optimizer: m[1].requires_grad_(False),
    "hook": lambda m, optimizer: m[1][0].weight.register_hook(torch.sign),
    "clip": lambda m, optimizer: nn.utils.clip_grad_norm_(m.parameters(), 0.01),
    "step": lambda m, optimizer: optimizer.step(),
}


@pytest.mark.parametrize("postponed", ["gradient_sync", "all_reduce", "widened"])
@on_mesh(replicate=2, shard=2)
def test_what_is_done_after_an_unsynced_microbatch(mesh, postponed):
    policy = MixedPrecisionPolicy(reduce_dtype=torch.float64 if postponed == "widened" else None)
    for name, between in BETWEEN.items():
        reference = stack(blocks=1)
        model = sharded_copy(reference, mesh, mp_policy=policy)
        sync = model.set_requires_all_reduce if postponed == "all_reduce" else model.set_requires_gradient_sync
        for m in (model, reference):
            optimizer = torch.optim.SGD(m.parameters(), lr=0.5)
            for step in range(2):
                x = seeded(8, 6, seed=step)
                sync(step == 1)
                mean_square(m, share(x, mesh) if m is model else x).backward()
                if step == 0:
                    between(m, optimizer)
        assert_same_gradients(model, reference, msg=lambda text, name=name: f"{name}: {text}")
        assert_same_weights(model, reference)


@on_mesh(dp=2)
def test_unsynced_microbatches_and_clearing_them_reduce_nothing(mesh):
    model = sharded_copy(stack(), mesh)
    model.set_requires_gradient_sync(False)
    with counted() as counts:
        for _ in range(2):
            mean_square(model, seeded(4, 6)).backward()
        torch.optim.SGD(model.parameters()).zero_grad()
    assert set(counts) == {"all_gather"}


@pytest.mark.parametrize("given", [lambda p: p, lambda p: p * 0.5], ids=["own", "computed"])
@on_mesh(dp=2)
def test_functional_call(mesh, given):
    def loss(m, x):
        return functional_call(m, {name: given(p) for name, p in m.named_parameters()}, x).square().mean()

    reference = stack()
    assert_trains_alike(sharded_copy(reference, mesh), reference, mesh, loss=loss, steps=2)


@on_mesh(dp=2)
def test_functional_call_gives_gradients_to_the_tensors_that_it_was_given(mesh):
    reference, x, results = stack(), seeded(8, 6), []
    model = sharded_copy(reference, mesh)
    for m, batch in ((model, share(x, mesh)), (reference, x)):
        copies = {name: (p.detach() + 0.1).requires_grad_() for name, p in m.named_parameters()}
        functional_call(m, copies, batch).square().mean().backward()
        results.append({name: whole(tensor.grad) for name, tensor in copies.items()})
    assert_close(*results)
    assert_same_gradients(model, reference)


@on_mesh(dp=2)
def test_a_step_of_meta_learning(mesh):
    def loss(m, x):
        weights = dict(m.named_parameters())
        slopes = torch.autograd.grad(mean_square(m, x), list(weights.values()), create_graph=True)
        adapted = {name: weights[name] - 0.3 * slope for name, slope in zip(weights, slopes, strict=True)}
        return functional_call(m, adapted, x.flip(1)).square().mean()

    reference = stack(blocks=2)
    assert_trains_alike(sharded_copy(reference, mesh), reference, mesh, loss=loss, steps=2)


@pytest.mark.parametrize("parent", ["", "1"])
@on_mesh(dp=2)
def test_a_layer_added_after_sharding_is_averaged(mesh, parent):
    reference = stack(blocks=1)
    model = sharded_copy(reference, mesh)
    assert_trains_alike(model, reference, mesh, steps=1)
    width = 6 if parent else 2
    layer = nn.Linear(width, width)
    reference.get_submodule(parent).append(layer)
    added = copy.deepcopy(layer)
    added.weight.data += mesh.get_rank()  # Ranks with different seeds start from the first rank's values.
    model.get_submodule(parent).append(added)
    assert_trains_alike(model, reference, mesh)


@on_mesh(dp=2)
def test_a_callback_at_the_end_of_backward_sees_every_gradient(mesh):
    model, seen = sharded_copy(stack(), mesh), []
    x = seeded(4, 6).requires_grad_()
    engine = torch.autograd.Variable._execution_engine
    x.register_hook(lambda _: engine.queue_callback(lambda: seen.extend(p.grad for p in model.parameters())))
    mean_square(model, x).backward()
    assert [id(gradient) for gradient in seen] == [id(p.grad) for p in model.parameters()]


@on_mesh(dp=2)
def test_no_event_after_the_optimizer(mesh):
    reference = stack(blocks=1)
    model = sharded_copy(reference, mesh)
    model.set_post_optim_event(None)
    assert_trains_alike(model, reference, mesh, steps=1)


@on_mesh(dp=2)
def test_an_added_layer_is_averaged_though_the_backward_enters_no_unit(mesh):
    reference, probe = stack(blocks=1), nn.Linear(2, 3)
    model = sharded_copy(reference, mesh)
    for m in (model, reference):
        m[1][0].probe = copy.deepcopy(probe)
    for m, x in ((model, share(seeded(8, 6), mesh)), (reference, seeded(8, 6))):
        m[1][0].probe(m(x).detach()).square().mean().backward()
    assert_same_gradients(model, reference)


@on_mesh(dp=2, backends=["gloo"])
def test_a_teacher_in_another_thread(mesh):
    reference = stack()
    model, frozen = sharded_copy(reference, mesh), stack().requires_grad_(False)
    teachers = {reference: frozen, model: sharded_copy(frozen, mesh)}
    with ThreadPoolExecutor(1) as pool:
        assert_trains_alike(
            model, reference, mesh, loss=lambda m, x: (m(x) - pool.submit(teachers[m], x).result()).square().mean()
        )
