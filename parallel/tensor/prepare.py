"""The styles that place a module's inputs and outputs, and leave its parameters alone."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from shardmesh.dtensor import DeviceMesh, Placement
from shardmesh.dtensor.nested import entries, rebuilt
from shardmesh.parallel.errors import PlanError
from shardmesh.parallel.staged_tensors import is_staged
from shardmesh.parallel.tensor.overrides import Place, overrides
from shardmesh.parallel.tensor.runtime.region_input import Convert
from shardmesh.parallel.tensor.safeguards.hooks import flow, hands_shards
from shardmesh.parallel.tensor.styles import ParallelStyle, check_mesh, checked_placement

Layouts = Placement | tuple[Placement | None, ...]


class PrepareModuleInput(ParallelStyle):
    """Redistribute a module's inputs before it runs, for instance to gather a split sequence.

    A placement applies to every tensor in its argument, which may be a tuple, list, dict or dataclass of them.
    `None` leaves an argument alone. Positional layouts follow `forward`'s signature, so they also apply to an
    argument that is passed by keyword.

    Args:
        input_layouts: How each positional argument is placed, if it is plain.
        desired_input_layouts: How to place each.
        input_kwarg_layouts: How keyword arguments are placed, by name.
        desired_input_kwarg_layouts: How to place those.
        use_local_output: Give the module plain tensors. Uneven shards are given as DTensors all the same.

    Example:
        >>> style = PrepareModuleInput(input_layouts=Shard(0), desired_input_layouts=Replicate(), use_local_output=True)
        >>> module = parallelize_module(nn.Identity(), mesh, style)
        >>> print(module(torch.tensor([rank])))  # The module gets both ranks' parts.
        tensor([0, 1])
    """

    def __init__(
        self,
        *,
        input_layouts: Layouts | None = None,
        desired_input_layouts: Layouts | None = None,
        input_kwarg_layouts: dict[str, Placement] | None = None,
        desired_input_kwarg_layouts: dict[str, Placement] | None = None,
        use_local_output: bool = False,
    ) -> None:
        self.input_layouts, self.desired_input_layouts = _paired(input_layouts, desired_input_layouts, "input")
        self.input_kwarg_layouts = dict(input_kwarg_layouts or {})
        self.desired_input_kwarg_layouts = dict(desired_input_kwarg_layouts or {})
        self.use_local_output = use_local_output
        self.with_kwargs = input_kwarg_layouts is not None
        if self.input_kwarg_layouts.keys() != self.desired_input_kwarg_layouts.keys():
            raise PlanError(
                f"input_kwarg_layouts names {list(self.input_kwarg_layouts)} but desired_input_kwarg_layouts names "
                f"{list(self.desired_input_kwarg_layouts)}; give both the same names"
            )
        _paired(
            tuple(self.input_kwarg_layouts.values()), tuple(self.desired_input_kwarg_layouts.values()), "input_kwarg"
        )

    def _check(self, module: nn.Module, device_mesh: DeviceMesh) -> None:
        check_mesh(device_mesh)
        parameters = inspect.signature(module.forward).parameters
        unknown = [name for name in self.input_kwarg_layouts if name not in parameters]
        if unknown and not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            raise PlanError(f"{type(module).__name__}.forward has no argument {unknown[0]!r}, only {list(parameters)}")

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        self._check(module, device_mesh)
        if overrides(self, "_prepare_input_fn", "_prepare_input_arg", "_prepare_input_kwarg_fn"):
            module.register_forward_pre_hook(partial(self._call_overrides, device_mesh), with_kwargs=True)
            return module
        step = partial(_step, device_mesh, self.use_local_output)
        by_position = tuple(map(step, self.input_layouts, self.desired_input_layouts))
        by_name = {k: step(v, self.desired_input_kwarg_layouts[k]) for k, v in self.input_kwarg_layouts.items()}
        parameters = inspect.signature(partial(type(module).forward, module)).parameters.values()
        names = tuple(p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
        hook = partial(_prepare_inputs, hands_shards([*by_position, *by_name.values()]), by_position, by_name, names)
        module.register_forward_pre_hook(hook, with_kwargs=True)
        return module

    def _call_overrides(self, mesh: DeviceMesh, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.with_kwargs:
            return self._prepare_input_kwarg_fn(args, kwargs, mesh)
        prepared = self._prepare_input_fn(args, mesh)
        return None if prepared is None else (prepared if isinstance(prepared, tuple) else (prepared,), kwargs)

    def _prepare_input_arg(
        self, input: Any, mesh: DeviceMesh, input_layout: Placement | None, desired_layout: Placement | None
    ) -> Any:
        if input_layout is None:
            return input
        return _converted(Place(mesh, input_layout, desired_layout, self.use_local_output), input)

    def _prepare_input_fn(self, inputs: Any, device_mesh: DeviceMesh) -> Any:
        if not self.input_layouts:
            return inputs
        inputs = inputs if isinstance(inputs, tuple) else (inputs,)
        if len(inputs) != len(self.input_layouts):
            raise _miscounted(len(self.input_layouts), "the module", len(inputs))
        each = zip(inputs, self.input_layouts, self.desired_input_layouts, strict=True)
        return tuple([self._prepare_input_arg(x, device_mesh, given, wanted) for x, given, wanted in each])

    def _prepare_input_kwarg_fn(self, inputs: Any, kwarg_inputs: dict[str, Any], device_mesh: DeviceMesh) -> Any:
        given, wanted = self.input_kwarg_layouts, self.desired_input_kwarg_layouts
        return self._prepare_input_fn(inputs, device_mesh), {
            name: self._prepare_input_arg(value, device_mesh, given.get(name), wanted.get(name))
            for name, value in kwarg_inputs.items()
        }


class PrepareModuleOutput(ParallelStyle):
    """Redistribute a module's outputs after it has run, for instance to sum the ranks' results.

    The outputs are the items of a returned tuple, or else the one returned value. A placement applies to every
    tensor in its output, and `None` leaves an output alone.

    Args:
        output_layouts: How each output is placed, if it is plain.
        desired_output_layouts: How to place each.
        use_local_output: Return plain tensors. Uneven shards are returned as DTensors all the same.

    Example:
        >>> style = PrepareModuleOutput(output_layouts=Partial(), desired_output_layouts=Replicate())
        >>> module = parallelize_module(nn.Identity(), mesh, style)
        >>> print(module(torch.tensor([1.0 + rank])))  # The ranks' outputs are summed.
        tensor([3.])
    """

    def __init__(self, *, output_layouts: Layouts, desired_output_layouts: Layouts, use_local_output: bool = True):
        self.output_layouts, self.desired_output_layouts = _paired(output_layouts, desired_output_layouts, "output")
        self.use_local_output = use_local_output

    def _check(self, module: nn.Module, device_mesh: DeviceMesh) -> None:
        check_mesh(device_mesh)

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        self._check(module, device_mesh)
        if overrides(self, "_prepare_out_fn"):
            module.register_forward_hook(partial(self._call_override, device_mesh))
            return module
        step = partial(_step, device_mesh, self.use_local_output)
        steps = tuple(map(step, self.output_layouts, self.desired_output_layouts))
        module.register_forward_hook(partial(_prepare_outputs, hands_shards(steps), steps))
        return module

    def _call_override(self, mesh: DeviceMesh, module: nn.Module, args: Any, result: Any) -> Any:
        return self._prepare_out_fn(result, mesh)

    def _prepare_out_fn(self, outputs: Any, device_mesh: DeviceMesh) -> Any:
        pairs = zip(self.output_layouts, self.desired_output_layouts, strict=True)
        steps = [Place(device_mesh, given, wanted, self.use_local_output) if given else None for given, wanted in pairs]
        return _placed_outputs(steps, "the module", outputs)


class PrepareModuleInputOutput(ParallelStyle):
    """Redistribute both a module's inputs and its outputs.

    The arguments are those of `PrepareModuleInput` and `PrepareModuleOutput`. `use_local_input` is the former's
    `use_local_output`.

    Example:
        >>> style = PrepareModuleInputOutput(
        ...     input_layouts=Shard(0),
        ...     desired_input_layouts=Replicate(),
        ...     use_local_input=True,
        ...     output_layouts=Replicate(),
        ...     desired_output_layouts=Shard(0),
        ... )
        >>> softmax = parallelize_module(nn.Softmax(0), mesh, style)
        >>> print(softmax(torch.zeros(2)))  # This rank's half of a softmax over 4.
        tensor([0.2500, 0.2500])
    """

    def __init__(
        self,
        *,
        input_layouts: Layouts | None = None,
        desired_input_layouts: Layouts | None = None,
        input_kwarg_layouts: dict[str, Placement] | None = None,
        desired_input_kwarg_layouts: dict[str, Placement] | None = None,
        use_local_input: bool = False,
        output_layouts: Layouts,
        desired_output_layouts: Layouts,
        use_local_output: bool = True,
    ) -> None:
        self.prepare_module_input = PrepareModuleInput(
            input_layouts=input_layouts,
            desired_input_layouts=desired_input_layouts,
            input_kwarg_layouts=input_kwarg_layouts,
            desired_input_kwarg_layouts=desired_input_kwarg_layouts,
            use_local_output=use_local_input,
        )
        self.prepare_module_output = PrepareModuleOutput(
            output_layouts=output_layouts,
            desired_output_layouts=desired_output_layouts,
            use_local_output=use_local_output,
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.prepare_module_input!r}, {self.prepare_module_output!r})"

    def _check(self, module: nn.Module, device_mesh: DeviceMesh) -> None:
        self.prepare_module_input._check(module, device_mesh)

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        return self.prepare_module_output._apply(self.prepare_module_input._apply(module, device_mesh), device_mesh)


def _paired(given: Any, wanted: Any, what: str) -> tuple[tuple[Placement | None, ...], tuple[Placement | None, ...]]:
    given, wanted = (() if x is None else tuple(x) if isinstance(x, tuple | list) else (x,) for x in (given, wanted))
    if len(given) != len(wanted):
        raise PlanError(
            f"{what}_layouts has {len(given)} entries but desired_{what}_layouts has {len(wanted)}; "
            "give one of each for every value, and None for a value to leave alone"
        )
    for placement in (*given, *wanted):
        if placement is not None:
            checked_placement(placement, f"each entry of {what}_layouts and desired_{what}_layouts")
    return given, wanted


def _step(mesh: DeviceMesh, plain: bool, given: Placement | None, wanted: Placement | None) -> Convert | None:
    return None if given is None else Convert(mesh, given, wanted, plain)


def _converted(step: Convert | Place | None, value: Any, nested: bool = False) -> Any:
    if step is None or value is None:
        return value
    if isinstance(value, torch.Tensor):
        return value.converted(step) if is_staged(value) else step(value)
    parts = entries(value)
    if parts is not None:
        return rebuilt(value, {key: _converted(step, part, nested=True) for key, part in parts.items()})
    if nested:
        return value
    raise PlanError(f"{step.given!r} was given as the layout of a {type(value).__name__}; give None for such values")


def _miscounted(count: int, who: str, given: int) -> PlanError:
    return PlanError(
        f"input_layouts has {count} entries but {who} was called with {given} positional "
        "arguments; give one entry for each, and None for an argument to leave alone"
    )


def _prepare_inputs(
    on_shards: bool | None,
    by_position: tuple[Convert | None, ...],
    by_name: dict[str, Convert | None],
    names: tuple[str, ...],
    module: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if on_shards is not None and not torch.compiler.is_dynamo_compiling():
        flow.on_shards = on_shards
    count = len(by_position)
    if len(args) == count and not kwargs and not by_name:
        return tuple(map(_converted, by_position, args)), kwargs
    as_keywords = [name for name in names[len(args) : count] if name in kwargs]
    if count and len(args) + len(as_keywords) != count:
        raise _miscounted(count, type(module).__name__, len(args))
    steps = {**by_name, **{name: step for name, step in zip(names, by_position, strict=False) if step is not None}}
    named = [steps.get(names[i]) if i < len(names) else None for i in range(len(args))]
    args = tuple([_converted((by_position[i] if count else None) or named[i], x) for i, x in enumerate(args)])
    return args, {name: _converted(steps.get(name), value) for name, value in kwargs.items()}


def _prepare_outputs(
    on_shards: bool | None, steps: tuple[Convert | None, ...], module: nn.Module, args: Any, result: Any
) -> Any:
    if on_shards is not None and not torch.compiler.is_dynamo_compiling():
        flow.on_shards = on_shards
    return _placed_outputs(steps, type(module).__name__, result)


def _placed_outputs(steps: Sequence[Convert | Place | None], who: str, result: Any) -> Any:
    parts = entries(result)
    if len(steps) == 1 and not isinstance(result, tuple):
        return _converted(steps[0], result)
    if parts is None or len(parts) != len(steps):
        raise PlanError(
            f"output_layouts has {len(steps)} entries but {who} returned "
            f"{1 if parts is None else len(parts)} values; give one entry for each, and None for a value to leave alone"
        )
    return rebuilt(result, {key: _converted(step, parts[key]) for step, key in zip(steps, parts, strict=True)})
