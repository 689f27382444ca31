"""Names the module that a collective in a profiler's trace belongs to. None of this runs outside a profile.

It registers no hooks, which would add to the times being measured and make compiled code compile again. Forward, the
module is found on Python's stack. Backward, it is the one that was noted for the running autograd node.
"""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import fx, nn

from shardmesh.collectives.observe import ProfilerRanges
from shardmesh.dtensor import debug_hooks
from shardmesh.dtensor.dispatch.dispatcher import dispatch
from shardmesh.dtensor.dynamo import never_compile
from shardmesh.dtensor.propagation.schema import leaves
from shardmesh.dtensor.torch_private import in_custom_forward, next_node_number, running_node_number

MOST_NODES = 1 << 16

_names: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
_owners: OrderedDict[int, str] = OrderedDict()  # By the number of an autograd node.


@contextlib.contextmanager
def noting_nodes() -> Iterator[None]:
    """Note the autograd nodes made inside as the running module's, for a layer that communicates only backward."""
    first = next_node_number()
    yield
    _note(range(first, next_node_number()), _running_module())


def _note(nodes: Iterable[int], name: str) -> None:
    _owners.update(dict.fromkeys(nodes, name))
    while len(_owners) > MOST_NODES:
        _owners.popitem(last=False)


def _name(module: nn.Module) -> str:
    """As in `CommDebugMode`: the class of the outermost module, and then the path from it."""
    if module not in _names:
        _names.update({inner: name for name, inner in module.named_modules(prefix=type(module).__name__)})
    return _names[module]


def _running(function: Any, argument: str) -> list[Any]:
    """An argument of each call of `function` on this thread's stack, the outermost first."""
    found = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code is function.__code__:
            found.append(frame.f_locals[argument])
        frame = frame.f_back
    return found[::-1]


@never_compile
def _running_module() -> str:
    # A compiler's graphs are modules too, but not the user's.
    names = [_name(module) for module in _running(nn.Module.__call__, "self") if not isinstance(module, fx.GraphModule)]
    return names[-1] if names else ""


def _has_just_made_a_node() -> bool:
    """Whether an op that autograd records is running, or a custom function, as which a compiled graph counts."""
    if not torch.is_grad_enabled():
        return in_custom_forward()
    return any(isinstance(x, torch.Tensor) and x.requires_grad for x in leaves(_running(dispatch, "args")[:1]))


@never_compile
def _module_of_collective() -> str:
    if debug_hooks.acting_for.module is not None:
        return _name(debug_hooks.acting_for.module)
    if name := _running_module():
        if _has_just_made_a_node():
            _note([next_node_number() - 1], name)
        return name
    node = running_node_number()
    return "" if node is None else _owners.get(node, "")


ProfilerRanges.module = _module_of_collective
