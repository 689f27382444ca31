"""Tells in a backward pass which part of the forward pass made the node that is running."""

from __future__ import annotations

import bisect
from typing import Generic, TypeVar

from shardmesh.dtensor.torch_private import next_node_number, running_node_number

T = TypeVar("T")


class Origins(Generic[T]):
    """Autograd numbers its nodes as it makes them, so each part has a run of numbers."""

    def __init__(self, first: T) -> None:
        self._starts, self._parts = [-1], [first]

    def begin(self, part: T, is_in_an_op: bool = False) -> None:
        """Inside an op, its node has been made already."""
        if part != self._parts[-1]:
            self._starts.append(max(next_node_number() - is_in_an_op, self._starts[-1]))
            self._parts.append(part)

    def of_running_node(self) -> T:
        """Where none is running, the part that began last."""
        number = running_node_number() if self._parts[1:] else None
        return self._parts[-1 if number is None or number < 0 else bisect.bisect(self._starts, number) - 1]
