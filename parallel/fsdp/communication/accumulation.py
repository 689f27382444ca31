"""Putting reduced gradients into the shards' `grad`, so that `grad` and gradient hooks behave as on one device."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from shardmesh.dtensor import DTensor
from shardmesh.dtensor.movement.aliasing import Mirror
from shardmesh.dtensor.tensor import moved, wrap
from shardmesh.parallel.fsdp.torch_private import suspend_hooks
from shardmesh.parallel.torch_private import accumulation_hooks, foreach_add, gradient_hooks


class Unsynced(Mirror):
    """On a `grad` of which units still hold a part: the first op on it has them reduce.

    So clipping and `zero_()` see the whole gradient. Setting `grad` to anything else takes this with it, which tells
    the units to drop their part. Where there was no gradient yet, `grad` is a placeholder with no memory.
    """

    def __init__(self, parameter: Any) -> None:
        self.parameter, layout = parameter, parameter._layout
        self.settlers: dict[Any, Callable[[], None]] = {}  # by unit
        self.is_empty = parameter.grad is None
        if self.is_empty:
            parameter.grad = wrap(parameter._local_tensor.new_zeros(()).expand(layout.local_shape), layout)
        elif parameter.grad._layout.placements != layout.placements or parameter.grad._mirror is not None:
            parameter.grad = moved(parameter.grad, layout).clone()
        self.gradient = parameter.grad
        self.gradient._mirror = self

    @staticmethod
    def of(parameter: Any) -> Unsynced | None:
        mirror = getattr(parameter.grad, "_mirror", None)
        return mirror if isinstance(mirror, Unsynced) else None

    def refresh(self) -> None:
        while self.settlers:
            self.settlers.popitem()[1]()

    def add(self, gradient: DTensor) -> None:
        local = moved(gradient, self.gradient._layout)._local_tensor
        self.gradient._local_tensor = local if self.is_empty else self.gradient._local_tensor.add_(local)
        self.is_empty = False

    def remove(self) -> None:
        """Once no unit holds a part. A parameter that no rank used is left with no gradient."""
        gradient, self.gradient._mirror = self.gradient, None
        if self.is_empty:
            gradient._local_tensor = gradient._local_tensor.clone(memory_format=torch.contiguous_format)
            if self.parameter.grad is gradient:
                self.parameter.grad = None


def deliver(gradients: Iterable[tuple[Any, Any]], is_late: bool = False) -> None:
    """Add each gradient to its parameter's, between the parameter's hooks, as autograd would.

    A late one was held back, so it is older than any hook that could change it.
    """
    sums, addends, hooks = [], [], []
    for parameter, gradient in gradients:
        if parameter._backward_hooks and not is_late:
            gradient = hooked(parameter, gradient)
        if (old := parameter.grad) is None:
            parameter.grad = gradient
        elif unsynced := Unsynced.of(parameter):
            unsynced.add(gradient)
        elif isinstance(old, DTensor) and old._layout is gradient._layout:
            sums.append(old._local_tensor)
            addends.append(gradient._local_tensor)
        else:
            parameter.grad = gradient + old
        if parameter._post_accumulate_grad_hooks:
            hooks += [(hook, parameter) for hook in accumulation_hooks(parameter)]
    if sums:
        foreach_add(sums, addends)
    for hook, parameter in hooks:
        hook(parameter)


def hooked(parameter: Tensor, gradient: Any) -> Any:
    for hook in gradient_hooks(parameter):
        changed = hook(gradient)
        gradient = gradient if changed is None else changed
    return gradient


class Collector:
    """Sums what one backward pass gives a parameter by several ways, so that its hooks see that sum, once."""

    def __init__(self) -> None:
        self._set_aside: dict[int, tuple[Tensor, Tensor | None, Callable[[], None]]] = {}

    def collect(self, parameter: Tensor) -> None:
        """Until `release`, the parameter has no hooks, and its `grad` is this pass's alone."""
        if id(parameter) not in self._set_aside:
            self._set_aside[id(parameter)] = parameter, parameter.grad, suspend_hooks(parameter)
            parameter.grad = None

    def release(self) -> list[tuple[Tensor, Tensor]]:
        """Put the earlier gradients and the hooks back, and return the sums."""
        sums = []
        for parameter, earlier, resume_hooks in self._set_aside.values():
            if parameter.grad is not None:
                sums.append((parameter, parameter.grad))
            parameter.grad = earlier
            resume_hooks()
        self._set_aside.clear()
        return sums
