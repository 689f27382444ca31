"""Runs a copy of a module on blanks, to learn what a call gives, and whether one stage can make it alone."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardmesh.dtensor.nested import found
from shardmesh.dtensor.propagation.schema import schema_of
from shardmesh.dtensor.torch_private import DispatchMode
from shardmesh.parallel.analysis.contents import Contents, replaced
from shardmesh.parallel.analysis.example import seeded_generators
from shardmesh.parallel.analysis.host_generators import python_digest
from shardmesh.parallel.analysis.taps import call_tapped
from shardmesh.parallel.analysis.trace import leaving_no_garbage, take_from_lists
from shardmesh.parallel.analysis.twin import bare_twin
from shardmesh.parallel.pipeline.forward.blanks import Blank, Form, Notes, computed_from, noting, without_values
from shardmesh.parallel.pipeline.forward.staged import Staged
from shardmesh.parallel.rows.proofs import Arguments

_MOST_KNOWN, _MOST_OPS, _MOST_ENTRIES = 1 << 13, 1 << 17, 1 << 20
_SETTINGS = frozenset({bool, int, float, str, Staged})


class Place(NamedTuple):
    """A tensor of a result: by its place among the call's tensors, and then among the new ones."""

    at: int


@dataclass(frozen=True)
class Outcome:
    """Of a call that leaves no mark but on its own buffers.

    Attributes:
        result: With a `Place` for each tensor.
        places: Those, as often as the result holds each.
        new: The tensors of the result that are no arguments.
        of_weights: The places among those of views of a parameter.
        numbers: Those that the result holds.
        buffers: The names of the buffers that it writes to.
        saves_written: Whether its backward pass needs one of those.
        has_cross_entropy: Whether it computes one.
    """

    result: Any
    places: tuple[int, ...]
    new: tuple[Form, ...]
    of_weights: frozenset[int]
    numbers: list[Any]
    buffers: tuple[str, ...]
    saves_written: bool
    draws: bool
    has_cross_entropy: bool


