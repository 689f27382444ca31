"""Finds what the search for a layout must know of a model: its structure, and what a few rows of a batch cost."""

from __future__ import annotations

import posixpath
from contextlib import suppress
from dataclasses import replace

import torch
from torch import nn

from shardmesh.dtensor.nested import mapped
from shardmesh.parallel.analysis.adapters import all_adapters_active
from shardmesh.parallel.analysis.example import Example
from shardmesh.parallel.analysis.layers import projection
from shardmesh.parallel.analysis.model import ExampleError, ModelAnalysis
from shardmesh.parallel.analysis.trace import values_in
from shardmesh.parallel.auto.regions import find_regions
from shardmesh.parallel.choosing.layout import Task
from shardmesh.parallel.choosing.probe import Probe, Structure
from shardmesh.parallel.choosing.survey import Survey
from shardmesh.parallel.context.transformers_attention import require_readable
from shardmesh.parallel.errors import PlanError
from shardmesh.parallel.expert.finding import find_experts
from shardmesh.parallel.expert.holding import Holding
from shardmesh.parallel.expert.style import ExpertParallel
from shardmesh.parallel.rows.batches import size_of
from shardmesh.parallel.training.microbatches import rows_between
from shardmesh.parallel.training.planning import analysed, blocks_and_heads

# A longer row is cut to this for tracing, which would make its masks in full.
_TRACED_TOKENS = 2048


def shortened(example: Example) -> Example:
    """In every dim after the first that is as long as a row."""
    _, length = size_of((example.args, example.kwargs))

    def cut(x: torch.Tensor) -> torch.Tensor:
        return x[tuple(slice(_TRACED_TOKENS if at and size == length else None) for at, size in enumerate(x.shape))]

    return Example(*mapped(cut, (example.args, example.kwargs))) if length > _TRACED_TOKENS else example


def survey_of(model: nn.Module, example: Example, task: Task) -> tuple[Survey, bool]:
    """Also whether the model runs on the `shortened` example. It does not communicate."""
    with all_adapters_active(model):
        try:
            analysis, is_short = analysed(model, short := shortened(example), in_all_modes=False), True
        except ExampleError:
            if short is example:
                raise
            analysis, is_short = analysed(model, example, in_all_modes=False), False
        structure = _structure(model, analysis, task)
        survey = _probed(model, structure, task, example)
    try:
        require_readable(model)
    except PlanError:
        survey.can_cut_positions = False
    return survey, is_short


def _probed(model: nn.Module, structure: Structure, task: Task, example: Example) -> Survey:
    """On as few rows as will run."""
    for rows in range(1, min(task.rows, 3)):
        try:
            few = Example(*rows_between((example.args, example.kwargs), 0, rows, None))
        except PlanError:
            break
        try:
            return _run(model, structure, task, few, can_cut_rows=True)
        except PlanError:
            raise
        except Exception:  # A model may refuse one row in any way. If it is for another reason, that comes again.
            continue
    return _run(model, structure, task, example, can_cut_rows=False)


def _run(model: nn.Module, structure: Structure, task: Task, example: Example, can_cut_rows: bool) -> Survey:
    survey = (probe := Probe(model, structure, task, example)).run(can_cut_rows)
    if probe.tally.computes_logits:
        return Probe(model, replace(structure, heads=[]), task, example).run(can_cut_rows)
    return survey


def _positions(analysis: ModelAnalysis, blocks: list[str]) -> int:
    rows, _ = size_of((analysis.example.args, analysis.example.kwargs))
    given = [x.shape for name in blocks[:1] for call in analysis.calls.get(name, ()) for x in values_in(call.arguments)]
    return given[0][1] if given and len(given[0]) == 3 and given[0][0] == rows else 1


def _structure(model: nn.Module, analysis: ModelAnalysis, task: Task) -> Structure:
    styles = {}
    if is_asked := task.experts is not None or (task.ep or 1) > 1:
        styles = find_experts(model, task.experts or ExpertParallel(), analysis)
    else:
        with suppress(PlanError):
            styles = find_experts(model, ExpertParallel(), analysis)
    blocks, found_heads = blocks_and_heads(model, analysis, task.blocks, styles)
    order = {name: at for at, name in enumerate(analysis.calls)}
    blocks.sort(key=lambda name: order.get(name, len(order)))
    regions = find_regions(analysis)[0]
    units = dict.fromkeys([*analysis.linears, *analysis.whole], 1)
    units |= {name: len(analysis.weight(name)) for name in analysis.lookups}
    for region in regions:
        around = posixpath.commonpath([name.replace(".", "/") for name in region.cuts]).replace("/", ".")
        units |= dict.fromkeys([*region.cuts, *[around] * (around not in blocks)], region.units)
    heads = []
    for name, weights in found_heads.items() if task.lazy_logits else ():
        heads += weights or [f"{name}.{projection(model.get_submodule(name)).weight}".lstrip(".")]  # type: ignore[union-attr]
    # Where ranks would take turns at each expert, FSDP is the faster.
    wanted = {name: style for name, style in styles.items() if is_asked or not _takes_turns(style)}
    counts = {name: Holding.of(model.get_submodule(name), style.num_experts).count for name, style in wanted.items()}
    return Structure(
        blocks, units, [next(iter(region.cuts)) for region in regions], counts, heads, _positions(analysis, blocks)
    )


def _takes_turns(style: ExpertParallel) -> bool:
    return style._form is not None and style._form.kind == "turns"
