"""Makes one global batch of DTensors from the rows that each rank has collated."""

from __future__ import annotations

import base64
import pickle
from collections.abc import Callable
from typing import Any

from torch import Tensor

from shardmesh.collectives import Group
from shardmesh.dtensor.nested import entries, is_per_row, rebuilt
from shardmesh.parallel.analysis.example import checksum
from shardmesh.parallel.errors import PlanError
from shardmesh.parallel.rows.axes import Axes

Collate = Callable[[list[Any]], Any]
Form = dict[str, Any]  # By path: the shape of a tensor's row, or a text that must be equal on all ranks.
_LIST, _NO_ROWS = "a list", "no rows"
_ADVICE = "give local_batches=True to the loader and to parallelize, and each rank passes a batch of its own"


def global_batch(batch: Any, samples: list[Any], count: int, collate: Collate, axes: Axes) -> Any:
    """`batch` is this rank's `samples` collated, or None if it has none of the `count`. It takes one exchange.

    A collator pads to the longest sample that it sees. Where ranks' shapes differ, they all collate again beside the
    longest samples, and so get the rows that one device would. If those do not then come out last and as they do alone,
    the collator reorders or draws, and each rank collates all the samples. `collate` must draw alike on all ranks.
    """
    group, rows = axes.data.group(), axes.rows_of_all(count)[axes.share]
    own = collated = len(rows)
    forms, mine = group.exchange(_form(batch, own) if own else None), slice(own)
    if any(form != forms[0] for form in forms) and not _fault([form for form in forms if form], shapes_too=False):
        longest = [sample for given in _exchanged(_longest(samples, forms, collate, group), group) for sample in given]
        batch, collated = collate([*samples, *longest]), own + len(longest)
        keeps_order = _contents(batch, collated, own) == _contents(collate(longest), len(longest), 0)
        forms = group.exchange(_form(batch, collated) if keeps_order else None)
        if None in forms:
            batch = collate([sample for given in _exchanged(samples, group) for sample in given])
            collated, mine = count, slice(rows.start, rows.stop)
            forms = group.exchange(_form(batch, count))
    if fault := _fault([form for form in forms if form is not None], shapes_too=True):
        raise PlanError(f"{fault}, so the ranks' rows cannot be joined into one batch; {_ADVICE}")

    def joined(value: Any, path: str) -> Any:
        if isinstance(value, Tensor):
            return axes.from_own_rows(value[mine], count)
        if forms[0][path] == _LIST:
            return type(value)(item for part in _exchanged(value[mine], group) for item in part)
        return value

    return _walked(joined, batch, collated)


def _walked(change: Callable[[Any, str], Any], value: Any, rows: int, path: str = "batch") -> Any:
    parts = None if path != "batch" and is_per_row(value, rows) else entries(value)
    if parts is None:
        return change(value, path)
    return rebuilt(value, {key: _walked(change, part, rows, f"{path}[{key!r}]") for key, part in parts.items()})


def _form(batch: Any, rows: int) -> Form:
    form: Form = {}

    def note(value: Any, path: str) -> Any:
        if isinstance(value, Tensor):
            form[path] = list(value.shape[1:]) if value.shape[:1] == (rows,) else _NO_ROWS
            form[f"the dtype of {path}"] = f"{value.dtype} in {value.ndim} dims"
        else:
            is_setting = isinstance(value, int | float | str | None)
            form[path] = _LIST if is_per_row(value, rows) else repr(value) if is_setting else _NO_ROWS
        return value

    _walked(note, batch, rows)
    return form


def _contents(batch: Any, rows: int, first: int) -> dict[str, Any]:
    """Equal for batches whose rows from `first` on are equal."""
    contents: dict[str, Any] = {}

    def note(value: Any, path: str) -> Any:
        if isinstance(value, Tensor) and value.ndim:
            contents[path] = checksum(value[first:])
        elif is_per_row(value, rows):
            contents[path] = repr(value[first:])
        return value

    _walked(note, batch, rows)
    return contents


def _fault(forms: list[Form], shapes_too: bool) -> str | None:
    for form in forms:
        for path in forms[0] | form:
            first, other = forms[0].get(path), form.get(path)
            if _NO_ROWS in (first, other):
                return f"{path} is no tensor or list with a row for each sample"
            if first != other and (shapes_too or not (isinstance(first, list) and isinstance(other, list))):
                return f"{path} is {first} on one rank and {other} on another"
    return None


def _longest(samples: list[Any], forms: list[Form | None], collate: Collate, group: Group) -> list[Any]:
    """For each size that this rank is the first to reach: a sample that has it. At least one comes from rank 0."""
    wanted = set()
    for path, shape in (forms[0] or {}).items():
        for dim in range(len(shape)) if isinstance(shape, list) else ():
            sizes = [form[path][dim] if form else -1 for form in forms]
            if sizes.index(max(sizes)) == group.rank and len(set(sizes) - {-1}) > 1:
                wanted.add((path, dim, max(sizes)))
    chosen = [] if wanted or group.rank else samples[:1]
    for sample in samples:
        if not wanted:
            break
        alone = _form(collate([sample]), 1)
        if reached := {(path, dim, size) for path, dim, size in wanted if alone[path][dim] == size}:
            wanted -= reached
            chosen.append(sample)
    return chosen


def _exchanged(value: Any, group: Group) -> list[Any]:
    return [
        pickle.loads(base64.b64decode(text)) for text in group.exchange(base64.b64encode(pickle.dumps(value)).decode())
    ]
