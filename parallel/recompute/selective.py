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

from shardmesh.dtensor.nested import found, mapped
from shardmesh.dtensor.torch_private import DispatchMode, is_fake, untraced
from shardmesh.parallel.matmul.overlap import multiply_arrivals
from shardmesh.parallel.recompute.once import current
from shardmesh.parallel.rows.generators import generators_of

_MATMULS = frozenset({"mm", "addmm", "_grouped_mm", "_scaled_mm", "scaled_matmul"})
_COLLECTIVES = frozenset({"wait_collective", "wait_transfer", "gather_matmul", "matmul_scatter"})
_STARTS = frozenset({"start_collective", "start_transfer"})


def _name(op: Any) -> str:
    return getattr(op, "overloadpacket", op).__name__


def _kind(op: Any) -> str | None:
    if (name := _name(op)) in _COLLECTIVES:
        return "collective"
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
        if current.is_inside or (kind := _kind(op)) is None or any(map(is_fake, found(args))):
            return None
        self.seen[kind] += 1
        self.seen["matmul"] += _name(op) == "gather_matmul"
        return kind, self.seen[kind]


class _Keeping(_Counting):
    def __init__(self, kept: dict[tuple[str, int], Any], matmuls: int) -> None:
        super().__init__(kept)
        self.matmuls = matmuls

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, key = op(*args, **(kwargs or {})), self.key(op, args)
        if key is not None and (key[0] != "matmul" or key[1] <= self.matmuls):
            generators = generators_of(found(result)[0].device) if key[0] == "attention" else []
            kept = result[-1] if _name(op) == "gather_matmul" and self.seen["matmul"] > self.matmuls else result
            with untraced():
                states = [(each, each.get_state()) for each in generators]
            self.kept[key] = mapped(torch.clone, kept), states
        return result


class _Reusing(_Counting):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _name(op) in _STARTS and ("collective", self.seen["collective"] + 1) in self.kept:
            return args[0].new_empty(1)
        if (key := self.key(op, args)) not in self.kept:
            return op(*args, **kwargs)
        result, states = self.kept[key]
        if _name(op) == "gather_matmul" and isinstance(result, Tensor):  # Only the gathered input was kept.
            return multiply_arrivals(result, *args[1:4])
        with untraced():
            for generator, state in states:
                generator.set_state(state)
        return kwargs["out"].copy_(result) if isinstance(kwargs.get("out"), Tensor) else mapped(torch.clone, result)


def selective_contexts(matmuls: int) -> tuple[DispatchMode, DispatchMode]:
    """For one call's forward and recomputation. They keep attention, collectives and the first `matmuls` matmuls."""
    kept: dict[tuple[str, int], Any] = {}
    return _Keeping(kept, matmuls), _Reusing(kept)
