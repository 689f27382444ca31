"""The private torch names that only FSDP needs."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardmesh.dtensor import dynamo
from shardmesh.parallel.torch_private import gradient_hooks

# Autograd numbers a thread's nodes as it makes them. Those that accumulate into a leaf all have the last number.
LEAF_NUMBER = 2**64 - 1


def node_of(root: Any) -> Any:
    """The node at which a backward pass starts, given a tensor or a `GradientEdge`. None for a leaf."""
    return root.grad_fn if isinstance(root, Tensor) else getattr(root, "node", None)


class _Suspended(OrderedDict[int, Any]):
    """An empty table in the place of one that has users' hooks."""


def has_gradient_hooks(parameter: Tensor) -> bool:
    """Suspended ones count."""
    hooks = parameter._backward_hooks
    return hooks is not None and (isinstance(hooks, _Suspended) or bool(gradient_hooks(parameter)))


def suspend_hooks(parameter: Tensor) -> Callable[[], None]:
    """Hide a parameter's gradient hooks from autograd, until the returned function is called."""
    names = ("_backward_hooks", "_post_accumulate_grad_hooks")
    tables = {name: table for name in names if (table := getattr(parameter, name))}
    empty = _Suspended if gradient_hooks(parameter) else OrderedDict
    for name in tables:
        setattr(parameter, name, empty())

    def resume() -> None:
        for name, table in tables.items():
            setattr(parameter, name, table)

    return resume


@dynamo.assume_constant_result
def guard_on_hooks() -> None:
    """With a graph break at each unit, like blocks share compiled code: it must tell those that have hooks."""
    torch._dynamo.config.skip_nnmodule_hook_guards = False
