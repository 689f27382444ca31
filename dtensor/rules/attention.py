"""The kernels behind `scaled_dot_product_attention`: split by batch or by heads."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from shardmesh.dtensor.autograd.plain_operands import has_values
from shardmesh.dtensor.propagation.notation import Meta, factors, terms
from shardmesh.dtensor.propagation.piece import Piece
from shardmesh.dtensor.propagation.registry import Answer, aten_ops, rule
from shardmesh.dtensor.propagation.schema import schema_of
from shardmesh.dtensor.random.generators import default_generator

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
    dropout_p: float,
) -> Answer:
    if return_debug_mask or query.ndim != 4 or key.shape[:2] != value.shape[:2] or key.shape[0] != query.shape[0]:
        return None
    mask = attn_mask or attn_bias
    masks = " ".join(["batch", "(heads g)", "_", "_"][-mask.ndim :]) if mask else "?"
    names = [argument.name for argument in schema_of(op).arguments if "Tensor" in str(argument.type)]
    inputs = [masks if name.startswith("attn_") else _TERMS.get(name, "?") for name in names]
    if "backward" in op.name():
        outputs, summed = [_QUERIES, _KEYS, _KEYS, masks], "g"
        dropout_p = 0.0  # The backward kernels replay the forward ones' numbers.
    else:
        outputs, summed = [_QUERIES, _QUERIES] + ["?"] * (len(results) - 2), ""
    sizes = {"heads": key.shape[1], "g": query.shape[1] // key.shape[1]}
    stream = 4 * math.prod(query.shape[:2]) * (query.shape[2] + 32) * (key.shape[2] + 32) if dropout_p else 0

    def local(piece: Piece, *, query: Tensor) -> Any:
        with _advancing(query, stream):
            return piece.call() if query.shape[0] and query.shape[1] else _on_nothing(piece, names, inputs, outputs)

    return factors(terms(inputs, outputs), sizes=sizes, summed=summed, local=local)


def _on_nothing(piece: Piece, names: list[str], inputs: list[str], outputs: list[str]) -> tuple[Any, ...]:
    """The kernels fail on an empty batch or with no head. So they get one head of zeros, which is then dropped."""
    given, zeros = piece._form.named(piece._values), {}
    for name, term in zip(names, inputs, strict=True):
        if (x := given.get(name)) is not None and term.startswith(("batch", "(heads")):
            lead = 2 if term.startswith("batch") else 1
            shape = (1,) * lead + x.shape[lead:]
            padding = -shape[-1] % 16 if name.startswith("attn_") else 0  # A mask's rows must be aligned.
            zeros[name] = x.new_zeros(*shape[:-1], shape[-1] + padding)[..., : shape[-1]]
    return tuple(
        x if term == "?" or x is None else x.new_zeros(*piece.shape(index)[:2], *x.shape[2:])
        for index, (x, term) in enumerate(zip(piece.call(**zeros), outputs, strict=False))
    )


@contextlib.contextmanager
def _advancing(like: Tensor, stream: int) -> Iterator[None]:
    """Dropout inside a kernel advances the generator by the local size. This keeps uneven ranks' generators in step."""
    if not (stream and like.is_cuda and has_values(like)):
        yield
        return
    generator = default_generator(like.device)
    offset = generator.get_offset()
    yield
    generator.set_offset(offset + stream)
