"""Refuses bad arguments of `parallelize`, on every rank and before the model is changed."""

from __future__ import annotations

import gc
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import xxhash
from torch import nn

from shardmesh.collectives.control import values_of
from shardmesh.dtensor import DTensor
from shardmesh.parallel.analysis.example import Example
from shardmesh.parallel.context.methods import METHODS
from shardmesh.parallel.context.transformers_attention import require_readable
from shardmesh.parallel.errors import PlanError, is_count
from shardmesh.parallel.expert.finding import Wanted, require_wanted
from shardmesh.parallel.expert.ranks import ExpertRanks
from shardmesh.parallel.expert.style import ExpertParallel
from shardmesh.parallel.fsdp import FSDPModule, MixedPrecisionPolicy, OffloadPolicy
from shardmesh.parallel.options import Options
from shardmesh.parallel.pipeline.schedules import PipelineSchedule
from shardmesh.parallel.recompute.block import BlockOptions
from shardmesh.parallel.rows.axes import Axes
from shardmesh.parallel.training.quantised import checked_quantised

_RECOMPUTE = ("none", "selective", "full", "auto")


class Checked(NamedTuple):
    """The options, for one mesh. `stages` are their number and the blocks that the user gives each."""

    ranks: ExpertRanks | None
    experts: Wanted
    stages: tuple[int, list[int] | None]
    policies: tuple[MixedPrecisionPolicy, OffloadPolicy]
    options: BlockOptions
    quantised: list[nn.Module]
    blocks: list[str] | None


def checked(model: nn.Module, axes: Axes, example: Example, asked: Options) -> Checked:
    ranks, experts = checked_experts(axes, asked.ep, asked.experts)
    stages = checked_stages(axes, "1f1b" if asked.schedule is None else asked.schedule, asked.stages)
    policies = checked_policies(asked.mp_policy, asked.offload_policy)
    fp8 = checked_fp8(asked.fp8, axes, example)
    options = BlockOptions(asked.recompute or "none", asked.keep_matmuls, asked.offload_inputs, asked.compile, fp8)
    require_valid(options, asked.memory_limit, asked.slice_positions)
    if len(values_of(axes.everyone.group(), repr(asked.microbatches))) > 1:
        raise PlanError("the ranks gave parallelize different values of microbatches")
    if not (asked.microbatches is None or is_count(asked.microbatches)):
        raise PlanError(f"microbatches is a whole number above 0; got {asked.microbatches!r}")
    require_splittable(model, axes, asked.attention)
    quantised = checked_quantised(model, axes, ranks is not None)
    blocks = None if asked.blocks is None else checked_blocks(model, asked.blocks)
    return Checked(ranks, experts, stages, policies, options, quantised, blocks)


def has_example(axes: Axes, example: Example) -> bool:
    first, *others = values_of(axes.everyone.group(), bool(example.args or example.kwargs))
    if others:
        raise PlanError("some ranks gave parallelize an example call and others none; give it on every rank")
    return bool(first)


def require_unparallelized(model: nn.Module, axes: Axes) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"parallelize takes an nn.Module, not a {type(model).__name__}")
    tensors = [(name, x) for name, x in model.named_parameters() if not nn.parameter.is_lazy(x)]
    form = repr([(name, x.shape, x.dtype, x.is_meta) for name, x in (*tensors, *model.named_buffers())])
    told = values_of(axes.everyone.group(), [_fault(model), xxhash.xxh3_64_hexdigest(form.encode())])
    for fault, _ in told:
        if fault is not None:
            raise PlanError(fault)
    if any(form != told[0][1] for _, form in told):
        raise PlanError("the ranks' models differ in their tensors' names, shapes or dtypes, or in being on meta")


def _fault(model: nn.Module) -> str | None:
    kind = getattr(model, "_fsdp_plain_class", type(model)).__name__
    if any("_parallel_plan" in vars(module) for module in model.modules()):
        return f"parallelize was already called on this {kind}, or on a part of it; call it once, on the whole model"
    if any(isinstance(x, DTensor) for x in model.parameters()) or any(
        isinstance(m, FSDPModule) for m in model.modules()
    ):
        return f"this {kind} is already sharded; parallelize takes the model as it is on one device"
    if hasattr(model, "_orig_mod"):
        return "parallelize takes the model before torch.compile; give it compile=True to have the blocks compiled"
    if next(model.parameters(), None) is None or type(model).forward is nn.Module.forward:
        return f"this {kind} has no parameters or no forward"
    if any(map(nn.parameter.is_lazy, model.parameters())):
        return f"this {kind} has parameters with no shape yet; run one forward before parallelize"
    # An optimizer that only a cycle of garbage keeps alive is no fault.
    if _has_optimizer(model) and (gc.collect(), _has_optimizer(model))[1]:
        return f"an optimizer holds this {kind}'s parameters, which parallelize replaces; make the optimizer afterwards"
    return None


def _has_optimizer(model: nn.Module) -> bool:
    own = set(map(id, model.parameters()))
    optimizers = (each for each in gc.get_objects() if issubclass(type(each), torch.optim.Optimizer))
    groups = (group for optimizer in optimizers for group in vars(optimizer).get("param_groups", ()))
    return any(id(parameter) in own for group in groups for parameter in group["params"])


