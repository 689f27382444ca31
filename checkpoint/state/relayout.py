"""Moves the tensors of a state dict between layouts in memory: gathered, offloaded, broadcast, or cut to fit."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from shardmesh.checkpoint.errors import CheckpointError
from shardmesh.checkpoint.format import values
from shardmesh.checkpoint.format.boxes import slices
from shardmesh.checkpoint.format.dtypes import DTYPES, NAMES
from shardmesh.checkpoint.ranks import CheckpointRanks
from shardmesh.checkpoint.state.optimizers import is_counter
from shardmesh.checkpoint.state.shards import Local, finish_filling
from shardmesh.dtensor import DTensor
from shardmesh.dtensor.layout import Layout
from shardmesh.dtensor.movement.redistribute import move
from shardmesh.dtensor.nested import mapped
from shardmesh.dtensor.tensor import wrap


def gathered(tensor: torch.Tensor) -> torch.Tensor:
    """The whole tensor, on its mesh's device even if its shards are offloaded. All-gathers a DTensor."""
    if not isinstance(tensor, DTensor):
        return tensor.detach()
    layout, local = tensor._layout, tensor._current().detach()
    return move(local if local.is_meta else local.to(layout.mesh.device), layout, layout.replicated())


def exported(state: Any, full: bool, on_cpu: bool, keep: bool) -> Any:
    """A state dict with whole tensors, or on the CPU, or both. A rank that will not `keep` it only helps to gather."""
    done: dict[Any, Any] = {}

    def convert(tensor: torch.Tensor) -> torch.Tensor | None:
        if full:
            tensor = gathered(tensor)
        if not keep:
            return None
        if on_cpu and isinstance(tensor, DTensor):
            return wrap(tensor._current().detach().cpu(), tensor._layout)
        return tensor.cpu() if on_cpu else tensor

    def once(tensor: torch.Tensor) -> torch.Tensor | None:
        identity = Local.of(tensor).identity()
        if identity not in done:
            done[identity] = convert(tensor)
        return done[identity]

    return mapped(once, state, unshared=True) if full or on_cpu else state


def _cut(whole: torch.Tensor, layout: Layout, device: torch.device) -> torch.Tensor:
    """This rank's part of a tensor that it has whole, as a DTensor with memory of its own."""
    tensor = wrap(torch.empty(layout.local_shape, dtype=layout.dtype, device=device), layout)
    for box, view in Local.of(tensor).boxes():
        view.copy_(whole[slices(box)])
    finish_filling(tensor)
    return tensor


def fitted(value: Any, like: Any) -> Any:
    """`value` in the layout of `like`, which has its shape. Only a DTensor in another layout communicates."""
    if not isinstance(value, torch.Tensor) or not isinstance(like, torch.Tensor):
        return value
    if not isinstance(like, DTensor):
        return gathered(value) if isinstance(value, DTensor) else value
    if isinstance(value, DTensor) and (value.device_mesh, value.placements) == (like.device_mesh, like.placements):
        return value
    device = like.device_mesh.device if like.is_meta else like.device
    return _cut(gathered(value), like._layout.with_dtype(value.dtype), device)


def fitted_state(state: Mapping[str, Any], parameter: torch.Tensor) -> dict[str, Any]:
    """One parameter's optimizer state, laid out to go with the parameter."""

    def fit(name: str, tensor: torch.Tensor) -> torch.Tensor:
        if is_counter(name, tuple(tensor.shape), parameter):
            return gathered(tensor) if isinstance(tensor, DTensor) else tensor
        if tensor.shape == parameter.shape:
            return fitted(tensor, parameter)
        if not isinstance(parameter, DTensor):
            return gathered(tensor)
        if isinstance(tensor, DTensor) and tensor.device_mesh == parameter.device_mesh:
            return tensor
        whole = gathered(tensor)
        return _cut(whole, Layout.whole(parameter.device_mesh, whole.contiguous()), parameter.device)

    return {name: mapped(functools.partial(fit, name), item) for name, item in state.items()}


class Broadcast:
    """A state dict that only the first rank has. The others see meta tensors until they `fetch` them.

    With one rank it is just that state dict.
    """

    def __init__(self, state: Mapping[str, Any], ranks: CheckpointRanks) -> None:
        self._ranks, self.state = ranks, state
        if ranks.size > 1:
            outline = ranks.on_first(lambda: values.encode(_outline(state)).decode())
            if ranks.rank:
                self.state = _with_placeholders(values.decode(outline.encode()))

    def check(self, work: Callable[[], None]) -> None:
        """Run a check so that all ranks raise if one does, before any of them waits for a tensor."""
        self._ranks.stage(work)

    def fetch(self, node: Any) -> Any:
        """A part of `state` with its data. Broadcasts each tensor, so all ranks must ask in the same order."""
        return mapped(self._receive, node) if self._ranks.size > 1 else node

    def _receive(self, tensor: torch.Tensor) -> torch.Tensor:
        assert self._ranks.group is not None
        if self._ranks.rank:
            tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        tensor = tensor.detach().cpu().contiguous()
        self._ranks.group.broadcast(tensor)
        return tensor


_MARK = "\0tensor"


def _outline(node: Any) -> Any:
    if isinstance(node, torch.Tensor):
        if isinstance(node, DTensor) or node.is_meta:
            raise CheckpointError("broadcast_from_rank0=True needs whole tensors with data on rank 0, and not DTensors")
        return {_MARK: [NAMES[node.dtype], list(node.shape)]}
    if isinstance(node, Mapping):
        return {key: _outline(item) for key, item in node.items()}
    return type(node)(map(_outline, node)) if type(node) in (list, tuple) else node


def _with_placeholders(node: Any) -> Any:
    if type(node) is dict and _MARK in node:
        return torch.empty(node[_MARK][1], dtype=DTYPES[node[_MARK][0]], device="meta")
    if type(node) is dict:
        return {key: _with_placeholders(item) for key, item in node.items()}
    return type(node)(map(_with_placeholders, node)) if type(node) in (list, tuple) else node
