"""The strategy for `Fabric`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from lightning.fabric.strategies import ParallelStrategy
from lightning.fabric.strategies.strategy import _BackwardSyncControl
from torch import nn
from torch.utils._pytree import tree_leaves

from shardmesh import checkpoint
from shardmesh.checkpoint import CheckpointError, Stateful
from shardmesh.dtensor import DTensor
from shardmesh.integrations.lightning.on_mesh import OnMesh, without_reductions
from shardmesh.integrations.sharding import optimizers_following, whole

_VALUES = "fabric_values"


def _is_part(value: Any) -> bool:
    """Whether it is loaded in place, and not given back as a plain value."""
    return isinstance(value, Stateful) or any(isinstance(x, DTensor) for x in tree_leaves(value))


class _Accumulation(_BackwardSyncControl):
    def no_backward_sync(self, module: nn.Module, enabled: bool) -> AbstractContextManager[None]:
        return without_reductions(module, enabled)


class FabricStrategy(OnMesh, ParallelStrategy):
    """Puts Lightning's `Fabric` on a mesh: its `setup` parallelizes, and its `save` and `load` are sharded.

    Args:
        mesh: As for `parallelize`. By default `dp` over all ranks.
        local_batches: Whether each data-parallel rank has its own batch, as is usual in Lightning.
        options: Other arguments of `parallelize`. With `tp` or `pp`, give an example as `args` or `kwargs`.

    Example:
        >>> import lightning
        >>> from shardmesh.integrations.lightning import FabricStrategy
        >>> fabric = lightning.Fabric(accelerator="cpu", strategy=FabricStrategy(mesh))
        >>> fabric.launch()
        >>> model = nn.Linear(4, 6)
        >>> model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))
        >>> fabric.backward(model(torch.ones(2, 4)).sum())
        >>> optimizer.step()
        >>> fabric.save("run", {"model": model, "optimizer": optimizer})
        >>> print(model.weight.to_local().shape)
        torch.Size([3, 4])
    """

    def __init__(self, mesh: Any = None, *, local_batches: bool = True, **options: Any) -> None:
        super().__init__(mesh, local_batches=local_batches, **options)
        self._backward_sync_control = _Accumulation()

    def module_init_context(self, empty_init: bool | None = None) -> AbstractContextManager[Any]:
        """With `empty_init` on `meta`, and otherwise on the host."""
        stack = ExitStack()
        stack.enter_context(torch.device("meta" if empty_init else "cpu"))
        stack.enter_context(self.precision.module_init_context())
        return stack

    def module_to_device(self, module: nn.Module) -> None:
        """Only its shards go there."""

    def setup_module(self, module: nn.Module) -> nn.Module:
        self._shard(module, self.precision.precision)
        return module

    def setup_module_and_optimizers(self, module: nn.Module, optimizers: list[Any], scheduler: Any = None) -> Any:
        with optimizers_following(optimizers, module):
            return self.setup_module(module), optimizers, scheduler

    def all_reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        return self._reduced(tensor, group, reduce_op)

    def clip_gradients_norm(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return whole(super().clip_gradients_norm(*args, **kwargs))

    def save_checkpoint(
        self,
        path: Any,
        state: dict[str, Any],
        storage_options: Any = None,
        filter: dict[str, Callable[[str, Any], bool]] | None = None,
    ) -> None:
        if storage_options is not None:
            raise CheckpointError("a sharded checkpoint takes no storage_options; give an fsspec URL")
        values = {key: x for key, x in state.items() if not _is_part(x)}
        parts = {key: x for key, x in state.items() if key not in values}
        for key, keeps in (filter or {}).items():
            held = values if key in values else parts
            entries = held[key].state_dict() if isinstance(held[key], Stateful) else held[key]
            held[key] = {name: x for name, x in entries.items() if keeps(name, x)}
        checkpoint.save(parts | {_VALUES: values}, checkpoint_id=path)

    def load_checkpoint(self, path: Any, state: Any = None, strict: bool = True, weights_only: Any = None) -> Any:
        """Gives the plain values that `state` does not name. For `load_raw`, `path` is a Hugging Face folder."""
        if isinstance(state, nn.Module):
            checkpoint.load_pretrained(state, path, strict=strict)
            return {}
        if not isinstance(state, dict) or not state:
            raise CheckpointError("a sharded checkpoint is loaded in place: give fabric.load(path, {'model': model})")
        found: dict[str, Any] = {_VALUES: {}}
        checkpoint.load(found, checkpoint_id=path, from_rank=0)
        parts, values = {key: x for key, x in state.items() if _is_part(x)}, found[_VALUES]
        if strict and (missing := [key for key in state if key not in parts and key not in values]):
            raise CheckpointError(f"{path} has no {missing}; pass strict=False if that is meant")
        if parts:
            checkpoint.load(parts, checkpoint_id=path, strict=strict, from_rank=0)
        state.update({key: values.pop(key) for key in list(values) if key in state})
        return values
