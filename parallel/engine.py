"""The one place where shardmesh sees each backward pass begin and end, wherever its roots are.

A hook would see only the passes that reach it. So torch's engine object is replaced, on first need, by one of a
subclass; the C++ engine behind it stays the same.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.autograd import Variable

from shardmesh.dtensor.torch_private import in_backward, never_compile

_TorchEngine: Any = type(Variable._execution_engine)


class Request(NamedTuple):
    """The arguments of one run of the engine, under torch's names."""

    tensors: tuple[Any, ...]
    grad_tensors: tuple[Any, ...]
    keep_graph: bool
    create_graph: bool
    inputs: tuple[Any, ...] = ()
    allow_unreachable: bool = False
    accumulate_grad: bool = False  # True for `backward`, False for `torch.autograd.grad`.


Run = Callable[[Request], Any]


class _Engine(_TorchEngine):
    around: Callable[[Request, Run], Any] | None = None
    listeners: tuple[Callable[[], None], ...] = ()

    @never_compile
    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        request = Request(*args, **kwargs)
        result = self._run(request) if self.around is None else self.around(request, self._run)
        if request.accumulate_grad and not (in_backward() or torch.compiler.is_compiling()):
            for listener in self.listeners:
                listener()
        return result

    def _run(self, request: Request) -> Any:
        return super().run_backward(*request)


def _engine() -> _Engine:
    if not isinstance(Variable._execution_engine, _Engine):
        Variable._execution_engine = _Engine()
    return Variable._execution_engine  # type: ignore[return-value]


def run_backward_through(around: Callable[[Request, Run], Any]) -> None:
    """Have `around(request, run)` make each run of the engine, nested ones too. It is FSDP's."""
    _engine().around = around


def call_after_backward(listener: Callable[[], None]) -> None:
    """Call `listener` after each outermost `backward()` that ended well, when all gradients have been delivered."""
    engine = _engine()
    if listener not in engine.listeners:
        engine.listeners += (listener,)
