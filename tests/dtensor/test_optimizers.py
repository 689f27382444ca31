import inspect
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from shardmesh.dtensor import Partial, Replicate, Shard, strict
from tests.dtensor.oracle import collectives, place, whole
from tests.harness import on_mesh, seeded

SHAPES = [(5, 3), (4, 6), (1, 3), (3, 2), (2, 2), (6, 4)]
DENSE = [
    optimizer
    for optimizer in map(vars(torch.optim).get, torch.optim.__all__)
    if inspect.isclass(optimizer) and optimizer.__name__ not in ("Optimizer", "SparseAdam", "LBFGS")
]
FORMS = [
    pytest.param(optimizer, form, id="-".join([optimizer.__name__, *form]))
    for optimizer in DENSE
    for form in ((), ("foreach",), ("fused",), ("capturable",), ("capturable", "foreach"), ("capturable", "fused"))
    if set(form) <= set(inspect.signature(optimizer).parameters)
]


def spread(tensors, mesh, pending=False):
    """On four different meshes, and one plain; as gradients, with a pending sum and a layout of their own."""
    homes = [(mesh, Shard(0, order=1), Shard(0)), (mesh["tp"], Shard(0 if pending else 1)), (mesh["dp"], Shard(0))]
    homes += [(mesh["tp"], Partial() if pending else Replicate()), None, (mesh, Replicate(), Shard(1))]
    return [x.clone() if home is None else place(x, *home) for x, home in zip(tensors, homes, strict=True)]


def parameters(mesh):
    values = [seeded(shape, seed=index) for index, shape in enumerate(SHAPES)]
    return [nn.Parameter(x) for x in spread(values, mesh)], [nn.Parameter(x.clone()) for x in values]


def set_gradients(mesh, sharded, plain, step, scale=1.0):
    grads = [seeded(shape, seed=10 * step + index) * scale for index, shape in enumerate(SHAPES)]
    for side, given in ((sharded, spread(grads, mesh, pending=True)), (plain, grads)):
        for index, (parameter, grad) in enumerate(zip(side, given, strict=True)):
            parameter.grad = None if index == 5 and step != 1 else grad


def check_optimizer(mesh, optimizer, form):
    accepted = inspect.signature(optimizer).parameters
    options = {"foreach": False, "lr": 0.1, "weight_decay": 0.1, "momentum": 0.9, "amsgrad": True, "centered": True}
    options = {name: value for name, value in options.items() if name in accepted} | dict.fromkeys(form, True)
    sides = parameters(mesh)
    optimizers = [optimizer(side, **options) for side in sides]
    for step in range(3):
        set_gradients(mesh, *sides, step)
        if optimizer is torch.optim.SGD and "fused" in form:  # Its kernel cannot start one momentum after the others.
            sides[0][5].grad = sides[1][5].grad = None
        with strict():
            for each in optimizers:
                each.step()
    assert_close(whole(sides[0]), sides[1])


@pytest.mark.parametrize(("optimizer", "form"), [form for form in FORMS if "capturable" not in form.id])
@on_mesh(dp=2, tp=2)
def test_an_optimizer_steps_parameters_of_several_meshes(mesh, optimizer, form, monkeypatch):
    # Muon's iteration in bfloat16 magnifies any one rounding to several percent, which would hide a real fault.
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone, raising=False)
    if mesh.device_type == "cuda" and optimizer is torch.optim.Adagrad and "fused" in form:
        pytest.importorskip("torch", "2.13", reason="torch has no such CUDA kernel before 2.13")
    check_optimizer(mesh, optimizer, form)


@pytest.mark.parametrize(("optimizer", "form"), [form for form in FORMS if "capturable" in form.id])
@on_mesh(dp=2, tp=2, backends=["nccl"])
def test_a_capturable_optimizer_does_too(mesh, optimizer, form):
    check_optimizer(mesh, optimizer, form)


@on_mesh(tp=4, backends=["gloo"])
def test_lbfgs(mesh):
    sides = [
        [nn.Parameter(new(seeded(shape, dtype=torch.float64))) for shape in SHAPES[:2]]
        for new in (torch.clone, lambda x: place(x, mesh, Shard(0)))
    ]
    for side in sides:

        def closure(side=side):
            for x in side:
                x.grad = None
            loss = sum((x - 1).cosh().sum() for x in side)
            loss.backward()
            return loss

        torch.optim.LBFGS(side, max_iter=3, line_search_fn="strong_wolfe").step(closure)
    assert_close(sides[0], whole(sides[1]))


@pytest.mark.parametrize("form", ["foreach", "fused"])
@on_mesh(tp=4)
def test_a_step_with_gradients_in_place_does_not_communicate(mesh, form):
    weights = [nn.Parameter(place(seeded(shape), mesh, Shard(0))) for shape in SHAPES]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    with collectives(all_reduce=1):
        nn.utils.clip_grad_norm_(weights, 1.0)
    with collectives():
        torch.optim.AdamW(weights, **{form: True}).step()


@pytest.mark.parametrize("foreach", [False, True])
@on_mesh(dp=2, tp=2)
def test_clipping_uses_one_norm_over_all_meshes(mesh, foreach):
    sides = parameters(mesh)
    for order in (2.0, 1.0, 3.0, math.inf, 0.0, -1.0):
        set_gradients(mesh, *sides, 0)
        norms = [nn.utils.clip_grad_norm_(side, 0.01, order, True, foreach) for side in sides]
        for side in sides:
            nn.utils.clip_grad_value_(side, 0.002, foreach)
        assert_close(*([whole(norm), *(whole(x.grad) for x in side)] for norm, side in zip(norms, sides, strict=True)))


@pytest.mark.parametrize("fused", [False, True])
@on_mesh(dp=2, tp=2)
def test_an_overflow_on_one_rank_makes_all_skip_the_step(mesh, fused):
    sides = parameters(mesh)
    scalers = [torch.amp.GradScaler(mesh.device_type, init_scale=4.0) for _ in sides]
    optimizers = [torch.optim.Adam(side, 0.1, fused=fused) for side in sides]
    for step in range(3):
        set_gradients(mesh, *sides, step, scale=4.0)
        for side, scaler, optimizer in zip(sides, scalers, optimizers, strict=True):
            assert_close(whole(scaler.scale(side[0].sum())), whole(side[0].sum()) * scaler.get_scale())
            if step == 1:
                side[0].grad[0, 0] = math.inf
            scaler.step(optimizer)
            scaler.update()
    assert [scaler.get_scale() for scaler in scalers] == [2.0, 2.0]
    assert_close(whole(sides[0]), sides[1])


@pytest.mark.parametrize("foreach", [False, True])
@on_mesh(tp=2)
def test_a_step_between_a_forward_and_its_backward_raises_as_on_one_device(mesh, foreach):
    for weight in (nn.Parameter(seeded(4, 3)), nn.Parameter(place(seeded(4, 3), mesh, Shard(0)))):
        weight.grad, loss = torch.ones_like(weight), weight.square().sum()
        torch.optim.SGD([weight], foreach=foreach).step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
