"""From what a trainer is given as its model, to a sharded one that has its weights, and back to a folder."""

from __future__ import annotations

import inspect
import os
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from torch import nn

from shardmesh import checkpoint
from shardmesh.checkpoint.ranks import CheckpointRanks
from shardmesh.checkpoint.state.adapters import is_adapted
from shardmesh.checkpoint.state.materializing import materialize
from shardmesh.dtensor import DeviceMesh
from shardmesh.integrations.sharding import base_of, is_blank, load_what_fits
from shardmesh.parallel import PlanError, parallelize
from shardmesh.parallel.analysis.host_generators import host_generators_kept
from shardmesh.parallel.rows.axes import Axes

Name = str | os.PathLike[str]


def on_meta(name: Name, **options: Any) -> nn.Module:
    """The model of a folder or of the hub, with no weights, in the class that saved it. `options` change its config."""
    dtype = options.pop("dtype", torch.float32)
    config = transformers.AutoConfig.from_pretrained(name, **options)
    kind = getattr(transformers, next(iter(config.architectures or ()), ""), None)
    if kind is None:
        raise PlanError(f"transformers has no class for {name}; build the model on meta, and give pretrained={name!r}")
    with torch.device("meta"):
        return kind._from_config(config, dtype=config.dtype if dtype == "auto" else dtype)


def shares_of(mesh: DeviceMesh) -> int:
    return Axes.of(mesh).shares


def source_of(model: nn.Module, pretrained: Name | bool | None) -> Name | None:
    """Where a model's weights are to be read. A config from a folder may as well be meant to train from scratch."""
    own = getattr(getattr(model, "config", None), "name_or_path", None) or None
    if not is_blank(model):
        if pretrained:
            raise PlanError("pretrained= is for a model on meta, and this one has its weights")
        return None
    if pretrained is None and own:
        raise PlanError(f"the model is on meta; give pretrained=True for the weights of {own}, or False for new ones")
    if pretrained is True and not own:
        raise PlanError("the model's config comes from no folder; give pretrained= the name of one")
    return own if pretrained is True else pretrained or None


def shard(model: nn.Module, mesh: DeviceMesh, batch: Mapping[str, Any], options: dict[str, Any]) -> None:
    """The example leaves out what the forward does not name, which a `compute_loss` of the user's may take."""
    names = inspect.signature(type(base_of(model)).forward).parameters
    if "args" not in options:
        options = {"kwargs": {name: x for name, x in batch.items() if name in names}, **options}
    parallelize(model, mesh, **options)


def keep_names(model: nn.Module) -> None:
    """transformers looks a model up by the name of its class, as to smooth its labels. `fully_shard` changes that."""
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel) and hasattr(module, "_fsdp_plain_class"):
            vars(module)["_get_name"] = partial(str, module._fsdp_plain_class.__name__)


def example_of(loader: Any) -> Mapping[str, Any]:
    """The first batch, which the loader must give again."""
    loader = getattr(loader, "base_dataloader", loader)

    def first() -> Any:
        with host_generators_kept():
            return next(iter(loader), None)

    if (batch := first()) is None:
        raise PlanError("the data set gives no batch, and the model is sharded by an example")
    if isinstance(getattr(loader, "dataset", None), torch.utils.data.IterableDataset):
        again = first() or {}
        if not all(torch.equal(x, again.get(key, x.new_empty(0))) for key, x in batch.items() if torch.is_tensor(x)):
            raise PlanError(
                "the data set does not start again when it is read again, so no batch can be spared as the example; "
                'give one as parallel_options={"kwargs": batch}'
            )
    return batch


def fill(model: nn.Module, source: Name | None, device: torch.device) -> None:
    """For a sharded model on meta."""
    if is_adapted(model):
        from shardmesh.integrations.peft import load_base

        load_base(model, source and _folder_of(source))
    elif source is None:
        materialize(model, device, set(model.state_dict()))
    else:
        load_what_fits(model, _folder_of(source), device)


def _folder_of(name: Name) -> Name:
    if os.path.exists(name) or "://" in str(name):
        return name
    wanted = ["model*.safetensors", "*config.json", "model.safetensors.index.json"]
    folders: list[str] = []
    CheckpointRanks.of(None, False).stage(lambda: folders.append(snapshot_download(str(name), allow_patterns=wanted)))
    return folders[0]


def export(model: nn.Module, folder: str) -> None:
    if is_adapted(model):
        from shardmesh.integrations.peft import export_adapter

        export_adapter(model, folder)
    else:
        checkpoint.export_pretrained(model, folder)
