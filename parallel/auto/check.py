"""Checking a plan against the unsplit model, on copies that share its weights."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from shardmesh.dtensor import DeviceMesh
from shardmesh.dtensor.nested import found
from shardmesh.dtensor.torch_private import pytree
from shardmesh.parallel.analysis.example import Example, checksum
from shardmesh.parallel.analysis.model import ModelAnalysis
from shardmesh.parallel.analysis.trace import stand_in
from shardmesh.parallel.errors import PlanError
from shardmesh.parallel.tensor.plan import parallelize_module
from shardmesh.parallel.tensor.styles import ParallelStyle
from shardmesh.parallel.verification.compare import compare


def require_equal_ranks(model: nn.Module, example: Example, mesh: DeviceMesh) -> None:
    """What a plan leaves whole is not broadcast, and ranks that trace different runs could make different plans."""
    tensors: dict[str, torch.Tensor] = {f"parameter {name}": parameter for name, parameter in model.named_parameters()}
    inputs = found(pytree.tree_leaves((example.args, example.kwargs)))
    tensors |= {f"example tensor {index}": x for index, x in enumerate(inputs)}
    first, *others = mesh.group(0).exchange({name: checksum(x) for name, x in tensors.items()})
    for rank, sums in enumerate(others, 1):
        name = next((name for name in first | sums if first.get(name) != sums.get(name)), None)
        if name is not None:
            raise PlanError(
                f"{name} differs between ranks 0 and {rank} of {mesh}; tensor parallelism needs the same model and "
                "inputs on each, so call torch.manual_seed with one seed before making them"
            )


class _WithoutFusedDropout(TorchFunctionMode):
    """A fused attention kernel draws its mask for the heads that it is given, so ranks cannot match one device."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, is_attention = kwargs or {}, func is F.scaled_dot_product_attention
        if not (is_attention and args) or args[0].is_cpu:
            return func(*args, **kwargs)
        return func(*args[:4], 0.0, *args[5:], **kwargs) if args[4:] else func(*args, **kwargs | {"dropout_p": 0.0})


def first_difference(analysis: ModelAnalysis, mesh: DeviceMesh, plan: Mapping[str, ParallelStyle]) -> str | None:
    """How the model under this plan differs from the unsplit one, if it does. The answer is the same on all ranks."""
    reference, model = (stand_in(analysis.model, lambda _, parameter: parameter.detach()) for _ in range(2))
    # Weights often wait on the CPU until they are sharded, and may not fit whole on an accelerator.
    parallelize_module(
        model, DeviceMesh(next(model.parameters()).device.type, mesh.group(0).ranks), plan, src_data_rank=None
    )
    logs = [(log, len(log)) for trace in analysis.traces for log in trace.logs]
    for training in dict.fromkeys(mode.training for mode in analysis.modes):
        with _WithoutFusedDropout(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The real run will give them, from the user's own line.
            try:
                report = compare(reference.train(training), model.train(training), analysis.example, mesh.group(0))
                difference = None if report.ok else str(report)
            except Exception as error:  # The model's own code may refuse a DTensor in any way.
                difference = f"{type(error).__name__}: {error}".splitlines()[0]
        for log, length in logs:
            del log[length:]
        difference = next(filter(None, mesh.group(0).exchange(difference)), None)
        if difference is not None:
            return difference
    return None
