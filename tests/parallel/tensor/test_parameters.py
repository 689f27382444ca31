"""What a parameter keeps when a style or `distribute_module` makes it a DTensor."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

from shardmesh.dtensor import DTensor, LayoutError, Replicate, Shard, distribute_module, distribute_tensor
from shardmesh.dtensor.debug import CommDebugMode
from shardmesh.parallel import ParallelStyle, SequenceParallel, fully_shard, parallelize_module
from tests.harness import on_mesh, seeded
from tests.parallel.tensor.support import CLOSE, assert_matches, assert_same_gradients, mlp, mlp_plan, whole


def by_rows(name, module, mesh):
    if isinstance(module, nn.Linear):
        module.weight = nn.Parameter(distribute_tensor(module.weight, mesh, [Shard(0)]))


class OwnStyle(ParallelStyle):
    def _apply(self, module, device_mesh):
        by_rows("", module, device_mesh)
        return module


def normed():
    return nn.Sequential(nn.LayerNorm(6), mlp())


def styles(model, mesh):
    norm = SequenceParallel(input_layouts=Replicate())
    return parallelize_module(model, mesh, {"0": norm, **mlp_plan("1.")})


WAYS = {
    "styles": styles,
    "own-style": lambda model, mesh: parallelize_module(model, mesh, {"1.0": OwnStyle()}),
    "distribute_module": lambda model, mesh: distribute_module(model, mesh, by_rows),
}


def watch(model):
    """Clip every gradient in a hook, and log what both kinds of hook see."""
    log, handles = {}, []
    for name, parameter in model.named_parameters():

        def clip(grad, name=name):
            log.setdefault(name, []).append(whole(grad).clone())
            return grad.clamp(-0.3, 0.3)

        def stored(parameter, name=name):
            log[name].append(whole(parameter.grad).clone())

        parameter.label = name
        handles += [parameter.register_hook(clip), parameter.register_post_accumulate_grad_hook(stored)]
    return log, handles


@pytest.mark.parametrize("start", ["real", "converted", "meta"])
@pytest.mark.parametrize("way", WAYS)
@on_mesh(tp=2)
def test_attributes_and_gradient_hooks_are_kept(mesh, way, start):
    reference, x = normed(), seeded(2, 4, 6)
    model = copy.deepcopy(reference).to("meta" if start == "meta" else mesh.device)
    (got, handles), (want, reference_handles) = watch(model), watch(reference)
    WAYS[way](model, mesh)
    if start == "meta":
        model.to_empty(device=mesh.device).load_state_dict(reference.state_dict())
    elif start == "converted":
        model, reference, x = model.double(), reference.double(), x.double()
    # Torch itself makes new parameters of the plain ones that leave meta.
    kept = {name: p for name, p in model.named_parameters() if start != "meta" or isinstance(p, DTensor)}
    assert [p.label for p in kept.values()] == list(kept)
    for _ in range(2):
        for module in (model, reference):
            whole(module(x)).square().sum().backward()
    assert_close(*({name: log[name] for name in kept} for log in (got, want)), **CLOSE)
    for handle in handles + reference_handles:
        handle.remove()
    model.zero_grad(), reference.zero_grad()
    assert_matches(model, reference, x)


@on_mesh(tp=2)
def test_only_a_hooked_norm_leaves_the_shared_all_reduce(mesh):
    reference, x, seen = nn.Sequential(nn.LayerNorm(6), nn.LayerNorm(6)), seeded(2, 4, 6), []
    model = parallelize_module(copy.deepcopy(reference), mesh, {"*": SequenceParallel(input_layouts=Replicate())})
    model[0].weight.register_hook(lambda grad: seen.append(grad.to_local().clone()))
    loss = (model(x).full_tensor() * x).sum()
    with CommDebugMode() as sent:
        loss.backward()
    (reference(x) * x).sum().backward()
    assert dict(sent.get_comm_counts()) == {"all_reduce": 2}
    assert_close(seen, [reference[0].weight.grad], **CLOSE)
    assert_same_gradients(model, reference)


@on_mesh(dp=2, tp=2)
def test_hooks_pass_through_the_styles_and_then_fsdp(mesh):
    reference, x = normed(), seeded(4, 4, 6)
    model = copy.deepcopy(reference)
    (got, _), (want, _) = watch(model), watch(reference)
    fully_shard(styles(model, mesh["tp"]), mesh=mesh["dp"])
    model(x.chunk(2)[mesh.get_local_rank("dp")]).square().sum().backward()
    (reference(x).square().sum() / 2).backward()
    assert_close(got, want, **CLOSE)
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("way", WAYS)
@on_mesh(tp=2)
def test_one_ranks_pickled_shards_are_refused_by_all(mesh, way, tmp_path):
    model, rank = WAYS[way](normed(), mesh), mesh.get_local_rank()
    torch.save(model.state_dict(), tmp_path / f"{rank}.pt")
    mesh.group().exchange(None)
    model.load_state_dict(torch.load(tmp_path / f"{rank}.pt"))
    with pytest.raises(LayoutError, match=r"1\.0\.weight: rank 1 loaded a DTensor that holds rank 0's part"):
        model.load_state_dict(torch.load(tmp_path / "0.pt"))


@pytest.mark.parametrize("sharded", [False, True], ids=["styled", "also-sharded"])
@on_mesh(dp=2, tp=2)
def test_a_norm_that_changed_since_its_forward_refuses_the_backward(mesh, sharded):
    model = styles(normed(), mesh["tp"])
    if sharded:
        fully_shard(model, mesh=mesh["dp"])
    loss = model(seeded(2, 4, 6)).sum()
    nn.init.constant_(model[0].weight, 2.0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@on_mesh(tp=2)
def test_a_layer_pruned_after_its_style(mesh):
    reference = mlp()
    model = parallelize_module(copy.deepcopy(reference), mesh, mlp_plan())
    for m in (model, reference):
        prune.custom_from_mask(m[0], "weight", seeded(*m[0].weight.shape) > 0)
        m(seeded(3, 6)).square().sum().backward()
    assert_close(whole(model[0].weight_orig.grad), reference[0].weight_orig.grad, **CLOSE)