class Rehearsals:
    """Those of one model. Blocks that have run the same ops once share what is learnt for other sizes."""

    def __init__(self, model: nn.Module, dtype: torch.dtype | None, device: torch.device) -> None:
        self.model, self.dtype, self.device = model, dtype, device
        self._kinds: dict[Any, int | str] = {}
        self._outcomes: dict[Any, Outcome | str] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Rehearsals, (self.model, self.dtype, self.device)

    def outcome(self, modules: list[nn.Module], arguments: Arguments, contents: Contents) -> Outcome | str:
        """Of the first of these modules, which holds the rest; or why the stages must follow its own code."""
        module = modules[0]
        forms = [Form.of(x.blank if isinstance(x, Staged) else x) for x in contents.tensors]
        autocast = torch.is_autocast_enabled(self.device.type) and torch.get_autocast_dtype(self.device.type)
        kinds = tuple([(len(form.shape), form.dtype, form.requires_grad) for form in forms])
        key = module, _facts(modules), tuple(contents.form), kinds, autocast, torch.is_grad_enabled()
        sizes = tuple(forms), tuple(contents.numbers)
        if key not in self._kinds:
            outcome, ops = self._rehearse(module, arguments, forms, is_first=True)
            _remember(self._kinds, key, outcome if isinstance(outcome, str) else hash((type(module), key[2:], *ops)))
            _remember(self._outcomes, (self._kinds[key], sizes), outcome)
        if isinstance(kind := self._kinds[key], str):
            return kind
        if (kind, sizes) not in self._outcomes:
            _remember(self._outcomes, (kind, sizes), self._rehearse(module, arguments, forms, is_first=False)[0])
        return self._outcomes[kind, sizes]

    def _rehearse(
        self, module: nn.Module, arguments: Arguments, forms: list[Form], is_first: bool
    ) -> tuple[Outcome | str, list[Any]]:
        """A question about values is answered by zeros, and the first time by ones too. The results must not differ."""
        try:
            outcome, notes = self._run(module, arguments, forms, 0)
            if notes.was_asked and is_first:
                other, _ = self._run(module, arguments, forms, 1)
                if _shapes(other) != _shapes(outcome):
                    raise _LeavesMark("the shapes of its results depend on values")
                return _either(outcome, other), [id(module)]
            if notes.was_asked:
                return self._rehearse(module, arguments, forms, is_first=True)
        except _LeavesMark as reason:
            return str(reason), []
        except Exception as error:  # The module is the user's, and may refuse blanks in any way.
            return f"it could not be run without values ({type(error).__name__}: {error})".splitlines()[0], []
        return outcome, [repr(outcome), *((op, *shapes) for op, shapes in notes.ops)]

    def _run(self, module: nn.Module, arguments: Arguments, forms: list[Form], answer: int) -> tuple[Outcome, Notes]:
        was_caching, own, notes = torch.is_autocast_cache_enabled(), {}, Notes()
        torch.set_autocast_cache_enabled(False)
        try:
            with (
                seeded_generators(),
                warnings.catch_warnings(action="ignore"),
                leaving_no_garbage(),
                noting(answer) as notes,
            ):
                twin = bare_twin(module, self.model.modules(), self._weight, _buffer, is_for_shapes=True)
                own, seeded = dict(notes.made), python_digest()
                outcome = _call(twin, arguments, forms, notes)
                if python_digest() != seeded:
                    raise _LeavesMark("it draws from Python's or NumPy's generator")
                if sum(bool(x.memory.writes) and not x.memory.is_weight for x in own.values()) > len(outcome.buffers):
                    raise _LeavesMark("it writes to a tensor that is no buffer")
        finally:
            torch.set_autocast_cache_enabled(was_caching)
            kept = tuple(x for key, x in notes.made.items() if key not in own)
            take_from_lists(kept)
        if kept:
            raise _LeavesMark("it keeps a tensor")
        return outcome, notes

    def _weight(self, parameter: Tensor) -> Tensor:
        dtype = self.dtype if self.dtype and parameter.is_floating_point() else parameter.dtype
        stride = torch.empty(parameter.shape, device="meta").stride()
        blank = Form(tuple(parameter.shape), stride, dtype, self.device, False).blank()
        blank.memory.is_weight, blank._is_param = True, True  # type: ignore[attr-defined]
        return blank.requires_grad_(parameter.requires_grad)


class _LeavesMark(Exception):
    pass


def _remember(table: dict[Any, Any], key: Any, value: Any) -> None:
    if len(table) >= _MOST_KNOWN:
        del table[next(iter(table))]
    table[key] = value


def _facts(modules: list[nn.Module]) -> tuple[Any, ...]:
    """What a module's results may depend on, apart from its arguments. A float counts as zero or not."""
    values = [value for inner in modules for value in vars(inner).values() if type(value) in _SETTINGS]
    facts = [value != 0 if type(value) is float else Staged if type(value) is Staged else value for value in values]
    facts += [x is None for inner in modules for x in inner._buffers.values()]
    return *facts, *[x is not None and x.requires_grad for inner in modules for x in inner._parameters.values()]


def _buffer(x: Tensor) -> Tensor:
    if isinstance(x, Staged) or x.requires_grad:
        raise _LeavesMark("it holds a tensor that was computed before its call")
    return Form.of(x).blank()


def _shapes(outcome: Outcome) -> Any:
    return repr(outcome.result), [(form.shape, form.dtype) for form in outcome.new]


def _either(first: Outcome, second: Outcome) -> Outcome:
    """Of two with equal shapes."""
    return replace(
        second,
        new=tuple(a if a.requires_grad else b for a, b in zip(first.new, second.new, strict=True)),
        of_weights=first.of_weights | second.of_weights,
        buffers=tuple(dict.fromkeys(first.buffers + second.buffers)),
        saves_written=first.saves_written or second.saves_written,
        draws=first.draws or second.draws,
        has_cross_entropy=first.has_cross_entropy or second.has_cross_entropy,
    )


