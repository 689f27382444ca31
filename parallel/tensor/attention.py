"""Head parallelism for `nn.MultiheadAttention`, whose projections are not modules that a style could take."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from shardmesh.dtensor import DeviceMesh, Placement, Replicate, Shard
from shardmesh.parallel.analysis.layers import why_not_by_heads
from shardmesh.parallel.errors import PlanError
from shardmesh.parallel.tensor.forward import replace_forward
from shardmesh.parallel.tensor.parameters import distribute
from shardmesh.parallel.tensor.runtime.linear import Columns, Rows
from shardmesh.parallel.tensor.runtime.moves import WHOLE
from shardmesh.parallel.tensor.runtime.region_input import Convert
from shardmesh.parallel.tensor.safeguards.hooks import Side
from shardmesh.parallel.tensor.styles import ParallelStyle, check_unstyled, checked_placement

_SEPARATE_WEIGHTS = ("q_proj_weight", "k_proj_weight", "v_proj_weight")


class MultiheadAttentionParallel(ParallelStyle):
    """Split an `nn.MultiheadAttention` by heads: its input projections by columns, its output projection by rows.

    Args:
        input_layouts: How a plain query, key and value are placed; `Replicate()` by default. Masks are whole.
        output_layouts: How to place the output; `Replicate()` by default. Attention weights are returned whole.
        use_local_output: Return a plain tensor. Uneven shards are returned as DTensors all the same.

    Example:
        >>> attention = nn.MultiheadAttention(8, num_heads=4, batch_first=True)
        >>> parallelize_module(attention, mesh, MultiheadAttentionParallel())
        >>> print(attention.in_proj_weight.placements)  # Whole heads of each of Q, K and V.
        (Shard(dim=0, groups=3),)
        >>> x = torch.randn(1, 5, 8)
        >>> print(attention(x, x, x)[0].shape)
        torch.Size([1, 5, 8])
    """

    _replaces_forward = True

    def __init__(
        self,
        *,
        input_layouts: Placement | None = None,
        output_layouts: Placement | None = None,
        use_local_output: bool = True,
    ) -> None:
        self.input_layouts = (checked_placement(input_layouts or Replicate(), "input_layouts"),)
        self.output_layouts = (checked_placement(output_layouts or Replicate(), "output_layouts"),)
        self.use_local_output = use_local_output

    def _check(self, module: nn.Module, device_mesh: DeviceMesh) -> None:
        check_unstyled(module, device_mesh)
        refusal = why_not_by_heads(module)
        if refusal:
            raise PlanError(f"MultiheadAttentionParallel cannot split this {type(module).__name__}: {refusal}")

    def _sides(self, module: nn.Module, device_mesh: DeviceMesh) -> tuple[Side, Side]:
        return Side(device_mesh, self.input_layouts[0], count=3), Side(device_mesh, self.output_layouts[0])

    def _apply(self, module: Any, device_mesh: DeviceMesh) -> nn.Module:
        self._check(module, device_mesh)
        heads, source = Shard(-1, block=module.head_dim), self.src_data_rank
        placements: dict[str, Placement] = dict.fromkeys(_SEPARATE_WEIGHTS, replace(heads, dim=0))
        placements |= dict.fromkeys(("in_proj_weight", "in_proj_bias"), replace(heads, dim=0, groups=3))
        for name, placement in placements.items():
            if getattr(module, name) is not None:
                distribute(module, name, device_mesh, placement, source)
        distribute(module.out_proj, "weight", device_mesh, replace(heads, dim=1), source)
        if module.out_proj.bias is not None:
            distribute(module.out_proj, "bias", device_mesh, WHOLE, source)
        (wanted,) = self.output_layouts
        columns = Columns(device_mesh, self.input_layouts[0], heads, False, heads, 0)
        rows = Rows(device_mesh, heads, wanted, self.use_local_output, heads, 0)
        # As in torch, the output lies in memory sequence first, which decides the mask of a dropout after it.
        if isinstance(wanted, Shard) and wanted.dim % 3 < 2:
            wanted = replace(wanted, dim=1 - wanted.dim % 3)
        swapped_rows = replace(rows, wanted=wanted)
        whole = Convert(device_mesh, WHOLE, WHOLE, True)
        replace_forward(module, self, device_mesh, partial(_attend, module, columns, rows, swapped_rows, whole))
        return module


def _attend(
    module: Any,
    columns: Columns,
    rows: Rows,
    swapped_rows: Rows,
    whole: Convert,
    /,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    key_padding_mask: torch.Tensor | None = None,
    need_weights: bool = True,
    attn_mask: torch.Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    if is_causal and attn_mask is None:
        raise RuntimeError("is_causal only says that attn_mask is the causal mask; pass that mask too")
    batched = query.ndim == 3
    q, k, v = (_by_heads(module, x) for x in _projected(module, columns, (query, key, value)))
    causal = is_causal and key_padding_mask is None and not need_weights
    mask = None if causal else _additive_mask(attn_mask, key_padding_mask, q)
    dropout, weights = module.dropout if module.training else 0.0, None
    if need_weights:
        scores = (q * module.head_dim**-0.5) @ k.transpose(2, 3)
        weights = F.dropout((scores if mask is None else scores + mask).softmax(-1), dropout)
        mixed = weights @ v
        weights = whole(weights.mean(1) if average_attn_weights else weights)
        weights = weights if batched else weights[0]
    else:
        mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout, causal)
    mixed = mixed.permute(2, 0, 1, 3).flatten(2)
    out = module.out_proj
    if batched and module.batch_first:
        return swapped_rows(mixed, out.weight, out.bias, None).transpose(0, 1), weights
    return rows(mixed if batched else mixed.squeeze(1), out.weight, out.bias, None), weights


def _projected(module: Any, columns: Columns, inputs: tuple[torch.Tensor, ...]) -> list[torch.Tensor]:
    fused, bias = module.in_proj_weight, module.in_proj_bias
    weights = fused.chunk(3) if fused is not None else [getattr(module, name) for name in _SEPARATE_WEIGHTS]
    biases = (None,) * 3 if bias is None else bias.chunk(3)
    layers = (None,) * 3 if torch.compiler.is_dynamo_compiling() else range(id(module), id(module) + 3)
    return list(map(columns, inputs, weights, biases, layers))


def _by_heads(module: Any, x: torch.Tensor) -> torch.Tensor:
    """`x` as (batch, heads, sequence, head size)."""
    x = x.unflatten(-1, (module.num_heads, module.head_dim))
    if x.ndim == 3:
        return x.transpose(0, 1).unsqueeze(0)
    return x.transpose(1, 2) if module.batch_first else x.permute(1, 2, 0, 3)


def _additive_mask(by_pair: torch.Tensor | None, by_key: torch.Tensor | None, q: torch.Tensor) -> torch.Tensor | None:
    masks = []
    if by_pair is not None:
        masks.append(by_pair.unflatten(0, q.shape[:2]) if by_pair.ndim == 3 else by_pair[None, None])
    if by_key is not None:
        masks.append(by_key.reshape(q.shape[0], 1, 1, -1))
    masks = [
        torch.zeros_like(mask, dtype=q.dtype).masked_fill(mask, -torch.inf) if mask.dtype is torch.bool else mask
        for mask in masks
    ]
    return sum(masks[1:], masks[0]) if masks else None
