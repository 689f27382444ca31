"""`shardmesh merge-traces`: the ranks' `torch.profiler` traces as one, on one time axis."""

import argparse
import collections
import gzip
import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

Trace = dict[str, Any]

# Kinds of event whose "id" ties them to each other: flows, and async slices.
_LINKED = frozenset("stfbne")


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="shardmesh merge-traces",
        description="Join traces from torch.profiler's export_chrome_trace, one for each rank, for ui.perfetto.dev.",
    )
    parser.add_argument("traces", nargs="+", type=Path, help=".json or .json.gz files, or folders of them")
    parser.add_argument("-o", "--output", type=Path, required=True, help="a new file; compressed if it ends in .gz")
    args = parser.parse_args(argv)
    try:
        if args.output.exists():
            raise ValueError(f"{args.output} exists already; remove it, or choose another name")
        merged = merge(read(args.traces))
        data = json.dumps(merged).encode()
        args.output.write_bytes(gzip.compress(data, 1) if args.output.suffix == ".gz" else data)
    except (OSError, ValueError) as error:
        parser.exit(1, f"shardmesh merge-traces: {error}\n")
    print(f"wrote {len(merged['traceEvents'])} events to {args.output}")
    return 0


def read(paths: Sequence[Path]) -> list[tuple[str, Trace]]:
    """Each trace with the name of its rank, in order of rank; one that does not say goes by its file's name."""
    files = [file for path in paths for file in (sorted(path.glob("*.json*")) if path.is_dir() else [path])]
    found = []
    for file in files:
        data = file.read_bytes()
        try:
            trace = json.loads(gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data, strict=False)
        except (ValueError, EOFError, gzip.BadGzipFile) as error:
            raise ValueError(f"{file} is not whole JSON: {error}") from None
        events = trace.get("traceEvents") if isinstance(trace, dict) else None
        if not isinstance(events, list) or not all(isinstance(event, dict) for event in events):
            raise ValueError(f"{file} is not a trace from export_chrome_trace: it has no list of traceEvents")
        rank = trace.get("distributedInfo", {}).get("rank")
        found.append((rank is None, rank or 0, file.name if rank is None else f"rank {rank}", trace))
    if not found:
        raise ValueError(f"there is no .json or .json.gz file in {', '.join(map(str, paths))}")
    return [(name, trace) for _, _, name, trace in sorted(found, key=lambda item: item[:2])]


def merge(traces: Sequence[tuple[str, Trace]]) -> Trace:
    """Process and flow ids repeat from rank to rank (each has a GPU 0), so all are numbered afresh."""
    origin = min(trace.get("baseTimeNanoseconds", 0) for _, trace in traces)
    numbers, events = itertools.count(1), []
    for name, trace in traces:
        shift = (trace.get("baseTimeNanoseconds", 0) - origin) / 1000
        pids: dict[Any, int] = collections.defaultdict(numbers.__next__)
        links: dict[Any, int] = collections.defaultdict(numbers.__next__)
        labels: dict[Any, str | None] = {}
        for event in trace["traceEvents"]:
            pid = event.get("pid")
            if event.get("ph") == "M" and str(event.get("name")).startswith("process_"):
                labels[pid] = event.get("args", {}).get("labels") or labels.get(pid)
                continue
            event = {**event, "pid": pids[pid]}
            if "ts" in event:
                event["ts"] = float(event["ts"]) + shift
            if event.get("ph") in _LINKED and "id" in event:
                event["id"] = links[event["id"]]
            events.append(event)
        for old, pid in pids.items():
            events.append(
                {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": f"{name}: {labels.get(old) or old}"}}
            )
            events.append({"ph": "M", "name": "process_sort_index", "pid": pid, "args": {"sort_index": pid}})
    return {"traceEvents": events, "displayTimeUnit": "ms", "baseTimeNanoseconds": origin}
