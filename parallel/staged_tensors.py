"""How code below `parallel/pipeline/` knows a tensor that only one stage of a pipeline has the values of."""

from typing import Any, TypeGuard

from torch import Tensor


class OnOneStage(Tensor):
    """It has its global shape, though it is no DTensor. All stages must make the same calls on it."""

    _has_no_memory = True  # So it cannot become another tensor's `data`.


def is_staged(x: Any) -> TypeGuard[Any]:
    return isinstance(x, OnOneStage)
