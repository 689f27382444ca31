"""Attention on DTensors whose positions are split."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from shardmesh.dtensor import DeviceMesh, DTensor, Partial, Placement, Replicate, Shard, dynamo
from shardmesh.dtensor.layout import Layout, dense_strides
from shardmesh.parallel.context.call import Attention, order_of
from shardmesh.parallel.context.masks.lazy import LazyMask, is_lazy
from shardmesh.parallel.context.masks.watching import MakingMasksLazy
from shardmesh.parallel.context.methods import METHODS, Split, attend, require_fitting_mask

MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def context_attention(
    query: DTensor,
    key: DTensor,
    value: DTensor,
    mask: Tensor | MaskFunction | None = None,
    *,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    method: str = "auto",
) -> DTensor:
    """`scaled_dot_product_attention` for DTensors whose positions are split along one axis. Every rank calls it.

    Args:
        query: Rows by heads by positions by features, with `Shard(2)` along one axis. Others may split rows or heads.
        key: Likewise, of any length. Several query heads may share each of its heads.
        value: As `key`, with any number of features.
        mask: Bools, or floats that are added to the scores. Or a function of the row, the head, the query's position
            and the key's, which gets tensors that broadcast; its mask is never made whole.
        dropout_p: As in torch.
        is_causal: As in torch.
        scale: As in torch.
        softcap: Scores become `softcap * tanh(scores / softcap)`, before the mask.
        sinks: For each head, the score of one more key, whose value is zero.
        method: "all_to_all", "ring", or "auto" to choose from the heads, the mask and the nodes.

    Example:
        >>> query, key, value = (randn(1, 2, 16, 4, device_mesh=mesh, placements=[Shard(2)]) for _ in range(3))
        >>> def window(row, head, q, k):
        ...     return (k <= q) & (q - k < 4)
        >>> out = context_attention(query, key, value, window)
        >>> print(out.shape, out.to_local().shape)
        torch.Size([1, 2, 16, 4]) torch.Size([1, 2, 8, 4])
    """
    if not all(isinstance(x, DTensor) and x.device_mesh == query.device_mesh for x in (query, key, value)):
        raise TypeError("context_attention takes DTensors on one mesh; make them with DTensor.from_local")
    if method not in METHODS:
        raise ValueError(f"method is one of {METHODS}; got {method!r}")
    if not (mask is None or isinstance(mask, Tensor) or callable(mask)):
        raise TypeError(f"mask is a tensor or a function, such as a BlockMask's mask_mod; got a {type(mask).__name__}")
    call = Attention(query, key, value, None, dropout_p, is_causal, scale, softcap, sinks)
    return _untraced(call, mask, method)


def _checked(call: Attention, mask: Any, method: str) -> Tensor:
    if call.fault() is None:
        call = replace(call, mask=_mask_from(mask, call) if callable(mask) else mask)
    if fault := call.fault():
        raise ValueError(f"context_attention: {fault}")
    layout = call.query._layout  # type: ignore[attr-defined]
    axes = [axis for axis, _ in layout.cuts[2] if layout.mesh.shape[axis] > 1]
    if len(axes) > 1 or not (call.query.shape[2] and call.key.shape[2]):
        raise ValueError(f"context_attention needs some positions, split along one axis at most; got {layout}")
    axis = next(iter(axes), None)
    return on_dtensors(call, layout.mesh, axis, split_along(call, layout.mesh, axis, method))


_untraced = dynamo.disable(_checked)


def _mask_from(function: MaskFunction, call: Attention) -> Tensor:
    sizes = (*call.query.shape[:3], call.key.shape[2])
    indices = [torch.arange(size, device=call.query.device) for size in sizes]
    with MakingMasksLazy():
        mask = function(*(x.view(*[1] * dim, -1, *[1] * (3 - dim)) for dim, x in enumerate(indices)))
    return mask if mask.ndim > 1 else mask.view(1, -1)


def split_along(call: Attention, mesh: DeviceMesh, axis: int | None, method: str) -> Split:
    if axis is None:
        return Split.none(call)
    ranks = mesh.shape[axis]
    queries, keys = (tuple(Shard(2).local_size(x.shape[2], ranks, at) for at in range(ranks)) for x in call.inputs[:2])
    return Split(mesh.group(axis), queries, keys, method)


def with_split(call: Attention, split: Split) -> Tensor:
    """On this rank's own positions. The inputs may still be DTensors, along other axes such as `tp`."""
    mesh = next((x.device_mesh for x in call.inputs if isinstance(x, DTensor)), None)
    return attend(call, split) if mesh is None else on_dtensors(call, mesh, None, split)


