"""What a module gains from `fully_shard`: a call that gathers its parameters, and the methods that steer it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from shardmesh.dtensor import DTensor, dynamo
from shardmesh.parallel.fsdp.schedule import schedule
from shardmesh.parallel.fsdp.torch_private import guard_on_hooks
from shardmesh.parallel.fsdp.unit import Unit

_NO_BUFFERS = "is not supported: collectives use the parameters' own memory, not staging buffers. Leave the call out"
# Eager calls are spared these wrappers' cost.
_enter_untraced, _leave_untraced = dynamo.disable(schedule.enter), dynamo.disable(schedule.leave)


class UnshardHandle:
    """An all-gather that `FSDPModule.unshard` started."""

    def __init__(self, unit: Unit) -> None:
        self._unit = unit

    def wait(self) -> None:
        """Make the current stream wait for it, and register the gathered parameters in the module."""
        if self._unit.is_gathered:
            self._unit.wait()
            if schedule.is_between_passes:
                self._unit.hand_out()
            else:
                self._unit.show()


class FSDPModule:
    """A base class of every module given to `fully_shard`. Call its methods alike on all ranks.

    Methods that take `recurse` apply to the sharded modules inside this one too, unless it is False.

    Example:
        >>> layer = fully_shard(nn.Linear(4, 6), mesh=mesh)
        >>> print(isinstance(layer, FSDPModule))
        True
        >>> for is_last in (False, True):  # Two micro-batches, and one reduction.
        ...     layer.set_requires_gradient_sync(is_last)
        ...     layer(torch.ones(2, 4)).sum().backward()
        >>> layer.unshard()
        >>> print(type(layer.weight).__name__)
        Parameter
        >>> layer.reshard()
        >>> print(type(layer.weight).__name__)
        DTensor
    """

    _fsdp_unit: Unit
    _fsdp_more_follow: bool
    _fsdp_plain_class: type[nn.Module]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Slicing a container builds `type(self)(...)`, and that new module is not itself sharded.
        self.__class__ = self._fsdp_plain_class  # type: ignore[assignment]
        type(self).__init__(self, *args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Being outside the hooks and `nn.Module.compile`, this leaves the compiler one whole graph to trace.
        return self._fsdp_run(super().__call__, args, kwargs)  # type: ignore[misc]

    def _fsdp_run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        enter, leave, given = schedule.enter, schedule.leave, (args, kwargs)
        if torch.compiler.is_dynamo_compiling():
            guard_on_hooks()
            enter, leave = _enter_untraced, _leave_untraced
        call, casts, args, kwargs = enter(self._fsdp_unit, self._fsdp_more_follow, args, kwargs)
        try:
            output = function(*args, **kwargs)
        except BaseException:
            leave(call, casts, given, None, failed=True)
            raise
        return leave(call, casts, given, output)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset the shards' gradients, even while gathered parameters stand in their place."""
        units = self._fsdp_units(recurse=True)
        for unit in units:
            unit.hide()
        super().zero_grad(set_to_none)  # type: ignore[misc]
        for unit in units:
            unit.drop_cleared_gradients()

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._fsdp_unit.release()
        super()._apply(*args, **kwargs)  # type: ignore[misc]
        for slot in self._fsdp_unit.slots.values():
            shard = slot.sharded()
            if slot.sharding.is_pinned and isinstance(shard, DTensor) and shard._local_tensor.is_cpu:
                shard._local_tensor = shard._local_tensor.pin_memory()
        return self

    def __getstate__(self) -> Any:
        self._fsdp_unit.hide()
        return super().__getstate__()

    def _fsdp_units(self, recurse: bool) -> list[Unit]:
        modules: Iterable[Any] = self.modules() if recurse else [self]  # type: ignore[attr-defined]
        return [module._fsdp_unit for module in modules if isinstance(module, FSDPModule)]

    def _fsdp_set(self, recurse: bool, **settings: Any) -> None:
        for unit in self._fsdp_units(recurse):
            vars(unit.settings).update(settings)

    def unshard(self, async_op: bool = False) -> UnshardHandle | None:
        """Gather this module's own parameters, not those of sharded modules inside it.

        They stay until `reshard`, an optimizer step, or a forward or backward that reshards. They are a copy, and
        edits that all ranks make to it reach the shards then. With `async_op`, return a handle; forward waits by
        itself.
        """
        schedule.unshard(self._fsdp_unit)
        handle = UnshardHandle(self._fsdp_unit)
        if async_op:
            return handle
        handle.wait()
        return None

    def reshard(self) -> None:
        """Free this module's own gathered parameters, and register the shards."""
        self._fsdp_unit.release()

    def reset_iter_state(self) -> None:
        """Drop all gradients not yet delivered to the shards. A backward that fails does this itself."""
        schedule.reset(*self._fsdp_units(recurse=True))

    def set_requires_gradient_sync(self, requires_gradient_sync: bool, *, recurse: bool = True) -> None:
        """With False, backward keeps whole gradients on each rank, for the next backward with True to reduce."""
        self._fsdp_set(recurse, reduce_scatter=requires_gradient_sync, all_reduce=requires_gradient_sync)

    def set_requires_all_reduce(self, requires_all_reduce: bool, *, recurse: bool = True) -> None:
        """With False, hybrid sharding still reduce-scatters, but postpones the all-reduce between replicas."""
        self._fsdp_set(recurse, all_reduce=requires_all_reduce)

    def set_reshard_after_forward(self, reshard_after_forward: bool, recurse: bool = True) -> None:
        """Change the `fully_shard` argument of this name."""
        if not isinstance(reshard_after_forward, bool):
            raise ValueError(f"set_reshard_after_forward takes True or False; got {reshard_after_forward!r}")
        self._fsdp_set(recurse, reshard_after_forward=reshard_after_forward)

    def set_reshard_after_backward(self, reshard_after_backward: bool, *, recurse: bool = True) -> None:
        """With False, parameters stay gathered for the next forward, unless an optimizer steps them first."""
        self._fsdp_set(recurse, reshard_after_backward=reshard_after_backward)

    def set_unshard_in_backward(self, unshard_in_backward: bool) -> None:
        """With False, backward does not gather: for a module, such as an embedding, that needs no weights there."""
        self._fsdp_set(False, unshard_in_backward=unshard_in_backward)

    def set_modules_to_forward_prefetch(self, modules: list[FSDPModule]) -> None:
        """Start gathering these when this module's forward starts, instead of the one that came next last time."""
        self._fsdp_unit.prefetches["forward"] = _units_of(modules)

    def set_modules_to_backward_prefetch(self, modules: list[FSDPModule]) -> None:
        """Start gathering these when this module's backward starts, instead of the one that came next last time."""
        self._fsdp_unit.prefetches["backward"] = _units_of(modules)

    def set_gradient_divide_factor(self, factor: float) -> None:
        """Divide the sum of the ranks' gradients by `factor` instead of by their number."""
        if not factor > 0:
            raise ValueError(f"the gradient divide factor must be above zero; got {factor!r}")
        self._fsdp_set(False, divide_factor=factor)
        for slot in self._fsdp_unit.slots.values():
            slot.claim()

    def set_reduce_scatter_divide_factor(self, factor: float) -> None:
        """The older name of `set_gradient_divide_factor`."""
        self.set_gradient_divide_factor(factor)

    def set_force_sum_reduction_for_comms(self, enable: bool) -> None:
        """Have the collectives only sum, and divide afterwards."""
        self._fsdp_set(False, only_sums=enable)

    def set_reduce_scatter_unused_params(self, reduce_scatter_unused_params: bool, *, recurse: bool = True) -> None:
        """With True, a parameter that no rank used gets zeros instead of None, and the host never waits to know."""
        self._fsdp_set(recurse, zeros_for_unused=reduce_scatter_unused_params)

    def set_reduce_scatter_max_input_buffers(self, max_input_buffers: int, *, recurse: bool = True) -> None:
        """How many units' gradients may be on their way before backward waits for the oldest. The default is 1."""
        if isinstance(max_input_buffers, bool) or not isinstance(max_input_buffers, int):
            raise TypeError(f"max_input_buffers is an int; got {max_input_buffers!r}")
        if max_input_buffers < 1:
            raise ValueError(f"max_input_buffers is at least 1; got {max_input_buffers}")
        self._fsdp_set(recurse, reductions_in_flight=max_input_buffers)

    def set_all_reduce_hook(
        self, hook: Callable[[torch.Tensor], None], *, stream: torch.cuda.Stream | None = None
    ) -> None:
        """Call `hook`, on `stream` if given, with this rank's reduced gradients as a flat tensor that it may change."""
        self._fsdp_set(False, all_reduce_hook=hook, all_reduce_hook_stream=stream)

    def set_custom_all_gather(self, comm: Any) -> None:
        """Gather with `comm(output_tensor, input_tensor, group, async_op)`, in memory from `comm.allocate`."""
        self._fsdp_set(False, custom_all_gather=comm)

    def set_custom_reduce_scatter(self, comm: Any) -> None:
        """Reduce with `comm(output_tensor, input_tensor, group, op, async_op)`, in memory from `comm.allocate`."""
        self._fsdp_set(False, custom_reduce_scatter=comm)

    def set_post_optim_event(self, event: torch.Event | None) -> None:
        """Make the next all-gathers wait for `event`, as well as for the current stream."""
        if event is not None:
            event.wait()

    def set_is_last_backward(self, is_last_backward: bool) -> None:
        """Accepted with either value: every backward ends with its gradients delivered, and loses nothing by it."""

    def set_separate_reduce_scatter_group(self, enable: bool = True, *, recurse: bool = True) -> None:
        """Give the reduce-scatters a communicator of their own, so that they can run beside the all-gathers."""
        self._fsdp_set(recurse, separate_group=enable)

    def set_allocate_memory_from_process_group_for_comm(self, enable: bool) -> None:
        """Only False is supported."""
        if enable:
            raise NotImplementedError(f"set_allocate_memory_from_process_group_for_comm {_NO_BUFFERS}")

    def set_symm_mem_for_comm(self, backend: str = "NCCL") -> None:
        """Not supported."""
        raise NotImplementedError(f"set_symm_mem_for_comm {_NO_BUFFERS}")


