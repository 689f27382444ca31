"""What every integration needs around `parallelize`."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from shardmesh.checkpoint import load_pretrained
from shardmesh.checkpoint.errors import listing
from shardmesh.checkpoint.io.storage import Location
from shardmesh.checkpoint.state.adapters import is_adapted
from shardmesh.dtensor import DTensor
from shardmesh.dtensor.nested import mapped
from shardmesh.parallel import PlanError
from shardmesh.parallel.rows.forward import computed


def is_blank(model: nn.Module) -> bool:
    return any(x.is_meta for x in model.parameters())


def plan_in(model: Any) -> Any:
    """None if it is not parallelized. peft's wrapper hands on the attributes of a base that is."""
    return getattr(model, "_parallel_plan", None)


def base_of(model: Any) -> nn.Module:
    """The model inside peft's wrapper, if there is one."""
    return model.get_base_model() if is_adapted(model) else model


def whole(value: Any) -> Any:
    """With plain tensors, the same on all ranks, in place of sharded and lazy ones."""
    return mapped(DTensor.full_tensor, computed(value), DTensor)


def load_what_fits(model: nn.Module, folder: Location, device: torch.device) -> None:
    """As `from_pretrained` does, it initializes what the folder lacks, with a warning."""
    if missing := load_pretrained(model, folder, strict=False, device=device).missing_keys:
        warnings.warn(f"{folder} has no weights for {listing(missing)}, which start anew", stacklevel=2)


@contextmanager
def optimizers_following(optimizers: Iterable[torch.optim.Optimizer], model: nn.Module) -> Iterator[None]:
    """Those that the user made of the whole model get the parameters that replace its own."""
    groups = []
    for optimizer in optimizers:
        if optimizer.state:
            raise PlanError("the optimizer has state of the whole model; make it after the model is sharded")
        groups += [(group, group["params"]) for group in optimizer.param_groups]
    names = {x: name for name, x in model.named_parameters()}
    for group, _ in groups:
        group["params"] = []
    try:
        yield
    finally:
        for group, before in groups:
            group["params"] = [model.get_parameter(names[x]) if x in names else x for x in before]
