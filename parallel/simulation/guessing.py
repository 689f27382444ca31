"""A faked device for a model that must run whatever it reads: where a value is needed, it makes one up."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from shardmesh.dtensor.nested import found
from shardmesh.dtensor.torch_private import untraced
from shardmesh.parallel.simulation.fake import FakeDevice
from shardmesh.parallel.simulation.timeline import MemoryTimeline

_MOST_BYTES = 1 << 28
_CHOOSING = frozenset({"topk", "argmax", "argmin", "argsort", "sort", "multinomial"})


class GuessingDevice(FakeDevice):
    """A router's scores are random, so that its experts get about as many tokens each as they will in training."""

    def __init__(self, timeline: MemoryTimeline) -> None:
        super().__init__(timeline)
        self._made = weakref.WeakValueDictionary[int, Tensor]()

    def made(self) -> tuple[Tensor, ...]:
        """The results of ops that are still alive."""
        return tuple(self._made.values())

    def _lacks_values(self, what: object, tensors: list[Tensor]) -> None:
        for x in (x for x in tensors if not self.block_of(x).has_values):
            if x.untyped_storage().nbytes() > _MOST_BYTES:
                super()._lacks_values(what, [x])
            with untraced():
                whole = torch.empty(0, dtype=x.dtype, device="cpu").set_(x.untyped_storage())
                whole.uniform_() if x.is_floating_point() else whole.fill_(x.dtype == torch.bool)
            self.block_of(x).has_values = True

    def _run(self, op: Any, schema: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        chooses = schema.name in _CHOOSING and all(x.untyped_storage().nbytes() <= _MOST_BYTES for x in tensors)
        if chooses:
            self._lacks_values(op, tensors)
        result = super()._run(op, schema, args, kwargs, tensors)
        self._made.update({id(x): x for x in found(result)})
        return result

    def _is_worth_computing(self, new: Any) -> bool:
        return super()._is_worth_computing([spec for spec in new if not spec.dtype.is_floating_point] or new)
