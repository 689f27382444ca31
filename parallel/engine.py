"""The one place where shardmesh sees each backward pass begin and end, wherever its roots are.

A hook would see only the passes that reach it. So torch's engine object is replaced, on first need, by one of a
subclass; the C++ engine behind it stays the same.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch.autograd import Variable

from shardmesh.dtensor.dynamo import never_compile
from shardmesh.dtensor.torch_private import in_backward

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
Watcher = Callable[[Request], Callable[[Any], None] | None]


class _Engine(_TorchEngine):
    around: Callable[[Request, Run], Any] | None = None
    watchers: tuple[Watcher, ...] = ()
    outside: Callable[[Request], AbstractContextManager[None]] | None = None

    @never_compile
    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        request = Request(*args, **kwargs)
        is_outermost = not (in_backward() or torch.compiler.is_compiling())
        with self.outside(request) if self.outside is not None and is_outermost else nullcontext():
            endings = [watcher(request) for watcher in self.watchers] if is_outermost else []
            result = self._run(request) if self.around is None else self.around(request, self._run)
            for ending in filter(None, endings):
                ending(result)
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


def run_backward_inside(outside: Callable[[Request], AbstractContextManager[None]]) -> None:
    """Enter `outside(request)` around each outermost run of the engine and all that watch it. It is the pipeline's."""
    _engine().outside = outside


@contextmanager
def forgetting_pipelines() -> Iterator[None]:
    """For models that end inside, as an estimate's do. Their pipelines would slow each later backward pass."""
    before = _engine().outside
    try:
        yield
    finally:
        _engine().outside = before


def watch_backward(watcher: Watcher) -> None:
    """Call `watcher(request)` before each outermost run of the engine.

    If it returns a function, that gets the run's result, once the run has ended well and delivered all gradients.
    """
    engine = _engine()
    if watcher not in engine.watchers:
        engine.watchers += (watcher,)


def nodes_behind(roots: Iterable[Any]) -> list[Any]:
    """The nodes of real graphs and of blanks', where a node's `behind` leads from the one kind to the other."""
    nodes = [node for node in dict.fromkeys(roots) if node is not None]
    seen = {None, *nodes}
    for node in nodes:
        for earlier in (*(earlier for earlier, _ in node.next_functions), getattr(node, "behind", None)):
            if earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    return nodes


def inner_gradients(output: Any, grad: torch.Tensor, inputs: Sequence[torch.Tensor], keep_graph: bool) -> Any:
    """`torch.autograd.grad` from a gradient edge, for a graph that lives inside one node. Nothing watches it."""
    request = Request((output,), (grad,), keep_graph, False, tuple(inputs), allow_unreachable=True)
    return _TorchEngine.run_backward(Variable._execution_engine, *request)
