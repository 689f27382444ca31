"""The kernels that transformers' `from_pretrained` puts in a model's norms, activations and rotary tables on a GPU.

They work on raw memory, so a trace cannot see what they combine, and they cannot take a DTensor. Each has a twin in
torch's ops, which the model goes back to.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


@contextmanager
def hub_kernels_switched_off(model: nn.Module) -> Iterator[None]:
    """For good, unless what is done inside fails."""
    users: list[Any] = [x for x in model.modules() if hasattr(type(x), "use_kernels") and x.use_kernels]
    for user in users:
        user.use_kernels = False
    try:
        yield
    except Exception:
        for user in users:
            user.use_kernels = True
        raise
