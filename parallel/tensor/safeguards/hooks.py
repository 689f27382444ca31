"""Users' module hooks under a plan. A hook cannot tell that a plain tensor is one rank's share, so it gets a DTensor.

- A region that `auto_plan` found runs on DTensors while any of its modules has a hook.
- Elsewhere the model's code may count on plain shards. At a styled layer their placement is known, so they are wrapped
  for the hook alone. At any other module the hook gets a warning.

Hooks are wrapped as they are registered, which costs a model without hooks nothing and works under the compiler too.
"""

from __future__ import annotations

import collections
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardmesh.dtensor import DTensor, Placement, dynamo
from shardmesh.dtensor.nested import found
from shardmesh.dtensor.torch_private import in_backward, in_custom_forward, next_node_number, running_node_number
from shardmesh.parallel import torch_private as private
from shardmesh.parallel.errors import warn
from shardmesh.parallel.staged_tensors import is_staged
from shardmesh.parallel.tensor.runtime.moves import WHOLE, move_of
from shardmesh.parallel.tensor.runtime.step import Step
from shardmesh.parallel.tensor.safeguards.shard_aware import expects_shards

# Their hooks place tensors, count calls or recompute weights.
_READ_NO_SHARDS = ("shardmesh.", "torch.utils.", "torch.nn.utils.", "torch.distributed.")


class _Flow:
    on_shards = False  # Whether the last style that ran handed plain shards to the model's own code.
    is_applying = False  # Whether a plan is being applied.


flow = _Flow()


def hands_shards(steps: Sequence[Any]) -> bool | None:
    """Whether the first of these conversions gives a plain shard. None if there is none."""
    step = next(filter(None, steps), None)
    return None if step is None else step.plain and not (step.wanted or step.given).is_replicate()


class Membership(NamedTuple):
    """A styled layer's place in a region that `auto_plan` found, by names within the model that it planned."""

    name: str
    layers: tuple[str, ...]
    modules: tuple[str, ...]  # All that take or return a value from inside the region.


class RegionSwitch:
    """Whether one such region runs on DTensors for now."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self.forced = 0  # How many running modules need it to, since the region's values enter or leave them.
        self.tables: list[dict[int, Any]] = []
        for module in modules:
            self.tables += private.hook_tables(module).values()
            vars(module)["_parallel_switches"] = [*vars(module).get("_parallel_switches", ()), self]
        self.is_on = has_users_hooks(self.tables)
        self.called: list[Any] = []  # The layers that have run since that was decided.
        # Autograd's node numbers from which the region ran one way or the other.
        self.history: collections.deque[tuple[int, bool]] = collections.deque([(0, False)], maxlen=256)

    def choose(
        self, on_shards: Callable[..., Any], on_dtensors: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """The forward of a layer that makes the region's values. A recomputation does as its forward did."""
        if self.forced:
            is_on = True
        elif torch.compiler.is_dynamo_compiling():
            is_on = self.is_on or _has_global_hooks()
        elif in_backward():
            is_on = self._was_on() if private.has_saved_tensor_hooks() else self.is_on
        else:
            if self.is_on or any(private.GLOBAL_HOOK_TABLES.values()):
                self._decide(on_shards)
            if (is_on := self.is_on) != self.history[-1][1] and (torch.is_grad_enabled() or in_custom_forward()):
                self.history.append((next_node_number(), is_on))
        return (on_dtensors if is_on else on_shards)(*args, **kwargs)

    def _decide(self, layer: Any) -> None:
        """Once for each pass through the region, whose layers must agree even if a hook removes itself."""
        if not self.called or layer in self.called:
            self.is_on, self.called = has_users_hooks(self.tables) or _has_global_hooks(), []
        if self.is_on:
            self.called.append(layer)

    def _was_on(self) -> bool:
        """When the node that asked for the recomputation was made."""
        now = running_node_number() or 0
        return next((is_on for start, is_on in reversed(self.history) if start <= now), self.is_on)


def _is_users(hook: Any) -> bool:
    if isinstance(hook, _Hook):
        return True
    while isinstance(hook, partial):
        hook = hook.func
    return hasattr(hook, "reads_values") or not (getattr(hook, "__module__", None) or "").startswith(_READ_NO_SHARDS)


def has_users_hooks(tables: Iterable[dict[int, Any]]) -> bool:
    return any(_is_users(hook) for table in tables for hook in table.values())


@dynamo.assume_constant_result
def _has_global_hooks() -> bool:
    return has_users_hooks(private.GLOBAL_HOOK_TABLES.values())


