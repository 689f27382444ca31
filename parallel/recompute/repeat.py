"""One call of a block that can be made again, although the first may have changed its arguments and buffers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardmesh.parallel.analysis.contents import Contents, replaced
from shardmesh.parallel.fsdp.communication.streams import is_capturing
from shardmesh.parallel.recompute.once import Tape
from shardmesh.parallel.rows.proofs import Arguments
from shardmesh.parallel.rows.scope import running, scope

# The copy of a larger buffer is kept only if the call changed it. Finding that out makes the host wait for the device.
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
        self._function, self._scope = function, (scope.program, scope.level)
        self.tape = Tape()
        self._first: Arguments | None = arguments
        tables = [inner._buffers for inner in module.modules()]
        self._buffers = [(table, name, x.clone()) for table in tables for name, x in table.items() if x is not None]

    def __call__(self, *inputs: Tensor) -> Any:
        if self._first is None:
            return self.again(*inputs)
        (args, kwargs), self._first, self.inputs = self._first, None, []
        with running(*self._scope), self.tape.running(is_repeat=False):
            return self._function(*args, **kwargs)

    def drop_unchanged_copies(self) -> None:
        """After the first call."""

        def is_needed(now: Tensor | None, before: Tensor) -> bool:
            is_large = before.numel() > _MOST_ENTRIES and before.layout == torch.strided
            is_large &= not is_capturing(before.device)
            return not (is_large and now is not None and now.equal(before))

        self._buffers = [(table, name, x) for table, name, x in self._buffers if is_needed(table[name], x)]

    def again(self, *inputs: Tensor) -> Any:
        args, kwargs = replaced(lambda place: inputs[place.at], self._template, in_place=False, kind=_Input)
        with running(*self._scope), self._buffers_as_before(), self.tape.running(is_repeat=True):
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
