"""The ways into a parallelized model: its own call, its parts outside the blocks, and `generate`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

from torch import nn

from shardmesh.dtensor import DTensor
from shardmesh.dtensor.nested import mapped
from shardmesh.parallel import torch_private as private
from shardmesh.parallel.rows import batches
from shardmesh.parallel.rows.forward import RowsForward, adopt_children, is_fixed
from shardmesh.parallel.rows.scope import Program


def adopt_model(program: Program) -> None:
    """After the blocks and the output layers have their forwards: give one to each other module outside those."""
    model = program.model
    if not is_fixed(model):
        RowsForward(model, program, is_outer=any(map(is_fixed, model.modules())))
    for module in _outside_blocks(model):
        adopt_children(module, program)
        if callable(getattr(type(module), "generate", None)):
            vars(module)["generate"] = _Generate(module, program)
    # With one global batch, all ranks stop generating together anyway.
    private.announce_sharding(model, program.local_batches)


def _outside_blocks(module: nn.Module) -> Iterator[nn.Module]:
    if not getattr(vars(module).get("forward"), "is_block", False):
        yield module
        for child in module.children():
            yield from _outside_blocks(child)


class _Generate:
    """Stands in a model's `generate`. Its code then picks tokens from whole logits, as on one device."""

    def __init__(self, module: nn.Module, program: Program) -> None:
        self.module, self.program = module, program

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return MethodType(type(self.module).generate, self.module)  # type: ignore[attr-defined]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = batches.on_device(mapped(DTensor.full_tensor, (args, kwargs), DTensor), self.program.axes)
        before, self.program.is_generating = self.program.is_generating, True
        try:
            return self.__wrapped__(*args, **kwargs)
        finally:
            self.program.is_generating = before
