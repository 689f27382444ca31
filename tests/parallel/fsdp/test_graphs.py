"""Models whose parameters, calls and outputs do not form a simple chain."""

import collections
import copy
import dataclasses
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from shardmesh.dtensor import DTensor, Shard
from shardmesh.parallel import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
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


class Net(nn.Module):
    """Modules and parameters by name, and a forward given as a function of them."""

    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args):
        return self.run(self, *args)


def block():
    return stack(blocks=1)[1]


def three_blocks(run):
    return Net(run, stem=nn.Linear(6, 6), a=block(), b=block(), c=block())


@on_mesh(dp=4)
def test_a_parameter_used_on_some_ranks_or_on_none(mesh):
    def route(net, x, choices):
        return torch.cat([net.experts[choice](x[choices == choice]) for choice in choices.unique().tolist()])

    reference, x = Net(route, experts=nn.ModuleList(nn.Linear(6, 3) for _ in range(4))), seeded(8, 6)
    model = sharded_copy(reference, mesh, units=[])
    for choices in torch.tensor([[0, 0, 1, 1, 0, 0, 2, 0], [3] * 8]):
        for m, inputs in ((reference, (x, choices)), (model, (share(x, mesh), share(choices, mesh)))):
            m.zero_grad()
            m(*inputs).square().mean().backward()
        assert_same_gradients(model, reference)
    assert model.experts[0].weight.grad is None
    model.set_reduce_scatter_unused_params(True)
    model(x, choices).sum().backward()
    assert not whole(model.experts[0].weight.grad).any()


@on_mesh(dp=2)
def test_a_block_that_one_rank_passes_straight_through(mesh):
    skippable = Net(lambda net, x, skip: x if skip else x + net.body(x), body=block())
    reference = Net(lambda net, x, skip: net.b(net.a(net.stem(x)), skip), stem=nn.Linear(6, 6), a=block(), b=skippable)
    model, x = sharded_copy(reference, mesh), seeded(8, 6)
    model(share(x, mesh), mesh.get_local_rank()).square().mean().backward()
    sum(reference(part, skip).square().mean() / 2 for skip, part in enumerate(x.chunk(2))).backward()
    assert_same_gradients(model, reference)


@on_mesh(dp=4)
def test_an_order_that_changes_from_step_to_step(mesh):
    def run(net, x):
        x = net.stem(x)
        for name in net.orders.pop():
            x = net.get_submodule(name)(x)
        return x

    reference = three_blocks(run)
    reference.orders = ["abc", "cba", "a", "ac", "abca", "aab", "", "abc"]
    assert_trains_alike(sharded_copy(reference, mesh), reference, mesh, steps=8)


@pytest.mark.parametrize("reshard", [True, False, 2])
@on_mesh(dp=4)
def test_a_module_called_twice_reduces_once(mesh, reshard):
    reference = three_blocks(lambda net, x: net.c(net.c(net.a(net.b(net.a(x))))))
    model = sharded_copy(reference, mesh, reshard_after_forward=reshard)
    assert_trains_alike(model, reference, mesh)
    with counted() as sent:
        mean_square(model, seeded(2, 6)).backward()
    assert sent["reduce_scatter"] == 4


@on_mesh(dp=2)
def test_two_forwards_with_one_backward_or_two(mesh):
    reference, (x, y) = stack(), seeded(2, 8, 6)
    model = sharded_copy(reference, mesh)
    for together, reductions in ((True, 4), (False, 8)):
        (mean_square(reference, x) + mean_square(reference, y)).backward()
        first, second = mean_square(model, share(x, mesh)), mean_square(model, share(y, mesh))
        with counted() as sent:
            for loss in [first + second] if together else [first, second]:
                loss.backward()
        assert sent["reduce_scatter"] == reductions
        assert_same_gradients(model, reference)


@on_mesh(dp=2)
def test_side_by_side_blocks_are_freed_one_by_one(mesh):
    reference = three_blocks(lambda net, x: net.a(x) + net.b(x) + net.c(x))
    model, seen = sharded_copy(reference, mesh), []
    assert_trains_alike(model, reference, mesh)
    model.a[0].register_forward_hook(
        lambda _, args, y: y.register_hook(lambda _: seen.append(gathered_units(model))) and None
    )
    mean_square(model, seeded(2, 6)).backward()
    assert seen == [["", "a"]]