def _call(twin: nn.Module, arguments: Arguments, forms: list[Form], notes: Notes) -> Outcome:
    blanks = computed_from(forms, [])
    by_id = {id(x): blank for x, blank in zip(Contents(arguments).tensors, blanks, strict=True)}
    args, kwargs = replaced(lambda x: by_id[id(x)], arguments, in_place=False)
    before, (numbers, held) = Contents((args, kwargs)), _state(twin)
    with _AllBlank(notes):
        result = call_tapped(twin, twin.forward, *args, **kwargs)
    after, returned = Contents((args, kwargs)), Contents(result)
    is_same = (before.form, before.numbers, *map(id, before.tensors)) == (
        after.form,
        after.numbers,
        *map(id, after.tensors),
    )
    if not is_same or any(x.memory.writes for x in blanks):
        raise _LeavesMark("it writes to an argument")
    new_numbers, now_held = _state(twin)
    if list(map(id, now_held)) != list(map(id, held)):
        raise _LeavesMark("it keeps a tensor")
    if new_numbers != numbers:
        raise _LeavesMark("it keeps a number")
    places = {id(x): at for at, x in enumerate(blanks)}
    new = [x for x in returned.tensors if id(x) not in places]
    memories = [getattr(x, "memory", None) for x in new]
    if not before.containers.isdisjoint(returned.containers) or any(x.memory in memories for x in blanks):
        raise _LeavesMark("it returns a view of an argument, or a container that it was given")
    # Both often hang on a setting that is no part of a rehearsal's key, such as a rate.
    if returned.tensors and id(returned.tensors[0]) in places:
        raise _LeavesMark("it returns its argument")
    if any(isinstance(number, float) for number in returned.numbers):
        raise _LeavesMark("it returns a float")
    written = {name: x.memory for name, x in twin.named_buffers() if isinstance(x, Blank) and x.memory.writes}
    places |= {id(x): len(blanks) + at for at, x in enumerate(new)}
    return Outcome(
        replaced(lambda x: Place(places[id(x)]), result, in_place=False),
        tuple(places[id(x)] for x, _ in returned.places),
        tuple(map(Form.of, new)),
        frozenset(at for at, memory in enumerate(memories) if memory and memory.is_weight),
        returned.numbers,
        tuple(written),
        any(memory.is_overwritten and memory in notes.saved for memory in written.values()),
        notes.draws,
        any(schema_of(op).name.startswith("nll_loss") for op, _ in notes.ops),
    )


def _state(twin: nn.Module) -> tuple[str, list[Tensor]]:
    """The numbers and strings that its modules hold, and the tensors."""
    values = [list(vars(inner).values()) for inner in twin.modules()]
    return repr(found(values, (int, float, str))), found(values)


class _AllBlank(DispatchMode):
    """Small tensors that the module makes from nothing keep their values, until a blank is written into them."""

    def __init__(self, notes: Notes) -> None:
        super().__init__()
        self.notes = notes
        self.spoiled: dict[int, Any] = {}

    def _is_blank(self, x: Tensor) -> bool:
        return isinstance(x, Blank | nn.Parameter) or id(x.untyped_storage()) in self.spoiled

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, schema = kwargs or {}, schema_of(op)
        if len(self.notes.ops) > _MOST_OPS:
            raise _LeavesMark("it loops on values")
        tensors = found((args, kwargs))
        is_large = not tensors and any(isinstance(x, list) and torch.Size(x).numel() > _MOST_ENTRIES for x in args[:1])
        if not (is_large or schema.draws or any(map(self._is_blank, tensors))):
            return op(*args, **kwargs)
        named = schema.named(args, kwargs)
        for x in found([named[name] for name in schema.written]):
            if not isinstance(x, Blank):
                self.spoiled[id(x.untyped_storage())] = x.untyped_storage()
        return without_values(op, args, kwargs)
