"""Collectives in the profiler, and the command that merges the ranks' traces."""

import gzip
import json

import pytest
import torch
from torch.profiler import ExecutionTraceObserver, profile

from shardmesh.collectives import functional as fn
from shardmesh.launch.cli import main
from tests.harness import on_ranks, seeded


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "traced"])
@on_ranks(2)
def test_a_merged_trace_names_each_ranks_collectives(group, tmp_path, backend, compiled):
    def step(x):
        return fn.all_gather(x, group).sum()

    step = torch.compile(step, backend="aot_eager", fullgraph=True) if compiled else step
    x = seeded(3, 2).requires_grad_()
    step(x).backward()
    execution = tmp_path / f"execution{group.rank}.json"
    with profile(execution_trace_observer=ExecutionTraceObserver().register_callback(str(execution))) as profiler:
        step(x).backward()
        x.grad.cpu()
    (tmp_path / "traces").mkdir(exist_ok=True)
    profiler.export_chrome_trace(str(tmp_path / "traces" / f"{9 - group.rank}.json{'.gz' * group.rank}"))
    group.barrier()

    wanted = [f"shardmesh::{kind} group=[0,1] bytes=48" for kind in ("all_gather", "reduce_scatter")]
    assert all(name in execution.read_text() for name in wanted)
    output = tmp_path / f"merged{group.rank}.json.gz"
    assert main(["merge-traces", str(tmp_path / "traces"), "-o", str(output)]) == 0
    events = json.loads(gzip.decompress(output.read_bytes()))["traceEvents"]
    names = {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"}
    for rank in range(2):
        own = [event for event in events if names[event["pid"]].startswith(f"rank {rank}: ")]
        ranges = [event["name"] for event in own if event.get("cat") == "user_annotation"]
        assert sorted(name for name in ranges if "group=" in name) == wanted
        assert backend != "nccl" or any(event.get("cat") == "kernel" and "nccl" in event["name"] for event in own)


def test_clocks_are_aligned_and_ids_kept_apart(tmp_path):
    for rank in range(2):
        events = [{"ph": phase, "name": "flow", "pid": 0, "id": 7, "ts": 5} for phase in "sf"]
        trace = {"traceEvents": events, "baseTimeNanoseconds": 10**18 + 2000 * rank, "distributedInfo": {"rank": rank}}
        (tmp_path / f"{rank}.json").write_text(json.dumps(trace))
    main(["merge-traces", str(tmp_path), "-o", str(tmp_path / "out")])
    flows = [event for event in json.loads((tmp_path / "out").read_text())["traceEvents"] if event["name"] == "flow"]
    assert [event["ts"] for event in flows] == [5, 5, 7, 7]
    for key in ("id", "pid"):
        assert flows[0][key] == flows[1][key] != flows[2][key] == flows[3][key]


@pytest.mark.parametrize(
    ("content", "output", "message"),
    [(b'{"traceEvents": [', "out", "not whole JSON"), (b"[1]", "out", "not a trace"), (b"{}", "in.json", "exists")],
)
def test_a_bad_file_is_named_and_nothing_is_overwritten(tmp_path, capsys, content, output, message):
    (tmp_path / "in.json").write_bytes(content)
    with pytest.raises(SystemExit, match="1"):
        main(["merge-traces", str(tmp_path), "-o", str(tmp_path / output)])
    assert f"in.json {'is ' * (message != 'exists')}{message}" in capsys.readouterr().err
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [content]