def _units_of(modules: Iterable[FSDPModule]) -> list[Unit]:
    units = []
    for module in modules:
        if not isinstance(module, FSDPModule):
            raise ValueError(f"only modules given to fully_shard can be prefetched; got a {type(module).__name__}")
        units.append(module._fsdp_unit)
    return units


@functools.cache
def sharded_class(plain: type[nn.Module]) -> type:
    """`plain` with `FSDPModule` mixed in. It keeps its module and qualified name, by which libraries look it up."""
    fields = {"_fsdp_plain_class": plain, "__module__": plain.__module__, "__qualname__": plain.__qualname__}
    return type(f"FSDP{plain.__name__}", (FSDPModule, plain), fields)


def register_fsdp_forward_method(module: nn.Module, method_name: str) -> None:
    """Make another method of a sharded module gather its parameters as forward does. Other modules are left alone.

    Example:
        >>> class Tied(nn.Embedding):
        ...     def logits(self, hidden):
        ...         return hidden @ self.weight.T
        >>> model = fully_shard(Tied(10, 4), mesh=mesh)
        >>> register_fsdp_forward_method(model, "logits")
        >>> print(model.logits(torch.ones(3, 4)).shape)
        torch.Size([3, 10])
    """
    if not isinstance(module, FSDPModule):
        return
    method = getattr(module, method_name, None)
    if not callable(method):
        raise ValueError(f"{type(module).__name__} has no method {method_name!r}")
    setattr(module, method_name, _ForwardMethod(module, method))


class _ForwardMethod:
    """A method run as a forward. An object, unlike a closure, follows its module into a deep copy."""

    def __init__(self, module: FSDPModule, method: Callable[..., Any]) -> None:
        functools.update_wrapper(self, method)
        self.module, self.method = module, method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.module._fsdp_run(self.method, args, kwargs)


def units_of(model: nn.Module) -> list[Unit]:
    return list(dict.fromkeys(inner._fsdp_unit for inner in model.modules() if isinstance(inner, FSDPModule)))
