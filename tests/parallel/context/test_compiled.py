"""The axis `cp` with compiled blocks and with fp8."""

import pytest
import torch

from shardmesh.dtensor import DeviceMesh
from shardmesh.parallel import forward_backward
from shardmesh.parallel.context.masks.lazy import LazyMask
from tests.harness import long, on_mesh
from tests.parallel.context.support import causal, tokens, trained
from tests.parallel.matmul.support import Decoder, relative_errors
from tests.parallel.training.support import pair, regrouped, text


def compilations(module):
    return len(torch._dynamo.eval_frame._debug_get_cache_entry_list(type(module).forward.__code__))


@pytest.mark.parametrize(
    ("axes", "options"),
    [
        ({"dp": 2, "cp": 2}, {"recompute": "full", "slice_positions": 16}),
        ({"cp": 2, "tp": 2}, {"recompute": "selective"}),
    ],
    ids=["dp-slices", "tp-selective"],
)
@on_mesh(cp=4, backends=(long("gloo"), "nccl"), timeout=600)
def test_compiled_blocks_share_their_code_at_all_lengths(mesh, axes, options, monkeypatch):
    monkeypatch.setattr(LazyMask, "dense", None)
    torch.compiler.reset()
    reference = causal("mistral", sliding_window=7, num_hidden_layers=4)
    batches = [tokens(4, length, "packed") for length in (36, 44, 52)]
    trained(regrouped(mesh, **axes), reference, *batches, compile=True, **options)
    block = reference.model.layers[0]
    assert 1 <= compilations(block) + compilations(block.mlp) <= 3


@on_mesh(cp=4)
def test_fp8_rounds_as_on_one_device(mesh):
    one, exact = pair(DeviceMesh(mesh.device_type, [mesh.get_rank()], mesh_dim_names=("dp",)), Decoder(), fp8=True)
    model, _ = pair(regrouped(mesh, dp=2, cp=2), exact, fp8=True)
    for each in (one, model):
        forward_backward(each, text(4, 16))
    assert max(relative_errors(model, one).values()) < (0.01 if mesh.device_type == "cpu" else 0.06)
