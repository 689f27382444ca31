"""Defines torch ops that the compiler takes as one call each, and that it must leave in order where that matters."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardmesh.collectives.torch_private import as_one_buffer
from shardmesh.parallel import torch_private as private

_library = torch.library.Library("shardmesh", "FRAGMENT")


def is_traced(x: Tensor) -> bool:
    return type(x) not in (Tensor, torch.nn.Parameter)


def in_memory(x: Tensor) -> Tensor:
    """Contiguous, and under the compiler made once for all the ops that read it."""
    return as_one_buffer(x.contiguous()) if is_traced(x) else x.contiguous()


class _Order:
    """The compiler knows no order but that of data, so each op is also handed the result of the one before."""

    _pass: int | None = None
    _last: Tensor | None = None

    def keep_from(self, grad: Tensor) -> None:
        """For the rest of the backward pass that is being traced. No op that follows can move to the forward pass."""
        if is_traced(grad) and self.last is None:
            self._pass, self._last = private.backward_pass(), grad

    @property
    def last(self) -> Tensor | None:
        return self._last if self._pass == private.backward_pass() else None

    def call(self, op: Callable[..., Any], *args: Any) -> Any:
        result = op(*args, after := self.last)
        if after is not None:
            self._last = result if isinstance(result, Tensor) else result[0]
        return result


order = _Order()


def define(signature: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    """Its inputs may have any strides, and its outputs are contiguous."""
    name = signature.partition("(")[0]
    _library.define(signature.replace(") ->", ", Tensor? after) ->"), tags=(torch.Tag.flexible_layout,))
    _library.impl(name, lambda *args: real(*args[:-1]), "CompositeExplicitAutograd")
    torch.library.register_fake(f"shardmesh::{name}", lambda *args: fake(*args[:-1]), lib=_library)
    op = getattr(torch.ops.shardmesh, name).default
    return lambda *args: order.call(op, *args)
