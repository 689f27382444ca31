"""Knows peft's models without importing peft."""

import sys

from torch import nn


def is_adapted(model: nn.Module) -> bool:
    peft = sys.modules.get("peft")
    return peft is not None and isinstance(model, peft.PeftModel)
