"""The tree of what ran: global ops, the redistributions that they needed, and the local ops below both."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from shardmesh.collectives import observe
from shardmesh.dtensor import debug_hooks
from shardmesh.dtensor.dynamo import never_compile
from shardmesh.dtensor.layout import Layout
from shardmesh.dtensor.tensor import DTensor
from shardmesh.dtensor.torch_private import DispatchMode, Op, around_inductor_graphs, is_fake, with_lazy_signs

# These are True by default in PyTorch, so asking for them asks for nothing more.
_ON_IN_PYTORCH = ("record_output", "record_profiler_context", "record_localtensor")


def _shown(value: Any) -> str:
    if isinstance(value, DTensor):
        return repr(value._layout)
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    return f"[{', '.join(map(_shown, value))}]" if isinstance(value, list | tuple) else repr(value)


class _Tree(debug_hooks.Tracer):
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.depth = 0

    def add(self, line: str) -> None:
        self.lines.append("  " * self.depth + line)

    @contextlib.contextmanager
    def branch(self, line: str) -> Iterator[None]:
        self.add(line)
        self.depth += 1
        try:
            yield
        finally:
            self.depth -= 1

    def op(self, op: Op, values: Sequence[Any]) -> contextlib.AbstractContextManager[None]:
        return self.branch(f"{op}({', '.join(map(_shown, values))})")

    def redistribution(self, source: Layout, target: Layout) -> contextlib.AbstractContextManager[None]:
        return self.branch(f"redistribute {source} -> {''.join(map(str, target.placements))}")

    def collective(self, record: Any) -> None:
        self.add(f"{record.kind} of {record.nbytes:,} bytes over ranks {list(record.group.ranks)}")

    def compiled(self, source: str) -> contextlib.AbstractContextManager[None]:
        kernels = dict.fromkeys(re.findall(r"^(\w+) = async_compile\.", source, re.MULTILINE))
        return self.branch(f"compiled graph, with the fused kernels [{', '.join(kernels)}]")


class DebugMode(DispatchMode):
    """Records what runs inside `with DebugMode() as trace:`. `print(trace.debug_string())` shows it as a tree.

    `torch.compile` still compiles under it. A compiled graph shows its fused kernels, and below them the ops and
    collectives that it called.

    Example:
        >>> a = ones(4, 6, device_mesh=mesh, placements=[Shard(0)])
        >>> b = ones(6, 2, device_mesh=mesh)
        >>> with DebugMode() as trace:
        ...     a @ b
        >>> print(trace.debug_string())  # The op on DTensors, and under it what this rank ran.
        aten.mm.default(float32[4, 6]|S(0), float32[6, 2]|R)
          aten.mm.default(float32[2, 6], float32[6, 2])
    """

    supports_higher_order_operators = True

    def __init__(self, **options: Any) -> None:
        super().__init__()
        given = [name for name, value in options.items() if bool(value) != (name == "record_realtensor")]
        if given := [name for name in given if name not in _ON_IN_PYTORCH]:
            raise TypeError(f"DebugMode does not support {', '.join(given)}; CommDebugMode shows modules and lines")
        self._tree, self._exits = _Tree(), contextlib.ExitStack()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __enter__(self) -> DebugMode:
        tree = self._tree = _Tree()
        for context in (debug_hooks.traced(tree), observe(tree.collective), around_inductor_graphs(tree.compiled)):
            self._exits.enter_context(context)
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._exits.close()

    @never_compile
    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # Its own dispatch goes on with this mode active, and reports to the tree.
        values = [*args, *(kwargs or {}).values()]
        if not any(isinstance(value, Tensor) and is_fake(value) for value in values):
            self._tree.add(f"{op}({', '.join(map(_shown, values))})")
        return with_lazy_signs(op, *args, **(kwargs or {}))

    def debug_string(self, show_stack_trace: bool | None = None) -> str:
        """The tree, with a line for each op, redistribution and collective. `show_stack_trace=True` raises."""
        if show_stack_trace:
            raise TypeError("DebugMode does not support show_stack_trace; CommDebugMode shows modules and lines")
        return "\n".join(self._tree.lines)

    def __str__(self) -> str:
        return self.debug_string()
