"""Proving that a region's code never reads the size of the split dim, so that it can be given plain shards.

The example is run again with one rank's share of the weights. Every op must come as before, with the same
scalars, and each tensor must have exactly the shape of that rank's share.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Container, Iterator
from functools import partial

import torch
from torch import nn

from shardmesh.dtensor.torch_private import untraced
from shardmesh.parallel.analysis.layers import RESHAPES
from shardmesh.parallel.analysis.model import Mode, ModelAnalysis
from shardmesh.parallel.analysis.trace import Op, Trace, Value, values_in
from shardmesh.parallel.auto.regions import Region

# Their arguments are sizes, which the shapes of their outputs vouch for.
_SIZED = {"expand", "slice", "split", "split_with_sizes"}
# Which of these a reshape takes depends on strides, which change where a rank has one head. The shapes that they
# make are checked at the next op.
_BY_STRIDES = RESHAPES | {"clone"}


def mark_regions_that_read_sizes(analysis: ModelAnalysis, regions: list[Region], ranks: int) -> None:
    """Note in `needs_dtensors` each region for which the proof fails."""
    for region in regions:
        if region.units % ranks:
            region.needs_dtensors.append(f"its {region.units} heads or features do not divide among {ranks} ranks")
    for mode, whole in zip(analysis.modes, analysis.traces, strict=True):
        called = {call.name for call in whole.calls}
        for region in regions:
            if mode.training and not called >= region.cuts.keys():  # As under LayerDrop, which would hide a dropout.
                region.needs_dtensors.append("the example skipped it in train mode")
        while plain := [region for region in regions if not region.needs_dtensors]:
            failure = _first_failure(analysis, whole, mode, plain, ranks)
            if failure is None:
                break
            # Like blocks fail alike; finding that out one run at a time would take quadratic time.
            for region in plain:
                if kind_of(region) == kind_of(failure[0]):
                    region.needs_dtensors.append(failure[1])


def kind_of(region: Region) -> frozenset[str]:
    """The same for the regions of repeated blocks."""
    return frozenset(re.sub(r"\b\d+\b", "*", name, count=1) for name in region.cuts)


def _first_failure(
    analysis: ModelAnalysis, whole: Trace, mode: Mode, regions: list[Region], ranks: int
) -> tuple[Region, str] | None:
    owner = {name: region for region in regions for name in region.cuts}
    shard = _run_one_rank(analysis, mode, regions, ranks)
    region_of = {value: region for region in regions for value in region.values}
    last = regions[0]
    shard_ops = _outside(shard.ops, owner)
    for op in _outside(whole.ops, owner):
        touched = [region_of[value] for value in (*op.inputs, *op.outputs) if value in region_of]
        last = touched[0] if touched else last
        other = next(shard_ops, None)
        if other is None and shard.current is not None:  # The run ended in an error.
            last = owner.get(shard.current.name, last)
        if other is None or not _same(op, other, last if touched else None, ranks):
            return last, f"{op.call.name or 'the model'} reads or assumes the size of the split dim"
    if shard.current is not None or next(shard_ops, None) is not None:
        return last, "the model reads or assumes the size of the split dim"
    return None


def _outside(ops: list[Op], layers: Container[str]) -> Iterator[Op]:
    return (op for op in ops if op.call.name not in layers and op.name not in _BY_STRIDES)


def _run_one_rank(analysis: ModelAnalysis, mode: Mode, regions: list[Region], ranks: int) -> Trace:
    """Row-parallel layers return what they did in a whole run, as their all-reduce would, so routers choose alike."""
    sums: dict[str, list[torch.Tensor]] = defaultdict(list)
    rows = [name for region in regions for name in region.row_names]

    def record(model: nn.Module) -> None:
        for name in rows:
            model.get_submodule(name).register_forward_hook(partial(_record, sums[name]), prepend=True)

    def shrink(model: nn.Module) -> None:
        for region in regions:
            for name in region.cuts:
                _keep_first_share(analysis, model.get_submodule(name), name, region, ranks)
        for name, outputs in sums.items():
            model.get_submodule(name).register_forward_hook(partial(_replay, outputs), prepend=True)

    if not analysis.weight(rows[0]).is_meta:
        analysis.run(mode, record)
    return analysis.run(mode, shrink, may_fail=True)


def _record(outputs: list[torch.Tensor], module: nn.Module, args: object, y: torch.Tensor) -> None:
    with untraced():  # A trace takes its own tensors out of lists.
        outputs.append(y.clone())


def _replay(outputs: list[torch.Tensor], *_: object) -> torch.Tensor:
    return outputs.pop(0)


def _keep_first_share(analysis: ModelAnalysis, module: nn.Module, name: str, region: Region, ranks: int) -> None:
    weight, layer = analysis.weight(name).detach(), analysis.linears.get(name)
    out_dim = layer.out_dim if layer else 1
    dim = out_dim if name in region.columns else 1 - out_dim
    runs = region.cuts[name].ranges(weight.shape[dim], ranks, 0)
    share = torch.cat([weight.narrow(dim, run.start, len(run)) for run in runs], dim)
    trains = any(parameter.requires_grad for parameter in module.parameters())
    if layer is None:
        module.weight = nn.Parameter(share, trains)
    else:
        matrix = (share if out_dim else share.t()).requires_grad_(trains)
        module.forward = lambda *args, **kwargs: (*args, *kwargs.values())[0].to(matrix.dtype) @ matrix  # type: ignore[method-assign]


def _same(whole: Op, shard: Op, region: Region | None, ranks: int) -> bool:
    has_as_many = len(whole.inputs) == len(shard.inputs) and len(whole.outputs) == len(shard.outputs)
    if whole.func is not shard.func or not has_as_many:
        return False
    if (region is None or whole.name not in _SIZED) and _scalars(whole) != _scalars(shard):
        return False
    for a, b in zip(whole.inputs + whole.outputs, shard.inputs + shard.outputs, strict=True):
        may_differ = 0 in a.shape or (region is not None and a not in whole.inputs)
        if region is not None and a in region.unit_of:
            if b.shape != _first_share(a, region, ranks):
                return False
        elif a.constant != b.constant or (a.shape != b.shape and not may_differ):
            return False
    return True


def _scalars(op: Op) -> str:
    # As text, so that NaN equals NaN.
    return repr([argument for argument in op.arguments.values() if not values_in(argument)])


def _first_share(value: Value, region: Region, ranks: int) -> tuple[int, ...] | None:
    held = region.unit_of[value] < region.units // ranks
    varying = [dim for dim, size in enumerate(held.shape) if size > 1 and (held != held.take([0], dim)).any()]
    if len(varying) != 1:
        return None
    return tuple(size // ranks if dim == varying[0] else size for dim, size in enumerate(value.shape))
