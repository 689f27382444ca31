"""Following a program's steps: which phase it is in, and which blocks are parameters, gradients or state."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from shardmesh.dtensor.nested import found
from shardmesh.dtensor.tensor import local_of
from shardmesh.parallel.fsdp import CPUOffloadPolicy
from shardmesh.parallel.fsdp.slots import slots_of
from shardmesh.parallel.simulation.fake import FakeDevice
from shardmesh.parallel.simulation.like_cuda import default_to_foreach
from shardmesh.parallel.simulation.timeline import Block


class Steps:
    """The steps of one model.

    Attributes:
        before_backward: The timeline's moments at which the backward passes of the last step began.
        after_backward: Those at which they ended.
    """

    def __init__(self, model: nn.Module, device: FakeDevice) -> None:
        self.model, self.device, self.timeline = model, device, device.timeline
        self.before_backward: list[int] = []
        self.after_backward: list[int] = []
        self._check_model()
        self._mark((*model.parameters(), *model.buffers()), "parameters")
        for block in self._blocks(model.parameters()):
            block.has_values = False
        slots = [slot for module in model.modules() for slot in slots_of(module).values()]
        for block in self._blocks(s.sharded() for s in slots if isinstance(s.sharding.offload, CPUOffloadPolicy)):
            block.on_host = True

    def _check_model(self) -> None:
        for name, tensor in (*self.model.named_parameters(), *self.model.named_buffers()):
            if tensor.is_meta:
                raise ValueError(
                    f"{name!r} is still on meta: end the setup with model.to_empty(device=mesh.device), before making "
                    "the optimizer, as the real job would. In an estimate that takes no memory"
                )

    def _blocks(self, values: Iterable[Any]) -> list[Block]:
        return [self.device.block_of(local_of(x)) for x in found(list(values))]

    def _mark(self, values: Iterable[Any], kind: str) -> list[Block]:
        blocks = self._blocks(values)
        for block in blocks:
            block.kind = kind
        return blocks

    def run(self, step: Callable[[], object]) -> None:
        self.before_backward, self.after_backward = [], []
        self.device.flops = self.device.model_flops = 0
        self.timeline.enter("forward")
        with self._watching():
            step()

    @contextmanager
    def _watching(self) -> Iterator[None]:
        real_backward = torch.autograd.backward

        def backward(*args: Any, **kwargs: Any) -> None:
            if self.timeline.phase == "backward":  # Reentrant checkpointing runs one pass inside another.
                return real_backward(*args, **kwargs)
            self.before_backward.append(self.timeline.now)
            self.timeline.enter("backward")
            real_backward(*args, **kwargs)
            self._mark((parameter.grad for parameter in self.model.parameters()), "gradients")
            self.after_backward.append(self.timeline.now)
            self.timeline.phase = "forward"

        with (
            mock.patch.object(torch.autograd, "backward", backward),
            register_optimizer_step_pre_hook(self._before_optimizer),
            register_optimizer_step_post_hook(self._after_optimizer),
        ):
            yield

    def _before_optimizer(self, optimizer: Optimizer, *_: Any) -> None:
        if self.timeline.phase != "backward":  # A gradient hook may run an optimizer.
            self.timeline.enter("optimizer")
        for group in optimizer.param_groups:
            if not any(block.on_host for block in self._blocks(group["params"])):
                default_to_foreach(optimizer, group)

    def _after_optimizer(self, optimizer: Optimizer, *_: Any) -> None:
        for parameter, state in optimizer.state.items():
            if isinstance(parameter, Tensor):
                (home,) = self._blocks([parameter])
                for block in self._mark(state.values(), "optimizer"):
                    block.on_host |= home.on_host
        if self.timeline.phase == "optimizer":
            self.timeline.phase = "forward"
