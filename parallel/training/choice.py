"""`parallelize` with no mesh: one rank chooses a layout, and tells the others."""

from __future__ import annotations

import sys
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from shardmesh.collectives import Group, Network
from shardmesh.collectives.control import values_of
from shardmesh.dtensor import DeviceMesh, DTensor, init_device_mesh
from shardmesh.dtensor.nested import found, mapped
from shardmesh.parallel.analysis.example import Example
from shardmesh.parallel.analysis.model import ExampleError
from shardmesh.parallel.choosing import report
from shardmesh.parallel.choosing.layout import Layout, Shape, Task
from shardmesh.parallel.choosing.search import Search
from shardmesh.parallel.errors import PlanError
from shardmesh.parallel.hardware.profile import DeviceProfile
from shardmesh.parallel.hardware.shipped import CPU, H100, capacity, device_profile, on_network, profile_for
from shardmesh.parallel.nodes import ranks_in_a_node
from shardmesh.parallel.options import Options
from shardmesh.parallel.rows.batches import size_of
from shardmesh.parallel.training.checks import Checked
from shardmesh.parallel.training.hub_kernels import hub_kernels_switched_off
from shardmesh.parallel.training.surveying import shortened, survey_of


class Choice(NamedTuple):
    """`example` is as much of the batch as the rest of `parallelize` needs."""

    mesh: DeviceMesh
    asked: Options
    example: Example
    reasons: str


def profile_here(everyone: DeviceMesh, given: Any, network: Network | None) -> DeviceProfile:
    """Every rank calls it. By default that of the device's name, with the memory and the nodes that this job has."""
    group, device, fault = everyone.group(), everyone.device, None
    memory, node = min(values_of(group, capacity(device))), ranks_in_a_node(group)
    try:
        profile = on_network(_known(device, memory, node, group) if given is None else device_profile(given), network)
    except (OSError, TypeError, ValueError) as error:
        fault = str(error)
    if fault := next(filter(None, values_of(group, fault)), None):
        raise PlanError(fault)
    return profile


def _known(device: torch.device, memory: int, node: int, group: Group) -> DeviceProfile:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else CPU.name
    profile = profile_for(name) or replace(H100, name=f"{name} (taken to be as fast as an H100)", is_measured=False)
    return replace(profile, memory=memory, network=group._job.network or replace(profile.network, ranks_per_node=node))


def choose(
    model: nn.Module, everyone: DeviceMesh, example: Example, asked: Options, checked: Checked, profile: DeviceProfile
) -> Choice:
    """Every rank calls it, and gets the same layout or the same error."""
    example = Example(*mapped(DTensor.full_tensor, (example.args, example.kwargs), DTensor))
    rows = size_of((example.args, example.kwargs))[0] or 1
    task = Task(**vars(replace(asked, blocks=checked.blocks)), profile=profile, rows=rows)
    group, verdict, cause = everyone.group(), None, None
    # Of ranks' own batches, the largest needs the most.
    size = sum(x.numel() for x in found((example.args, example.kwargs)))
    sizes = group.exchange(size) if asked.local_batches else [size]
    if group.rank == sizes.index(max(sizes)) or group.backend_name("cpu") == "dry":
        try:
            if checked.quantised:
                verdict = _without_a_model(group.size, task, "its quantised weights stay whole on each rank")
            else:
                with hub_kernels_switched_off(model):
                    verdict = _verdict(model, group.size, example, task)
        except Exception as error:  # The others must hear of it.
            told = str(error) if isinstance(error, PlanError) else f"{type(error).__name__}: {error}"
            told = f"parallelize {told}" if isinstance(error, ExampleError) else told
            verdict, cause = {"error": told}, error
    verdict = next(filter(None, values_of(group, verdict)))
    if "error" in verdict:
        raise PlanError(verdict["error"]) from cause
    layout = Layout(*verdict["layout"])
    layout = layout._replace(shape=Shape(*layout.shape))
    if group.rank == 0:
        print(f"shardmesh: {verdict['reasons']}".replace("\n", "\n  "), file=sys.stderr, flush=True)
    axes = layout.shape.mesh
    mesh = init_device_mesh(everyone.device_type, tuple(axes.values()), mesh_dim_names=tuple(axes))
    chosen = {name: value for name, value in layout.options.items() if vars(asked)[name] is None or name == "stages"}
    return Choice(
        mesh, replace(asked, **chosen), shortened(example) if verdict["is_short"] else example, verdict["reasons"]
    )


def _without_a_model(ranks: int, task: Task, why: str) -> dict[str, Any]:
    layout = Layout(Shape(1, 1, ranks, 1, 1, task.ep or 1), task.recompute or "none", task.microbatches or 1)
    return {"layout": layout, "is_short": False, "reasons": f"Took {layout} without weighing other layouts: {why}."}


def _verdict(model: nn.Module, ranks: int, example: Example, task: Task) -> dict[str, Any]:
    """As JSON."""
    try:
        survey, is_short = survey_of(model, example, task)
    except PlanError:
        raise
    except Exception as error:  # It ran when it was traced, so it may need real values or a real device.
        return _without_a_model(ranks, task, f"the model does not run without values ({type(error).__name__}: {error})")
    survey.mixes_rows |= not survey.has_loss
    search = Search(survey, task)
    options = search.options(ranks)
    if not (options and search.fits(options[0])):
        raise PlanError(report.refused(search, ranks, options))
    return {"layout": options[0].layout, "is_short": is_short, "reasons": report.explained(search, ranks, options)}
