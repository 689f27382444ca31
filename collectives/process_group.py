"""Groups as `torch.distributed` sees them, so that its calls go through the same back ends and the same watchdog."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardmesh.collectives.backends.base import Work
from shardmesh.collectives.torch_private import register_process_group

if TYPE_CHECKING:
    from shardmesh.collectives.group import Group

BACKEND = "shardmesh"

_OPS = {"SUM": "sum", "AVG": "avg", "MIN": "min", "MAX": "max", "PRODUCT": "product"}
_adapters: dict[Group, GroupAdapter] = {}


def install_default(world: Group) -> None:
    """Make the world torch's default process group. `new_group` then makes groups of ours too."""

    def create(options: Any, _: Any) -> GroupAdapter:
        ranks = options.global_ranks_in_group
        return GroupAdapter(world.subgroup(ranks).channel(options.group_id) if ranks else world, options.group_id)

    dist.Backend.register_backend(BACKEND, create, extended_api=True, devices=["cpu", "cuda"])
    # torch would wrap the hook to label tracebacks by rank, which the launcher does already.
    hook = sys.excepthook
    store = dist.PrefixStore("torch", world._job.store)
    dist.init_process_group(BACKEND, store=store, rank=world.rank, world_size=world.size)
    sys.excepthook = hook


def remove_default() -> None:
    _adapters.clear()
    if isinstance(dist.group.WORLD, GroupAdapter):
        dist.destroy_process_group()


def process_group_of(group: Group) -> dist.ProcessGroup:
    default = dist.group.WORLD
    if isinstance(default, GroupAdapter) and default.group is group:
        return default
    if group not in _adapters:
        _adapters[group] = GroupAdapter(group, f"{BACKEND}{group.name}")
    # Each time, since `destroy_process_group` makes torch forget all groups.
    register_process_group(_adapters[group], BACKEND, group.ranks, group._job.store)
    return _adapters[group]


class _TorchWork(dist.Work):
    def __init__(self, works: Sequence[Work], result: Any, then: Callable[[], object] | None) -> None:
        super().__init__()
        self.works, self.value, self.then = works, result, then

    def wait(self, timeout: Any = None) -> bool:
        for work in self.works:
            work.wait()
        then, self.then = self.then, None
        if then is not None:
            with torch.no_grad():
                then()
        return True

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self.works) and self.wait()

    def result(self) -> Any:
        self.wait()
        return self.value

    def get_future(self) -> Any:
        devices = list({tensor.device for tensor in self.value if tensor.is_cuda})
        future: torch.futures.Future[Any] = torch.futures.Future(devices=devices)  # type: ignore[arg-type]
        future.set_result(self.result())
        return future


def _op(options: Any) -> str:
    op = getattr(options, "reduceOp", options) if options is not None else dist.ReduceOp.SUM
    name = getattr(op, "op", op).name
    if name not in _OPS:
        raise NotImplementedError(f"ReduceOp.{name} is not supported; use one of {', '.join(_OPS)}")
    return _OPS[name]


def _later(options: Any) -> bool:
    return getattr(options, "asyncOp", True)


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def _numels(tensors: Sequence[Tensor]) -> list[int]:
    return [tensor.numel() for tensor in tensors]


def _into(outs: Sequence[Tensor], start: Callable[[Tensor], Work], keep: bool = False) -> _TorchWork:
    """Run `start` on one contiguous buffer that stands for `outs`, and holds their values if `keep`."""
    if len(outs) == 1 and outs[0].is_contiguous():
        return _TorchWork([start(outs[0])], list(outs), None)
    if len(outs) == 1:
        buffer = outs[0].detach().contiguous() if keep else outs[0].new_empty(outs[0].shape)
    else:
        buffer = _joined(outs) if keep else outs[0].new_empty(sum(_numels(outs)))

    def unpack() -> None:
        for out, piece in zip(outs, buffer.view(-1).split(_numels(outs)), strict=True):
            out.copy_(piece.view(out.shape))

    return _TorchWork([start(buffer)], list(outs), unpack)


def _all_of(works: Sequence[_TorchWork]) -> _TorchWork:
    return _TorchWork(
        [Work(work.wait, work.is_completed) for work in works], [out for work in works for out in work.value], None
    )


