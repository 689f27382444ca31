"""peft's adapters on a sharded model: a base that is loaded from `meta`, and the export."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from peft import PeftModel, get_peft_model_state_dict
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from torch import nn

from shardmesh.checkpoint import CheckpointError
from shardmesh.checkpoint.io.storage import Location
from shardmesh.checkpoint.ranks import CheckpointRanks
from shardmesh.checkpoint.state.materializing import default_device, materialize
from shardmesh.dtensor import DTensor
from shardmesh.integrations.sharding import load_what_fits, whole

__all__ = ["export_adapter", "load_base"]


def export_adapter(model: PeftModel, path: str | os.PathLike[str]) -> None:
    """Write what `save_pretrained` would, which `PeftModel.from_pretrained` opens. Every rank must call this.

    Only the adapters are gathered, and the first rank writes them.

    Example:
        >>> from peft import LoraConfig, PeftModel, get_peft_model
        >>> from shardmesh.integrations.peft import export_adapter
        >>> model = get_peft_model(nn.Sequential(nn.Linear(8, 8)), LoraConfig(r=2, target_modules=["0"]))
        >>> parallelize(model, mesh)
        >>> export_adapter(model, "adapter")
        >>> opened = PeftModel.from_pretrained(nn.Sequential(nn.Linear(8, 8)), "adapter")
        >>> print(opened.base_model.model[0].lora_A["default"].weight.shape)  # Whole again.
        torch.Size([2, 8])
    """
    _require_peft(model, "export_adapter")
    ranks, state = CheckpointRanks.of(None, False), model.state_dict()
    picked = {id(x) for name in model.peft_config for x in get_peft_model_state_dict(model, state, name).values()}
    for key, x in state.items():
        if id(x) in picked and isinstance(x, DTensor):
            gathered = x.full_tensor()
            state[key] = gathered.cpu() if ranks.rank == 0 else x
    # peft would compute a learnt prompt on the writing rank alone.
    prompted = [name for name, config in model.peft_config.items() if config.is_prompt_learning]
    prompts = {name: whole(model.get_prompt_embedding_to_save(name)) for name in prompted}
    with mock.patch.object(model, "get_prompt_embedding_to_save", prompts.get):
        ranks.on_first(partial(type(model).save_pretrained, model, os.fspath(path), state_dict=state))


def load_base(model: PeftModel, path: Location | None) -> None:
    """Fill the base of a model on `meta` from a Hugging Face folder, and give its LoRA adapters their first values.

    Every rank calls it, and reads only its own part. With no `path`, the base gets new weights too.

    Example:
        >>> from peft import LoraConfig, get_peft_model
        >>> from transformers import LlamaConfig, LlamaForCausalLM
        >>> from shardmesh.integrations.peft import load_base
        >>> config = LlamaConfig(vocab_size=50, hidden_size=64, intermediate_size=8, num_hidden_layers=1)
        >>> checkpoint.export_pretrained(LlamaForCausalLM(config), "base")  # In place of a download.
        >>> with torch.device("meta"):
        ...     base = LlamaForCausalLM(config)
        >>> model = parallelize(get_peft_model(base, LoraConfig(r=2, target_modules=["q_proj"])), mesh)
        >>> load_base(model, "base")
        >>> print(any(x.is_meta for x in model.parameters()))
        False
    """
    _require_peft(model, "load_base")
    blank = {x for x in model.modules() if any(each.is_meta for each in x.parameters())}
    _require_plain_initialization(model, blank)
    base, device = model.get_base_model(), default_device(model)
    with _without_adapters(base):
        if path is None:
            materialize(base, device, set(base.state_dict()))
        else:
            load_what_fits(base, path, device)
    blank = {x for x in blank if any(each.is_meta for each in x.parameters())}
    materialize(model, device, ())
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, ModulesToSaveWrapper):
                for copy in blank.intersection(module.modules_to_save.values()):
                    copy.load_state_dict(module.original_module.state_dict())
            elif isinstance(module, LoraLayer):
                _initialize(module, model.peft_config, blank)


def _require_peft(model: nn.Module, name: str) -> None:
    if not isinstance(model, PeftModel):
        raise CheckpointError(f"{name} takes a model from get_peft_model, not a {type(model).__name__}")


def _require_plain_initialization(model: PeftModel, blank: set[nn.Module]) -> None:
    for name, config in model.peft_config.items() if blank else ():
        kind = getattr(config, "init_lora_weights", None)
        if kind not in (True, "gaussian") or config.trainable_token_indices or config.layer_replication:
            raise CheckpointError(
                f"the adapter {name!r} cannot start from meta: only LoRA and DoRA with init_lora_weights=True or "
                "'gaussian' can. Load the base first, and then call get_peft_model"
            )


def _initialize(layer: Any, configs: dict[str, Any], blank: set[nn.Module]) -> None:
    for name, config in configs.items():
        if layer.lora_embedding_A in blank or (name in layer.lora_A and layer.lora_A[name] in blank):
            layer.reset_lora_parameters(name, config.init_lora_weights)
        if name in layer.lora_magnitude_vector and (magnitude := layer.lora_magnitude_vector[name]) in blank:
            weight = layer.get_base_layer().weight.to(magnitude.weight.dtype)
            magnitude.weight.copy_(magnitude.get_weight_norm(weight, 0, 0).view_as(magnitude.weight))


@contextmanager
def _without_adapters(base: nn.Module) -> Iterator[None]:
    """For a while its keys are those of its folder."""
    wrapped = [
        (parent._modules, name, child)
        for parent in base.modules()
        for name, child in parent._modules.items()
        if isinstance(child, BaseTunerLayer | ModulesToSaveWrapper)
    ]
    for table, name, child in wrapped:
        table[name] = child.original_module if isinstance(child, ModulesToSaveWrapper) else child.get_base_layer()
    try:
        yield
    finally:
        for table, name, child in wrapped:
            table[name] = child
