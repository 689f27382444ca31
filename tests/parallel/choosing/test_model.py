"""The model that layouts are chosen by, beside `estimate`, which runs the real code."""

import pytest
import torch

from shardmesh.parallel import estimate, forward_backward, parallelize
from shardmesh.parallel.choosing.layout import Layout, Shape
from tests.harness import long
from tests.parallel.choosing.support import BF16, ids, large, search_of


def on(ep=1, **axes):
    return Shape(**dict.fromkeys(Shape._fields, 1) | axes | {"ep": ep})


CASES = [
    ("llama", 32, 4096, False, Layout(on(dp_replicate=2, dp=4, tp=2), "selective", 2)),
    ("llama", 1, 65536, True, Layout(on(cp=16))),
    long("llama", 16, 8192, True, Layout(on(dp=8))),
    long("llama", 32, 4096, False, Layout(on(dp=32), "full")),
    long("llama", 4, 8192, True, Layout(on(tp=8))),
    long("llama", 1, 65536, True, Layout(on(cp=4, tp=2))),
    long("llama", 1, 65536, False, Layout(on(cp=8), "selective")),
    long("llama", 16, 8192, True, Layout(on(pp=2, dp=2), "none", 4, "1f1b", (2, 2))),
    long("llama", 16, 8192, False, Layout(on(pp=2), "none", 8, "zero_bubble", (2, 2))),
    long("llama", 16, 8192, False, Layout(on(pp=2, dp=2), "full", 4, "interleaved", (1, 1, 1, 1))),
    long("mixtral", 16, 8192, True, Layout(on(dp=8, ep=8))),
    long("mixtral", 32, 8192, False, Layout(on(dp=16, ep=8), "full")),
    long("mixtral", 32, 8192, True, Layout(on(dp=4, tp=2, ep=8), "selective")),
    long("mixtral", 32, 8192, False, Layout(on(dp=8), has_experts=True)),
]


@pytest.mark.parametrize(("kind", "rows", "tokens", "compile", "layout"), CASES, ids=str)
def test_it_is_near_the_estimate(kind, rows, tokens, compile, layout):
    def setup(mesh):
        model, batch = large(kind), ids(rows, tokens)
        parallelize(model, mesh, kwargs=ids(2, 16), mp_policy=BF16, compile=compile, **layout.options)
        optimizer = torch.optim.AdamW(model.to_empty(device=mesh.device).parameters(), fused=True)
        return model, lambda: (forward_backward(model, batch), optimizer.step(), optimizer.zero_grad())

    stages = estimate(setup, layout.shape.mesh, ranks=[0, -1] if layout.shape.pp > 1 else [0])
    cost = search_of(kind, rows, tokens, compile=compile).model.cost(layout)
    assert cost.step == pytest.approx(stages[0].step, rel=0.15)
    # Too little would choose a layout that runs out of memory, and too much only a slower one.
    assert 0.95 < cost.peak / max(row.peak for row in stages) < 1.2