@on_mesh(dp=2)
def test_frozen_parameters_and_thawing_them(mesh):
    reference = stack()
    for part in (reference[0], reference[1][0], reference[2]):
        part.requires_grad_(False)
    model = sharded_copy(reference, mesh)
    assert_trains_alike(model, reference, mesh)
    with counted() as sent:
        mean_square(model, seeded(2, 6)).backward()
    assert sent["reduce_scatter"] == 3
    for m in (model, reference):
        m.zero_grad()
        m.requires_grad_(True)
        m[3].requires_grad_(False)
    assert_trains_alike(model, reference, mesh)


@pytest.mark.parametrize("units", [[], ["a"], ["a", "c"]], ids=["one-unit", "root-and-child", "siblings"])
@on_mesh(dp=4)
def test_tied_weights_train_as_one(mesh, units):
    reference = three_blocks(lambda net, x: net.c(net.b(net.a(x))))
    reference.c[0].weight = reference.a[0].weight
    model = sharded_copy(reference, mesh, units=units)
    assert model.c[0].weight is model.a[0].weight
    assert_trains_alike(model, reference, mesh)


@on_mesh(dp=4)
def test_a_module_inside_several_units(mesh):
    reference = three_blocks(lambda net, x: net.stem(net.b(net.a(net.stem(x)))))
    reference.a.append(reference.stem)
    reference.b.append(reference.stem)
    assert_trains_alike(sharded_copy(reference, mesh), reference, mesh)


@on_mesh(replicate=2, shard=2)
def test_scalar_parameters(mesh):
    reference = Net(lambda net, x: net.a(x) / net.heat, a=block(), heat=nn.Parameter(torch.tensor(0.7)))
    reference.unused = nn.Parameter(torch.tensor(1.0))
    assert_trains_alike(sharded_copy(reference, mesh), reference, mesh)


Pair = collections.namedtuple("Pair", "value label")
Record = dataclasses.make_dataclass("Record", ["value", "label"], frozen=True)
WRAPPERS = {
    "namedtuple": (lambda y: Pair(y, "x"), lambda out: out.value),
    "dataclass": (lambda y: Record([y], "x"), lambda out: out.value[0]),
    "mapping": (lambda y: collections.OrderedDict(y=(None, y)), lambda out: out["y"][1]),
    "object": (lambda y: types.SimpleNamespace(y=y), lambda out: out.y),
    "distribution": (lambda y: torch.distributions.Normal(y, 1.0), lambda out: out.mean),
    "structseq": (lambda y: y.max(1), lambda out: out.values),
    "view-changed-in-place": (lambda y: y[:, :3], lambda out: out.mul_(2)),
}


@pytest.mark.parametrize("kind", WRAPPERS)
@on_mesh(dp=2)
def test_outputs_of_any_kind(mesh, kind):
    pack, unpack = WRAPPERS[kind]
    reference = Net(lambda net, x: pack(net.a(x)), a=block())
    model = sharded_copy(reference, mesh, units=[], reshard_after_forward=True)
    assert_trains_alike(model, reference, mesh, loss=lambda m, x: unpack(m(x)).square().mean())


@on_mesh(dp=2)
def test_an_output_that_is_a_view_of_a_parameter(mesh):
    positions = Net(lambda net: net.table[1], table=nn.Parameter(torch.randn(5, 6)))
    reference = Net(lambda net, x: net.a(x * net.positions()), positions=positions, a=block())
    assert_trains_alike(sharded_copy(reference, mesh, units=["positions", "a"]), reference, mesh)


@on_mesh(dp=2)
def test_an_unused_output_gives_no_gradient(mesh):
    reference = Net(lambda net, x: (net.a(x), net.b(x)), a=block(), b=block())
    model = sharded_copy(reference, mesh, units=[])
    assert_trains_alike(model, reference, mesh, loss=lambda m, x: m(x)[0].square().mean())


@on_mesh(dp=2)
def test_an_auxiliary_loss_kept_on_the_module(mesh):
    def run(net, x):
        y = net.body(x)
        net.extra = net.router(y).square().mean()
        return y

    reference = nn.Sequential(nn.Linear(6, 6), Net(run, body=block(), router=nn.Linear(6, 3)), block())
    model = sharded_copy(reference, mesh)
    assert_trains_alike(model, reference, mesh, loss=lambda m, x: mean_square(m, x) + m[1].extra)
    assert_trains_alike(model, reference, mesh, loss=lambda m, x: [m(x), m[1].extra][1])