def checked_stages(axes: Axes, schedule: str, stages: Any) -> tuple[int, list[int] | None]:
    """How many there are, and the blocks that the user gives each. Without the axis `pp` there is one."""
    if axes.pipeline is not None and len(values_of(axes.everyone.group(), repr((schedule, stages)))) > 1:
        raise PlanError("the ranks gave parallelize different values of schedule or stages")
    sizes = list(stages) if isinstance(stages, list | tuple) else None
    if not (stages is None or is_count(stages) or (sizes and all(is_count(size, 0) for size in sizes))):
        raise PlanError(f"stages is their number, or a list of the number of blocks in each; got {stages!r}")
    if axes.pipeline is None:
        PipelineSchedule(schedule, 1, 1)
        return 1, None
    return PipelineSchedule(schedule, axes.pipeline.size(), 1, len(sizes) if sizes else stages).stages or 1, sizes


def require_splittable(model: nn.Module, axes: Axes, attention: str) -> None:
    if axes.context is not None and len(values_of(axes.everyone.group(), repr(attention))) > 1:
        raise PlanError("the ranks gave parallelize different values of attention")
    if attention not in METHODS:
        raise PlanError(f"attention is one of {METHODS}; got {attention!r}")
    if axes.context is not None:
        require_readable(model)


def checked_experts(axes: Axes, ep: Any, experts: Any) -> tuple[ExpertRanks | None, Wanted]:
    """The ranks and the modules, if any experts are to be split."""
    if len(values_of(axes.everyone.group(), repr((ep or 1, experts)))) > 1:
        raise PlanError("the ranks gave parallelize different values of ep or experts")
    if ep is not None and not is_count(ep):
        raise PlanError(f"ep is a number of ranks; got {ep!r}")
    require_wanted(experts)
    if ep in (None, 1) and experts is None:
        return None, None
    return ExpertRanks.of(axes, ep or 1), ExpertParallel() if experts is None else experts


def checked_fp8(fp8: Any, axes: Axes, example: Example) -> str | None:
    """What the scales are for, or None without fp8."""
    if not (isinstance(fp8, bool) or fp8 in ("row", "tensor")):
        raise PlanError(f'fp8 is True, False, "row" or "tensor"; got {fp8!r}')
    if fp8 and not (example.args or example.kwargs):
        raise PlanError("parallelize needs an example call to choose the layers for fp8: give it args= or kwargs=")
    if fp8 and axes.data.device_type == "cuda":
        least = tuple(min(values_of(axes.everyone.group(), torch.cuda.get_device_capability(axes.data.device))))
        if least < (8, 9):
            raise PlanError(f"fp8 needs GPUs of compute capability 8.9 or more, such as H100s; one here has {least}")
    return "row" if fp8 is True else fp8 or None


def checked_policies(precision: Any, offload: Any) -> tuple[MixedPrecisionPolicy, OffloadPolicy]:
    for name, policy, kind in (("mp", precision, MixedPrecisionPolicy), ("offload", offload, OffloadPolicy)):
        if policy is not None and not isinstance(policy, kind):
            raise TypeError(f"{name}_policy is a {kind.__name__} of shardmesh.parallel; got {policy!r}")
    return precision or MixedPrecisionPolicy(), offload or OffloadPolicy()


def require_valid(options: BlockOptions, memory_limit: Any, slice_positions: Any) -> None:
    if not (slice_positions is None or is_count(slice_positions)):
        raise PlanError(f"slice_positions is a number of positions, such as 16384; got {slice_positions!r}")
    if options.recompute not in _RECOMPUTE:
        raise PlanError(f"recompute is one of {_RECOMPUTE}; got {options.recompute!r}")
    if not is_count(options.keep_matmuls, 0) or (options.keep_matmuls and options.recompute != "selective"):
        raise PlanError(f'keep_matmuls is a count, for recompute="selective"; got {options.keep_matmuls!r}')
    if options.offload_inputs and options.recompute == "none":
        raise PlanError('offload_inputs is for recomputed blocks; give recompute too, such as "full"')
    if memory_limit is not None and (not isinstance(memory_limit, int | float) or not memory_limit >= 1):
        raise PlanError(f"memory_limit is a number of bytes, such as 70 * 2**30; got {memory_limit!r}")


def checked_blocks(model: nn.Module, blocks: Sequence[str | nn.Module]) -> list[str]:
    names = {module: name for name, module in model.named_modules() if name}
    by_name = dict(model.named_modules(remove_duplicate=False))
    chosen = []
    for block in [blocks] if isinstance(blocks, str) else blocks:
        module = by_name.get(block) if isinstance(block, str) else block
        shown = repr(block) if isinstance(block, str) else f"a {type(block).__name__}"
        if not isinstance(module, nn.Module) or module not in names:
            raise PlanError(f"blocks has {shown}, which is no submodule of this {type(model).__name__}")
        if type(module).forward is nn.Module.forward:
            raise PlanError(f"blocks has {shown}, which has no forward; give the modules in it")
        chosen.append(names[module])
    for name in chosen:
        if outer := next((other for other in chosen if name.startswith(f"{other}.")), None):
            raise PlanError(f"blocks has {name!r} and {outer!r}, which holds it; give one of them")
    return list(dict.fromkeys(chosen))
