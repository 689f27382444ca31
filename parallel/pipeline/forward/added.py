"""Parameters that were added after `parallelize`, and so are whole on every stage.

Code that all stages follow gives them a gradient on every stage. A module that runs on its stage alone gets aliases,
whose gradients are that stage's terms.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from shardmesh.dtensor import DeviceMesh
from shardmesh.parallel.fsdp.added_parameters import averaged
from shardmesh.parallel.fsdp.slots import slots_of


class Aliases:
    def __init__(self) -> None:
        self._of: dict[nn.Parameter, nn.Parameter] = {}

    @contextmanager
    def standing_in(self, modules: list[nn.Module]) -> Iterator[None]:
        tables = [(inner._parameters, slots_of(inner)) for inner in modules if inner._parameters]
        added = [(table, name, x) for table, slots in tables for name, x in table.items() if name not in slots]
        trained = [(table, name, x) for table, name, x in added if x is not None and x.requires_grad]
        for table, name, x in trained:
            if x not in self._of:
                self._of[x] = nn.Parameter(x.data)
            table[name] = alias = self._of[x]
            alias.data = x.data
        try:
            yield
        finally:
            for table, name, x in trained:
                table[name] = x

    @torch.no_grad()
    def deliver(self, parameters: list[nn.Parameter], everyone: DeviceMesh, stages: int) -> None:
        """One all-reduce: the sum over the stages, of the mean over each one's ranks."""
        self._of = {x: self._of[x] for x in parameters if x in self._of}
        if not (trained := [x for x in parameters if x.requires_grad]):
            return
        terms = [self._of[x].grad if x in self._of else None for x in trained]
        for x, total in zip(trained, averaged(trained, terms, everyone, stages), strict=True):
            if total is not None:
                x.grad = total if x.grad is None else x.grad + total
        for alias in self._of.values():
            alias.grad = None