@pytest.mark.parametrize("frozen_trunk", [False, True])
@on_mesh(dp=2)
def test_the_roots_last_layer_can_be_used_after_forward(mesh, frozen_trunk):
    reference = Net(lambda net, x: net.a(x), a=block().requires_grad_(not frozen_trunk), head=nn.Linear(6, 3))
    model = sharded_copy(reference, mesh)
    assert_trains_alike(model, reference, mesh, loss=lambda m, x: F.linear(m(x), m.head.weight).square().mean())


@on_mesh(dp=2)
def test_zero_grad_between_forward_and_backward(mesh):
    reference, x = stack(), seeded(8, 6)
    model = sharded_copy(reference, mesh)
    for m, batch in ((model, share(x, mesh)), (reference, x)) * 2:
        loss = mean_square(m, batch)
        m.zero_grad()
        loss.backward()
    assert_same_gradients(model, reference)


@on_mesh(dp=2)
def test_a_penalty_on_the_shards_adds_to_their_gradients(mesh):
    def loss(m, x):
        return whole(sum(p.square().sum() for p in m.parameters())) * 0.01 + mean_square(m, x)

    reference = stack()
    assert_trains_alike(sharded_copy(reference, mesh), reference, mesh, loss=loss)


@on_mesh(dp=2)
def test_a_gradient_penalty_and_a_retained_graph(mesh):
    def loss(m, x):
        x = x.clone().requires_grad_()
        y = m(x)
        y.mean().backward(retain_graph=True)
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return slope.square().mean() + mean_square(m, x.detach())

    reference = stack()
    assert_trains_alike(sharded_copy(reference, mesh), reference, mesh, loss=loss)


CHECKPOINTED = {
    "around-each": lambda run, net, x: run(net.c, run(net.b, run(net.a, net.stem(x)))),
    "around-some": lambda run, net, x: net.c(run(net.b, net.a(net.stem(x)))),
    "around-several": lambda run, net, x: run(lambda y: net.c(net.b(net.a(y))).sin(), net.stem(x)),
    "around-the-same-twice": lambda run, net, x: run(net.a, net.b(run(net.a, net.stem(x)))),
    "inside": lambda run, net, x: net.a(run(net.stem, run(net.stem, net.b(x)))),
}


@pytest.mark.parametrize("reentrant", [False, True], ids=["saved-tensor", "reentrant"])
@pytest.mark.parametrize("where", CHECKPOINTED)
@on_mesh(dp=2)
def test_activation_checkpointing(mesh, where, reentrant):
    def run(function, x):
        return checkpoint(function, x, use_reentrant=reentrant)

    reference = three_blocks(lambda net, x: CHECKPOINTED[where](run, net, x))
    model = sharded_copy(reference, mesh)
    assert_trains_alike(model, reference, mesh)
    if where in ("around-each", "around-some"):
        with counted() as sent:
            mean_square(model, seeded(2, 6)).backward()
        assert sent == {"all_gather": 7, "reduce_scatter": 4}


@pytest.mark.parametrize("reentrant", [False, True], ids=["saved-tensor", "reentrant"])
@on_mesh(dp=2)
def test_recomputation_casts_inputs_again(mesh, reentrant):
    reference = three_blocks(lambda net, x: checkpoint(net.a, net.stem(x), use_reentrant=reentrant))
    model = copy.deepcopy(reference)
    fully_shard(model.a, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.float64, output_dtype=torch.float32))
    assert_trains_alike(fully_shard(model, mesh=mesh), reference, mesh)


@on_mesh(dp=2)
def test_another_method_can_be_a_forward(mesh):
    class Coder(nn.Sequential):
        def encode(self, x):
            return self[1](self[0](x))

    reference = Coder(*stack())
    model = sharded_copy(reference, mesh)
    for m in (model, reference):
        register_fsdp_forward_method(m, "encode")
    model = copy.deepcopy(model)
    assert_trains_alike(model, reference, mesh, loss=lambda m, x: m.encode(x).square().mean())
    with pytest.raises(ValueError, match="no method 'decode'"):
        register_fsdp_forward_method(model, "decode")


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, torch.enable_grad])
@pytest.mark.parametrize("reshard", [None, False])
@on_mesh(dp=2)
def test_a_forward_without_backward_leaves_nothing_stale(mesh, reshard, mode):
    reference, x = stack(), seeded(4, 6)
    model = sharded_copy(reference, mesh, reshard_after_forward=reshard)
    for _ in range(2):
        with mode():
            assert_close(model(x), reference(x))
        for parameter in (*model.parameters(), *reference.parameters()):
            parameter.data.mul_(0.9)
        for m in (model, reference):
            nn.init.constant_(m[4].bias, 0.25)
    assert_trains_alike(model, reference, mesh)


