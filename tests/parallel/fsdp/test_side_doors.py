"""Losses on tensors that leave a unit by another way than its result."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from shardmesh.parallel import MixedPrecisionPolicy
from tests.harness import on_mesh, seeded
from tests.parallel.fsdp.oracle import (
    assert_same_gradients,
    assert_trains_alike,
    counted,
    gathered_units,
    mean_square,
    sharded_copy,
    share,
    stack,
    whole,
)


def caught(model, name, x, before=False):
    """The model's result, and what a hook saw come out of one of its modules, or go in."""
    seen, module = [], model.get_submodule(name)
    if before:
        handle = module.register_forward_pre_hook(lambda module, args: seen.append(args[0]))
    else:
        handle = module.register_forward_hook(lambda module, args, output: seen.append(output))
    with handle:
        return model(x), seen[0]


@pytest.mark.parametrize("reshard", [None, True, False])
@on_mesh(dp=2)
def test_a_loss_on_what_a_hook_caught(mesh, reshard):
    reference = stack()
    model = sharded_copy(reference, mesh, reshard_after_forward=reshard)
    for name, before in (("2", False), ("2", True), ("2.0", False), ("3.2", True), ("0", False), ("", False)):

        def alone(m, x, name=name, before=before):
            return caught(m, name, x, before)[1].square().mean()

        def beside(m, x, name=name, before=before):
            return sum(y.square().mean() for y in caught(m, name, x, before))

        for loss in (alone, beside):
            assert_trains_alike(model, reference, mesh, loss=loss, steps=2)


@on_mesh(dp=2)
def test_only_the_units_below_a_caught_tensor_communicate(mesh):
    model = sharded_copy(stack(), mesh)
    _, hidden = caught(model, "1", seeded(4, 6))
    with counted() as counts:
        hidden.sum().backward()
    assert counts == {"all_gather": 1, "reduce_scatter": 2}
    assert gathered_units(model) == []
    assert model[2][0].weight.grad is None


@pytest.mark.parametrize("reentrant", [False, True])
@on_mesh(dp=2)
def test_the_last_layer_but_one_under_recomputation(mesh, reentrant):
    class Tower(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.blocks = nn.Linear(6, 6), nn.ModuleList(list(stack())[1:-1])

        def forward(self, x):
            states, x = [], self.first(x)
            for block in self.blocks:
                # A reentrant checkpoint's first pass has no graph for a hook to catch.
                with block.register_forward_hook(lambda module, args, output: states.append(output)):
                    x = checkpoint(block, x, use_reentrant=reentrant)
                states[-1] = x if reentrant else states[-1]
            return states[-2]

    reference = Tower()
    assert_trains_alike(sharded_copy(reference, mesh, ["blocks.0", "blocks.1", "blocks.2"]), reference, mesh)


@on_mesh(dp=2)
def test_two_backward_passes_from_different_doors_of_one_forward(mesh):
    reference, x = stack(), seeded(8, 6)
    model = sharded_copy(reference, mesh)
    for m, batch in ((model, share(x, mesh)), (reference, x)):
        result, hidden = caught(m, "2.0", batch)
        hidden.square().mean().backward(retain_graph=True)
        m[1].zero_grad()
        result.square().mean().backward()
    assert_same_gradients(model, reference)


@on_mesh(dp=2)
def test_a_caught_tensor_outlives_the_result_and_later_forwards(mesh):
    reference, x = stack(), seeded(8, 6)
    model = sharded_copy(reference, mesh)
    for m, batch in ((model, share(x, mesh)), (reference, x)):
        hidden = caught(m, "2.1", batch)[1]
        for _ in range(3):
            m(batch)
        hidden.square().mean().backward()
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("create_graph", [False, True])
@on_mesh(dp=2)
def test_autograd_grad_for_the_shards(mesh, create_graph):
    reference, x = stack(), seeded(8, 6)
    model = sharded_copy(reference, mesh)
    got, want = (
        torch.autograd.grad(mean_square(m, batch), list(m.parameters()), create_graph=create_graph)
        for m, batch in ((model, share(x, mesh)), (reference, x))
    )
    assert_close(list(map(whole, got)), list(want))
    assert all(parameter.grad is None for parameter in model.parameters())


@on_mesh(dp=2)
def test_backward_for_some_of_the_shards(mesh):
    reference, x = stack(), seeded(8, 6)
    model = sharded_copy(reference, mesh)
    for m, batch in ((model, share(x, mesh)), (reference, x)):
        mean_square(m, batch).backward(inputs=[m[2][0].weight, m[4].bias])
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("kind", [dict, list])
@on_mesh(dp=2)
def test_layers_write_to_a_shared_argument_under_mixed_precision(mesh, kind):
    class Layer(nn.Linear):
        def forward(self, x, store):
            hidden = super().forward(x)
            store[0] = store[0] + hidden.square().mean().double()
            return hidden.tanh()

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = Layer(6, 6), Layer(6, 6)

        def forward(self, x):
            store = {0: x.new_zeros(())} if kind is dict else [x.new_zeros(())]
            return self.b(self.a(x, store), store=store).mean() + store[0]

    reference = Net().double()
    model = sharded_copy(reference, mesh, ["a", "b"], mp_policy=MixedPrecisionPolicy(torch.float32))
    x = seeded(8, 6, dtype=torch.float64)
    model(share(x, mesh)).backward()
    reference(x).backward()
    assert_same_gradients(model, reference, atol=1e-5, rtol=1e-5)


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(seeded(3, 6))

    def forward(self):
        return self.table[1]


class Placed(nn.Module):
    def __init__(self):
        super().__init__()
        self.positions = Positions()

    def forward(self, x):
        return (x + self.positions()).tanh()


@on_mesh(dp=2)
def test_a_hook_may_keep_a_view_of_a_weight(mesh):
    def loss(m, x):
        result, row = caught(m, "0.positions", x)
        return (result * row).square().mean()

    reference = nn.Sequential(Placed(), Placed())
    assert_trains_alike(sharded_copy(reference, mesh), reference, mesh, loss=loss)


class Reports(nn.Linear):
    def forward(self, x, log):
        log.append((x := super().forward(x)).square().mean())
        return x, log


class Chain(nn.Sequential):
    def forward(self, x, log):
        for layer in self:
            x, log = layer(x, log)
        return x


@pytest.mark.parametrize("dtypes", [{}, {"param_dtype": torch.float64}, {"output_dtype": torch.float32}], ids=str)
@on_mesh(dp=2)
def test_a_list_that_layers_are_given_and_return_stays_the_callers(mesh, dtypes):
    def loss(m, x):
        m(x, log := [start := torch.ones((), requires_grad=True)])
        assert len(log) == 4
        assert log[0] is start
        return sum(log)

    reference = Chain(*(Reports(6, 6) for _ in range(3)))
    model = sharded_copy(reference, mesh, ["0", "1", "2"], mp_policy=MixedPrecisionPolicy(**dtypes))
    assert_trains_alike(model, reference, mesh, loss=loss)


@on_mesh(dp=2)
def test_a_compiled_model_runs_a_hook_on_one_of_its_like_blocks(mesh):
    torch.compiler.reset()
    reference, x = nn.Sequential(Placed(), Placed()), seeded(4, 6).requires_grad_()
    model = sharded_copy(reference, mesh)
    for m in (model, reference):
        m[1].positions.register_forward_hook(lambda module, args, row: 2 * row)
    with torch._dynamo.config.patch(skip_nnmodule_hook_guards=True):
        assert_close(torch.compile(model, backend="eager")(x), reference(x))
