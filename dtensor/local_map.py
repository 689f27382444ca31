"""Runs a function written for plain tensors on the local parts of DTensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from shardmesh.dtensor.mesh import DeviceMesh
from shardmesh.dtensor.movement.local_layout import gathered_shape
from shardmesh.dtensor.placements import LayoutError, Partial, Placement, Replicate
from shardmesh.dtensor.tensor import DTensor
from shardmesh.dtensor.torch_private import pytree

Placements = Sequence[Placement] | None


def local_map(
    func: Callable[..., Any] | None = None,
    out_placements: Placements | tuple[Placements, ...] = None,
    in_placements: tuple[Placements, ...] | None = None,
    in_grad_placements: tuple[Placements, ...] | None = None,
    device_mesh: DeviceMesh | None = None,
    *,
    redistribute_inputs: bool = False,
) -> Callable[..., Any]:
    """Make a function of plain tensors run on each rank's parts of DTensors. Without `func`, this is a decorator.

    Args:
        func: Takes and returns plain tensors, in any nesting. It may communicate.
        out_placements: The placements of each output, with None for those that are not tensors.
        in_placements: The placements that each positional input must have, or None for any.
        in_grad_placements: What each input's local gradients are to its whole gradient. By default its placements,
            except that a replicated input's gradient is a pending sum on an axis where ranks do different work: one
            on which the outputs are split or pending.
        device_mesh: The outputs' mesh; by default that of the first DTensor input.
        redistribute_inputs: Redistribute an input that does not have its `in_placements`, where it would raise.

    Example:
        >>> @local_map(out_placements=[Shard(0)], in_placements=([Shard(0)],))
        ... def through_numpy(rows):  # It gets this rank's rows, as a plain tensor.
        ...     return torch.from_numpy(rows.numpy().cumsum(1))
        >>> y = through_numpy(ones(2, 3, device_mesh=mesh, placements=[Shard(0)]))
        >>> print(y.full_tensor().tolist())
        [[1.0, 2.0, 3.0], [1.0, 2.0, 3.0]]
    """
    options = (out_placements, in_placements, in_grad_placements, device_mesh)
    if func is None:
        return lambda func: local_map(func, *options, redistribute_inputs=redistribute_inputs)
    several = isinstance(out_placements, Sequence) and not any(isinstance(p, Placement) for p in out_placements)
    outs: Any = out_placements if several else (out_placements,)

    @functools.wraps(func)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        values, structure = pytree.tree_flatten(args)
        if any(isinstance(value, DTensor) for value in pytree.tree_flatten(kwargs)[0]):
            raise TypeError("local_map unwraps positional arguments only; pass DTensors by position")
        if not any(isinstance(value, DTensor) for value in values):
            return func(*args, **kwargs)
        wanted = _one_each(in_placements, values, "in_placements", "inputs")
        grads = _one_each(in_grad_placements, values, "in_grad_placements", "inputs")
        values = [
            _placed(value, placements, redistribute_inputs) for value, placements in zip(values, wanted, strict=True)
        ]
        sharded = [value for value in values if isinstance(value, DTensor)]
        mesh = device_mesh or sharded[0].device_mesh
        local = [
            x.to_local(grad_placements=grad or _usual_gradient(x, outs, mesh)) if isinstance(x, DTensor) else x
            for x, grad in zip(values, grads, strict=True)
        ]
        results, structure = pytree.tree_flatten(func(*pytree.tree_unflatten(local, structure), **kwargs))
        pairs = zip(results, _one_each(outs, results, "out_placements", "outputs"), strict=True)
        return pytree.tree_unflatten(
            [_output(result, placements, mesh, sharded) for result, placements in pairs], structure
        )

    return mapped


def _one_each(placements: Sequence[Placements] | None, values: list[Any], name: str, what: str) -> Sequence[Placements]:
    if placements is not None and len(placements) != len(values):
        raise LayoutError(
            f"local_map got {len(placements)} {name} for {len(values)} {what}; give one for each, or None"
        )
    return placements or [None] * len(values)


def _placed(value: Any, placements: Placements, may_redistribute: bool) -> Any:
    if not isinstance(value, DTensor) or placements is None or tuple(placements) == value.placements:
        return value
    if not may_redistribute and value._layout.with_placements(placements).placements != value.placements:
        raise LayoutError(
            f"local_map needs an input with {tuple(placements)} but got {value.placements}; "
            "redistribute it, or pass redistribute_inputs=True"
        )
    return value.redistribute(placements=placements)


def _usual_gradient(x: DTensor, outs: Sequence[Placements], mesh: DeviceMesh) -> Placements:
    given = [out for out in outs if out is not None]
    if x.device_mesh != mesh or not given or not x.requires_grad:
        return None
    placements = [Replicate() if placement.is_partial() else placement for placement in x.placements]
    for axis, placement in enumerate(x.placements):
        differs = [not out[axis].is_replicate() for out in given]
        if placement.is_replicate() and any(differs):
            if not all(differs):
                raise LayoutError(
                    f"some of local_map's outputs are replicated on axis {axis} and some are not, so it cannot tell "
                    "whether a replicated input's gradient is a pending sum; give in_grad_placements"
                )
            placements[axis] = Partial()
    return placements


def _output(result: Any, placements: Placements, mesh: DeviceMesh, inputs: list[DTensor]) -> Any:
    if isinstance(result, Tensor) != (placements is not None):
        raise LayoutError(f"local_map has out_placements={placements} for an output of type {type(result).__name__}")
    if placements is None:
        return result
    # After uneven inputs, only the other ranks can tell how large a split output is.
    uneven = any(p.is_shard() for p in placements) and not all(x._is_even for x in inputs)
    return DTensor.from_local(
        result, mesh, placements, shape=gathered_shape(result, mesh, placements, None) if uneven else None
    )
