"""What an estimate accepts, what it refuses, and that it leaves the process as it was."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from shardmesh import collectives
from shardmesh.parallel import auto_plan, estimate, fully_shard, parallelize, parallelize_module
from tests.docs.pages import ROOT
from tests.parallel.auto.families import FAMILIES, batch, build
from tests.parallel.estimation.jobs import measured_peak, mlps, of_function, trained


def plain(mesh):
    model = fully_shard(mlps(1, 8, 8), mesh=mesh)
    return trained(model, mesh, lambda: model(torch.ones(2, 8)).sum())


@pytest.mark.parametrize("family", ["llama-even", "gpt2", "bert", "t5", "vit"])
def test_transformers_models_under_an_automatic_plan(family):
    head = FAMILIES[family][0]

    def setup(mesh):
        with torch.device("meta"):
            model = build(*FAMILIES[family], dropout=True)
        example = batch(head)
        if mesh.size() > 1:
            parallelize_module(model, mesh["tp"], auto_plan(model, mesh["tp"], kwargs=example, sequence_parallel=True))
            fully_shard(model, mesh=mesh["dp"])
        return trained(model, mesh, lambda: model(**example).loss, fused=True)

    whole, split = estimate(setup, {"dp": 1}, {"dp": 2, "tp": 2}, steps=1)
    assert split.parameters < whole.parameters / 2
    assert whole.flops / 2 <= split.flops < whole.flops * 0.6
    assert split.sent["dp"] and split.sent["tp"]


def test_transformers_takes_the_path_of_an_eager_run():
    """Were it to take the run for a trace, each layer would keep a mask and repeated keys."""
    head, kind, options = FAMILIES["llama"]

    def setup(mesh):
        with torch.device("meta"):
            model = build(head, kind, options | {"use_cache": False, "num_key_value_heads": 6})
        example = batch(head, size=1, length=1024)
        return trained(model, mesh, lambda: model(**example).loss, foreach=True)

    (found,) = estimate(setup, {"dp": 1})
    assert found.peak - found.at_peak["workspace"] == pytest.approx(measured_peak(setup, {"dp": 1}), rel=0.05)


def test_code_may_read_what_does_not_come_from_the_weights():
    def function(x):
        labels = torch.arange(4096) % 4
        assert labels.sum().item() == 6 * 1024 and labels[:2].tolist() == [0, 1]
        return x[labels == 0].exp()

    assert of_function(function, (4096, 128)).activations == 1024 * 128 * 4 + 4096 + 512


def test_a_real_loop_with_clipping_a_schedule_compilation_and_evaluation():
    def setup(mesh):
        model = fully_shard(mlps(1, 128, 256), mesh=mesh).to_empty(device=mesh.device)
        model[0].compile(fullgraph=True)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer)
        x = torch.randn(512, 128)

        def step():
            F.one_hot(model(x).argmax(-1), 128)
            model(x).sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            model.zero_grad()
            with torch.inference_mode():
                model(x)

        return model, step

    (found,) = estimate(setup, {"dp": 2})
    assert found.optimizer == found.parameters == 128 * 256 * 4
    assert found.flops == (2 + 5 + 2) * 2 * 512 * 128 * 256
    assert found.collectives["dp"]["all_reduce"] == 1


@pytest.mark.parametrize(
    "read",
    [torch.Tensor.item, bool, torch.nonzero, lambda x: x.tolist(), lambda x: x.detach().numpy(), lambda x: x[x > 0]],
)
def test_reading_a_value_that_comes_from_the_weights_names_the_line(read):
    with pytest.raises(RuntimeError, match=r"tests/parallel/estimation/\w+\.py:\d+ needs the values") as caught:
        of_function(lambda x: read(torch.zeros(1).add_(x.sum())), (4,))
    assert caught.value.__notes__ == ["while estimating rank 0 of the mesh dp=1"]


@torch.library.custom_op("estimate_tests::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


def branching(x):
    return torch.ops.higher_order.cond(torch.tensor(True), torch.sin, torch.cos, (x.detach(),))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: estimate(nn.Linear(2, 2), {"dp": 2}), TypeError, "setup is a function"),
        (lambda: estimate(plain), TypeError, "at least one mesh"),
        (lambda: estimate(plain, [{"dp": 2}]), TypeError, "an argument of its own"),
        (lambda: estimate(plain, {"dp": 0}), ValueError, "positive integer size"),
        (lambda: estimate(plain, {"dp": 8}, {"dp": 2}, ranks=[2]), ValueError, "2 ranks of the mesh dp=2"),
        (lambda: estimate(plain, {"dp": 2}, ranks=1), ValueError, "ranks is a list"),
        (lambda: estimate(plain, {"dp": 2}, steps=0), ValueError, "steps must be"),
        (lambda: estimate(lambda mesh: plain(mesh)[0], {"dp": 2}), TypeError, r"must return \(model, step\)"),
        (lambda: estimate(lambda mesh: (mlps(1, 2, 2), print), {"dp": 2}), ValueError, "'0.0.weight' is still on meta"),
        (lambda: of_function(lambda x: x.to("cuda"), (4,)), Exception, "write mesh.device"),
        (lambda: of_function(opaque, (4,)), Exception, "register_fake"),
        (lambda: of_function(branching, (4,)), NotImplementedError, "needs the compiler"),
        (lambda: of_function(torch.mm, (4, 3), (4, 3)), RuntimeError, "same reduction dim"),
        (lambda: of_function(lambda x: x.to_sparse(), (4,)), NotImplementedError, "sparse tensor"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call()
    assert not collectives.is_initialized()


def test_it_refuses_to_run_inside_a_job():
    world = collectives.init("dry", rank=1, world_size=2)
    with pytest.raises(RuntimeError, match="already in one"):
        estimate(plain, {"dp": 2})
    assert collectives.world() is world


def test_it_leaves_the_process_as_it_was_even_after_an_error_in_backward():
    def failing(mesh):
        model, _ = plain(mesh)
        x = torch.randn(2, 8, requires_grad=True)
        x.register_hook(lambda gradient: gradient.sum().item())
        return model, lambda: model(x).sum().backward()

    def kernels():
        x = torch.ones(1, 1, 4, 8, requires_grad=True)
        return [y.grad_fn.name() for y in (F.scaled_dot_product_attention(x, x, x), F.rms_norm(x, (8,)))]

    before, expected, generator = kernels(), estimate(plain, {"dp": 2}), torch.get_rng_state()
    with pytest.raises(RuntimeError, match="needs the values"):
        estimate(failing, {"dp": 2})
    assert estimate(plain, {"dp": 2}) == expected
    assert torch.equal(torch.get_rng_state(), generator)
    assert kernels() == before
    assert torch.ones(2**20).untyped_storage().resize_(0).nbytes() == 0
    assert torch.empty(2**20).fill_(1).sum().tolist() == 2**20


def test_the_manual(capsys):
    page = (ROOT / "docs" / "estimate.md").read_text()
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    assert capsys.readouterr().out.split() == re.findall(r"```text\n(.*?)```", page, re.DOTALL)[0].split()


def test_the_one_call_takes_a_model_that_is_not_on_meta():
    def setup(mesh):
        x = torch.ones(4, 8)
        model = parallelize(nn.Sequential(nn.Linear(8, 256), nn.Linear(256, 8, bias=False)), mesh, args=(x,))
        return model, lambda: model(x).sum().backward()

    alone, halved = estimate(setup, {"dp": 1}, {"dp": 2})
    assert halved.flops * 2 == alone.flops and halved.parameters < 0.6 * alone.parameters


@pytest.mark.parametrize("reduce", [lambda y: y.square().mean(), lambda y: y.mean(1).sum()], ids=["loss", "pooling"])
def test_a_means_gradient_is_never_whole(reduce):
    def setup(mesh):
        model, x = parallelize(mlps(1, 64, 64), mesh), torch.empty(8 * mesh.size(), 256, 64)
        return trained(model, mesh, lambda: reduce(model(x)))

    few, many = estimate(setup, {"dp": 2}, {"dp": 64}, steps=1)
    assert many.peak - many.at_peak["other"] <= few.peak - few.at_peak["other"]
