"""What `torch.profiler` and `CommDebugMode` say of a model under tensor parallelism and FSDP."""

import json
import re
from collections import Counter

import pytest
import torch
from torch import nn
from torch.profiler import ExecutionTraceObserver, profile
from torch.utils.checkpoint import checkpoint

from shardmesh.dtensor import Shard, distribute_tensor
from shardmesh.dtensor.debug import CommDebugMode, profiling
from shardmesh.parallel import ColwiseParallel, RowwiseParallel, fully_shard, parallelize_module
from tests.harness import on_mesh, on_ranks, seeded

RANGE = re.compile(r"shardmesh::(\w+) group=(\S+) bytes=(\d+)(?: module=(\S+))?")
FORMS = pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])


class Block(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def blocks():
    """Two blocks between layers that belong to the root."""
    inner = (Block(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)) for _ in range(2))
    return nn.Sequential(nn.Linear(4, 4), *inner, nn.Linear(4, 2))


def parallel_step(tp=None, dp=None, compiled=False):
    """A training step that has run once, so that it is compiled and FSDP prefetches."""
    torch.compiler.reset()
    model, x = blocks(), seeded(3, 4)
    for block in list(model)[1:3]:
        if tp is not None:
            parallelize_module(block, tp, {"0": ColwiseParallel(), "2": RowwiseParallel()})
        if compiled:
            block.compile(backend="aot_eager", fullgraph=True)
        if dp is not None:
            fully_shard(block, mesh=dp)
    if dp is not None:
        fully_shard(model, mesh=dp)

    def step():
        loss = model(x).sum()
        loss.backward()
        loss.item()

    step()
    return step


def trace_of(step, folder, rank, **options):
    """The events of the exported trace, in order of time."""
    with profile(**options) as profiler:
        step()
    profiler.export_chrome_trace(str(file := folder / f"kineto{rank}.json"))
    events = json.loads(file.read_text())["traceEvents"]
    return sorted(events, key=lambda event: event.get("ts", 0))


def ranges(events, prefix="shardmesh::"):
    return [event for event in events if event.get("cat") == "user_annotation" and event["name"].startswith(prefix)]


def collectives_in(events):
    return [RANGE.fullmatch(event["name"]).groups() for event in ranges(events)]


def covers(outer, inner):
    return outer["tid"] == inner["tid"] and outer["ts"] <= inner["ts"] <= outer["ts"] + outer["dur"]


@FORMS
@on_mesh(tp=2)
def test_a_collective_has_its_module_group_and_bytes(mesh, tmp_path, compiled):
    events = trace_of(parallel_step(tp=mesh, compiled=compiled), tmp_path, mesh.get_rank())
    layers = ["1", "2", "2", "1"] if compiled else ["1.2", "2.2", "2.0", "1.0"]
    assert collectives_in(events) == [("all_reduce", "[0,1]", "48", f"Sequential.{layer}") for layer in layers]


