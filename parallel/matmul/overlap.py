"""Gathers and reduce-scatters of positions that run under matmuls.

A *gathered* matrix has the ranks' rows one rank after another. The sliced ops hide their sizes from the compiler, so
that no length needs code of its own.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from shardmesh.collectives import Group, functional
from shardmesh.collectives.ops import start_collective, wait_collective
from shardmesh.collectives.startup import group_named
from shardmesh.parallel.matmul.cuts import slices
from shardmesh.parallel.matmul.ops import define, in_memory


class Transfer:
    """An "all_gather" or a summing "reduce_scatter" of a matrix's rows, which runs until its result is asked for."""

    def __init__(self, kind: str, x: Tensor, group: Group) -> None:
        self._result: Tensor | None = None
        if torch.is_grad_enabled():
            self._result = getattr(functional, kind)(x, group)
        else:
            self._arguments = in_memory(x), kind, group.name
            self._ticket = _start(*self._arguments)

    def result(self) -> Tensor:
        if self._result is None:
            self._result = _wait(self._ticket, *self._arguments)
            del self._ticket, self._arguments
        return self._result


def _in_full(x: Tensor, kind: str, name: str) -> tuple[Any, ...]:
    """The arguments of `start_collective`."""
    ranks = group_named(name).size
    rows = x.shape[0] * ranks if kind == "all_gather" else x.shape[0] // ranks
    return x, kind, name, [rows, x.shape[1]], "sum", 0, None, None


_start = define(
    "start_transfer(Tensor x, str kind, str group) -> Tensor",
    lambda *args: start_collective(*_in_full(*args)),
    lambda x, *_: x.new_empty(1),
)
_wait = define(
    "wait_transfer(Tensor ticket, Tensor x, str kind, str group) -> Tensor",
    lambda ticket, *args: wait_collective(ticket, *_in_full(*args)),
    lambda ticket, x, *args: x.new_empty(_in_full(x, *args)[3]),
)


def _gather_matmul(x: Tensor, matrices: list[Tensor], name: str, width: int) -> list[Tensor]:
    """The gathered `x` times each matrix, and last the gathered `x`, with its rows as `in_arrival_order` has them."""
    group, x = group_named(name), x.contiguous()
    ranks, whole = group.size, x.new_empty(group.size * len(x), x.shape[1])
    parts = slices(len(x), whole.nbytes, width, True)
    works = [group.all_gather(whole[ranks * part.start : ranks * part.stop], x[part], async_op=True) for part in parts]
    return multiply_arrivals(whole, matrices, name, width, works)


def multiply_arrivals(whole: Tensor, matrices: list[Tensor], name: str, width: int, works: Any = None) -> list[Tensor]:
    """The results of `gather_matmul`, from its last. With `works`, each slice of that is still on its way."""
    ranks, outs = group_named(name).size, [whole.new_empty(len(whole), matrix.shape[1]) for matrix in matrices]
    parts = slices(len(whole) // ranks, whole.nbytes, width, True)
    for at, part in enumerate(parts):
        if works:
            works[at].wait()
        piece = whole[ranks * part.start : ranks * part.stop]
        for out, matrix in zip(outs, matrices, strict=True):
            if len(parts) == 1:
                torch.mm(piece, matrix, out=out)
            else:
                torch.bmm(_by_rank(piece, ranks), matrix.expand(ranks, -1, -1), out=_by_rank(out, ranks)[:, part])
    return [*outs, whole]


def _in_arrival_order(x: Tensor, name: str, nbytes: int, width: int) -> Tensor:
    """A gathered matrix, with its rows in the order in which `gather_matmul` got those of `nbytes`."""
    ranks = group_named(name).size
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    for part in slices(len(x) // ranks, nbytes, width, True):
        _by_rank(out[ranks * part.start : ranks * part.stop], ranks).copy_(_by_rank(x, ranks)[:, part])
    return out


def _matmul_scatter(x: Tensor, matrix: Tensor, name: str, width: int) -> Tensor:
    """This rank's rows of the sum of the ranks' `x @ matrix`."""
    group = group_named(name)
    ranks, out, sent = group.size, x.new_empty(len(x) // group.size, matrix.shape[1]), []
    parts = slices(len(out), out.nbytes * ranks, width, False)
    for part in parts:
        if len(parts) == 1:
            term = torch.mm(x, matrix)
        else:
            term = torch.bmm(_by_rank(x, ranks)[:, part], matrix.expand(ranks, -1, -1))
        sent.append((term, group.reduce_scatter(out[part], term.flatten(0, -2), async_op=True)))
    for _, work in sent:
        work.wait()
    return out


def _by_rank(x: Tensor, ranks: int) -> Tensor:
    return x.unflatten(0, (ranks, len(x) // ranks))


def _fake_gather_matmul(x: Tensor, matrices: list[Tensor], name: str, width: int) -> list[Tensor]:
    return [x.new_empty(group_named(name).size * x.shape[0], each.shape[1]) for each in (*matrices, x)]


def _fake_matmul_scatter(x: Tensor, matrix: Tensor, name: str, width: int) -> Tensor:
    return x.new_empty(x.shape[0] // group_named(name).size, matrix.shape[1])


gather_matmul = define(
    "gather_matmul(Tensor x, Tensor[] matrices, str group, int width) -> Tensor[]", _gather_matmul, _fake_gather_matmul
)
matmul_scatter = define(
    "matmul_scatter(Tensor x, Tensor matrix, str group, int width) -> Tensor", _matmul_scatter, _fake_matmul_scatter
)
in_arrival_order = define(
    "in_arrival_order(Tensor x, str group, SymInt nbytes, int width) -> Tensor",
    _in_arrival_order,
    lambda x, *_: x.new_empty(x.shape),
)
