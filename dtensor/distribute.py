"""Turns whole tensors, and the modules that hold them, into sharded ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardmesh.collectives import functional
from shardmesh.dtensor.layout import Layout, checked_placements, dense_strides, memory_order
from shardmesh.dtensor.mesh import DeviceMesh, resolve_mesh
from shardmesh.dtensor.parameters.places import own_tensors
from shardmesh.dtensor.parameters.replacement import adopting_replacements, own_share
from shardmesh.dtensor.placements import LayoutError, Placement
from shardmesh.dtensor.tensor import DTensor


def distribute_tensor(
    tensor: Tensor,
    device_mesh: DeviceMesh | None = None,
    placements: Sequence[Placement] | None = None,
    *,
    src_data_rank: int | None = 0,
) -> DTensor:
    """Lay a whole tensor out over a mesh. The DTensor has its own memory, and is a new leaf of the autograd graph.

    Args:
        tensor: The whole tensor, of one shape and dtype on every rank.
        device_mesh: The mesh; by default that of the enclosing `with mesh:`.
        placements: One for each axis of the mesh; by default all `Replicate()`.
        src_data_rank: Whose values are broadcast: the rank at this place along every axis. With None, nothing is
            communicated, and each rank takes its part from its own `tensor`.

    Example:
        >>> x = distribute_tensor(torch.arange(5), mesh, [Shard(0)])
        >>> print(x.shape, x.to_local())  # Rank 1 has the other two.
        torch.Size([5]) tensor([0, 1, 2])
    """
    mesh = resolve_mesh(device_mesh)
    placements = checked_placements(mesh, placements, tensor.ndim)
    if isinstance(tensor, DTensor):
        if tensor.device_mesh != mesh or tensor.placements != tensor._layout.with_placements(placements).placements:
            raise LayoutError(
                f"this is already a DTensor, with {tensor.placements} on {tensor.device_mesh}; "
                "use its redistribute(), or distribute its full_tensor()"
            )
        return tensor
    if tensor.layout != torch.strided:
        raise LayoutError(f"a DTensor cannot be {tensor.layout}; distribute the tensor's to_dense()")
    if not tensor.is_leaf:
        raise LayoutError(
            "distribute_tensor would cut this tensor off from its graph; use DTensor.from_local, or detach it"
        )
    stride = dense_strides(tensor.shape, memory_order(tensor.shape, tensor.stride()))
    layout = Layout.of(mesh, placements, tensor.shape, tensor.dtype, stride)
    whole = tensor.detach()
    if src_data_rank is not None and not whole.is_meta and mesh.size() > 1:
        whole = _from_source(whole.to(mesh.device), mesh, src_data_rank)
    return own_share(whole, layout).requires_grad_(tensor.requires_grad)  # type: ignore[return-value]


def _from_source(whole: Tensor, mesh: DeviceMesh, source: int) -> Tensor:
    if not 0 <= source < min(mesh.shape):
        raise LayoutError(
            f"src_data_rank={source} is not a place on every axis of {mesh}; use 0 to {min(mesh.shape) - 1}"
        )
    root = 0
    for size in mesh.shape:
        root = root * size + source
    return functional.broadcast(whole, mesh.group(), root)


def distribute_module(
    module: nn.Module,
    device_mesh: DeviceMesh | None = None,
    partition_fn: Callable[[str, nn.Module, DeviceMesh], None] | None = None,
    input_fn: Callable[[nn.Module, Any, DeviceMesh], Any] | None = None,
    output_fn: Callable[[nn.Module, Any, DeviceMesh], Any] | None = None,
) -> nn.Module:
    """Make all of a module's parameters and buffers DTensors, in place.

    Tied ones stay tied, and parameters keep their attributes and gradient hooks.

    Args:
        module: The module, which is also returned.
        device_mesh: The mesh; by default that of the enclosing `with mesh:`.
        partition_fn: Called with each submodule and its name, to shard some parameters. The rest are replicated.
        input_fn: Takes the module's positional inputs before each forward, and returns those to use.
        output_fn: The same for its output.

    Example:
        >>> def by_rows(name, module, mesh):
        ...     module.weight = nn.Parameter(distribute_tensor(module.weight, mesh, [Shard(0)]))
        >>> layer = distribute_module(nn.Linear(4, 6), mesh, by_rows)
        >>> print(layer.weight.placements, layer.bias.placements)
        (Shard(dim=0),) (Replicate(),)
    """
    mesh = resolve_mesh(device_mesh)
    with adopting_replacements(module):
        _distribute_tensors(module, mesh, partition_fn)
    if input_fn is not None:
        module.register_forward_pre_hook(lambda module, inputs: input_fn(module, inputs, mesh))
    if output_fn is not None:
        module.register_forward_hook(lambda module, inputs, outputs: output_fn(module, outputs, mesh))
    return module


def _distribute_tensors(module: nn.Module, mesh: DeviceMesh, partition_fn: Callable[..., None] | None) -> None:
    # Each tensor stays in this list, so that its id cannot pass to another.
    before = [(owner, name, tensor) for owner in module.modules() for name, tensor in own_tensors(owner).items()]
    for name, submodule in module.named_modules() if partition_fn else ():
        partition_fn(name, submodule, mesh)  # type: ignore[misc]
    replaced: dict[int, Tensor] = {}
    for owner, name, tensor in before:
        now = getattr(owner, name, None)
        if isinstance(now, DTensor) and replaced.setdefault(id(tensor), now) is not now:
            if replaced[id(tensor)].placements != now.placements:  # type: ignore[attr-defined]
                raise LayoutError(f"partition_fn gave the tied parameter {name!r} two different placements")
            setattr(owner, name, replaced[id(tensor)])
    for owner in module.modules():
        for name, tensor in own_tensors(owner).items():
            if not isinstance(tensor, DTensor):
                if id(tensor) not in replaced:
                    before.append((owner, name, tensor))
                    replaced[id(tensor)] = _replica(tensor, mesh)
                setattr(owner, name, replaced[id(tensor)])


def _replica(tensor: Tensor, mesh: DeviceMesh) -> Tensor:
    replica = distribute_tensor(tensor.detach(), mesh)
    return nn.Parameter(replica, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else replica
