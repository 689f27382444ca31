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

from torch import fx, nn

from shardmesh.collectives.observe import Ranges
from shardmesh.dtensor import tracing
from shardmesh.dtensor.torch_private import in_custom_forward, never_compile, next_node_number, running_node_number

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


@never_compile
def _running_module() -> str:
    modules = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code is nn.Module.__call__.__code__:
            modules.append(frame.f_locals["self"])
        frame = frame.f_back
    # A compiler's graphs are modules too, but not the user's.
    names = [_name(module) for module in reversed(modules) if not isinstance(module, fx.GraphModule)]
    return names[-1] if names else ""


@never_compile
def _module_of_collective() -> str:
    if tracing.acting_for.module is not None:
        return _name(tracing.acting_for.module)
    if name := _running_module():
        if in_custom_forward():  # Its node, or the compiled graph's, was made just before.
            _note([next_node_number() - 1], name)
        return name
    node = running_node_number()
    return "" if node is None else _owners.get(node, "")


Ranges.module = _module_of_collective
