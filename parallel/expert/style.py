"""The style that splits a module's experts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from shardmesh.dtensor import DeviceMesh, DTensor, dynamo
from shardmesh.dtensor.parameters.replacement import adopting_replacements
from shardmesh.parallel.errors import PlanError, is_count
from shardmesh.parallel.expert.compute.grouped import GroupedLinear
from shardmesh.parallel.expert.forms import Form, bound
from shardmesh.parallel.expert.holding import Holding
from shardmesh.parallel.expert.layer import ExpertLayer
from shardmesh.parallel.expert.ranks import ExpertRanks
from shardmesh.parallel.recompute.block import BlockOptions
from shardmesh.parallel.rows.axes import Axes
from shardmesh.parallel.tensor.forward import install_forward
from shardmesh.parallel.tensor.parameters import distribute
from shardmesh.parallel.tensor.styles import ParallelStyle, check_mesh


class ExpertParallel(ParallelStyle):
    """Give each rank some of a module's experts, and send the tokens to those. No token is dropped.

    The experts are stacked in the module's parameters, or are the modules of a list in it. Give it to `parallelize`
    as `experts={"blocks.*.moe": ExpertParallel()}`. Under `parallelize_module` each rank passes its own tokens, and an
    expert's gradient is the mean of the ranks', as `fully_shard` makes the others'.

    Args:
        num_experts: Needed only for stacked weights that are not 3-D, in a module with no such attribute.
        slice_tokens: How many of a rank's tokens travel together, while others are computed. By default about
            256 MiB of messages within a node and 64 MiB between nodes, but from 2,048 to 16,384 tokens.
        keep_tokens: Whether a recomputed block keeps the tokens that came to this rank. If not, it keeps its own,
            which are fewer, and sends them again.

    Example:
        >>> class Experts(nn.Module):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.weight = nn.Parameter(torch.randn(4, 8, 8))  # Four experts, stacked.
        ...
        ...     def forward(self, x, choices, weights):
        ...         return torch.einsum("ti,tkio,tk->to", x, self.weight[choices], weights)
        >>> experts = parallelize_module(Experts(), mesh, ExpertParallel())
        >>> print(experts.weight.to_local().shape)
        torch.Size([2, 8, 8])
        >>> choices = torch.tensor([[0], [3], [3]])  # Rank 0 sends two of its three tokens to rank 1.
        >>> print(experts(torch.randn(3, 8), choices, torch.ones(3, 1)).shape)
        torch.Size([3, 8])
    """

    _replaces_forward = True
    _form: Form | None = None  # If `parallelize` has found it from the example.

    def __init__(
        self, *, num_experts: int | None = None, slice_tokens: int | None = None, keep_tokens: bool = True
    ) -> None:
        for name, value in (("num_experts", num_experts), ("slice_tokens", slice_tokens)):
            if value is not None and not is_count(value):
                raise PlanError(f"{name} is a whole number above 0; got {value!r}")
        self.num_experts, self.slice_tokens, self.keep_tokens = num_experts, slice_tokens, keep_tokens

    def _check(self, module: nn.Module, device_mesh: DeviceMesh) -> None:
        check_mesh(device_mesh)
        checked_holding(module, self.num_experts)

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        holding = checked_holding(module, self.num_experts)
        for (owner, name), placement in holding.placements(module, device_mesh.size()).items():
            distribute(owner, name, device_mesh, placement, self.src_data_rank)
        layer = ExpertLayer(module, holding, device_mesh, self)
        for inner in holding.modules(module):
            vars(inner)["_parallel_in_experts"] = True
        for at, member in enumerate(map(module.get_submodule, holding.members)):
            vars(member).update(_parallel_experts=layer, _parallel_expert=at)
            install_forward(member, _forward_of_member)
        vars(module).update(_parallel_experts=layer, _parallel_stand_in=_stand_in)
        install_forward(module, _forward)
        return module


def split_experts(
    model: nn.Module,
    axes: Axes,
    ranks: ExpertRanks,
    styles: Mapping[str, ExpertParallel],
    options: BlockOptions,
    slice_positions: int | None,
) -> None:
    """For `parallelize`."""
    with adopting_replacements(model):
        for name, style in styles.items():
            style.src_data_rank = None
            layer: Any = layer_of(style._apply(model.get_submodule(name), ranks.experts))
            layer.name, layer.tensor, layer.counted_over = name or layer.name, axes.tensor, axes.everyone
            layer.linear = GroupedLinear(options.compile, bool(options.fp8))
            layer.slice_tokens = layer.slice_tokens or slice_positions
            layer.keeps_tokens |= options.recompute == "auto"  # Ranks may then recompute different blocks.


def checked_holding(module: nn.Module, count: int | None) -> Holding:
    kind = type(module).__name__
    if type(module).forward is nn.Module.forward:
        raise PlanError(f"a {kind} has no forward; give ExpertParallel the module that calls the experts in it")
    holding = Holding.of(module, count)
    if any("forward" in vars(inner) for inner in (module, *map(module.get_submodule, holding.members))):
        raise PlanError(f"the forward of this {kind}, or of an expert in it, has been replaced, as by another style")
    parameters = [module._parameters[name] for module, name in holding.places(module)]
    if any(isinstance(x, DTensor) for x in parameters):
        raise PlanError(f"the experts of this {kind} are already sharded; split them before fully_shard")
    if max(Counter(map(id, parameters)).values()) > 1:
        raise PlanError(f"the experts of this {kind} share a parameter, so they cannot be on different ranks")
    return holding


def layer_of(module: nn.Module) -> ExpertLayer | None:
    layer = vars(module).get("_parallel_experts")
    return layer if layer is not None and layer.module is module else None


# The sizes of what it sends depend on the data, so a compiled block has one graph before it and one after.
@dynamo.disable
def _forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    return module._parallel_experts.forward(args, kwargs)


@dynamo.disable
def _forward_of_member(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    given = list(bound(module, args, kwargs).values())
    if len(given) != 1 or not isinstance(given[0], Tensor):
        raise PlanError(f"an expert of {module._parallel_experts.name} must be called with its tokens alone")
    return module._parallel_experts.forward_of_member(module._parallel_expert, given[0])


def _stand_in(module: Any, twin: nn.Module, is_for_shapes: bool) -> Any:
    """For traces, in place of code that loops over experts: each token's result comes from its own arguments alone."""
    form = module._parallel_experts.form
    if form is None or form.kind == "turns" or not (form.kind == "choices" or is_for_shapes):
        return None

    def forward(*args: Any, **kwargs: Any) -> Tensor:
        given = bound(twin, args, kwargs)
        x, share = next(iter(given.values())).flatten(0, -2), 1
        if form.kind == "choices":
            _, choices, weights = form.tokens(given, 0, type(twin).__name__)
            share = (choices if weights is None else choices * weights).sum(1, keepdim=True)
        y = (x[:, :1] * share + sum(each.sum() for each in twin.parameters())).to(x.dtype).repeat(1, form.widths[1])
        y = torch.rand_like(y) * y if form.draws and twin.training else y
        return y.reshape(*next(iter(given.values())).shape[:-1], form.widths[1])

    return forward
