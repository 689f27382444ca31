"""Lays a parameter's gradient and state out as the parameter is, so that their local tensors correspond."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from shardmesh.dtensor import DTensor
from shardmesh.dtensor.layout import Layout
from shardmesh.dtensor.tensor import moved, wrap


def fitted(tensor: Tensor, parameter: Tensor) -> Tensor:
    """Communicates only if `tensor` is a DTensor with other placements. A plain tensor is taken as the whole."""
    if not isinstance(parameter, DTensor):
        tensor = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    elif isinstance(tensor, DTensor) and tensor._layout is parameter._layout:
        return tensor
    elif isinstance(tensor, DTensor) and tensor.device_mesh == parameter.device_mesh:
        tensor = moved(tensor, parameter._layout)
    else:
        whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        tensor = moved(wrap(whole, Layout.whole(parameter.device_mesh, whole)), parameter._layout)
    return tensor if tensor.dtype == parameter.dtype else tensor.to(parameter.dtype)


def fitted_state(state: dict[str, Any], name: str, parameter: Tensor) -> Tensor:
    """Zeros at first. `load_state_dict` may have left a whole tensor."""
    state[name] = fitted(state[name], parameter) if name in state else torch.zeros_like(parameter)
    return state[name]
