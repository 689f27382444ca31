"""The choices that shape a unit: those given to `fully_shard`, and those that `FSDPModule` changes later."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class MixedPrecisionPolicy:
    """The dtypes that a sharded module computes and communicates in. Its shards and their gradients keep their own.

    Attributes:
        param_dtype: Floating-point parameters are gathered and used in this dtype. None keeps each one's own.
        reduce_dtype: Gradients are accumulated and summed over ranks in this dtype. None is the dtype they come in.
        output_dtype: Floating-point outputs are cast to this dtype.
        cast_forward_inputs: Whether floating-point inputs are cast to `param_dtype`.

    Example:
        >>> policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
        >>> layer = fully_shard(nn.Linear(4, 4), mesh=mesh, mp_policy=policy)
        >>> y = layer(torch.ones(2, 4))
        >>> y.sum().backward()
        >>> print(y.dtype, layer.weight.dtype, layer.weight.grad.dtype)
        torch.bfloat16 torch.float32 torch.float32
    """

    param_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None
    output_dtype: torch.dtype | None = None
    cast_forward_inputs: bool = True

    def __post_init__(self) -> None:
        for name in ("param_dtype", "reduce_dtype", "output_dtype"):
            dtype = getattr(self, name)
            if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
                raise TypeError(f"{name} is None or a floating-point dtype such as torch.bfloat16; got {dtype!r}")


@dataclass
class OffloadPolicy:
    """The default `offload_policy`, which offloads nothing: shards stay on the mesh's device.

    Example:
        >>> is_short_of_memory = False
        >>> policy = CPUOffloadPolicy() if is_short_of_memory else OffloadPolicy()
        >>> layer = fully_shard(nn.Linear(4, 4), mesh=mesh, offload_policy=policy)
        >>> print(layer.weight.to_local().device == mesh.device)
        True
    """


@dataclass
class CPUOffloadPolicy(OffloadPolicy):
    """Keep shards, their gradients and so the optimizer's state in host memory.

    Attributes:
        pin_memory: Whether that memory is page-locked, which lets copies overlap with compute.

    Example:
        >>> device = "cuda" if torch.cuda.is_available() else "cpu"
        >>> layer = fully_shard(nn.Linear(4, 4), mesh=init_device_mesh(device, (2,)), offload_policy=CPUOffloadPolicy())
        >>> layer(torch.ones(2, 4, device=device)).sum().backward()
        >>> print(layer.weight.to_local().device, layer.weight.grad.to_local().device)  # Also on a mesh of GPUs.
        cpu cpu
    """

    pin_memory: bool = True


@dataclass
class Settings:
    """One unit's choices. Each is explained at the argument or the `FSDPModule` method that sets it."""

    precision: MixedPrecisionPolicy
    offload: OffloadPolicy
    reshard_after_forward: bool | int | None
    reshard_after_backward: bool = True
    unshard_in_backward: bool = True
    reduce_scatter: bool = True
    all_reduce: bool = True
    divide_factor: float | None = None
    only_sums: bool = False
    separate_group: bool = False
    zeros_for_unused: bool = False
    keeps_casts: bool = False  # Within one step, when the shards are known not to change.
    stays_gathered: bool = False  # Likewise: also from one forward to the next.
    reductions_in_flight: int = 1
    all_reduce_hook: Callable[[torch.Tensor], None] | None = None
    all_reduce_hook_stream: torch.cuda.Stream | None = None
    custom_all_gather: Any = None
    custom_reduce_scatter: Any = None
