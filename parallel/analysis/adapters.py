"""peft's adapters that are switched off while the example runs, and may be switched on later."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


@contextmanager
def all_adapters_active(model: nn.Module) -> Iterator[None]:
    """So that each is split as the layer is that it adds to. peft's own switches would change `requires_grad`."""
    kind = getattr(sys.modules.get("peft.tuners.tuners_utils"), "BaseTunerLayer", ())
    layers: list[Any] = [x for x in model.modules() if isinstance(x, kind)]
    before = [(layer, layer._active_adapter, layer._disable_adapters) for layer in layers]
    for layer in layers:
        layer._active_adapter, layer._disable_adapters = layer._all_available_adapter_names(), False
    try:
        yield
    finally:
        for layer, active, is_disabled in before:
            layer._active_adapter, layer._disable_adapters = active, is_disabled
