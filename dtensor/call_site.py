"""Finds the user's line that led to an op."""

from __future__ import annotations

import os
import sys
from types import FrameType
from typing import NamedTuple

import torch

_TORCH = os.path.dirname(torch.__file__) + os.sep


class CallSite(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file


def call_site() -> CallSite:
    """The innermost frame outside torch and shardmesh. Autograd's own threads have none."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        file = frame.f_code.co_filename
        if not file.startswith(_TORCH) and not frame.f_globals.get("__name__", "").startswith("shardmesh."):
            return CallSite(file, frame.f_lineno)
        frame = frame.f_back
    return CallSite("the backward pass", 0)


def is_called_by_engine() -> bool:
    """In a backward pass: whether this op is autograd's or shardmesh's, and not a hook's or a recomputation's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__", "").startswith("shardmesh.dtensor."):
        frame = frame.f_back
    return frame is None or frame.f_globals.get("__name__", "").startswith(("shardmesh.", "torch.autograd.graph"))
