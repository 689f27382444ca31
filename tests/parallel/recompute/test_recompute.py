"""Recomputed blocks give the numbers of blocks that keep their activations, for less memory."""

import functools
import weakref
from contextlib import ExitStack

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from shardmesh.dtensor.debug import CommDebugMode
from shardmesh.parallel import forward_backward, plan_of
from shardmesh.parallel.training.memory import free_bytes
from tests.harness import long, on_mesh
from tests.parallel.auto.families import FAMILIES, batch, build
from tests.parallel.tensor.support import CLOSE
from tests.parallel.training.support import WIDTH, Block, Gpt, Work, assert_same_backward, pair, text


def step(model):
    torch.manual_seed(1)
    with Work() as work, CommDebugMode() as sent:
        loss = forward_backward(model, text(3))
    results = [loss, torch.rand(1), *(x.grad.to_local() for x in model.parameters())]
    return results, work.products, sent.get_total_counts()


@on_mesh(dp=2, tp=2)
def test_dropout_replays_and_each_kind_repeats_what_it_should(mesh):
    reference = Gpt(functools.partial(Block, dropout=0.3))
    kinds = [("none", 0), ("full", 0), ("selective", 0), ("selective", 1), ("selective", 9)]
    results, products, collectives = zip(
        *(step(pair(mesh, reference, recompute=kind, keep_matmuls=kept)[0]) for kind, kept in kinds), strict=True
    )
    assert_close(results[1:], results[:1] * 4, rtol=1e-6, atol=1e-7)
    assert collectives[1] > collectives[0] == collectives[2] == collectives[3]
    assert products[1] > products[3] > products[4] == products[0]


class Counting(Block):
    """Its output depends on a buffer that each call changes."""

    def __init__(self):
        super().__init__()
        self.batch_norm, self.linear = nn.BatchNorm1d(WIDTH), nn.utils.parametrizations.spectral_norm(self.mlp[1])

    def forward(self, x):
        y = self.out(self.batch_norm(x.mT).mT)
        y += super().forward(x)
        return y


@pytest.mark.parametrize("kind", ["full", "selective", "auto"])
@on_mesh(dp=2)
def test_buffers_change_once(mesh, kind):
    model, reference = pair(mesh, Gpt(Counting), recompute=kind, keep_matmuls=9 * (kind == "selective"))
    assert_same_backward(model, reference, lambda each: each(**text()))
    assert_close(list(model.buffers()), list(reference.buffers()), **CLOSE)


class Decaying(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.ones(1 << 19))

    def forward(self, x):
        return super().forward(x * self.codes.data.mul_(0.5)[0].clone())


@on_mesh(dp=2)
def test_a_large_buffer_changes_once(mesh):
    model, reference = pair(mesh, Gpt(Decaying), recompute="full")
    assert_same_backward(model, reference, lambda each: each(**text()))
    assert_close(list(model.buffers()), list(reference.buffers()))


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")
@pytest.mark.parametrize("use_reentrant", [False, True])
@on_mesh(dp=2, tp=2)
def test_transformers_own_checkpointing(mesh, use_reentrant):
    given = batch("CausalLM", 3)
    model, reference = pair(mesh, build(*FAMILIES["llama-even"]), given)
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    assert_same_backward(model, reference, lambda each: each(**given).loss)


@on_mesh(dp=2, tp=2)
def test_a_key_value_cache_is_filled_once(mesh):
    given = batch("CausalLM", 4) | {"use_cache": True}
    model, reference = pair(mesh, build(*FAMILIES["llama-even"]), given, recompute="full", offload_inputs=True)
    outputs = []
    assert_same_backward(model, reference, lambda each: (outputs.append(each(**given)), outputs[-1].loss)[1])
    assert outputs[0].past_key_values.get_seq_length() == 8


@pytest.mark.parametrize("offload_inputs", [False, True])
@on_mesh(dp=2)
def test_offloading_frees_a_blocks_input(mesh, offload_inputs):
    model, reference = pair(mesh, recompute="full", offload_inputs=offload_inputs)
    inputs = []
    model.blocks[1].register_forward_pre_hook(
        lambda _, args: inputs.append(weakref.ref(args[0]._local_tensor.untyped_storage()))
    )
    loss = model(**text())
    assert (inputs[0]() is None) == offload_inputs
    del loss
    assert_same_backward(model, reference, lambda each: each(**text()))


@on_mesh(dp=2, tp=2)
def test_auto_recomputes_no_more_blocks_than_memory_asks(mesh):
    model, reference = pair(mesh, Gpt(layers=4), recompute="auto")
    plan = plan_of(model)
    forward_backward(model, text())
    fitter, counts = plan._options.fitters[True], []
    assert fitter._room > 0.5 * free_bytes(model, plan._program.axes, None) > 0
    size = max(measure.saved for measure in fitter._measures.values())
    for blocks in (10, 4.9, 1):
        fitter._room = blocks * size
        assert_same_backward(model, reference, lambda each: each(**text()))
        counts.append(sum(block.forward.was_recomputed for block in model.blocks))
    assert counts == [0, 2, 4]
    assert "recomputed: auto, 4 of 4" in str(plan)


@pytest.mark.parametrize("kind", [long("none"), "selective"])
@on_mesh(dp=2, tp=2)
def test_compiled_blocks(mesh, kind, monkeypatch):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch._dynamo.reset()
    real = torch.compile

    def compile(function, **options):
        """Only blocks name a back end. On a GPU the loss is compiled too."""
        return real(function, backend=backend, fullgraph=True) if "backend" in options else real(function, **options)

    monkeypatch.setattr(torch, "compile", compile)
    model, reference = pair(mesh, Gpt(layers=3), compile=True, recompute=kind)
    assert_same_backward(model, reference, lambda each: each(**text()))
    assert len(graphs) == 1
    with ExitStack() as hooks:  # For one call, they put the blocks on a slow path.
        for block in model.blocks:
            hooks.enter_context(block.norm.register_forward_hook(lambda *_: None))
        model(**text())
    assert_same_backward(model, reference, lambda each: each(**text()))
    assert len(graphs) == 1
