"""The model that the step benchmarks train, and the ways to split it: by hand, by PyTorch's stack, and by ours."""

from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Llama 3 8B, as transformers' config names its sizes.
LLAMA_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}


class GatherSequence(torch.autograd.Function):
    """A hand-written all-gather, with local copies standing in for the wire."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, ranks: int) -> Tensor:
        ctx.length = x.shape[1]
        return x.repeat(1, ranks, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.narrow(1, 0, ctx.length).clone(), None


class ScatterSequence(torch.autograd.Function):
    """A hand-written reduce-scatter, likewise."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, ranks: int) -> Tensor:
        ctx.ranks = ranks
        return x.narrow(1, 0, x.shape[1] // ranks).clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.repeat(1, ctx.ranks, 1), None


class Attention(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.head_size = min(128, width // 8)
        self.query, self.key, self.value = (nn.Linear(width, inner, bias=False) for _ in range(3))
        self.out = nn.Linear(inner, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        heads = [f(x).unflatten(-1, (-1, self.head_size)).transpose(1, 2) for f in (self.query, self.key, self.value)]
        return self.out(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.gate, self.up = (nn.Linear(width, inner, bias=False) for _ in range(2))
        self.out = nn.Linear(inner, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(F.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    """A Llama block. With `by_hand` above 1, it is one rank's part of it under tensor and sequence parallelism."""

    def __init__(self, width: int, by_hand: int = 1) -> None:
        super().__init__()
        self.by_hand = by_hand
        self.first_norm, self.attention = nn.RMSNorm(width), Attention(width, width // by_hand)
        self.second_norm, self.feed_forward = nn.RMSNorm(width), FeedForward(width, width * 7 // 2 // by_hand)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.run(self.attention, self.first_norm(x))
        return x + self.run(self.feed_forward, self.second_norm(x))

    def run(self, layer: nn.Module, x: Tensor) -> Tensor:
        if self.by_hand == 1:
            return layer(x)
        return ScatterSequence.apply(layer(GatherSequence.apply(x, self.by_hand)), self.by_hand)


def model_flops(width: int, blocks: int, tokens: int) -> float:
    """Of one forward and backward of the unsplit model: its matrix products, and causal attention."""
    weights = (4 + 3 * 3.5) * width**2
    return blocks * tokens * (6 * weights + 6 * tokens * width)


def names_of(stack: str) -> SimpleNamespace:
    """The public names of "torch" or "shardmesh", which are the same."""
    if stack == "torch":
        from torch.distributed import device_mesh, fsdp, tensor
        from torch.distributed.tensor import parallel

        modules = [device_mesh, fsdp, tensor, parallel]
    else:
        from shardmesh import dtensor, parallel

        modules = [dtensor, parallel]
    return SimpleNamespace(**{name: value for module in modules for name, value in vars(module).items()})


def split_layers(model: nn.Sequential, api: SimpleNamespace, mesh: Any, plain: bool = True) -> None:
    """Tensor and sequence parallelism. Without `plain`, norms and gathers return DTensors, as they do by default."""
    part, whole = api.Shard(1), api.Replicate()
    for block in model:
        plan = {name: api.SequenceParallel(use_local_output=plain) for name in ("first_norm", "second_norm")}
        for layer, inputs in (("attention", ("query", "key", "value")), ("feed_forward", ("gate", "up"))):
            plan[layer] = api.PrepareModuleInput(
                input_layouts=(part,), desired_input_layouts=(whole,), use_local_output=plain
            )
            plan |= {f"{layer}.{name}": api.ColwiseParallel() for name in inputs}
            plan[f"{layer}.out"] = api.RowwiseParallel(output_layouts=part)
        api.parallelize_module(block, mesh, plan)


def shard_blocks(model: nn.Sequential, api: SimpleNamespace, mesh: Any, dtype: torch.dtype) -> None:
    """FSDP with float32 shards and reductions, computing in `dtype`."""
    for module in (*model, model):
        api.fully_shard(module, mesh=mesh, mp_policy=api.MixedPrecisionPolicy(dtype, torch.float32))


def training_step(model: nn.Module, optimizer: torch.optim.Optimizer, updates: bool = True) -> Any:
    def step(x: Tensor) -> None:
        model(x).float().square().mean().backward()
        if updates:
            optimizer.step()
        optimizer.zero_grad()

    return step
