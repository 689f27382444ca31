"""Tries the guesses at a call's rows or positions in turn, and remembers what each trace proved."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from shardmesh.parallel import torch_private as private
from shardmesh.parallel.analysis.contents import Contents
from shardmesh.parallel.analysis.row_proof import Output, Proof, prove
from shardmesh.parallel.analysis.row_runs import Question
from shardmesh.parallel.analysis.rows import Rows
from shardmesh.parallel.analysis.taps import is_recorder
from shardmesh.parallel.rows import levels
from shardmesh.parallel.rows.axes import Axes
from shardmesh.parallel.rows.border import Border
from shardmesh.parallel.rows.guesses import Guess, guesses
from shardmesh.parallel.rows.scope import Program, running
from shardmesh.parallel.tensor.safeguards.hooks import has_users_hooks

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
HOOKED = "a module inside it has a hook, which must see global shapes"
NO_ROWS = "its arguments have no rows to split"
NO_POSITIONS = "its arguments have no positions to split"
_MOST_PROOFS = 64


class Proofs:
    """Those of one module. Each kind of call is traced once."""

    def __init__(self, module: nn.Module, program: Program) -> None:
        self.module, self.program = module, program
        self._known: dict[Any, Proof | str] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Proofs, (self.module, self.program)

    def first(
        self, contents: Contents, arguments: Arguments, axes: Axes, is_block: bool
    ) -> tuple[Guess | None, Proof | str]:
        """A proven guess, or the reason why the likeliest fails."""
        reasons = []
        for guess in guesses(contents.tensors, axes, is_block):
            fewest = min(sizes := Border.of(axes, guess.count).sizes)
            proof = self._by_token(guess, contents, arguments) or self.of(guess, contents, arguments, sizes)
            if isinstance(proof, Proof) and (fewest or not proof.attends):
                return guess, proof
            reason = proof if isinstance(proof, str) else "it attends over so few positions that a rank has none"
            reasons.append(re.sub(r"\brow(?=s?\b)", "position", reason) if guess.are_positions else reason)
        return None, next(iter(reasons), NO_POSITIONS if axes.splits_positions else NO_ROWS)

    def _by_token(self, guess: Guess, contents: Contents, arguments: Arguments) -> Proof | None:
        """In a flat list of tokens a rank has some of each row. Code that takes each by itself need not know."""
        orders = {rows.order for rows in guess.rows if rows}
        if len(orders) != 1 or (order := orders.pop()) == 1:
            return None
        finer = Guess(guess.count * order, tuple([rows and Rows(rows.dim) for rows in guess.rows]))
        if not isinstance(proof := self.of(finer, contents, arguments), Proof):
            return None
        outputs = [Output(rows and Rows(rows.dim, rows.order * order), dims) for rows, dims in proof.outputs]
        return replace(proof, outputs=tuple(outputs))

    def of(self, guess: Guess, contents: Contents, arguments: Arguments, sizes: Sequence[int] = ()) -> Proof | str:
        """`sizes` are how many rows each rank would have."""
        modules, may_get_one_row = list(self.module.modules()), min(sizes, default=2) < 2
        lengths, kind = _lengths_to_trace(guess, sizes, modules, contents) if guess.are_positions else ((), None)
        key: Any = _facts(modules, contents), guess.rows, _sizes(contents.tensors, guess), may_get_one_row, kind
        exact = key, tuple([x.shape for x in contents.tensors])
        if (proof := self._known.get(key) or self._known.get(exact)) is not None:
            return proof
        if len(self._known) >= _MOST_PROOFS:
            del self._known[next(iter(self._known))]
        others = list(self.program.model.modules())
        with running(self.program, levels.in_trace(self.program, guess.are_positions)):
            proof = prove(Question(self.module, others, arguments, guess.rows, guess.count, may_get_one_row, lengths))
        # Where rows are flattened with a dim before them, their order is that dim's size.
        follows_sizes = isinstance(proof, Proof) and any(x.rows and x.rows.order > 1 for x in proof.outputs)
        self._known[exact if follows_sizes else key] = proof
        return proof


def is_hooked_inside(modules: list[nn.Module], but_for_recorders: bool = False) -> bool:
    """For a module, and then all those in it."""
    tables = (table for inner in modules[1:] for table in private.hook_tables(inner).values() if table)
    if but_for_recorders:
        tables = ({key: hook for key, hook in table.items() if not is_recorder(hook)} for table in tables)
    return (len(modules) > 1 and has_users_hooks(private.GLOBAL_HOOK_TABLES.values())) or has_users_hooks(tables)


def _lengths_to_trace(
    guess: Guess, sizes: Sequence[int], modules: list[nn.Module], contents: Contents
) -> tuple[tuple[int, ...], Any]:
    """Those, and what other calls must share with this one for the same proof.

    One is past any threshold that the row is past. The row's own, and a rank's, may be compared with a number at hand.
    """
    held = [vars(each) for inner in modules for each in (inner, vars(inner).get("config")) if hasattr(each, "__dict__")]
    whole = [x for x, rows in zip(contents.tensors, guess.rows, strict=True) if rows is None]
    whole += [x for inner in modules for x in inner._buffers.values() if x is not None]
    numbers = [*contents.numbers, *(x for table in held for x in table.values()), *(n for x in whole for n in x.shape)]
    numbers = [x for x in numbers if type(x) is int]
    own = sorted({size for size in sizes if size > 2 and size in numbers})
    matches = [tuple([x == length for x in numbers]) for length in (guess.count, *own)]
    longer = (1 << max(guess.count.bit_length(), 10)) + 1
    return (longer, *[guess.count] * (guess.count > 2), *own), (longer, *matches)


def _facts(modules: list[nn.Module], contents: Contents) -> tuple[Any, ...]:
    """What the path through a module's code may depend on, apart from sizes."""
    flags = [bool(value) for inner in modules for value in vars(inner).values() if type(value) in (bool, int, float)]
    kinds = [(x.dtype.is_floating_point, x.requires_grad) for x in contents.tensors]
    return len(modules), tuple(flags), tuple(contents.form), tuple(kinds), torch.is_grad_enabled()


def _sizes(tensors: list[Tensor], guess: Guess) -> tuple[tuple[int, ...], ...]:
    """For each dim of each tensor, whether a row has none of it, one entry or more."""
    return tuple(
        tuple([min(size // guess.count if rows and dim == rows.dim else size, 2) for dim, size in enumerate(x.shape)])
        for x, rows in zip(tensors, guess.rows, strict=True)
    )
