"""Studies a model on its example, before anything about it is changed."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import nn

from shardmesh.collectives.control import values_of
from shardmesh.dtensor import DTensor
from shardmesh.dtensor.nested import found, mapped
from shardmesh.parallel.analysis.blocks import find_blocks
from shardmesh.parallel.analysis.contents import replaced
from shardmesh.parallel.analysis.example import Example
from shardmesh.parallel.analysis.flops import Flops, count_flops
from shardmesh.parallel.analysis.heads import find_heads
from shardmesh.parallel.analysis.model import ExampleError, ModelAnalysis
from shardmesh.parallel.analysis.trace import on_meta, stand_in, with_zeros
from shardmesh.parallel.analysis.twin import like
from shardmesh.parallel.auto.planner import Plan, plan_from
from shardmesh.parallel.errors import PlanError
from shardmesh.parallel.expert.finding import Wanted, find_experts, is_expert
from shardmesh.parallel.expert.style import ExpertParallel
from shardmesh.parallel.pipeline.stages import Stages, plan_stages
from shardmesh.parallel.rows.axes import Axes
from shardmesh.parallel.rows.batches import rows_in, size_of
from shardmesh.parallel.training.matmuls import Layers, find_layers, lone_layers
from shardmesh.parallel.training.microbatches import rows_between

# Up to this many weights times tokens, the example runs on the real weights, and a tensor-parallel plan is checked
# against them. That takes seconds on a CPU. Above it, the example runs on `meta`.
_CHECKED_WORK = 1 << 32
# Up to this many, a model that does not run on `meta`, where it is, runs on zeros. Its forward is then 18 TFLOP.
_WORK_ON_ZEROS = 1 << 43


class Findings(NamedTuple):
    blocks: list[str]
    heads: dict[str, list[str]]
    tensor: Plan
    layers: list[Layers]
    lone_heads: list[str]  # The output layers whose weights nothing else holds or reads.
    flops: Flops | None
    example: Example | None  # As far as it was cut down, and without its large tensors' values.
    stages: Stages | None
    experts: dict[str, ExpertParallel]


class StageRequest(NamedTuple):
    """How many stages there are to be, the blocks that the user gives each, and the bytes for one's weights."""

    number: int
    sizes: list[int] | None
    room: float


def study(
    model: nn.Module,
    axes: Axes,
    example: Example,
    blocks: Sequence[str] | None,
    sequence_parallel: bool,
    wanted: StageRequest,
    experts: Wanted,
) -> Findings:
    """It communicates only to agree: an error on one rank is raised on all. With no `experts`, none are split."""
    example = Example(*mapped(DTensor.full_tensor, (example.args, example.kwargs), DTensor))
    analysis, failure = None, None
    if example.args or example.kwargs:
        try:
            analysis = analysed(model, example, in_all_modes=axes.tensor is not None)
        except ExampleError as error:
            failure = error
    elif axes.tensor is not None or axes.pipeline is not None:
        name = "pp" if axes.tensor is None else "tp"
        raise PlanError(f"parallelize needs an example call to plan the axis {name}: give it args= or kwargs=")
    for rank, told in zip(
        axes.everyone.group().ranks, axes.everyone.group().exchange(failure and str(failure)), strict=True
    ):
        if told is not None:
            raise PlanError(f"parallelize {told}{'' if failure else f' (on rank {rank})'}") from failure
    styles = {} if experts is None else find_experts(model, experts, analysis)
    blocks, heads = blocks_and_heads(model, analysis, blocks, styles)
    tensor = Plan() if analysis is None or axes.tensor is None else plan_from(analysis, axes.tensor, sequence_parallel)
    flops = None if analysis is None else count_flops(analysis.traces[0], *size_of(analysis.example))
    small = None if analysis is None else replaced(like, analysis.example, in_place=False)
    layers = find_layers(model, analysis, blocks, tensor)
    stages = None
    if axes.pipeline is not None and analysis is not None:
        room = min(values_of(axes.everyone.group(), wanted.room))
        stages = plan_stages(model, analysis.traces[0], blocks, wanted.number, wanted.sizes, room)
    lone = list(lone_layers(model, analysis, heads))
    findings = Findings(blocks, heads, tensor, layers, lone, flops, small, stages, styles)
    decided = dict(tensor), layers, lone, stages and stages.of_parameters, styles
    first, *others = values_of(axes.everyone.group(), [blocks, heads, repr(decided)])
    if any(other != first for other in others):
        raise PlanError("the ranks' examples take different paths through the model; give parallelize one example")
    return findings


def blocks_and_heads(
    model: nn.Module, analysis: ModelAnalysis | None, blocks: Sequence[str] | None, experts: dict[str, ExpertParallel]
) -> tuple[list[str], dict[str, list[str]]]:
    """Those given or found, without any that are experts."""
    traced, trace = (model, None) if analysis is None else (analysis.model, analysis.traces[0])
    blocks = find_blocks(traced, trace) if blocks is None else blocks
    kept = [name for name in blocks if not is_expert(model, experts, name)]
    heads = find_heads(traced, kept, trace)
    return kept, {name: weights for name, weights in heads.items() if not is_expert(model, experts, name)}


def analysed(model: nn.Module, example: Example, in_all_modes: bool) -> ModelAnalysis:
    """On as little as will run: two rows rather than all, and no weights rather than large ones."""
    examples, arguments = [example], (example.args, example.kwargs)
    if (rows_in(found(arguments)) or 0) > 2:
        with suppress(PlanError):
            examples.insert(0, Example(*rows_between(arguments, 0, 2, None)))
    rows, length = size_of(examples[0])
    tokens = max([rows * length, *(x.numel() // 1024 for x in found(examples[0]))])  # An image is many tokens.
    weights = list(model.parameters())
    work = tokens * sum(x.numel() for x in weights)
    on_real = not any(x.is_meta for x in weights)
    models = [stand_in(model, on_meta), model] if work > _CHECKED_WORK and on_real else [model]
    *attempts, last = [(each, given) for each in models for given in examples]
    for each, given in attempts:
        with suppress(ExampleError):
            return ModelAnalysis(each, _beside(each, given), in_all_modes)
    try:
        return ModelAnalysis(last[0], _beside(*last), in_all_modes)
    except ExampleError:
        devices = [x.device for x in found(arguments)]
        if on_real or work > _WORK_ON_ZEROS or any(device.type == "meta" for device in devices):
            raise
        twin = with_zeros(model, next(iter(devices), torch.device("cpu")))
        with suppress(ExampleError):
            analysis = ModelAnalysis(twin, _beside(twin, examples[0]), in_all_modes)
            analysis.has_weights = False
            return analysis
        raise


def _beside(model: nn.Module, example: Example) -> Example:
    """A model may wait on the CPU while its batch is on the GPU, or the reverse."""
    device = next(model.parameters()).device
    if device.type == "meta":
        return example
    return Example(*mapped(lambda x: x if x.is_meta else x.to(device), (example.args, example.kwargs)))
