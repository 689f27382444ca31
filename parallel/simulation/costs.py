"""What a CUDA kernel costs besides its results: FLOPs, passes over memory, and memory that it takes for itself."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from shardmesh.dtensor.nested import found
from shardmesh.parallel.hardware.profile import Kernel
from shardmesh.parallel.simulation.torch_private import Op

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
_HEAVY = MATMULS | _ATTENTION | _ATTENTION_BACKWARD | {"convolution", "convolution_backward", "scaled_matmul"}
# These touch only the entries that their index names: as many as their result has, or as their other arguments.
_PICKING = frozenset({"embedding", "gather", "index", "index_select", "take", "nll_loss_forward"})
_PLACING = frozenset({"index_add_", "index_copy_", "index_fill_", "index_put_", "scatter_", "scatter_add_"})
_UNREAD = frozenset(
    {"copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_", "_foreach_copy_", "_foreach_zero_"}
)
# How often these go over their input, since they are made of several kernels.
_PASSES = {"logsumexp": 6.5, "sort": 16, "cumsum": 2, "topk": 6, "_softmax": 2, "_log_softmax": 2}
_UNFUSED = ("_foreach_", "_fused_ada", "_fused_sgd", "sort", "topk", "embedding_dense_backward", "turn")


def span(x: Tensor) -> int:
    """The bytes behind a tensor. An expanded one has fewer than it shows."""
    if x.is_contiguous():
        return x.nbytes
    return x.itemsize * math.prod(size for size, stride in zip(x.shape, x.stride(), strict=True) if stride)


def can_fuse(name: str) -> bool:
    """Whether the compiler writes the op's kernel itself."""
    return name not in _HEAVY and not name.startswith(_UNFUSED)


def only_picks(name: str) -> bool:
    return name in _PICKING


def is_attention(name: str) -> bool:
    return name in _ATTENTION or name in _ATTENTION_BACKWARD


def kernel(op: Op, named: dict[str, Any], result: Any, written: list[Tensor], arithmetic: int) -> Kernel:
    """`written` are the arguments that it writes to, and `arithmetic` its FLOPs."""
    name, outputs = op.overloadpacket.__name__, written or found(result)
    inputs = found([value for key, value in named.items() if key != "out" and not (key == "self" and name in _UNREAD)])
    if name in _PICKING or name.endswith("_like") or name.startswith("new_"):
        inputs = outputs if name in _PICKING else []
    elif name in _PLACING:
        inputs = outputs = inputs[1:]
    nbytes = _PASSES.get(name, 1) * sum(map(span, inputs)) + sum(map(span, outputs))
    if is_attention(name):
        return _attention_kernel(named, arithmetic, nbytes + 2 * scratch(name, named))
    if name in _HEAVY:
        matrices = [x for x in inputs if x.ndim > 1 and x.shape[-1] > 1][-2:] or inputs
        return Kernel(_matmul_rate(name, matrices, outputs[0]), arithmetic, nbytes + 2 * scratch(name, named))
    return Kernel("strided", _strided_entries(op, name, inputs, outputs), nbytes)


def _attention_kernel(named: dict[str, Any], arithmetic: float, nbytes: float) -> Kernel:
    query = named["query"]
    if query.itemsize > 2:
        return Kernel("float32_matmul", 2 * arithmetic, nbytes)
    # The softmax takes as long as 40 more features would, which shows in heads of fewer than 128.
    width = min(query.shape[-1], 128)
    arithmetic *= (width + 40) / 168 * 128 / max(width, 1)
    is_masked = named.get("attn_bias", named.get("attn_mask")) is not None or named.get("dropout_p")
    return Kernel("masked_attention" if is_masked else "attention", arithmetic, nbytes)


def _matmul_rate(name: str, matrices: list[Tensor], out: Tensor) -> str:
    if (itemsize := matrices[0].itemsize) == 1:
        return "fp8_matmul"
    if itemsize > 2:
        allows = torch.backends.cuda.matmul.fp32_precision == "tf32" or "convolution" in name
        return "tf32_matmul" if allows and itemsize == 4 else "float32_matmul"
    if name == "_grouped_mm":
        return "grouped_matmul"
    is_aligned = name not in MATMULS or not any(max(x.stride()[-2:]) * x.itemsize % 16 for x in (*matrices, out))
    return "matmul" if is_aligned else "unaligned_matmul"


def _strided_entries(op: Op, name: str, inputs: list[Tensor], outputs: list[Tensor]) -> float:
    """Zero if the kernel can take its tensors as plain runs of memory."""
    if not outputs or name.startswith(("_foreach_", "_fused_ada")) or torch.Tag.reduction in op.tags:
        return 0
    out, others = outputs[0], [x for x in inputs if x.ndim]
    if "norm" in name or "softmax" in name:
        return out.numel()
    if name == "cat":
        return 0 if all(x.is_contiguous() for x in others) else out.numel()
    is_rounding = out.itemsize == 2 and all(x.dtype == torch.float32 for x in others)
    if not any(x.stride() != out.stride() or (x.dtype != out.dtype and not is_rounding) for x in others):
        return 0
    is_turned = any(
        x.shape == out.shape and min(x.stride(-1), out.stride(-1)) == 1 < x.stride(-1) * out.stride(-1) for x in others
    )
    return out.numel() * (3.5 if is_turned and out.shape[-1] > 1 else 1)


def flops(op: Op, args: Any, named: dict[str, Any], result: Any) -> int:
    """Of matrix products, convolutions and attention, with two for each multiplication and its addition."""
    name = op.overloadpacket.__name__
    if is_attention(name):
        return _attention_flops(named, name in _ATTENTION_BACKWARD)
    if name == "scaled_matmul":
        return 2 * args[0].numel() * len(args[2])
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
