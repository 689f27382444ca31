"""The private torch names that styles, plans and FSDP need, apart from `nn.Module`'s own tables and methods."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch._dynamo import compiled_autograd
from torch._ops import OpOverload
from torch.autograd import profiler  # Its `_is_profiler_enabled` costs less to read than any call.
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from shardmesh.dtensor.torch_private import never_compile

__all__ = ["OpOverload", "TorchDispatchMode", "profiler", "pytree"]

foreach_copy = torch._foreach_copy_
foreach_add = torch._foreach_add_
shares_storage = torch._C._is_alias_of  # type: ignore[attr-defined]
# A number for the backward pass now running, or -1.
backward_pass = torch._C._current_graph_task_id
# False under `autograd.grad` and `backward(inputs=...)`.
_fills_every_gradient = torch.autograd.Variable._execution_engine.is_checkpoint_valid


def after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` when the backward pass now running ends well. If it fails, the engine drops the callback."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_compiled_autograd() -> bool:
    """Whether the backward pass now running is a compiled one, which must be handed every gradient."""
    return compiled_autograd.in_compiled_autograd_region


def version(tensor: torch.Tensor) -> int | None:
    """How often the tensor was changed in place, or None where torch keeps no count."""
    try:
        return tensor._version
    except RuntimeError:
        return None


def is_watched(tensor: torch.Tensor) -> bool:
    """Whether someone asked to see this tensor's gradient."""
    return tensor.retains_grad or bool(tensor._backward_hooks)


def table_of(module: nn.Module, name: str) -> dict[str, Any]:
    """The dict in which `getattr` would find a parameter, far more slowly. Unlike `setattr`, it takes any tensor."""
    own = module.__dict__
    # FSDP shows the gathered parameters of a unit that it kept after forward as plain attributes.
    return own if name in own else module._parameters


def wrap_conversions(module: nn.Module, wrapper: Callable[..., nn.Module]) -> None:
    """Make `to`, `to_empty` and the like convert this module through `wrapper(fn, recurse)`."""
    module._apply = wrapper  # type: ignore[method-assign]


def convert(module: nn.Module, *args: object, **kwargs: object) -> nn.Module:
    """The conversion that `wrap_conversions` replaced."""
    return type(module)._apply(module, *args, **kwargs)


def written_argument(op: OpOverload) -> str | None:
    """The name of the argument that `op` changes in place, if any."""
    written = (argument for argument in op._schema.arguments if argument.alias_info and argument.alias_info.is_write)
    return next((argument.name for argument in written), None)


def named_arguments(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call by name, with the defaults of those left out."""
    return {
        argument.name: args[position] if position < len(args) else kwargs.get(argument.name, argument.default_value)
        for position, argument in enumerate(op._schema.arguments)
    }


def replace_hook(tensor: torch.Tensor, hook: Callable[[torch.Tensor], None]) -> None:
    """Register a gradient hook in place of any earlier one of its type, also on a tensor that was swapped."""
    hooks = tensor._backward_hooks or {}
    # Setting the table binds it to the tensor's present contents.
    tensor._backward_hooks = OrderedDict((key, old) for key, old in hooks.items() if type(old) is not type(hook))
    tensor.register_hook(hook)


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without torch's Python wrappers, which only serve `torch.func` and double the host time."""
    # Compiled autograd cannot trace a backward that makes DTensors, and so runs it between two graphs.
    function._backward_cls.apply = never_compile(function.backward)  # type: ignore[attr-defined]
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def only_hook(tensor: torch.Tensor) -> type | None:
    """The type of the tensor's gradient hook, if it has exactly one."""
    hooks = tensor._backward_hooks
    return type(next(iter(hooks.values()))) if hooks and len(hooks) == 1 else None


def would_only_store_gradient(leaf: torch.Tensor, hooks: int = 0) -> bool:
    """Whether the backward pass now running would just set `leaf.grad`, after this many hooks that the caller knows."""
    return (
        leaf.grad is None
        and len(leaf._backward_hooks or ()) == hooks
        and not leaf._post_accumulate_grad_hooks
        and _fills_every_gradient()
        and not compiled_autograd.in_compiled_autograd_region
    )


def will_run(node: Any) -> bool:
    """Whether an autograd node is part of the current run of the engine."""
    return torch._C._will_engine_execute_node(node)


def versions(tensors: list[torch.Tensor]) -> list[int]:
    """The counters by which autograd notices that a saved tensor, or a view of it, has changed."""
    return [tensor._version for tensor in tensors]


def set_versions(tensors: list[torch.Tensor], values: list[int]) -> None:
    torch._C._autograd._unsafe_set_version_counter(tuple(tensors), tuple(values))


def as_parameter(tensor: torch.Tensor, requires_grad: bool) -> Any:
    """Mark a tensor subclass as a parameter, as `nn.Parameter` does, but without detaching what it wraps."""
    tensor._is_param = True  # type: ignore[attr-defined]
    return tensor.requires_grad_(requires_grad)


def gradient_hooks(parameter: torch.Tensor) -> list[Callable[[torch.Tensor], torch.Tensor | None]]:
    return list((parameter._backward_hooks or {}).values())


def accumulation_hooks(parameter: torch.Tensor) -> list[Callable[[torch.Tensor], None]]:
    return list((parameter._post_accumulate_grad_hooks or {}).values())


def announce_sharding(module: nn.Module) -> None:
    """Set the marks by which transformers knows that all ranks must go on generating until the last one is done."""
    vars(module).update(_is_fsdp_managed_module=True, _fsdp_use_orig_params=True)