@dataclass(frozen=True)
class Side(Step):
    """How the first `count` of a layer's plain inputs or outputs are placed.

    `size` and `width` are the global and the local size of a split last dim, where the layer's weight tells them.
    """

    placement: Placement
    count: int = 1
    size: int | None = None
    width: int | None = None

    def run(self, x: Tensor, like: Tensor | None) -> Tensor:
        """The DTensor of which `x` is a shard; or, from what a hook returned, the shard that stands for `like`."""
        if like is None:
            return move_of(x, self.mesh, self.placement, None, self.size)(x, False)
        if not isinstance(x, DTensor) and self.placement.is_shard() and x.shape == like.shape:
            return x
        return move_of(x, self.mesh, WHOLE, self.placement)(x, True)

    def holds(self, x: Any) -> bool:
        """Whether `x` is a plain tensor that can be this rank's shard."""
        if not _is_plain(x) or self.size is None:
            return _is_plain(x)
        return x.ndim > 0 and x.shape[-1] == self.width

    def wrapped(self, values: Any) -> Any:
        if not isinstance(values, tuple):
            return self(values, None) if self.holds(values) else values
        return (*[self(x, None) if self.holds(x) else x for x in values[: self.count]], *values[self.count :])

    def unwrapped(self, values: Any, like: Any) -> Any:
        if not (isinstance(values, tuple) and isinstance(like, tuple)):
            return self(values, like) if isinstance(values, Tensor) and self.holds(like) else values
        first = [self.unwrapped(x, old) for x, old in zip(values[: self.count], like, strict=False)]
        return (*first, *values[len(first) :])


def _is_plain(x: Any) -> bool:
    return isinstance(x, Tensor) and not (isinstance(x, DTensor) or is_staged(x))


class Sides(NamedTuple):
    """Those of a styled layer's values and of their gradients. None stands for whole tensors."""

    inputs: Side | None
    outputs: Side | None
    grad_inputs: Side | None
    grad_outputs: Side | None


class _Hook:
    """A user's hook, of a kind that `private.hook_tables` names."""

    def __init__(self, hook: Callable[..., Any], kind: str) -> None:
        self.hook, self.kind = hook, kind
        self.has_warned = False
        self.needs_shards = expects_shards(hook)

    def __call__(self, module: nn.Module, *given: Any) -> Any:
        if getattr(module, "_parallel_switches", None):  # Its region is on DTensors.
            result = self.hook(module, *given)
            if self.kind == "forward_pre":
                return _like(result, given if len(given) == 2 else given[0])
            return _like(result, given[-1]) if self.kind == "forward" else result
        sides = getattr(module, "_parallel_sides", None)
        if torch.compiler.is_dynamo_compiling():
            is_direct = sides is None or self.needs_shards
            return self.hook(module, *given) if is_direct else self._on_dtensors(module, sides, given)
        if sides is None and flow.on_shards:
            self.warn_between(module, given)
        if sides is None or not any(sides):
            return self.hook(module, *given)
        if self.needs_shards:
            self._warn_of_shards(module, "it communicates, or asks for its rank")
            return self.hook(module, *given)
        try:
            return self._on_dtensors(module, sides, given)
        except Exception as error:
            if not _is_refusal(error):
                raise
            refusal = str(error)
        # It may have been written for shards, and wrap or gather them itself.
        result, self.needs_shards = self.hook(module, *given), True
        self._warn_of_shards(module, f"it failed on a DTensor, and was run again from its start: {refusal}")
        return result

    def _warn_of_shards(self, module: nn.Module, reason: str) -> None:
        if not self.has_warned:
            self.has_warned = True
            what = f"a hook on a {type(module).__name__} under {module._parallel_style}"
            warn(f"{what} gets only this rank's share, since {reason}")

    def _on_dtensors(self, module: nn.Module, sides: Any, given: tuple[Any, ...]) -> Any:
        if self.kind == "forward_pre":
            # Unless a style made the input or its width tells, it may be whole, for this very hook to split.
            side = sides.inputs
            is_known = side and (side.size or (not torch.compiler.is_dynamo_compiling() and flow.on_shards))
            return self._before_forward(module, side if is_known else None, *given)
        if self.kind == "forward":
            args, *kwargs, result = given
            shown = [_wrapped(sides.inputs, args), *kwargs, _wrapped(sides.outputs, result)]
            returned = self.hook(module, *shown)
            if not torch.compiler.is_dynamo_compiling():
                for x, copy in zip(args, shown[0], strict=True):
                    _take_over_gradient_hooks(sides.inputs, x, copy)
            return _unwrapped(sides.outputs, returned, shown[-1], result)
        side = sides.grad_outputs if self.kind == "backward_pre" else sides.grad_inputs
        shown = [_wrapped(side, given[0]), *(_wrapped(sides.grad_outputs, grads) for grads in given[1:])]
        return _unwrapped(side, self.hook(module, *shown), shown[0], given[0])

    def _before_forward(self, module: nn.Module, side: Side | None, args: Any, *kwargs: Any) -> Any:
        shown = _wrapped(side, args)
        result = self.hook(module, shown, *kwargs)
        if kwargs:
            result, keywords = (None, kwargs[0]) if result is None else result
            return _unwrapped(side, shown if result is None else result, shown, args), keywords
        return _unwrapped(side, result if result is None or isinstance(result, tuple) else (result,), shown, args)

    def warn_between(self, module: nn.Module, given: tuple[Any, ...]) -> None:
        if self.has_warned or "_parallel_switches" not in vars(module):  # A global hook also sees other models.
            return
        if in_backward() or not any(_is_plain(x) and x.is_floating_point() for x in found(given)):
            return
        self.has_warned = True
        warn(
            f"a hook on a {type(module).__name__} runs where the plan passes plain shards from layer to layer, so a "
            "tensor that it sees may be only this rank's share. Put the hook on a styled layer, where it gets a "
            "DTensor, or give the layers before it use_local_output=False."
        )


