"""Counts collectives and their bytes, by module, and says which of them nobody asked for."""

from __future__ import annotations

import contextlib
import json
import threading
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from shardmesh.collectives import observe
from shardmesh.dtensor import debug_hooks
from shardmesh.dtensor.call_site import call_site
from shardmesh.dtensor.debug.modules import ModuleWatch
from shardmesh.dtensor.dynamo import never_compile
from shardmesh.dtensor.layout import Layout
from shardmesh.dtensor.tensor import DTensor
from shardmesh.dtensor.torch_private import Op


class Sent(NamedTuple):
    """One collective. `nbytes` is the size of the whole tensor, and `cause` is empty unless an op needed it."""

    kind: str
    nbytes: int
    ranks: tuple[int, ...]
    module: str
    phase: str
    cause: str


class _Counts(Counter[str]):
    """Also answers for PyTorch's keys, such as `torch.ops.c10d_functional.all_reduce`, which would else count 0."""

    def __missing__(self, key: Any) -> int:
        name = "" if isinstance(key, str) else str(key).replace("_", "")
        # The longer names come first, since they hold the shorter.
        kinds = ("all_gather", "reduce_scatter", "all_reduce", "all_to_all", "broadcast", "scatter", "gather")
        return next((self[kind] for kind in kinds if kind.replace("_", "") in name), 0)


class _Causes(debug_hooks.Tracer, threading.local):
    """The outermost op that is running: one inside it is only a step of its rewrite."""

    running: Op | None = None
    change = ""

    @contextlib.contextmanager
    def op(self, op: Op, values: Any) -> Iterator[None]:
        outer, self.running = self.running, self.running or op
        try:
            yield
        finally:
            self.running = outer

    @contextlib.contextmanager
    def redistribution(self, source: Layout, target: Layout) -> Iterator[None]:
        self.change = f" ({source} -> {''.join(map(str, target.placements))})"
        try:
            yield
        finally:
            self.change = ""

    def describe(self) -> str:
        return f"{self.running}{self.change} at {call_site()}" if self.running else ""


class CommDebugMode:
    """Records the collectives that run inside `with CommDebugMode() as sent:`, compiled ones too. Print it to see them.

    Attributes:
        records: Each collective, in order, with its `kind`, `nbytes`, `ranks`, `module`, `phase` and `cause`.

    Example:
        >>> layer = fully_shard(nn.Linear(4, 4), mesh=mesh)
        >>> with CommDebugMode() as sent:
        ...     layer(torch.ones(2, 4)).sum().backward()
        >>> print(sent.get_total_counts(), sent.records[0].kind)
        2 all_gather
        >>> print(sent)
        module      pass      collective      count            bytes
        FSDPLinear  forward   all_gather          1               80
        FSDPLinear  backward  reduce_scatter      1               96
    """

    def __init__(self) -> None:
        self.records: list[Sent] = []
        self._modules, self._causes, self._exits = ModuleWatch(), _Causes(), contextlib.ExitStack()

    def __enter__(self) -> CommDebugMode:
        self.records, self._modules = [], ModuleWatch()
        for context in (self._modules.watching(), debug_hooks.traced(self._causes), observe(self._record)):
            self._exits.enter_context(context)
        return self

    def __exit__(self, *exception: object) -> None:
        self._exits.close()

    @never_compile
    def _record(self, record: Any) -> None:
        module, phase = self._modules.where()
        self.records.append(
            Sent(record.kind, record.nbytes, record.group.ranks, module, phase, self._causes.describe())
        )

    def get_total_counts(self) -> int:
        """How many collectives there were."""
        return len(self.records)

    def get_comm_counts(self) -> dict[str, int]:
        """How many there were of each kind, such as `{"all_gather": 2}`. PyTorch's ops can be looked up too."""
        return _Counts(record.kind for record in self.records)

    def get_parameter_info(self) -> dict[str, dict[str, Any]]:
        """For each module that ran, its own parameters."""
        found = {name: dict(module.named_parameters(recurse=False)) for module, name in self._modules.names.items()}
        return {name: parameters for name, parameters in found.items() if parameters}

    def get_sharding_info(self) -> dict[str, Any]:
        """The placements of each sharded parameter of the modules that ran."""
        return {
            f"{module}.{name}": parameter.placements
            for module, parameters in self.get_parameter_info().items()
            for name, parameter in parameters.items()
            if isinstance(parameter, DTensor)
        }

    def _rows(self, noise_level: int) -> list[dict[str, Any]]:
        rows: dict[tuple[str, ...], dict[str, Any]] = {}
        for record in self.records:
            module = record.module if noise_level else "(all)"
            key = {
                "module": module,
                "phase": record.phase,
                "kind": record.kind,
                "cause": record.cause * (noise_level > 1),
            }
            row = rows.setdefault(tuple(key.values()), {**key, "count": 0, "bytes": 0})
            row["count"] += 1
            row["bytes"] += record.nbytes
        return list(rows.values())

    def generate_comm_debug_tracing_table(self, noise_level: int = 3) -> str:
        """Level 0 gives totals, 1 splits them by module, and 2 and above mark each implicit redistribution."""
        rows = self._rows(noise_level)
        width = max(len(name) for name in ["module", *(row["module"] for row in rows)])
        lines = [f"{'module':{width}}  {'pass':8}  {'collective':14}  {'count':>5}  {'bytes':>15}"]
        for row in rows:
            line = f"{row['module']:{width}}  {row['phase']:8}  {row['kind']:14}  {row['count']:5}  {row['bytes']:15,}"
            lines.append(f"{line}  implicit: {row['cause']}" if row["cause"] else line)
        return "\n".join(lines)

    def log_comm_debug_tracing_table_to_file(self, file_name: str = "comm_mode_log.txt", noise_level: int = 3) -> None:
        """Write the table as text."""
        Path(file_name).write_text(self.generate_comm_debug_tracing_table(noise_level) + "\n")

    def generate_json_dump(self, file_name: str = "comm_mode_log.json", noise_level: int = 3) -> None:
        """Write the table's rows as JSON."""
        Path(file_name).write_text(json.dumps(self._rows(noise_level), indent=1))

    def __str__(self) -> str:
        return self.generate_comm_debug_tracing_table()
