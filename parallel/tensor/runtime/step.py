"""What a style does at run time, in a form that the compiler takes as one call."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any

import torch

from shardmesh.dtensor import DeviceMesh, dynamo

_keys: dict[Step, str] = {}
_steps: dict[str, Step] = {}


@dataclass(frozen=True)
class Step:
    """A function of tensors whose settings were fixed when the style was applied.

    Dynamo records a call by its key and does not look inside. AOTAutograd then runs it as eager code would, so
    compiled code issues the same collectives. Equal steps share a key, so like blocks share their compiled code.
    """

    mesh: DeviceMesh

    def __post_init__(self) -> None:
        key = _keys.setdefault(self, f"{type(self).__name__}{len(_keys)}")
        _steps[key] = self
        self.__dict__["key"] = key

    def run(self, *arguments: Any, **unused: Any) -> torch.Tensor:
        raise NotImplementedError

    def __call__(self, *arguments: Any) -> torch.Tensor:
        if torch.compiler.is_dynamo_compiling():
            return _run_step(self.key, *arguments)  # type: ignore[attr-defined]
        return self.run(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        # A key means nothing in another process.
        return type(self), tuple(getattr(self, field.name) for field in fields(self))


def step_of(key: str) -> Step:
    return _steps[key]


@dynamo.allow_in_graph
def _run_step(key: str, *arguments: Any) -> torch.Tensor:
    return _steps[key].run(*arguments)
