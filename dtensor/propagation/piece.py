"""What a rule's `local` function is told about its rank's share of the work."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardmesh.dtensor.layout import Layout, held_ranges
from shardmesh.dtensor.propagation.schema import Form
from shardmesh.dtensor.propagation.solver import Solution


class Piece:
    """One rank's part of one call. It cannot communicate."""

    __slots__ = ("_form", "_outputs", "_solution", "_values")

    def __init__(self, form: Form, values: list[Any], solution: Solution, outputs: Sequence[Any]) -> None:
        self._form, self._values, self._solution, self._outputs = form, values, solution, outputs

    def call(self, /, *leading: Any, **changed: Any) -> Any:
        """Run the op on the local arguments, with the leading ones and the named ones replaced."""
        form = self._form
        values = [*leading, *self._values[len(leading) :]]
        for name in [name for name in changed if name in form.names]:
            values[form.names.index(name)] = changed.pop(name)
        keywords = dict(zip(form.keywords, values[form.count :], strict=True))
        return form.schema.op(*values[: form.count], **keywords, **changed)

    def shape(self, output: int = 0) -> torch.Size:
        """The shape of this rank's part of an output."""
        return self._outputs[output].expected().local_shape

    def size(self, factor: str) -> int:
        """How much of a factor this rank holds."""
        return self._solution.local_size(factor)

    def is_split(self, factor: str) -> bool:
        return math.prod(self._layout().mesh.shape[axis] for axis, _ in self._solution.cuts(factor)) > 1

    def indices(self, factor: str, device: torch.device) -> Tensor:
        """The global positions along a factor that this rank holds."""
        runs = [torch.arange(run.start, run.stop, device=device) for run in self._ranges(factor) or [range(0)]]
        return runs[0] if len(runs) == 1 else torch.cat(runs)

    def locate(self, factor: str, index: Tensor) -> Tensor:
        """Global positions along a factor as local ones, with one past the local end for those held elsewhere.

        Positions outside the factor stay outside, even past that spare one, so that the kernel reports them.
        """
        size, held, runs = self._solution.bound.sizes[factor], self.size(factor), self._ranges(factor)
        inside = (index >= 0) & (index < size)
        if len(runs) == 1:
            mine, local = (index >= runs[0].start) & (index < runs[0].stop), index - runs[0].start
            local = torch.where(mine, local, held)
        else:
            table = torch.full((size + 1,), held, dtype=index.dtype, device=index.device)
            table[self.indices(factor, index.device)] = torch.arange(held, dtype=index.dtype, device=index.device)
            local = table[index.long().clamp(0, size)]
        return torch.where(inside, local, torch.where(index < 0, index - size, index + 1))

    def _layout(self) -> Layout:
        return self._solution.first

    def _ranges(self, factor: str) -> tuple[range, ...]:
        mesh = self._layout().mesh
        return held_ranges(
            int(self._solution.bound.sizes[factor]), self._solution.cuts(factor), mesh.shape, mesh._here()
        )
