"""Every private name of torch that this package uses."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

#: What `load_state_dict` returns.
IncompatibleKeys = nn.modules.module._IncompatibleKeys


def convert_tensors(module: nn.Module, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Replace every parameter and buffer as `to` does, so that wrappers such as FSDP follow."""
    module._apply(convert)


def put_tensor(module: nn.Module, name: str, tensor: torch.Tensor) -> None:
    """Put a tensor back in a module's table, past the hooks and checks of `setattr`."""
    table: dict[str, Any] = module._parameters if isinstance(tensor, nn.Parameter) else module._buffers
    table[name] = tensor
