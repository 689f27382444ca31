"""Notices a forward that writes to a gathered parameter through `.data`, which autograd does not count as a write.

The tensor that `.data` gives has a count of its own, so the property is wrapped to keep that tensor for a look.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any

from torch import Tensor

from shardmesh.dtensor.dynamo import never_compile
from shardmesh.dtensor.torch_private import version_of

# By the id of a gathered parameter.
_aliases: dict[int, list[Tensor]] = {}


def watch(parameter: Tensor, owner: object) -> list[Tensor]:
    """A list that gets each tensor that the parameter's `.data` gives, while `owner` lives and holds the parameter."""
    _wrap_property(type(parameter))
    weakref.finalize(owner, _aliases.pop, id(parameter), None)
    return _aliases.setdefault(id(parameter), [])


@functools.cache
def _wrap_property(kind: Any) -> None:
    inner = kind.data

    @never_compile
    def get(tensor: Tensor) -> Tensor:
        alias = inner.__get__(tensor)
        if id(tensor) in _aliases:
            _aliases[id(tensor)].append(alias)
        return alias

    kind.data = property(get, inner.__set__, doc=inner.__doc__)


def were_written(aliases: list[Tensor]) -> bool:
    """Whether any of what `watch` gave was written to. It is emptied."""
    found = any(map(version_of, aliases))
    aliases.clear()
    return found
