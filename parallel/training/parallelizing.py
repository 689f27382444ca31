"""`parallelize`: checks what it is given, makes a plan, and applies each kind of parallelism in order."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from shardmesh import collectives
from shardmesh.collectives.control import values_of
from shardmesh.dtensor import DeviceMesh, init_device_mesh
from shardmesh.dtensor.parameters.places import Place, own_tensors
from shardmesh.parallel.analysis.adapters import all_adapters_active
from shardmesh.parallel.analysis.example import Example, checksum
from shardmesh.parallel.analysis.host_generators import take_first_python_states
from shardmesh.parallel.analysis.layers import projection
from shardmesh.parallel.engine import run_backward_inside
from shardmesh.parallel.expert.ranks import ExpertRanks
from shardmesh.parallel.expert.style import ExpertParallel, split_experts
from shardmesh.parallel.fsdp.api import make_unit
from shardmesh.parallel.fsdp.policies import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, Settings
from shardmesh.parallel.fsdp.slots import Owners
from shardmesh.parallel.hardware.profile import DeviceProfile
from shardmesh.parallel.logits.head import make_lazy
from shardmesh.parallel.options import Options
from shardmesh.parallel.pipeline.forward.modules import Pipeline
from shardmesh.parallel.pipeline.gradients import around_backward
from shardmesh.parallel.recompute.block import BlockForward
from shardmesh.parallel.recompute.fitting import Fitter
from shardmesh.parallel.recompute.slices import SLICE, slice_feed_forwards
from shardmesh.parallel.replicas import broadcast_into
from shardmesh.parallel.rows.axes import Axes
from shardmesh.parallel.rows.model import adopt_model
from shardmesh.parallel.rows.scope import Program
from shardmesh.parallel.tensor.plan import parallelize_module
from shardmesh.parallel.training import checks
from shardmesh.parallel.training.choice import choose, profile_here
from shardmesh.parallel.training.hub_kernels import hub_kernels_switched_off
from shardmesh.parallel.training.matmuls import choose_matmuls, waiting_layers
from shardmesh.parallel.training.memory import free_bytes, usable_bytes
from shardmesh.parallel.training.plan import ModelPlan
from shardmesh.parallel.training.planning import Findings, StageRequest, study
from shardmesh.parallel.training.quantised import as_plain_linears, keep_whole

M = TypeVar("M", bound=nn.Module)
LARGE_HEAD = 1 << 24
# The share of a rank's memory that its stages' weights, with their gradients and optimizer state, should stay within.
_FOR_WEIGHTS = 0.7


def parallelize(
    model: M,
    mesh: DeviceMesh | None = None,
    *,
    args: Sequence[Any] = (),
    kwargs: dict[str, Any] | None = None,
    ep: int | None = None,
    schedule: str | None = None,
    recompute: str | None = None,
    local_batches: bool = False,
    mp_policy: MixedPrecisionPolicy | None = None,
    offload_policy: OffloadPolicy | None = None,
    compile: bool = False,
    fp8: bool | str = False,
    blocks: Sequence[str | nn.Module] | None = None,
    experts: ExpertParallel | str | Sequence[str] | Mapping[str, ExpertParallel] | None = None,
    stages: int | Sequence[int] | None = None,
    attention: str = "auto",
    sequence_parallel: bool = True,
    lazy_logits: bool = True,
    keep_matmuls: int = 0,
    offload_inputs: bool = False,
    slice_positions: int | None = None,
    memory_limit: int | None = None,
    microbatches: int | None = None,
    profile: str | os.PathLike[str] | DeviceProfile | None = None,
    network: collectives.Network | None = None,
) -> M:
    """Make an unedited model train on a mesh with the numbers of one device. It is changed in place, and returned.

    Every rank calls it, before making the optimizer. The model may be on `meta`. `plan_of` shows what was decided.

    Args:
        model: The model as it is on one device. Where the ranks' weights differ, the first rank's are taken.
        mesh: Its axes are any of `pp`, `dp_replicate`, `dp`, `cp` and `tp`. None chooses the fastest that fits, with
            those of `ep`, `schedule`, `stages`, `recompute` and `microbatches` that are None, and prints why. With no
            example either, it is `dp` over all ranks.
        args: Positional arguments of an example call. Later calls may have other sizes. With no mesh it is a whole
            batch, as large as those of training.
        kwargs: Its keyword arguments.
        ep: How many ranks share each layer's experts. It divides the product of `dp`, `cp` and `tp`. None is 1.
        schedule: "1f1b", "interleaved" or "zero_bubble". It has no effect without the axis `pp`.
        recompute: What the blocks compute again in the backward pass: "none"; "full"; "selective", which keeps the
            outputs of attention and collectives; or "auto", as few blocks as let the rest fit in memory.
        local_batches: Whether each data-parallel rank passes its own batch, and not the whole one.
        mp_policy: As for `fully_shard`.
        offload_policy: As for `fully_shard`.
        compile: Compile the blocks.
        fp8: Run the matmuls of the blocks' linear layers in fp8, with scales by "row" or by "tensor". True is "row".
        blocks: The modules, or their names, that are sharded, recomputed and compiled one by one. By default those
            that repeat.
        experts: For `ep`: the names of the modules of experts, with wildcards, or a style for each. By default those
            that transformers registers or that are named as experts; one style alone is for all of those.
        stages: For `pp`: their number, a multiple of its size, or a list of how many blocks each gets. By default each
            rank has one, or with "interleaved" two, and the blocks are dealt out by their FLOPs.
        attention: For `cp`: "all_to_all", "ring", or "auto" to choose from the heads, the mask and the nodes.
        sequence_parallel: Whether `tp` also splits the positions between its layers.
        lazy_logits: Whether output layers put off their logits, so that a loss never makes them whole.
        keep_matmuls: With "selective", how many of each block's first matmuls also keep their outputs.
        offload_inputs: Whether a recomputed block's inputs wait in host memory.
        slice_positions: The most positions that a block's feed-forward layer takes at once, with `recompute` or
            without gradients. By default 32,768 with the axis `cp`, and otherwise all.
        memory_limit: The bytes that a rank may use, for "auto", stages and accumulation. By default 85% of its own.
        microbatches: Into how many `forward_backward` cuts each batch, unless it is told. None is 1.
        profile: With no mesh: how fast the GPUs are, as for `estimate`. By default the one for their name.
        network: With no mesh: the links between the ranks. By default the profile's.

    Raises:
        PlanError: On every rank, and with the model unchanged.

    Example:
        >>> import copy
        >>> reference = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8))
        >>> x = torch.randn(4, 8)
        >>> for axis in ("dp", "tp"):
        ...     grid = init_device_mesh("cpu", (2,), mesh_dim_names=(axis,))
        ...     model = parallelize(copy.deepcopy(reference), grid, args=(x,))
        ...     print(axis, model[2].weight.to_local().shape, torch.allclose(model(x), reference(x), atol=1e-6))
        dp torch.Size([4, 32]) True
        tp torch.Size([8, 16]) True
    """
    asked = Options(**{name: value for name, value in locals().items() if name in vars(Options())})
    axes, example, reasons = Axes.of(_all_ranks() if mesh is None else mesh), Example.of(args, kwargs), ""
    checks.require_unparallelized(model, axes)
    checked = checks.checked(model, axes, example, asked)
    if mesh is None and checks.has_example(axes, example):
        hardware = profile_here(axes.everyone, profile, network)
        mesh, asked, example, reasons = choose(model, axes.everyone, example, asked, checked, hardware)
        checked = checks.checked(model, axes := Axes.of(mesh), example, asked)
    _take_first_weights(model, axes)
    found = _studied(model, axes, example, asked, checked)
    plan = vars(model)["_parallel_plan"] = _apply(model, axes, found, asked, checked)
    plan.microbatches, plan.reasons = asked.microbatches or 1, reasons
    return model


def _studied(model: nn.Module, axes: Axes, example: Example, asked: Options, checked: checks.Checked) -> Findings:
    count, sizes = checked.stages
    room = usable_bytes(axes.data.device, asked.memory_limit) * _FOR_WEIGHTS * axes.everyone.size() / count
    is_offloaded = isinstance(asked.offload_policy, CPUOffloadPolicy)
    stages = StageRequest(
        count, sizes, math.inf if is_offloaded else room * axes.weights.size(-1) / axes.weights.size()
    )
    with hub_kernels_switched_off(model), as_plain_linears(checked.quantised), all_adapters_active(model):
        found = study(model, axes, example, checked.blocks, asked.sequence_parallel, stages, checked.experts)
    return found if asked.lazy_logits else found._replace(heads={})


def _apply(model: nn.Module, axes: Axes, found: Findings, asked: Options, checked: checks.Checked) -> ModelPlan:
    options, ranks, policies, kind = checked.options, checked.ranks, checked.policies, asked.schedule or "1f1b"
    layers = {name: projection(model.get_submodule(name)) for name in found.heads}
    if asked.recompute == "auto":
        free = partial(free_bytes, model, axes, asked.memory_limit)
        options.fitters = Fitter(free), Fitter(free)
    program = Program(model, axes, asked.local_batches, is_compiled=asked.compile, attention=asked.attention)
    program.saves_memory = options.recompute != "none"
    owners = _owners(model, axes, found)

    if axes.tensor is not None:
        parallelize_module(model, axes.tensor, found.tensor, src_data_rank=None)
    if ranks is not None:
        split_experts(model, axes, ranks, found.experts, options, asked.slice_positions)
    ignored = keep_whole(checked.quantised, axes)
    _shard_weights(model, axes, ranks, found, {"owners": owners, "ignored": ignored}, *policies)
    if found.stages is not None:
        program.pipeline = Pipeline(program, found.stages, kind, options, policies[0].param_dtype)
        run_backward_inside(around_backward)
        take_first_python_states(program.pipeline.line.group)
    waits = {} if asked.compile else waiting_layers(model, found.stages, kind)
    choose_matmuls(model, axes, found.layers, options, policies[0], waits)
    for name in found.blocks:
        BlockForward(model.get_submodule(name), program, options)
        if most := asked.slice_positions or (axes.context and SLICE):
            slice_feed_forwards(model.get_submodule(name), program, most, in_training=options.recompute != "none")
    for name, weights in found.heads.items():
        make_lazy(model.get_submodule(name), program, layers[name], weights)
    adopt_model(program)
    if program.pipeline is not None:
        program.pipeline.adopt_replaced_layers()
    return ModelPlan(program, found, options, policies, asked.memory_limit)


def _owners(model: nn.Module, axes: Axes, found: Findings) -> dict[Place, Owners]:
    if found.stages is None or axes.pipeline is None:
        return {}
    owners = {id(x): Owners(axes.pipeline, found.stages.of_parameters[name]) for name, x in model.named_parameters()}
    return {(inner, name): owners[id(x)] for inner in model.modules() for name, x in own_tensors(inner, False).items()}


def _shard_weights(
    model: nn.Module,
    axes: Axes,
    ranks: ExpertRanks | None,
    found: Findings,
    options: dict[str, Any],
    precision: MixedPrecisionPolicy,
    offload: OffloadPolicy,
) -> None:
    """A large output layer is a unit too, so that it is gathered and reduced under the last block's work."""
    sizes = {name: sum(x.numel() for x in model.get_submodule(name).parameters()) for name in found.lone_heads}
    heads = [name for name, size in sizes.items() if size >= LARGE_HEAD and found.blocks and axes.weights.size() > 1]
    if ranks is not None:
        options |= {"others": {ranks.experts: ranks.weights}, "placement_fn": ranks.placement}
    for name in [*found.blocks, *heads]:
        is_needed_at_once = heads and name in (found.blocks[-1], *heads)
        settings = Settings(precision, offload, False if is_needed_at_once else None)
        make_unit([model.get_submodule(name)], axes.weights, settings, **options)
    make_unit([model], axes.weights, Settings(precision, offload, None), **options)


def _all_ranks() -> DeviceMesh:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return init_device_mesh(device, (collectives.world().size,), mesh_dim_names=("dp",))


@torch.no_grad()
def _take_first_weights(model: nn.Module, axes: Axes) -> None:
    """Ranks that were not seeded alike still train one model."""
    group = axes.everyone.group()
    if group.size == 1 or group.backend_name(axes.everyone.device_type) == "dry":
        return
    tensors = [x for x in (*model.parameters(), *model.buffers()) if not x.is_meta and x.layout == torch.strided]
    first, *others = values_of(group, [checksum(x) for x in tensors])
    for at, tensor in enumerate(tensors):
        if any(other[at] != first[at] for other in others):
            broadcast_into(tensor, group, axes.everyone.device)