@FORMS
@on_mesh(dp=2, tp=2)
def test_fsdp_phases_hold_their_collectives_and_backward_is_tied_to_forward(mesh, tmp_path, compiled):
    step = parallel_step(mesh["tp"], mesh["dp"], compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        events = trace_of(step, tmp_path, mesh.get_rank())

    phases = ranges(events, "FSDP::")
    assert Counter(phase["name"] for phase in phases) == {
        **{f"FSDP::all_gather ({unit})": count for unit, count in (("Sequential", 1), (1, 2), (2, 2))},
        **{f"FSDP::reduce_scatter ({unit})": 1 for unit in ("Sequential", 1, 2)},
    }
    for phase in phases:
        ((kind, group, nbytes, module),) = collectives_in([event for event in events if covers(phase, event)])
        assert phase["name"] == f"FSDP::{kind} ({module.removeprefix('FSDP').removeprefix('Sequential.')})"
        assert group == mesh["dp"].group().name
        assert kind != "all_gather" or int(nbytes) == 4 * (30 if module == "FSDPSequential" else 40)

    # An arrow leads from each op of the forward pass to its node in the backward pass.
    arrows = {(event["ph"], event["id"]): event for event in events if event.get("cat") == "fwdbwd"}
    nodes = [event for event in events if event["name"].startswith("autograd::engine::evaluate_function")]
    reductions = [event for event in ranges(events) if f"group={mesh['tp'].group().name}" in event["name"]]
    forward, backward = reductions[:2], reductions[2:]
    assert all(re.search(r"module=FSDPSequential\.[12]", event["name"]) for event in reductions)
    starts = []
    for reduction in backward:
        (node,) = [node for node in nodes if covers(node, reduction)]
        (link,) = [link for (end, link), arrow in arrows.items() if end == "f" and covers(node, arrow)]
        starts.append(arrows["s", link]["ts"])
    assert starts[1] < forward[0]["ts"] < starts[0] < forward[1]["ts"]


@FORMS
@on_mesh(dp=2, tp=2)
def test_an_execution_trace_is_taken_with_a_kineto_trace(mesh, tmp_path, compiled):
    step, file = parallel_step(mesh["tp"], mesh["dp"], compiled), tmp_path / f"execution{mesh.get_rank()}.json"
    observer = ExecutionTraceObserver().register_callback(str(file))
    events = trace_of(step, tmp_path, mesh.get_rank(), execution_trace_observer=observer)
    names = {
        attribute["value"]: node["name"]
        for node in json.loads(file.read_text())["nodes"]
        for attribute in node["attrs"]
        if attribute["name"] == "rf_id"
    }
    ours = ranges(events) + ranges(events, "FSDP::")
    assert len(ours) == 4 + 8 + 8
    assert [names[event["args"]["Record function id"]] for event in ours] == [event["name"] for event in ours]


@on_ranks(2)
def test_every_kind_of_call_is_named(group, tmp_path, backend):
    part, whole = seeded(3), seeded(6)

    def step():
        group.all_reduce(part)
        group.all_gather(whole, part)
        group.reduce_scatter(part, whole)
        group.all_to_all(torch.empty_like(whole), whole)
        group.broadcast(part)
        (group.recv if group.rank else group.send)(part, 1 - group.rank)
        part.cpu()

    step()
    events = trace_of(step, tmp_path, group.rank)
    sizes = {"all_reduce": 12, "all_gather": 24, "reduce_scatter": 24, "all_to_all": 24, "broadcast": 12}
    sizes["recv" if group.rank else "send"] = 12
    assert collectives_in(events) == [(kind, "[0,1]", str(size), None) for kind, size in sizes.items()]
    assert backend != "nccl" or any(event.get("cat") == "kernel" and "nccl" in event["name"] for event in events)


@on_mesh(tp=2)
def test_a_recomputed_layer_keeps_its_name(mesh, tmp_path):
    model = parallelize_module(blocks(), mesh, {"1.0": ColwiseParallel(), "1.2": RowwiseParallel()})
    x = seeded(3, 4).requires_grad_()
    events = trace_of(lambda: checkpoint(model, x, use_reentrant=False).sum().backward(), tmp_path, mesh.get_rank())
    assert [module for *_, module in collectives_in(events)] == [f"Sequential.1.{i}" for i in (2, 2, 0)]


@on_mesh(tp=2)
def test_an_op_that_communicates_gives_its_module_to_its_backward(mesh, tmp_path):
    model, x = nn.Sequential(nn.Tanh(), nn.Softmax(0)), distribute_tensor(seeded(4).requires_grad_(), mesh, [Shard(0)])
    events = trace_of(lambda: model(x).backward(x.detach()), tmp_path, mesh.get_rank())
    assert [module for *_, module in collectives_in(events)] == ["Sequential.1"] * 3


@on_mesh(dp=2, tp=2)
def test_no_module_is_looked_for_outside_a_profile(mesh, monkeypatch):
    looked = []
    monkeypatch.setattr(profiling, "_name", looked.append)
    parallel_step(mesh["tp"], mesh["dp"])
    assert looked == []


@FORMS
@on_mesh(dp=2)
def test_comm_debug_mode_gives_a_prefetch_to_the_unit_that_it_is_for(mesh, compiled):
    step = parallel_step(dp=mesh, compiled=compiled)
    with CommDebugMode() as sent:
        step()
    assert [(record.module.removeprefix("FSDPSequential"), record.phase, record.kind) for record in sent.records] == [
        ("", "forward", "all_gather"),
        (".1", "forward", "all_gather"),
        (".2", "forward", "all_gather"),
        (".2", "backward", "all_gather"),
        (".1", "backward", "all_gather"),
        (".2", "backward", "reduce_scatter"),
        (".1", "backward", "reduce_scatter"),
        ("", "backward", "reduce_scatter"),
    ]