def on_dtensors(call: Attention, mesh: DeviceMesh, axis: int | None, split: Split) -> Tensor:
    """With the positions split along `axis`. Other axes keep their split of the rows or of whole groups of heads."""
    require_fitting_mask(call.mask, (*call.query.shape[:2], sum(split.queries), sum(split.keys)))
    whole = [x if isinstance(x, DTensor) else DTensor.from_local(x, mesh) for x in call.inputs]
    placements = _placements(whole[0]._layout, whole[1].shape[1], axis)
    placed = [x.redistribute(placements=placements) for x in whole]
    own = call.with_inputs(*(x.to_local() for x in placed))
    rows, heads = (next(iter(runs), range(0)) for runs in placed[0]._layout.ranges()[:2])
    own = replace(own, mask=_own_part(call.mask, mesh, placements, {-4: rows, -3: heads}))
    own = replace(own, sinks=_own_part(call.sinks, mesh, placements, {-1: heads}))
    salt = rows.start * call.query.shape[1] + heads.start
    out = attend(own, replace(split, salt=salt)) if rows else _of_no_rows(own)
    shape = (*call.query.shape[:3], out.shape[3])
    return DTensor.from_local(out, mesh, placements, shape=shape, stride=dense_strides(shape, order_of(call.query)))


def _of_no_rows(call: Attention) -> Tensor:
    """An empty output, with a graph like the other ranks'."""
    if call.dropout:
        torch.randint(1 << 62, (), device="cpu")
    given = [x for x in (*call.inputs, call.mask, call.sinks) if x is not None and x.requires_grad]
    empty = call.autocast().query.new_zeros(*call.query.shape[:3], call.value.shape[3])
    return empty + sum((x.sum().to(empty.dtype) for x in given), empty.new_zeros(()))


def _placements(query: Layout, key_heads: int, axis: int | None) -> list[Placement]:
    placements: list[Placement] = []
    for at, (placement, size) in enumerate(zip(query.placements, query.mesh.shape, strict=True)):
        if at == axis:
            placements.append(Shard(2))
        elif placement.is_shard(1) and key_heads % size == 0:
            placements.append(Shard(1))
            key_heads //= size
        else:
            placements.append(Shard(0) if placement.is_shard(0) else Replicate())
    return placements


def _own_part(x: Tensor | None, mesh: DeviceMesh, placements: list[Placement], runs: dict[int, range]) -> Tensor | None:
    """These runs of a tensor that broadcasts. Its gradient is summed over the ranks that split the work."""
    if x is None:
        return None
    if isinstance(x, DTensor) or (x.requires_grad and torch.is_grad_enabled()):
        x = x if isinstance(x, DTensor) and x.device_mesh == mesh else DTensor.from_local(_plain(x), mesh)
        terms = [Partial() if placement.is_shard() else placement for placement in placements]
        x = x.full_tensor(grad_placements=terms)
    for dim, run in runs.items():
        if x.ndim >= -dim and x.shape[dim] not in (1, len(run)):
            x = LazyMask.part(x, dim, run) if is_lazy(x) and run else x.narrow(dim, run.start, len(run))  # type: ignore[arg-type]
    return x


def _plain(x: Tensor) -> Tensor:
    return x.full_tensor() if isinstance(x, DTensor) else x
