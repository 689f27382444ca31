"""Every private PyTorch name that FSDP needs, apart from `nn.Module`'s own tables and methods."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

F = TypeVar("F", bound=Callable[..., Any])

foreach_copy = torch._foreach_copy_
foreach_add = torch._foreach_add_
shares_storage = torch._C._is_alias_of  # type: ignore[attr-defined]


def never_compiled(function: F) -> F:
    """Like `torch.compiler.disable`, but without importing the compiler when we are imported."""
    return torch._disable_dynamo(function)  # type: ignore[return-value]


def backward_id() -> int:
    """Which run of the autograd engine this thread is in, or -1."""
    return torch._C._current_graph_task_id()


def after_backward(callback: Callable[[], None]) -> None:
    """Run `callback` when the current run of the engine ends well. If that run fails, the engine drops it."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def will_run(node: Any) -> bool:
    """Whether an autograd node is part of the current run of the engine."""
    return torch._C._will_engine_execute_node(node)


def versions(tensors: list[Tensor]) -> list[int]:
    """The counters by which autograd notices that a saved tensor, or a view of it, has changed."""
    return [tensor._version for tensor in tensors]


def set_versions(tensors: list[Tensor], values: list[int]) -> None:
    torch._C._autograd._unsafe_set_version_counter(tuple(tensors), tuple(values))


def as_parameter(tensor: Tensor, requires_grad: bool) -> Any:
    """Mark a tensor subclass as a parameter, as `nn.Parameter` does, but without detaching what it wraps."""
    tensor._is_param = True  # type: ignore[attr-defined]
    return tensor.requires_grad_(requires_grad)


def gradient_hooks(parameter: Tensor) -> list[Callable[[Tensor], Tensor | None]]:
    return list((parameter._backward_hooks or {}).values())


def accumulation_hooks(parameter: Tensor) -> list[Callable[[Tensor], None]]:
    return list((parameter._post_accumulate_grad_hooks or {}).values())


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def announce_sharding(module: torch.nn.Module) -> None:
    """Set the marks by which transformers knows that all ranks must go on generating until the last one is done."""
    vars(module).update(_is_fsdp_managed_module=True, _fsdp_use_orig_params=True)