@pytest.mark.parametrize("phase", ["forward", "backward"])
@on_mesh(dp=2)
def test_training_goes_on_after_an_exception(mesh, phase):
    def fail(*_):
        raise MemoryError("planted")

    reference = stack()
    model = sharded_copy(reference, mesh)
    assert_trains_alike(model, reference, mesh)
    hook = model[2][1].register_forward_hook(
        fail if phase == "forward" else lambda _, args, y: y.register_hook(fail) and None
    )
    with pytest.raises(MemoryError):
        mean_square(model, seeded(2, 6)).backward()
    hook.remove()
    assert all(isinstance(value, DTensor) for value in model.state_dict().values())
    model.zero_grad()
    assert_trains_alike(model, reference, mesh)


@on_mesh(dp=2)
def test_two_models_that_feed_each_other(mesh):
    references, x = [stack()[:4], stack()], seeded(8, 6)
    models = [sharded_copy(reference, mesh) for reference in references]
    for (maker, judge), batch in ((models, share(x, mesh)), (references, x)) * 2:
        made = maker(batch)
        mean_square(judge, made.detach()).backward()
        judge.requires_grad_(False)
        mean_square(judge, made).backward()
        judge.requires_grad_(True)
    for model, reference in zip(models, references, strict=True):
        assert_same_gradients(model, reference)


@on_mesh(dp=2)
def test_sparse_gradients_become_dense(mesh):
    reference, tokens = nn.Embedding(5, 3), torch.tensor([0, 4, 4, 1])
    model = copy.deepcopy(reference)
    model.sparse = True
    mean_square(fully_shard(model, mesh=mesh), share(tokens, mesh)).backward()
    mean_square(reference, tokens).backward()
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("how", ["in-place", "wrapper-then-shard", "shard-then-wrapper", "whole"])
@on_mesh(dp=2)
def test_compiled_blocks_compile_once(mesh, how):
    torch.compiler.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    reference = nn.Sequential(nn.Linear(6, 6), *(Net(lambda net, x: x + net.a(x), a=block()) for _ in range(3)))
    model = copy.deepcopy(reference)
    for index in (1, 2, 3):
        if how == "in-place":
            model[index].compile(backend=backend, fullgraph=True)
        if how == "wrapper-then-shard":
            model[index] = torch.compile(model[index], backend=backend, fullgraph=True)
        fully_shard(model[index], mesh=mesh)
        if how == "shard-then-wrapper":
            model[index] = torch.compile(model[index], backend=backend)
    fully_shard(model, mesh=mesh)
    run, x = torch.compile(model, backend=backend) if how == "whole" else model, seeded(8, 6)
    for _ in range(3):
        mean_square(run, share(x, mesh)).backward()
        mean_square(reference, x).backward()
    assert_close([whole(p.grad) for p in model.parameters()], [p.grad for p in reference.parameters()])
    assert 1 <= len(graphs) <= (2 if how == "whole" else 1)


@pytest.mark.parametrize("param_dtype", [None, torch.float64])
@pytest.mark.parametrize("reshard", [True, False])
@on_mesh(replicate=2, shard=2)
def test_a_forward_that_changes_its_own_weights(mesh, reshard, param_dtype):
    def run(net, x):
        net.a[0].bias.data = net.a[0].bias.data.clamp(min=0)
        y = net.a(x + net.table((x[:, 0] * 9).long() % 7))
        with torch.no_grad():
            net.scale.clamp_(max=0.5)
        return y * net.scale

    reference = Net(run, a=block(), table=nn.Embedding(7, 6, max_norm=1.0), scale=nn.Parameter(torch.ones(())))
    options = {"mp_policy": MixedPrecisionPolicy(param_dtype), "shard_placement_fn": lambda _: Shard(-1)}
    model = sharded_copy(reference, mesh, units=[], reshard_after_forward=reshard, **options)
    assert_trains_alike(model, reference, mesh)


@pytest.mark.filterwarnings("ignore:RNN module weights")
@on_mesh(dp=2)
def test_layers_that_keep_or_derive_their_weights(mesh):
    parts = {"rnn": nn.GRU(3, 3, batch_first=True), "head": nn.utils.parametrizations.weight_norm(nn.Linear(3, 2))}
    reference = Net(lambda net, x: net.head(net.rnn(x.view(-1, 2, 3))[0]), **parts)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_trains_alike(sharded_copy(reference, mesh, units=["rnn", "head"]), reference, mesh)
