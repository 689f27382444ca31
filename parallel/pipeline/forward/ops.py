"""Runs a torch function on staged tensors: on blanks on every rank, and on values on the latest operand's stage."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from shardmesh.dtensor.dynamo import never_compile
from shardmesh.dtensor.nested import found, mapped
from shardmesh.dtensor.torch_private import pytree, version_of
from shardmesh.parallel import torch_private as private
from shardmesh.parallel.errors import PlanError
from shardmesh.parallel.pipeline.forward.blanks import Blank, Form, computed_from, noting
from shardmesh.parallel.pipeline.forward.line import Line
from shardmesh.parallel.pipeline.forward.staged import Staged
from shardmesh.parallel.rows.generators import fingerprints, own_generators


def methods(names: str) -> set[Any]:
    return {getattr(owner, name) for name in names.split() for owner in (Tensor, torch) if hasattr(owner, name)}


def getters(names: str) -> set[Any]:
    return {getattr(Tensor, name).__get__ for name in names.split()}


def setters(names: str) -> set[Any]:
    return {getattr(Tensor, name).__set__ for name in names.split()}


_FACTS = methods(
    """size dim ndimension numel nelement element_size stride is_contiguous is_floating_point is_complex is_inference
    is_conj is_neg get_device storage_offset __len__ __hash__ __dir__"""
)
_VIEWS = getters("T mT H mH data real imag")
# These read nothing but the shape, dtype or device of their first tensor, or of their second.
_LIKE_FIRST = methods("new_zeros new_ones new_full new_empty new_tensor new")
_LIKE_SECOND = methods("to type_as view_as expand_as reshape_as")
_INDEXING = methods("__getitem__ __setitem__")
_NEED_ALL_VALUES = methods("numpy __array__ __dlpack__ __reduce_ex__ __deepcopy__")
_REFUSED = methods("data_ptr untyped_storage") | getters("grad") | setters("data")
ADVICE = "In a pipeline, pass what changes a module's outputs as an argument, or keep it in a bool or an int"
_ERRORS = {kind.__name__: kind for kind in (ValueError, IndexError, TypeError, NotImplementedError, PlanError)}


def needs_no_values(function: Any) -> bool:
    is_attribute = getattr(function, "__name__", "") == "__get__"
    return function in _FACTS or (is_attribute and function not in _VIEWS and function not in _REFUSED)


@never_compile
def torch_function(cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    kwargs = kwargs or {}
    if needs_no_values(function) and args:
        return function(args[0].blank, *args[1:], **kwargs)
    if function in _LIKE_FIRST and isinstance(args[0], Staged):
        return function(_example(args[0]), *args[1:], **kwargs)
    if function in _LIKE_SECOND and args[1:] and isinstance(args[1], Staged):
        return function(args[0], _example(args[1]), *args[2:], **kwargs)
    if function in _REFUSED or (getattr(function, "__module__", None) or "").startswith("torch.distributed"):
        raise PlanError(f"{_name(function)} needs a tensor that this rank has; give it x.full_tensor() on all ranks")
    if function in _NEED_ALL_VALUES or function in (Tensor.backward, torch.autograd.backward, torch.autograd.grad):
        args, kwargs = mapped(Staged.full_tensor, (args, kwargs), Staged)
        return function(*args, **kwargs)
    return run(function, mapped(_with_plain_bounds, args, slice) if function in _INDEXING else args, kwargs)


Staged.__torch_function__ = classmethod(torch_function)  # type: ignore[assignment]


def _with_plain_bounds(span: slice) -> slice:
    return slice(*(x.__index__() if isinstance(x, Staged) else x for x in (span.start, span.stop, span.step)))


def _example(x: Staged) -> Tensor:
    return torch.empty((), dtype=x.blank.dtype, device=x.blank.device).expand(x.blank.shape)


def _name(function: Any) -> str:
    return getattr(getattr(function, "__self__", None), "__name__", None) or getattr(
        function, "__name__", repr(function)
    )


def run(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    given = list({id(x): x for x in found((args, kwargs))}.values())
    staged = [x for x in given if isinstance(x, Staged)]
    if not staged or staged[0].line.is_on_stage or any(isinstance(x, Blank) for x in given):
        raise PlanError(
            f"{_name(function)} got a tensor of a pipeline stage by a way that the other stages cannot follow, such as "
            "a global variable; pass it to the module as an argument"
        )
    line = staged[0].line
    with line.travelling():
        return _Op(line, function, (args, kwargs), given, max(line.trip.floor, *(x.stage for x in staged))).run()


class _Op:
    def __init__(self, line: Line, function: Any, arguments: Any, given: list[Tensor], stage: int) -> None:
        self.line, self.function, self.arguments, self.given, self.stage = line, function, arguments, given, stage
        self.here = line.bring(given, stage)

    def _call(self, tensors: Sequence[Any]) -> Any:
        by_id = {id(old): new for old, new in zip(self.given, tensors, strict=True)}
        args, kwargs = mapped(lambda x: by_id[id(x)], self.arguments)
        name = getattr(self.function, "__name__", "")
        is_method = args and getattr(Tensor, name, None) is self.function  # A DTensor has its own `tolist`.
        return (getattr(type(args[0]), name, self.function) if is_method else self.function)(*args, **kwargs)

    def _compute(self) -> Any:
        with ExitStack() as stack:
            for mode in self.line.trip.value_modes:
                stack.enter_context(mode)
            return self._call([x.value for x in self.here])

    def run(self) -> Any:
        line, blanks = self.line, [x.blank for x in self.here]
        before = [blank.memory.writes for blank in blanks]
        try:
            with noting(0 if line.mail.is_dry else None) as notes:
                result = self._call(blanks)
        except Exception:  # It needs values, or it is wrong, which its own stage will say better.
            return self._with_numbers()
        written = [at for at, blank in enumerate(blanks) if blank.memory.writes != before[at]]
        values: list[Any] = [None] * len(found(result))
        if line.holds(self.stage):
            for at in (at for at in written if not isinstance(self.given[at], Staged)):
                self.here[at].value = self.here[at].value.clone()
            with line.on_stage(self.stage, notes.draws):
                values = found(real := self._compute())
                if not notes.was_asked:
                    require_as_due(_name(self.function), values, [Form.of(x) for x in found(result)])
            result = result if values else real
        else:
            line.keep_up(notes.draws)
        made = self._staged(found(result), values)
        for at in written:
            _pass_write_on(line, self.given[at], self.here[at])
        return mapped(lambda x: made[id(x)], result)

    def _staged(self, blanks: list[Any], values: list[Any]) -> dict[int, Tensor]:
        made = {id(x.blank): old for x, old in zip(self.here, self.given, strict=True)}
        for blank, value in zip(blanks, values, strict=True):
            if id(blank) not in made:
                own = blank if isinstance(blank, Blank) else Form.of(blank).blank()
                made[id(blank)] = new = Staged.of(self.line, own, self.stage, value)
                new.viewed = next((x for x in self.here if x.blank.memory is own.memory), None)
            elif getattr(old := made[id(blank)], "blank", None) is blank and value is not None:
                old.value = value  # type: ignore[attr-defined]  # Where a blank is contiguous, its value need not be.
        return made

    def _with_numbers(self) -> Any:
        """An operand such as a single index is often all that it needs. If all stages have that, it is a usual op."""
        is_number = [
            at and isinstance(x, Staged) and x.numel() == 1 and not x.requires_grad for at, x in enumerate(self.given)
        ]
        if not any(is_number):
            return self._as_told()
        return self._call([self.line.deliver(x) if it else x for x, it in zip(self.given, is_number, strict=True)])  # type: ignore[arg-type]

    def _as_told(self) -> Any:
        """The stage tells the others what came out, so they wait for it."""
        line, key, values = self.line, self.line.trip.key(), None
        line.mail.note((self.stage, _name(self.function)))
        line.trip.waited_for = f"the result of {_name(self.function)}"
        if line.holds(self.stage):
            told, values = self._tell(key)
        else:
            what = f"the result of {_name(self.function)} on stage {self.stage}"
            told = line.mail.receive(self.stage % line.group.size, key, what).body
            if "error" in told:
                raise _ERRORS.get(told["error"], RuntimeError)(told["text"])
            line.keep_up(told["draws"])
        leaves = told["leaves"]
        forms = {at: _form(leaf, line.mail.device) for at, leaf in enumerate(leaves) if isinstance(leaf, dict)}
        blanks = computed_from(list(forms.values()), [x.blank for x in self.here])
        for at, blank in zip(forms, blanks, strict=True):
            leaves[at] = Staged.of(line, blank, self.stage, values and values[at])
        return pytree.tree_unflatten(leaves, pytree.treespec_loads(told["structure"]))

    def _tell(self, key: str) -> tuple[dict[str, Any], list[Any]]:
        line, device = self.line, self.line.mail.device
        before = fingerprints(device)
        try:
            with line.on_stage(self.stage, False), own_generators(device, f"stage {self.stage}", is_sure_to_draw=False):
                versions = [version_of(x.value) for x in self.here]
                values, structure = pytree.tree_flatten(self._compute())
                if versions != [version_of(x.value) for x in self.here]:
                    raise PlanError(
                        f"{_name(self.function)} writes in place and cannot run without values, so the other stages "
                        "cannot follow it; call it inside a block, or let it return a new tensor"
                    )
            leaves = [_described(x) if isinstance(x, Tensor) else x for x in values]
            told = {
                "leaves": leaves,
                "structure": pytree.treespec_dumps(structure),
                "draws": fingerprints(device) != before,
            }
            told = json.loads(json.dumps(told))
        except Exception as error:
            for peer in line.mail.peers:
                line.mail.send(peer, key, {"error": type(error).__name__, "text": f"on stage {self.stage}: {error}"})
            raise
        for peer in line.mail.peers:
            line.mail.send(peer, key, told)
        return told, values


def _described(x: Tensor) -> dict[str, Any]:
    dtype = str(x.dtype).removeprefix("torch.")
    return {"shape": x.shape, "stride": x.stride(), "dtype": dtype, "on_host": x.is_cpu, "tracks": x.requires_grad}


def _form(described: dict[str, Any], device: torch.device) -> Form:
    shape, stride, dtype = tuple(described["shape"]), tuple(described["stride"]), getattr(torch, described["dtype"])
    return Form(shape, stride, dtype, torch.device("cpu") if described["on_host"] else device, described["tracks"])


def require_as_due(name: str, values: list[Tensor], forms: Sequence[Form]) -> None:
    """The other stages have gone on with these forms."""
    with private.without_subclass_functions():
        got = [(tuple(x.shape), x.dtype, x.requires_grad) for x in values]
    due = [(form.shape, form.dtype, form.requires_grad) for form in forms]
    if len(got) != len(due) or any(a[:2] != b[:2] or a[2] > b[2] for a, b in zip(got, due, strict=True)):
        raise PlanError(
            f"{name} gave tensors with the shapes, dtypes and requires_grad {got}, where a run without values gave "
            f"{due}. {ADVICE}"
        )


def _pass_write_on(line: Line, given: Tensor, here: Staged) -> None:
    """The write was to a copy. Its original moves to that stage, or if others share its memory, gets it sent back."""
    if not isinstance(given, Staged):
        given.copy_(line.deliver(here))
        return
    if (origin := here.blank.memory.origin) is None:
        return
    original, copy, memory = origin.original(), origin.copy(), origin.blank.memory
    if memory.holders == 1 and not memory.is_weight and memory.origin is None:
        here.blank.memory.origin = None
        if original is not None:
            vars(original).update(blank=copy.blank, stage=copy.stage, value=copy.value, copies={})
        return
    pair = [Staged.of(line, origin.blank, origin.stage, origin.value), copy]
    _Op(line, Tensor.copy_, (pair, {}), pair, origin.stage).run()
