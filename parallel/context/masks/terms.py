"""A table over pairs of positions as a pointwise expression, whose leaves each follow only one of the two."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor


class Term(NamedTuple):
    """A pointwise function, with terms, tensors and other values as its arguments."""

    function: Callable[..., Tensor]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def name(self) -> str:
        return self.function.__name__.strip("_")


def parts_of(term: Term) -> tuple[Any, ...]:
    return (*term.args, *term.kwargs.values())


def leaves(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Term):
        for part in parts_of(value):
            yield from leaves(part)


def with_leaves(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Scalars stay as they are, since they take another part in type promotion."""
    if isinstance(value, Term):
        args = tuple(with_leaves(change, part) for part in value.args)
        return Term(value.function, args, {name: with_leaves(change, part) for name, part in value.kwargs.items()})
    return change(value) if isinstance(value, Tensor) and value.ndim else value


def evaluated(value: Any, known: dict[int, Tensor] | None = None) -> Any:
    """`known` has the values of some terms, by their ids."""
    if not isinstance(value, Term):
        return value
    if known and id(value) in known:
        return known[id(value)]
    kwargs = {name: evaluated(part, known) for name, part in value.kwargs.items()}
    return value.function(*(evaluated(part, known) for part in value.args), **kwargs)


def unexpanded(x: Tensor) -> Tensor:
    """With size 1 in each dim that only repeats."""
    return x[tuple(slice(None) if step else slice(1) for step in x.stride())]


def block_of(x: Tensor, index: tuple[slice, ...]) -> Tensor:
    """Those entries of a tensor that broadcasts, with a dim for each slice."""
    x = x[(None,) * (len(index) - x.ndim)]
    return x[tuple(part if size > 1 else slice(None) for part, size in zip(index, x.shape, strict=True))]
