"""Reports an op that has no rule, and so is gathered and run whole."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Iterator

from shardmesh.dtensor.call_site import CallSite, call_site
from shardmesh.dtensor.torch_private import Op

_strict = os.environ.get("SHARDMESH_STRICT", "0") not in ("", "0")
_reported: set[tuple[Op, CallSite]] = set()


class GatherWarning(UserWarning):
    """An op had no rule for its inputs, so every rank gathered them whole. The result is right, but costly.

    Example:
        >>> import warnings
        >>> x = distribute_tensor(torch.arange(5.0), mesh, [Shard(0)])
        >>> with warnings.catch_warnings(record=True) as caught:
        ...     warnings.simplefilter("always", GatherWarning)
        ...     print(x.median().item())
        2.0
        >>> print(caught[0].message)
        aten.median.default has no sharding rule for these inputs, so each rank gathers them whole, ...
    """


class GatherError(RuntimeError):
    """An op had no rule for its inputs, and `strict` forbids gathering them. Without it, this is a `GatherWarning`.

    Example:
        >>> x = distribute_tensor(torch.arange(5.0), mesh, [Shard(0)])
        >>> try:
        ...     with strict():
        ...         x.median()
        ... except GatherError as error:
        ...     print(error)
        aten.median.default has no sharding rule for these inputs, so each rank gathers them whole, ...
    """


@contextlib.contextmanager
def strict(enabled: bool = True) -> Iterator[None]:
    """Make an op that has no rule raise `GatherError` before it gathers. `SHARDMESH_STRICT=1` does so for a job.

    Example:
        >>> x = distribute_tensor(torch.arange(5.0), mesh, [Shard(0)])
        >>> with strict():
        ...     print(x.mean().item())  # It has a rule.
        ...     with strict(False):  # Allow one gather, which warns.
        ...         print(x.median().item())
        2.0
        2.0
    """
    global _strict
    before, _strict = _strict, enabled
    try:
        yield
    finally:
        _strict = before


def _describe(op: Op, nbytes: int, site: CallSite) -> str:
    return (
        f"{op} has no sharding rule for these inputs, so each rank gathers them whole, receiving {nbytes:,} bytes, "
        f"at {site}. Give it a rule with shardmesh.dtensor.rule, or redistribute its inputs to Replicate() yourself."
    )


def refuse_if_strict(op: Op, nbytes: int) -> None:
    if _strict:
        raise GatherError(_describe(op, nbytes, call_site()))


def warn_once(op: Op, nbytes: int) -> None:
    site = call_site()
    if (op, site) not in _reported:
        _reported.add((op, site))
        warnings.warn_explicit(_describe(op, nbytes, site), GatherWarning, site.file, site.line)
