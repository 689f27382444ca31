"""PyTorch's `context_parallel`, for a loop that splits its own batch."""

from __future__ import annotations

import importlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from shardmesh.collectives import Group, functional
from shardmesh.dtensor import DeviceMesh
from shardmesh.dtensor.mesh import resolve_mesh
from shardmesh.parallel.context import catching
from shardmesh.parallel.context.call import Attention
from shardmesh.parallel.context.methods import Split
from shardmesh.parallel.context.sharded import with_split


@contextmanager
def context_parallel(
    mesh: DeviceMesh,
    *,
    buffers: list[Tensor] | None = None,
    buffer_seq_dims: list[int] | None = None,
    no_restore_buffers: set[Tensor] | None = None,
) -> Iterator[None]:
    """Split long rows over ranks, for a model that is wrapped by hand.

    Inside, each rank has one run of the positions, and `scaled_dot_product_attention` attends over all ranks'.
    Run the forward and the backward pass inside. Nothing else that mixes positions is put right, and the weights'
    gradients are each rank's own; `parallelize` with the axis `cp` sees to both. A mask must be for the whole row.

    Args:
        mesh: One axis.
        buffers: The tensors that have positions, such as tokens, shifted labels and rotary tables. Each is cut in
            place to this rank's run, and is whole again afterwards.
        buffer_seq_dims: The dim of each one's positions. The number of ranks must divide its size.
        no_restore_buffers: Those that may stay cut, which frees their memory.

    Example:
        >>> x = torch.randn(1, 2, 16, 4)  # Rows, heads, positions, features.
        >>> with context_parallel(mesh, buffers=[x], buffer_seq_dims=[2]):
        ...     out = nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)
        ...     print(x.shape[2], out.shape[2])
        8 8
        >>> print(x.shape[2])
        16
    """
    group, buffers, dims = _group_of(mesh), buffers or [], buffer_seq_dims or []
    _require_one_dim_each(buffers, dims)
    forgotten = set(map(id, no_restore_buffers or ()))
    if not forgotten <= set(map(id, buffers)):
        raise ValueError("no_restore_buffers has a tensor that is not in buffers")
    for at, (x, dim) in enumerate(zip(buffers, dims, strict=True)):
        # Code takes a single position for a step of generation, and drops the causal mask.
        if x.shape[dim] % group.size or x.shape[dim] == group.size > 1:
            raise ValueError(f"buffer {at} has {x.shape[dim]} positions; pad it to a larger multiple of {group.size}")
        if x.requires_grad:
            raise ValueError(f"buffer {at} requires a gradient, so it cannot be cut in place; slice it yourself")
    each = {id(x): (x, dim) for x, dim in zip(buffers, dims, strict=True)}
    wholes = [(x, x.data) for key, (x, _) in each.items() if key not in forgotten]
    importlib.import_module("torch.nn.attention.flex_attention")  # So that it can be refused.
    catching.everywhere.append(handler := partial(_on_equal_runs, group))
    try:
        for x, dim in each.values():
            x.data = x.data.tensor_split(group.size, dim)[group.rank].clone(memory_format=torch.contiguous_format)
        with catching.catching(handler, watches=True):
            yield
    finally:
        catching.everywhere.pop()
        for x, whole in wholes:
            x.data = whole


@torch.no_grad()
def context_parallel_unshard(mesh: DeviceMesh, buffers: list[Tensor], seq_dims: list[int]) -> list[Tensor]:
    """Join the ranks' runs of positions, as `context_parallel` cuts them, into whole tensors. One all-gather each.

    Example:
        >>> tokens = torch.arange(6)
        >>> with context_parallel(mesh, buffers=[tokens], buffer_seq_dims=[0]):
        ...     own = 10 * tokens
        >>> print(own, context_parallel_unshard(mesh, [own], [0]))
        tensor([ 0, 10, 20]) [tensor([ 0, 10, 20, 30, 40, 50])]
    """
    _require_one_dim_each(buffers, seq_dims)
    return [functional.all_gather(x, _group_of(mesh), dim) for x, dim in zip(buffers, seq_dims, strict=True)]


def _group_of(mesh: DeviceMesh) -> Group:
    if (mesh := resolve_mesh(mesh)).ndim != 1:
        raise ValueError(f'context parallelism takes one axis, such as mesh["cp"]; got {mesh}')
    return mesh.group()


def _require_one_dim_each(buffers: Sequence[Tensor], dims: Sequence[int]) -> None:
    if len(buffers) != len(dims) or not all(-x.ndim <= dim < x.ndim for x, dim in zip(buffers, dims, strict=True)):
        raise ValueError(f"each buffer needs the dim of its positions; got {dims} for {[x.shape for x in buffers]}")


def _on_equal_runs(group: Group, call: Attention) -> Tensor:
    if fault := call.fault():
        raise ValueError(f"attention inside context_parallel: {fault}")
    queries, keys = ((x.shape[2],) * group.size for x in call.inputs[:2])
    return with_split(call, Split(group if group.size > 1 else None, queries, keys))
