"""Out-of-place collectives as a pair of torch ops, so that a compiler can put work between start and wait.

A compiler reuses a buffer after the last op that names it, and takes each op's result for new memory. So the start
returns only a ticket and keeps the output to itself, and the wait names the input again and hands the output over.
The wait has all the arguments: if a compiler runs it a second time, it runs the whole collective.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardmesh.collectives.backends.base import Work
from shardmesh.collectives.backends.reductions import check_reduction
from shardmesh.collectives.group import Group, Sizes
from shardmesh.collectives.startup import group_named

_ARGUMENTS = "Tensor x, str kind, str group, SymInt[] shape, str op, int root, SymInt[]? sizes, SymInt[]? in_sizes"

_library = torch.library.Library("shardmesh", "FRAGMENT")
_library.define(f"start_collective({_ARGUMENTS}) -> Tensor", tags=(torch.Tag.flexible_layout,))
_library.define(f"wait_collective(Tensor ticket, {_ARGUMENTS}) -> Tensor", tags=(torch.Tag.flexible_layout,))

# By the address of the ticket: the ticket, the input, the output and the work.
_started: dict[int, tuple[Tensor, Tensor, Tensor, Work]] = {}


def run(
    x: Tensor,
    kind: str,
    group: Group,
    shape: Sequence[int],
    op: str,
    root: int,
    sizes: Sizes,
    in_sizes: Sizes,
    *,
    later: bool,
) -> tuple[Tensor, Work]:
    """Run one collective on a contiguous tensor, into a new one of the given shape."""
    out = x.new_empty(shape)
    # In the commonest two, the buffers fit by construction, so the host is spared the checks.
    if kind == "all_gather" and sizes is None:
        return out, group._run(kind, out, x.shape, None, (out, x, None), later)
    if kind == "reduce_scatter" and sizes is None:
        check_reduction(x.dtype, op)
        return out, group._run(kind, x, x.shape, op, (out, x, op, None), later)
    if kind == "all_gather":
        return out, group.all_gather(out, x, sizes, later)
    if kind == "reduce_scatter":
        return out, group.reduce_scatter(out, x, op, sizes, later)
    if kind == "all_reduce":
        return out, group._all_reduce_into(out, x, op, later)
    if kind == "all_to_all":
        return out, group.all_to_all(out, x, sizes, in_sizes, later)
    out.data.copy_(x.data)
    return out, group.broadcast(out, root, later)


def _start(x: Tensor, kind: str, group: str, *options: Any) -> Tensor:
    ticket = x.new_empty(1)
    out, work = run(x.contiguous(), kind, group_named(group), *options, later=True)
    _started[ticket.data_ptr()] = (ticket, x, out, work)
    return ticket


def _wait(ticket: Tensor, x: Tensor, kind: str, group: str, *options: Any) -> Tensor:
    if started := _started.pop(ticket.data_ptr(), None):
        _, read, out, work = started
        work.wait()
        # If the start was given a copy of its own, the compiler may have reused that memory while it was being sent.
        if read.data_ptr() == x.data_ptr() or not x.numel():
            return out
    return run(x.contiguous(), kind, group_named(group), *options, later=False)[0]


_library.impl("start_collective", _start, "CompositeExplicitAutograd")
_library.impl("wait_collective", _wait, "CompositeExplicitAutograd")
torch.library.register_fake("shardmesh::start_collective", lambda x, *_: x.new_empty(1), lib=_library)
torch.library.register_fake(
    "shardmesh::wait_collective", lambda ticket, x, kind, group, shape, *_: x.new_empty(shape), lib=_library
)

start_collective = torch.ops.shardmesh.start_collective.default
wait_collective = torch.ops.shardmesh.wait_collective.default