class GroupAdapter(dist.ProcessGroup):
    """torch calls these methods by name, with the arguments of its C++ class; some have two names across versions."""

    def __init__(self, group: Group, name: str) -> None:
        super().__init__(group.rank, group.size)  # type: ignore[call-arg, arg-type]
        self.group, self.label = group, name

    @property
    def group_name(self) -> Any:
        return self.label

    def getGroupName(self) -> str:
        return self.label

    def getBackendName(self) -> str:
        return BACKEND

    def allreduce(self, tensors: Any, opts: Any = None) -> Any:  # type: ignore[override]
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        return _into(tensors, lambda buffer: self.group.all_reduce(buffer, _op(opts), _later(opts)), keep=True)

    allreduce_coalesced = allreduce

    def reduce(self, tensors: Any, opts: Any) -> Any:  # type: ignore[override]
        return self.allreduce(tensors if self.group.rank == opts.rootRank else [t.clone() for t in tensors], opts)

    def broadcast(self, tensors: Any, opts: Any = None) -> Any:  # type: ignore[override]
        root = getattr(opts, "rootRank", 0)
        return _into(tensors, lambda buffer: self.group.broadcast(buffer, root, _later(opts)), keep=True)

    def allgather(self, outs: Any, tensors: Any, opts: Any = None) -> Any:  # type: ignore[override]
        own, sizes = tensors[0].contiguous(), _numels(outs[0])
        uneven = None if len(set(sizes)) == 1 else sizes
        return _into(outs[0], lambda buffer: self.group.all_gather(buffer, own, uneven, _later(opts)))

    def all_gather_single(self, out: Tensor, tensor: Tensor, opts: Any = None) -> Any:  # type: ignore[override]
        return _into([out], lambda buffer: self.group.all_gather(buffer, tensor.contiguous(), None, _later(opts)))

    def all_gather_single_coalesced(self, outs: Any, tensors: Any, opts: Any = None) -> Any:  # type: ignore[override]
        return _all_of([self.all_gather_single(out, tensor, opts) for out, tensor in zip(outs, tensors, strict=True)])

    def reduce_scatter(self, outs: Any, tensors: Any, opts: Any = None) -> Any:  # type: ignore[override]
        whole, sizes = _joined(tensors[0]), _numels(tensors[0])
        return _into(outs, lambda buffer: self.group.reduce_scatter(buffer, whole, _op(opts), sizes, _later(opts)))

    def reduce_scatter_single(self, out: Tensor, tensor: Tensor, opts: Any = None) -> Any:  # type: ignore[override]
        whole = tensor.contiguous()
        return _into([out], lambda buffer: self.group.reduce_scatter(buffer, whole, _op(opts), None, _later(opts)))

    def reduce_scatter_single_coalesced(self, outs: Any, tensors: Any, opts: Any = None) -> Any:  # type: ignore[override]
        return _all_of([self.reduce_scatter_single(out, whole, opts) for out, whole in zip(outs, tensors, strict=True)])

    def alltoall(self, outs: Any, tensors: Any, opts: Any = None) -> Any:  # type: ignore[override]
        sent, sizes = _joined(tensors), (_numels(outs), _numels(tensors))
        return _into(outs, lambda buffer: self.group.all_to_all(buffer.view(-1), sent, *sizes, _later(opts)))

    def all_to_all_single(  # type: ignore[override]
        self, out: Tensor, tensor: Tensor, out_sizes: Any, in_sizes: Any, opts: Any = None
    ) -> Any:
        sent, sizes = tensor.contiguous(), (out_sizes or None, in_sizes or None)
        return _into([out], lambda buffer: self.group.all_to_all(buffer, sent, *sizes, _later(opts)))

    def gather(self, outs: Any, tensors: Any, opts: Any) -> Any:  # type: ignore[override]
        def start(buffer: Tensor | None) -> Work:
            return self.group.gather(buffer, tensors[0].contiguous(), opts.rootRank, None, _later(opts))

        return _into(outs[0], start) if self.group.rank == opts.rootRank else _TorchWork([start(None)], [], None)

    def scatter(self, outs: Any, tensors: Any, opts: Any) -> Any:  # type: ignore[override]
        whole = _joined(tensors[0]) if self.group.rank == opts.rootRank else None
        return _into(outs, lambda buffer: self.group.scatter(buffer, whole, opts.rootRank, None, _later(opts)))

    def send(self, tensors: Any, peer: int, tag: int = 0) -> Any:  # type: ignore[override]
        return _TorchWork([self._tagged(tag).send(tensors[0].contiguous(), peer, async_op=True)], tensors, None)

    def recv(self, tensors: Any, peer: int, tag: int = 0) -> Any:  # type: ignore[override]
        return _into(tensors, lambda buffer: self._tagged(tag).recv(buffer, peer, async_op=True))

    def _tagged(self, tag: int) -> Group:
        return self.group.channel(f"tag{tag}") if tag else self.group

    def recv_anysource(self, tensors: Any, tag: int) -> Any:
        raise NotImplementedError("recv needs `src`: receiving from any rank is not supported")

    def barrier(self, opts: Any = None) -> Any:  # type: ignore[override]
        # Scripts rely on torch's NCCL barrier also waiting for the current stream.
        if torch.cuda.is_initialized():
            torch.cuda.current_stream().synchronize()
        return _TorchWork([self.group.barrier(async_op=True)], [], None)

    _allgather_base = all_gather_single  # type: ignore[assignment]
    allgather_into_tensor_coalesced = all_gather_single_coalesced  # type: ignore[assignment]
    _reduce_scatter_base = reduce_scatter_single  # type: ignore[assignment]
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced  # type: ignore[assignment]
    alltoall_base = all_to_all_single  # type: ignore[assignment]
