"""Chooses the matmul of each linear layer in the blocks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from shardmesh.parallel.analysis.layers import Projection, projection
from shardmesh.parallel.analysis.linears import by_input, routers
from shardmesh.parallel.analysis.model import ModelAnalysis
from shardmesh.parallel.auto.planner import Plan
from shardmesh.parallel.fsdp import MixedPrecisionPolicy
from shardmesh.parallel.fsdp.slots import slots_of
from shardmesh.parallel.matmul.fp8 import ALIGNMENT, Fp8Product
from shardmesh.parallel.matmul.layers import Waits, replace_matmuls
from shardmesh.parallel.matmul.products import Product
from shardmesh.parallel.pipeline.stages import Stages
from shardmesh.parallel.recompute.block import BlockOptions
from shardmesh.parallel.rows.axes import Axes
from shardmesh.parallel.tensor.styles import ColwiseParallel

# For a smaller weight, a gradient that needs no cast saves less than the host's time costs.
LARGE = 1 << 22


class Layers(NamedTuple):
    """One linear layer, or like ones that read one input, and so can share its collectives, casts and gradient."""

    forms: dict[str, Projection]  # By their names.
    not_in_fp8: str | None  # The reason.


def lone_layers(model: nn.Module, analysis: ModelAnalysis | None, names: Iterable[str]) -> dict[str, Projection]:
    """Those of these modules that ran and only project, and whose weights nothing else holds or reads."""
    holders = Counter(id(x) for module in model.modules() for x in module.parameters(recurse=False))
    ran = {name: model.get_submodule(name) for name in names if name and analysis and name in analysis.linears}
    lone = {name: module for name, module in ran.items() if all(holders[id(x)] == 1 for x in module.parameters())}
    return {name: form for name, module in lone.items() if (form := projection(module))}


def find_layers(model: nn.Module, analysis: ModelAnalysis | None, blocks: list[str], plan: Plan) -> list[Layers]:
    """The lone layers inside the blocks."""
    if analysis is None:
        return []
    inside = (f"{block}.{name}" for block in blocks for name, _ in model.get_submodule(block).named_modules() if name)
    forms = lone_layers(model, analysis, inside)
    choosing = routers(analysis.traces[0], forms)
    found: dict[Any, Layers] = {}
    for at, names in enumerate(by_input(analysis.traces[0], forms)):
        for name in names:
            form, style = forms[name], plan.get(name)
            is_aligned = not any(size % ALIGNMENT for size in getattr(model.get_submodule(name), form.weight).shape)
            reason = "it chooses experts" if name in choosing else None if is_aligned else _UNALIGNED
            kind = None if style is None else ColwiseParallel if isinstance(style, ColwiseParallel) else name
            found.setdefault((at, form.out_dim, kind, reason), Layers({}, reason)).forms[name] = form
    return list(found.values())


_UNALIGNED = f"its sizes are not multiples of {ALIGNMENT}"


def waiting_layers(model: nn.Module, stages: Stages | None, schedule: str) -> dict[nn.Module, Waits]:
    """Under "zero_bubble" all wait. Otherwise those of a stage's first block do, until its gradient is sent."""
    of_blocks = {} if stages is None else stages.of_blocks
    firsts = {stage: name for name, stage in reversed(of_blocks.items()) if stage}
    if schedule == "zero_bubble":
        return {layer: "action" for name in of_blocks for layer in model.get_submodule(name).modules()}
    return {layer: "block" for name in firsts.values() for layer in model.get_submodule(name).modules()}


def choose_matmuls(
    model: nn.Module,
    axes: Axes,
    found: list[Layers],
    options: BlockOptions,
    precision: MixedPrecisionPolicy,
    waits: Mapping[nn.Module, Waits],
) -> None:
    """After the layers are split and sharded. `waits` has the layers whose weights' gradients are to wait."""
    wide = torch.float32 if precision.param_dtype and precision.reduce_dtype == torch.float32 else None
    fp8 = Fp8Product(options.fp8 == "row", options.compile, axes.weights.size()) if options.fp8 else None
    for forms, not_in_fp8 in found:
        layers = [(model.get_submodule(name), form) for name, form in forms.items()]
        slots = [slots_of(module)[form.weight] for module, form in layers]
        encoding, is_split = None if not_in_fp8 else fp8, slots[0].sharding.gathered is not None
        is_large = max(slot.sharded().numel() for slot in slots) >= LARGE
        if encoding or is_split or layers[0][0] in waits or (wide and is_large):
            mesh = axes.tensor if is_split and axes.tensor else axes.data
            # In eager code, putting their gradients side by side is a copy, which one matmul alone does not repay.
            for together in [layers] if encoding or is_split or options.compile else [[each] for each in layers]:
                replace_matmuls(together, mesh, encoding or Product(), wide, waits.get(layers[0][0]))
            for slot in slots:
                slot.has_wide_gradient, slot.encoding = wide is not None, None if layers[0][1].out_dim else encoding
