"""One call of a block that can be made again, although the first may have changed its arguments and buffers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn

from shardmesh.parallel.analysis.contents import Contents, replaced
from shardmesh.parallel.rows.forward import Arguments
from shardmesh.parallel.rows.scope import running, scope

# A larger buffer is a table, not a statistic, and is not copied.
_MOST_ENTRIES = 1 << 18


class _Input(NamedTuple):
    at: int


class RepeatableCall:
    """Call it with `inputs`. The first call is the real one, and later ones leave no mark on a cache or a buffer.

    It does not hold the inputs, so that their memory can be offloaded.
    """

    def __init__(self, module: nn.Module, function: Callable[..., Any], arguments: Arguments) -> None:
        self.inputs = list({id(x): x for x, holder in Contents(arguments).places if holder is None}.values())
        places = {id(x): _Input(at) for at, x in enumerate(self.inputs)}
        self._template = replaced(lambda x: places.get(id(x), x), arguments, in_place=False)
        self._function, self._scope = function, (scope.program, scope.is_local)
        self._first: Arguments | None = arguments
        tables = [inner._buffers for inner in module.modules()]
        small = [(t, name, x) for t in tables for name, x in t.items() if x is not None and x.numel() <= _MOST_ENTRIES]
        self._buffers = [(table, name, x.clone()) for table, name, x in small]

    def __call__(self, *inputs: Tensor) -> Any:
        if self._first is None:
            return self.again(*inputs)
        (args, kwargs), self._first, self.inputs = self._first, None, []
        return self._function(*args, **kwargs)

    def again(self, *inputs: Tensor) -> Any:
        args, kwargs = replaced(lambda place: inputs[place.at], self._template, in_place=False, kind=_Input)
        with running(*self._scope), self._buffers_as_before():
            return self._function(*args, **kwargs)

    @contextmanager
    def _buffers_as_before(self) -> Iterator[None]:
        now = [table[name] for table, name, _ in self._buffers]
        for table, name, before in self._buffers:
            table[name] = before.clone()
        try:
            yield
        finally:
            for (table, name, _), buffer in zip(self._buffers, now, strict=True):
                table[name] = buffer
