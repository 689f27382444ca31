"""Activations that leave a tensor-parallel region by a hook or an attribute."""

import contextlib
import copy
import warnings

import pytest
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from shardmesh.dtensor import DTensor, Shard
from shardmesh.dtensor.debug import CommDebugMode
from shardmesh.parallel import ColwiseParallel, RowwiseParallel, auto_plan, parallelize_module
from tests.harness import on_mesh, seeded
from tests.parallel.tensor.support import (
    CLOSE,
    Block,
    Transposed,
    assert_matches,
    assert_same_gradients,
    block_plan,
    mlp,
    mlp_plan,
    parallel_copy,
    whole,
)


class Keeper(nn.Module):
    def __init__(self, keep):
        super().__init__()
        self.up, self.down, self.keep, self.log = nn.Linear(6, 8), nn.Linear(8, 6), keep, {}

    def forward(self, x):
        h = self.up(x).tanh()
        self.keep(self, h)
        return self.down(h)


def hook_gradient(m, h):
    if h.requires_grad:
        h.register_hook(lambda grad: m.log.update(h=grad))


KEEPS = {
    "always": lambda m, h: m.log.update(h=h),
    "detached": lambda m, h: m.log.update(h=h.detach()[0]),
    "with-gradients": lambda m, h: torch.is_grad_enabled() and m.log.update(h=h),
    "without-gradients": lambda m, h: torch.is_grad_enabled() or m.log.update(h=h),
    "its-largest": lambda m, h: m.log.update(h=h.max()),
    "its-gradient": hook_gradient,
}


@pytest.mark.parametrize("how", KEEPS)
@on_mesh(tp=2)
def test_auto_plan_sees_what_a_module_keeps(mesh, how):
    reference, x = Keeper(KEEPS[how]), seeded(3, 6)
    plan = auto_plan(copy.deepcopy(reference).to("meta"), mesh, args=(x,))
    assert (list(plan), list(plan.notes)) == (["up", "down"], ["up"])
    model = parallel_copy(reference, mesh, plan)
    assert_matches(model, reference, x)
    with torch.no_grad():
        model(x), reference(x)
    assert_close(whole(model.log["h"]), reference.log["h"], **CLOSE)


@on_mesh(tp=2)
def test_a_kept_whole_value_leaves_the_region_on_plain_tensors(mesh):
    model = mlp()
    model.register_forward_hook(lambda m, _, y: setattr(m, "kept", y))
    assert auto_plan(model, mesh, args=(seeded(3, 6),))["0"].use_local_output


