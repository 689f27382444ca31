"""PyTorch's two experimental helpers: `register_sharding`, as a rule, and `implicit_replication`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from shardmesh.dtensor.layout import Layout
from shardmesh.dtensor.placements import LayoutError, Placement, Replicate, Shard
from shardmesh.dtensor.propagation.registry import rule
from shardmesh.dtensor.tensor import DTensor, moved, wrap

# Along one axis: the placements of the outputs, and of the inputs.
Strategy = tuple[list[Placement], list[Placement]]


def implicit_replication() -> AbstractContextManager[None]:
    """For scripts from PyTorch. It does nothing: a plain tensor beside a DTensor always counts as replicated.

    Example:
        >>> x = ones(4, device_mesh=mesh, placements=[Shard(0)])
        >>> with implicit_replication():  # The sum is the same without it.
        ...     print((x + torch.arange(4)).full_tensor())
        tensor([1., 2., 3., 4.])
    """
    return nullcontext()


def register_sharding(op: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """PyTorch's way to write a `rule`: list the placements under which an op, or each of a list, can run on shards.

    The decorated function gets the op's arguments, with each tensor's `shape`, `ndim`, `placements` and `mesh` in its
    place. It returns a list of `(output placements, input placements)`, with None for what is no tensor. Each axis of
    the mesh takes the one that moves least. The op needs a kernel for `meta`, and may not write to its inputs.

    Example:
        >>> @torch.library.custom_op("example::sort_rows", mutates_args=())
        ... def sort_rows(x: torch.Tensor) -> torch.Tensor:
        ...     return x.sort(1).values
        >>> sort_rows.register_fake(lambda x: torch.empty_like(x))
        >>> @register_sharding(sort_rows)
        ... def ways(x):
        ...     return [([Shard(0)], [Shard(0)])]  # Split rows in, split rows out.
        >>> x = distribute_tensor(torch.tensor([[3, 1, 2], [6, 5, 4]]), mesh, [Shard(0)])
        >>> print(sort_rows(x).to_local())
        tensor([[1, 2, 3]])
    """

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        for each in op if isinstance(op, list) else [op]:
            overload: Any = getattr(each, "_opoverload", each)
            if overload._schema.is_mutable:
                raise LayoutError(f"register_sharding cannot take {overload}, which writes to an input; use rule()")
            rule(overload)(_rule_of(overload, function))
        return function

    return register


def _rule_of(op: Any, strategies_of: Callable[..., Any]) -> Callable[[], Callable[..., Any]]:
    """It answers every call with a rewrite."""
    return lambda: partial(_run, op, strategies_of)


def _run(op: Any, strategies_of: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = args, kwargs
    mesh = next(x.device_mesh for x in _tensors(given) if isinstance(x, DTensor))
    inputs = [x if isinstance(x, DTensor) else wrap(x, Layout.whole(mesh, x)) for x in _tensors(given)]
    blank_args, blank_kwargs = _in_place_of((torch.empty(x.shape, dtype=x.dtype, device="meta") for x in inputs), given)
    outputs = _tensors(op(*blank_args, **blank_kwargs))
    described_args, described_kwargs = _in_place_of(map(_described, inputs), given)
    listed = [
        [list(filter(None, side)) for side in each] for each in strategies_of(*described_args, **described_kwargs)
    ]
    if any([len(outs), len(ins)] != [len(outputs), len(inputs)] for outs, ins in listed):
        raise LayoutError(f"a strategy of {op} needs placements for {len(outputs)} outputs and {len(inputs)} inputs")
    whole: Strategy = [Replicate()] * len(outputs), [Replicate()] * len(inputs)
    usable = [whole, *((outs, ins) for outs, ins in listed if _cuts_alike([*outs, *ins], [*outputs, *inputs], mesh))]
    chosen = [min(usable, key=partial(_cost, inputs, axis)) for axis in range(mesh.ndim)]

    layouts = (x._layout.with_placements([ins[at] for _, ins in chosen]) for at, x in enumerate(inputs))
    local_args, local_kwargs = _in_place_of(
        (moved(x, to)._current() for x, to in zip(inputs, layouts, strict=True)), given
    )
    result = op(*local_args, **local_kwargs)
    placements = (tuple(outs[at] for outs, _ in chosen) for at in range(len(outputs)))
    wholes = map(partial(_joined, op, mesh), _tensors(result), outputs, placements)
    return _in_place_of(wholes, result)


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]


def _in_place_of(values: Any, tree: Any) -> Any:
    return tree_map_only(Tensor, lambda _: next(values), tree)


def _described(x: DTensor) -> SimpleNamespace:
    facts = SimpleNamespace(shape=x.shape, stride=x.stride(), dtype=x.dtype)
    where = {"mesh": x.device_mesh, "device_mesh": x.device_mesh, "placements": x.placements}
    return SimpleNamespace(shape=x.shape, ndim=x.ndim, tensor_meta=facts, **where)


def _cuts_alike(placements: Sequence[Placement], tensors: Sequence[Tensor], mesh: Any) -> bool:
    """Dims of different sizes correspond only if all are cut evenly."""
    sizes = {x.shape[p.dim] for p, x in zip(placements, tensors, strict=True) if isinstance(p, Shard)}
    return len(sizes) < 2 or not any(size % mesh.size() for size in sizes)


def _cost(inputs: list[DTensor], axis: int, strategy: Strategy) -> tuple[int, int]:
    """The elements that must be sent, and then the inputs that change at all."""
    pairs = ((x, x.placements[axis], wanted) for x, wanted in zip(inputs, strategy[1], strict=True))
    changing = [(x, now) for x, now, wanted in pairs if now != _from_the_front(wanted, x)]
    return sum(x.numel() for x, now in changing if not now.is_replicate()), len(changing)


def _from_the_front(placement: Placement, x: Tensor) -> Placement:
    return Shard(placement.dim % x.ndim) if isinstance(placement, Shard) else placement


def _joined(op: Any, mesh: Any, local: Tensor, blank: Tensor, placements: tuple[Placement, ...]) -> DTensor:
    layout = Layout.of(mesh, placements, blank.shape, blank.dtype)
    if tuple(layout.local_shape) != tuple(local.shape):
        raise LayoutError(f"by its strategy {op} gives this rank {tuple(layout.local_shape)}, not {tuple(local.shape)}")
    return wrap(local.contiguous(), layout)
