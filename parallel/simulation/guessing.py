"""A faked device for a model that must run whatever it reads: where a value is needed, it makes one up."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from shardmesh.dtensor.nested import found
from shardmesh.dtensor.torch_private import untraced
from shardmesh.parallel.simulation.fake import FakeDevice
from shardmesh.parallel.simulation.timeline import Block, MemoryTimeline

_MOST_BYTES = 1 << 28
_CHOOSING = frozenset({"topk", "argmax", "argmin", "argsort", "sort", "multinomial"})


class GuessingDevice(FakeDevice):
    """A router's scores are random, so that its experts get about as many tokens each as they will in training."""

    def __init__(self, timeline: MemoryTimeline) -> None:
        super().__init__(timeline)
        self.of_weights: set[Block] = set()  # Its user enters the weights' own.
        self._blocks: dict[int, Block] = {}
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

    def leaked(self) -> list[Tensor]:
        """Those still alive that lack values which they would have had, since they do not come from a weight."""
        blocks = {x: self._blocks.get(id(x)) for x in self.made()}
        return [x for x, block in blocks.items() if block and not block.has_values and block not in self.of_weights]

    def _run(self, op: Any, schema: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        if schema.name in _CHOOSING and all(x.untyped_storage().nbytes() <= _MOST_BYTES for x in tensors):
            self._lacks_values(op, tensors)
        result = super()._run(op, schema, args, kwargs, tensors)
        reads = not (schema.name.endswith("_like") or schema.name.startswith("new_"))
        is_of_weights = reads and any(self.block_of(x) in self.of_weights for x in tensors)
        for x in found(result):
            self._made[id(x)], self._blocks[id(x)] = x, (block := self.block_of(x))
            if is_of_weights:
                self.of_weights.add(block)
            elif "empty" in schema.name and self.timeline.phase == "forward" and x.nbytes <= _MOST_BYTES:
                block.has_values = True  # It may be filled piece by piece.
        return result

    def _is_worth_computing(self, new: Any) -> bool:
        """The model may keep a table in a cache, and use it in training."""
        return all(spec.nbytes <= _MOST_BYTES for spec in new)
