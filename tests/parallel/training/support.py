"""A language model written by hand, batches with uneven targets, and the comparison with one device."""

import copy
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from shardmesh.dtensor import DeviceMesh
from shardmesh.parallel import parallelize
from shardmesh.parallel.auto.planner import plan_from
from shardmesh.parallel.simulation.torch_private import run_own_kernel
from shardmesh.parallel.training import planning
from tests.dtensor.oracle import assert_own_parts_close
from tests.parallel.tensor.support import CLOSE

WORDS, WIDTH = 37, 16


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 24), nn.GELU(), nn.Linear(24, WIDTH))
        self.dropout = dropout

    def forward(self, x):
        rows, length, _ = x.shape
        q, k, v = (part.view(rows, length, -1, 4).transpose(1, 2) for part in self.qkv(self.norm(x)).chunk(3, -1))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).reshape(rows, length, -1))
        return x + F.dropout(self.mlp(x), self.dropout, self.training)


class Gpt(nn.Module):
    def __init__(self, block=Block, layers=2, words=WORDS):
        super().__init__()
        self.words, self.places = nn.Embedding(words, WIDTH), nn.Parameter(torch.randn(16, WIDTH))
        self.blocks, self.head = nn.ModuleList(block() for _ in range(layers)), nn.Linear(WIDTH, words)
        self.words.weight = self.head.weight

    def forward(self, input_ids, labels=None):
        x = self.words(input_ids) + self.places[: input_ids.shape[1]]
        for block in self.blocks:
            x = block(x)
        logits = self.head(x)
        return logits if labels is None else F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def text(rows=4, length=8, seed=0, words=WORDS):
    """Each row has fewer targets than the one before."""
    ids = torch.randint(3, words, (rows, length), generator=torch.Generator().manual_seed(seed), device="cpu")
    ids = ids.to(torch.get_default_device())
    return {"input_ids": ids, "labels": ids.masked_fill(torch.arange(length) < 2 * torch.arange(rows)[:, None], -100)}


def targets(batch):
    return int((batch["labels"][:, 1:] != -100).sum())


def regrouped(mesh, **axes):
    """The same ranks, along other axes."""
    return DeviceMesh(mesh.device_type, mesh.mesh.view(*axes.values()), mesh_dim_names=tuple(axes))


_plans = {}


def _shared_plan(analysis, mesh, sequence_parallel):
    """Planning takes longer than training, so models that run the same code and ops share a tensor-parallel plan."""
    ops = [
        (op.func, op.call.name, type(op.call.module), *(x.shape for x in op.outputs))
        for trace in analysis.traces
        for op in trace.ops
    ]
    if (key := (mesh, sequence_parallel, *ops)) not in _plans:
        _plans[key] = plan_from(analysis, mesh, sequence_parallel)
    return _plans[key]


def pair(mesh, reference=None, example=None, **options):
    """A parallelized copy of a model, and the model."""
    reference = Gpt() if reference is None else reference
    example = text() if example is None else example
    given = {"kwargs": example} if isinstance(example, dict) else {"args": example}
    with mock.patch.object(planning, "plan_from", _shared_plan):
        return parallelize(copy.deepcopy(reference), mesh, **given, **options), reference


def accumulate(model, batches, loss_fn=lambda model, batch: model(**batch), weight=targets):
    """One device's accumulation."""
    total, whole = 0, sum(map(weight, batches))
    for batch in filter(weight, batches):
        (loss := loss_fn(model, batch) * weight(batch) / whole).backward()
        total += loss.detach()
    return total


def assert_same_gradients(model, reference, **tolerances):
    assert [name for name, _ in model.named_parameters()] == [name for name, _ in reference.named_parameters()]
    got, want = ({name: x.grad for name, x in each.named_parameters()} for each in (model, reference))
    assert_own_parts_close(got, want, **(tolerances or CLOSE))


def assert_same_backward(model, reference, run):
    """`run(model)` gives a loss."""
    model.zero_grad(), reference.zero_grad()
    got, want = run(model), run(reference)
    assert_close(float(got.detach()), float(want.detach()), **CLOSE)
    got.backward(), want.backward()
    assert_same_gradients(model, reference)


class Work(TorchDispatchMode):
    """The multiplications in this rank's matmuls, and the entries of the largest tensor that it makes."""

    products = largest = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(kind not in (torch.Tensor, nn.Parameter) for kind in types):
            return NotImplemented
        if op.namespace == "shardmesh" and "matmul" in op.__name__:
            with self:
                return run_own_kernel(op, args, kwargs or {})
        result = op(*args, **(kwargs or {}))
        if made := [x for x in tree_leaves(result) if type(x) is torch.Tensor and not x.is_meta]:
            self.largest = max(self.largest, *(x.untyped_storage().nbytes() // x.itemsize for x in made))
            if op.overloadpacket.__name__ in ("mm", "addmm", "bmm"):
                self.products += args[-2].numel() * args[-1].shape[-1]
        return result
