"""How many tokens each expert has taken, and the update of a router's bias that evens that out."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from shardmesh.dtensor.parameters.places import without_wrappers
from shardmesh.parallel.errors import PlanError
from shardmesh.parallel.expert.layer import ExpertLayer
from shardmesh.parallel.expert.style import layer_of


def _layers(model: nn.Module) -> dict[str, ExpertLayer]:
    layers = {name: layer for name, module in model.named_modules() if (layer := layer_of(module))}
    if not layers:
        raise PlanError(
            f"this {type(model).__name__} has no experts whose tokens are counted; give parallelize ep=, or on any "
            "mesh experts=ExpertParallel()"
        )
    return layers


def expert_load(model: nn.Module, *, reset: bool = True) -> dict[str, Tensor]:
    """For each module of experts, how many tokens have chosen each since the last reset. Every rank calls it.

    It counts the forward passes in training mode, over all ranks, and a recomputed one once. Padding counts, since the
    experts get it too. The counts are equal on all ranks, and take one all-reduce. A layer's skew is
    `counts.max() / counts.float().mean()`.

    Example:
        >>> from transformers import MixtralConfig, MixtralForCausalLM
        >>> config = MixtralConfig(vocab_size=50, hidden_size=64, intermediate_size=8, num_hidden_layers=1)
        >>> tokens = torch.randint(50, (2, 5))
        >>> model = parallelize(MixtralForCausalLM(config), mesh, args=(tokens,), ep=2)
        >>> model(tokens)  # Each of 10 tokens chooses 2 of 8 experts.
        >>> for name, counts in expert_load(model).items():
        ...     print(name, len(counts), counts.sum().item())
        model.layers.0.mlp.experts 8 20
    """
    layers = _layers(model)
    first, sizes = next(iter(layers.values())), [layer.holding.count for layer in layers.values()]
    totals = torch.from_numpy(np.concatenate([layer.load for layer in layers.values()])).to(first.mesh.device)
    for layer in layers.values() if reset else ():
        layer.load.fill(0)
    (first.counted_over or first.weights.shards()[0].device_mesh).group().all_reduce(totals)
    return dict(zip(map(without_wrappers, layers), totals.split(sizes), strict=True))


@torch.no_grad()
def balance_experts(
    model: nn.Module, rate: float = 1e-3, *, biases: Mapping[str, Tensor] | None = None
) -> dict[str, Tensor]:
    """Even out the experts' load, by steering each router with its bias.

    The bias rises by `rate` for the experts under the mean load, and falls for those over it. Every rank calls
    this, after the optimizer's step. It returns `expert_load(model)`, and so resets the counts.

    Args:
        model: One whose experts are split.
        rate: The size of a step.
        biases: By the names of the modules of experts. By default each is the nearest buffer or frozen parameter that
            has "bias" in its name and an entry for each expert. Layers that have none are left alone.

    Example:
        >>> class Experts(nn.Module):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.weight = nn.Parameter(torch.randn(4, 8, 8))
        ...
        ...     def forward(self, x, choices, weights):
        ...         return torch.einsum("ti,tkio,tk->to", x, self.weight[choices], weights)
        >>> model = parallelize_module(nn.ModuleDict({"experts": Experts()}), mesh, {"experts": ExpertParallel()})
        >>> model.register_buffer("router_bias", torch.zeros(4))
        >>> choices = torch.tensor([[0], [0], [0], [1]])  # As a router would give them.
        >>> model.experts(torch.randn(4, 8), choices, torch.ones(4, 1))
        >>> print(balance_experts(model, rate=0.5))
        {'experts': tensor([6, 2, 0, 0])}
        >>> print(model.router_bias)
        tensor([-0.5000,  0.0000,  0.5000,  0.5000])
    """
    layers = {without_wrappers(name): (name, layer) for name, layer in _layers(model).items()}
    if biases is None:
        biases = {key: bias for key, (name, layer) in layers.items() if (bias := _bias(model, name, layer)) is not None}
    if not biases:
        raise PlanError(f"no router of this {type(model).__name__} has a balancing bias; name them with biases=")
    for name, bias in biases.items():
        if name not in layers or bias.numel() != layers[name][1].holding.count:
            raise PlanError(
                f"biases needs an entry for each expert, by a name such as {next(iter(layers))!r}; got {name!r}"
            )
        if bias.itemsize < 4:
            raise PlanError(f"the bias of {name} is in {bias.dtype}, which would lose such steps; keep it in float32")
    loads = expert_load(model)
    for name, bias in biases.items():
        lack = loads[name].sum() - loads[name] * len(loads[name])
        bias.add_(lack.sign().to(bias.device, bias.dtype).view(bias.shape), alpha=rate)
    return loads


def _bias(model: nn.Module, name: str, layer: ExpertLayer) -> Tensor | None:
    """In the module itself or one around it, up to one that has other experts too."""
    while True:
        module = model.get_submodule(name)
        if sum(layer_of(inner) is not None for inner in module.modules()) > 1:
            return None
        owners = [inner for inner in module.modules() if "_parallel_in_experts" not in vars(inner)]
        tensors = [each for inner in owners for each in inner._buffers.items()]
        # A layer that is frozen as a whole has an ordinary bias.
        tensors += [each for inner in owners for each in inner._parameters.items() if each[0] != "bias"]
        fitting = {
            id(x): x
            for key, x in tensors
            if "bias" in key and x is not None and not x.requires_grad and x.numel() == layer.holding.count
        }
        if len(fitting) > 1:
            raise PlanError(f"{name} has several tensors that may be its router's bias; name one with biases=")
        if fitting or not name:
            return next(iter(fitting.values()), None)
        name = name.rpartition(".")[0]
