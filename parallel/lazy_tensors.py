"""What the tensors that put off their values, logits and masks, have in common."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_FACTS = "shape dtype device ndim layout requires_grad grad_fn is_leaf is_cuda is_cpu is_meta is_nested is_sparse _base"
_QUESTIONS = """size dim ndimension numel nelement element_size is_floating_point is_complex is_inference get_device
    __len__ __hash__"""
NEED_NO_VALUES = {getattr(Tensor, name).__get__ for name in _FACTS.split()}
NEED_NO_VALUES |= {getattr(Tensor, name) for name in _QUESTIONS.split()} | {torch.is_floating_point, torch.numel}


def functions_named(names: str) -> set[Any]:
    """Torch's functions and methods of these names."""
    found = (getattr(owner, name, None) for name in names.split() for owner in (Tensor, torch, F))
    return set(filter(callable, found))
