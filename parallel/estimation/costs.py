"""What a CUDA kernel costs besides its results: FLOPs, and memory that it takes for itself."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from shardmesh.parallel.estimation.torch_private import Op

# Torch's default from the H100 on. Earlier cards take a quarter of it.
CUBLAS_WORKSPACE = 32 << 20
MATMULS = frozenset({"mm", "addmm", "addmm_", "bmm", "baddbmm", "_scaled_mm", "_grouped_mm"})

_ATTENTION = {f"_scaled_dot_product_{kernel}_attention" for kernel in ("flash", "efficient", "cudnn")}
_ATTENTION.add("_scaled_dot_product_flash_attention_for_cpu")  # It stands for them in the pieces of a ring.
_ATTENTION_BACKWARD = {f"{name}_backward" for name in _ATTENTION}
# These copy an input that is not contiguous.
_NEED_CONTIGUOUS = frozenset(
    {"_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data"}
    | {"native_layer_norm", "native_layer_norm_backward", "_fused_rms_norm", "_fused_rms_norm_backward"}
)


def flops(op: Op, args: Any, named: dict[str, Any], result: Any) -> int:
    """Of matrix products, convolutions and attention, with two for each multiplication and its addition."""
    name = op.overloadpacket.__name__
    if name in _ATTENTION or name in _ATTENTION_BACKWARD:
        return _attention_flops(named, name in _ATTENTION_BACKWARD)
    if name == "_grouped_mm":
        a, b = args[:2]
        return 2 * b.numel() * a.shape[-2] if (a.ndim, b.ndim) == (3, 2) else 2 * a.numel() * b.shape[-1]
    if name in MATMULS:
        a, b = args[1:3] if "add" in name else args[:2]
        return 2 * a.numel() * b.shape[-1]
    if name in ("convolution", "convolution_backward"):
        return flop_registry[op.overloadpacket](*args, out_val=result)
    return 0


def _attention_flops(named: dict[str, Any], backward: bool) -> int:
    *heads, queries, width = named["query"].shape
    keys, value_width = named["value"].shape[-2:]
    pairs = queries * keys
    if named.get("is_causal"):
        square = min(queries, keys)
        pairs = square * (square + 1) // 2 + (queries - square) * keys
    # Backward computes the scores again, and then two gradients for each of the two products.
    widths = 3 * width + 2 * value_width if backward else width + value_width
    return 2 * math.prod(heads) * pairs * widths


def scratch(name: str, named: dict[str, Any]) -> int:
    """The bytes that the kernel holds only while it runs."""
    if name in _ATTENTION_BACKWARD:
        return _attention_scratch(named["query"], named["key"], named["value"])
    if name in MATMULS:
        matrices = [x for key, x in named.items() if isinstance(x, Tensor) and x.ndim > 1 and key != "out"]
        return sum(x.nbytes for x in matrices[-2:] if not _suits_blas(x))
    if name == "embedding_dense_backward":
        return _embedding_scratch(named["indices"].numel(), named["num_weights"], named["grad_output"].shape[-1])
    if name in _NEED_CONTIGUOUS:
        return sum(x.nbytes for x in named.values() if isinstance(x, Tensor) and not x.is_contiguous())
    return 0


def _attention_scratch(query: Tensor, key: Tensor, value: Tensor) -> int:
    """The queries' gradient is summed in float32, and shared keys and values first get a gradient for each head."""
    sharing = query.shape[1] // max(key.shape[1], 1)
    rows = math.prod(query.shape[:-1])
    sums = rows * (query.shape[-1] + 1) * torch.float32.itemsize
    return sums + (sharing * (key.nbytes + value.nbytes) if sharing > 1 else 0)


def _embedding_scratch(lookups: int, rows: int, width: int) -> int:
    """Many lookups are sorted, and summed in float32 in runs of up to ten that read the same row."""
    return (lookups // 10 + min(lookups, rows)) * width * torch.float32.itemsize if lookups > 3072 else 0


def _suits_blas(x: Tensor) -> bool:
    (rows, columns), (down, across) = x.shape[-2:], x.stride()[-2:]
    return (across == 1 and down >= columns) or (down == 1 and across >= rows) or 1 in (rows, columns)
