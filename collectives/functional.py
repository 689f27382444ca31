"""Collectives that return a new contiguous tensor, have gradients, and can be traced by `torch.compile`.

Gradients are those of the sum of all ranks' losses: each backward is the transpose of its forward.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from shardmesh.collectives.arguments import PLAIN, check_member
from shardmesh.collectives.group import Group, Sizes
from shardmesh.collectives.ops import run, start_collective, wait_collective
from shardmesh.collectives.torch_private import as_one_buffer, dispatch_modes

__all__ = ["all_gather", "all_reduce", "all_to_all", "broadcast", "reduce_scatter"]

_NONLINEAR: dict[str, Callable[..., Tensor]] = {"min": torch.amin, "max": torch.amax, "product": torch.prod}


def all_reduce(x: Tensor, group: Group, op: str = "sum") -> Tensor:
    """Combine the ranks' tensors. Backward: all-reduce.

    Example:
        >>> x = torch.tensor([1.0 + rank], requires_grad=True)
        >>> y = collectives.functional.all_reduce(x, mesh.group())
        >>> y.sum().backward()
        >>> print(y.tolist(), x.grad)  # Both ranks' losses have used `x`.
        [3.0] tensor([2.])
    """
    if not (x.requires_grad and torch.is_grad_enabled()):
        return _collective(x, "all_reduce", group, x.shape, op)
    if op in _NONLINEAR:
        # The gradient depends on every rank's value.
        return _NONLINEAR[op](all_gather(x.unsqueeze(0), group), 0)
    return _WithAdjoint.apply(x, all_reduce, all_reduce, (group, op))


def all_gather(x: Tensor, group: Group, dim: int = 0, sizes: Sizes = None) -> Tensor:
    """Join the ranks' tensors along `dim`, where rank i has `sizes[i]`. Backward: reduce-scatter.

    Example:
        >>> x = torch.full((1 + rank,), float(rank), requires_grad=True)
        >>> y = collectives.functional.all_gather(x, mesh.group(), sizes=[1, 2])
        >>> y.sum().backward()
        >>> print(y.tolist(), x.grad)  # Both ranks' losses have used `x`.
        [0.0, 1.0, 1.0] tensor([2.])
    """
    if x.requires_grad and torch.is_grad_enabled():
        return _WithAdjoint.apply(x, all_gather, reduce_scatter, (group, dim, sizes))
    shape = list(x.shape)
    dim = _checked_dim(dim, shape, sizes, group)
    if sizes is not None:
        if sizes[group.rank] != shape[dim]:
            raise ValueError(f"sizes {list(sizes)} do not fit rank {group.rank}'s shape {tuple(shape)} at dim {dim}")
        x = x.movedim(dim, 0)
        out = _collective(x, "all_gather", group, [sum(sizes), *x.shape[1:]], sizes=sizes)
        return _dense(out.movedim(0, dim)).detach()
    shape[dim] *= group.size
    if math.prod(shape[:dim]) == 1:
        return _collective(x, "all_gather", group, shape)
    stacked = _collective(x, "all_gather", group, [group.size, *x.shape])
    return _dense(torch.cat(stacked.unbind(), dim))


def reduce_scatter(x: Tensor, group: Group, dim: int = 0, sizes: Sizes = None, op: str = "sum") -> Tensor:
    """Combine the ranks' tensors, and keep this rank's part along `dim`. Backward: all-gather.

    Example:
        >>> x = torch.tensor([1.0, 2.0, 3.0, 4.0])
        >>> print(collectives.functional.reduce_scatter(x, mesh.group()))  # Rank 1 gets 6 and 8.
        tensor([2., 4.])
    """
    shape = list(x.shape)
    dim = _checked_dim(dim, shape, sizes, group)
    if sizes is None and shape[dim] % group.size:
        raise ValueError(
            f"dim {dim} of shape {tuple(shape)} cannot be cut evenly among {group.size} ranks; give `sizes`"
        )
    if x.requires_grad and torch.is_grad_enabled():
        if op in _NONLINEAR:
            parts = all_reduce(x, group, op).split_with_sizes(sizes or [shape[dim] // group.size] * group.size, dim)
            return parts[group.rank].clone(memory_format=torch.contiguous_format)
        return _WithAdjoint.apply(x, reduce_scatter, _adjoint_of_reduce_scatter, (group, dim, sizes, op))
    if sizes is not None:
        x = x.movedim(dim, 0)
        out = _collective(x, "reduce_scatter", group, [sizes[group.rank], *x.shape[1:]], op, sizes=sizes)
        return _dense(out.movedim(0, dim)).detach()
    shape[dim] //= group.size
    if math.prod(shape[:dim]) != 1:
        x = x.reshape(*shape[:dim], group.size, *shape[dim:]).movedim(dim, 0)
    return _collective(x, "reduce_scatter", group, shape, op)


def all_to_all(x: Tensor, group: Group, out_sizes: Sizes = None, in_sizes: Sizes = None) -> Tensor:
    """Send `in_sizes[i]` rows to rank i, and receive `out_sizes[i]` from it. Backward: all-to-all.

    Example:
        >>> x = torch.tensor([0, 1]) + 10 * rank  # Rank 1 has 10 and 11.
        >>> print(collectives.functional.all_to_all(x, mesh.group()))
        tensor([ 0, 10])
    """
    if x.requires_grad and torch.is_grad_enabled():
        return _WithAdjoint.apply(x, all_to_all, _adjoint_of_all_to_all, (group, out_sizes, in_sizes))
    _checked_dim(0, x.shape, in_sizes, group)
    if out_sizes is not None:
        rows = sum(out_sizes)
    else:
        rows = x.shape[0] if in_sizes is None else in_sizes[group.rank] * group.size
    return _collective(x, "all_to_all", group, [rows, *x.shape[1:]], sizes=out_sizes, in_sizes=in_sizes)


def broadcast(x: Tensor, group: Group, root: int = 0) -> Tensor:
    """The root's tensor. Backward: all-reduce; only the root's `x` gets the sum, and the others' get zeros.

    Example:
        >>> x = torch.tensor([1.0 + rank], requires_grad=True)
        >>> y = collectives.functional.broadcast(x, mesh.group(), root=1)
        >>> y.sum().backward()
        >>> print(y.tolist(), x.grad)  # Rank 1 gets the gradient.
        [2.0] tensor([0.])
    """
    check_member(root, group.size, "root")
    if x.requires_grad and torch.is_grad_enabled():
        return _WithAdjoint.apply(x, broadcast, _adjoint_of_broadcast, (group, root))
    return _collective(x, "broadcast", group, x.shape, root=root)


def _checked_dim(dim: int, shape: Sequence[int], sizes: Sizes, group: Group) -> int:
    if not -len(shape) <= dim < len(shape):
        raise IndexError(f"a tensor of shape {tuple(shape)} has no dim {dim} to cut or join")
    if sizes is not None and len(sizes) != group.size:
        raise ValueError(f"sizes must have one number for each of {group.size} ranks, not {list(sizes)}")
    return dim % len(shape)


def _dense(out: Tensor) -> Tensor:
    """In torch 2.11, a compiled Function that ends in a `contiguous` with nothing to do gets zeros for gradients."""
    return out if out.is_contiguous() else out.contiguous()


def _collective(
    x: Tensor,
    kind: str,
    group: Group,
    shape: Sequence[int],
    op: str = "sum",
    root: int = 0,
    sizes: Sizes = None,
    in_sizes: Sizes = None,
) -> Tensor:
    x = x.contiguous()
    traced = is_compiling() or type(x) not in PLAIN
    if traced or dispatch_modes():
        args = (as_one_buffer(x.detach()) if traced else x, kind, group.name, shape, op, root, sizes, in_sizes)
        return wait_collective(start_collective(*args), *args)
    if x.is_conj() or x.is_neg():
        x = x.clone()
    return run(x, kind, group, shape, op, root, sizes, in_sizes, later=False)[0]


class _WithAdjoint(torch.autograd.Function):
    """A linear collective, whose backward is another. Neither gives a view, which autograd would make read-only."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, collective: Any, adjoint: Any, options: tuple[Any, ...]) -> Tensor:
        ctx.adjoint, ctx.options = adjoint, options
        return collective(x, *options)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.adjoint(grad, *ctx.options), None, None, None


def _adjoint_of_reduce_scatter(grad: Tensor, group: Group, dim: int, sizes: Sizes, op: str) -> Tensor:
    return all_gather(grad / group.size if op == "avg" else grad, group, dim, sizes)


def _adjoint_of_all_to_all(grad: Tensor, group: Group, out_sizes: Sizes, in_sizes: Sizes) -> Tensor:
    return all_to_all(grad, group, in_sizes, out_sizes)


def _adjoint_of_broadcast(grad: Tensor, group: Group, root: int) -> Tensor:
    total = all_reduce(grad, group)
    # Every rank's result depends on the collective, so that no rank's compiler drops it.
    return torch.where(total.new_full((), group.rank == root, dtype=torch.bool), total, 0)
