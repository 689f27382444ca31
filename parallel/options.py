"""The keyword arguments of `parallelize`, which explains them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Options:
    """As they were given, and so not yet checked."""

    ep: int | None = None
    schedule: str | None = None
    recompute: str | None = None
    local_batches: bool = False
    mp_policy: Any = None
    offload_policy: Any = None
    compile: bool = False
    fp8: bool | str = False
    blocks: Any = None
    experts: Any = None
    microbatches: int | None = None
    stages: int | Sequence[int] | None = None
    attention: str = "auto"
    sequence_parallel: bool = True
    lazy_logits: bool = True
    keep_matmuls: int = 0
    offload_inputs: bool = False
    slice_positions: int | None = None
    memory_limit: int | None = None
