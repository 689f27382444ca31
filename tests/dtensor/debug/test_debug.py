import json
import sys
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

from shardmesh import collectives
from shardmesh.dtensor import Partial, Replicate, Shard, init_device_mesh, ones
from shardmesh.dtensor.debug import CommDebugMode, DebugMode, visualize_sharding
from shardmesh.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from tests.dtensor.oracle import place
from tests.harness import on_mesh, seeded


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))


def summary(sent):
    return [(record.module, record.phase, record.kind, record.nbytes) for record in sent.records]


@on_mesh(tp=2)
def test_collectives_are_counted_by_module_and_pass(mesh, tmp_path):
    plan = {"1.0": ColwiseParallel(), "1.2": RowwiseParallel()}
    model = parallelize_module(nn.Sequential(nn.Linear(4, 4), mlp()), mesh, plan)
    hooks = [dict(module._forward_hooks) for module in model.modules()]
    with CommDebugMode() as sent:
        model(seeded(3, 4)).sum().backward()
    assert summary(sent) == [
        ("Sequential.1.2", "forward", "all_reduce", 48),
        ("Sequential.1.0", "backward", "all_reduce", 48),
    ]
    counts, theirs = sent.get_comm_counts(), torch.ops.c10d
    assert (counts["all_reduce"], counts[theirs.allreduce_], counts[theirs.allgather_]) == (2, 2, 0)
    assert sent.get_sharding_info()["Sequential.1.2.weight"] == (Shard(1),)
    assert str(sent).splitlines()[1].split() == ["Sequential.1.2", "forward", "all_reduce", "1", "48"]
    sent.generate_json_dump(file := tmp_path / f"{mesh.get_rank()}.json", noise_level=0)
    assert [(row["phase"], row["bytes"]) for row in json.loads(file.read_text())] == [("forward", 48), ("backward", 48)]
    assert [dict(module._forward_hooks) for module in model.modules()] == hooks


@on_mesh(tp=2)
def test_an_implicit_redistribution_is_marked_with_its_op_and_line(mesh):
    pending, split = place(seeded(4), mesh, Partial()), place(seeded(4), mesh, Shard(0))
    with CommDebugMode() as sent:
        line = sys._getframe().f_lineno + 1
        pending.relu(), split.var()
        pending.redistribute(mesh, [Replicate()])
    causes = [record.cause for record in sent.records]
    assert causes[0] == f"aten.relu.default (float32[4]|P(sum) -> R) at {__file__}:{line}"
    assert [cause.split(" ")[0] for cause in causes[1:]] == ["aten.var.correction", "aten.var.correction", ""]
    assert f"implicit: {causes[0]}" in str(sent)


@on_mesh(tp=2)
def test_the_tree_shows_global_ops_redistributions_and_local_ops(mesh):
    a, b = place(seeded(4, 6), mesh, Shard(1)), place(seeded(6, 2), mesh, Shard(0))
    with DebugMode() as trace:
        (a @ b).relu()
    lines = trace.debug_string().splitlines()
    assert lines[:4] == [
        "aten.mm.default(float32[4, 6]|S(1), float32[6, 2]|S(0))",
        "  aten.mm.default(float32[4, 3], float32[3, 2])",
        "aten.relu.default(float32[4, 2]|P(sum))",
        "  redistribute float32[4, 2]|P(sum) -> R",
    ]
    assert "    all_reduce of 32 bytes over ranks [0, 1]" in lines
    assert lines[-1] == "  aten.relu.default(float32[4, 2])"
    with pytest.raises(TypeError, match="record_ids"):
        DebugMode(record_ids=True, record_output=True)
    with pytest.raises(TypeError, match="show_stack_trace"):
        DebugMode(record_output=True).debug_string(show_stack_trace=True)


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_code_still_compiles_under_the_modes_and_shows_what_it_ran(compiler):
    collectives.init(backend="dry", rank=0, world_size=2)
    mesh, counter = init_device_mesh("cpu", (2,)), CompileCounterWithBackend(compiler)
    a, b = place(seeded(4, 6), mesh, Shard(1)), place(seeded(6, 2), mesh, Shard(0))
    compiled = torch.compile(lambda a, b: (a @ b).relu().sin(), backend=counter, fullgraph=True)
    with DebugMode() as trace, CommDebugMode() as sent:
        compiled(a, b)
    compiled(a, b)
    text = trace.debug_string()
    assert (counter.frame_count, sent.get_total_counts(), text.count("all_reduce of 32 bytes")) == (1, 1, 1)
    assert "float32[4, 3], float32[3, 2]" in text
    assert ("fused_relu_sin" if compiler == "inductor" else "aten.sin.default(float32[4, 2])") in text


@pytest.fixture
def grid():
    collectives.init(backend="dry", rank=0, world_size=4)
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))


def table(text):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if line.startswith("|")]


def test_a_layout_is_drawn_in_the_terminal(grid, capsys):
    visualize_sharding(ones(5, 8, device_mesh=grid, placements=[Shard(0), Shard(1, groups=2)]), "weight")
    assert table(capsys.readouterr().out) == [
        ["", "0:2", "2:4", "4:6", "6:8"],
        ["0:3", "rank 0", "rank 1", "rank 0", "rank 1"],
        ["3:5", "rank 2", "rank 3", "rank 2", "rank 3"],
    ]
    visualize_sharding(ones(1, 2, 3, device_mesh=grid, placements=[Shard(0), Partial()]))
    assert table(capsys.readouterr().out)[1:] == [
        ["ranks 0, 1", "0:1", "0:2", "0:3"],
        ["ranks 2, 3", "none", "0:2", "0:3"],
    ]


def test_a_layout_is_a_picture_in_a_notebook(grid, monkeypatch):
    shown = []
    display = SimpleNamespace(display=lambda data, raw: shown.append(data["image/svg+xml"]))
    monkeypatch.setitem(
        sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: SimpleNamespace(kernel=1), display=display)
    )
    visualize_sharding(ones(6, device_mesh=grid, placements=[Replicate(), Shard(0)]))
    assert [node.text for node in ElementTree.fromstring(shown[0])][-3:] == ["ranks 0, 2", None, "ranks 1, 3"]
