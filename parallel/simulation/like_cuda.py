"""Where torch and shardmesh choose by device, this makes them choose for the CPU as they would for a GPU."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from shardmesh.dtensor.layout import Layout
from shardmesh.dtensor.nested import mapped
from shardmesh.dtensor.propagation.schema import schema_of
from shardmesh.dtensor.random import philox
from shardmesh.dtensor.torch_private import Op, decompose
from shardmesh.parallel.simulation import torch_private as private

aten = torch.ops.aten

_HALVES = (torch.float16, torch.bfloat16)
# CUDA's autocast gives these float32 inputs, and the CPU's leaves them alone.
_WIDE_INPUTS = """layer_norm group_norm rms_norm exp expm1 log log1p log2 log10 reciprocal rsqrt softplus logsumexp
    pow.Tensor_Scalar pow.Tensor_Tensor cosine_similarity"""
# And it asks these for a float32 result, unless the call names a dtype.
_WIDE_RESULTS = "softmax.int log_softmax.int sum sum.dim_IntList cumsum cumprod linalg_vector_norm"


@contextmanager
def like_cuda() -> Iterator[None]:
    real_autocast = torch.autocast.__init__

    def autocast(self: Any, device_type: str, dtype: torch.dtype | None = None, *args: Any, **kwargs: Any) -> None:
        if device_type == "cuda":
            device_type, dtype = "cpu", dtype or torch.get_autocast_dtype("cuda")
        real_autocast(self, device_type, dtype, *args, **kwargs)

    # oneDNN would run a recurrent layer as one op, which shows neither its products nor what it keeps.
    had_onednn, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, False  # type: ignore[assignment]
    try:
        with (
            private.replaced_kernels(_kernels()),
            mock.patch.object(torch.autocast, "__init__", autocast),
            mock.patch.object(Tensor, "pin_memory", lambda tensor, device=None: tensor),
            mock.patch.object(philox, "fill", _draws_only_the_shard),
        ):
            yield
    finally:
        torch.backends.mkldnn.enabled = had_onednn


def default_to_foreach(optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> None:
    """Make the choice that an optimizer makes for parameters on a GPU. Its temporaries then cover all at once."""
    if isinstance(optimizer, torch.optim.Adafactor):  # It is chosen to save memory, and so loops on any device.
        return
    has_choice = group.get("foreach", False) is None and not (group.get("fused") or group.get("differentiable"))
    if has_choice and (group.get("capturable") or not isinstance(group.get("lr"), Tensor)):
        group["foreach"] = True


def _kernels() -> Iterator[private.Override]:
    for name, kernel in (("scaled_dot_product_attention", _attention), ("dropout", _dropout), ("one_hot", _one_hot)):
        yield name, "AutogradCPU", kernel
    # Once it has a kernel for the CPU, autograd no longer takes it apart.
    yield "_fused_rms_norm", "CPU", decompose(aten._fused_rms_norm.default)
    # CUDA's autocast widens only the last part of it.
    yield "cross_entropy_loss", "AutocastCPU", None
    for names, widen in ((_WIDE_INPUTS, _with_wide_inputs), (_WIDE_RESULTS, _with_wide_result)):
        for name in names.split():
            if private.has_kernel(name, "AutocastCUDA") and not private.has_kernel(name, "AutocastCPU"):
                packet, _, overload = name.partition(".")
                op = getattr(getattr(aten, packet), overload or "default")
                yield name, "AutocastCPU", functools.partial(widen, op)


def _with_wide_inputs(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with private.below_autocast():
        return op(*mapped(lambda x: x.float() if x.dtype in _HALVES else x, args), **kwargs)


def _with_wide_result(op: Op, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    named = dict(zip(schema_of(op).names[1:], args, strict=False)) | kwargs
    if x.dtype in _HALVES and named.get("dtype") is None:
        named["dtype"] = torch.float32
    with private.below_autocast():
        return op(x, **named)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """The fused kernels keep no scores, also with dropout, for which the CPU has none."""
    inputs = query, key, value
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, query.new_zeros(()), query.new_full((), -torch.inf))
    kernel = _choose_attention(query, key, value, mask, enable_gqa)
    if kernel == "flash":
        width = query.shape[-1]
        padded = [F.pad(x, (0, -width % 8)) if width % 8 else x for x in inputs]
        out = aten._scaled_dot_product_flash_attention(*padded, dropout_p, is_causal, scale=scale)[0]
        return out[..., :width] if width % 8 else out
    if kernel == "math":
        options = {"scale": scale, "enable_gqa": enable_gqa}
        return aten._scaled_dot_product_attention_math(*inputs, mask, dropout_p, is_causal, **options)[0]
    if mask is not None:
        mask = mask.expand(*query.shape[:3], key.shape[2])
    fused = getattr(aten, f"_scaled_dot_product_{kernel}_attention")
    trains = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
    return fused(*inputs, mask, trains, dropout_p, is_causal, scale=scale)[0]


def _choose_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, enable_gqa: bool) -> str:
    inputs, allowed = (query, key, value), torch.backends.cuda
    if not all(x.ndim == 4 and x.numel() and x.stride(-1) == 1 and len(x) == len(query) for x in inputs):
        return "math"
    shares_heads = query.shape[1] != key.shape[1]
    if (shares_heads and not enable_gqa) or len({x.dtype for x in inputs}) > 1 or query.dtype == torch.float64:
        return "math"
    is_half, widths = query.dtype in _HALVES, {x.shape[-1] for x in inputs}
    is_aligned = not any(width * query.itemsize % 16 for width in widths)
    if allowed.flash_sdp_enabled() and is_half and mask is None and len(widths) == 1 and max(widths) <= 256:
        return "flash"
    if allowed.mem_efficient_sdp_enabled() and is_aligned and not shares_heads:
        return "efficient"
    learns_mask = mask is not None and mask.requires_grad
    if allowed.cudnn_sdp_enabled() and is_half and is_aligned and max(widths) <= 128 and not learns_mask:
        return "cudnn"
    return "math"


def _dropout(x: Tensor, p: float, train: bool) -> Tensor:
    """The fused kernel keeps a mask of one byte an element, where the CPU's is as wide as the input."""
    if train and 0 < p < 1 and x.numel():
        return torch.native_dropout(x, p, train)[0]
    return decompose(aten.dropout.default)(x, p, train)


def _one_hot(x: Tensor, classes: int = -1) -> Tensor:
    """Only the CPU's reads the values, to check them."""
    classes = int(x.max()) + 1 if classes == -1 else classes
    return x.new_zeros(*x.shape, classes).scatter_(-1, x.unsqueeze(-1), 1)


def _draws_only_the_shard(out: Tensor, layout: Layout, *_: Any) -> bool:
    return layout.is_split and layout.is_dense
