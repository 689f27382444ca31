"""The kernels behind `scaled_dot_product_attention`: split by batch or by heads."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from shardmesh.dtensor.notation import Meta, factors, terms
from shardmesh.dtensor.registry import Answer, aten_ops, rule
from shardmesh.dtensor.schema import schema_of

_KERNELS = ["flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention"]
# With grouped-query attention, `g` query heads share each key-value head.
_QUERIES, _KEYS = "batch (heads g) *_", "batch heads *_"
_TERMS = {
    **dict.fromkeys(["query", "grad_out", "grad_out_", "out", "logsumexp"], _QUERIES),
    **dict.fromkeys(["key", "value"], _KEYS),
}


@rule(*aten_ops(" ".join(f"_scaled_dot_product_{k}{way}.default" for k in _KERNELS for way in ("", "_backward"))))
def attention(
    *,
    op: Any,
    query: Meta,
    key: Meta,
    value: Meta,
    results: list[Tensor],
    attn_mask: Meta | None = None,
    attn_bias: Meta | None = None,
    return_debug_mask: bool = False,
) -> Answer:
    if return_debug_mask or query.ndim != 4 or key.shape[:2] != value.shape[:2] or key.shape[0] != query.shape[0]:
        return None
    mask = attn_mask or attn_bias
    masks = " ".join(["batch", "(heads g)", "_", "_"][-mask.ndim :]) if mask else "?"
    names = [argument.name for argument in schema_of(op).arguments if "Tensor" in str(argument.type)]
    inputs = [masks if name.startswith("attn_") else _TERMS.get(name, "?") for name in names]
    if "backward" in op.name():
        outputs, summed = [_QUERIES, _KEYS, _KEYS, masks], "g"
    else:
        outputs, summed = [_QUERIES, _QUERIES] + ["?"] * (len(results) - 2), ""
    sizes = {"heads": key.shape[1], "g": query.shape[1] // key.shape[1]}
    return factors(terms(inputs, outputs), sizes=sizes, summed=summed, nonempty="batch heads g")
