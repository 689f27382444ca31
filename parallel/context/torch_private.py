"""The private torch names that attention over split positions needs: the kernels that give their log-sum-exp."""

from __future__ import annotations

import torch
from torch import Tensor

_aten = torch.ops.aten
on_cpu = _aten._scaled_dot_product_flash_attention_for_cpu
on_cpu_backward = _aten._scaled_dot_product_flash_attention_for_cpu_backward
cudnn, cudnn_backward = _aten._scaled_dot_product_cudnn_attention, _aten._scaled_dot_product_cudnn_attention_backward
flash, flash_backward = _aten._flash_attention_forward, _aten._flash_attention_backward
efficient = _aten._scaled_dot_product_efficient_attention
efficient_backward = _aten._scaled_dot_product_efficient_attention_backward
# What `F.scaled_dot_product_attention` is when nothing has replaced it.
attention = torch._C._nn.scaled_dot_product_attention


def usable_on_gpu(query: Tensor, key: Tensor, value: Tensor, dropout: float) -> tuple[bool, bool, bool]:
    """Whether torch would let cuDNN, flash and memory-efficient attention take such tensors, and differentiate."""
    cuda = torch.backends.cuda
    with torch.enable_grad():
        query, key, value = (x.new_empty(1, 1, 128, x.shape[-1]).requires_grad_() for x in (query, key, value))
        call = cuda.SDPAParams(query, key, value, None, dropout, False, False)
        return (
            cuda.can_use_cudnn_attention(call),
            cuda.can_use_flash_attention(call),
            cuda.can_use_efficient_attention(call),
        )
