"""Torch's AdamW, for the parameters that Muon does not take."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from shardmesh.dtensor.tensor import local_of
from shardmesh.parallel.optim.fitting import fitted, fitted_state
from shardmesh.parallel.optim.settings import adamw_lr_of


def update_with_adamw(parameters: Sequence[Tensor], states: Mapping[Tensor, Any], group: dict[str, Any]) -> None:
    """One step, for parameters of one group that have gradients."""
    calls: dict[tuple[torch.device, bool], list[tuple[Tensor, ...]]] = defaultdict(list)
    for parameter in parameters:
        assert parameter.grad is not None
        state, device = states[parameter], parameter.device
        moments = [fitted_state(state, name, parameter) for name in ("exp_avg", "exp_avg_sq")]
        tensors = parameter, fitted(parameter.grad, parameter), *moments
        # The fused kernel counts on the parameter's device, and a load leaves the count on the host.
        count = state["step"] if "step" in state else torch.zeros((), dtype=torch.float32, device=device)
        state["step"] = count.to(device, torch.float32)
        calls[device, _can_fuse(tensors)].append((*tensors, state["step"]))
    decay = group["weight_decay"] if group["adamw_weight_decay"] is None else group["adamw_weight_decay"]
    for (device, is_fused), rows in calls.items():
        weights, gradients, means, squares, counts = map(list, zip(*rows, strict=True))
        lr = adamw_lr_of(group)
        stays_on_gpu = isinstance(lr, Tensor) and lr.is_cuda and lr.device == device and is_fused
        adamw(
            *(weights, gradients, means, squares, [], counts),
            fused=is_fused or None,
            has_complex=any(weight.is_complex() for weight in weights),
            amsgrad=False,
            beta1=group["adamw_betas"][0],
            beta2=group["adamw_betas"][1],
            lr=lr.reshape(()).float() if stays_on_gpu else float(lr),
            weight_decay=decay,
            eps=group["adamw_eps"],
            maximize=False,
        )


def _can_fuse(tensors: Sequence[Tensor]) -> bool:
    """The kernel walks the tensors' memory side by side. Shards lie as their global tensors do."""
    local = local_of(tensors[0])
    has_kernel = local.is_floating_point() and (local.is_cuda or local.is_cpu)
    return has_kernel and all(tensor.is_contiguous() for tensor in tensors)
