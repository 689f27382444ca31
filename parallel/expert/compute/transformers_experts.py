"""The experts that transformers registers: stacked MLPs whose attributes say how they are built."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shardmesh.parallel import torch_private as private
from shardmesh.parallel.compiling import fused
from shardmesh.parallel.expert.compute.batch import Batch
from shardmesh.parallel.expert.compute.grouped import GroupedLinear
from shardmesh.parallel.expert.compute.swiglu import swiglu

_MATRICES = ({"gate_up_proj", "down_proj"}, {"up_proj", "down_proj"})


def is_registered(module: nn.Module) -> bool:
    """A subclass with a forward of its own is not, and neither are quantized experts."""
    code = getattr(type(module).forward, "__code__", None)
    if code is None or not code.co_qualname.startswith("use_experts_implementation."):
        return False
    own = dict(module.named_parameters(recurse=False))
    matrices = {name for name in own if not (module.has_bias and name.endswith("_bias"))}
    return matrices in _MATRICES and all(x.is_floating_point() and x.itemsize > 1 for x in own.values())


@dataclass(frozen=True)
class StackedMlps:
    """The router's weight goes in before the second matmul, so that its gradient does not need that matmul's output."""

    linear: GroupedLinear

    def __call__(self, module: Any, batch: Batch) -> Tensor:
        own, out_dim = module._parameters, 2 if module.is_transposed else 1
        up, has_norm = "up_proj" if "up_proj" in own else "gate_up_proj", getattr(module, "has_post_expert_norm", False)
        weights = None if has_norm else batch.weights
        with torch.autocast(batch.x.device.type, enabled=False):
            hidden = self.linear(batch.x, own[up], out_dim, batch)
            if module.has_bias:  # As matmuls, whose gradients are summed in float32 and in a fixed order.
                is_of = batch.places()[:, None] == torch.arange(len(batch.counts), device=hidden.device)
                hidden = torch.addmm(hidden, is_of.to(hidden.dtype), own[f"{up}_bias"])
            active = self._activated(module, hidden, weights)
            y = self.linear(active, own["down_proj"], out_dim, batch, has_norm or batch.needs_values)
            if module.has_bias:
                shares = is_of if weights is None else is_of * weights[:, None]
                y = torch.addmm(y, shares.to(y.dtype), own["down_proj_bias"])
        return batch.weighted(module._apply_post_expert_norm(y, batch.places())) if has_norm else y

    def _activated(self, module: Any, hidden: Tensor, weights: Tensor | None) -> Tensor:
        if weights is not None and _is_swiglu(module):
            return swiglu(hidden, weights)
        activated = fused(_activated) if self.linear.is_compiled and len(hidden) > 1 else _activated
        return activated(module, hidden, weights)


def _is_swiglu(module: Any) -> bool:
    """The registry's own gate, around a SiLU that nothing watches."""
    is_default = getattr(module._apply_gate, "__name__", None) == "_default_apply_gate"
    is_silu = type(getattr(module, "act_fn", None)).__name__ in ("SiLU", "SiLUActivation")
    if not (is_default and is_silu and getattr(module, "has_gate", True)):
        return False
    return not any(private.hook_tables(module.act_fn).values())


def _activated(module: Any, hidden: Tensor, weights: Tensor | None) -> Tensor:
    active = module._apply_gate(hidden) if getattr(module, "has_gate", True) else module.act_fn(hidden)
    return (active if weights is None else active * weights[:, None]).to(hidden.dtype)
