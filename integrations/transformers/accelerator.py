"""The trainer's `Accelerator`, for a program in which every rank has the whole batch."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.data_loader import prepare_data_loader
from torch import Tensor, nn
from torch.utils.data import DataLoader

from shardmesh.dtensor.nested import mapped
from shardmesh.integrations.sharding import whole


class WholeBatches(Accelerator):
    """To the code that uses it there is one process. Only `is_main_process` and its kin tell the ranks apart."""

    num_processes, process_index = 1, 0

    def prepare_model(self, model: nn.Module, device_placement: bool | None = None, **_: Any) -> nn.Module:
        """The trainer shards its own models, once it has an example. Others, as for rewards, stay whole."""
        self._models.append(model)
        return model.to(self.device) if device_placement else model

    def prepare_data_loader(self, data_loader: DataLoader[Any], *args: Any, **kwargs: Any) -> DataLoader[Any]:
        if isinstance(seeding := data_loader.worker_init_fn, partial) and "rank" in seeding.keywords:
            data_loader.worker_init_fn = partial(seeding, rank=0)  # A collator must draw alike on all ranks.
        order = {"use_seedable_sampler": self.use_seedable_sampler, "data_seed": self.dataloader_config.data_seed}
        moves = {"put_on_device": True, "non_blocking": self.non_blocking, "dispatch_batches": False}
        return prepare_data_loader(data_loader, self.device, num_processes=1, process_index=0, **order, **moves)

    def no_sync(self, model: nn.Module) -> AbstractContextManager[None]:
        """Nothing to do: `forward_backward` holds the reductions back itself."""
        return nullcontext()

    def clip_grad_norm_(self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2) -> Tensor:
        self.unscale_gradients()
        if max_norm == torch.inf:  # Only the norm is wanted, for the log.
            return whole(nn.utils.get_total_norm([x.grad for x in parameters if x.grad is not None], norm_type))
        return whole(nn.utils.clip_grad_norm_(parameters, max_norm, norm_type))

    def gather(self, tensor: Any) -> Any:
        return whole(tensor)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """A last batch that is short is not filled up, but the trainer repeats its loss as if it were."""
        values, rows = whole(input_data), self.gradient_state.remainder
        if not (self.gradient_state.end_of_dataloader and rows > 0):
            return values
        return mapped(lambda x: x[:rows] if x.ndim else x, values)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        return mapped(lambda x: x * scale, whole(tensor))

    def pad_across_processes(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        return tensor
