"""Knows which non-persistent buffers `to_empty` has left without values.

No state dict holds such a buffer, so no load fills it, and nothing tells fresh memory from values that the program
chose. So from the package's import on, `nn.Module.to_empty` writes a mark into that memory, whose contents it never
promised. A buffer that still holds the mark has not been set since, in whatever way it was moved or copied.
"""

import functools
import weakref
from typing import Any

import torch
from torch import nn

from shardmesh.dtensor.autograd.plain_operands import has_values
from shardmesh.dtensor.tensor import local_of
from shardmesh.dtensor.torch_private import is_plain, non_persistent_buffers

# The attribute of a module that names its buffers that were given the mark.
_MARKED = "_shardmesh_emptied"
# Each byte of the mark of an integer or a boolean. That of any other number is NaN, which survives `to`.
_BYTE = 0x5B

# The modules on which `to_empty` was called, by their ids. A load of bare tensors finds their model here.
_models: "weakref.WeakValueDictionary[int, nn.Module]" = weakref.WeakValueDictionary()


def _memory(tensor: torch.Tensor) -> torch.Tensor | None:
    data = local_of(tensor).detach()
    return data if is_plain(data) and has_values(data) and data.layout == torch.strided and data.numel() else None


def _bytes(data: torch.Tensor) -> torch.Tensor:
    return data.unsqueeze(-1).view(torch.uint8)


def mark(tensor: torch.Tensor) -> None:
    if (data := _memory(tensor)) is None:
        return
    with torch.inference_mode(data.is_inference()):
        if data.is_floating_point() or data.is_complex():
            data.fill_(torch.nan)
        else:
            _bytes(data).fill_(_BYTE)


def is_marked(tensor: torch.Tensor) -> bool:
    if (data := _memory(tensor)) is None:
        return False
    if data.is_floating_point() or data.is_complex():
        return bool(data.isnan().all())
    return bool((_bytes(data) == _BYTE).all())


def emptied_buffers(module: nn.Module) -> list[str]:
    """The names of a module's own buffers that have had no values since `to_empty`."""
    names = vars(module).get(_MARKED, ())
    return [name for name in non_persistent_buffers(module) if name in names and is_marked(getattr(module, name))]


def models_with_emptied_buffers() -> list[nn.Module]:
    """Of the modules that went through `to_empty`, those that still have such a buffer in them."""
    return [model for model in list(_models.values()) if any(map(emptied_buffers, model.modules()))]


_to_empty = nn.Module.to_empty


@functools.wraps(_to_empty)
def _to_empty_and_mark(self: nn.Module, *, device: Any, recurse: bool = True) -> nn.Module:
    result = _to_empty(self, device=device, recurse=recurse)
    _models[id(self)] = self
    for module in self.modules() if recurse else [self]:
        if names := non_persistent_buffers(module):
            vars(module)[_MARKED] = tuple(names)
        for name in names:
            mark(getattr(module, name))
    return result


nn.Module.to_empty = _to_empty_and_mark  # type: ignore[method-assign, assignment]