def _like(result: Any, old: Any) -> Any:
    """Inside a region on DTensors, a plain tensor that replaces one is whole, and must not pass for a shard."""
    if isinstance(old, tuple) and old:
        if type(result) is tuple and len(result) == len(old):
            return tuple([_like(new, each) for new, each in zip(result, old, strict=True)])
        old = old[0]
    is_replaced = _is_plain(result) and isinstance(old, DTensor) and result.shape == old.shape
    return DTensor.from_local(result, old.device_mesh) if is_replaced else result


def _take_over_gradient_hooks(side: Side, x: Any, copy: Any) -> None:
    """A forward hook's inputs were wrapped after the layer had used them, so no gradient would pass through those."""
    if copy is x or not (copy.retains_grad or private.gradient_hooks(copy)):
        return
    hooks, kept = private.take_gradient_hooks(copy), weakref.ref(copy)

    def relay(grad: Tensor) -> Tensor:
        whole = side(grad, None)
        for hook in hooks:
            whole = whole if (changed := hook(whole)) is None else changed
        if (target := kept()) is not None and target.retains_grad:
            target.grad = whole
        return side(whole, grad)

    x.register_hook(relay)


def _is_refusal(error: Exception) -> bool:
    """Whether the error arose where the hook handed a DTensor to this library, and not in the hook's own code."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(name.startswith(("shardmesh.", "torch.distributed.")) and name != __name__ for name in modules)


def _wrapped(side: Side | None, values: Any) -> Any:
    return values if side is None else side.wrapped(values)


def _unwrapped(side: Side | None, result: Any, shown: Any, given: Any) -> Any:
    """What the hook was shown goes on if it returns nothing, since it may have changed that or hooked its gradient."""
    return result if side is None else side.unwrapped(shown if result is None else result, given)


@contextmanager
def adopting_hooks(root: nn.Module) -> Iterator[None]:
    """Wrap users' hooks on these modules, now and later. Those that styles register inside are left as they are."""
    for module in root.modules():
        if "_parallel_switches" not in vars(module) and not isinstance(module, torch.jit.ScriptModule):
            vars(module)["_parallel_switches"] = []
            for kind, table in private.hook_tables(module).items():
                _wrap_all(table, kind)
            vars(module).update({name: partial(_register, module, name) for name in _KINDS})
    before, flow.is_applying = flow.is_applying, True
    try:
        yield
    finally:
        flow.is_applying = before


def adopt_global_hooks() -> None:
    for kind, table in private.GLOBAL_HOOK_TABLES.items():
        _wrap_all(table, kind)


_KINDS = {
    "register_forward_pre_hook": "forward_pre",
    "register_forward_hook": "forward",
    "register_full_backward_pre_hook": "backward_pre",
    "register_full_backward_hook": "backward",
    "register_backward_hook": "backward",
}


def _wrap_all(table: dict[int, Any], kind: str) -> None:
    for key, hook in table.items():
        if _is_users(hook) and not isinstance(hook, _Hook):
            table[key] = _Hook(hook, kind)


def _warn_at_next_forward(module: nn.Module, hook: _Hook) -> None:
    """Only a forward shows whether the module lies between styled layers."""

    def look(module: nn.Module, args: Any) -> None:
        if not torch.compiler.is_dynamo_compiling():
            handle.remove()
            if flow.on_shards:
                hook.warn_between(module, args)

    handle = type(module).register_forward_pre_hook(module, look)


def _register(module: nn.Module, name: str, /, hook: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if _is_users(hook) and not flow.is_applying:
        hook = hook if isinstance(hook, _Hook) else _Hook(hook, _KINDS[name])
        for switch in vars(module)["_parallel_switches"]:
            switch.is_on = True
        is_between = not (vars(module)["_parallel_switches"] or "_parallel_sides" in vars(module))
        if is_between and hook.kind.startswith("backward"):
            _warn_at_next_forward(module, hook)
    return getattr(type(module), name)(module, hook, *args, **kwargs)
