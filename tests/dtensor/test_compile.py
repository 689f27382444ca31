"""Code on DTensors under `torch.compile`, against the same code run eagerly."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo import compiled_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from shardmesh import dtensor
from shardmesh.dtensor import DTensor, Partial, Replicate, Shard, local_map
from tests.dtensor.oracle import place, whole
from tests.harness import on_mesh, seeded


def written_through_views(x, w):
    y = x * 2
    row = y[1:4]
    row.mul_(w)
    y.t()[0].add_(1)
    return y.reshape(-1).cumsum(0), row + 0


def mapped(x, w):
    return local_map(lambda x, w: (x * w).sum(0), [Partial()])(x, w).tanh()


PROGRAMS = {
    "views": written_through_views,
    "reductions": lambda x, w: (x.var(0) * w, x.softmax(0), x.argmax(0), F.layer_norm(x.T, [6]).mean()),
    "checkpointed": lambda x, w: checkpoint(lambda x: (x.T @ x).sin() * w, x, use_reentrant=False),
    "plain": lambda x, w: x * w.full_tensor().exp() + torch.ones(4, device=x.device),
    "made": lambda x, w: x * w + dtensor.ones(6, 4, device_mesh=x.device_mesh, placements=[Shard(1)]),
    "loss": lambda x, w: F.cross_entropy((x * w).T, torch.arange(4, device=x.device)),
    "local_map": mapped,
}


def results(function, *inputs):
    outputs = function(*inputs)
    outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
    loss = sum(x.square().sum() for x in outputs if x.requires_grad)
    return whole([outputs, torch.autograd.grad(loss, inputs)])


def operands(mesh, rows=6):
    return place(seeded(rows, 4).requires_grad_(), mesh, Shard(0)), place(seeded(4).requires_grad_(), mesh, Replicate())


@pytest.mark.parametrize("name", PROGRAMS)
@on_mesh(tp=2)
def test_a_program_compiles_whole_and_is_bit_equal(mesh, name):
    torch.compiler.reset()
    compiled = torch.compile(PROGRAMS[name], fullgraph=True, backend="aot_eager")
    assert_close(results(compiled, *operands(mesh)), results(PROGRAMS[name], *operands(mesh)), rtol=0, atol=0)


@on_mesh(tp=2)
def test_one_graph_serves_every_even_length_and_another_the_uneven(mesh):
    def function(x, w):
        y = (x.view(-1, 2, 2).softmax(-1).flatten(1) * w).redistribute(mesh, [Replicate()])
        return DTensor.from_local(y.to_local().cumsum(0), mesh).redistribute(mesh, [Shard(0)]) + x.mean(0)

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(function, fullgraph=True, backend=counter)
    for rows in (6, 10, 14, 22):
        assert_close(results(compiled, *operands(mesh, rows)), results(function, *operands(mesh, rows)))
    assert counter.frame_count == 2
    for rows in (7, 9, 15):
        assert_close(results(compiled, *operands(mesh, rows)), results(function, *operands(mesh, rows)))
    assert counter.frame_count == 3


@on_mesh(tp=2)
def test_a_compiled_function_writes_its_input(mesh):
    x = place(seeded(5, 4), mesh, Shard(0))
    torch.compile(lambda x: x[1:4].add_(x.sum(0)) * 2, fullgraph=True, backend="aot_eager")(x)
    want = seeded(5, 4)
    want[1:4] += want.sum(0)
    assert_close(whole(x), want)


@pytest.mark.parametrize("foreach", [False, True])
@on_mesh(tp=2)
def test_a_compiled_optimizer_with_a_gradient_missing(mesh, foreach):
    torch.compiler.reset()
    sides = []
    for new in (torch.clone, lambda x: place(x, mesh, Shard(0))):
        weights = [nn.Parameter(new(seeded(5, 3, seed=seed))) for seed in range(3)]
        optimizer = torch.optim.AdamW(weights, 0.1, foreach=foreach)
        step = optimizer.step if new is torch.clone else torch.compile(optimizer.step, backend="aot_eager")
        for turn in range(3):
            for index, weight in enumerate(weights):
                weight.grad = None if index == 1 else new(seeded(5, 3, seed=turn))
            step()
        sides.append(whole(weights))
    assert_close(*sides)


@on_mesh(tp=2)
def test_compiled_autograd(mesh):
    sides = []
    for compiles in (False, True):
        x, w = operands(mesh)
        loss = (x * w).redistribute(mesh, [Shard(1)]).sin().full_tensor().square().sum()
        with compiled_autograd._enable(torch.compile(backend="aot_eager")) if compiles else torch.enable_grad():
            loss.backward()
        sides.append(whole([x.grad, w.grad]))
    assert_close(*sides)


@on_mesh(tp=2)
def test_a_gathered_view_at_the_edge_of_compiled_code(mesh):
    def compiled(function):
        return torch.compile(function, fullgraph=True, backend="aot_eager")

    torch.compiler.reset()
    x, want = place(seeded(6, 4), mesh, Shard(0)), seeded(6, 4)
    view = x[1:4]
    compiled(lambda x: x.mul_(2).sum())(x)
    assert_close(whole(compiled(lambda view: view + 1)(view)), 2 * want[1:4] + 1)
    assert_close(whole(view), 2 * want[1:4])
    with pytest.raises(RuntimeError, match="cannot reach its base"):
        compiled(lambda view: view.add_(1))(view)
    assert_close(whole(x), 2 * want)

    base, returned = compiled(lambda x: ((y := x + 1), y[1:4]))(x)
    assert_close(whole(returned), 2 * want[1:4] + 1)
    try:
        returned.zero_()
    except RuntimeError as error:
        assert "cannot reach its base" in str(error)
    else:
        assert not whole(base)[1:4].any()


@on_mesh(tp=2)
def test_gradients_pass_gathered_views_at_both_edges(mesh):
    def around(function):
        return lambda x, w: torch.cat([function(x[1:5], w), x]).sin()

    def function(x, w):
        return (x.redistribute(mesh, [Shard(0)]) * w).exp()[1:]

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    assert_close(results(around(compiled), *operands(mesh)), results(around(function), *operands(mesh)))


@on_mesh(tp=2)
def test_a_size_stays_open_though_a_stride_happens_to_equal_another(mesh):
    def turned(x):
        return x.permute(1, 2, 0).sin() + x.sum(2, keepdim=True).expand(-1, -1, 4).permute(1, 2, 0)

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(turned, backend=counter, fullgraph=True)
    for length in (4, 6):
        x = dtensor.distribute_tensor(seeded(2, length, 4), mesh, [Shard(0)])
        for each in (x, x._local_tensor):
            torch._dynamo.maybe_mark_dynamic(each, 1)
        assert_close(whole(compiled(x)), whole(turned(x)))
    assert counter.frame_count == 1