@on_mesh(tp=2)
def test_a_shard_that_is_kept_under_a_written_plan_is_reported(mesh):
    model = parallel_copy(Keeper(KEEPS["always"]), mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    with pytest.warns(UserWarning, match=r"Keeper\.log\['h'\] is kept on the module, and differs"):
        model(seeded(3, 6))


def ablate(y):
    y[..., 5] = 0


# What a hook does with a split value. It may add a term to the loss, and may return a replacement.
ACTS = {
    "penalty": lambda y, terms: terms.append(y.square().mean()),
    "normalise": lambda y, terms: y / y.norm(dim=-1, keepdim=True),
    "steer": lambda y, terms: y + seeded(8),
    "patch": lambda y, terms: seeded(3, 8) + whole(y).sum(),
    "gradient": lambda y, terms: y.register_hook(lambda grad: grad / grad.norm()) and None,
}


def put_hook(model, place, act, terms):
    if place == "row":
        return model[2].register_forward_pre_hook(lambda _, args: act(args[0], terms))
    return model[0 if place == "column" else 1].register_forward_hook(lambda _, __, y: act(y, terms))


def assert_hooked_step_matches(model, reference, place, act):
    results = []
    for module in (model, reference):
        terms = []
        module.zero_grad()
        with put_hook(module, place, act, terms):
            loss = module(seeded(3, 6)).square().sum() + sum(map(whole, terms))
        loss.backward()
        results.append(loss)
    assert_close(*results, **CLOSE)
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("automatic", [True, False], ids=["auto", "written"])
@on_mesh(tp=2)
def test_hooks_added_after_planning_get_one_devices_values(mesh, automatic):
    reference = mlp()
    model = parallel_copy(
        reference, mesh, auto_plan(reference, mesh, args=(seeded(3, 6),)) if automatic else mlp_plan()
    )
    with warnings.catch_warnings(action="error"):
        for place in ("column", "row", "between") if automatic else ("column", "row"):
            for act in ACTS.values():
                assert_hooked_step_matches(model, reference, place, act)
        assert_hooked_step_matches(model, reference, "column", lambda y, _: ablate(y))
    with put_hook(model, "column", lambda y, _: y * 2, []), CommDebugMode() as sent:
        model(seeded(3, 6).requires_grad_()).sum().backward()
    assert dict(sent.get_comm_counts()) == {"all_reduce": 2}
    assert type(model[0](seeded(3, 6))) is torch.Tensor


@pytest.mark.parametrize("automatic", [True, False], ids=["auto", "written"])
@on_mesh(tp=2)
def test_earlier_global_and_backward_hooks(mesh, automatic):
    reference, x = nn.Sequential(Transposed(6, 8), nn.Tanh(), nn.Linear(8, 6)), seeded(3, 6)
    plan = auto_plan(reference, mesh, args=(x,)) if automatic else mlp_plan()
    model = parallel_copy(reference, mesh, plan)

    def centre(module, _, y):
        return y - y.mean() if isinstance(module, Transposed) else None

    with register_module_forward_hook(centre), warnings.catch_warnings(action="ignore"):
        assert_matches(model, reference, x)
    reference.zero_grad()
    reference[0].register_forward_hook(centre)
    reference[0].register_full_backward_pre_hook(lambda _, grads: (grads[0] / grads[0].norm(),))
    reference[2].register_full_backward_hook(lambda _, grads, __: (grads[0] - grads[0].mean(),))
    assert_matches(
        parallel_copy(reference, mesh, auto_plan(reference, mesh, args=(x,)) if automatic else plan), reference, x
    )


@on_mesh(tp=2)
def test_a_recomputation_after_the_hook_is_gone_and_a_copy_with_a_prefixed_plan(mesh):
    reference, x, seen = nn.Sequential(Block()), seeded(2, 4, 16), []
    plan = {f"0.{name}": style for name, style in auto_plan(reference[0], mesh, args=(x,)).items()}
    model = copy.deepcopy(parallel_copy(reference, mesh, plan))
    for module in (model, reference):
        with module[0].attn.k.register_forward_hook(lambda _, __, y: seen.append(y)):
            y = checkpoint(module, x, use_reentrant=False)
        y.square().sum().backward()
    assert_close(seen[0].full_tensor(), seen[1], **CLOSE)
    assert_same_gradients(model, reference)


@on_mesh(tp=2)
def test_a_hook_that_removes_itself_between_the_layers_of_a_region(mesh):
    reference, x = Block(), seeded(2, 4, 16)
    model = parallel_copy(reference, mesh, auto_plan(reference, mesh, args=(x,)))
    handles = {
        module.attn.q: module.attn.q.register_forward_hook(lambda q, _, y: handles[q].remove() or y - y.mean())
        for module in (model, reference)
    }
    for _ in range(2):
        assert_matches(model, reference, x)


@pytest.mark.parametrize("automatic", [True, False], ids=["auto", "written"])
@on_mesh(tp=2, timeout=400)
def test_hooks_under_the_compiler(mesh, automatic):
    torch.compiler.reset()
    reference, x = mlp(), seeded(3, 6)
    model = parallel_copy(reference, mesh, auto_plan(reference, mesh, args=(x,)) if automatic else mlp_plan())
    for module in (model, reference):
        module[0].register_forward_hook(lambda _, __, y: y - y.mean())
        module[2].register_forward_pre_hook(lambda _, args: args[0] / args[0].norm())
    model.compile(backend="aot_eager", fullgraph=True)
    assert_matches(model, reference, x)


@on_mesh(tp=2)
def test_hooks_on_a_sequence_of_plain_shards(mesh):
    reference, x, seen = nn.Sequential(Block(), Block()), seeded(2, 4, 16), []
    model = copy.deepcopy(reference)
    for block in model:
        parallelize_module(block, mesh, block_plan(True))
    shard = x.chunk(2, 1)[mesh.get_local_rank()]
    for module, given in ((model, shard), (reference, x)):
        module[1].n1.register_forward_pre_hook(lambda _, args: seen.append(whole(args[0])))
        module[1].mlp.down.register_forward_hook(lambda _, __, y: seen.append(whole(y)))
        module(given), module(given)
    assert_close(seen[:4], seen[4:], **CLOSE)
    model[0].register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="a hook on a Block .* may be only this rank's share"):
        model(shard)


