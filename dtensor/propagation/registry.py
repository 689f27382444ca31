"""Which function gives each op's rule."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from shardmesh.dtensor.propagation.notation import Rule
from shardmesh.dtensor.torch_private import Op, OpPacket

# A rewrite computes an op from other ops on DTensors. Like a rule's function, it takes the arguments that it names.
Rewrite = Callable[..., Any]
Answer = Rule | Rewrite | None
RuleFunction = TypeVar("RuleFunction", bound=Callable[..., Answer])

rules: dict[Op | OpPacket, Callable[..., Answer]] = {}
# The plan cache, which a new rule outdates. `dispatcher.py` fills it.
plans: dict[tuple[Any, ...], Any] = {}


def rule(*ops: Any) -> Callable[[RuleFunction], RuleFunction]:
    """Give ops a sharding rule, so that each rank runs them on its shards and does not gather their inputs.

    The decorated function takes as many of the op's leading arguments as it needs, with a `Meta` for each tensor,
    and later ones as keyword-only parameters of the schema's names. It returns `factors(...)`; or a function of the
    real arguments that computes the op from other ops; or None, to have the op gathered and run whole.

    Args:
        ops: `torch.ops.namespace.name`, one overload of that, or a function made by `torch.library.custom_op`.

    Example:
        >>> @torch.library.custom_op("example::cube", mutates_args=())
        ... def cube(x: torch.Tensor) -> torch.Tensor:
        ...     return x**3
        >>> @rule(cube)
        ... def cube_rule():
        ...     return factors("*dims -> *dims")  # Any dim may be split.
        >>> y = cube(distribute_tensor(torch.arange(6), mesh, [Shard(0)]))
        >>> print(y.placements, y.to_local())
        (Shard(dim=0),) tensor([0, 1, 8])
    """
    resolved = [getattr(op, "_opoverload", op) for op in ops]
    if not resolved or not all(isinstance(op, Op | OpPacket) for op in resolved):
        raise TypeError(f"rule() takes ops, such as torch.ops.aten.mm or a torch.library.custom_op; got {ops!r}")

    def register(function: RuleFunction) -> RuleFunction:
        rules.update(dict.fromkeys(resolved, function))
        plans.clear()
        return function

    return register


def aten_ops(names: str) -> list[Any]:
    """The named ATen ops or overloads that this version of torch has."""
    found = []
    for name in names.split():
        packet, _, overload = name.partition(".")
        op = getattr(torch.ops.aten, packet, None)
        found.append(getattr(op, overload, None) if overload else op)
    return [op for op in found if op is not None]


def rule_of(op: Op | None) -> Callable[..., Answer] | None:
    return None if op is None else rules.get(op) or rules.get(op.overloadpacket)
