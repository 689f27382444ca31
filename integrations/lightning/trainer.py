"""The strategy for Lightning's `Trainer`."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import fsspec
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import ParallelStrategy
from torch import nn

from shardmesh import checkpoint
from shardmesh.checkpoint import CheckpointError
from shardmesh.integrations.lightning import extra_state
from shardmesh.integrations.lightning.on_mesh import OnMesh, without_reductions
from shardmesh.parallel import PlanError


class TrainerStrategy(OnMesh, ParallelStrategy):
    """Puts Lightning's `Trainer` on a mesh: the model is parallelized, and checkpoints are sharded folders.

    That model is the `LightningModule`, or if it has no `forward`, its only child with parameters.

    Args:
        mesh: As for `parallelize`. By default `dp` over all ranks.
        local_batches: Whether each data-parallel rank has its own batch, as is usual in Lightning.
        options: Other arguments of `parallelize`. With `tp` or `pp`, give an example as `args` or `kwargs`, or as the
            module's `example_input_array`.

    Example:
        >>> import lightning
        >>> from shardmesh.integrations.lightning import TrainerStrategy
        >>> class Task(lightning.LightningModule):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.model = nn.Linear(4, 6)
        ...
        ...     def training_step(self, batch):
        ...         return self.model(batch).square().mean()
        ...
        ...     def configure_optimizers(self):
        ...         return torch.optim.AdamW(self.parameters())
        >>> quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        >>> trainer = lightning.Trainer(accelerator="cpu", strategy=TrainerStrategy(mesh), max_epochs=1, **quiet)
        >>> trainer.fit(task := Task(), torch.utils.data.DataLoader(torch.ones(8, 4), batch_size=2))
        >>> print(trainer.global_step, task.model.weight.to_local().shape)
        2 torch.Size([3, 4])
    """

    restore_checkpoint_after_setup, lightning_restore_optimizer = True, False

    @property
    def is_distributed(self) -> bool:
        return self._options["local_batches"]

    def _configure_launcher(self) -> None:
        super()._configure_launcher()
        if self._layer_sync is not None:
            raise PlanError("this strategy cannot honour sync_batchnorm; local_batches=False gives the same numbers")

    def model_to_device(self) -> None:
        """Only its shards go there."""

    def _setup_model(self, model: Any) -> nn.Module:
        given, children = model.example_input_array, [x for x in model.children() if list(x.parameters())]
        example = {"kwargs": given} if isinstance(given, Mapping) else {"args": given}
        example = {"args": (given,)} if isinstance(given, torch.Tensor) else example
        is_shell = type(model).forward is LightningModule.forward and not list(model.parameters(recurse=False))
        sharded = children[0] if is_shell and len(children) == 1 else model
        if is_shell and sharded is model and (given is not None or {"args", "kwargs"} & self._options.keys()):
            raise PlanError("the example needs a forward: give the LightningModule one that calls its children")
        self._shard(sharded, self.precision_plugin.precision, **{} if given is None else example)
        model.to(self.root_device)  # Its metrics and other buffers.
        return model

    def block_backward_sync(self) -> AbstractContextManager[None]:
        return without_reductions(self.lightning_module)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        return self._reduced(tensor, group, reduce_op)

    def teardown(self) -> None:
        """The shards stay on their device."""
        for part in (self.precision_plugin, self.accelerator, self.checkpoint_io):
            part.teardown()

    def save_checkpoint(self, state: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        """Lightning's own state may hold any object, so it goes as the first rank's bytes of `torch.save`."""
        if storage_options is not None:
            raise CheckpointError("a sharded checkpoint takes no storage_options; give an fsspec URL")
        rest = dict(state)
        parts = {"model": rest.pop("state_dict")}
        if rest.pop("optimizer_states", None) is not None:
            parts["optimizers"] = self.optimizers
        data, tensors = extra_state.packed(rest)
        parts |= {"lightning": {"state": data if self.is_global_zero else b""}, "tensors": tensors}
        checkpoint.save(parts, checkpoint_id=filepath)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        """The weights and the optimizers are loaded in place."""
        module: Any = self.lightning_module
        own = {"state": b""}
        checkpoint.load({"lightning": own}, checkpoint_id=checkpoint_path, from_rank=0)
        rest, tensors = extra_state.unpacked(own["state"], module.state_dict(), weights_only)
        state = {"model": module, **({"tensors": tensors} if tensors else {})}
        if module.trainer.state.fn == "fit":
            state["optimizers"] = self.optimizers
        checkpoint.load(state, checkpoint_id=checkpoint_path, strict=module.strict_loading, from_rank=0)
        return {**rest, "state_dict": module.state_dict()}

    def remove_checkpoint(self, filepath: Any) -> None:
        storage, path = fsspec.url_to_fs(str(filepath))
        if self.is_global_zero and storage.exists(path):
            storage.rm(path, recursive=True)
