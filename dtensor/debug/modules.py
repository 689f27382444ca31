"""Tells which module the running code belongs to, forward and backward, without touching the autograd graph."""

from __future__ import annotations

import bisect
import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from shardmesh.dtensor import debug_hooks
from shardmesh.dtensor.dynamo import never_compile
from shardmesh.dtensor.torch_private import before_every_module, next_node_number, running_node_number

OUTSIDE = "(no module)"


class ModuleWatch:
    """Autograd numbers its nodes as it makes them, so noting the count at each module's edges dates every node."""

    def __init__(self) -> None:
        self.names: dict[nn.Module, str] = {}
        self._stack: list[nn.Module] = []
        self._starts: list[int] = []
        self._owners: list[nn.Module | None] = []
        self._exits: dict[nn.Module, RemovableHandle] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        _watches.append(self)
        try:
            with before_every_module(_enter_module), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global hooks")
                yield
        finally:
            _watches.remove(self)
            for handle in self._exits.values():
                handle.remove()

    def where(self) -> tuple[str, str]:
        """The innermost module's name, and "forward" or "backward". Compiled code counts as its outermost module."""
        node, module = running_node_number(), debug_hooks.acting_for.module
        if module is None and self._stack:
            module = self._stack[-1]
        elif module is None and node is not None and (at := bisect.bisect_right(self._starts, node)):
            module = self._owners[at - 1]
        return OUTSIDE if module is None else self._name(module), "forward" if node is None else "backward"

    def _name(self, module: nn.Module) -> str:
        if module not in self.names:
            inside = {inner: name for name, inner in module.named_modules(prefix=type(module).__name__)}
            self.names = inside | self.names
        return self.names[module]

    def enter(self, module: nn.Module) -> None:
        if module not in self._exits:
            # A global forward hook would run before the module's own, which may still communicate.
            self._exits[module] = module.register_forward_hook(self._leave, always_call=True)
        self._name(module)
        self._stack.append(module)
        self._note()

    @never_compile
    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if not torch.compiler.is_compiling() and self._stack and self._stack[-1] is module:
            self._stack.pop()
            if module not in self._stack:
                self._exits.pop(module).remove()
            self._note()

    def _note(self) -> None:
        if running_node_number() is None:  # Modules that a backward pass runs again make no node that it runs.
            self._starts.append(next_node_number())
            self._owners.append(self._stack[-1] if self._stack else None)


_watches: list[ModuleWatch] = []


@never_compile
def _enter_module(module: nn.Module, args: Any) -> None:
    if not torch.compiler.is_compiling():
        for watch in _watches:
            watch.enter(module)
