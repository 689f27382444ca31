"""Keeps the results of a block's costliest ops, so that its recomputation skips them.

Torch's own selective checkpointing refuses code that changes a kept result in place, and does not move the generators
past a skipped op. Here a result is copied when it is kept and when it is used, which also holds under the compiler,
whose code reuses its buffers.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from shardmesh.collectives.ops import start_collective, wait_collective
from shardmesh.dtensor.nested import found, mapped
from shardmesh.dtensor.torch_private import DispatchMode, is_fake, untraced
from shardmesh.parallel.rows.generators import generators_of

_MATMULS = frozenset({"mm", "addmm", "_grouped_mm", "_scaled_mm"})


def _kind(op: Any) -> str | None:
    if op is wait_collective:
        return "collective"
    name = getattr(op, "overloadpacket", op).__name__
    if name in _MATMULS:
        return "matmul"
    return "attention" if "attention" in name and "backward" not in name and "math" not in name else None


class _Counting(DispatchMode):
    def __init__(self, kept: dict[tuple[str, int], Any]) -> None:
        super().__init__()
        self.kept, self.seen = kept, Counter[str]()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __enter__(self) -> Any:
        self.seen.clear()
        return super().__enter__()

    def key(self, op: Any, args: Any) -> tuple[str, int] | None:
        if (kind := _kind(op)) is None or any(map(is_fake, found(args))):
            return None
        self.seen[kind] += 1
        return kind, self.seen[kind]


class _Keeping(_Counting):
    def __init__(self, kept: dict[tuple[str, int], Any], matmuls: int) -> None:
        super().__init__(kept)
        self.matmuls = matmuls

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, key = op(*args, **(kwargs or {})), self.key(op, args)
        if key is not None and (key[0] != "matmul" or key[1] <= self.matmuls):
            generators = generators_of(found(result)[0].device) if key[0] == "attention" else []
            with untraced():
                self.kept[key] = mapped(torch.clone, result), [(each, each.get_state()) for each in generators]
        return result


class _Reusing(_Counting):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is start_collective and ("collective", self.seen["collective"] + 1) in self.kept:
            return args[0].new_empty(1)
        if (key := self.key(op, args)) not in self.kept:
            return op(*args, **kwargs)
        result, states = self.kept[key]
        with untraced():
            for generator, state in states:
                generator.set_state(state)
        return kwargs["out"].copy_(result) if isinstance(kwargs.get("out"), Tensor) else mapped(torch.clone, result)


def selective_contexts(matmuls: int) -> tuple[DispatchMode, DispatchMode]:
    """For one call's forward and recomputation. They keep attention, collectives and the first `matmuls` matmuls."""
    kept: dict[tuple[str, int], Any] = {}
    return _Keeping(kept, matmuls), _Reusing(kept)
