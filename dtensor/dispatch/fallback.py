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
    """An op had no rule for its inputs, so every rank gathered them whole. The result is right, but costly."""


class GatherError(RuntimeError):
    """What a `GatherWarning` becomes in strict mode."""


@contextlib.contextmanager
def strict(enabled: bool = True) -> Iterator[None]:
    """Make an op that has no rule raise `GatherError` before it gathers. `SHARDMESH_STRICT=1` does so for a job."""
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
