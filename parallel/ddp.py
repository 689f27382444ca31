"""`DistributedDataParallel` over a model whose parameters are split along another axis of the mesh.

DDP's reducer takes only plain tensors, and offers no way in before it has seen the parameters. So its constructor is
wrapped: DDP keeps the plain parameters, and the DTensors' gradients are averaged here when the backward pass ends.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from shardmesh.dtensor import DeviceMesh, DTensor, dynamo
from shardmesh.parallel import torch_private as private
from shardmesh.parallel.engine import Request, watch_backward
from shardmesh.parallel.errors import PlanError, warn
from shardmesh.parallel.fsdp.added_parameters import averaged
from shardmesh.parallel.replicas import broadcast_into

_construct = DistributedDataParallel.__init__
_PLACEHOLDER = "_reducer_placeholder"
# Those whose parameters the backward pass now running has reached, in the order in which it did.
_reached: dict[_Replicas, None] = {}


def accept_split_models() -> None:
    """Let DDP take modules that hold DTensors. For any other it does as before."""
    DistributedDataParallel.__init__ = _construct_over_dtensors  # type: ignore[method-assign]


@functools.wraps(_construct)
def _construct_over_dtensors(self: Any, module: nn.Module, *args: Any, **kwargs: Any) -> None:
    ignored = private.ignored_by_ddp(module)
    tensors = (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
    split = {name: x for name, x in tensors if isinstance(x, DTensor) and name not in ignored}
    if not split:
        return _construct(self, module, *args, **kwargs)
    with _hidden(module, split):
        _construct(self, module, *args, **kwargs)
    self.parameters_to_ignore.update(split)
    mesh = _mesh_across(dist.get_process_group_ranks(self.process_group), split)
    replicas = _Replicas(mesh, module, list(split))
    if kwargs.get("init_sync", True):
        replicas.broadcast(replicas.parameters() + replicas.buffers())
    self.register_forward_pre_hook(replicas.before_forward)
    watch_backward(_before_backward)


@contextmanager
def _hidden(module: nn.Module, split: dict[str, DTensor]) -> Iterator[None]:
    """The module without its DTensors. DDP refuses one with nothing to train, so a placeholder may stand for them."""
    places = []
    for path, tensor in split.items():
        owner, name = module.get_submodule(path.rpartition(".")[0]), path.rpartition(".")[2]
        places.append((owner._buffers if name in owner._buffers else owner._parameters, name, tensor))
    for table, name, _ in places:
        table[name] = None
    trained = [x for x in split.values() if x.requires_grad]
    if trained and not any(parameter.requires_grad for parameter in module.parameters()):
        module._parameters[_PLACEHOLDER] = nn.Parameter(torch.zeros(1, device=trained[0].device))
    try:
        yield
    finally:
        module._parameters.pop(_PLACEHOLDER, None)
        for table, name, tensor in places:
            table[name] = tensor  # type: ignore[assignment]


def _mesh_across(ranks: list[int], split: dict[str, DTensor]) -> DeviceMesh:
    for name, tensor in split.items():
        shared = sorted(set(ranks).intersection(tensor.device_mesh.group().ranks))
        if len(shared) > 1:
            raise PlanError(
                f"DistributedDataParallel would average {name} over ranks {shared}, which hold it together on "
                f"{tensor.device_mesh}; give it the data-parallel axis, as in device_mesh=mesh['dp']"
            )
    return DeviceMesh(tensor.device_mesh.device_type, ranks)


class _Replicas:
    """The DTensors of one wrapped module, of which each rank of `mesh` holds the same part."""

    def __init__(self, mesh: DeviceMesh, module: nn.Module, names: list[str]) -> None:
        self.mesh, self.module, self.names = mesh, module, frozenset(names)
        self.is_due = False  # As in DDP, the first backward pass after a forward outside `no_sync` averages.
        self.bucket_bytes = 0

    def parameters(self) -> list[Any]:
        return [parameter for name, parameter in self.module.named_parameters() if name in self.names]

    def buffers(self) -> list[Any]:
        return [buffer for name, buffer in self.module.named_buffers() if name in self.names]

    def broadcast(self, tensors: list[DTensor]) -> None:
        for tensor in tensors:
            local = tensor._local_tensor.data
            broadcast_into(local, self.mesh.group(), local.device)

    @dynamo.disable
    def before_forward(self, ddp: Any, _: object) -> None:
        _reached.pop(self, None)  # A pass that failed may have left it there.
        if private.ddp_broadcasts_buffers(ddp):
            self.broadcast(self.buffers())
        if not torch.is_grad_enabled():
            return
        self.is_due, self.bucket_bytes = ddp.require_backward_grad_sync, ddp.bucket_bytes_cap
        if private.ddp_is_joining(ddp):
            raise PlanError("DistributedDataParallel.join() cannot cover split parameters; give all ranks equal steps")
        if private.ddp_has_comm_hook(ddp):
            warn("DDP's communication hook gets only the plain parameters; the split ones' gradients are averaged")
        for parameter in self.parameters():
            if parameter.requires_grad and self._notice not in private.accumulation_hooks(parameter, internal=True):
                parameter.register_post_accumulate_grad_hook(self._notice)

    def _notice(self, _: torch.Tensor) -> None:
        if self.is_due:
            _reached[self] = None

    _notice.is_internal = True  # type: ignore[attr-defined]

    @torch.no_grad()
    def average(self) -> None:
        """One all-reduce for each bucket."""
        self.is_due = False
        for bucket in self._buckets():
            means = averaged(bucket, [parameter.grad for parameter in bucket], self.mesh, 1.0)
            for parameter, mean in zip(bucket, means, strict=True):
                grad = parameter.grad
                if isinstance(grad, DTensor) and isinstance(mean, DTensor) and grad.placements == mean.placements:
                    grad._local_tensor.copy_(mean._local_tensor)  # It keeps its memory, as a CUDA graph needs.
                else:
                    parameter.grad = mean

    def _buckets(self) -> Iterator[list[Any]]:
        """Cut by global sizes, so that ranks with unequal shards make the same calls."""
        bucket: list[Any] = []
        size = 0
        for parameter in (parameter for parameter in self.parameters() if parameter.requires_grad):
            if bucket and (size >= self.bucket_bytes or parameter.dtype != bucket[0].dtype):
                yield bucket
                bucket, size = [], 0
            bucket.append(parameter)
            size += parameter.numel() * parameter.element_size() // parameter.device_mesh.size()
        if bucket:
            yield bucket


def _before_backward(request: Request) -> Callable[[Any], None] | None:
    return _average_reached if request.accumulate_grad else None


def _average_reached(_: object) -> None:
    waiting = list(_reached)
    _reached.clear()
    for replicas in waiting:
        replicas.average()
