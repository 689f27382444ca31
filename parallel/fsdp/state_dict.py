"""Makes `state_dict` and `load_state_dict` deal in shards, whatever is gathered at the time."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from shardmesh.dtensor import DTensor
from shardmesh.dtensor.pickling import require_own_part
from shardmesh.parallel.fsdp.slots import claim_slots, slots_of


def register_hooks(module: nn.Module) -> None:
    """For a module that itself holds sharded parameters."""
    module.register_state_dict_pre_hook(_before_state_dict)
    module.register_load_state_dict_pre_hook(_before_load)
    module.register_load_state_dict_post_hook(claim_slots)


def _before_state_dict(module: nn.Module, prefix: str, keep_vars: bool) -> None:
    # Only hides what is gathered: a rank that freed it alone would later gather alone.
    for slot in slots_of(module).values():
        for unit in slot.units:
            unit.hide()


def _before_load(module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any) -> None:
    """Drop gathered copies of the old weights, and split whole tensors so that `assign=True` installs shards."""
    assigns = metadata.get("assign_to_params_buffers", False)
    for name, slot in slots_of(module).items():
        for unit in slot.units:
            unit.release()
        value, old, sharding = state.get(prefix + name), slot.sharded(), slot.sharding
        if not isinstance(value, Tensor) or old is None or value.shape != sharding.layout.shape:
            continue  # torch reports it
        if isinstance(value, DTensor):
            require_own_part(prefix + name, value)
        if not sharding.fits(value) or (assigns and not value.is_meta and value.device.type != sharding.device.type):
            value = sharding.shard(value)
        if assigns and not torch.__future__.get_swap_module_params_on_conversion():
            value = nn.Parameter(value, old.requires_grad)
            for tied in sharding.slots:
                if tied.sharded() is old:
                    tied.module._parameters[tied.name] = value
        state[prefix + name] = value


def save_unless_sharded(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in `save_pretrained`, which would fail on a shard's memory, and on the first rank only."""
    if kwargs.get("state_dict") is None and any(isinstance(x, DTensor) for x in module.state_dict().values()):
        is_adapted = type(module).__module__.startswith("peft.")
        call = "integrations.peft.export_adapter" if is_adapted else "checkpoint.export_pretrained"
        raise RuntimeError(f"save_pretrained cannot write shards; call shardmesh.{call}(model, folder) on every rank")
    return type(module).save_pretrained(module, *args, **kwargs)
