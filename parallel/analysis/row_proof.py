"""Traces one call of a module on a few rows, and says whether ranks may make that call on their own rows."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch

from shardmesh.dtensor.nested import found
from shardmesh.parallel import torch_private as private
from shardmesh.parallel.analysis.contents import Contents
from shardmesh.parallel.analysis.example import seeded_generators
from shardmesh.parallel.analysis.row_runs import Question, Run
from shardmesh.parallel.analysis.rows import NotRowWise, RowPropagator, Rows
from shardmesh.parallel.analysis.trace import Op, Value, bases_of

_PUTS_BACK = frozenset({"index_put", "index_add", "index_copy", "scatter_add"})
_OPERANDS = (Value, int, float)
_MANY_TOKENS, _MOST_ROWS = 1 << 14, 1 << 12
# Torch chooses among these by the strides, which differ where a dim has size 1.
_SAME_WORK = {"clone": [], "_unsafe_view": [], "bmm": ["mm"], "mv": ["mm"], "addmm": ["mm", "add"]}


class Output(NamedTuple):
    """A tensor that a call returns, or that its arguments hold afterwards."""

    rows: Rows | None
    dim_order: list[int]


@dataclass(frozen=True)
class Proof:
    """What is known of a call that treats each row by itself.

    Attributes:
        outputs: One for each of the `Contents.places` in the call's arguments and result afterwards.
        written: The places of the arguments that it changes in place.
        draws: Whether it draws random numbers.
        attends: How often it calls attention across its rows, which are then positions.
        leaves_a_mark: Whether it changes a buffer, or anything else that the module holds.
    """

    outputs: tuple[Output, ...]
    written: frozenset[int]
    draws: bool
    attends: int
    leaves_a_mark: bool


def prove(question: Question) -> Proof | str:
    """The proof, or what the module does instead. All ranks get the same answer."""
    run = partial(Run, question, with_gradients=torch.is_grad_enabled())
    try:
        with private.without_modes(), seeded_generators(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            two, proof, reads_counts = _path(question, run, None)
            # A rank's own rows may send it down either side of a router's branch.
            for any_picked in (False, True) if reads_counts else ():
                other, its_proof, _ = _path(question, run, any_picked)
                if (_dense_work(other), other.numbers) != (_dense_work(two), two.numbers):
                    raise NotRowWise("branches on a value that depends on all the rows")
                proof = replace(proof, written=proof.written | its_proof.written, draws=proof.draws or its_proof.draws)
            if question.may_get_one_row and not _is_alike(run(1), two):
                raise NotRowWise("runs other ops for one row than for several")
            return proof
    except NotRowWise as error:
        return f"it {error}"
    except Exception as error:  # The module is the user's, and may refuse other sizes or `meta` in any way.
        return f"it could not be traced on a few rows ({type(error).__name__}: {error})".splitlines()[0]


def _path(question: Question, run: Callable[..., Run], any_picked: bool | None) -> tuple[Run, Proof, bool]:
    """For one path through the module: its run on two rows, its proof, and whether it asks which experts got tokens."""
    two = run(2, any_picked=any_picked)
    for count in question.lengths or [_many_rows(question)]:
        many = run(count, any_picked=any_picked, most_ops=len(two.trace.ops))
        propagator = RowPropagator({x: rows for x, rows in zip(two.inputs, question.rows, strict=True) if rows}, count)
        propagator.follow_all(two.trace.ops, many.trace.ops, _needed(two))
        proof = _proof(propagator.rows, two)
        if two.numbers != many.numbers:
            raise NotRowWise("keeps or returns a number that depends on the rows")
    return two, proof, propagator.reads_counts


def _many_rows(question: Question) -> int:
    """An odd number that passes the thresholds in a module's code, such as a fixed capacity, and still traces fast."""
    tensors = zip(Contents(question.arguments).tensors, question.rows, strict=True)
    tokens = next((x.shape[: max(x.ndim - 1, 2 - x.is_floating_point())].numel() for x, rows in tensors if rows), 0)
    return min(max(_MANY_TOKENS * question.count // max(tokens, 1), 2), _MOST_ROWS) | 1


def _proof(rows: dict[Value, Rows], two: Run) -> Proof:
    ops = two.trace.ops
    if not two.trace.kept.isdisjoint(rows):
        raise NotRowWise("keeps a value that it computed from its rows")
    if any(x in rows or x.requires_grad for x in two.trace.watched):
        raise NotRowWise("reads the values of a tensor, or hooks its gradient")
    if any(x.requires_grad and not (x.maker or x.parameter or x in two.inputs) for op in ops for x in op.inputs):
        raise NotRowWise("uses a tensor with a gradient that is no argument and no parameter")
    outputs = tuple(Output(_returned(rows.get(value)), order) for value, order in two.outputs)
    written = {base for op in ops if op.written for base in (op.written, *bases_of(op.written))}
    places = frozenset(at for at, value in enumerate(two.inputs) if value in written)
    is_marked = any(x.maker for x in two.trace.kept) or any(not (x.maker or x in two.inputs) for x in written)
    draws = any(op.is_random for op in ops)
    return Proof(outputs, places, draws, len(_attention_in(two)), is_marked or two.changes_numbers)


def _needed(run: Run) -> set[Op]:
    """The others' results are at most asked for their shapes."""
    values, ops = {value for value, _ in run.outputs} | run.trace.kept | run.trace.watched, set()
    for op in reversed(run.trace.ops):
        if op.written or op.is_random or not op.outputs or not values.isdisjoint(op.outputs) or op.name == "nonzero":
            values.update(op.inputs)
            ops.add(op)
    return ops


def _dense_work(run: Run) -> list[Any]:
    """The ops behind the results, apart from work on picked tokens, which is all that a rank with none may skip."""
    values, work = {value for value, _ in run.outputs}, []
    for op in reversed(run.trace.ops):
        if values.isdisjoint((*op.outputs, *(bases_of(op.written) if op.written else ()))):
            continue
        if op.name in _PUTS_BACK:
            values.add(op.inputs[0])
        else:
            values.update(op.inputs)
            work.append((op.func, [x.parameter if isinstance(x, Value) else x for x in found(op.arguments, _OPERANDS)]))
    return work


def _returned(rows: Rows | None) -> Rows | None:
    if rows is not None and (rows.target is not None or not isinstance(rows.order, int | None)):
        raise NotRowWise("returns a value that depends on all the rows")
    return rows and Rows(rows.dim, rows.order or 1)


def _is_alike(one: Run, two: Run) -> bool:
    def work(ops: list[Op]) -> Counter[str]:
        return Counter(name for op in ops if not op.func.is_view for name in _SAME_WORK.get(op.name, [op.name]))

    dims = [[len(value.shape) for value, _ in run.outputs] for run in (one, two)]
    return (
        dims[0] == dims[1] and work(one.trace.ops) == work(two.trace.ops) and _attention_in(one) == _attention_in(two)
    )


def _attention_in(run: Run) -> list[str]:
    return [op.arguments["settings"] for op in run.trace.ops if op.name == "attention_across_positions"]