@on_mesh(tp=2)
def test_where_a_written_plan_does_not_tell_the_placement_a_hook_is_warned(mesh):
    model, x = parallelize_module(nn.Sequential(nn.Tanh(), mlp(), nn.Tanh()), mesh, mlp_plan("1.")), seeded(3, 6)
    for module in (model, *model):
        module.register_forward_hook(lambda *_: None)
    with warnings.catch_warnings(action="error"):
        model(x), model(x)
    model[1][1].register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="a hook on a Tanh .* may be only this rank's share"):
        model(x)


@on_mesh(tp=2)
def test_a_hook_that_was_written_for_shards_still_gets_them(mesh):
    reference, x, seen = mlp(), seeded(3, 6), []
    model = parallel_copy(reference, mesh, mlp_plan())
    model[0].register_forward_hook(lambda _, __, y: seen.append(DTensor.from_local(y, mesh, [Shard(1)]).full_tensor()))
    with pytest.warns(UserWarning, match="gets only this rank's share, since it failed on a DTensor"):
        assert_matches(model, reference, x)
    assert_close(seen, [reference[0](x)], **CLOSE)


@on_mesh(tp=2)
def test_a_hook_that_sums_over_the_ranks_itself_does_not_count_twice(mesh):
    reference, x, seen = mlp(), seeded(3, 6), []
    model = parallel_copy(reference, mesh, mlp_plan())

    def total(_, __, y):
        torch.distributed.all_reduce(energy := y.detach().square().sum(), group=mesh.get_group())
        seen.append(whole(energy))

    model[0].register_forward_hook(total)
    with pytest.warns(UserWarning, match="failed on a DTensor"):
        model(x)
    assert_close(seen, [reference[0](x).square().sum()], **CLOSE)


@on_mesh(tp=2)
def test_a_weight_that_is_frozen_before_backward_gets_no_gradient(mesh):
    model = parallelize_module(nn.Linear(6, 4), mesh, ColwiseParallel())
    loss = model(seeded(3, 6)).sum()
    model.weight.requires_grad_(False)
    loss.backward()
    assert (model.weight.grad, model.bias.grad.tolist()) == (None, [3.0] * 4)


@pytest.mark.parametrize("hooked", [0, 1])
@pytest.mark.parametrize("is_tracked", [False, True])
@on_mesh(tp=2)
def test_a_recomputation_does_as_its_own_forward_did(mesh, hooked, is_tracked):
    reference, x = mlp(), seeded(3, 6)
    model = copy.deepcopy(reference)
    parallelize_module(model, mesh, auto_plan(model, mesh, args=(x,)))
    for m in (model, reference):
        results = []
        for turn in range(2):
            hook = m[1].register_forward_hook(lambda *_: None) if turn == hooked else contextlib.nullcontext()
            with hook, torch.set_grad_enabled(is_tracked or turn == 0):
                results.append(checkpoint(m, x + turn, use_reentrant=False))
        (results[0] * results[1]).sum().backward()
    assert_same_gradients(model, reference)


@on_mesh(tp=2)
def test_a_hook_that_reduces_over_ranks_itself_gets_its_shard_once(mesh):
    def total(module, args, y):
        seen.append(torch.tensor(y.sum().item()))
        mesh.group().all_reduce(seen[-1])

    reference, x, seen = mlp(), seeded(3, 6), []
    model = parallel_copy(reference, mesh, mlp_plan())
    model[0].register_forward_hook(total)
    with pytest.warns(UserWarning, match="only this rank's share, since it communicates"):
        model(x)
    assert_close(seen, [reference[0](x).sum()], **CLOSE)


@on_mesh(tp=2)
def test_a_forward_hook_may_hook_the_gradient_of_its_input(mesh):
    def watch(module, args, y):
        args[0].register_hook(lambda grad: grad / grad.norm())
        args[0].retain_grad()
        seen.append(args[0])

    reference, x, seen = mlp(), seeded(3, 6), []
    model = parallel_copy(reference, mesh, mlp_plan())
    for m in (model, reference):
        m[2].register_forward_hook(watch)
        m(x).square().sum().backward()
    assert_close(whole(seen[0].grad), seen[1].grad, **CLOSE)
    assert_same_gradients(model, reference)


@on_mesh(tp=2)
def test_a_backward_hook_between_styled_layers_gets_a_warning(mesh):
    model = parallel_copy(mlp(), mesh, mlp_plan())
    model[1].register_full_backward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="may be only this rank's share"):
        model(seeded(3, 6))
