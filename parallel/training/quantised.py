"""Layers whose weights are frozen and quantised, as under QLoRA. They stay whole on each rank.

Their packing and scales belong to their library, so nothing here can split them or look into their kernels.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from shardmesh.parallel.errors import PlanError
from shardmesh.parallel.rows.axes import Axes


def _is_quantised(x: Tensor) -> bool:
    is_packed = type(x) is not nn.Parameter and (not x.is_floating_point() or hasattr(x, "quant_state"))
    return not x.requires_grad and (is_packed or hasattr(x, "__tensor_flatten__"))


def checked_quantised(model: nn.Module, axes: Axes, has_experts: bool) -> list[nn.Module]:
    """The layers that have such a weight."""
    found = {name: x for name, x in model.named_modules() if any(map(_is_quantised, x.parameters(recurse=False)))}
    for axis, splits in (("the axis tp", axes.tensor), ("the axis pp", axes.pipeline), ("ep=", has_experts)):
        if found and splits:
            raise PlanError(
                f"{next(iter(found))} is quantised, and so stays whole on each rank, but {axis} would split the "
                "model's weights; use dp, dp_replicate and cp"
            )
    return list(found.values())


@contextmanager
def as_plain_linears(layers: list[nn.Module]) -> Iterator[None]:
    """For the study of the example."""
    linears = [layer for layer in layers if hasattr(layer, "out_features") and "forward" not in vars(layer)]
    for layer in linears:
        vars(layer)["forward"] = _stand_in(layer)
    try:
        yield
    finally:
        for layer in linears:
            del vars(layer)["forward"]


def keep_whole(layers: list[nn.Module], axes: Axes) -> list[Tensor]:
    """Returns the parameters that FSDP is to leave alone."""
    for layer in layers:
        layer.to(axes.data.device)
        if hasattr(layer, "out_features"):
            vars(layer)["_parallel_stand_in"] = _stand_in
    return [x for layer in layers for x in layer.parameters(recurse=False) if not x.requires_grad]


def _stand_in(layer: Any, *_: object) -> Any:
    """A forward for traces, which treats rows as the layer's own does."""
    return lambda x: nn.functional.linear(x, x.new_zeros(layer.out_features, x.shape[-1]))
